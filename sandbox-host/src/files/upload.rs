//! Sends a host file or tree to the guest. It blocks, so it runs on a thread of its own.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cofferdam_core::{ByteSize, Error, Result, Transfer};
use cofferdam_wire::{Lane, MAX_DATA, OsBytes, Request};
use cofferdam_workspace::{Edits, Entry, EntryKind, HostDir};

use super::trees::to_wire;
use crate::channel::{Channel, Purpose};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// Is told, a few times a second and at the end, how many files and bytes of a tree have been sent.
#[derive(Clone, Default)]
pub(crate) struct Observer(pub(crate) Option<Arc<dyn Fn(u64, u64) + Send + Sync>>);

impl std::fmt::Debug for Observer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Observer").finish_non_exhaustive()
    }
}

pub(crate) async fn upload(
    channel: &Arc<Channel>,
    host: &Path,
    (request, target): (fn(OsBytes) -> Request, &Path),
    edits: &Edits,
    observer: &Observer,
) -> Result<Transfer> {
    let failed = |path: &Path, error: io::Error| {
        Error::io("copy in", PathBuf::from_iter(host.join(path).components()), error)
    };
    let (directory, top) = open(host).map_err(|error| failed("".as_ref(), error))?;
    let mut stream =
        channel.open(&request(OsBytes::new(target)), Purpose("copy to", target.into()))?;
    let mut transfer = Transfer::default();
    let mut size = 0;
    let mut buffer = vec![0; MAX_DATA];

    let mut told = Instant::now();
    let tell = |files: &[PathBuf], size| {
        for observer in observer.0.iter() {
            observer(files.len() as u64, size);
        }
    };
    let mut pending = vec![PathBuf::new()];
    while let Some(path) = pending.pop() {
        let source = PathBuf::from_iter(top.join(&path).components());
        if edits.get(&path).is_some_and(Option::is_none) {
            continue;
        }
        let Some(entry) =
            directory.describe(&source, &path).map_err(|error| failed(&path, error))?
        else {
            continue;
        };
        match entry.kind {
            EntryKind::Special => {
                transfer.skipped.push(path);
                continue;
            }
            EntryKind::Directory => {
                let mut names = directory.names(&source).map_err(|error| failed(&path, error))?;
                names.sort_unstable();
                pending.extend(names.iter().rev().map(|name| path.join(name)));
            }
            _ => transfer.files.push(path.clone()),
        }
        let mut content =
            content_of(&directory, &source, &entry, edits).map_err(|error| failed(&path, error))?;
        stream.send_entry(&to_wire(&entry)).await?;
        while let count @ 1.. = content.read(&mut buffer).map_err(|error| failed(&path, error))? {
            stream.send(Lane::Content, &buffer[..count]).await?;
            size += count as u64;
            if observer.0.is_some() && told.elapsed() > PROGRESS_INTERVAL {
                tell(&transfer.files, size);
                told = Instant::now();
            }
        }
    }
    tell(&transfer.files, size);
    transfer.size = ByteSize::bytes(size);
    stream.finish().await.map(|()| transfer)
}

/// What a sandbox sees in the host's file at `source`.
fn content_of<'a>(
    directory: &HostDir,
    source: &Path,
    entry: &Entry,
    edits: &'a Edits,
) -> io::Result<Box<dyn Read + Send + 'a>> {
    Ok(match (&entry.kind, edits.get(entry.path.as_path())) {
        (EntryKind::File, Some(Some(content))) => Box::new(&content[..]),
        (EntryKind::File, _) => Box::new(directory.open_file(source)?),
        _ => Box::new(io::empty()),
    })
}

/// A directory to work beneath, and the path in it of what is to be sent.
fn open(host: &Path) -> io::Result<(HostDir, PathBuf)> {
    let host = host.canonicalize()?;
    match host.parent().zip(host.file_name()) {
        Some((parent, name)) if !host.is_dir() => Ok((HostDir::open(parent)?, name.into())),
        _ => Ok((HostDir::open(&host)?, PathBuf::new())),
    }
}
