//! Traffic flows as it comes, and one bad client harms no other.

use super::server::Server;
use super::{assert_has, curl, expect, python};
use crate::Command;
use crate::conformance::harness::{Harness, attempt, run, wait_for};

/// `a` is passed through, and `b` is inspected and has its responses searched for a secret.
const POLICY: &str = "allow = ['a.example.test:HTTPS', 'a.example.test:HTTP', 'a.example.test:RAW', 'b.example.test:HTTPS']\n\
                      [credentials.b]\nsource = 'command:echo never-echoed'\nhosts = ['b.example.test']";

const WAYS: [&str; 5] = [
    "https://a.example.test:$HTTPS",
    "http://a.example.test:$HTTP",
    "--http2-prior-knowledge http://a.example.test:$HTTP",
    "--http1.1 https://b.example.test:$HTTPS",
    "--http2 https://b.example.test:$HTTPS",
];

pub(crate) async fn events_uploads_and_trailers_are_streamed(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let sandbox = server.sandbox(harness, POLICY).await;
    for way in WAYS {
        let mut child =
            sandbox.spawn(Command::shell(format!("curl -sSN {way}/events"))).await.unwrap();
        wait_for(&mut child, "first\n\n").await;
        server.go_on();
        wait_for(&mut child, "second\n\n").await;
        // Without its 100 Continue, curl would wait for longer than the case may take.
        let upload = format!(
            "head -c 5000000 /dev/zero | curl -sS -H 'Expect: 100-continue' --expect100-timeout 999 -T - {way}/count"
        );
        assert_eq!(run(&*sandbox, &upload).await, "5000000", "{way}");
    }
    let call = "-D - -H 'content-type: application/grpc' -H 'te: trailers' -d message https://b.example.test:$HTTPS/call";
    expect(&*sandbox, call, &["HTTP/2 200", "message", "grpc-status: 0"]).await;
    assert_has(server.requests().last().unwrap(), &["HTTP/2", "te: trailers"]);
}

pub(crate) async fn an_upgrade_and_a_half_close_pass(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let sandbox = server.sandbox(harness, POLICY).await;
    let socket = "sock = ssl.create_default_context().wrap_socket(connect('b.example.test', 'HTTPS'), server_hostname='b.example.test')\n\
                  sock.sendall(b'GET /socket HTTP/1.1\\r\\nHost: b.example.test\\r\\nConnection: Upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n')\n\
                  seen = b''\n\
                  for word in [b'authorization', b'ping n', b'pong']:\n    \
                      while word not in seen: seen += sock.recv(4096) or sys.exit(seen)\n    \
                      sock.sendall(b'ping n' if word == b'authorization' else b'pong')\n\
                  print(seen.decode())";
    let seen = python(&*sandbox, socket).await;
    assert!(seen.contains(" 101 ") && !seen.contains("never-echoed"), "{seen}");
    let half_closed = "sock = connect('a.example.test', 'HTTP')\n\
                       sock.sendall(b'GET /half HTTP/1.1\\r\\nHost: a.example.test\\r\\n\\r\\n'); sock.shutdown(socket.SHUT_WR)\n\
                       print(rest(sock))";
    assert_has(&python(&*sandbox, half_closed).await, &[" 200 ", "GET /half"]);
    // Past such an upgrade, requests would go unread.
    server.requests();
    assert!(curl(&*sandbox, "--http2 http://a.example.test:$HTTP/").await.ends_with(" 200"));
    assert!(!server.requests()[0].contains("upgrade"));
}

pub(crate) async fn a_large_download_arrives_whole_within_the_memory_limit(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let limits = crate::Limits::new().with_memory(crate::ByteSize::mib(128));
    let sandbox = server.builder(harness, POLICY).limits(limits).create().await.unwrap();
    let download = async |way: &str, megabytes: u64| {
        // The reader starts late, so that the sender must be held back.
        let script = format!("curl -fsS {way}/zeros/{megabytes} | (sleep 0.3; wc -c)");
        assert_eq!(run(&*sandbox, &script).await.trim(), format!("{megabytes}000000"), "{way}");
    };
    let began = std::time::Instant::now();
    for way in WAYS {
        download(way, 8).await;
    }
    // An emulated host has time for just one download that is past the limit.
    if began.elapsed() > std::time::Duration::from_secs(10) {
        return download(WAYS[1], 140).await;
    }
    for (way, megabytes) in WAYS.into_iter().zip([100, 2000, 100, 100, 100]) {
        download(way, megabytes).await;
    }
}

pub(crate) async fn bad_input_is_refused_with_its_cause_and_harms_no_other_connection(
    harness: &Harness,
) {
    let Some(server) = Server::for_case(harness).await else { return };
    let sandbox = server.sandbox(harness, POLICY).await;
    let stall = "python3 -c \"import os, socket, time\n\
                 held = [socket.create_connection((host, int(os.environ[port]))) for host, port in [('a.example.test', 'HTTP'), ('b.example.test', 'HTTPS')]]\n\
                 held[0].sendall(b'GET / HT'); held[1].sendall(bytes([22, 3, 1, 9])); print('stalled', flush=True); time.sleep(999)\"";
    let mut stalled = sandbox.spawn(Command::shell(stall)).await.unwrap();
    wait_for(&mut stalled, "stalled").await;

    let start = r"b'POST /count HTTP/1.1\r\nHost: a.example.test\r\n";
    for (port, bytes, cause) in [
        (
            "HTTP",
            format!(r"{start}Content-Length: 1\r\nContent-Length: 2\r\n\r\nxx'"),
            "content-length",
        ),
        (
            "HTTP",
            format!(r"{start}Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n'"),
            "lengths conflict",
        ),
        ("HTTP", format!(r"{start}Host: a.example.test\r\n\r\n'"), "several Host"),
        ("HTTP", format!(r"{start}No colon\r\n\r\n'"), "malformed"),
        ("HTTP", format!(r"{start}X: ' + b'x' * 100_000 + b'\r\n\r\n'"), "exceed 64 KiB"),
        ("HTTP", format!(r"{start}X: ' + b'x' * 5_000_000"), "too large"),
        ("HTTP", r"b'CONNECT other.test:443 HTTP/1.1\r\n\r\n'".into(), "no proxy"),
        (
            "HTTPS",
            r"bytes([22, 3, 1, 0, 8, 1, 0, 0, 4, 3, 3, 0, 0])".into(),
            "ClientHello is malformed",
        ),
    ] {
        let send = format!(
            "import os, socket\nsock = socket.create_connection(('a.example.test', int(os.environ['{port}'])))\n\
             try:\n    sock.sendall({bytes}); sock.shutdown(socket.SHUT_WR)\n    while sock.recv(4096): pass\nexcept OSError: pass"
        );
        let output = sandbox.exec(Command::new("python3").args(["-c", &send])).await.unwrap();
        assert_has(&output.denials().iter().map(ToString::to_string).collect::<String>(), &[cause]);
    }
    assert_eq!(server.requests(), [""; 0]);
    attempt(&*sandbox, r#"python3 -c "import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'\xff' * 999, ('127.0.0.53', 53))""#).await;
    for way in WAYS {
        let answer = curl(&*sandbox, way).await;
        assert!(answer.ends_with(" 200"), "{way}: {answer}");
    }
}
