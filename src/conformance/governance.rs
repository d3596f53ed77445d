//! Policy, approval and audit hold however a program is started.

use std::time::Duration;

use super::harness::{Harness, run};
use crate::approval::{self, Requests};
use crate::audit::MemorySink;
use crate::{Approval, Command, Error, Outcome, Output, Rules, Sandbox, SandboxBuilder, Verdict};

const POLICY: &str = "[commands]\nask = ['kubectl', 'terraform apply']\nallow = ['kubectl get', 'kubectl logs']\ndeny = ['terraform destroy']";

fn governed(harness: &Harness) -> SandboxBuilder {
    harness.builder().policy(Rules::from_toml(POLICY).unwrap())
}

/// A sandbox whose `terraform` and `kubectl` note that they ran.
async fn with_tools(builder: SandboxBuilder) -> Box<dyn Sandbox> {
    let sandbox = builder.create().await.unwrap();
    let tool = format!("#!/bin/sh\necho \"$*\" >> {}/ran\n", sandbox.workspace().display());
    sandbox.write("bin/terraform", tool).await.unwrap();
    run(&*sandbox, "chmod +x bin/*; cp bin/terraform bin/kubectl; ln -s terraform bin/tf; ln -s bin again; : > ran").await;
    sandbox
}

/// Gives a command a `PATH` that leads to those tools twice.
fn finding_tools(sandbox: &dyn Sandbox, command: Command) -> Command {
    let workspace = sandbox.workspace().display();
    command.env("PATH", format!("{workspace}/none:{workspace}/bin:{workspace}/again:/usr/bin:/bin"))
}

fn script(sandbox: &dyn Sandbox, script: &str) -> Command {
    finding_tools(sandbox, Command::shell(script))
}

async fn attempt(sandbox: &dyn Sandbox, text: &str) -> Output {
    sandbox.exec(script(sandbox, text)).await.unwrap()
}

async fn asking(harness: &Harness) -> (Box<dyn Sandbox>, Requests) {
    let (approver, requests) = approval::channel();
    (with_tools(governed(harness).approver(approver)).await, requests)
}

async fn times_run(sandbox: &dyn Sandbox) -> usize {
    run(sandbox, "cat ran; : > ran").await.lines().count()
}

/// Gives every request the same answer, and returns how many there were.
async fn count_requests(
    sandbox: &dyn Sandbox,
    requests: &mut Requests,
    command: Command,
    answer: &Approval,
) -> usize {
    let mut running = sandbox.exec(finding_tools(sandbox, command));
    let mut count = 0;
    loop {
        tokio::select! {
            _ = &mut running => return count,
            Some(pending) = requests.next() => count += usize::from(pending.answer(answer.clone())),
        }
    }
}

pub(super) async fn a_rule_asks_once_however_the_program_is_started(harness: &Harness) {
    let (sandbox, mut requests) = asking(harness).await;
    sandbox.write("Makefile", "all:\n\t@sh -c 'terraform apply'\n").await.unwrap();
    run(&*sandbox, r#"mkdir shims; printf '#!/bin/sh\nexec terraform "$@"' > shims/terraform; chmod +x shims/*"#).await;
    let mut scripts = vec![
        "terraform apply",
        "terraform -chdir=infra apply",
        "$PWD/bin/terraform apply",
        "cd bin; ./tf apply",
        "sh -c \"sh -c 'terraform apply'\"",
        "env A=b terraform apply",
        "timeout 60 terraform apply",
        "echo apply | xargs terraform",
        "echo $(terraform apply)",
        "shims/terraform apply",
        "kubectl -n get delete svc web",
    ];
    for (needed, script) in [
        ("make", "make"),
        ("python3", "python3 -c 'import subprocess; subprocess.run([\"terraform\", \"apply\"])'"),
        (
            "python3",
            "python3 -c 'import ctypes, os; ctypes.CDLL(None).prctl(4, 0); os.execvp(\"terraform\", [\"x\", \"apply\"])'",
        ),
        (
            "python3",
            "python3 -c 'import os; os.dup2(os.open(\"bin/terraform\", 0), 9); os.execve(9, [\"x\", \"apply\"], {})'",
        ),
    ] {
        scripts.extend(harness.with_program(needed).await.map(|_| script));
    }
    let direct =
        ["terraform", "tf", "shims/terraform"].map(|program| Command::new(program).arg("apply"));
    for command in scripts.into_iter().map(Command::shell).chain(direct) {
        for (answer, runs) in [(Approval::once("test"), 1), (Approval::refused("test"), 0)] {
            let asked = count_requests(&*sandbox, &mut requests, command.clone(), &answer).await;
            assert_eq!((asked, times_run(&*sandbox).await), (1, runs), "{command}");
        }
    }
    let harmless = Command::shell(
        "kubectl -n staging get pods; kubectl logs delete; terraform plan; /bin/echo terraform apply",
    );
    assert_eq!(
        count_requests(&*sandbox, &mut requests, harmless, &Approval::refused("test")).await,
        0
    );
    assert_eq!(times_run(&*sandbox).await, 3);
}

pub(super) async fn a_denied_program_says_why_on_its_stderr_and_in_the_result(harness: &Harness) {
    let sandbox = with_tools(governed(harness)).await;
    let output = attempt(
        &*sandbox,
        "terraform destroy 2> errors; echo $?; env terraform apply; no-such; echo $?; cat errors",
    )
    .await;
    let stdout = output.stdout().to_string();
    let stderr = output.stderr().to_string();
    let tool = sandbox.workspace().join("bin/terraform");
    let denial = format!("denied: run {} destroy (rule: terraform destroy)", tool.display());
    assert!(stdout.starts_with(&format!("126\n127\ncofferdam: {denial}")), "{output:?}");
    assert!(
        stderr.contains("(rule: terraform apply): it needs approval, and there is nobody to ask\n"),
        "{output:?}"
    );
    assert_eq!(
        output.denials().iter().map(|denial| &denial.rule).collect::<Vec<_>>(),
        ["terraform destroy", "terraform apply"]
    );
    let direct = finding_tools(&*sandbox, Command::new("tf").arg("destroy"));
    assert!(matches!(sandbox.exec(direct).await, Err(Error::Denied(_))));
    assert!(matches!(sandbox.exec(Command::new("./ran")).await, Err(Error::NotExecutable { .. })));
    assert_eq!(times_run(&*sandbox).await, 0);
}

pub(super) async fn waiting_for_approval_pauses_only_that_commands_timeout(harness: &Harness) {
    let (sandbox, mut requests) = asking(harness).await;
    let second = Duration::from_secs(1);
    let waiting = sandbox
        .spawn(script(&*sandbox, "terraform apply; echo went on; sleep 60").timeout(second))
        .await
        .unwrap();
    let pending = requests.next().await.unwrap();
    assert!(
        sandbox.exec(Command::shell("sleep 60").timeout(2 * second)).await.unwrap().timed_out()
    );
    assert!(pending.answer(Approval::once("test")));
    let output = waiting.wait_with_output().await.unwrap();
    assert!(output.timed_out() && output.stdout().bytes() == b"went on\n", "{output:?}");
}

pub(super) async fn a_request_is_withdrawn_when_its_process_is_killed(harness: &Harness) {
    let (sandbox, mut requests) = asking(harness).await;
    let waiting = sandbox.spawn(script(&*sandbox, "terraform apply; :")).await.unwrap();
    let mut pending = requests.next().await.unwrap();
    drop(waiting);
    pending.withdrawn().await;
    assert!(!pending.answer(Approval::once("too late")));
    assert_eq!(times_run(&*sandbox).await, 0);
}

pub(super) async fn what_a_finished_command_left_behind_is_still_governed(harness: &Harness) {
    let (sandbox, mut requests) = asking(harness).await;
    let later =
        "(until [ -e go ]; do sleep 0.02; done; terraform apply || touch over) >/dev/null 2>&1 &";
    assert!(attempt(&*sandbox, later).await.success());
    run(&*sandbox, "touch go").await;
    assert!(requests.next().await.unwrap().answer(Approval::refused("test")));
    run(&*sandbox, "until [ -e over ]; do sleep 0.02; done").await;
    assert_eq!(times_run(&*sandbox).await, 0);
}

pub(super) async fn live_rules_can_be_replaced_but_not_past_the_ceiling(harness: &Harness) {
    let ceiling = Rules::builder().command(Verdict::Deny, "terraform destroy").build().unwrap();
    let sandbox = with_tools(governed(harness).ceiling(ceiling)).await;
    assert!(!attempt(&*sandbox, "terraform apply").await.success());
    sandbox
        .gate()
        .replace_policy(
            Rules::builder().command(Verdict::Allow, "terraform destroy").build().unwrap(),
        )
        .await
        .unwrap();
    assert!(
        attempt(&*sandbox, "terraform apply").await.success()
            && !attempt(&*sandbox, "terraform destroy").await.success()
    );
}

pub(super) async fn a_file_rule_holds_through_links_and_inside_trees(harness: &Harness) {
    let out = harness.directory("out", "");
    let tree = harness.directory("tree", "touch a.key");
    let sandbox = harness
        .builder()
        .policy(Rules::builder().file(Verdict::Deny, "*.key").build().unwrap())
        .create()
        .await
        .unwrap();
    run(&*sandbox, "mkdir d e; touch d/a.key e/free; ln -s d/a.key link; ln -s new.key dangling")
        .await;
    for result in [
        sandbox.read("link").await.map(drop),
        sandbox.write("dangling", "a").await,
        sandbox.remove("d").await,
        sandbox.copy_out("d", &out).await.map(drop),
        sandbox.collect(["**"], &out).await.map(drop),
        sandbox.copy_in(&tree, "e").await.map(drop),
        sandbox.append("link", "a").await,
        sandbox.set_mode("link", 0o600).await,
        sandbox.real_path("link").await.map(drop),
        sandbox.reader("link").await.map(drop),
        sandbox.writer("dangling").await.map(drop),
        sandbox.rename("d/a.key", "plain").await,
        sandbox.rename("d", "moved").await,
        sandbox.rename("e/free", "e/b.key").await,
    ] {
        assert!(matches!(result, Err(Error::Denied(_))), "{result:?}");
    }
    assert_eq!(sandbox.copy_out("e", &out).await.unwrap().files.len(), 1);
    sandbox.rename("e", "moved").await.unwrap();
    sandbox.remove("link").await.unwrap();
}

pub(super) async fn the_trail_has_every_program_with_its_parent_and_every_change(
    harness: &Harness,
) {
    let log = MemorySink::new();
    let sandbox = governed(harness).audit(log.clone()).redact("it's HUSH").create().await.unwrap();
    run(&*sandbox, r#"sh -c '/bin/true "$A"; :' > /dev/null; /bin/echo "it's HUSH" >/dev/null; printf abc > made"#).await;
    sandbox.destroy().await.unwrap();

    let mut records = log.records();
    // Only a backend that has an image decides on one.
    records.retain(|record| record.event != "image");
    let story: Vec<_> = records.iter().map(|record| record.event.as_str()).collect();
    assert_eq!(
        story,
        [
            "sandbox",
            "enforcement",
            "command",
            "exec",
            "exec",
            "exec",
            "command",
            "change",
            "sandbox"
        ]
    );
    assert!(records[0].details["policy"].as_str().unwrap().starts_with("sha256:"));
    assert_eq!(
        (&records[4].details["parent"], &records[4].details["within"]),
        (&records[3].details["pid"], &records[2].step.into())
    );
    assert_eq!(
        (records[5].command.as_deref(), records[5].result),
        (Some("/bin/echo '[redacted]'"), Outcome::Started)
    );
    assert_eq!(
        records[7].details["sha256"],
        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    );
}
