//! What can be reached, and what a refusal looks like.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::server::Server;
use super::{assert_has, curl, expect, python};
use crate::audit::MemorySink;
use crate::conformance::harness::{Harness, attempt, wait_for};
use crate::network::Resolver;
use crate::policy::Suggestion;
use crate::{Approval, Command, Outcome, Rules, Verdict, approval, async_trait};

/// Every name is on loopback, in one spelling or another.
#[derive(Default)]
struct Loopback(Mutex<Vec<String>>);

#[async_trait]
impl Resolver for Loopback {
    async fn resolve(&self, name: &str) -> std::io::Result<Vec<IpAddr>> {
        self.0.lock().unwrap().push(name.into());
        Ok(vec![
            if name.starts_with("mapped") { "::ffff:127.0.0.1" } else { "127.0.0.1" }
                .parse()
                .unwrap(),
        ])
    }
}

pub(crate) async fn any_client_reaches_an_allowed_host_and_port_and_no_other(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let policy = "allow = ['A.Example.Test:HTTP', 'a.example.test:HTTPS', 'a.example.test:RAW', 'b.example.test:HTTP']";
    let sandbox = server.sandbox(harness, policy).await;
    expect(&*sandbox, "http://A.example.test.:$HTTP/x", &["GET /x", " 200"]).await;
    expect(&*sandbox, "-v https://a.example.test:$HTTPS/", &["upstream root", " 200"]).await;
    assert!(curl(&*sandbox, "https://b.example.test:$HTTPS/").await.ends_with(" 000"));
    let talk = "sock = connect('a.example.test', 'RAW')\n\
                print(sock.recv(6).decode(), end='')\n\
                sock.sendall(b'x' * 3_000_000); sock.shutdown(socket.SHUT_WR)\n\
                print(rest(sock), end='')";
    assert_eq!(python(&*sandbox, talk).await, "hello\n3000000\n");
    assert!(!attempt(&*sandbox, "env | grep -i proxy").await.success());
}

pub(crate) async fn a_name_that_is_not_allowed_is_never_resolved_and_is_named_in_the_result(
    harness: &Harness,
) {
    let Some(server) = Server::for_case(harness).await else { return };
    let resolver = Arc::new(Loopback::default());
    let builder = server.builder(
        harness,
        "allow = ['*.wild.test:HTTP', '127.0.0.1:HTTP']\ndeny = ['no.wild.test']",
    );
    let sandbox = builder.resolver(resolver.clone()).create().await.unwrap();
    for name in ["wild.test", "badwild.test", "a.wild.test.evil.test", "no.wild.test"] {
        let output = attempt(&*sandbox, &format!("curl http://{name}:$HTTP/")).await;
        let way_out = if name.starts_with("no") {
            "network.deny".into()
        } else {
            format!("add \"{name}\" to network.allow")
        };
        assert_eq!((output.code(), output.denials().len()), (Some(6), 1), "{output:?}");
        assert_has(&output.denials()[0].to_string(), &[name, &way_out]);
    }
    assert!(curl(&*sandbox, "http://A.B.Wild.Test.:$HTTP/").await.ends_with(" 200"));
    assert_eq!(*resolver.0.lock().unwrap(), ["a.b.wild.test"]);
}

pub(crate) async fn loopback_needs_a_pin_or_a_rule_on_the_address(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    for (more, status) in [("", " 403"), (", 'localhost:HTTP'", " 200")] {
        let builder = server
            .builder(harness, &format!("allow = ['exact.test:HTTP', '*.wild.test:HTTP'{more}]"));
        let sandbox = builder.resolver(Loopback::default()).create().await.unwrap();
        for name in ["exact.test", "mapped.wild.test"] {
            let answer = curl(&*sandbox, &format!("http://{name}:$HTTP/")).await;
            assert!(
                answer.ends_with(status) && answer.contains("needs a pin") == more.is_empty(),
                "{answer}"
            );
        }
        assert_eq!(
            curl(&*sandbox, "http://127.0.0.1:$HTTP/").await.ends_with(" 200"),
            !more.is_empty()
        );
        assert_eq!(server.requests().len(), if more.is_empty() { 0 } else { 3 });
        assert!(curl(&*sandbox, "-k https://127.0.0.1:$HTTPS/").await.ends_with(" 000"));
    }
}

pub(crate) async fn another_server_name_or_host_is_refused(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let policy =
        "allow = ['a.example.test:HTTP', 'a.example.test:HTTPS', 'GET b.example.test:HTTPS/**']";
    let sandbox = server.sandbox(harness, policy).await;
    for request in [
        "http://a.example.test:$HTTP/",
        "--http1.1 https://b.example.test:$HTTPS/",
        "https://b.example.test:$HTTPS/",
    ] {
        assert!(curl(&*sandbox, request).await.ends_with(" 200"));
        expect(
            &*sandbox,
            &format!("-H 'Host: c.example.test' {request}"),
            &["its Host is c.example.test", " 403"],
        )
        .await;
    }
    for name in ["a", "b"] {
        let fronted =
            format!("curl --connect-to ::{name}.example.test: https://c.example.test:$HTTPS/");
        assert_has(
            &attempt(&*sandbox, &fronted).await.denials()[0].to_string(),
            &["server name is c.example.test"],
        );
    }
    assert_eq!(server.requests().len(), 3);
}

pub(crate) async fn request_rules_hold_and_a_path_passes_byte_for_byte(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let policy = "allow = ['GET a.example.test:HTTPS/public/**', 'a.example.test:HTTPS/@scope%2fpackage']\n\
                  deny = [{ rule = 'a.example.test/public/keys', reason = 'they are not yours' }]";
    let sandbox = server.sandbox(harness, policy).await;
    for version in ["--http1.1", "--http2"] {
        let get = async |path: &str| {
            curl(&*sandbox, &format!("{version} https://a.example.test:$HTTPS{path}")).await
        };
        assert_has(
            &get("/@scope%2fpackage?a=%2F+b").await,
            &["GET /@scope%2fpackage?a=%2F+b HTTP/", " 200"],
        );
        assert_has(
            &get("/public/keys").await,
            &["rule: a.example.test/public/keys", "not yours", " 403"],
        );
        for path in [
            "/public/../admin",
            "/public/%2e%2e/admin",
            "/public/x -d body",
            "/public/x -H X-HTTP-Method-Override:DELETE",
        ] {
            assert_has(&get(path).await, &["rule: network.default", " 403"]);
        }
        assert_eq!(server.requests().len(), 1);
    }
}

pub(crate) async fn a_bad_upstream_certificate_is_refused(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let sandbox = server
        .sandbox(harness, "allow = ['GET other.test:HTTPS/**', 'GET a.example.test:HTTPS/**']")
        .await;
    expect(&*sandbox, "-k https://other.test:$HTTPS/", &["not valid for name", " 502"]).await;
    let unrooted = Rules::builder()
        .network(Verdict::Allow, &format!("GET a.example.test:{}/**", server.https));
    let unrooted = unrooted.pin("a.example.test", [127, 0, 0, 1].into()).build().unwrap();
    let stranger = server.builder(harness, "").policy(unrooted).create().await.unwrap();
    expect(&*stranger, "-k https://a.example.test:$HTTPS/", &["network.ca", " 502"]).await;
    assert!(server.requests().is_empty());
    let strict = "context = ssl.create_default_context(); context.verify_flags |= ssl.VERIFY_X509_STRICT\n\
                  print(context.wrap_socket(connect('a.example.test', 'HTTPS'), server_hostname='a.example.test').getpeercert()['issuer'])";
    assert_has(&python(&*sandbox, strict).await, &[&format!("cofferdam sandbox {}", sandbox.id())]);
}

pub(crate) async fn a_request_waits_for_approval_with_its_timeout_paused(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let (approver, mut inbox) = approval::channel();
    let policy = "allow = ['a.example.test:HTTPS']\nask = ['DELETE a.example.test/**', 'b.example.test:HTTP']";
    let sandbox = server.builder(harness, policy).approver(approver).create().await.unwrap();
    let delete = || Command::shell("curl -sS -X DELETE https://a.example.test:$HTTPS/x?all");

    // The time-out must leave room for a request that does not wait, even on an emulated host.
    let began = std::time::Instant::now();
    curl(&*sandbox, "https://a.example.test:$HTTPS/").await;
    let timeout = Duration::from_secs(2) + began.elapsed() * 4;

    let child = sandbox.spawn(delete().timeout(timeout)).await.unwrap();
    let pending = inbox.next().await.unwrap();
    assert_eq!(
        pending.request().action.to_string(),
        format!("DELETE https://a.example.test:{}/x?all", server.https)
    );
    assert!(curl(&*sandbox, "https://a.example.test:$HTTPS/").await.ends_with(" 200"));
    tokio::time::sleep(timeout + Duration::from_millis(200)).await;
    assert_eq!(server.requests().len(), 2);
    pending.answer(Approval::once("operator"));
    assert_has(&child.wait_with_output().await.unwrap().stdout().to_string(), &["DELETE /x?all"]);

    let child = sandbox.spawn(delete()).await.unwrap();
    inbox.next().await.unwrap().answer(Approval::refused("operator"));
    assert_has(
        &child.wait_with_output().await.unwrap().stdout().to_string(),
        &["operator refused it"],
    );
    let child = sandbox.spawn(delete()).await.unwrap();
    let mut pending = inbox.next().await.unwrap();
    drop(child);
    pending.withdrawn().await;
    assert_eq!(server.requests().len(), 1);

    // One answer covers a connection that asks as a whole.
    let child =
        sandbox.spawn(Command::shell("curl -fsS http://b.example.test:$HTTP/[1-3]")).await.unwrap();
    inbox.next().await.unwrap().answer(Approval::once("operator"));
    assert!(child.wait_with_output().await.unwrap().success());
    assert_eq!(server.requests().len(), 3);
}

pub(crate) async fn limits_on_connections_rate_and_bytes_sent_hold(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let limited = async |limit| {
        server
            .sandbox(
                harness,
                &format!("allow = ['a.example.test:HTTP', 'a.example.test:RAW']\n{limit}"),
            )
            .await
    };

    let third = "held = [connect('a.example.test', 'RAW') for _ in range(2)]\n\
                 [sock.recv(6) for sock in held]\n\
                 sock = connect('a.example.test', 'HTTP'); sock.sendall(b'GET / HTTP/1.0\\r\\n\\r\\n'); print(rest(sock))";
    assert_has(
        &python(&*limited("connections = 2").await, third).await,
        &[" 403 ", "network.connections"],
    );
    assert_has(&python(&*limited("connections = 3").await, third).await, &[" 200 "]);

    let answers = curl(&*limited("rate = 1").await, "http://a.example.test:$HTTP/[1-300]").await;
    assert_has(&answers, &["GET /1 ", "network.rate", " 429"]);

    let sandbox = limited("sent = '1MB'").await;
    let upload = |size| {
        format!("head -c {size} /dev/zero | curl -sS -T - http://a.example.test:$HTTP/count")
    };
    assert_eq!(attempt(&*sandbox, &upload(500_000)).await.stdout().bytes(), b"500000");
    assert_ne!(attempt(&*sandbox, &upload(600_000)).await.stdout().bytes(), b"600000");
    expect(&*sandbox, "http://a.example.test:$HTTP/", &["network.sent", " 403"]).await;
}

pub(crate) async fn live_network_rules_can_be_replaced(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let sandbox = server.sandbox(harness, "allow = ['a.example.test:HTTP']").await;
    let reached = async |name| {
        curl(&*sandbox, &format!("http://{name}.example.test:$HTTP/")).await.ends_with(" 200")
    };
    assert_eq!((reached("a").await, reached("b").await), (true, false));

    // Each client holds a tunnel open until its input ends.
    let both = "allow = ['a.example.test:RAW', 'b.example.test:RAW']";
    sandbox.gate().replace_policy(server.policy(both)).await.unwrap();
    let mut clients = Vec::new();
    for name in ["a", "b"] {
        let script = format!(
            "import os, socket, sys\n\
             sock = socket.create_connection(('{name}.example.test', int(os.environ['RAW'])))\n\
             print(sock.recv(6).decode(), flush=True); sys.stdin.read()\n\
             sock.sendall(b'x'); sock.shutdown(socket.SHUT_WR); assert sock.recv(9) == b'1\\n'"
        );
        let command = Command::new("python3").args(["-c", &script]).stdin_piped();
        let mut client = sandbox.spawn(command).await.unwrap();
        wait_for(&mut client, "hello").await;
        clients.push(client);
    }
    let other = server.policy("allow = ['b.example.test:HTTP', 'b.example.test:RAW']");
    sandbox.gate().replace_policy(other.clone()).await.unwrap();
    assert_eq!((reached("a").await, reached("b").await), (false, true));
    for (client, is_kept) in clients.into_iter().zip([false, true]) {
        client.handle().close_stdin();
        let output = client.wait_with_output().await.unwrap();
        assert_eq!(output.success(), is_kept, "{output:?}");
    }

    let offline = harness
        .builder()
        .git_settings(false)
        .policy(Rules::preset("coding").unwrap())
        .create()
        .await
        .unwrap();
    assert!(offline.gate().replace_policy(other).await.is_err());
    // No name is answered, and nothing of a gateway was set up.
    let script =
        "test -e /dev/shm/.cofferdam || printenv SSL_CERT_FILE || getent hosts b.example.test";
    assert!(!attempt(&*offline, script).await.success());
    if crate::conformance::harness::has_namespaces(&*offline) {
        assert!(!attempt(&*offline, "grep -v local_address /proc/net/udp").await.success());
    }
}

pub(crate) async fn the_trail_has_the_traffic_and_suggests_rules_for_it(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let log = Arc::new(MemorySink::new());
    let sandbox = server
        .builder(harness, "allow = ['a.example.test:HTTP', 'a.example.test:HTTPS']")
        .audit(log.clone())
        .create()
        .await
        .unwrap();
    let work = "http://a.example.test:$HTTP/x?signed https://a.example.test:$HTTPS/zeros/1 http://other.test/ | tail -c 200";
    curl(&*sandbox, work).await;
    sandbox.destroy().await.unwrap();

    let records = log.records();
    let find = |event: &str, result, resource: String| {
        let found = records.iter().find(|it| {
            it.event == event && it.result == result && it.resource.as_ref() == Some(&resource)
        });
        &found.unwrap_or_else(|| panic!("no {event} of {resource} in {records:#?}")).details
    };
    find("resolve", Outcome::Denied, "other.test".into());
    let request =
        find("request", Outcome::Success, format!("http://a.example.test:{}/x", server.http));
    assert_eq!((request["method"].as_str(), request["status"].as_u64()), (Some("GET"), Some(200)));
    let connection = find("connect", Outcome::Success, format!("a.example.test:{}", server.https));
    assert!(
        connection["received"].as_u64() > Some(1_000_000)
            && connection["sent"].as_u64() > Some(0)
            && connection["duration_ms"].is_u64()
    );

    let mut suggestion = Suggestion::new();
    for record in records.iter() {
        suggestion.add(record);
    }
    let narrow = Rules::builder()
        .extend(&Rules::from_toml(&suggestion.to_string()).unwrap())
        .extend(&server.policy(""))
        .build()
        .unwrap();
    let sandbox = server.builder(harness, "").policy(narrow).create().await.unwrap();
    assert!(
        curl(&*sandbox, "https://a.example.test:$HTTPS/ http://a.example.test:$HTTP/x")
            .await
            .matches(" 200")
            .count()
            == 2
    );
    assert!(curl(&*sandbox, "http://a.example.test:$HTTP/y").await.ends_with(" 403"));
}
