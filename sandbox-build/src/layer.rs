//! Writes the layer of a `COPY`, an `ADD` or a `WORKDIR`. No sandbox is needed for that. It blocks.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Component, Path, PathBuf};

use cofferdam_image::store::{decompress, most_unpacked, resolve_in};
use cofferdam_workspace::tar_header;
use tar::{EntryType, Header};

use crate::accounts::Owner;
use crate::files::{Content, Files, Item, Taken};

const BLOCK: usize = 512;

/// Where the files of one instruction go, and how.
#[derive(Debug, Clone, Default)]
pub(crate) struct Destination {
    /// An absolute path.
    pub(crate) path: PathBuf,
    pub(crate) is_written_as_directory: bool,
    pub(crate) owner: Option<Owner>,
    pub(crate) mode: Option<u32>,
    pub(crate) unpacks: bool,
}

pub(crate) struct LayerWriter<'a> {
    archive: tar::Builder<&'a mut dyn Write>,
    /// The files of the image beneath.
    root: &'a Path,
    destination: &'a Destination,
    /// The directories that are known to be in the image or in the layer.
    directories: BTreeSet<PathBuf>,
}

impl<'a> LayerWriter<'a> {
    pub(crate) fn new(
        out: &'a mut dyn Write,
        root: &'a Path,
        destination: &'a Destination,
    ) -> Self {
        let directories = BTreeSet::from([PathBuf::new()]);
        Self { archive: tar::Builder::new(out), root, destination, directories }
    }

    /// Makes the destination as a directory, and nothing else.
    pub(crate) fn write_directory(mut self) -> io::Result<()> {
        let path = self.resolve(&self.destination.path)?;
        self.make_directory(&path)?;
        self.archive.finish()
    }

    /// `files` is where they were taken from.
    pub(crate) fn write(mut self, files: &Files, taken: &[Taken]) -> io::Result<()> {
        let destination = self.destination;
        let top = self.resolve(&destination.path)?;
        let is_directory =
            destination.is_written_as_directory || taken.len() > 1 || self.root.join(&top).is_dir();
        for taken in taken {
            match taken {
                Taken::Tree(items) => {
                    self.make_directory(&top)?;
                    items
                        .iter()
                        .try_for_each(|item| self.add(files, item, &top.join(&item.name)))?;
                }
                Taken::File(item) if self.unpack(files, item, &top)? => {}
                Taken::File(item) if is_directory => {
                    self.add(files, item, &top.join(&item.name))?
                }
                Taken::File(item) => self.add(files, item, &destination.path)?,
            }
        }
        self.archive.finish()
    }

    /// The relative path that the image's links lead to.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let real = resolve_in(self.root, path)?;
        Ok(real.strip_prefix("/").unwrap_or(&real).into())
    }

    fn make_directory(&mut self, path: &Path) -> io::Result<()> {
        if !self.directories.insert(path.into()) {
            return Ok(());
        }
        match self.root.join(path).symlink_metadata() {
            Ok(found) if found.is_dir() => return Ok(()),
            Ok(_) => return Err(io::Error::other(format!("/{} is no directory", path.display()))),
            Err(_) => self.make_directory(path.parent().unwrap_or(path))?,
        }
        let owner = self.destination.owner.unwrap_or_default();
        let mut header = tar_header(EntryType::Directory, 0o755, owner, 0);
        self.archive.append_data(&mut header, path, io::empty())
    }

    /// Makes the directories above an entry, and returns its path in the layer. A directory goes where a link of
    /// its name leads, and anything else replaces that link.
    fn place(&mut self, path: &Path, kind: EntryType) -> io::Result<PathBuf> {
        let name = path.file_name().unwrap_or_default();
        if name.as_encoded_bytes().starts_with(b".wh.") {
            let cause = format!("in an image, the name {} would mean a removal", name.display());
            return Err(io::Error::other(cause));
        }
        let placed = if kind == EntryType::Directory {
            self.resolve(path)?
        } else {
            self.resolve(path.parent().unwrap_or(path))?.join(name)
        };
        self.make_directory(placed.parent().unwrap_or(&placed))?;
        if kind == EntryType::Directory {
            self.directories.insert(placed.clone());
        } else if self.root.join(&placed).symlink_metadata().is_ok_and(|found| found.is_dir()) {
            let cause = format!("a file cannot replace the directory /{}", placed.display());
            return Err(io::Error::other(cause));
        }
        Ok(placed)
    }

    fn header(
        &self,
        kind: EntryType,
        (mode, owner, modified): (u32, Owner, u64),
        size: u64,
    ) -> Header {
        let Destination { mode: chosen_mode, owner: chosen_owner, .. } = self.destination;
        let mode = chosen_mode.unwrap_or(mode & 0o7777);
        let mut header = tar_header(kind, mode, chosen_owner.unwrap_or(owner), size);
        header.set_mtime(modified);
        header
    }

    fn add_link(&mut self, mut header: Header, path: &Path, target: &Path) -> io::Result<()> {
        // Byte for byte, where the header's own setter would tidy it.
        let target = target.as_os_str().as_encoded_bytes();
        if header.set_link_name_literal(target).is_err() {
            self.archive.append_pax_extensions([("linkpath", target)])?;
        }
        self.archive.append_data(&mut header, path, io::empty())
    }

    fn add(&mut self, files: &Files, item: &Item, path: &Path) -> io::Result<()> {
        let (kind, size) = match &item.content {
            Content::Directory => (EntryType::Directory, 0),
            Content::Link(_) => (EntryType::Symlink, 0),
            Content::File { size, .. } => (EntryType::Regular, *size),
            Content::Bytes(bytes) => (EntryType::Regular, bytes.len() as u64),
        };
        let placed = Path::new(".").join(self.place(path, kind)?);
        let mut header = self.header(kind, (item.mode, item.owner, item.modified), size);
        match &item.content {
            Content::Directory => self.archive.append_data(&mut header, placed, io::empty()),
            Content::Link(target) => self.add_link(header, &placed, target),
            Content::Bytes(bytes) => self.archive.append_data(&mut header, placed, &bytes[..]),
            Content::File { path, stamp, .. } => {
                let append =
                    |file: File| self.archive.append_data(&mut header, placed, file.take(size));
                files.with_file((path, *stamp), append)
            }
        }
    }

    /// Returns false, and adds nothing, unless the item is an archive of an `ADD`.
    fn unpack(&mut self, files: &Files, item: &Item, top: &Path) -> io::Result<bool> {
        let (true, Content::File { path, stamp, .. }) = (self.destination.unpacks, &item.content)
        else {
            return Ok(false);
        };
        files.with_file((path, *stamp), |mut file| {
            if !is_archive(&mut file)? {
                return Ok(false);
            }
            self.make_directory(top)?;
            let mut room = most_unpacked(&file)?;
            let mut archive = tar::Archive::new(decompress(file)?.take(room));
            for member in archive.entries()? {
                let member = member?;
                let too_large = || io::Error::other("it unpacks to more than 200 times its size");
                room = room.checked_sub(member.size()).ok_or_else(too_large)?;
                self.add_member(member, top)?;
            }
            Ok(true)
        })
    }

    fn add_member(&mut self, member: tar::Entry<'_, impl Read>, top: &Path) -> io::Result<()> {
        let stated = member.header();
        let kind = match stated.entry_type() {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => EntryType::Regular,
            kind @ (EntryType::Directory | EntryType::Symlink | EntryType::Link) => kind,
            // A sandbox could use no device or pipe of an image.
            _ => return Ok(()),
        };
        let name = beneath(&member.path()?)?;
        if name.as_os_str().is_empty() {
            return Ok(());
        }
        let id = |id: io::Result<u64>| u32::try_from(id?).map_err(io::Error::other);
        let attributes = (stated.mode()?, (id(stated.uid())?, id(stated.gid())?), stated.mtime()?);
        let size = if kind == EntryType::Regular { member.size() } else { 0 };
        let mut header = self.header(kind, attributes, size);
        let placed = Path::new(".").join(self.place(&top.join(name), kind)?);
        match (kind, member.link_name()?.map(PathBuf::from)) {
            (EntryType::Symlink, Some(target)) => self.add_link(header, &placed, &target),
            (EntryType::Link, Some(target)) => {
                let original = self.place(&top.join(beneath(&target)?), kind)?;
                self.add_link(header, &placed, &original)
            }
            _ => self.archive.append_data(&mut header, placed, member.take(size)),
        }
    }
}

fn beneath(path: &Path) -> io::Result<PathBuf> {
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(io::Error::other(format!("{} leads out of the archive", path.display())));
    }
    Ok(path.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}

/// Docker goes by the content, whatever the file is called. It leaves the file at its start.
fn is_archive(file: &mut File) -> io::Result<bool> {
    let mut start = Vec::new();
    // A file that only looks compressed is no archive, and is copied as it is.
    decompress(file.try_clone()?)?.take(BLOCK as u64).read_to_end(&mut start).ok();
    file.rewind()?;
    if start.starts_with(b"\xfd7zXZ\0") || start.get(..10).is_some_and(is_bzip2) {
        let cause = "ADD unpacks neither xz nor bzip2; COPY the file, and unpack it in a RUN";
        return Err(io::Error::other(cause));
    }
    let Some(block) = start.get(..BLOCK) else { return Ok(false) };
    let stated = Header::from_byte_slice(block);
    let mut summed = stated.clone();
    summed.set_cksum();
    Ok(stated.cksum().is_ok_and(|sum| summed.cksum().is_ok_and(|real| real == sum)))
}

fn is_bzip2(start: &[u8]) -> bool {
    start.starts_with(b"BZh") && start.ends_with(b"1AY&SY")
}
