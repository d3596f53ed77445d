use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::admission::Admission;
use super::{Gate, Governance};
use crate::{
    Access, Action, Approval, ApprovalRequest, Approver, AuditRecord, AuditSink, BoxError,
    Decision, Error, Identity, Outcome, Policy, Result, WORKSPACE, Workspace, async_trait,
};

/// Is the sink and the approver, and notes what each is given.
#[derive(Default)]
struct Witness {
    seen: Mutex<Vec<String>>,
    answer: Option<Approval>,
    is_broken: bool,
}

#[async_trait]
impl AuditSink for Witness {
    async fn record(&self, record: &AuditRecord) -> Result<(), BoxError> {
        if self.is_broken {
            return Err("the disk is full".into());
        }
        if !record.event.starts_with("approval") {
            self.seen.lock().push(format!(
                "{} {}",
                record.result,
                record.approver.as_deref().unwrap_or("-")
            ));
        }
        Ok(())
    }
}

#[async_trait]
impl Approver for Witness {
    async fn review(&self, _: &ApprovalRequest) -> Result<Approval, BoxError> {
        self.seen.lock().push("asked".into());
        self.answer.clone().ok_or("nobody is there".into())
    }
}

fn always(decision: Decision) -> Option<Arc<dyn Policy>> {
    Some(Arc::new(move |_: &Action| decision.clone()))
}

fn gate(witness: &Arc<Witness>, policy: Decision, ceiling: Decision) -> Gate {
    let governance = Governance {
        policy: always(policy),
        ceiling: always(ceiling),
        sink: Some(witness.clone()),
        approver: Some(witness.clone()),
        ..Governance::default()
    };
    Gate::new(Identity::new("agent", "task").unwrap(), WORKSPACE.into(), governance)
}

fn write() -> Action {
    Action::file(Access::Write, Path::new("/workspace/a"), Path::new(WORKSPACE))
}

#[tokio::test]
async fn only_what_both_rules_and_the_approver_allow_goes_ahead() {
    let [allow, ask, deny] =
        [Decision::allow("rule"), Decision::ask("rule"), Decision::deny("rule")];
    let yes = || Some(Approval::once("person"));
    for (policy, ceiling, answer, expected) in [
        (&allow, &allow, None, "started -, success -"),
        (&deny, &allow, yes(), "denied -"),
        (&allow, &deny, yes(), "denied -"),
        (&ask, &deny, yes(), "denied -"),
        (&allow, &ask, yes(), "asked, started person, success -"),
        (&ask, &allow, Some(Approval::refused("person")), "asked, denied person"),
        (&ask, &allow, None, "asked, denied -"),
    ] {
        let witness = Arc::new(Witness { answer, ..Witness::default() });
        match gate(&witness, policy.clone(), ceiling.clone()).admit(write()).await {
            Ok(permit) => permit.finish(Outcome::Success).await.unwrap(),
            Err(error) => assert!(matches!(error, Error::Denied(_)), "{error}"),
        }
        assert_eq!(witness.seen.lock().join(", "), expected);
    }
}

#[tokio::test]
async fn an_action_that_cannot_be_recorded_is_refused() {
    let witness = Arc::new(Witness { is_broken: true, ..Witness::default() });
    let admitted =
        gate(&witness, Decision::allow("rule"), Decision::allow("rule")).admit(write()).await;
    assert!(matches!(admitted, Err(Error::Audit(_))));
}

#[tokio::test]
async fn a_yes_in_advance_answers_a_question_and_lifts_no_denial() {
    for (decision, expected) in
        [(Decision::ask("rule"), "started typist"), (Decision::deny("rule"), "denied -")]
    {
        let witness = Arc::new(Witness::default());
        let admission = Admission { approved_by: Some("typist".into()), ..Admission::default() };
        gate(&witness, decision, Decision::allow("rule"))
            .pass_and_record(&write(), admission)
            .await
            .ok();
        assert_eq!(witness.seen.lock().join(", "), expected);
    }
}

#[test]
fn rules_know_the_workspace_and_the_home_by_their_usual_paths() {
    let gate = gate(&Arc::default(), Decision::allow("rule"), Decision::allow("rule"));
    gate.move_directories(&Workspace::empty(), "/home/user/app".as_ref(), Vec::new());
    gate.name_home("/home/user".as_ref(), vec!["/home/user/shown".into()]);
    for (path, usual) in [
        ("/home/user/app/a", "/workspace/a"),
        ("/home/user/application", "/home/sandbox/application"),
        ("/home/user/shown/a", "/home/user/shown/a"),
        ("/etc/passwd", "/etc/passwd"),
    ] {
        let Action::File(file) = gate.file_action(Access::Read, path.as_ref()) else {
            unreachable!()
        };
        assert_eq!(file.path, Path::new(usual));
    }
    assert_eq!(gate.real_path("/workspace/a"), Path::new("/home/user/app/a"));
}
