//! Changes and apply with no sandbox: a second directory stands in for one.

mod apply;
mod changes;
pub(crate) mod faults;
mod stand_in;
mod stored;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cofferdam_layers::format::Durability;
use cofferdam_runtime::{Applied, ApplyOptions, ByteSize, Result, WorkProgress};
use stand_in::StandIn;
use tempfile::TempDir;

use crate::blocking::Job;
use crate::changes::ChangesHandle;
use crate::freeze::Freezer;
use crate::ledger::Ledger;
use crate::live::Detail;
use crate::saved::{RECORD, Record, WorkDirectory};
use crate::scan::{Depth, ScanRules};
use crate::state::State;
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

/// A project, a copy of it that plays the sandbox, and a store.
struct Scene {
    root: TempDir,
    collector: Collector,
    work: WorkDirectory,
    stand_in: Arc<StandIn>,
}

impl Scene {
    fn new(setup: &str) -> Self {
        let root = TempDir::new().unwrap();
        sh(root.path(), &format!("mkdir project; (cd project\n{setup}\n); cp -a project sandbox"));
        let project = root.path().join("project");
        let store = root.path().join("store");
        let rules = ScanRules::default();
        let job = Job::default();
        let freezer =
            Freezer { rules: &rules, store: Some(&store), copy_limit: ByteSize::gib(1), job: &job };
        let scanned = HostWorkspace::open(&project, &rules, Depth::Versions, None).unwrap();
        let work = WorkDirectory::new(&store, "0123456789abcdef");
        work.create().unwrap();
        let frozen = freezer.freeze(scanned).unwrap();
        let mut files = WorkspaceFiles::default();
        files.mounted = frozen.stacks.clone();
        files.state = State::fresh(frozen.origin, frozen.stacks);

        let record = Record {
            agent: "agent".into(),
            task: "task".into(),
            labels: Default::default(),
            started: Timestamp::now(),
            directory: files.state.origin.directory.clone(),
            disk_limit: 1 << 30,
            is_kept_unchanged: true,
        };
        work.write_state(&files.state, Durability::Unsynced).unwrap();
        RECORD.write(work.path(), &record, Durability::Unsynced).unwrap();
        let stand_in = Arc::new(StandIn::new(&root.path().join("sandbox")));
        let options = CollectorOptions {
            files: stand_in.clone(),
            id: work.id().into(),
            path: PathBuf::new(),
            write_mode: WriteMode::Isolated,
            disk_limit: record.disk_limit,
            progress: WorkProgress::new(),
        };
        let collector =
            Collector::with_ledger(options, Arc::new(files), Ledger::Stored(work.clone()), true);
        Self { root, collector, work, stand_in }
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
        let mut turn = self.collector.turn();
        self.collector.collect(turn.session().unwrap(), Detail::Content, &Job::default()).unwrap()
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
