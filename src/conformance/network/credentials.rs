//! Secrets reach their hosts, and never the sandbox.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::server::Server;
use super::{assert_has, curl, expect};
use crate::audit::MemorySink;
use crate::conformance::harness::{Harness, attempt, run, until, wait_for};
use crate::{
    Approval, BoxError, Command, CredentialBroker, ExposeSecret, Lease, LeaseRequest, Limits,
    Outcome, SandboxBuilder, approval, async_trait,
};

const SECRET: &str = "hush/hush+word";

/// Issues numbered secrets, and knows which are out.
#[derive(Default)]
struct Broker {
    issued: AtomicU32,
    live: Mutex<Vec<String>>,
    is_down: AtomicBool,
}

#[async_trait]
impl CredentialBroker for Broker {
    async fn issue(&self, _request: &LeaseRequest) -> Result<Lease, BoxError> {
        if self.is_down.load(Relaxed) {
            return Err("the vault is sealed".into());
        }
        let secret = format!("{SECRET}-{:03}", self.issued.fetch_add(1, Relaxed) + 1);
        self.live.lock().unwrap().push(secret.clone());
        Ok(Lease::new(secret))
    }

    async fn revoke(&self, _request: &LeaseRequest, lease: &Lease) -> Result<bool, BoxError> {
        self.live.lock().unwrap().retain(|secret| secret != lease.secret.expose_secret());
        Ok(true)
    }
}

fn lending(server: &Server, harness: &Harness, settings: &str) -> (SandboxBuilder, Arc<Broker>) {
    let policy = format!(
        "allow = ['*.example.test:HTTPS', '*.example.test:HTTP']\n\
         [credentials.api]\nsource = 'test'\nenv = 'TOKEN'\nhosts = ['a.example.test']\n{settings}"
    );
    let broker = Arc::new(Broker::default());
    (server.builder(harness, &policy).broker("test", broker.clone()), broker)
}

pub(crate) async fn a_secret_is_attached_in_each_way_and_comes_back_as_the_placeholder(
    harness: &Harness,
) {
    let Some(server) = Server::for_case(harness).await else { return };
    for (settings, arguments, sent) in [
        ("", "", "authorization: Bearer hush/hush+word-001"),
        ("", "-H \"Authorization: token $TOKEN\"", "authorization: token hush/hush+word-001"),
        ("", "-H \"X-Api-Key: $TOKEN\" -A \"$TOKEN\"", "x-api-key: hush/hush+word-001"),
        ("", "-u \"me:$TOKEN\"", "authorization: Basic bWU6aHVzaC9odXNoK3dvcmQtMDAx"),
        (
            "attach = 'bearer'",
            "-H 'Authorization: mine'",
            "authorization: Bearer hush/hush+word-001",
        ),
        ("attach = 'basic'\nuser = 'me'", "", "authorization: Basic bWU6aHVzaC9odXNoK3dvcmQtMDAx"),
        ("attach = 'header:X-Pass'", "", "x-pass: hush/hush+word-001"),
        ("attach = 'query:key'", "-G -d a=1 -d key=mine", "?a=1&key=hush%2Fhush%2Bword-001 "),
    ] {
        let sandbox = lending(&server, harness, settings).0.create().await.unwrap();
        let placeholder = run(&*sandbox, "printf %s $TOKEN").await;
        for (version, path) in [("--http1.1", ""), ("--http2", "slowly"), ("--http1.1", "zipped")] {
            let echo = curl(
                &*sandbox,
                &format!(
                    "{version} -D - --compressed {arguments} https://a.example.test:$HTTPS/{path}"
                ),
            )
            .await;
            let [head] = &server.requests()[..] else { panic!("{echo}") };
            assert!(
                head.contains(sent) && !head.contains("mine") && !head.contains("agent: hush"),
                "{head}"
            );
            assert!(
                echo.ends_with(" 200") && !echo.contains("hush") && !echo.contains("aHVzaC9odXNo"),
                "{echo}"
            );
            // The last group of Base64 depends on what follows, and is left out.
            let login = run(&*sandbox, "printf me:%s $TOKEN | base64 | head -c 56").await;
            let stand_in = if sent.contains("Basic") { &login } else { &placeholder };
            assert!(echo.contains(stand_in), "{stand_in} in {echo}");
        }
    }
    let sandbox = lending(&server, harness, "").0.create().await.unwrap();
    expect(&*sandbox, "https://a.example.test:$HTTPS/packed", &["cannot be searched", " 502"])
        .await;
}

pub(crate) async fn a_secret_follows_no_redirect_and_no_placeholder_to_another_host(
    harness: &Harness,
) {
    let Some(server) = Server::for_case(harness).await else { return };
    let sandbox = lending(&server, harness, "").0.create().await.unwrap();
    let follow = "--location-trusted -H \"Authorization: Bearer $TOKEN\" https://a.example.test:$HTTPS/redirect";
    for other in ["https://b.example.test:$HTTPS/", "http://b.example.test:$HTTP/"] {
        assert!(curl(&*sandbox, &format!("{follow}/{other}")).await.ends_with(" 200"));
        let heads = server.requests();
        assert!(heads[0].contains(SECRET) && heads[1].contains("Bearer cofferdam_"), "{heads:?}");
    }
    // Another sandbox's placeholder is a stranger's.
    let other = lending(&server, harness, "").0.create().await.unwrap();
    assert_ne!(run(&*sandbox, "echo $TOKEN").await, run(&*other, "echo $TOKEN").await);
}

pub(crate) async fn a_lease_is_issued_on_first_use_renewed_and_revoked_at_once(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let (builder, broker) = lending(&server, harness, "ttl = '1s'");
    let log = Arc::new(MemorySink::new());
    let sandbox = builder.audit(log.clone()).create().await.unwrap();
    assert!(curl(&*sandbox, "https://b.example.test:$HTTPS/").await.ends_with(" 200"));
    assert_eq!(broker.issued.load(Relaxed), 0);

    broker.is_down.store(true, Relaxed);
    expect(
        &*sandbox,
        "https://a.example.test:$HTTPS/",
        &["credential api: the vault is sealed", " 502"],
    )
    .await;
    broker.is_down.store(false, Relaxed);
    let mut stream = sandbox
        .spawn(Command::shell("curl -sN https://a.example.test:$HTTPS/events"))
        .await
        .unwrap();
    wait_for(&mut stream, "first").await;
    until(async || !broker.live.lock().unwrap().contains(&format!("{SECRET}-001"))).await;
    assert!(curl(&*sandbox, "https://a.example.test:$HTTPS/").await.ends_with(" 200"));
    assert!(!server.requests().last().unwrap().contains("word-001"));

    sandbox.revoke("api").await.unwrap();
    assert!(broker.live.lock().unwrap().is_empty() && !stream.wait().await.unwrap().success());
    expect(&*sandbox, "https://a.example.test:$HTTPS/", &["it has been revoked", " 403"]).await;
    assert!(server.requests().is_empty() && sandbox.revoke("other").await.is_err());
    let records = log.records();
    for event in ["credential", "credential.use", "credential.renew", "credential.revoke"] {
        assert!(
            records.iter().any(|record| record.event == event && record.result == Outcome::Success),
            "{event}"
        );
    }
    assert!(!format!("{records:?}").contains(SECRET));
}

pub(crate) async fn a_lease_ends_with_its_sandbox_however_that_ends(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let (builder, broker) = lending(&server, harness, "attach = 'expose'");
    let live = || broker.live.lock().unwrap().len();
    for end in ["destroy", "drop", "expire"] {
        let lifetime = Duration::from_secs(if end == "expire" { 5 } else { 999 });
        let sandbox =
            builder.clone().limits(Limits::new().with_lifetime(lifetime)).create().await.unwrap();
        run(&*sandbox, "true").await;
        assert_eq!(live(), 1);
        match end {
            "destroy" => assert_eq!(sandbox.destroy().await.map(|_| live()).unwrap(), 0),
            "drop" => drop(sandbox),
            _ => until(async || live() == 0).await,
        }
        until(async || live() == 0).await;
    }
    let outlived_by_nothing = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { run(&*builder.create().await.unwrap(), "true").await });
    };
    tokio::task::spawn_blocking(outlived_by_nothing).await.unwrap();
    assert_eq!((broker.issued.load(Relaxed), live()), (4, 0));
}

pub(crate) async fn a_fork_has_leases_of_its_own_and_the_rules_in_force(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let (builder, broker) = lending(&server, harness, "attach = 'expose'");
    let parent = builder.create().await.unwrap();
    run(&*parent, "true").await;
    let fork = parent.fork().await.unwrap();
    run(&*fork, "ls").await;
    parent.destroy().await.unwrap();
    assert_eq!(*broker.live.lock().unwrap(), [format!("{SECRET}-002")]);

    fork.gate()
        .replace_policy(crate::Rules::from_toml("commands.deny = ['ls']").unwrap())
        .await
        .unwrap();
    let refusal = fork.fork().await.unwrap().exec(Command::new("ls")).await;
    assert!(matches!(refusal, Err(crate::Error::Denied(_))), "{refusal:?}");
}

pub(crate) async fn issuing_can_need_approval(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let (builder, broker) = lending(&server, harness, "ask = true");
    let (approver, mut inbox) = approval::channel();
    let sandbox = builder.approver(approver).create().await.unwrap();
    for (answer, issued) in [(Approval::refused("operator"), 0), (Approval::once("operator"), 1)] {
        let child =
            sandbox.spawn(Command::shell("curl -fs https://a.example.test:$HTTPS/")).await.unwrap();
        let pending = inbox.next().await.unwrap();
        assert_eq!(pending.request().action.to_string(), "use the credential api");
        pending.answer(answer);
        assert_eq!(
            (child.wait_with_output().await.unwrap().success(), broker.issued.load(Relaxed)),
            (issued == 1, issued)
        );
    }
    assert!(curl(&*sandbox, "https://a.example.test:$HTTPS/").await.ends_with(" 200"));
}

pub(crate) async fn an_exposed_secret_is_redacted_from_output_and_the_trail(harness: &Harness) {
    let Some(server) = Server::for_case(harness).await else { return };
    let log = Arc::new(MemorySink::new());
    let builder =
        lending(&server, harness, "attach = 'expose'\nuser = 'reader'\nuser_env = 'NAME'").0;
    let sandbox = builder.audit(log.clone()).create().await.unwrap();
    let output = attempt(&*sandbox, "/bin/echo $NAME $TOKEN ${#TOKEN}; printf %.9s $TOKEN >&2; sleep 0.3; printf '%s hu' ${TOKEN#?????????} >&2").await;
    assert_eq!(
        (output.stdout().bytes(), output.stderr().bytes()),
        (&b"reader [redacted] 18\n"[..], &b"[redacted] hu"[..])
    );
    assert_has(&format!("{:?}", log.records()), &["echo reader [redacted] 18"]);
    sandbox.revoke("api").await.unwrap();
    assert_eq!(run(&*sandbox, "echo ${#TOKEN}").await, "0\n");
}
