//! Opens a saved snapshot. Nothing in it is trusted.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_layers::paths::{MAX_PATH, is_safe_path};
use cofferdam_layers::{Directory, Draft, HostDir, Node, RegularFile, Timestamp};
use cofferdam_leftovers::{OwnedDirectory, temporary_directory};
use cofferdam_runtime::{Error, Result, Snapshot, Workspace};
use tar::EntryType;

use super::environment::TMP_FILE;
use super::format::{
    BASE, CHECKSUM, CONTESTED, ENVIRONMENT, HIDDEN, LAYER, MANIFEST, Meter, Metered, PLAIN_VERSION,
    REMOVED, VERSION,
};
use super::{Environment, Source, Store};
use crate::blocking::{Job, run_blocking};
use crate::git::control::within_git;
use crate::private::{Private, temporary_layers};
use crate::scan::ScanRules;
use crate::state::{Part, State};
use crate::{Entry, EntryKind, HostWorkspace, freeze};

const LARGEST_HEADER: u64 = 64 << 10;
const MOST_ENTRIES: usize = 4_000_000;
const MOST_HIDDEN: usize = 10_000;

/// Opens a file that [`Snapshot::save`] wrote. It is unpacked into a private temporary directory, which
/// goes with the last use of the snapshot. A damaged one is refused whole.
pub async fn open_snapshot(file: impl AsRef<Path>) -> Result<Snapshot> {
    let file = file.as_ref().to_owned();
    run_blocking(move || {
        let opened =
            File::open(&file).map_err(|error| Error::io("open the snapshot", &file, error))?;
        unpack(BufReader::new(opened), &file)
    })
    .await
}

fn unpack(source: impl Read, name: &Path) -> Result<Snapshot> {
    let directory = OwnedDirectory::new(&temporary_directory(), "snapshot")?;
    let mut unpacked = Unpacked {
        directory: HostDir::open(directory.path())
            .map_err(|error| Error::io("open", directory.path(), error))?,
        directories: Vec::new(),
        hidden: Vec::new(),
        layer: BTreeMap::new(),
        contested: BTreeSet::new(),
        draft: temporary_layers().draft(),
        environment: None,
    };
    unpacked.read(source).map_err(|error| match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            Error::io("unpack", name, error)
        }
        _ => Error::invalid("snapshot", format!("{}: {error}", name.display())),
    })?;
    let Unpacked { directories, hidden, layer, contested, draft, environment, .. } = unpacked;
    let failed = |error| Error::io("unpack", name, error);
    let layers = temporary_layers();
    let mut state = State::default();
    if !directories.is_empty() {
        // The stored base has only what was in sight, and a stand-in for each file that was not.
        let scanned = HostWorkspace::open_unpacked(&directory.path().join(BASE), &hidden)?;
        let frozen = freeze::freeze_own(scanned, &ScanRules::default(), &layers, &Job::default())?;
        state = State::fresh(frozen.origin, frozen.stacks);
    }
    let mut current = state.base[Part::Workspace].tree().clone();
    for (path, node) in layer {
        current.put(&path, node);
    }
    state.current[Part::Workspace] =
        draft.publish(&state.base[Part::Workspace], &current).map_err(failed)?;
    let mut merge_base = state.merge_base.trees();
    for path in contested
        .iter()
        .filter(|path| current.directory(path).is_none() && within_git(path).is_none())
    {
        merge_base[Part::Workspace].put(path, Some(Node::File(RegularFile::unknown())));
    }
    state.merge_base = state.merge_base.showing(&merge_base, &layers).map_err(failed)?;
    let source = Source::Taken { state, revealed: Private::default() };
    Ok(Snapshot::new(
        Workspace::empty(),
        Arc::new(Store { source, environment: environment.map(Arc::new) }),
    ))
}

struct Unpacked {
    directory: HostDir,
    /// The base's, which stay writable until the end.
    directories: Vec<(PathBuf, Entry)>,
    hidden: Vec<PathBuf>,
    layer: BTreeMap<PathBuf, Option<Node>>,
    contested: BTreeSet<PathBuf>,
    draft: Draft,
    environment: Option<Environment>,
}

fn damaged(cause: impl Into<String>) -> io::Error {
    io::Error::other(cause.into())
}

impl Unpacked {
    fn read(&mut self, source: impl Read) -> io::Result<()> {
        let meter = Meter::default();
        meter.allowance.set(LARGEST_HEADER);
        let mut archive = tar::Archive::new(Metered(&meter, source));
        let mut entries = archive.entries()?;
        self.environment = read_manifest(entries.next().and_then(Result::ok))?;
        for member in entries.take(MOST_ENTRIES) {
            let mut member = member?;
            let digest = meter.digest();
            meter.allowance.set(u64::MAX);
            let name = member.path_bytes().into_owned();
            if name == CHECKSUM.as_bytes() {
                let mut stated = Vec::new();
                member.take(128).read_to_end(&mut stated)?;
                return if stated == digest.as_bytes() {
                    self.finish()
                } else {
                    Err(damaged("it is damaged: its checksum does not match"))
                };
            }
            let within = |error: io::Error| {
                io::Error::new(
                    error.kind(),
                    format!("{:.200}: {error}", String::from_utf8_lossy(&name)),
                )
            };
            let (top, entry) = describe(&name, &mut member).map_err(within)?;
            self.add(top, entry, member).map_err(within)?;
            meter.allowance.set(LARGEST_HEADER);
        }
        Err(damaged("it is cut off, or has more than four million entries"))
    }

    fn add(&mut self, top: &str, entry: Entry, mut content: impl Read) -> io::Result<()> {
        let path = entry.path.clone();
        let in_base = Path::new(BASE).join(&path);
        match (top, &entry.kind) {
            (BASE, EntryKind::Directory) => {
                self.directory.make_directory(&in_base, 0o700)?;
                self.directories.push((in_base, entry));
            }
            _ if path.as_os_str().is_empty() => return Err(damaged("it has no path")),
            (BASE, EntryKind::Symlink(target)) => {
                self.directory.make_link(&in_base, target.as_path())?
            }
            (BASE, _) => {
                let mut file = self.directory.create_new(&in_base)?;
                io::copy(&mut content, &mut file)?;
                set_attributes(&file, &entry, 0o400)?;
            }
            (HIDDEN, _) if self.hidden.len() == MOST_HIDDEN => {
                return Err(damaged("more than 10,000 files are hidden"));
            }
            (HIDDEN, _) => {
                // The host's directory may have gone since the file was hidden.
                self.directory.create_new(&in_base).ok();
                self.hidden.push(path);
            }
            (LAYER | REMOVED, _)
                if !self.has_directory_above(&path) || self.layer.contains_key(&path) =>
            {
                return Err(damaged("it is named twice, or is in no directory"));
            }
            (LAYER, _) => {
                let node = self.to_node(entry, content)?;
                self.layer.insert(path, Some(node));
            }
            (REMOVED, _) => _ = self.layer.insert(path, None),
            (CONTESTED, _) => _ = self.contested.insert(path),
            (ENVIRONMENT, EntryKind::File) => {
                let tmp = self.environment.iter().map(|environment| (TMP_FILE, environment.tmp()));
                let mut files = self.environment.iter().flat_map(Environment::files).chain(tmp);
                let file = files.find(|(name, _)| path == Path::new(name));
                let (_, file) = file.ok_or_else(|| damaged("its manifest names no such part"))?;
                io::copy(&mut content, &mut File::create_new(file)?)?;
            }
            _ => return Err(damaged("a snapshot has no such part")),
        }
        Ok(())
    }

    /// Whether a path's parent is the root, or a directory of the layer.
    fn has_directory_above(&self, path: &Path) -> bool {
        path.parent().is_some_and(|parent| {
            parent.as_os_str().is_empty()
                || matches!(self.layer.get(parent), Some(Some(Node::Directory(_))))
        })
    }

    fn to_node(&self, entry: Entry, content: impl Read) -> io::Result<Node> {
        Ok(match entry.kind {
            EntryKind::Directory => Node::Directory(Directory::new(entry.mode, entry.time)),
            EntryKind::Symlink(target) => Node::Symlink(target.as_path().into()),
            _ => Node::File(self.draft.add_version(
                &entry.path,
                entry.mode,
                entry.time,
                None,
                content,
            )?),
        })
    }

    fn finish(&self) -> io::Result<()> {
        if self.environment.iter().flat_map(Environment::files).any(|(_, file)| !file.exists()) {
            return Err(damaged("it lacks a part of its environment"));
        }
        self.directories.iter().rev().try_for_each(|(path, entry)| {
            set_attributes(&self.directory.open_directory(path)?, entry, 0o500)
        })
    }
}

/// `least` keeps it readable for us.
fn set_attributes(file: &File, entry: &Entry, least: u32) -> io::Result<()> {
    file.set_modified(entry.time.to_system_time())?;
    file.set_permissions(Permissions::from_mode(entry.mode | least))
}

/// Returns room for the environment, if the snapshot has one.
fn read_manifest(first: Option<tar::Entry<'_, impl Read>>) -> io::Result<Option<Environment>> {
    let manifest = first.filter(|first| *first.path_bytes() == *MANIFEST.as_bytes());
    let manifest = manifest.ok_or_else(|| {
        damaged("it is no cofferdam snapshot; if it is compressed, unpack it first")
    })?;
    let manifest: serde_json::Value = serde_json::from_reader(manifest)
        .map_err(|error| damaged(format!("its manifest is damaged: {error}")))?;
    match manifest["version"].as_u64() {
        Some(PLAIN_VERSION) => Ok(None),
        Some(VERSION) => {
            let image = manifest["image"].as_str().map(String::from);
            Environment::new(image).map(Some).map_err(io::Error::other)
        }
        Some(other) => Err(damaged(format!(
            "it has version {other}, and this release reads up to {VERSION}; upgrade cofferdam"
        ))),
        None => Err(damaged("its manifest has no version")),
    }
}

/// Returns the top directory, and the entry beneath that.
fn describe<'a>(
    name: &'a [u8],
    member: &mut tar::Entry<'_, impl Read>,
) -> io::Result<(&'a str, Entry)> {
    let mut parts = name.strip_suffix(b"/").unwrap_or(name).splitn(2, |byte| *byte == b'/');
    let top = parts.next().and_then(|top| str::from_utf8(top).ok()).unwrap_or_default();
    let kind = match (member.header().entry_type(), member.link_name_bytes()) {
        (EntryType::Regular, _) => EntryKind::File,
        (EntryType::Directory, _) => EntryKind::Directory,
        (EntryType::Symlink, Some(target)) if target.len() <= MAX_PATH && !target.contains(&0) => {
            EntryKind::Symlink(cofferdam_wire::OsBytes(target.into()))
        }
        _ => return Err(damaged("it is no file, directory or symbolic link")),
    };
    let extensions = member.pax_extensions()?.into_iter().flatten().flatten();
    let fraction = extensions
        .filter(|it| it.key_bytes() == b"mtime")
        .find_map(|it| format!("{:0<9.9}", it.value().ok()?.split_once('.')?.1).parse().ok());
    let entry = Entry {
        path: OsStr::from_bytes(parts.next().unwrap_or_default()).into(),
        kind,
        mode: member.header().mode()? & 0o777,
        size: member.size(),
        time: Timestamp {
            seconds: member.header().mtime()?.try_into().unwrap_or(0),
            nanos: fraction.unwrap_or(0),
        },
    };
    if is_safe_path(&entry.path) {
        Ok((top, entry))
    } else {
        Err(damaged("its path is not a plain relative one, or is too long"))
    }
}

#[cfg(test)]
#[path = "tests.rs"]
mod tests;
