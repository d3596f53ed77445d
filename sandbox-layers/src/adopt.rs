//! Makes a layer of a directory that a sandbox wrote. Nothing in it is trusted: it holds whiteouts,
//! opaque marks, closed directories and other owners.

use std::fs;
use std::io::{self, ErrorKind};

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_core::FileType;
use cofferdam_leftovers::make_private;

use crate::delta::Delta;
use crate::index::INDEX;
use crate::layer::{FILES, Layer, Place};
use crate::paths::{is_safe_path, parent_of};
use crate::snapshot::{READ_DIRECTORY, READ_FILE};
use crate::{
    Content, Directory, HostDir, Kept, LayerStore, Node, RegularFile, Snapshot, Status, sys,
};

/// How the guest names a file that it has not finished writing.
const PARTIAL_PREFIX: &str = ".cofferdam-partial-";

impl LayerStore {
    /// Lays an overlay's upper directory over the snapshot that it was mounted on. Nothing may write it
    /// any more.
    ///
    /// The directory is renamed into the store as the layer `name`, so after a crash the same call
    /// finishes the job. From another file system it is copied, and the caller removes it.
    pub fn adopt(&self, upper: &Path, name: &str, beneath: &Snapshot) -> io::Result<Snapshot> {
        let directory = self.directory_of(name)?;
        if directory.join(INDEX.name).exists() {
            return Ok(beneath.clone().with_layer(Layer::open(&directory)?));
        }
        let files = directory.join(FILES);
        let is_moved = files.symlink_metadata().is_ok();
        if !is_moved && upper.symlink_metadata().is_err() {
            return Ok(beneath.clone());
        }
        make_private(&directory)?;
        let lock = Place::lock(&directory)?;
        if !is_moved {
            open_root(upper)?;
            match fs::rename(upper, &files) {
                Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                    fs::remove_dir(&directory)?;
                    return self.publish(beneath, &read_in_place(upper, beneath.tree())?);
                }
                renamed => renamed?,
            }
        }
        let place = Arc::new(Place::within(directory, lock)?);
        let delta = Reader { place: &place, takes_over: true }.read_all(beneath.tree())?;
        place.files.set_mode("".as_ref(), delta.added.mode | READ_DIRECTORY)?;
        // An overlay is mounted so that it syncs nothing, so none of its writes may be on the disk yet.
        sys::sync_file_system(place.files.open_directory("".as_ref())?)?;
        let layer = Layer { place, delta, is_mountable: true, is_stored: false };
        Ok(beneath.clone().with_layer(layer.store()?))
    }
}

/// The tree that a directory shows as an overlay's upper layer on `beneath`. Its content stays where it
/// is, and is copied by whoever publishes it.
pub fn read_in_place(upper: &Path, beneath: &Directory) -> io::Result<Directory> {
    let place = Arc::new(Place::borrowed(open_root(upper)?, upper.into()));
    Ok(Reader { place: &place, takes_over: false }.read_all(beneath)?.lay_over(beneath))
}

/// A sandbox could have closed the directory or, with no mount namespace, put a link in its place.
fn open_root(upper: &Path) -> io::Result<HostDir> {
    let parent = HostDir::open(parent_of(upper))?;
    let name = Path::new(upper.file_name().unwrap_or_default());
    parent.set_mode(name, 0o700)?;
    parent.subdirectory(name)
}

struct Reader<'a> {
    place: &'a Arc<Place>,
    /// Whether the files become ours. All layers then have one owner, and one mapping of ids serves them.
    takes_over: bool,
}

impl Reader<'_> {
    fn read_all(&self, beneath: &Directory) -> io::Result<Delta> {
        let root = Path::new("");
        let status = self.place.files.status(root)?.ok_or(ErrorKind::NotFound)?;
        self.prepare(root, &status)?;
        let mut removed = Vec::new();
        let mut added = self.read(root, &status, &mut removed)?;
        // The root has been opened up, to move it.
        added.mode = beneath.mode;
        Ok(Delta { removed, added })
    }

    fn read(&self, path: &Path, own: &Status, removed: &mut Vec<PathBuf>) -> io::Result<Directory> {
        let files = &self.place.files;
        let opened = files.open_directory(path)?;
        let mut directory = Directory::new(own.mode, own.modified);
        if sys::is_opaque(&opened) && path.file_name().is_some() {
            removed.push(path.into());
        }
        let mut names = Vec::new();
        sys::read_directory(&opened, |name, _, _| names.push(name.to_owned()))?;
        let longest = names.iter().max_by_key(|name| name.len());
        if longest.is_some_and(|name| !is_safe_path(&path.join(name))) {
            directory.is_cut_off = true;
            return Ok(directory);
        }
        let mut children = Vec::new();
        for name in names {
            let child = path.join(&name);
            let status = Status::of_name(&opened, &name)?;
            self.prepare(&child, &status)?;
            let node = match status.file_type {
                FileType::Directory => Node::Directory(self.read(&child, &status, removed)?),
                FileType::File
                    if name.as_encoded_bytes().starts_with(PARTIAL_PREFIX.as_bytes()) =>
                {
                    // It can stay only where no overlay will show it, or in a directory that is closed.
                    files.remove_file(&child).ok();
                    continue;
                }
                FileType::File => {
                    let content = Content::Kept(Kept { place: self.place.clone(), number: None });
                    Node::File(RegularFile { content, ..RegularFile::unread(&status) })
                }
                FileType::Symlink => Node::Symlink(files.read_link(&child)?),
                _ if status.is_character_device => {
                    removed.push(child);
                    continue;
                }
                _ => Node::Special,
            };
            children.push((name, node));
        }
        Ok(directory.with_children(children))
    }

    /// Opens up what a command has closed.
    fn prepare(&self, path: &Path, status: &Status) -> io::Result<()> {
        if self.takes_over && !status.is_ours() {
            self.place.files.set_owner(path, sys::own_ids())?;
        }
        let needed = match status.file_type {
            FileType::Directory => READ_DIRECTORY,
            FileType::File => READ_FILE,
            _ => 0,
        };
        if status.mode & needed != needed {
            self.place.files.set_mode(path, status.mode & 0o777 | needed)?;
        }
        Ok(())
    }
}
