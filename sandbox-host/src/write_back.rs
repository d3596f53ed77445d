//! Brings a sandbox's writes to the host while it runs, where no mount does that.
//!
//! A read-write workspace or volume that cannot be mounted is *mirrored*: its changes are applied to the
//! host's directory before each call returns. Work that is saved gets a *checkpoint* after each call.
//! Both also happen at intervals, for the sake of commands that run long.

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use cofferdam_core::backend::{Events, FileSink, FileSource, Files, Mount};
use cofferdam_core::{ApplyOptions, Error, Event, Metadata, Result, Transfer, async_trait};
use cofferdam_workspace::{Collector, CollectorOptions, HostWorkspace, Recorder, WriteMode};
use tokio::sync::{Mutex, Notify};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::channel::Phase;
use crate::files::GuestFiles;
use crate::work::Work;

const INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct WriteBack {
    files: GuestFiles,
    mirrors: Arc<Mutex<Mirrors>>,
    has_mirrors: bool,
    checkpoint_wanted: Arc<Notify>,
    /// What the user should know about the commits that were carried back.
    notes: Arc<std::sync::Mutex<Vec<String>>>,
}

struct Mirrors {
    trees: Vec<(Collector, ApplyOptions)>,
    /// What went wrong at an interval, when there was no caller to tell.
    unreported: Option<Error>,
}

impl WriteBack {
    /// Returns `None` if there is nothing to write back.
    pub(crate) fn start(
        files: &GuestFiles,
        work: &Work,
        mirrors_workspace: bool,
        volumes: Vec<(Mount, Arc<HostWorkspace>)>,
    ) -> Option<Self> {
        let mut trees = Vec::new();
        let has_linked_git =
            work.options.workspace.as_ref().is_some_and(|found| found.linked_git().is_some());
        if mirrors_workspace || (work.options.write_mode == WriteMode::Direct && has_linked_git) {
            let write_mode =
                if mirrors_workspace { WriteMode::Mirrored } else { WriteMode::CommitsOnly };
            trees.push((
                Collector::new(CollectorOptions { write_mode, ..work.options.clone() }),
                ApplyOptions::new(),
            ));
        }
        for (volume, directory) in volumes {
            let size = volume.size_limit.as_u64();
            let options = CollectorOptions {
                files: Arc::new(files.clone().with_room_for(size)),
                path: volume.path,
                workspace: Some(directory),
                write_mode: WriteMode::Mirrored,
                disk_limit: work.options.disk_limit.max(size),
                ..work.options.clone()
            };
            // A cache has repositories, and only sandboxes run git in a volume.
            trees.push((
                Collector::new(options),
                ApplyOptions::new().include_git_control_files(true),
            ));
        }
        let recorder = work.checkpoints().cloned();
        if trees.is_empty() && recorder.is_none() {
            return None;
        }
        let write_back = Self {
            files: files.clone(),
            has_mirrors: !trees.is_empty(),
            mirrors: Arc::new(Mutex::new(Mirrors { trees, unreported: None })),
            checkpoint_wanted: Arc::default(),
            notes: Arc::default(),
        };
        tokio::spawn(write_back.clone().run_until_gone(recorder));
        Some(write_back)
    }

    async fn run_until_gone(self, recorder: Option<Arc<Recorder>>) {
        tokio::select! {
            () = self.run(recorder) => {}
            _ = self.files.channel.reaches(|phase| matches!(phase, Phase::Gone(_))) => {}
        }
    }

    async fn run(&self, recorder: Option<Arc<Recorder>>) {
        let channel = &self.files.channel;
        loop {
            let is_due =
                tokio::time::timeout(INTERVAL, self.checkpoint_wanted.notified()).await.is_err();
            // Whoever stops the sandbox writes back the rest.
            if channel.check_running().is_err() {
                return;
            }
            if is_due && channel.totals().commands == 0 {
                continue;
            }
            if is_due && let Err(error) = self.mirror().await {
                self.mirrors.lock().await.unreported = Some(error);
            }
            let Some(recorder) = &recorder else { continue };
            let began = Instant::now();
            if let Err(error) = recorder.checkpoint(false).await {
                tracing::warn!(%error, "cannot save a checkpoint of the work");
            }
            // A stream of short commands must not keep the guest listing its files all the time.
            tokio::time::sleep(began.elapsed().min(INTERVAL)).await;
        }
    }

    /// Mirroring runs in a task of its own, so that a dropped future cannot leave it half done.
    fn begin_mirroring(&self) -> JoinHandle<Result<()>> {
        let write_back = self.clone();
        tokio::spawn(async move {
            let mut mirrors = write_back.mirrors.lock().await;
            let mut result = mirrors.unreported.take().map_or(Ok(()), Err);
            for (collector, options) in &mirrors.trees {
                let carried = collector.carry_back(options.clone()).await;
                let mut notes = write_back.notes.lock().unwrap_or_else(PoisonError::into_inner);
                result = result.and(carried.map(|applied| notes.extend(applied.notes)));
            }
            result
        })
    }

    pub(crate) async fn mirror(&self) -> Result<()> {
        if !self.has_mirrors {
            return Ok(());
        }
        self.begin_mirroring().await.map_err(|error| Error::Other(error.into()))?
    }

    pub(crate) async fn after_a_write(&self) -> Result<()> {
        self.checkpoint_wanted.notify_one();
        self.mirror().await
    }

    pub(crate) fn notes(&self) -> Vec<String> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Holds a command's exit back until the host has its changes.
    pub(crate) fn after_command(&self, events: Box<dyn Events>) -> Box<dyn Events> {
        Box::new(WrittenBack { events, write_back: self.clone(), ending: None })
    }
}

struct WrittenBack {
    events: Box<dyn Events>,
    write_back: WriteBack,
    ending: Option<(Event, JoinHandle<Result<()>>)>,
}

#[async_trait]
impl Events for WrittenBack {
    async fn next(&mut self) -> Result<Event> {
        let (exit, mirroring) = match &mut self.ending {
            Some(ending) => ending,
            none => match self.events.next().await? {
                exit @ Event::Exit(_) => {
                    self.write_back.checkpoint_wanted.notify_one();
                    none.insert((exit, self.write_back.begin_mirroring()))
                }
                output => return Ok(output),
            },
        };
        let mirrored = mirroring.await;
        let exit = exit.clone();
        self.ending = None;
        mirrored.map_err(|error| Error::Other(error.into()))?.map(|()| exit)
    }
}

#[async_trait]
impl Files for WriteBack {
    async fn resolve_directory(&self, path: &Path) -> Result<PathBuf> {
        self.files.resolve_directory(path).await
    }

    async fn read(&self, path: &Path, offset: u64, length: u64) -> Result<Vec<u8>> {
        self.files.read(path, offset, length).await
    }

    async fn write(&self, path: &Path, content: &[u8]) -> Result<()> {
        self.files.write(path, content).await?;
        self.after_a_write().await
    }

    async fn stat(&self, path: &Path) -> Result<Metadata> {
        self.files.stat(path).await
    }

    async fn list(&self, path: &Path) -> Result<Vec<Metadata>> {
        self.files.list(path).await
    }

    async fn remove(&self, path: &Path) -> Result<()> {
        self.files.remove(path).await?;
        self.after_a_write().await
    }

    async fn copy_in(&self, host: &Path, path: &Path) -> Result<Transfer> {
        let transfer = self.files.copy_in(host, path).await?;
        self.after_a_write().await.map(|()| transfer)
    }

    async fn copy_out(&self, path: &Path, host: &Path) -> Result<Transfer> {
        self.files.copy_out(path, host).await
    }

    async fn collect(&self, root: &Path, patterns: &[String], host: &Path) -> Result<Transfer> {
        self.files.collect(root, patterns, host).await
    }

    async fn append(&self, path: &Path, content: &[u8]) -> Result<()> {
        self.files.append(path, content).await?;
        self.after_a_write().await
    }

    async fn create_dir(&self, path: &Path) -> Result<()> {
        self.files.create_dir(path).await?;
        self.after_a_write().await
    }

    async fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.files.rename(from, to).await?;
        self.after_a_write().await
    }

    async fn set_mode(&self, path: &Path, mode: u32) -> Result<()> {
        self.files.set_mode(path, mode).await?;
        self.after_a_write().await
    }

    async fn real_path(&self, path: &Path) -> Result<PathBuf> {
        self.files.real_path(path).await
    }

    async fn source(&self, path: &Path) -> Result<Box<dyn FileSource>> {
        self.files.source(path).await
    }

    async fn sink(&self, path: &Path) -> Result<Box<dyn FileSink>> {
        let sink = self.files.sink(path).await?;
        Ok(Box::new(WrittenBackFile { sink, write_back: self.clone() }))
    }
}

struct WrittenBackFile {
    sink: Box<dyn FileSink>,
    write_back: WriteBack,
}

#[async_trait]
impl FileSink for WrittenBackFile {
    async fn write(&mut self, piece: cofferdam_core::Bytes) -> Result<()> {
        self.sink.write(piece).await
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        self.sink.finish().await?;
        self.write_back.after_a_write().await
    }
}
