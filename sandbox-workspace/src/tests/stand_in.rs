//! A directory of the host's that answers as a guest would.

use std::io::Read;
use std::sync::atomic::AtomicUsize;

use cofferdam_layers::sys::file_clock;

use super::*;

pub(super) struct StandIn {
    directory: HostDir,
    started: Timestamp,
    /// How many files have been fetched.
    pub(super) fetched: AtomicUsize,
}

/// From then on, each write gives its file a later time.
fn wait_for_a_tick() -> Timestamp {
    let now = Timestamp::now();
    while file_clock() <= now {
        std::thread::sleep(Duration::from_micros(200));
    }
    now
}

impl StandIn {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            directory: HostDir::open(root).unwrap(),
            started: wait_for_a_tick(),
            fetched: 0.into(),
        }
    }

    fn add(&self, path: &Path, entries: &mut Vec<Entry>) {
        let mut entry = Entry::describe(&self.directory, path, path).unwrap().unwrap();
        let status = self.directory.status(path).unwrap().unwrap();
        let mut names = Vec::new();
        if entry.kind == EntryKind::Directory {
            entry.kind = EntryKind::WholeDirectory;
            names = self.directory.names(path).unwrap();
        } else if status.changed <= self.started {
            entry.kind = EntryKind::Untouched;
        } else if entry.kind == EntryKind::File {
            let cofferdam_layers::Stamp { inode, changed } = status.stamp();
            let changed = (changed.seconds, changed.nanos);
            entry.kind = EntryKind::WrittenFile { inode, changed, allocated: status.allocated };
        }
        entries.push(entry);
        for name in names {
            self.add(&path.join(name), entries);
        }
    }
}

impl SandboxFiles for StandIn {
    fn list(&self, _: &Path, _: &[PathBuf], _: &Job) -> Result<Vec<Entry>> {
        wait_for_a_tick();
        let mut entries = Vec::new();
        self.add("".as_ref(), &mut entries);
        Ok(entries)
    }

    fn fetch(&self, _: &Path, paths: &[PathBuf], sink: &mut dyn EntrySink, _: &Job) -> Result<()> {
        self.fetched.fetch_add(paths.len(), Relaxed);
        for path in paths {
            sink.entry(Entry::describe(&self.directory, path, path).unwrap().unwrap())?;
            let mut content = Vec::new();
            self.directory.open_file(path).unwrap().read_to_end(&mut content).unwrap();
            sink.content(&content)?;
        }
        Ok(())
    }

    fn unpack<'a>(
        &self,
        _: &Path,
        _: &mut dyn Iterator<Item = Result<Outgoing<'a>>>,
        _: &Job,
    ) -> Result<()> {
        unreachable!("the conformance suite tests writing, through a real guest")
    }
}
