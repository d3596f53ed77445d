//! A layer that is being written.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::delta::Delta;
use crate::layer::{FILES, Layer, Place};
use crate::paths::parent_of;
use crate::snapshot::{READ_DIRECTORY, READ_FILE};
use crate::{
    Content, Directory, HostDir, Kept, LayerStore, Node, RegularFile, Snapshot, SparseWriter,
    Stamp, Status, Timestamp, copy_content, sys,
};

/// Up to this many files and directories are synced one by one, which does not wait for other programs'
/// writes.
const MOST_SINGLE_SYNCS: usize = 32;
const BUFFER_SIZE: usize = 64 << 10;

/// Takes the content of new files, from any number of threads. Nothing sees it until it is published.
/// If it never is, the content goes with the last tree that has it.
#[derive(Debug)]
pub struct Draft {
    store: LayerStore,
    /// The directory is made when it is first needed, since many drafts stay empty.
    opened: OnceLock<Opened>,
    /// The name and the path of each file that has been given content.
    written: Mutex<Vec<(PathBuf, PathBuf)>>,
    next_number: AtomicU64,
}

#[derive(Debug)]
struct Opened {
    place: Arc<Place>,
    /// Whether the file system takes two spellings for one name, so that content needs other names.
    folds_case: bool,
}

/// A file of a draft, on its way in.
#[derive(Debug)]
pub struct NewFile {
    out: SparseWriter,
    kept: Kept,
}

impl NewFile {
    /// Adds the next piece.
    pub fn write(&mut self, data: &[u8]) -> io::Result<()> {
        self.out.write(data)
    }

    /// Returns the file, to put in a tree at the path that it was created for.
    pub fn finish(
        self,
        mode: u32,
        modified: Timestamp,
        stamp: Option<Stamp>,
    ) -> io::Result<RegularFile> {
        finish(&self.out.finish()?, self.kept, mode, modified, stamp)
    }
}

fn finish(
    file: &File,
    kept: Kept,
    mode: u32,
    modified: Timestamp,
    stamp: Option<Stamp>,
) -> io::Result<RegularFile> {
    let mode = mode & 0o777;
    file.set_permissions(Permissions::from_mode(mode | READ_FILE))?;
    file.set_modified(modified.to_system_time())?;
    // Not every file system keeps nanoseconds, so the index has the time that the file really got.
    let Status { size, modified, .. } = Status::of_file(file)?;
    Ok(RegularFile { mode, modified, size, stamp, content: Content::Kept(kept) })
}

impl Draft {
    pub(crate) fn new(store: LayerStore) -> Self {
        Self { store, opened: OnceLock::new(), written: Mutex::default(), next_number: 0.into() }
    }

    /// A draft that adds content to a place which has some already, under numbers from `first` on.
    pub(crate) fn numbered(place: Arc<Place>, first: u64) -> Self {
        let store = LayerStore::temporary(&place.files_path);
        let opened = Opened { place, folds_case: true }.into();
        Self { store, opened, written: Mutex::default(), next_number: first.into() }
    }

    /// The first number that it has not used.
    pub(crate) fn next_number(&self) -> u64 {
        self.next_number.load(Relaxed)
    }

    fn open(&self) -> io::Result<&Opened> {
        if let Some(opened) = self.opened.get() {
            return Ok(opened);
        }
        let place = Arc::new(self.store.new_place()?);
        let folds_case = place.files_path.with_file_name(FILES.to_uppercase()).exists();
        Ok(self.opened.get_or_init(|| Opened { place, folds_case }))
    }

    /// Calls `make` with the draft's directory and the name for this path's content.
    fn make<T>(
        &self,
        path: &Path,
        make: impl Fn(&HostDir, &Path) -> io::Result<T>,
    ) -> io::Result<(T, Kept)> {
        let Opened { place, folds_case } = self.open()?;
        let number = folds_case.then(|| self.next_number.fetch_add(1, Relaxed));
        let kept = Kept { place: place.clone(), number };
        let name = kept.name(path);
        let made = match make(&place.files, &name) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                place.files.make_directories(parent_of(&name), 0o700)?;
                make(&place.files, &name)
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                place.files.remove_file(&name)?;
                make(&place.files, &name)
            }
            other => other,
        };
        self.written.lock().push((name, path.into()));
        Ok((made?, kept))
    }

    /// Begins the content for a path, in place of any that the draft has for it.
    pub fn create(&self, path: &Path) -> io::Result<NewFile> {
        let (file, kept) = self.make(path, HostDir::create_new)?;
        Ok(NewFile { out: SparseWriter::new(file), kept })
    }

    /// Writes a file that is modified now.
    pub fn add(&self, path: &Path, mode: u32, content: impl Read) -> io::Result<RegularFile> {
        self.add_version(path, mode, Timestamp::now(), None, content)
    }

    /// Writes a file that has this time, and perhaps the stamp of an original.
    pub fn add_version(
        &self,
        path: &Path,
        mode: u32,
        modified: Timestamp,
        stamp: Option<Stamp>,
        mut content: impl Read,
    ) -> io::Result<RegularFile> {
        let mut file = self.create(path)?;
        let mut buffer = vec![0; BUFFER_SIZE];
        while let count @ 1.. = content.read(&mut buffer)? {
            file.write(&buffer[..count])?;
        }
        file.finish(mode, modified, stamp)
    }

    /// Copies an open file of the host's, which was as `status` says.
    pub fn copy(&self, path: &Path, source: &File, status: &Status) -> io::Result<RegularFile> {
        let (copy, kept) = self.make(path, HostDir::create_new)?;
        copy_content(source, status, &copy)?;
        finish(&copy, kept, status.mode, status.modified, Some(status.stamp()))
    }

    /// Shares a file with a host directory, by a hard link. Nobody may ever write to that file.
    pub fn link(&self, path: &Path, source: &HostDir, name: &Path) -> io::Result<Content> {
        let ((), kept) = self.make(path, |files, own| source.hard_link(name, files, own))?;
        Ok(Content::Kept(kept))
    }

    /// Gives this path the content that some tree has at `from`.
    pub fn share(&self, path: &Path, file: &RegularFile, from: &Path) -> io::Result<RegularFile> {
        let Content::Kept(kept) = &file.content else { return Ok(file.clone()) };
        // A link fails between file systems, and a file that is in no layer may be another user's.
        if kept.place.directory().is_some()
            && let Ok(content) = self.link(path, &kept.place.files, &kept.name(from))
        {
            return Ok(RegularFile { content, ..file.clone() });
        }
        let source = file.open(from)?;
        let copy = self.copy(path, &source, &Status::of_file(&source)?)?;
        Ok(RegularFile { mode: file.mode, stamp: file.stamp, ..copy })
    }

    /// Whether a copy of this file into the draft would take no room.
    pub fn can_share_blocks_with(&self, source: &File) -> bool {
        let probe = self.open().and_then(|it| tempfile::tempfile_in(&it.place.files_path));
        probe.is_ok_and(|probe| sys::can_share_blocks(source, &probe))
    }

    /// Lays over a snapshot what it takes to show the wanted tree. Content that the tree has in other
    /// layers is linked. If the tree is the snapshot's own, no layer is made.
    pub fn publish(self, beneath: &Snapshot, wanted: &Directory) -> io::Result<Snapshot> {
        if beneath.is_unstacked {
            return Ok(Snapshot::unstacked(wanted.clone()));
        }
        let Some(mut delta) = Delta::between(beneath.tree(), wanted) else {
            return Ok(beneath.clone());
        };
        let Opened { place, folds_case } = self.open()?;
        self.remove_unwanted(&delta.added, place)?;
        let mut writer =
            Writer { draft: &self, place, is_mountable: !folds_case, made: Vec::new() };
        let root = Path::new("");
        delta.added = writer.fill(root, &delta.added, Some(beneath.tree()))?;
        if !folds_case {
            delta.removed.iter().try_for_each(|path| writer.hide(path))?;
            writer.close(root, &delta.added)?;
        }

        let is_mountable = writer.is_mountable;
        let layer = Layer { place: place.clone(), delta, is_mountable, is_stored: false };
        if !self.store.is_durable {
            return Ok(beneath.clone().with_layer(Arc::new(layer)));
        }
        writer.sync()?;
        Ok(beneath.clone().with_layer(layer.store()?))
    }

    /// An overlay would show a file that the index does not have.
    fn remove_unwanted(&self, added: &Directory, place: &Arc<Place>) -> io::Result<()> {
        let written = std::mem::take(&mut *self.written.lock());
        for (name, path) in written {
            let is_wanted = added.file(&path).is_some_and(|file| match &file.content {
                Content::Kept(kept) => Arc::ptr_eq(&kept.place, place) && kept.name(&path) == name,
                _ => false,
            });
            if is_wanted {
                continue;
            }
            if place.files.has(&name)? {
                place.files.remove_file(&name)?;
            }
            for above in name.ancestors().skip(1).filter(|above| added.directory(above).is_none()) {
                // This fails until the last unwanted file in it has gone.
                place.files.remove_directory(above).ok();
            }
        }
        Ok(())
    }
}

/// Makes a draft's directory show what its index will say.
struct Writer<'a> {
    draft: &'a Draft,
    place: &'a Arc<Place>,
    is_mountable: bool,
    /// The first few names that have to be synced.
    made: Vec<PathBuf>,
}

impl Writer<'_> {
    fn keeps_paths(&self) -> io::Result<bool> {
        Ok(!self.draft.open()?.folds_case)
    }

    fn note(&mut self, name: impl FnOnce() -> PathBuf) {
        if self.made.len() <= MOST_SINGLE_SYNCS {
            self.made.push(name());
        }
    }

    /// Returns the directory with all of its content in this layer.
    fn fill(
        &mut self,
        path: &Path,
        added: &Directory,
        beneath: Option<&Directory>,
    ) -> io::Result<Directory> {
        let keeps_paths = self.keeps_paths()?;
        if keeps_paths {
            self.place.files.make_directories(path, 0o700)?;
            self.note(|| path.into());
        }
        let mut children = Vec::new();
        for (name, node) in added.children() {
            let path = path.join(name);
            let beneath = beneath.and_then(|beneath| beneath.child(name));
            let mut node = node.clone();
            match &mut node {
                Node::Directory(directory) => {
                    *directory =
                        self.fill(&path, directory, beneath.and_then(Node::as_directory))?;
                }
                Node::File(file) if file.is_kept() => self.take(&path, file)?,
                _ if !keeps_paths => {}
                Node::Symlink(target) => self.place.files.make_link(&path, target)?,
                Node::File(_) | Node::Special if beneath.is_some() => self.hide(&path)?,
                Node::File(_) | Node::Special => {}
            }
            children.push((name.into(), node));
        }
        Ok(added.with_children(children))
    }

    fn take(&mut self, path: &Path, file: &mut RegularFile) -> io::Result<()> {
        if !matches!(&file.content, Content::Kept(kept) if Arc::ptr_eq(&kept.place, self.place)) {
            *file = self.draft.share(path, file, path)?;
        }
        if let Content::Kept(kept) = &file.content {
            self.note(|| kept.name(path));
        }
        Ok(())
    }

    fn hide(&mut self, path: &Path) -> io::Result<()> {
        match self.place.files.make_whiteout(path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) =>
            {
                return Err(error);
            }
            // The index still has the removal, so the layer can be copied.
            Err(_) => self.is_mountable = false,
            Ok(()) => {}
        }
        Ok(())
    }

    /// Directories get their modes and times last, since filling them needs the one and changes the other.
    fn close(&self, path: &Path, added: &Directory) -> io::Result<()> {
        for (name, node) in added.children() {
            if let Node::Directory(directory) = node {
                self.close(&path.join(name), directory)?;
            }
        }
        let directory = self.place.files.open_directory(path)?;
        directory.set_modified(added.modified.to_system_time())?;
        directory.set_permissions(Permissions::from_mode(added.mode | READ_DIRECTORY))
    }

    fn sync(&self) -> io::Result<()> {
        let files = &self.place.files;
        let root = files.open_directory("".as_ref())?;
        if self.made.len() > MOST_SINGLE_SYNCS {
            return sys::sync_file_system(root);
        }
        for name in &self.made {
            files.open_file(name).or_else(|_| files.open_directory(name))?.sync_all()?;
        }
        root.sync_all()
    }
}
