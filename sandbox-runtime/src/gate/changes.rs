//! Changes, on their way into the trail and through the gate.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::Mutex;
use tracing::Instrument;

use super::{Admission, Gate};
use crate::text::printable;
use crate::{
    Action, Applied, ApplyOptions, Change, Changes, Error, Outcome, RefChange, Result, Sandbox,
    Verdict,
};

/// How long the end of a sandbox waits for its last changes, for the sake of the trail alone.
const LAST_COLLECTION_TIMEOUT: Duration = Duration::from_secs(120);

/// The last record of each changed path, so that it is not repeated.
#[derive(Default)]
pub(super) struct ChangeLog(Mutex<HashMap<PathBuf, Value>>);

impl ChangeLog {
    pub(super) async fn collect(&self, sandbox: &dyn Sandbox) -> Result<Changes> {
        let mut changes = sandbox.changes().await?;
        self.record(sandbox.gate(), &changes).await?;
        changes.gate = Some(sandbox.gate().clone());
        Ok(changes)
    }

    /// The trail has the digest of each changed file, so a sandbox with one must still copy them all.
    pub(super) async fn collect_without_ignored(&self, sandbox: &dyn Sandbox) -> Result<Changes> {
        if sandbox.gate().0.journal.is_kept() {
            return self.collect(sandbox).await;
        }
        let mut changes = sandbox.changes_without_ignored().await?;
        changes.gate = Some(sandbox.gate().clone());
        Ok(changes)
    }

    async fn record(&self, gate: &Gate, changes: &Changes) -> Result<()> {
        let journal = &gate.0.journal;
        if !journal.is_kept() {
            return Ok(());
        }
        let digests = changes.store.digests().await?;
        let of_files =
            changes.all.iter().map(|Change { path, kind, withheld, is_ignored, .. }| {
                let details = json!({
                    "kind": kind,
                    "sha256": digests.get(path),
                    "withheld": withheld.map(|reason| reason.to_string()),
                    "ignored": is_ignored.then_some(true),
                });
                (path.clone(), details)
            });
        let of_refs =
            changes.refs.iter().map(|RefChange { repository, name, before, after, .. }| {
                (
                    repository.join(".git").join(name),
                    json!({ "kind": "ref", "before": before, "after": after }),
                )
            });
        let all: Vec<(PathBuf, Value)> = of_files.chain(of_refs).collect();
        let mut recorded = self.0.lock().await;
        for (path, details) in all {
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

impl Gate {
    pub(crate) async fn apply(
        &self,
        changes: &Changes,
        directory: &Path,
        mut options: ApplyOptions,
    ) -> Result<Applied> {
        let directory = std::path::absolute(directory)
            .map_err(|error| Error::io("apply to", directory, error))?;
        let leaves_commits = self.must_leave_commits(changes, &directory, &options);
        if leaves_commits {
            options = options.include_commits(false);
        }
        let admission = Admission { approved_by: options.take_approver(), ..Admission::default() };
        let permit = self.permit(&action(changes, &directory, &options), admission).await?;

        let span = tracing::info_span!("apply", sandbox = %self.identity().sandbox(), ?directory);
        let result = changes.store.apply(&directory, &options).instrument(span).await;
        let result = permit.conclude(result, |_| Value::Null).await;
        // The sandbox may be gone by now, and with it the flush at its end.
        let flushed = self.0.journal.flush().await;
        let mut applied = result?;
        flushed?;
        if leaves_commits {
            let note =
                "the commits were left out, because the policy denies a path that they touch";
            applied.notes.push(note.into());
        }
        Ok(applied)
    }

    /// Commits come along with any selection of files, but must not make an allowed one impossible.
    fn must_leave_commits(
        &self,
        changes: &Changes,
        directory: &Path,
        options: &ApplyOptions,
    ) -> bool {
        let is_asked_for =
            |changed: &RefChange| options.selects_path(&changed.repository.join(".git"), false);
        options.includes_commits()
            && !changes.refs.is_empty()
            && !changes.refs.iter().any(is_asked_for)
            && self.decide(&action(changes, directory, options)).verdict() == Verdict::Deny
    }
}

/// The rules see the selected files, and every path that the commits touch.
fn action(changes: &Changes, directory: &Path, options: &ApplyOptions) -> Action {
    let selected = changes.all.iter().filter(|change| options.selects(change));
    let mut paths: BTreeSet<&PathBuf> = selected.map(|change| &change.path).collect();
    if options.includes_commits() {
        paths.extend(changes.refs.iter().flat_map(|changed| &changed.paths));
    }
    Action::apply(directory, paths)
}
