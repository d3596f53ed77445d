//! Makes a live workspace equal to a snapshot.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cofferdam_core::{Error, Result};

use super::Frozen;
use crate::blocking::Job;
use crate::changes::Collector;
use crate::entry::parent_of;
use crate::{Entry, EntryKind, HostWorkspace, Outgoing, Timestamp};

pub(super) fn replay(collector: &Collector, frozen: &Frozen, job: &Job) -> Result<()> {
    let options = &collector.options;
    let noted = collector.originals.contest(frozen.contested.iter());
    noted.map_err(|error| Error::io("restore", &options.path, error))?;
    let current = collector.candidates(&collector.state(), job)?;
    let paths: BTreeSet<&PathBuf> = current.keys().chain(frozen.layer.keys()).collect();

    let mut replay = Replay {
        frozen,
        workspace: options.workspace.as_deref(),
        directories: HashSet::from([Path::new("")]),
        original_names: HashMap::new(),
    };
    let mut entries = paths.into_iter().flat_map(|path| match replay.entries_for(path) {
        Ok(entries) => entries.into_iter().map(Ok).collect(),
        Err(error) => vec![Err(Error::io("restore", path, error))],
    });
    options.files.unpack(&options.path, &mut entries, job)
}

struct Replay<'a> {
    frozen: &'a Frozen,
    workspace: Option<&'a HostWorkspace>,
    /// The directories that have been sent.
    directories: HashSet<&'a Path>,
    /// The names are kept by directory, so that each directory is read once, however wide it is.
    original_names: HashMap<&'a Path, HashSet<&'a OsStr>>,
}

impl<'a> Replay<'a> {
    fn entries_for(&mut self, path: &'a Path) -> io::Result<Vec<Outgoing<'a>>> {
        if !self.directories.contains(parent_of(path)) {
            return Ok(Vec::new());
        }
        let wanted = self.wanted(path)?;
        if let Some((entry, _)) =
            wanted.as_ref().filter(|(entry, _)| entry.kind == EntryKind::Directory)
        {
            self.directories.insert(path);
            return Ok(vec![(
                Entry { kind: EntryKind::WholeDirectory, ..entry.clone() },
                Box::new(io::empty()),
            )]);
        }
        let removal = Entry {
            path: path.into(),
            kind: EntryKind::Removed,
            mode: 0,
            size: 0,
            time: Timestamp::default(),
        };
        let removal: Outgoing<'a> = (removal, Box::new(io::empty()));
        Ok([removal].into_iter().chain(wanted).collect())
    }

    fn wanted(&mut self, path: &'a Path) -> io::Result<Option<Outgoing<'a>>> {
        let frozen = self.frozen;
        let is_hidden = self.workspace.is_some_and(|workspace| workspace.hides(path));
        // A stricter policy hides an edited copy of a file as well as the file.
        let was_hidden = frozen.base.as_ref().is_some_and(|base| base.origin.hides(path));
        if let Some(item) = frozen.layer.get(path).filter(|_| was_hidden || !is_hidden) {
            let Some((entry, blob)) = item.clone() else { return Ok(None) };
            return Ok(Some((entry, Box::new(frozen.spool.reader(blob)))));
        }
        let Some(workspace) = self.workspace.filter(|_| !is_hidden) else { return Ok(None) };
        let names = self.original_names.entry(parent_of(path));
        let names = names.or_insert_with(|| {
            workspace.listing.children(parent_of(path)).map(|(name, _)| name).collect()
        });
        if !path.file_name().is_some_and(|name| names.contains(name)) {
            return Ok(None);
        }
        let entry = workspace.directory.describe(path, path)?;
        let Some(entry) = entry.filter(|entry| entry.kind != EntryKind::Special) else {
            return Ok(None);
        };
        let content: Box<dyn Read> = match (&entry.kind, workspace.edits.get(path)) {
            (EntryKind::File, Some(Some(shown))) => Box::new(&shown[..]),
            (EntryKind::File, _) => Box::new(workspace.directory.open_file(path)?),
            _ => Box::new(io::empty()),
        };
        Ok(Some((entry, content)))
    }
}
