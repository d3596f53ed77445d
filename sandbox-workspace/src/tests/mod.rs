//! Changes and apply with no sandbox: a second directory stands in for one.

mod apply;
mod bases;
pub(crate) mod faults;
mod stored;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use cofferdam_core::{Applied, ApplyOptions, Result, WorkProgress, Workspace};
use tempfile::TempDir;

use crate::base::{Originals, copy_dirty_files};
use crate::blocking::Job;
use crate::changes::state::CollectorState;
use crate::changes::{ChangesHandle, Detail};
use crate::saved::{FreshCopy, Layer, LayerFiles, RECORD_FILE, Record, WorkDirectory};
use crate::*;

/// The type, mode, link target and content of everything beneath the current directory.
const FINGERPRINT: &str =
    r"{ find . -mindepth 1 -printf '%p %y %m %l\n'; find . -type f -exec cksum {} +; } | sort";

fn sh(directory: &Path, script: &str) -> String {
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("umask 022\n{script}")]).current_dir(directory);
    shell.envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1"), ("LC_ALL", "C")]);
    for role in ["AUTHOR", "COMMITTER"] {
        shell
            .env(format!("GIT_{role}_NAME"), "test")
            .env(format!("GIT_{role}_EMAIL"), "test@example.test");
    }
    let output = shell.output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into()
}

/// Counts the files that are fetched.
struct Counted(LayerFiles, Arc<AtomicUsize>);

impl SandboxFiles for Counted {
    fn list(&self, root: &Path, job: &Job) -> Result<Vec<Entry>> {
        self.0.list(root, job)
    }

    fn fetch(
        &self,
        root: &Path,
        paths: &[PathBuf],
        sink: &mut dyn EntrySink,
        job: &Job,
    ) -> Result<()> {
        self.1.fetch_add(paths.len(), Relaxed);
        self.0.fetch(root, paths, sink, job)
    }

    fn unpack<'a>(
        &self,
        root: &Path,
        entries: &mut dyn Iterator<Item = Result<Outgoing<'a>>>,
        job: &Job,
    ) -> Result<()> {
        self.0.unpack(root, entries, job)
    }
}

/// A project, a copy of it that plays the sandbox, and a store.
struct Scene {
    root: TempDir,
    collector: Collector,
    work: WorkDirectory,
    fetched: Arc<AtomicUsize>,
}

impl Scene {
    fn new(setup: &str) -> Self {
        let root = TempDir::new().unwrap();
        sh(root.path(), &format!("mkdir project; (cd project\n{setup}\n); cp -a project sandbox"));
        let project = root.path().join("project");
        let workspace =
            Arc::new(HostWorkspace::open(&project, &Workspace::copy_on_write(&project)).unwrap());
        let copy = HostWorkspace::open_whole(&root.path().join("sandbox")).unwrap();
        while sys::file_clock() <= copy.started {
            std::thread::sleep(Duration::from_millis(1));
        }
        let fresh = FreshCopy { finished: copy.started, listing: copy.listing };
        let layer = Layer::open(&root.path().join("sandbox"), Some(fresh)).unwrap();

        let originals = Originals::temporary(root.path());
        copy_dirty_files(&workspace, &originals, None, &Job::default()).unwrap();
        let work = WorkDirectory::new(&root.path().join("store"), "0123456789abcdef");
        work.create().unwrap();
        let record = Record {
            agent: "agent".into(),
            task: "task".into(),
            labels: Default::default(),
            started: Timestamp::now(),
            directory: None,
            clone: None,
            disk_limit: 1 << 30,
            layers: Vec::new(),
        };
        format::write(work.path(), RECORD_FILE, &record, format::Durability::Unsynced).unwrap();
        let fetched = Arc::new(AtomicUsize::new(0));
        let options = CollectorOptions {
            files: Arc::new(Counted(
                LayerFiles { workspace: Some(layer), linked_git: None },
                fetched.clone(),
            )),
            id: work.id().into(),
            path: PathBuf::new(),
            workspace: Some(workspace),
            write_mode: WriteMode::Isolated,
            disk_limit: 1 << 30,
            temporary_directory: root.path().into(),
            progress: WorkProgress::new(),
        };
        let state = CollectorState::saved_in(&work).unwrap();
        let collector =
            Collector::with_parts(options, Arc::new(originals), state, Some(work.clone()));
        Self { root, collector, work, fetched }
    }

    fn project(&self) -> PathBuf {
        self.root.path().join("project").canonicalize().unwrap()
    }

    fn user(&self, script: &str) -> String {
        sh(&self.project(), script)
    }

    fn sandbox(&self, script: &str) -> String {
        sh(&self.root.path().join("sandbox"), script)
    }

    fn changes(&self) -> ChangesHandle {
        let changeset = self.collector.collect(Detail::Content, &Job::default()).unwrap();
        ChangesHandle::of_live(changeset, &self.collector)
    }

    fn apply(&self, options: &ApplyOptions) -> Result<Applied> {
        self.changes().apply_now(&self.project(), options, &Job::default())
    }

    fn patch(&self) -> String {
        let mut patch = Vec::new();
        patch::write(&self.changes().changeset, &ApplyOptions::new(), &mut patch, &Job::default())
            .unwrap();
        String::from_utf8(patch).unwrap()
    }
}
