//! Unpacks layers into a directory, and writes nowhere else. It blocks.

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use cofferdam_wire::OsBytes;
use cofferdam_wire::root::Ownership;
use tar::{Archive, Entry, EntryType};

use super::stream::LayerStream;

/// The most that all layers of an image may unpack to.
pub(crate) const LARGEST_UNPACKED: u64 = 100 << 30;
/// Real layers grow by less than ten times. One may grow by this factor, and by the size after it.
const LARGEST_EXPANSION: u64 = 200;
const FREE_EXPANSION: u64 = 256 << 20;
/// The most that names and attributes of one file may take, and the padding at the end.
const LARGEST_HEADER: u64 = 4 << 20;
const SMALLEST_ENTRY: u64 = 4096;
const MOST_LINKS: usize = 40;

/// The most that this layer may unpack to.
pub fn most_unpacked(layer: &File) -> io::Result<u64> {
    Ok(layer.metadata()?.len().saturating_mul(LARGEST_EXPANSION).saturating_add(FREE_EXPANSION))
}

fn leads_outside() -> io::Error {
    io::Error::other("it leads outside the image")
}

fn components_reversed(path: &Path) -> Vec<PathBuf> {
    path.components().rev().map(|part| part.as_os_str().into()).collect()
}

/// Follows links as if `root` were the root. A path that climbs above that is refused.
pub(crate) fn resolve(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    let mut remaining = components_reversed(path);
    let mut links_followed = 0;
    while let Some(part) = remaining.pop() {
        match part.components().next() {
            Some(Component::RootDir) => resolved.clear(),
            Some(Component::ParentDir) => resolved.pop().then_some(()).ok_or_else(leads_outside)?,
            Some(Component::Normal(name)) => match root.join(&resolved).join(name).read_link() {
                Ok(_) if links_followed == MOST_LINKS => {
                    return Err(io::Error::other("its links form a loop"));
                }
                Ok(target) => {
                    links_followed += 1;
                    remaining.extend(components_reversed(&target));
                }
                Err(_) => resolved.push(name),
            },
            _ => {}
        }
    }
    Ok(root.join(resolved))
}

/// Stops a reader after an allowance.
struct Metered<'a>(&'a Cell<u64>, &'a mut LayerStream);

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.1.read(buffer)?;
        let left = self.0.get().checked_sub(count as u64);
        self.0.set(left.ok_or_else(|| io::Error::other("a header or its padding exceeds 4 MiB"))?);
        Ok(count)
    }
}

/// A root that layers are being applied to. All its files belong to the caller, who can read them.
pub(crate) struct Unpacker {
    root: PathBuf,
    room: u64,
    /// What the image says of each path that is not simply root's, with the mode that it has here.
    owners: BTreeMap<PathBuf, Ownership>,
    /// What the current layer has written, which its own whiteouts do not hide.
    written: HashSet<PathBuf>,
    /// The directory of the last entry, as it was named and as it was found.
    last_parent: Option<(PathBuf, PathBuf)>,
    buffer: Vec<u8>,
}

impl Unpacker {
    /// `owners` are those of what is in the root already.
    pub(crate) fn new(root: &Path, owners: Vec<Ownership>) -> io::Result<Self> {
        fs::create_dir_all(root)?;
        fs::set_permissions(root, Permissions::from_mode(0o755))?;
        Ok(Self {
            root: root.into(),
            room: LARGEST_UNPACKED,
            owners: owners.into_iter().map(|it| (root.join(it.path.as_path()), it)).collect(),
            written: HashSet::new(),
            last_parent: None,
            buffer: vec![0; 256 << 10],
        })
    }

    pub(crate) fn into_owners(self) -> Vec<Ownership> {
        self.owners.into_values().collect()
    }

    /// Returns the digest of the layer's plain bytes.
    pub(crate) fn apply(&mut self, layer: File) -> io::Result<String> {
        let mut room = most_unpacked(&layer)?;
        let mut stream = LayerStream::open(layer)?;
        let allowance = Cell::new(LARGEST_HEADER);
        let mut archive = Archive::new(Metered(&allowance, &mut stream));
        self.written.clear();
        for member in archive.entries()? {
            let mut member = member.map_err(|error| {
                io::Error::other(format!(
                    "it is no tar archive, or is cut off ({:.60})",
                    error.to_string()
                ))
            })?;
            let size = member.size().max(SMALLEST_ENTRY);
            let too_large =
                |limit| move || io::Error::other(format!("it unpacks to more than {limit}"));
            room =
                room.checked_sub(size).ok_or_else(too_large("256 MiB and 200 times its size"))?;
            self.room = self.room.checked_sub(size).ok_or_else(too_large("100 GiB"))?;
            allowance.set(size + LARGEST_HEADER);
            let name = member.path()?.into_owned();
            self.add(&name, &mut member).map_err(|error| {
                io::Error::new(error.kind(), format!("{:.200}: {error}", name.to_string_lossy()))
            })?;
        }
        io::copy(&mut archive.into_inner(), &mut io::sink())?;
        stream.digest()
    }

    fn add(&mut self, named: &Path, member: &mut Entry<'_, impl Read>) -> io::Result<()> {
        if named.components().any(|part| part == Component::ParentDir) {
            return Err(leads_outside());
        }
        let Some((parent, name)) = named.parent().zip(named.file_name()) else { return Ok(()) };
        let parent = self.make_parent(parent)?;
        let path = parent.join(name);
        match name.to_string_lossy().strip_prefix(".wh.") {
            Some(".wh..opq") => self.clear(&parent),
            Some("" | "." | "..") => Err(io::Error::other("it is a whiteout with no name")),
            Some(hidden) => self.remove(&parent.join(hidden)),
            None => {
                self.write_member(member, &path)?;
                self.written.insert(path);
                Ok(())
            }
        }
    }

    /// A link on the way must lead to a directory that the image has. One that does not is aimed at
    /// the host.
    fn make_parent(&mut self, named: &Path) -> io::Result<PathBuf> {
        if let Some((_, found)) = self.last_parent.as_ref().filter(|(last, _)| last == named) {
            return Ok(found.clone());
        }
        let mut found = self.root.clone();
        for name in named.components().filter(|part| matches!(part, Component::Normal(_))) {
            found.push(name);
            match found.symlink_metadata() {
                Ok(metadata) if metadata.is_symlink() => {
                    found = resolve(&self.root, self.relative(&found))?;
                    if !found.is_dir() {
                        return Err(leads_outside());
                    }
                }
                Ok(_) => {}
                Err(_) => make_directory(&found, 0o755)?,
            }
            self.written.insert(found.clone());
        }
        self.last_parent = Some((named.into(), found.clone()));
        Ok(found)
    }

    fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.root).unwrap_or(path)
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        let Ok(metadata) = path.symlink_metadata() else { return Ok(()) };
        self.last_parent = None;
        let beneath = self.owners.range(path.to_owned()..).map(|(owned, _)| owned.clone());
        for owned in beneath.take_while(|owned| owned.starts_with(path)).collect::<Vec<_>>() {
            self.owners.remove(&owned);
        }
        if metadata.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    }

    /// Removes what earlier layers have put in a directory.
    fn clear(&mut self, directory: &Path) -> io::Result<()> {
        for entry in directory.read_dir()? {
            match entry.and_then(|entry| Ok((entry.path(), entry.file_type()?)))? {
                (path, _) if !self.written.contains(&path) => self.remove(&path)?,
                (path, kind) if kind.is_dir() => self.clear(&path)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// A file that is in the way is never written to, since another root may share it.
    fn replacing<T>(&mut self, path: &Path, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
        match create() {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                self.remove(path).and_then(|()| create())
            }
            other => other,
        }
    }

    /// Devices and pipes are left out, because a sandbox could use none of them.
    fn write_member(&mut self, member: &mut Entry<'_, impl Read>, path: &Path) -> io::Result<()> {
        let header = member.header();
        let stated_mode = header.mode()? & 0o7777;
        let id = |id: io::Result<u64>| id.ok().and_then(|id| id.try_into().ok()).unwrap_or(0);
        let owner = (id(header.uid()), id(header.gid()));
        let mode = match (header.entry_type(), member.link_name()?.map(PathBuf::from)) {
            (EntryType::Directory, _) => {
                let mode = stated_mode & 0o1777 | 0o700;
                if path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                    fs::set_permissions(path, Permissions::from_mode(mode))?;
                } else {
                    self.replacing(path, || make_directory(path, mode))?;
                }
                Some(mode)
            }
            (EntryType::Symlink, Some(target)) => {
                self.replacing(path, || symlink(&target, path)).map(|()| None)?
            }
            (EntryType::Link, Some(target)) => return self.link(&target, path),
            (EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse, _) => {
                let mode = stated_mode & 0o777 | 0o400;
                self.write_file(member, path, mode)?;
                Some(mode)
            }
            _ => return Ok(()),
        };
        if owner == (0, 0) && mode.is_none_or(|mode| mode == stated_mode) {
            self.owners.remove(path);
        } else {
            let relative = OsBytes::new(self.relative(path));
            let ownership = Ownership { path: relative, owner, mode: mode.and(Some(stated_mode)) };
            self.owners.insert(path.into(), ownership);
        }
        Ok(())
    }

    fn write_file(
        &mut self,
        member: &mut Entry<'_, impl Read>,
        path: &Path,
        mode: u32,
    ) -> io::Result<()> {
        let mut file = self.replacing(path, || File::create_new(path))?;
        let mut missing = member.size();
        while missing > 0 {
            let count = member.read(&mut self.buffer)?;
            if count == 0 {
                return Err(io::Error::other("it is cut off"));
            }
            file.write_all(&self.buffer[..count])?;
            missing -= count as u64;
        }
        file.set_permissions(Permissions::from_mode(mode))?;
        let seconds = member.header().mtime()?.min(1 << 40);
        file.set_modified(UNIX_EPOCH + Duration::from_secs(seconds))
    }

    fn link(&mut self, target: &Path, path: &Path) -> io::Result<()> {
        let (parent, name) = target.parent().zip(target.file_name()).ok_or_else(leads_outside)?;
        let original = resolve(&self.root, parent)?.join(name);
        if original.symlink_metadata().is_err() || original.starts_with(path) {
            return Err(leads_outside());
        }
        self.replacing(path, || fs::hard_link(&original, path))?;
        if let Some(ownership) = self.owners.get(&original) {
            let ownership =
                Ownership { path: OsBytes::new(self.relative(path)), ..ownership.clone() };
            self.owners.insert(path.into(), ownership);
        }
        Ok(())
    }
}

/// The mode is set apart, so that the caller's umask has no say in it.
pub(crate) fn make_directory(path: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

#[cfg(test)]
mod tests {
    use EntryType::{Directory, Link, Regular, Symlink};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn apply(unpacker: &mut Unpacker, members: &[(EntryType, &str, &str)]) -> io::Result<String> {
        let mut archive = tar::Builder::new(tempfile::tempfile()?);
        for (kind, name, target) in members {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target)?;
            header.set_entry_type(*kind);
            header.set_size(0);
            header.set_mode(0o4755);
            header.set_mtime(1);
            header.set_cksum();
            archive.append(&header, io::empty())?;
        }
        let mut file = archive.into_inner()?;
        io::Seek::rewind(&mut file)?;
        unpacker.apply(file)
    }

    #[test]
    fn layers_hide_what_they_say_and_go_through_the_images_own_links() {
        let work = tempfile::tempdir().unwrap();
        let root = work.path();
        let mut unpacker = Unpacker::new(root, Vec::new()).unwrap();
        let files = |names: &[&'static str]| {
            names.iter().map(|name| (Regular, *name, "")).collect::<Vec<_>>()
        };
        let first = [files(&["a/old", "b/gone", "b/stays"]), vec![(Symlink, "c", "/b")]].concat();
        apply(&mut unpacker, &first).unwrap();
        apply(&mut unpacker, &files(&["a/new", "a/.wh..wh..opq", "b/.wh.gone", "c/through"]))
            .unwrap();

        let exists = ["a/old", "a/new", "b/gone", "b/stays", "b/through"]
            .map(|path| root.join(path).exists());
        assert_eq!(exists, [false, true, false, true, true]);
        assert_eq!(root.join("a/new").metadata().unwrap().permissions().mode() & 0o7777, 0o755);
        assert!(apply(&mut unpacker, &files(&[".wh..."])).is_err());
        assert!(
            apply(&mut unpacker, &[(Symlink, "loop", "loop"), (Regular, "loop/a", "")]).is_err()
        );
        let owned: Vec<_> =
            unpacker.into_owners().into_iter().map(|it| (it.path, it.mode)).collect();
        assert_eq!(
            owned,
            ["a/new", "b/stays", "b/through"].map(|path| (OsBytes::new(path), Some(0o4755)))
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(15), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_layer_reaches_outside_or_names_an_owner_through_a_link(
            members in prop::collection::vec((
                prop::sample::select(vec![Regular, Directory, Symlink, Symlink, Link]),
                r"((a|b|\.\.)/){0,2}(a|b|kept|\.wh\.a|\.wh\.kept|\.wh\.\.wh\.\.opq)",
                r"(OUT|OUT/kept|\.\.|\.\./kept|a|b|a/kept|/)",
            ), 1..12),
        ) {
            let outside = tempfile::tempdir().unwrap();
            fs::write(outside.path().join("kept"), "kept").unwrap();
            let root = outside.path().join("root");
            let mut unpacker = Unpacker::new(&root, Vec::new()).unwrap();
            for (kind, name, target) in &members {
                let target = target.replace("OUT", outside.path().to_str().unwrap());
                apply(&mut unpacker, &[(*kind, name, &target)]).ok();
            }
            let kept = outside.path().join("kept").metadata().unwrap();
            prop_assert_eq!((kept.len(), std::os::unix::fs::MetadataExt::nlink(&kept)), (4, 1));
            prop_assert_eq!(outside.path().read_dir().unwrap().count(), 2);
            for ownership in unpacker.into_owners() {
                let path = root.join(ownership.path.as_path());
                prop_assert_eq!(path.canonicalize().unwrap(), path);
            }
        }
    }
}
