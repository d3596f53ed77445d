//! What an application embeds beside a real sandbox: values in JSON, the blocking API and the fake.

use std::io::ErrorKind;

use cofferdam::testing::{FakeBackend, Response};
use cofferdam::tools::Toolbox;
use cofferdam::{
    Action, ByteSize, Command, Error, Limit, Outcome, Output, Restriction, Rules, SandboxBuilder,
    Verdict, blocking,
};
use serde_json::json;

use crate::support::{assert_has, builder};

#[tokio::test]
async fn an_output_is_text_in_json_and_comes_back_whole() {
    let sandbox = builder().create().await.unwrap();
    let command = Command::shell(r"printf 0123456789; printf '\377' >&2; exit 2");
    let output = sandbox.exec(command.capture_limit(ByteSize::bytes(4))).await.unwrap();
    let value = serde_json::to_value(&output).unwrap();
    assert_eq!(value["stdout"], json!({ "head": "01", "omitted": 6, "tail": "89" }));
    assert_eq!((&value["stderr"]["head"], &value["exit"]["code"]), (&json!([255]), &json!(2)));
    let back: Output = serde_json::from_value(value).unwrap();
    assert_eq!(
        (back.exit(), back.stdout(), back.stderr()),
        (output.exit(), output.stdout(), output.stderr())
    );
}

#[tokio::test]
async fn a_reader_that_falls_behind_is_told_and_holds_up_nothing() {
    let sandbox = SandboxBuilder::new(FakeBackend::new()).create().await.unwrap();
    let mut events = sandbox.events().await.unwrap();
    for _ in 0..3000 {
        let permit = sandbox.gate().admit(Action::tool("own")).await.unwrap();
        permit.finish(Outcome::Success).await.unwrap();
    }
    for _ in 0..4096 {
        events.next().await.unwrap().unwrap();
    }
    assert_has(&events.next().await.unwrap().unwrap_err().to_string(), "missed");
    assert!(events.next().await.is_none());
}

#[test]
fn a_blocking_sandbox_needs_no_runtime_and_works_between_calls() {
    let sandbox = blocking::Sandbox::create(&builder()).unwrap();
    sandbox.write("script", "echo hello | tee out").unwrap();
    assert_eq!(sandbox.exec(Command::shell("sh script")).unwrap().stdout().to_string(), "hello\n");
    let detach = async { Ok(sandbox.as_async().spawn(Command::new("true")).await?.detach()) };
    let handle = blocking::wait(detach).unwrap();
    for _ in 0..3000 {
        if handle.exit().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }
    assert!(handle.exit().unwrap().success());
    assert_eq!(sandbox.list(".").unwrap().len(), 2);
    let patch = blocking::wait(sandbox.changes().unwrap().patch()).unwrap();
    assert_has(&String::from_utf8(patch).unwrap(), "+hello");
    assert_eq!(sandbox.destroy().unwrap().commands, 2);
}

#[tokio::test]
async fn a_blocking_call_does_not_panic_inside_another_runtime() {
    let sandbox = blocking::Sandbox::create(&builder()).unwrap();
    assert_eq!(sandbox.read("missing").unwrap_err().io_kind(), Some(ErrorKind::NotFound));
}

#[tokio::test]
async fn a_fake_says_that_it_is_one_and_follows_its_script_under_the_real_policy() {
    let fake = FakeBackend::new()
        .file("a.txt", "old\n")
        .on("make test", Response::new().stderr("failed").exit_code(2))
        .on("make test", Response::new().stdout("passed").writes("a.txt", "new\n"))
        .on("sleep 9", Response::new().reaches(Limit::Time));
    let policy = Rules::builder().command(Verdict::Deny, "rm").build().unwrap();
    let builder = SandboxBuilder::new(fake.clone()).policy(policy);
    assert!(builder.clone().require_kernel(Restriction::Network).create().await.is_err());
    let toolbox = Toolbox::new(builder.create().await.unwrap());
    let sandbox = toolbox.sandbox();
    assert_eq!(sandbox.backend(), "fake");
    assert_has(&sandbox.notes()[0], "fake");

    assert_eq!(sandbox.exec(Command::new("make").arg("test")).await.unwrap().code(), Some(2));
    let reply = toolbox.call("run_command", json!({ "command": "make test" })).await;
    assert_eq!(reply.text(), "passed\n[exit code 0]");
    assert!(sandbox.exec(Command::shell("make test")).await.unwrap().success());
    assert!(sandbox.exec(Command::shell("sleep 9")).await.unwrap().timed_out());
    assert!(matches!(sandbox.exec(Command::new("rm")).await, Err(Error::Denied(_))));
    assert_has(
        &sandbox.exec(Command::new("ls")).await.unwrap_err().to_string(),
        "no response to \"ls\"",
    );
    assert_eq!(fake.commands(), ["make test", "make test", "make test", "sleep 9", "ls"]);

    sandbox.write("d/b", "1").await.unwrap();
    sandbox.append("d/b", "2").await.unwrap();
    sandbox.rename("d", "e").await.unwrap();
    assert_eq!(sandbox.read("e/b").await.unwrap(), b"12");
    assert_eq!(sandbox.list("d").await.unwrap_err().io_kind(), Some(ErrorKind::NotFound));
    let changes = sandbox.changes().await.unwrap();
    assert_eq!(changes.iter().map(ToString::to_string).collect::<Vec<_>>(), ["M a.txt", "A e/b"]);
    assert_has(&String::from_utf8(changes.patch().await.unwrap()).unwrap(), "-old\n+new\n");
    sandbox.destroy().await.unwrap();
    assert!(matches!(sandbox.exec(Command::shell("make test")).await, Err(Error::Ended(_))));
}
