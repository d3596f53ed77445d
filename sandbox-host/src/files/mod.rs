//! File operations in the guest.

mod download;
mod rules;
mod streams;
pub(crate) mod trees;
pub(crate) mod upload;

use cofferdam_image::Observer;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use cofferdam_runtime::backend::{FileAnswer, FileOperation, Spec};
use cofferdam_runtime::{
    Access, Error, FileType, Gate, Limit, Metadata, Result, Transfer, WorkProgress,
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
use crate::command;

/// The most memory that one listing may take: several million entries.
const LARGEST_LISTING: usize = 1 << 30;

/// How much more a guest may send in one transfer.
struct Allowance {
    left: u64,
    /// Whether the receiver leaves holes for zeros, which then cost only time.
    is_sparse: bool,
}

impl Allowance {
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
        let request = Request::Walk(Walk { root: OsBytes::new(root), ..walk });
        self.channel.open(&request, Purpose(action, root.into()))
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
            let stream = self.channel.open(&request, Purpose("read from", root.into()))?;
            receive(stream, receiver, &mut allowance).await?;
        }
        Ok(())
    }

    async fn matching(&self, root: &Path, patterns: &[String]) -> Result<Vec<PathBuf>> {
        let is_absence = |kind| matches!(kind, ErrorKind::NotFound | ErrorKind::NotADirectory);
        let mut found = std::collections::BTreeSet::new();
        for pattern in patterns {
            let (start, matcher) = compile(pattern)?;
            let walk = Walk { follow_root: start.as_os_str().is_empty(), ..Walk::default() };
            let stream = self.walk("search", &root.join(&start), walk)?;
            let entries = match listing(stream).await {
                Err(error) if error.io_kind().is_some_and(is_absence) => continue,
                other => other?,
            };
            let files = entries.iter().filter(|entry| entry.kind == EntryKind::File);
            let paths = files.map(|entry| join(&start, entry));
            found.extend(paths.filter(|path| matcher.is_match(path) && !is_control_file(path)));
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

impl GuestFiles {
    /// `env` has the variables of every command.
    pub(crate) async fn perform(
        &self,
        path: &Path,
        operation: FileOperation,
        env: &BTreeMap<OsString, OsString>,
    ) -> Result<FileAnswer> {
        let done = |()| FileAnswer::Done;
        let one_path = |path| FileAnswer::Paths(vec![path]);
        match operation {
            FileOperation::Read { offset, length } => {
                Ok(FileAnswer::Content(self.read(path, offset, length).await?.into()))
            }
            FileOperation::Write(content) => self.write(path, &content).await.map(done),
            FileOperation::Append(content) => {
                let mut stream = self.open_for_writing("append to", path, Request::Append).await?;
                stream.send(Lane::Content, &content).await?;
                stream.finish().await.map(done)
            }
            FileOperation::Stat => Ok(FileAnswer::Entries(vec![self.stat(path).await?])),
            FileOperation::List => self.list(path).await.map(FileAnswer::Entries),
            FileOperation::Remove => {
                self.check_tree(Access::Write, path, false).await?;
                let request = Request::Remove(OsBytes::new(path));
                self.channel.perform(&request, Purpose("remove", path.into())).await.map(done)
            }
            FileOperation::CreateDirectory => {
                self.edit("create", path, Request::CreateDirectory).await
            }
            FileOperation::Rename(to) => {
                self.check_move(path, &to).await?;
                let request = Request::Rename(OsBytes::new(path), OsBytes::new(to));
                self.channel.perform(&request, Purpose("rename", path.into())).await.map(done)
            }
            FileOperation::SetMode(mode) => {
                self.edit("set the mode of", path, |path| Request::SetMode(path, mode)).await
            }
            FileOperation::RealPath => self.real_path(path).await.map(one_path),
            FileOperation::ResolveDirectory => {
                self.resolve_with(Request::ResolveDirectory, path).await.map(one_path)
            }
            FileOperation::FindProgram(command) => {
                let request = command::describe(&command, env, path);
                command::aliases(&self.channel, request).await.map(FileAnswer::Paths)
            }
            FileOperation::CopyIn(host) => {
                self.copy_in(&host, path).await.map(FileAnswer::Transfer)
            }
            FileOperation::CopyOut(host) => {
                self.copy_out(path, &host).await.map(FileAnswer::Transfer)
            }
            FileOperation::Collect(patterns, host) => {
                self.collect(path, &patterns, &host).await.map(FileAnswer::Transfer)
            }
            FileOperation::OpenReader => {
                Ok(FileAnswer::Source(Box::new(self.open_for_reading(path, 0, u64::MAX).await?)))
            }
            FileOperation::OpenWriter => {
                let stream = self.open_for_writing("write", path, Request::Write).await?;
                Ok(FileAnswer::Sink(Box::new(stream)))
            }
        }
    }

    pub(crate) async fn read(&self, path: &Path, offset: u64, length: u64) -> Result<Vec<u8>> {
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

    pub(crate) async fn write(&self, path: &Path, content: &[u8]) -> Result<()> {
        let mut stream = self.open_for_writing("write", path, Request::Write).await?;
        stream.send(Lane::Content, content).await?;
        stream.finish().await
    }

    async fn stat(&self, path: &Path) -> Result<Metadata> {
        self.check_target(Access::Read, path, false).await?;
        let walk = Walk { depth: Some(0), as_command: true, ..Walk::default() };
        let mut stream = self.walk("describe", path, walk)?;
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

    async fn edit(
        &self,
        action: &'static str,
        path: &Path,
        request: impl FnOnce(OsBytes) -> Request,
    ) -> Result<FileAnswer> {
        self.open_for_writing(action, path, request).await?.done().await?;
        Ok(FileAnswer::Done)
    }

    async fn copy_in(&self, host: &Path, path: &Path) -> Result<Transfer> {
        let files = self.clone();
        let host = host.to_owned();
        let path = path.to_owned();
        run_cancellable(&WorkProgress::new(), move |job| {
            block_on(job, async {
                files.check_arrivals(&path, &host).await?;

                upload::upload(
                    &files.channel,
                    &host,
                    (Request::Unpack, &path),
                    &Edits::new(),
                    &Observer::default(),
                )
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
        let mut allowance = Allowance { left: self.largest_transfer, is_sparse: false };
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
            let allowance = Allowance { left: files.largest_transfer, is_sparse: false };
            block_on(job, files.fetch_named(&root, &paths, &mut download, allowance))?;
            download.finish()
        })
        .await
    }

    async fn real_path(&self, path: &Path) -> Result<PathBuf> {
        let resolved = self.resolve_with(Request::RealPath, path).await?;
        if resolved != path {
            self.gate.admit_file(Access::Read, &resolved).await?;
        }
        Ok(resolved)
    }
}
