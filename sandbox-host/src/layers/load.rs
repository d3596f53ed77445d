//! Sends an OCI layer to a guest. Nothing in the layer is trusted.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use cofferdam_runtime::{Error, Result};
use cofferdam_wire::{Entry, EntryKind, Lane, MAX_DATA, OsBytes, Request};
use tar::EntryType;

use super::{SystemLayer, account_file};
use crate::channel::{Channel, Purpose};

const LARGEST_ACCOUNT_FILE: u64 = 4 << 20;

/// With no system layer, the layer is for `directory`. `name` is the file's, for errors.
pub(super) async fn load(
    channel: &Arc<Channel>,
    system: Option<&SystemLayer>,
    directory: &Path,
    source: impl Read,
    name: &Path,
) -> Result<()> {
    let damaged = |error: io::Error| {
        Error::invalid("layer", format!("{}: {:.200}", name.display(), error.to_string()))
    };
    let request = Request::UnpackLayer(system.is_none().then(|| OsBytes::new(directory)));
    let mut stream = channel.open(&request, Purpose("load", name.into()))?;
    let mut buffer = vec![0; MAX_DATA];
    let mut archive = tar::Archive::new(source);
    for member in archive.entries().map_err(damaged)? {
        let mut member = member.map_err(damaged)?;
        let Some(entry) = describe(&member).map_err(damaged)? else { continue };
        let path = entry.path.as_path();
        let would_disturb = |system: &SystemLayer| {
            system.is_reserved(path)
                || (system.is_above_reserved(path) && entry.kind != EntryKind::Directory)
        };
        if system.is_some_and(would_disturb) {
            continue;
        }
        stream.send_entry(&entry).await?;
        if let Some((system, position)) =
            system.zip(account_file(path)).filter(|_| entry.kind == EntryKind::File)
        {
            let mut bytes = Vec::new();
            member.take(LARGEST_ACCOUNT_FILE).read_to_end(&mut bytes).map_err(damaged)?;
            // With one character for each byte, a name in any encoding stays as it is.
            let text: String = bytes.into_iter().map(char::from).collect();
            let extended = system.etc.account_files([&text; 3].map(String::as_str));
            let bytes: Vec<u8> = extended[position].1.chars().map(|letter| letter as u8).collect();
            stream.send(Lane::Content, &bytes).await?;
            continue;
        }
        let mut missing = if entry.kind == EntryKind::File { entry.size } else { 0 };
        while missing > 0 {
            let count = member.read(&mut buffer).map_err(damaged)?;
            if count == 0 {
                return Err(damaged(io::Error::other("it is cut off")));
            }
            stream.send(Lane::Content, &buffer[..count]).await?;
            missing -= count as u64;
        }
    }
    stream.finish().await
}

/// Returns `None` for the root itself, and for what a sandbox cannot have.
fn describe(member: &tar::Entry<'_, impl Read>) -> io::Result<Option<Entry>> {
    let plain = |path: &Path| -> PathBuf {
        path.components()
            .filter(|part| !matches!(part, Component::RootDir | Component::CurDir))
            .collect()
    };
    let mut path = plain(&member.path()?);
    let name = path.file_name().unwrap_or_default().as_bytes().to_owned();
    let header = member.header();
    let kind = match (name.strip_prefix(b".wh."), header.entry_type(), member.link_name_bytes()) {
        (Some(b".wh..opq"), ..) => {
            path.pop();
            EntryKind::WholeDirectory
        }
        (Some(b"" | b"." | b".."), ..) => {
            return Err(io::Error::other("it has a whiteout with no name"));
        }
        (Some(hidden), ..) => {
            path.set_file_name(OsStr::from_bytes(hidden));
            EntryKind::Removed
        }
        (_, EntryType::Regular, _) => EntryKind::File,
        (_, EntryType::Directory, _) => EntryKind::Directory,
        (_, EntryType::Symlink, Some(target)) => EntryKind::Symlink(OsBytes(target.into())),
        (_, EntryType::Link, Some(target)) => {
            EntryKind::HardLink(OsBytes::new(plain(OsStr::from_bytes(&target).as_ref())))
        }
        _ => return Ok(None),
    };
    let id = |id: io::Result<u64>| {
        u32::try_from(id.unwrap_or(0)).ok().filter(|id| *id != u32::MAX).unwrap_or(0)
    };
    let entry = Entry {
        path: OsBytes::new(&path),
        kind,
        mode: header.mode()?,
        size: member.size(),
        modified: (header.mtime()?.try_into().unwrap_or(0), 0),
        owner: (id(header.uid()), id(header.gid())),
    };
    if !entry.has_safe_path() {
        return Err(io::Error::other(format!("{} leads outside, or is too long", path.display())));
    }
    Ok(Some(entry).filter(|entry| !entry.path.0.is_empty()))
}
