//! A sandbox that is served to other processes.

mod conformance;

use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use cofferdam::remote::{ApprovalQueue, Registry, RemoteSandbox, Server};
use cofferdam::tools::Toolbox;
use cofferdam::{Action, Approval, Command, Ending, Error, Event, Rules, Sandbox};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{assert_has, builder, fail, run};

/// The server, and with it the sandbox, goes when its last client does.
async fn connect(server: Server) -> RemoteSandbox {
    let (ours, theirs) = tokio::io::duplex(256 << 10);
    tokio::spawn(async move { server.serve(theirs).await });
    RemoteSandbox::connect(ours).await.unwrap()
}

async fn until(mut holds: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), waiting).await.unwrap();
}

fn rules(text: &str) -> Rules {
    Rules::from_toml(text).unwrap()
}

#[tokio::test]
async fn a_new_client_finds_the_sandbox_by_name_with_its_background_processes() {
    let directory = tempfile::tempdir().unwrap();
    // A socket's own path could not be this long.
    let registry = Registry::open(directory.path().join("x".repeat(120))).unwrap();
    assert_eq!(registry.connect("dev").await.unwrap_err().io_kind(), Some(ErrorKind::NotFound));
    let listener = registry.listen("dev").await.unwrap();
    assert_eq!(registry.listen("dev").await.unwrap_err().io_kind(), Some(ErrorKind::AddrInUse));
    let server = Server::new(builder().create().await.unwrap());
    let serving = tokio::spawn(async move { server.serve_all(&listener).await });

    let first = registry.connect("dev").await.unwrap();
    let echo =
        Command::shell("echo earlier; while read line; do echo got $line; done").stdin_piped();
    first.spawn(echo).await.unwrap().detach();
    let foreground = first.spawn(Command::shell("sleep 3007; true")).await.unwrap();
    until(async || first.background_processes().await.unwrap().len() == 1).await;
    drop((first, foreground));

    let second = registry.connect("dev").await.unwrap();
    let id = second.background_processes().await.unwrap()[0].id;
    until(async || second.recent_output(id).await.unwrap() == b"earlier\n").await;
    let child = second.attach(id).await.unwrap();
    child.handle().write("later\n").await.unwrap();
    child.handle().close_stdin();
    assert_eq!(
        child.wait_with_output().await.unwrap().stdout().to_string(),
        "earlier\ngot later\n"
    );
    until(async || second.current_usage().await.unwrap().processes == 0).await;

    serving.abort();
    assert_eq!(second.ended().await, Ending::Lost);
    assert!(!registry.is_served("dev"));
}

#[tokio::test]
async fn a_bad_name_and_a_directory_that_others_can_enter_are_refused() {
    let directory = tempfile::tempdir().unwrap();
    let registry = Registry::open(directory.path().join("own")).unwrap();
    for name in ["", "../up", ".hidden", "a b", &"x".repeat(65)] {
        assert_has(&registry.listen(name).await.unwrap_err().to_string(), "invalid name");
    }
    std::fs::set_permissions(directory.path(), PermissionsExt::from_mode(0o755)).unwrap();
    assert_has(&Registry::open(directory.path()).unwrap_err().to_string(), "chmod 700");
}

#[tokio::test]
async fn a_client_can_neither_skip_the_gate_nor_use_what_it_was_not_granted() {
    let policy =
        rules("commands.deny = ['id']\ntools.deny = ['write_file']\nfiles.deny = ['read private']");
    let server = Server::new(builder().policy(policy).create().await.unwrap());
    let client = connect(server.clone()).await;
    assert!(matches!(client.exec(Command::new("id")).await, Err(Error::Denied(_))));
    assert_has(&fail(&client, "echo word > private; echo word > public; id").await, "denied");
    assert!(matches!(client.read("private").await, Err(Error::Denied(_))));
    assert_has(
        &client.gate().replace_policy(rules("")).await.unwrap_err().to_string(),
        "only the process",
    );
    assert!(client.gate().admit(Action::run("forged", ["record"])).await.is_err());
    assert_has(&client.waiting_approvals().await.unwrap_err().to_string(), "allow_approvals");

    let host = tempfile::tempdir().unwrap();
    let changes = client.changes().await.unwrap();
    for refused in [
        changes.apply_to(host.path()).await,
        client.copy_out("public", host.path().join("out")).await.map(drop),
        client.copy_in(host.path(), "in").await.map(drop),
        client.forward_port(80, 0).await.map(drop),
    ] {
        assert_has(&refused.unwrap_err().to_string(), "allow_host_access");
    }
    let granted = connect(server.allow_host_access()).await;
    granted.changes().await.unwrap().apply_to(host.path()).await.unwrap();
    assert!(host.path().join("public").exists());

    let toolbox = Toolbox::new(Box::new(client) as Box<dyn Sandbox>);
    assert_has(
        toolbox.call("write_file", json!({ "path": "a", "content": "" })).await.text(),
        "denied",
    );
    let found = toolbox.call("search_files", json!({ "pattern": "word" })).await;
    assert!(found.text().contains("public") && !found.text().contains("private"), "{found:?}");
}

#[tokio::test]
async fn one_client_answers_what_anothers_command_waits_for() {
    let approvals = ApprovalQueue::new();
    let sandbox = builder()
        .policy(rules("commands.ask = ['id']"))
        .approver(approvals.clone())
        .create()
        .await
        .unwrap();
    let server = Server::new(sandbox);
    let worker = connect(server.clone()).await;
    let person = connect(server.allow_approvals(approvals)).await;
    let answer = async {
        until(async || !person.waiting_approvals().await.unwrap().is_empty()).await;
        let waiting = person.waiting_approvals().await.unwrap().remove(0);
        assert!(worker.answer(waiting.id, Approval::once("itself")).await.is_err());
        person
            .answer(waiting.id, Approval::refused("a person").with_comment("not now"))
            .await
            .unwrap();
        assert!(person.answer(waiting.id, Approval::once("a person")).await.is_err());
    };
    let (refused, ()) = tokio::join!(fail(&worker, "id"), answer);
    assert_has(&refused, "not now");

    let approver = cofferdam::approval::from_fn(|_| async { Ok(Approval::once("a person")) });
    tokio::select! {
        output = run(&worker, "id") => assert_has(&output, "sandbox"),
        ended = person.answer_with(&approver) => panic!("{ended:?}"),
    }
}

#[tokio::test]
async fn a_client_that_stops_reading_stalls_neither_a_background_process_nor_another_client() {
    let server = Server::new(builder().create().await.unwrap());
    let slow = connect(server.clone()).await;
    let other = connect(server).await;
    let flood = Command::shell("head -c 20000000 /dev/zero; echo last");
    let (id, mut unread) = slow.spawn_background(flood).await.unwrap();
    assert_eq!(run(&slow, "echo same").await, "same\n");
    until(async || !other.background_processes().await.unwrap()[0].is_running).await;
    let recent = other.recent_output(id).await.unwrap();
    assert!(recent.ends_with(b"last\n") && recent.len() <= 512 << 10);
    while !matches!(unread.next_event().await.unwrap(), Event::Stderr(data) if data.ends_with(b"missed here]\r\n"))
    {
    }
}

#[tokio::test]
async fn another_version_or_another_protocol_is_named_with_its_fix() {
    for (greeting, expected) in
        [("cofferdam remote 999\n", "version 999"), ("SSH-2.0-x\r\n", "does not speak")]
    {
        let (ours, mut theirs) = tokio::io::duplex(1024);
        theirs.write_all(greeting.as_bytes()).await.unwrap();
        assert_has(&RemoteSandbox::connect(ours).await.unwrap_err().to_string(), expected);
        assert_eq!(theirs.read_u8().await.unwrap(), b'c');
    }
}

#[tokio::test]
async fn a_client_learns_the_facts_and_the_end() {
    let client = connect(Server::new(builder().task("demo").create().await.unwrap())).await;
    assert_eq!(
        (client.identity().task(), client.backend(), client.ending()),
        ("demo", "process", None)
    );
    assert!(client.time_remaining().unwrap() > Duration::from_secs(600));
    client.stop().await.unwrap();
    assert_eq!(client.ending(), Some(Ending::Stopped));
    assert_eq!(client.time_remaining(), Some(Duration::ZERO));
}
