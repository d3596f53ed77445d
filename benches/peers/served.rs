//! `cofferdam serve` through E2B's SDK, beside a server that does nothing.

use std::convert::Infallible;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::time::Duration;

use cofferdam::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::process::{Pid, Signal, kill_process};

use crate::contenders::Bench;
use crate::footprint::{children, megabytes};
use crate::measure::{medians, verdict};
use crate::python::Timer;

const PROGRAM: &str = include_str!("served.py");

struct Server {
    process: Child,
    url: String,
}

impl Server {
    fn start(bench: &Bench) -> Self {
        fs::write(bench.path("keys"), "made-up-key-of-the-benchmark").unwrap();
        let mut command =
            bench.cli_with(&bench.path(""), "serve --listen 127.0.0.1:0 --api-key-file keys", &[]);
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut said = BufReader::new(process.stderr.as_mut().unwrap()).lines();
        let url = said.find_map(|line| {
            Some(line.unwrap().split_once("serving at ")?.1.split_once(';')?.0.to_owned())
        });
        Self { url: url.unwrap(), process }
    }

    fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.process.id())).unwrap().count()
    }

    /// The private memory of the server and of all processes beneath it.
    fn megabytes(&self) -> f64 {
        let mut pending = vec![self.process.id().to_string()];
        let mut total = 0.0;
        while let Some(pid) = pending.pop() {
            total += megabytes(&format!("/proc/{pid}/status"), &["RssAnon:", "VmPTE:"]);
            pending.extend(children(&pid));
        }
        total
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
        assert!(self.process.wait().unwrap().success());
    }
}

async fn answer_nothing(request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    let envelope =
        |kind: u8, text: &str| [&[kind, 0, 0, 0, text.len() as u8], text.as_bytes()].concat();
    let sandbox = r#"{"sandboxID":"a","templateID":"base","clientID":"a","envdVersion":"0.5.7"}"#;
    let (status, kind, body) = match request.uri().path() {
        "/v2/sandboxes" => (201, "application/json", sandbox.into()),
        "/process.Process/Start" => {
            let start = envelope(0, r#"{"event":{"start":{"pid":1}}}"#);
            let end = envelope(0, r#"{"event":{"end":{"exited":true}}}"#);
            (200, "application/connect+json", [start, end, envelope(2, "{}")].concat())
        }
        _ => (204, "application/json", Vec::new()),
    };
    request.into_body().collect().await.unwrap();
    Ok(Response::builder().status(status).header("content-type", kind).body(body.into()).unwrap())
}

/// Returns its URL. It has a thread of its own, as the real one has a process.
fn start_empty_server() -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    listener.set_nonblocking(true).unwrap();
    let serve = async {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        while let Ok((client, _)) = listener.accept().await {
            client.set_nodelay(true).unwrap();
            tokio::spawn(async {
                let builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
                builder
                    .serve_connection(
                        TokioIo::new(client),
                        hyper::service::service_fn(answer_nothing),
                    )
                    .await
            });
        }
    };
    std::thread::spawn(|| crate::contenders::runtime().block_on(serve));
    url
}

pub(crate) fn once(bench: &Bench) {
    let server = Server::start(bench);
    let empty = start_empty_server();
    let Some(timer) = Timer::start(bench, PROGRAM, &bench.path("")) else { return };
    let time = |url: &str| timer.time(&format!("once {url}"));
    let [ours, theirs] = medians(300, [&mut || time(&server.url), &mut || time(&empty)])
        .map(|it| it.unwrap() * 1000.0);
    let added = ours - theirs;
    println!(
        "| E2B's SDK: create, run `true`, kill | {ours:.1} ms | an empty server, {theirs:.1} ms | adds {added:.1} ms \
         | adds at most 15 ms: {} | |",
        verdict(added <= 15.0)
    );
}

pub(crate) fn many_clients(bench: &Bench) {
    let server = Server::start(bench);
    let ask =
        |timer: &Timer, measure: &str| timer.time(&format!("{measure} {}", server.url)).unwrap();
    let start = || Timer::start(bench, PROGRAM, &bench.path(""));
    let Some(first) = start() else { return };
    ask(&first, "once");
    drop(first);
    // A spare ends when it has been unused for 30 seconds, and both counts are to be without one.
    let settle = || std::thread::sleep(Duration::from_secs(35));
    settle();
    let descriptors = server.descriptors();
    let empty = server.megabytes();

    let holder = start().unwrap();
    let held = ask(&holder, "hold");
    let each = (server.megabytes() - empty) / held;
    drop(holder);
    let used = ask(&start().unwrap(), "crowd");
    settle();
    let kept = server.descriptors().saturating_sub(descriptors);
    println!(
        "| 200 clients of E2B's SDK, for a minute | {used} sandboxes, no error, {kept} descriptors kept, \
         {each:.2} MB for an idle one | | | none kept, under 3 MB: {} | |",
        verdict(kept == 0 && each < 3.0)
    );
}
