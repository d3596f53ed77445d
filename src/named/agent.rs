//! Lends a name to the sandbox of an agent, so that it can be reached and amended like a named one.

use std::io::ErrorKind;
use std::sync::Arc;

use super::amend::Live;
use super::{NamedSandbox, Record};
use crate::config::{Config, Plan};
use crate::remote::Listener;
use crate::{Error, ForwardedPort, Result, Sandbox};

const MOST_NAMES: usize = 100;

/// The name that an agent's sandbox has for as long as this value is held. It is made of the agent's and the
/// project's, as in `claude-app`.
pub struct AgentName {
    live: Live,
    listener: Listener,
}

impl AgentName {
    /// Claims a name for the sandbox that the plan is about to make, and lets its policy be amended. If the
    /// agent `resumes`, the amendments of its last run hold again. If a person `attends`, the plan's approver
    /// is also asked about hosts that no rule names.
    pub async fn claim(plan: &mut Plan, resumes: bool, attends: bool) -> Result<Self> {
        let store =
            plan.store.clone().ok_or_else(|| Error::invalid("usage", "an agent needs a store"))?;
        let mut record = record_of(plan)?;
        let project = record
            .config
            .workspace
            .as_deref()
            .and_then(|path| path.file_name())
            .unwrap_or_default();
        let first = format!(
            "{}-{}",
            plan.config.agent.as_deref().unwrap_or("agent"),
            project.to_string_lossy()
        );
        let is_plain = |letter: &char| letter.is_ascii_alphanumeric() || "-_".contains(*letter);
        let first: String = first.chars().filter(is_plain).take(48).collect();
        let first = first.trim_matches(['-', '_']);

        for number in 1..=MOST_NAMES {
            let name = if number == 1 { first.into() } else { format!("{first}-{number}") };
            let named = NamedSandbox::at(&store, &name)?;
            // A record that cannot be read is of no use to anybody, and is replaced.
            let last = named.record().ok();
            let is_anothers = |last: &Record| {
                let project = last.config.workspace.as_ref();
                project != record.config.workspace.as_ref()
                    && project.is_some_and(|path| path.exists())
            };
            if named.exists() || last.as_ref().is_some_and(is_anothers) {
                continue;
            }
            let listener = match named.registry.listen(&name).await {
                Err(error) if error.io_kind() == Some(ErrorKind::AddrInUse) => continue,
                listener => listener?,
            };
            if resumes
                && let Some(last) = last
                && last.config.workspace == record.config.workspace
            {
                record.amendments = last.amendments;
                let published = last.config.publish.into_iter();
                plan.config
                    .publish
                    .extend(published.filter(|port| !record.config.publish.contains(port)));
                record.config.publish.clone_from(&plan.config.publish);
            }
            named.write(&record)?;
            let live = Live::prepare(&named, plan, record.amendments, move || attends)?;
            return Ok(Self { live, listener });
        }
        Err(Error::invalid(
            "name",
            format!("{MOST_NAMES} sandboxes are named like {first} already"),
        ))
    }

    /// The name.
    pub fn as_str(&self) -> &str {
        self.live.named.name()
    }

    /// Serves the plan's sandbox under the name, and returns only with an error. `ports` are those of
    /// [`Plan::prepare`].
    pub async fn serve(
        self,
        sandbox: &Arc<dyn Sandbox>,
        plan: &Plan,
        ports: &[ForwardedPort],
    ) -> Result<()> {
        let mut record = self.live.named.record()?;
        record.work.extend(sandbox.work_id().map(Into::into));
        self.live.named.write(&record)?;
        self.live.begin(sandbox, plan, ports)?.serve_all(&self.listener).await
    }
}

cofferdam_runtime::debug_shows!(AgentName, as_str());

/// No sandbox is started from this record. It has only what clients need, and so none of the secrets that
/// other settings may hold.
fn record_of(plan: &Plan) -> Result<Record> {
    let config = Config {
        workspace: plan.config.directory().and_then(|directory| directory.canonicalize().ok()),
        policy: plan.config.policy.clone(),
        publish: plan.config.publish.clone(),
        workdir: plan.config.workdir.clone(),
        user: plan.config.user.clone(),
        ..Config::default()
    };
    let mut record = Record::new(config, None)?;
    record.agent.clone_from(&plan.agent);
    Ok(record)
}
