//! A small HTTP server on loopback.

use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Clone, Debug)]
pub(crate) struct Request {
    /// The request line and the headers, in lower case.
    pub(crate) head: String,
    pub(crate) body: String,
}

pub(crate) struct Server {
    pub(crate) port: u16,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// `answer` returns the headers of the response, and its body.
    pub(crate) fn start(
        answer: impl Fn(&Request) -> (String, Vec<u8>) + Send + Sync + 'static,
    ) -> Self {
        Self::start_on("127.0.0.1:0", answer)
    }

    pub(crate) fn start_on(
        address: &str,
        answer: impl Fn(&Request) -> (String, Vec<u8>) + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), requests: Arc::default() };
        let requests = server.requests.clone();
        let answer = Arc::new(answer);
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let requests = requests.clone();
                let answer = answer.clone();
                std::thread::spawn(move || {
                    let request = read_request(&client)?;
                    requests.lock().unwrap().push(request.clone());
                    let (headers, body) = answer(&request);
                    let length = body.len();
                    write!(client, "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n\r\n").ok()?;
                    client.write_all(&body).ok()
                });
            }
        });
        server
    }

    pub(crate) fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

fn read_request(client: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(client);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        reader.read_line(&mut head).ok().filter(|count| *count > 0)?;
    }
    let head = head.to_lowercase();
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = String::new();
    reader.take(length.unwrap_or(0)).read_to_string(&mut body).ok()?;
    Some(Request { head, body })
}

pub(crate) fn of_type(kind: &str, body: impl Into<Vec<u8>>) -> (String, Vec<u8>) {
    (format!("content-type: {kind}"), body.into())
}

/// A port that was free a moment ago. It is below those that the kernel hands out, so no client takes it meanwhile.
pub(crate) fn free_port() -> u16 {
    let mut ports =
        std::iter::repeat_with(|| 10_000 + (RandomState::new().hash_one(()) % 20_000) as u16);
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}
