//! Sends files and trees to the guest. It blocks, so it runs on a thread of its own.

use cofferdam_image::Observer;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cofferdam_runtime::{ByteSize, Error, Result, Transfer};
use cofferdam_wire::{Lane, MAX_DATA, OsBytes, Request};
use cofferdam_workspace::{Edits, Entry, EntryKind, HostDir, Outgoing};

use super::trees::to_wire;
use crate::channel::{Channel, Purpose, Stream};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// The entries of one tree, on their way to the guest.
pub(crate) struct Upload {
    stream: Stream,
    observer: Observer,
    buffer: Vec<u8>,
    files: u64,
    size: u64,
    told: Instant,
}

impl Upload {
    pub(crate) fn begin(
        channel: &Arc<Channel>,
        (request, target): (fn(OsBytes) -> Request, &Path),
        observer: Observer,
    ) -> Result<Self> {
        let stream =
            channel.open(&request(OsBytes::new(target)), Purpose("copy to", target.into()))?;
        let buffer = vec![0; MAX_DATA];
        Ok(Self { stream, observer, buffer, files: 0, size: 0, told: Instant::now() })
    }

    pub(crate) async fn send_all(
        mut self,
        entries: impl Iterator<Item = Result<Outgoing<'_>>>,
    ) -> Result<()> {
        for outgoing in entries {
            let (entry, content) = outgoing?;
            self.send(&entry, content, |error| Error::io("copy in", &entry.path, error)).await?;
        }
        self.finish().await
    }

    async fn send(
        &mut self,
        entry: &Entry,
        mut content: impl Read,
        failed: impl Fn(io::Error) -> Error,
    ) -> Result<()> {
        self.stream.send_entry(&to_wire(entry)).await?;
        self.files += u64::from(matches!(entry.kind, EntryKind::File | EntryKind::Symlink(_)));
        while let count @ 1.. = content.read(&mut self.buffer).map_err(&failed)? {
            self.stream.send(Lane::Content, &self.buffer[..count]).await?;
            self.size += count as u64;
            if self.told.elapsed() > PROGRESS_INTERVAL {
                self.tell();
            }
        }
        Ok(())
    }

    fn tell(&mut self) {
        self.observer.copying(self.files, self.size);
        self.told = Instant::now();
    }

    async fn finish(mut self) -> Result<()> {
        self.tell();
        self.stream.finish().await
    }
}

/// Sends a tree as the host has it now.
pub(crate) async fn upload(
    channel: &Arc<Channel>,
    host: &Path,
    destination: (fn(OsBytes) -> Request, &Path),
    edits: &Edits,
    observer: &Observer,
) -> Result<Transfer> {
    let failed = |path: &Path, error: io::Error| {
        Error::io("copy in", PathBuf::from_iter(host.join(path).components()), error)
    };
    let (directory, top) = open(host).map_err(|error| failed("".as_ref(), error))?;
    let mut upload = Upload::begin(channel, destination, observer.clone())?;
    let mut transfer = Transfer::default();
    let mut pending = vec![PathBuf::new()];
    while let Some(path) = pending.pop() {
        let failed = |error| failed(&path, error);
        let source = PathBuf::from_iter(top.join(&path).components());
        if edits.get(&path).is_some_and(Option::is_none) {
            continue;
        }
        let Some(entry) = Entry::describe(&directory, &source, &path).map_err(failed)? else {
            continue;
        };
        match entry.kind {
            EntryKind::Special => {
                transfer.skipped.push(path);
                continue;
            }
            EntryKind::Directory => {
                let mut names = directory.names(&source).map_err(failed)?;
                names.sort_unstable();
                pending.extend(names.iter().rev().map(|name| path.join(name)));
            }
            _ => transfer.files.push(path.clone()),
        }
        let content = content_of(&directory, &source, &entry, edits).map_err(failed)?;
        upload.send(&entry, content, failed).await?;
    }
    transfer.size = ByteSize::bytes(upload.size);
    upload.finish().await.map(|()| transfer)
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
