//! File operations in the guest.

mod download;
mod rules;
mod streams;
pub(crate) mod trees;
pub(crate) mod upload;

use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use cofferdam_core::backend::{FileSink, FileSource, Files, Spec};
use cofferdam_core::{
    Access, Error, FileType, Gate, Limit, Metadata, Result, Transfer, WorkProgress, async_trait,
};
use cofferdam_wire::{
    Entry, EntryKind, Event, Lane, MAX_MESSAGE, MAX_PATH, OsBytes, Request, Walk,
};
use cofferdam_workspace::blocking::run_cancellable;
use cofferdam_workspace::{Edits, EntrySink, Timestamp, is_control_file};
use download::Download;
use globset::{GlobBuilder, GlobSetBuilder};

use trees::{block_on, from_wire};

use crate::channel::{Channel, Incoming, Purpose, Stream};

/// The most memory that one listing may take: several million entries.
const LARGEST_LISTING: usize = 1 << 30;

/// How much more a guest may send in one transfer.
struct Allowance {
    left: u64,
    /// Whether the receiver leaves holes for zeros, which then cost only time.
    is_sparse: bool,
}

impl Allowance {
    fn for_plain_copy(bytes: u64) -> Self {
        Self { left: bytes, is_sparse: false }
    }

    fn for_sparse_copy(bytes: u64) -> Self {
        Self { left: bytes, is_sparse: true }
    }

    fn spend(&mut self, item: &Incoming) -> Result<()> {
        const BLOCK: usize = 4096;
        let cost_of = |block: &[u8]| {
            if self.is_sparse && block == [0; BLOCK] { BLOCK / 16 } else { block.len() }
        };
        let cost = match item {
            Incoming::Content(data) => data.chunks(BLOCK).map(cost_of).sum(),
            _ => 512,
        };
        self.left = self.left.checked_sub(cost as u64).ok_or(Error::LimitReached(Limit::Disk))?;
        Ok(())
    }
}

#[derive(Clone)]
pub(crate) struct GuestFiles {
    pub(crate) channel: Arc<Channel>,
    gate: Gate,
    /// Sparse files cost a sandbox nothing, so its disk limit alone would not protect our disk.
    largest_transfer: u64,
}

impl GuestFiles {
    pub(crate) fn new(channel: Arc<Channel>, spec: &Spec) -> Self {
        Self {
            channel,
            gate: spec.gate().clone(),
            largest_transfer: spec.limits().disk().as_u64() * 2,
        }
    }

    /// Allows for a volume, which may be larger than the sandbox's own disk.
    pub(crate) fn with_room_for(self, bytes: u64) -> Self {
        Self { largest_transfer: self.largest_transfer.max(bytes.saturating_mul(2)), ..self }
    }

    fn walk(&self, action: &'static str, root: &Path, walk: Walk) -> Result<Stream> {
        self.channel.open(
            &Request::Walk(Walk { root: OsBytes::new(root), ..walk }),
            Purpose(action, root.into()),
        )
    }

    /// Sends a request that is answered by a path.
    async fn resolve_with(&self, request: fn(OsBytes) -> Request, path: &Path) -> Result<PathBuf> {
        let request = request(OsBytes::new(path));
        let mut stream = self.channel.open(&request, Purpose("resolve", path.into()))?;
        let Incoming::Event(Event::Paths(paths)) = stream.next().await? else {
            return Err(stream.unexpected());
        };
        // The policy is promised an absolute path with no `..`.
        let is_plain = |path: &&Path| {
            path.has_root() && path.components().all(|part| part != Component::ParentDir)
        };
        let resolved = paths.first().map(OsBytes::as_path).filter(is_plain);
        resolved.map(Path::to_owned).ok_or_else(|| stream.unexpected())
    }

    async fn open_for_reading(&self, path: &Path, offset: u64, length: u64) -> Result<Stream> {
        self.check_target(Access::Read, path, true).await?;
        let request = Request::Read { path: OsBytes::new(path), offset, length };
        self.channel.open(&request, Purpose("read", path.into()))
    }

    /// Sends a request that writes to what a path leads to.
    async fn open_for_writing(
        &self,
        action: &'static str,
        path: &Path,
        request: impl FnOnce(OsBytes) -> Request,
    ) -> Result<Stream> {
        self.check_target(Access::Write, path, true).await?;
        self.channel.open(&request(OsBytes::new(path)), Purpose(action, path.into()))
    }

    /// Has the guest send these entries, relative to `root`, with their content.
    async fn fetch_named(
        &self,
        root: &Path,
        paths: &[PathBuf],
        receiver: &mut dyn EntrySink,
        mut allowance: Allowance,
    ) -> Result<()> {
        for batch in paths.chunks(MAX_MESSAGE / (MAX_PATH + 100)) {
            let request = Request::Fetch {
                root: OsBytes::new(root),
                paths: batch.iter().map(OsBytes::new).collect(),
            };
            receive(
                self.channel.open(&request, Purpose("read from", root.into()))?,
                receiver,
                &mut allowance,
            )
            .await?;
        }
        Ok(())
    }

    async fn matching(&self, root: &Path, patterns: &[String]) -> Result<Vec<PathBuf>> {
        let mut found = std::collections::BTreeSet::new();
        for pattern in patterns {
            let (start, matcher) = compile(pattern)?;
            let stream = self.walk(
                "search",
                &root.join(&start),
                Walk { follow_root: start.as_os_str().is_empty(), ..Walk::default() },
            )?;
            let entries = match listing(stream).await {
                Err(error)
                    if matches!(
                        error.io_kind(),
                        Some(ErrorKind::NotFound | ErrorKind::NotADirectory)
                    ) =>
                {
                    continue;
                }
                other => other?,
            };
            let files = entries.iter().filter(|entry| entry.kind == EntryKind::File);
            found.extend(
                files
                    .map(|entry| join(&start, entry))
                    .filter(|path| matcher.is_match(path) && !is_control_file(path)),
            );
        }
        Ok(found.into_iter().collect())
    }
}

/// The directory that all matches are beneath, and the matcher.
fn compile(pattern: &str) -> Result<(PathBuf, globset::GlobSet)> {
    let bad = |cause: &dyn std::fmt::Display| {
        Error::invalid("pattern", format!("\"{pattern}\": {cause}"))
    };
    let pattern = pattern.trim_start_matches("./");
    if pattern.is_empty()
        || !Path::new(pattern).components().all(|part| matches!(part, Component::Normal(_)))
    {
        return Err(bad(&"it must be relative to the workspace, with no \"..\""));
    }
    let glob = GlobBuilder::new(pattern)
        .literal_separator(true)
        .build()
        .map_err(|error| bad(error.kind()))?;
    let start =
        pattern.split('/').take_while(|name| !name.contains(['*', '?', '[', '{', '\\'])).collect();
    Ok((start, GlobSetBuilder::new().add(glob).build().map_err(|error| bad(&error))?))
}

pub(crate) async fn listing(mut stream: Stream) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut size = 0;
    while let Some(entry) = stream.next_entry().await? {
        let target = if let EntryKind::Symlink(target) = &entry.kind { target.0.len() } else { 0 };
        size += size_of::<Entry>() + entry.path.0.len() + target;
        if size > LARGEST_LISTING {
            return Err(Error::invalid("listing", "it exceeds 1 GiB; remove some files first"));
        }
        entries.push(entry);
    }
    Ok(entries)
}

async fn receive(
    mut stream: Stream,
    receiver: &mut dyn EntrySink,
    allowance: &mut Allowance,
) -> Result<()> {
    loop {
        let item = stream.next().await?;
        allowance.spend(&item)?;
        let accepted = match item {
            Incoming::Entry(entry) => receiver.entry(from_wire(entry)),
            Incoming::Content(data) => receiver.content(&data),
            Incoming::Event(Event::Done) => return Ok(()),
            _ => return Err(stream.unexpected()),
        };
        match accepted {
            Err(Error::Protocol(_)) => return Err(stream.unexpected()),
            other => other?,
        }
    }
}

/// Works like `Path::join`, but the root's own entry adds no slash.
fn join(root: &Path, entry: &Entry) -> PathBuf {
    root.components().chain(entry.path.as_path().components()).collect()
}

fn metadata(root: &Path, entry: &Entry) -> Metadata {
    let (file_type, target) = match &entry.kind {
        EntryKind::File => (FileType::File, None),
        EntryKind::Directory => (FileType::Directory, None),
        EntryKind::Symlink(target) => (FileType::Symlink, Some(target.as_path().into())),
        _ => (FileType::Special, None),
    };
    let mut metadata = Metadata::new(join(root, entry), file_type);
    let (seconds, nanos) = entry.modified;
    metadata.size = entry.size;
    metadata.mode = entry.mode;
    metadata.modified = Timestamp { seconds, nanos }.to_system_time();
    metadata.link_target = target;
    metadata
}

#[async_trait]
impl Files for GuestFiles {
    async fn resolve_directory(&self, path: &Path) -> Result<PathBuf> {
        self.resolve_with(Request::ResolveDirectory, path).await
    }

    async fn read(&self, path: &Path, offset: u64, length: u64) -> Result<Vec<u8>> {
        let mut stream = self.open_for_reading(path, offset, length).await?;
        let mut content = Vec::new();
        loop {
            match stream.next().await? {
                Incoming::Content(data) if (content.len() + data.len()) as u64 <= length => {
                    content.extend_from_slice(&data)
                }
                Incoming::Event(Event::Done) => return Ok(content),
                _ => return Err(stream.unexpected()),
            }
        }
    }

    async fn write(&self, path: &Path, content: &[u8]) -> Result<()> {
        let mut stream = self.open_for_writing("write", path, Request::Write).await?;
        stream.send(Lane::Content, content).await?;
        stream.finish().await
    }

    async fn stat(&self, path: &Path) -> Result<Metadata> {
        self.check_target(Access::Read, path, false).await?;
        let mut stream = self.walk(
            "describe",
            path,
            Walk { depth: Some(0), as_command: true, ..Walk::default() },
        )?;
        let entry = stream.next_entry().await?.ok_or_else(|| stream.unexpected())?;
        stream.done().await.map(|()| metadata(path, &entry))
    }

    async fn list(&self, path: &Path) -> Result<Vec<Metadata>> {
        self.check_target(Access::Read, path, true).await?;
        let walk = Walk { depth: Some(1), follow_root: true, as_command: true, ..Walk::default() };
        match listing(self.walk("list", path, walk)?).await?.split_first() {
            Some((root, children)) if root.kind == EntryKind::Directory => {
                Ok(children.iter().map(|entry| metadata(path, entry)).collect())
            }
            _ => Err(Error::io("list", path, ErrorKind::NotADirectory)),
        }
    }

    async fn remove(&self, path: &Path) -> Result<()> {
        self.check_tree(Access::Write, path, false).await?;
        self.channel
            .open(&Request::Remove(OsBytes::new(path)), Purpose("remove", path.into()))?
            .done()
            .await
    }

    async fn copy_in(&self, host: &Path, path: &Path) -> Result<Transfer> {
        let files = self.clone();
        let host = host.to_owned();
        let path = path.to_owned();
        run_cancellable(&WorkProgress::new(), move |job| {
            block_on(job, async {
                files.check_arrivals(&path, &host).await?;
                let edits = Edits::new();
                let observer = upload::Observer::default();
                upload::upload(&files.channel, &host, (Request::Unpack, &path), &edits, &observer)
                    .await
            })
        })
        .await
    }

    async fn copy_out(&self, path: &Path, host: &Path) -> Result<Transfer> {
        self.check_tree(Access::Read, path, true).await?;
        let walk = Walk { content: true, follow_root: true, as_command: true, ..Walk::default() };
        let stream = self.walk("copy out", path, walk)?;
        let mut download = Download::new(host);
        let mut allowance = Allowance::for_plain_copy(self.largest_transfer);
        run_cancellable(&WorkProgress::new(), move |job| {
            block_on(job, receive(stream, &mut download, &mut allowance))?;
            download.finish()
        })
        .await
    }

    async fn collect(&self, root: &Path, patterns: &[String], host: &Path) -> Result<Transfer> {
        let paths = self.matching(root, patterns).await?;
        for path in &paths {
            self.gate.admit_file(Access::Read, &root.join(path)).await?;
        }
        let files = self.clone();
        let root = root.to_owned();
        let host = host.to_owned();
        run_cancellable(&WorkProgress::new(), move |job| {
            let mut download = Download::only(&host, &paths)?;
            let allowance = Allowance::for_plain_copy(files.largest_transfer);
            block_on(job, files.fetch_named(&root, &paths, &mut download, allowance))?;
            download.finish()
        })
        .await
    }

    async fn append(&self, path: &Path, content: &[u8]) -> Result<()> {
        let mut stream = self.open_for_writing("append to", path, Request::Append).await?;
        stream.send(Lane::Content, content).await?;
        stream.finish().await
    }

    async fn create_dir(&self, path: &Path) -> Result<()> {
        self.open_for_writing("create", path, Request::CreateDirectory).await?.done().await
    }

    async fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.check_move(from, to).await?;
        let request = Request::Rename(OsBytes::new(from), OsBytes::new(to));
        self.channel.open(&request, Purpose("rename", from.into()))?.done().await
    }

    async fn set_mode(&self, path: &Path, mode: u32) -> Result<()> {
        let request = |path| Request::SetMode(path, mode);
        self.open_for_writing("set the mode of", path, request).await?.done().await
    }

    async fn real_path(&self, path: &Path) -> Result<PathBuf> {
        let resolved = self.resolve_with(Request::RealPath, path).await?;
        if resolved != path {
            self.gate.admit_file(Access::Read, &resolved).await?;
        }
        Ok(resolved)
    }

    async fn source(&self, path: &Path) -> Result<Box<dyn FileSource>> {
        Ok(Box::new(self.open_for_reading(path, 0, u64::MAX).await?))
    }

    async fn sink(&self, path: &Path) -> Result<Box<dyn FileSink>> {
        Ok(Box::new(self.open_for_writing("write", path, Request::Write).await?))
    }
}
