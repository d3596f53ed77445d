//! Puts an apply of saved work under the rules, and into the log, that its sandbox had.

use std::path::Path;
use std::sync::Arc;

use cofferdam_audit::{FanOut, JsonlSink};
use cofferdam_policy::Rules;
use cofferdam_runtime::{
    AuditSink, Changes, Error, Governance, Identity, Narrowed, Policy, Result, StoredRules,
};

use super::record::Record;
use crate::legacy;

/// The labels under which work has the paths of its sandbox's audit log, and of that log's key.
pub const AUDIT_LABELS: [&str; 2] = ["audit", "audit-key"];

type Loaded = Result<Vec<Rules>>;

/// What the caller adds to the work's own rules, or takes from them.
#[derive(Debug, Clone, Default)]
pub(super) struct Terms {
    pub(super) overrules_policy: bool,
    pub(super) added: Governance,
}

/// Opens an audit log, with the key in a file if it has one.
pub fn open_log(log: &Path, key: Option<&Path>) -> Result<JsonlSink> {
    let Some(key) = key else { return JsonlSink::open(log) };
    JsonlSink::open_keyed(log, cofferdam_audit::read_key(key)?)
}

impl Terms {
    /// Rules that cannot be had must not keep anybody from looking, so they fail only the apply.
    pub(super) fn govern(&self, record: &Record, changes: Changes) -> Result<Changes> {
        let mut governance = self.added.clone();
        if let Err(error) = self.add_own(record, &mut governance) {
            let reason = format!("{error}; --overrule-policy applies the work all the same");
            let refuse =
                move |_: &_| cofferdam_runtime::Decision::deny("stored rules").because(&*reason);
            governance.policy = Some(Arc::new(refuse));
        }
        Ok(governance.govern(Identity::new(&record.agent, &record.task)?, changes))
    }

    fn add_own(&self, record: &Record, governance: &mut Governance) -> Result<()> {
        let [policy, ceiling] = match record.labels.get(StoredRules::LABEL) {
            Some(label) => {
                let StoredRules { policy, ceiling } = StoredRules::from_label(label)?;
                [policy, ceiling].map(parse)
            }
            None => legacy::rules_named_in(&record.labels),
        };
        if !self.overrules_policy {
            governance.policy = all_of(None, policy?);
        }
        governance.ceiling = all_of(governance.ceiling.take(), self.unless_overruled(ceiling)?);

        let [log, key] = AUDIT_LABELS.map(|label| record.labels.get(label).map(Path::new));
        let own = self.unless_overruled(log.map(|log| open_log(log, key)).transpose())?;
        let own = own.map(|sink| Arc::new(sink) as Arc<dyn AuditSink>);
        governance.sink = match (own, governance.sink.take()) {
            (Some(own), Some(added)) => Some(Arc::new(FanOut::new().with(own).with(added))),
            (own, added) => own.or(added),
        };
        Ok(())
    }

    /// Overruling does without what cannot be had. It never sets aside a ceiling or a log that can.
    fn unless_overruled<T: Default>(&self, loaded: Result<T>) -> Result<T> {
        if self.overrules_policy { Ok(loaded.unwrap_or_default()) } else { loaded }
    }
}

fn parse(texts: Option<Vec<String>>) -> Loaded {
    let in_code =
        || Error::Other("the work was made under rules that exist only in a program's code".into());
    texts.ok_or_else(in_code)?.iter().map(|text| Rules::from_toml(text)).collect()
}

/// The strictest of them decides.
fn all_of(mut combined: Option<Arc<dyn Policy>>, others: Vec<Rules>) -> Option<Arc<dyn Policy>> {
    for rules in others {
        combined = Some(match combined {
            Some(above) => Arc::new(Narrowed::new(above, rules)),
            None => Arc::new(rules),
        });
    }
    combined
}
