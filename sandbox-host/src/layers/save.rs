//! Writes what a guest sends as an OCI layer. The guest is not trusted.

use cofferdam_workspace::tar_header;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use cofferdam_image::etc::ACCOUNT_FILES;
use cofferdam_runtime::{Error, Limit, Result, SavedLayer};
use cofferdam_wire::{Entry, EntryKind, Event, OsBytes, Request};
use tar::EntryType;
use tempfile::SpooledTempFile;

use super::secrets::Secrets;
use super::{Layers, Owners, Part, SystemChanges, SystemLayer, account_file};
use crate::channel::{Incoming, Purpose};

const LARGEST_IN_MEMORY: usize = 8 << 20;
/// So many of the longest paths fit one request.
const PATHS_PER_REQUEST: usize = 500;
const SMALLEST_ENTRY: u64 = 512;

/// The system layer is given if that is the part. `path` is the file's name, for errors.
pub(super) async fn save(
    layers: &Layers,
    (part, system): (Part, Option<&SystemLayer>),
    out: &mut dyn Write,
    path: &Path,
    secrets: &Secrets,
) -> Result<SavedLayer> {
    let owners =
        system.and_then(|system| system.owners_in_image.as_ref()).map(|read| read()).transpose()?;
    let volumes = layers.spec.volumes().iter().map(|volume| volume.size_limit.as_u64());
    let mut writer = LayerWriter {
        layers,
        archive: tar::Builder::new(out),
        path,
        part,
        system,
        owners,
        secrets,
        // Files may be sparse, and may grow meanwhile.
        room: volumes
            .fold(layers.spec.limits().disk().as_u64(), u64::saturating_add)
            .saturating_mul(2),
        omitted: BTreeSet::new(),
        saved: SavedLayer::default(),
    };
    match system.and_then(|system| system.changes.as_deref()) {
        Some(changes) => writer.add_listed(changes).await?,
        None => {
            let directory = layers.spec.gate().real_path(part.path());
            writer
                .add_all(&Request::PackLayer(system.is_none().then(|| OsBytes::new(directory))))
                .await?
        }
    }
    writer.archive.finish().map_err(|error| Error::io("write", path, error))?;
    Ok(writer.saved)
}

struct LayerWriter<'a> {
    layers: &'a Layers,
    archive: tar::Builder<&'a mut dyn Write>,
    path: &'a Path,
    part: Part,
    system: Option<&'a SystemLayer>,
    /// These replace the owners that the guest reports.
    owners: Option<Owners>,
    secrets: &'a Secrets,
    room: u64,
    /// The paths that have a secret in them or in their names. What is beneath or linked to one goes too.
    omitted: BTreeSet<PathBuf>,
    saved: SavedLayer,
}

/// An entry whose content is arriving. A header needs the size, and a secret may come last.
struct Pending {
    entry: Entry,
    content: SpooledTempFile,
    tail: Vec<u8>,
    has_secret: bool,
}

impl LayerWriter<'_> {
    async fn add_listed(&mut self, changes: &dyn SystemChanges) -> Result<()> {
        let mut changes = changes.list().await?;
        changes.sort_by(|first, second| first.path.cmp(&second.path));
        let mut present = Vec::new();
        let mut removed = Vec::new();
        for change in &changes {
            let path = change.path.strip_prefix("/").unwrap_or(&change.path);
            if !self.system.is_some_and(|system| system.is_reserved(path)) {
                if change.is_removed { &mut removed } else { &mut present }
                    .push(OsBytes::new(path));
            }
        }
        for paths in present.chunks(PATHS_PER_REQUEST) {
            self.add_all(&Request::Fetch { root: OsBytes::new("/"), paths: paths.into() }).await?;
        }
        for path in removed {
            let entry = Entry {
                path,
                kind: EntryKind::Removed,
                mode: 0,
                size: 0,
                modified: (0, 0),
                owner: (0, 0),
            };
            self.add(self.begin(entry))?;
        }
        Ok(())
    }

    async fn add_all(&mut self, request: &Request) -> Result<()> {
        let purpose = Purpose(
            "save",
            if self.system.is_some() { "the system layer" } else { self.part.path() }.into(),
        );
        let mut stream = self.layers.channel.open(request, purpose)?;
        let mut pending: Option<Pending> = None;
        loop {
            match (stream.next().await?, &mut pending) {
                (Incoming::Content(piece), Some(file)) => {
                    self.take_room(piece.len() as u64)?;
                    file.has_secret =
                        file.has_secret || self.secrets.end_in(&mut file.tail, &piece);
                    file.content
                        .write_all(&piece)
                        .map_err(|error| Error::io("write", self.path, error))?;
                }
                (Incoming::Entry(entry), _) => {
                    self.take_room(SMALLEST_ENTRY)?;
                    pending.replace(self.begin(entry)).map_or(Ok(()), |whole| self.add(whole))?;
                }
                (Incoming::Event(Event::Done), _) => {
                    return pending.map_or(Ok(()), |whole| self.add(whole));
                }
                _ => return Err(stream.unexpected()),
            }
        }
    }

    fn take_room(&mut self, bytes: u64) -> Result<()> {
        self.room = self.room.checked_sub(bytes).ok_or(Error::LimitReached(Limit::Disk))?;
        Ok(())
    }

    fn begin(&self, entry: Entry) -> Pending {
        let path = entry.path.as_path();
        let has_secret = self.secrets.are_in(&entry.path.0)
            || path.ancestors().any(|above| self.omitted.contains(above))
            || match &entry.kind {
                EntryKind::Symlink(target) => self.secrets.are_in(&target.0),
                EntryKind::HardLink(target) => self.omitted.contains(target.as_path()),
                _ => false,
            };
        let content =
            SpooledTempFile::new_in(LARGEST_IN_MEMORY, self.path.parent().unwrap_or(self.path));
        Pending { entry, content, tail: Vec::new(), has_secret }
    }

    fn add(&mut self, Pending { entry, content, has_secret, .. }: Pending) -> Result<()> {
        let path = entry.path.as_path();
        let is_reserved = self.system.is_some_and(|system| system.is_reserved(path));
        // In a layer, such a name would mean a removal.
        let is_whiteout = path.iter().any(|name| name.as_encoded_bytes().starts_with(b".wh."));
        if path.as_os_str().is_empty()
            || is_reserved
            || is_whiteout
            || entry.kind == EntryKind::Special
        {
            return Ok(());
        }
        if has_secret {
            self.omitted.insert(path.into());
            // The report must not give the secret away either.
            let plain = path
                .ancestors()
                .find(|above| !self.secrets.are_in(above.as_os_str().as_encoded_bytes()));
            let shown = plain.map_or(path.into(), |plain| {
                if plain == path { path.into() } else { plain.join("[redacted]") }
            });
            self.saved.left_out.push(Path::new(self.part.path()).join::<PathBuf>(shown));
            return Ok(());
        }
        self.saved.entries += 1;
        self.write(&entry, content).map_err(|error| Error::io("write", self.path, error))
    }

    fn write(&mut self, entry: &Entry, mut content: SpooledTempFile) -> io::Result<()> {
        let path = entry.path.as_path();
        let owner = match &self.owners {
            Some(owners) => owners.get(path).copied().unwrap_or_default(),
            None => entry.owner,
        };
        let mut header = tar_header(EntryType::Regular, entry.mode & 0o7777, owner, 0);
        header.set_mtime(entry.modified.0.max(0) as u64);
        match &entry.kind {
            EntryKind::File => {
                header.set_size(content.stream_position()?);
                content.rewind()?;
                // Nothing is added to the account files of a build.
                let extended = if self.layers.spec.is_build() { None } else { account_file(path) };
                let Some((system, position)) = self.system.zip(extended) else {
                    return self.archive.append_data(&mut header, path, content);
                };
                let mut bytes = Vec::new();
                content.read_to_end(&mut bytes)?;
                let text = system.etc.without_own_lines(ACCOUNT_FILES[position], &bytes);
                header.set_size(text.len() as u64);
                self.archive.append_data(&mut header, path, &text[..])
            }
            EntryKind::Symlink(target) | EntryKind::HardLink(target) => {
                let is_hard = matches!(entry.kind, EntryKind::HardLink(_));
                header.set_entry_type(if is_hard { EntryType::Link } else { EntryType::Symlink });
                // Byte for byte, where the header's own setter would tidy it.
                if header.set_link_name_literal(&target.0).is_err() {
                    self.archive.append_pax_extensions([("linkpath", &target.0[..])])?;
                }
                self.archive.append_data(&mut header, path, io::empty())
            }
            EntryKind::Removed => {
                let name: OsString =
                    [".wh.".as_ref(), path.file_name().unwrap_or_default()].join("".as_ref());
                self.archive.append_data(&mut header, path.with_file_name(name), io::empty())
            }
            EntryKind::Directory | EntryKind::WholeDirectory => {
                header.set_entry_type(EntryType::Directory);
                self.archive.append_data(&mut header, path, io::empty())?;
                if entry.kind == EntryKind::Directory {
                    return Ok(());
                }
                header.set_entry_type(EntryType::Regular);
                self.archive.append_data(&mut header, path.join(".wh..wh..opq"), io::empty())
            }
            _ => Err(io::Error::other("the sandbox has sent what no layer has")),
        }
    }
}
