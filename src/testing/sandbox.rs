//! The fake sandbox, and its changes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::FakeBackend;
use super::files::{MemoryFiles, Node, Tree, unsupported};
use crate::backend::{ChangeStore, Files, Info, Spec};
use crate::{
    ApplyOptions, Change, ChangeKind, Changes, Child, Command, Error, FileType, Level, Report,
    Restriction, Result, Safeguard, Sandbox, async_trait,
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
        // Nothing runs, so nothing can pass a restriction. A caller that requires the kernel is refused.
        let safeguard = |restriction| Safeguard::new(restriction, Level::Monitored, NOTE);
        let info = Info::new(spec, Restriction::all().map(safeguard).collect());
        let workspace = spec.workspace().path().to_owned();
        let files = MemoryFiles::new(&workspace);
        for (path, content) in &backend.files {
            files.put(&workspace.join(path), content)?;
        }
        let original = files.tree().clone();
        let info = info.with_gateway(true).with_notes(vec![NOTE.into()]);
        Ok(Self { backend, info, workspace, original, files, commands: AtomicU64::new(0) })
    }

    fn account(&self) -> Report {
        let mut report = Report::default();
        report.commands = self.commands.load(Relaxed);
        report
    }
}

#[async_trait]
impl Sandbox for FakeSandbox {
    fn info(&self) -> &Info {
        &self.info
    }

    fn files(&self) -> &dyn Files {
        &self.files
    }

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
        let mut patch = Vec::new();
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
            patch.extend(difference(relative, old, new).bytes());
        }
        Ok(Changes::new(changes, Arc::new(FakeChanges { patch })))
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

struct FakeChanges {
    patch: Vec<u8>,
}

#[async_trait]
impl ChangeStore for FakeChanges {
    async fn patch(&self) -> Result<Vec<u8>> {
        Ok(self.patch.clone())
    }

    async fn save_patch(&self, file: &Path) -> Result<()> {
        std::fs::write(file, &self.patch).map_err(|error| Error::io("write", file, error))
    }

    async fn apply(&self, _directory: &Path, _options: &ApplyOptions) -> Result<()> {
        Err(unsupported("apply changes to the host"))
    }
}
