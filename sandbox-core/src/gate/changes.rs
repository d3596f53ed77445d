//! Changes, on their way into the trail and through the gate.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tracing::Instrument;

use super::Gate;
use crate::backend::ChangeStore;
use crate::text::printable;
use crate::{
    Action, Applied, ApplyOptions, AuditRecord, Change, Changes, Error, LineCounts, Outcome,
    RefChange, Result, Sandbox, Verdict,
};

/// How long the end of a sandbox waits for its last changes, for the sake of the trail alone.
const LAST_COLLECTION_TIMEOUT: Duration = Duration::from_secs(120);

/// The last record of each changed path, so that it is not repeated.
#[derive(Default)]
pub(super) struct ChangeLog(Mutex<HashMap<PathBuf, Value>>);

impl ChangeLog {
    pub(super) async fn collect(&self, sandbox: &dyn Sandbox) -> Result<Changes> {
        let changes = sandbox.changes().await?;
        self.record(sandbox.gate(), &changes).await?;
        Ok(govern(sandbox.gate().clone(), changes))
    }

    async fn record(&self, gate: &Gate, changes: &Changes) -> Result<()> {
        let journal = &gate.0.journal;
        if !journal.is_kept() {
            return Ok(());
        }
        let digests = changes.store.digests().await?;
        let mut recorded = self.0.lock().await;
        for Change { path, kind, withheld, is_ignored, .. } in changes.all.iter() {
            let kind = format!("{kind:?}").to_lowercase();
            let withheld = withheld.map(|reason| reason.to_string());
            let ignored = is_ignored.then_some(true);
            let digest = digests.get(path);
            let details =
                json!({ "kind": kind, "sha256": digest, "withheld": withheld, "ignored": ignored });
            if recorded.get(path) != Some(&details) {
                let record = AuditRecord {
                    resource: Some(printable(path)),
                    ..journal.record("change", Outcome::Success)
                };
                journal.write(record.with(details.clone())).await?;
                recorded.insert(path.clone(), details);
            }
        }
        for RefChange { repository, name, before, after, .. } in changes.refs() {
            let path = repository.join(".git").join(name);
            let details = json!({ "kind": "ref", "before": before, "after": after });
            if recorded.get(&path) != Some(&details) {
                let mut record = journal.record("change", Outcome::Success);
                record.resource = Some(printable(&path));
                journal.write(record.with(details.clone())).await?;
                recorded.insert(path, details);
            }
        }
        Ok(())
    }

    /// The trail has the changes even if the application never asks for them.
    pub(super) async fn record_last(&self, sandbox: &dyn Sandbox) -> Result<()> {
        let journal = &sandbox.gate().0.journal;
        let error = match tokio::time::timeout(LAST_COLLECTION_TIMEOUT, sandbox.changes()).await {
            Ok(Ok(changes)) => return self.record(sandbox.gate(), &changes).await,
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("collecting the changes took over {LAST_COLLECTION_TIMEOUT:?}"),
        };
        let record = journal.record("change", Outcome::Failure).with(json!({ "error": error }));
        journal.write(record).await.map(drop)
    }
}

/// The same changes, with their apply behind the gate.
pub(crate) fn govern(gate: Gate, changes: Changes) -> Changes {
    let store = Arc::new(GovernedStore { gate, inner: changes.clone() });
    Changes { store, ..changes }
}

struct GovernedStore {
    gate: Gate,
    inner: Changes,
}

#[async_trait]
impl ChangeStore for GovernedStore {
    fn as_any(&self) -> Option<&dyn std::any::Any> {
        self.inner.store.as_any()
    }

    async fn patch(&self) -> Result<Vec<u8>> {
        self.inner.patch().await
    }

    async fn save_patch(&self, file: &Path) -> Result<()> {
        self.inner.save_patch(file).await
    }

    async fn save_selected_patch(&self, file: &Path, options: &ApplyOptions) -> Result<()> {
        self.inner.save_patch_with(file, options).await
    }

    async fn line_counts(&self, options: &ApplyOptions) -> Result<BTreeMap<PathBuf, LineCounts>> {
        self.inner.line_counts(options).await
    }

    async fn write_patch(
        &self,
        out: Box<dyn std::io::Write + Send>,
        options: &ApplyOptions,
    ) -> Result<()> {
        self.inner.write_patch(out, options).await
    }

    async fn apply(&self, directory: &Path, options: &ApplyOptions) -> Result<()> {
        self.apply_selected(directory, options).await.map(drop)
    }

    async fn apply_selected(&self, directory: &Path, options: &ApplyOptions) -> Result<Applied> {
        let directory = std::path::absolute(directory)
            .map_err(|error| Error::io("apply to", directory, error))?;
        let leaves_commits = self.must_leave_commits(&directory, options);
        let options =
            options.clone().include_commits(options.includes_commits() && !leaves_commits);
        let permit = self.gate.admit(self.action(&directory, &options)).await?;
        let span =
            tracing::info_span!("apply", sandbox = %self.gate.identity().sandbox(), ?directory);
        let result = self.inner.apply(&directory, &options).instrument(span).await;
        let result = permit.conclude(result, |_| Value::Null).await;
        // The sandbox may be gone by now, and with it the flush at its end.
        let flushed = self.gate.0.journal.flush().await;
        let mut applied = result?;
        flushed?;
        if leaves_commits {
            let note =
                "the commits were left out, because the policy denies a path that they touch";
            applied.notes.push(note.into());
        }
        Ok(applied)
    }
}

impl GovernedStore {
    /// The rules see the selected files, and every path that the commits touch.
    fn action(&self, directory: &Path, options: &ApplyOptions) -> Action {
        let selected = self.inner.all.iter().filter(|change| options.selects(change));
        let mut paths: BTreeSet<&PathBuf> = selected.map(|change| &change.path).collect();
        if options.includes_commits() {
            paths.extend(self.inner.refs.iter().flat_map(|changed| &changed.paths));
        }
        Action::apply(directory, paths)
    }

    /// Commits come along with any selection of files, but must not make an allowed one impossible.
    fn must_leave_commits(&self, directory: &Path, options: &ApplyOptions) -> bool {
        let is_asked_for =
            |changed: &RefChange| options.selects_path(&changed.repository.join(".git"), false);
        options.includes_commits()
            && !self.inner.refs.is_empty()
            && !self.inner.refs.iter().any(is_asked_for)
            && self.gate.decide(&self.action(directory, options)).verdict() == Verdict::Deny
    }
}
