//! The fake sandbox, and its changes.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::FakeBackend;
use super::files::{MemoryFiles, Node, Tree, unsupported};
use crate::backend::{ChangeStore, CopyOptions, FileAnswer, FileOperation, Info, Plumbing, Spec};
use crate::{
    Applied, ApplyOptions, Change, ChangeKind, Changes, Child, Command, CurrentUsage, Error,
    FileType, ForwardedPort, History, Level, LineCounts, Report, Restriction, Result, Rewound,
    Safeguard, Sandbox, SavedLayer, Snapshot, SyncOptions, Synced, async_trait,
};

const NOTE: &str = "this is a fake sandbox for tests, which runs no program and confines nothing";

pub(super) struct FakeSandbox {
    backend: FakeBackend,
    info: Info,
    workspace: PathBuf,
    original: Tree,
    files: MemoryFiles,
    commands: AtomicU64,
}

impl FakeSandbox {
    pub(super) fn new(backend: FakeBackend, spec: &Spec) -> Result<Self> {
        if spec.workspace().snapshot().is_some() {
            return Err(unsupported("start from a snapshot"));
        }
        // Nothing runs, so nothing can pass a restriction. A caller that requires the kernel is refused.
        let safeguard = |restriction| Safeguard::new(restriction, Level::Monitored, NOTE);
        let mut info = Info::new(spec, Restriction::all().map(safeguard).collect());
        let workspace = spec.workspace().path().to_owned();
        let files = MemoryFiles::new(&workspace);
        for (path, content) in &backend.files {
            files.put(&workspace.join(path), content)?;
        }
        let original = files.tree().clone();
        info.has_gateway = true;
        info.notes.push(NOTE.into());
        Ok(Self { backend, info, workspace, original, files, commands: AtomicU64::new(0) })
    }

    fn account(&self) -> Report {
        let mut report = Report::default();
        report.commands = self.commands.load(Relaxed);
        report
    }
}

#[async_trait]
impl Plumbing for FakeSandbox {
    fn info(&self) -> &Info {
        &self.info
    }

    async fn file(&self, path: &Path, operation: FileOperation) -> Result<FileAnswer> {
        self.files.perform(path, operation)
    }

    async fn take_snapshot(&self, _options: CopyOptions) -> Result<Snapshot> {
        Err(unsupported("take a snapshot"))
    }

    async fn write_system_layer(&self, _file: &Path, _keeps_secrets: bool) -> Result<SavedLayer> {
        Err(unsupported("save a system layer"))
    }
}

#[async_trait]
impl Sandbox for FakeSandbox {
    async fn spawn(&self, command: Command) -> Result<Child> {
        self.report().await?;
        let response = self.backend.script().answer(&command)?;
        for (path, content) in &response.writes {
            self.files.put(&self.workspace.join(path), content)?;
        }
        self.commands.fetch_add(1, Relaxed);
        Ok(response.into_child())
    }

    async fn changes(&self) -> Result<Changes> {
        let current = self.files.tree().clone();
        let paths: BTreeSet<&PathBuf> = self.original.keys().chain(current.keys()).collect();
        let mut changes = Vec::new();
        let mut patches = Vec::new();
        for path in paths {
            let Ok(relative) = path.strip_prefix(&self.workspace) else { continue };
            let [old, new] =
                [&self.original, &current].map(|tree| tree.get(path).and_then(Node::content));
            let kind = match (old, new) {
                _ if old == new => continue,
                (None, _) => ChangeKind::Added,
                (_, None) => ChangeKind::Deleted,
                _ => ChangeKind::Modified,
            };
            changes.push(Change::new(relative, kind, FileType::File));
            patches.push((relative.to_owned(), difference(relative, old, new)));
        }
        Ok(Changes::new(changes, Arc::new(FakeChanges(patches))))
    }

    async fn changed_files(&self) -> Result<Vec<Change>> {
        Ok(self.changes().await?.all().into())
    }

    async fn load_system_layer(&self, _file: &Path) -> Result<()> {
        Err(unsupported("load a system layer"))
    }

    async fn restore(&self, _snapshot: &Snapshot) -> Result<()> {
        Err(unsupported("restore a snapshot"))
    }

    async fn history(&self) -> Result<History> {
        Err(unsupported("make steps"))
    }

    async fn changes_in(&self, _step: u64) -> Result<Changes> {
        Err(unsupported("make steps"))
    }

    async fn rewind(&self, _step: u64) -> Result<Rewound> {
        Err(unsupported("make steps"))
    }

    async fn revert(&self, _step: u64) -> Result<Rewound> {
        Err(unsupported("make steps"))
    }

    async fn sync(&self, _options: &SyncOptions) -> Result<Synced> {
        Err(unsupported("sync"))
    }

    async fn needs_sync(&self) -> Result<bool> {
        Err(unsupported("sync"))
    }

    async fn resume_work(&self, _work: &Changes) -> Result<Vec<PathBuf>> {
        Err(unsupported("resume saved work"))
    }

    async fn forward_port(&self, _port: u16, _host_port: u16) -> Result<ForwardedPort> {
        Err(unsupported("forward a port"))
    }

    async fn revoke(&self, _credential: &str) -> Result<()> {
        Err(unsupported("hold a credential"))
    }

    async fn current_usage(&self) -> Result<CurrentUsage> {
        Err(unsupported("measure its use"))
    }

    /// It never expires.
    async fn extend_lifetime(&self, _by: Duration) -> Result<()> {
        self.report().await.map(drop)
    }

    fn time_remaining(&self) -> Option<Duration> {
        None
    }

    async fn report(&self) -> Result<Report> {
        match <dyn Sandbox>::ending(self) {
            Some(ending) => Err(Error::Ended(format!("it was {ending}"))),
            None => Ok(self.account()),
        }
    }

    async fn stop(&self) -> Result<Report> {
        Ok(self.account())
    }

    async fn destroy(&self) -> Result<Report> {
        Ok(self.account())
    }
}

fn difference(path: &Path, old: Option<&[u8]>, new: Option<&[u8]>) -> String {
    let name = |side: &str, content: Option<&[u8]>| match content {
        Some(_) => format!("{side}/{}", path.display()),
        None => "/dev/null".into(),
    };
    let (old_name, new_name) = (name("a", old), name("b", new));
    let [Ok(old), Ok(new)] = [old, new].map(|side| str::from_utf8(side.unwrap_or_default())) else {
        return format!("Binary files {old_name} and {new_name} differ\n");
    };
    let mut options = diffy::DiffOptions::new();
    options.set_original_filename(old_name).set_modified_filename(new_name);
    options.create_patch(old, new).to_string()
}

/// Each changed path, with its part of the patch.
struct FakeChanges(Vec<(PathBuf, String)>);

impl FakeChanges {
    fn patch(&self, options: &ApplyOptions) -> String {
        let selected = self.0.iter().filter(|(path, _)| options.selects_path(path, false));
        selected.map(|(_, part)| &**part).collect()
    }
}

#[async_trait]
impl ChangeStore for FakeChanges {
    async fn write_patch(
        &self,
        mut out: Box<dyn Write + Send>,
        options: &ApplyOptions,
    ) -> Result<()> {
        out.write_all(self.patch(options).as_bytes())
            .map_err(|error| Error::io("write", "the patch", error))
    }

    async fn save_patch(&self, file: &Path, options: &ApplyOptions) -> Result<()> {
        std::fs::write(file, self.patch(options)).map_err(|error| Error::io("write", file, error))
    }

    async fn write_commits(&self, _out: Box<dyn Write + Send>) -> Result<()> {
        Ok(())
    }

    async fn line_counts(&self, _options: &ApplyOptions) -> Result<BTreeMap<PathBuf, LineCounts>> {
        Ok(BTreeMap::new())
    }

    async fn digests(&self) -> Result<BTreeMap<PathBuf, String>> {
        Ok(BTreeMap::new())
    }

    async fn apply(&self, _directory: &Path, _options: &ApplyOptions) -> Result<Applied> {
        Err(unsupported("apply changes to the host"))
    }
}
