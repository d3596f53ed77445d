//! Images and root inside, on their way through the gate.

use secrecy::SecretString;
use serde_json::{Value, json};

use super::{Admission, Gate};
use crate::{Action, Error, Result, RunAs, Verdict};

impl Gate {
    pub(crate) fn allows_root(&self) -> bool {
        self.policy().is_some_and(|policy| policy.root() != Verdict::Deny)
    }

    /// The text as a record would have it, with no secret in it.
    pub fn redacted(&self, text: impl Into<String>) -> String {
        let mut text = text.into();
        self.0.journal.redaction.clean(&mut text);
        text
    }

    /// Every secret that the sandbox may have seen.
    pub(crate) fn secrets(&self) -> Vec<SecretString> {
        [self.0.journal.redaction.known(), self.0.leased.known()].concat()
    }

    /// Lets an action through that has no end of its own to record.
    pub(crate) async fn admit_and_record(&self, action: &Action, details: Value) -> Result<()> {
        self.pass_and_record(action, Admission::with_details(details)).await.map(drop)
    }

    /// `within` is the record of the command that asks, if one does. Nobody is asked to approve what
    /// the sandbox cannot do.
    pub(super) async fn admit_user(
        &self,
        mut run: RunAs,
        has_root: bool,
        within: Option<u64>,
    ) -> Result<()> {
        if !has_root && self.allows_root() {
            return Err(Error::Unavailable {
                reason: "this sandbox has no root inside".into(),
                fix: "create it from an image, with a policy that grants root from the start"
                    .into(),
            });
        }
        for variable in &mut run.env {
            self.0.journal.redaction.clean(variable);
            self.0.leased.clean(variable);
        }
        self.admit_and_record(&Action::RunAs(run), json!({ "within": within })).await
    }
}
