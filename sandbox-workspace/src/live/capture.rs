//! Turns a sandbox's listing into a tree, and copies out each version of each file only once.

use std::collections::{BTreeSet, HashMap};
use std::iter::Peekable;
use std::path::{Path, PathBuf};
use std::vec::IntoIter;

use cofferdam_layers::{Content, Directory, Draft, NewFile, Node, RegularFile, Stamp, Timestamp};
use cofferdam_runtime::{Error, Result};

use crate::blocking::Job;
use crate::changes::HOLE_DISCOUNT;
use crate::{Entry, EntryKind, EntrySink, SandboxFiles};

pub(crate) struct Capture<'a> {
    pub(crate) files: &'a dyn SandboxFiles,
    /// Where the tree is inside.
    pub(crate) root: &'a Path,
    pub(crate) budget: u64,
    pub(crate) job: &'a Job,
}

/// What to make of a listing.
pub(crate) struct Reading<'a> {
    /// The directories that are taken to be as they were at the start.
    pub(crate) skipped: &'a BTreeSet<PathBuf>,
    /// Whether the content of this written file is needed.
    pub(crate) wants: &'a mut dyn FnMut(&Path, &RegularFile) -> bool,
    /// Whether a version that was seen before needs no content, because the host has that elsewhere.
    pub(crate) remembers: bool,
}

/// A file to fetch, and what that costs.
struct Wanted {
    path: PathBuf,
    file: RegularFile,
    cost: u64,
}

/// A tree whose new content has yet to be fetched.
pub(crate) struct Listed {
    pub(crate) tree: Directory,
    wanted: Vec<Wanted>,
    budget: u64,
}

impl Listed {
    /// Leaves these files unread if they are nearly all that is to be fetched, and returns whether it has.
    pub(crate) fn spare_if_most(&mut self, mut can_spare: impl FnMut(&Path) -> bool) -> bool {
        const SPARED_FOR_EACH_NEEDED: usize = 10;
        let (mut spared, needed): (Vec<_>, Vec<_>) =
            self.wanted.drain(..).partition(|wanted| can_spare(&wanted.path));
        let is_most = spared.len() > SPARED_FOR_EACH_NEEDED * needed.len();
        self.wanted = needed;
        if !is_most {
            self.wanted.append(&mut spared);
        }
        is_most
    }
}

impl Capture<'_> {
    /// `mounted` is what the sandbox started with, and `last` what it had at the last capture.
    pub(crate) fn read(
        &self,
        entries: Vec<Entry>,
        reading: Reading<'_>,
        mounted: &Directory,
        last: &Directory,
    ) -> Result<Listed> {
        let mut entries = entries.into_iter().peekable();
        let Some(root) = entries.next() else {
            return Ok(Listed { tree: mounted.clone(), wanted: Vec::new(), budget: self.budget });
        };
        let mut reader = Reader { reading, entries, wanted: Vec::new(), budget: self.budget };
        let is_root = root.path.as_os_str().is_empty();
        let tree = reader.read(&root, Some(&Node::Directory(mounted.clone())), Some(last), false);
        let (Some(Node::Directory(tree)), None, true) = (tree, reader.entries.peek(), is_root)
        else {
            let stray = reader.entries.next().unwrap_or(root);
            return Err(self
                .files
                .breach(format!("it listed {:?} outside any directory", stray.path)));
        };
        Ok(Listed { tree, wanted: reader.wanted, budget: reader.budget })
    }

    /// If not all fit the budget, the smallest do, and those that are mostly holes come last.
    pub(crate) fn fetch(&self, listed: Listed, draft: &Draft) -> Result<Directory> {
        let Listed { mut tree, mut wanted, mut budget } = listed;
        wanted.sort_by_key(|wanted| (wanted.cost < wanted.file.size / 2, wanted.cost));
        let mut awaited = HashMap::new();
        let mut first_names: HashMap<Stamp, PathBuf> = HashMap::new();
        let mut hard_links = Vec::new();
        for Wanted { path, file, cost } in wanted {
            if let Some(first) = file.stamp.and_then(|stamp| first_names.get(&stamp)) {
                hard_links.push((path, first.clone()));
            } else if let Some(left) = budget.checked_sub(cost) {
                budget = left;
                first_names.extend(file.stamp.map(|stamp| (stamp, path.clone())));
                awaited.insert(path, file.stamp);
            } else {
                tree.put(
                    &path,
                    Some(Node::File(RegularFile { content: Content::TooLarge, ..file })),
                );
            }
        }
        let mut paths: Vec<PathBuf> = awaited.keys().cloned().collect();
        paths.sort_unstable();
        let mut sink = Sink { job: self.job, draft, awaited, current: None, tree: &mut tree };
        self.files.fetch(self.root, &paths, &mut sink, self.job)?;
        sink.finish_file()?;
        // A command has removed these since they were listed.
        for path in sink.awaited.into_keys() {
            tree.graft(&path, None);
        }
        for (path, first) in hard_links {
            let shared = tree.file(&first).map(|file| draft.share(&path, file, &first)).transpose();
            tree.put(&path, shared.map_err(|error| cannot_keep(&path, error))?.map(Node::File));
        }
        Ok(tree)
    }
}

struct Reader<'a> {
    reading: Reading<'a>,
    /// Each directory is followed by all that is beneath it.
    entries: Peekable<IntoIter<Entry>>,
    wanted: Vec<Wanted>,
    /// What is left for new versions, beside those that the host has already.
    budget: u64,
}

impl Reader<'_> {
    /// `last` is what the last capture had: the directory itself, or the one above a file.
    fn read(
        &mut self,
        entry: &Entry,
        mounted: Option<&Node>,
        last: Option<&Directory>,
        is_in_whole: bool,
    ) -> Option<Node> {
        let file = |stamp| RegularFile {
            mode: entry.mode & 0o777,
            modified: entry.time,
            size: entry.size,
            stamp,
            content: Content::Unread,
        };
        match &entry.kind {
            EntryKind::Directory | EntryKind::WholeDirectory | EntryKind::TooDeep => {
                let is_whole = is_in_whole || entry.kind == EntryKind::WholeDirectory;
                let mounted = mounted.and_then(Node::as_directory);
                Some(Node::Directory(self.read_directory(entry, mounted, last, is_whole)))
            }
            EntryKind::Untouched if mounted.is_some() => mounted.cloned(),
            EntryKind::Untouched | EntryKind::File => {
                Some(self.note(entry, file(None), entry.size, None))
            }
            &EntryKind::WrittenFile { inode, changed: (seconds, nanos), allocated } => {
                let stamp = Stamp { inode, changed: Timestamp { seconds, nanos } };
                let stored = allocated.min(entry.size);
                let cost = stored + (entry.size - stored) / HOLE_DISCOUNT;
                let last =
                    last.zip(entry.path.file_name()).and_then(|(last, name)| last.child(name));
                Some(self.note(entry, file(Some(stamp)), cost, last.and_then(Node::as_file)))
            }
            EntryKind::Symlink(target) => Some(Node::Symlink(target.as_path().into())),
            EntryKind::Removed => None,
            EntryKind::Special
            | EntryKind::HardLink(_)
            | EntryKind::ExpectFile
            | EntryKind::ExpectNoFile => Some(Node::Special),
        }
    }

    fn read_directory(
        &mut self,
        entry: &Entry,
        mounted: Option<&Directory>,
        last: Option<&Directory>,
        is_whole: bool,
    ) -> Directory {
        let own_path = entry.path.as_os_str().as_encoded_bytes();
        let mut own = Directory::new(entry.mode, entry.time);
        own.is_cut_off = entry.kind == EntryKind::TooDeep;
        if self.reading.skipped.contains(&entry.path) {
            while self.entries.next_if(|next| next.path.starts_with(&entry.path)).is_some() {}
            return mounted.cloned().unwrap_or(own);
        }
        let mut directory = match mounted.filter(|_| !is_whole || own.is_cut_off) {
            Some(mounted) => mounted.with_attributes_of(&own),
            None => own,
        };
        let is_child = |next: &Entry| {
            next.path
                .parent()
                .is_some_and(|parent| parent.as_os_str().as_encoded_bytes() == own_path)
        };
        while let Some(child) = self.entries.next_if(is_child) {
            let name = child.path.file_name().unwrap_or_default();
            let is_directory =
                matches!(child.kind, EntryKind::Directory | EntryKind::WholeDirectory);
            let last = if is_directory {
                last.and_then(|it| it.child(name)?.as_directory())
            } else {
                last
            };
            match self.read(&child, mounted.and_then(|it| it.child(name)), last, is_whole) {
                Some(node) => directory.children_mut().insert(name.into(), node),
                None => directory.children_mut().remove(name),
            };
        }
        directory
    }

    fn note(
        &mut self,
        entry: &Entry,
        file: RegularFile,
        cost: u64,
        last: Option<&RegularFile>,
    ) -> Node {
        let is_usable = |last: &&RegularFile| {
            last.is_same_version(&file) && (last.is_kept() || self.reading.remembers)
        };
        if let Some(last) = last.filter(is_usable) {
            self.budget = self.budget.saturating_sub(if last.is_kept() { cost } else { 0 });
            return Node::File(last.clone());
        }
        if (self.reading.wants)(&entry.path, &file) {
            self.wanted.push(Wanted { path: entry.path.clone(), file: file.clone(), cost });
        }
        Node::File(file)
    }
}

struct Sink<'a> {
    job: &'a Job,
    draft: &'a Draft,
    awaited: HashMap<PathBuf, Option<Stamp>>,
    current: Option<(Entry, Option<Stamp>, NewFile)>,
    tree: &'a mut Directory,
}

impl Sink<'_> {
    fn finish_file(&mut self) -> Result<()> {
        let Some((entry, stamp, file)) = self.current.take() else { return Ok(()) };
        let file = file.finish(entry.mode, entry.time, stamp);
        let file = file.map_err(|error| cannot_keep(&entry.path, error))?;
        self.tree.put(&entry.path, Some(Node::File(file)));
        Ok(())
    }
}

fn cannot_keep(path: &Path, error: std::io::Error) -> Error {
    Error::io("keep a copy of", path, error)
}

impl EntrySink for Sink<'_> {
    fn entry(&mut self, entry: Entry) -> Result<()> {
        self.finish_file()?;
        let failed = |error| cannot_keep(&entry.path, error);
        self.job.count_file().map_err(failed)?;
        let Some(stamp) = self.awaited.remove(&entry.path) else {
            return Err(Error::Protocol("an entry that was not asked for".into()));
        };
        // A command may have put something else in the file's place since it was listed.
        let node = match &entry.kind {
            EntryKind::File => {
                let file = self.draft.create(&entry.path).map_err(failed)?;
                self.current = Some((entry, stamp, file));
                return Ok(());
            }
            EntryKind::Directory => Node::Directory(Directory::new(entry.mode, entry.time)),
            EntryKind::Symlink(target) => Node::Symlink(target.as_path().into()),
            EntryKind::Special => Node::Special,
            _ => return Err(Error::Protocol("an entry of a kind that cannot be fetched".into())),
        };
        self.tree.put(&entry.path, Some(node));
        Ok(())
    }

    fn content(&mut self, data: &[u8]) -> Result<()> {
        let Some((entry, _, file)) = &mut self.current else {
            return Err(Error::Protocol("content with no file".into()));
        };
        let written = self.job.check().and_then(|()| file.write(data));
        written.map_err(|error| cannot_keep(&entry.path, error))
    }
}
