//! A small HTTP server on loopback, in place of a hosted service.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;

use super::Result;

#[derive(Debug)]
pub(crate) struct Request {
    /// As in `GET /path`.
    pub(crate) line: String,
    headers: Vec<String>,
    pub(crate) body: Vec<u8>,
}

pub(crate) struct Mock {
    pub(crate) address: SocketAddr,
    /// All that has reached it.
    pub(crate) requests: mpsc::Receiver<Request>,
}

impl Request {
    pub(crate) fn header(&self, wanted: &str) -> &str {
        let mut pairs = self.headers.iter().filter_map(|line| line.split_once(": "));
        pairs.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map_or("", |(_, value)| value)
    }

    fn read(client: &TcpStream) -> Result<Self> {
        let mut reader = BufReader::new(client);
        let mut lines = reader.by_ref().lines().map_while(|line| line.ok());
        let line = lines.next().ok_or("no request")?.replace(" HTTP/1.1", "");
        let headers = lines.take_while(|line| !line.is_empty()).collect();
        let mut request = Self { line, headers, body: Vec::new() };
        let length = request.header("content-length").parse().unwrap_or(0);
        reader.take(length).read_to_end(&mut request.body)?;
        Ok(request)
    }
}

/// `answer` returns what a CGI program would: headers, an empty line and the body.
pub(crate) fn serve(
    mut answer: impl FnMut(&Request) -> Result<Vec<u8>> + Send + 'static,
) -> Result<Mock> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (seen, requests) = mpsc::channel();
    let address = listener.local_addr()?;
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let Ok(request) = Request::read(&client) else { continue };
            let (status, rest) = match answer(&request) {
                Ok(rest) => ("200 OK", rest),
                Err(error) => ("400 Bad Request", format!("\r\n{error}").into()),
            };
            seen.send(request).ok();
            client.write_all(&[format!("HTTP/1.0 {status}\r\n").as_bytes(), &rest].concat()).ok();
        }
    });
    Ok(Mock { address, requests })
}

pub(crate) fn json(value: serde_json::Value) -> Result<Vec<u8>> {
    Ok(format!("Content-Type: application/json\r\n\r\n{value}").into())
}

/// Git's own server, on the repositories in `root`.
pub(crate) fn git(root: &Path, request: &Request) -> Result<Vec<u8>> {
    let (method, target) = request.line.split_once(' ').ok_or("no target")?;
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let mut server = Command::new("git")
        .arg("http-backend")
        .env("GIT_PROJECT_ROOT", root)
        .envs([("GIT_HTTP_EXPORT_ALL", "1"), ("REMOTE_USER", "agent")])
        .envs([("REQUEST_METHOD", method), ("PATH_INFO", path), ("QUERY_STRING", query)])
        .env("CONTENT_TYPE", request.header("content-type"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    server.stdin.take().ok_or("no input")?.write_all(&request.body)?;
    Ok(server.wait_with_output()?.stdout)
}
