//! The gateway, against servers on the host's loopback. The sandbox needs curl and Python 3.

pub(super) mod credentials;
pub(super) mod reach;
mod server;
pub(super) mod streams;

use super::harness::attempt;
use crate::Sandbox;

/// What curl prints, its errors included, and then the status.
async fn curl(sandbox: &dyn Sandbox, arguments: &str) -> String {
    let output =
        attempt(sandbox, &format!("curl -sS --path-as-is -w ' %{{http_code}}' {arguments} 2>&1"))
            .await;
    output.stdout().to_string()
}

/// Runs Python, with `connect(host, "PORT")` at hand, and returns what it prints.
async fn python(sandbox: &dyn Sandbox, script: &str) -> String {
    let start = "import os, socket, ssl, sys, time\n\
                 def connect(host, port): return socket.create_connection((host, int(os.environ[port])))\n\
                 def rest(sock): return b''.join(iter(lambda: sock.recv(65536), b'')).decode()\n";
    let output = sandbox
        .exec(crate::Command::new("python3").args(["-c", &format!("{start}{script}")]))
        .await
        .unwrap();
    assert!(output.success(), "{output:?}");
    output.stdout().to_string()
}

/// Runs curl, which must print all of these.
async fn expect(sandbox: &dyn Sandbox, arguments: &str, parts: &[&str]) {
    assert_has(&curl(sandbox, arguments).await, parts);
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} are not all in {text}");
}
