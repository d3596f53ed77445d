//! The gate, in front of a real sandbox.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cofferdam::{
    Access, Action, Approval, ApprovalRequest, Approver, AuditRecord, AuditSink, BoxError, Command,
    Decision, Error, Outcome, Workspace, async_trait,
};

use crate::support::{builder, eventually, shell};

#[derive(Default)]
struct Log {
    records: Mutex<Vec<AuditRecord>>,
    is_broken: AtomicBool,
}

#[async_trait]
impl AuditSink for Log {
    async fn record(&self, record: &AuditRecord) -> Result<(), BoxError> {
        if self.is_broken.load(SeqCst) {
            return Err("the disk is full".into());
        }
        self.records.lock().unwrap().push(record.clone());
        Ok(())
    }
}

impl Log {
    fn story(&self) -> Vec<String> {
        self.records
            .lock()
            .unwrap()
            .iter()
            .map(|record| format!("{} {}", record.event, record.result))
            .collect()
    }
}

/// Gives these answers in turn, and then none.
struct Scripted(Mutex<VecDeque<Result<Approval, BoxError>>>);

#[async_trait]
impl Approver for Scripted {
    async fn review(&self, _: &ApprovalRequest) -> Result<Approval, BoxError> {
        let answer = self.0.lock().unwrap().pop_front();
        match answer {
            Some(answer) => answer,
            None => std::future::pending().await,
        }
    }
}

fn policy(action: &Action) -> Decision {
    match action {
        Action::Run(run) if run.program.ends_with("rm") => {
            Decision::deny("no-rm").because("keep it")
        }
        Action::Run(run) if run.program.ends_with("mkdir") => Decision::ask("ask-mkdir"),
        Action::File(file)
            if file.access == Access::Write && file.path.starts_with("/workspace/locked") =>
        {
            Decision::deny("locked")
        }
        Action::Apply(apply) if apply.paths.iter().any(|path| path.ends_with("Makefile")) => {
            Decision::deny("no-makefile")
        }
        _ => Decision::allow("default"),
    }
}

fn denied_by<T: std::fmt::Debug>(result: Result<T, Error>) -> String {
    match result {
        Err(Error::Denied(denial)) => format!("{}: {}", denial.rule, denial.reason),
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn commands_files_and_apply_are_each_decided() {
    let work = tempfile::tempdir().unwrap();
    let sandbox =
        builder().workspace(Workspace::copy_on_write(&work)).policy(policy).create().await.unwrap();
    sandbox.write("free", "a").await.unwrap();
    assert_eq!(denied_by(sandbox.exec(Command::new("rm").arg("free")).await), "no-rm: keep it");
    assert!(denied_by(sandbox.write("x/../locked/a", "a").await).starts_with("locked"));
    let beneath_the_api =
        sandbox.file("locked".as_ref(), cofferdam::backend::FileOperation::Write("a".into())).await;
    assert!(denied_by(beneath_the_api).starts_with("locked"));
    assert!(
        denied_by(sandbox.exec(Command::new("mkdir").arg("d")).await).contains("nobody to ask")
    );
    assert_eq!(shell(&*sandbox, "ls").await.stdout().bytes(), b"free\n");

    sandbox.changes().await.unwrap().apply_to(&work).await.unwrap();
    sandbox.write("Makefile", "").await.unwrap();
    assert!(
        denied_by(sandbox.changes().await.unwrap().apply_to(&work).await)
            .starts_with("no-makefile")
    );
    assert!(work.path().join("free").exists() && !work.path().join("Makefile").exists());
}

#[tokio::test]
async fn an_approval_covers_only_its_exact_action_and_all_else_means_no() {
    let answers = vec![
        Ok(Approval::once("first")),
        Ok(Approval::refused("second").with_comment("not now")),
        Ok(Approval::for_sandbox("third")),
        Err("unreachable".into()),
    ];
    let log = Arc::new(Log::default());
    let asking = builder()
        .policy(policy)
        .approver(Scripted(Mutex::new(answers.into())))
        .approval_timeout(Duration::from_millis(50));
    let sandbox = asking.audit(log.clone()).create().await.unwrap();
    let make = async |name| sandbox.exec(Command::new("mkdir").args(["-p", name])).await;
    assert!(make("a").await.unwrap().success());
    assert_eq!(denied_by(make("a").await), "ask-mkdir: second refused it: not now");
    assert!(make("b").await.unwrap().success() && make("b").await.unwrap().success());
    assert!(denied_by(make("c").await).contains("unreachable"));
    assert!(denied_by(make("d").await).contains("in time"));
    assert_eq!(shell(&*sandbox, "ls").await.stdout().bytes(), b"a\nb\n");

    let records = log.records.lock().unwrap();
    let started = records
        .iter()
        .filter(|record| record.event == "command" && record.result == Outcome::Started);
    assert_eq!(
        started.filter_map(|record| record.approver.as_deref()).collect::<Vec<_>>(),
        ["first", "third", "third"]
    );
}

#[tokio::test]
async fn the_audit_trail_tells_the_story_in_order() {
    let log = Arc::new(Log::default());
    let sandbox = builder()
        .agent("fixer")
        .task("task-1")
        .policy(policy)
        .audit(log.clone())
        .create()
        .await
        .unwrap();
    shell(&*sandbox, "exit 3").await;
    sandbox.exec(Command::new("sleep").arg("60").timeout(Duration::from_millis(20))).await.unwrap();
    sandbox.exec(Command::new("rm").arg("a b")).await.unwrap_err();
    sandbox.write("a", "b").await.unwrap();
    drop(sandbox.spawn(Command::new("sleep").arg("60")).await.unwrap());
    eventually("the dropped command is recorded", || log.story().len() == 11).await;
    sandbox.destroy().await.unwrap();
    let expected = "sandbox started, enforcement success, command started, command failure, command started, command timeout, \
                    command denied, file.write started, file.write success, command started, command failure, change success, sandbox success";
    assert_eq!(log.story().join(", "), expected);

    let records = log.records.lock().unwrap();
    assert!(records.iter().map(|record| record.seq).eq(1..=13));
    assert_eq!(
        (&records[3].details["exit_code"], &records[3].details["start"]),
        (&3.into(), &3.into())
    );
    let denied = serde_json::to_value(&records[6]).unwrap();
    for (key, value) in [
        ("agent", "fixer"),
        ("task_id", "task-1"),
        ("command", "rm 'a b'"),
        ("rule", "no-rm"),
        ("result", "denied"),
    ] {
        assert_eq!(denied[key], value);
    }
    assert_eq!(denied["sandbox"], sandbox.id().to_string());
}

#[tokio::test]
async fn a_failing_sink_stops_the_action_unless_it_is_best_effort() {
    for is_best_effort in [false, true] {
        let log = Arc::new(Log::default());
        let audited = if is_best_effort {
            builder().audit_best_effort(log.clone())
        } else {
            builder().audit(log.clone())
        };
        let sandbox = audited.create().await.unwrap();
        log.is_broken.store(true, SeqCst);
        let result = sandbox.exec(Command::new("touch").arg("made")).await;
        assert_eq!(matches!(result, Err(Error::Audit(_))), !is_best_effort);
        log.is_broken.store(false, SeqCst);
        assert_eq!(sandbox.stat("made").await.is_ok(), is_best_effort);
    }
}
