//! Brings a sandbox's writes to the host while it runs, where no mount does that.
//!
//! A read-write workspace or volume that cannot be mounted is *mirrored*: its changes are applied to the
//! host's directory before each call returns. Work that is saved gets a *checkpoint* after each call.
//! Both also happen at intervals, for the sake of commands that run long.

use std::sync::Arc;
use std::time::Duration;

use cofferdam_runtime::backend::{Events, FileAnswer, FileSink};
use cofferdam_runtime::{ApplyOptions, Error, Event, Result, async_trait};
use cofferdam_workspace::placement::{Method, Placement};
use cofferdam_workspace::{Collector, CollectorOptions, Part, Recorder, WriteMode};
use tokio::sync::{Mutex, Notify};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::channel::Phase;
use crate::files::GuestFiles;
use crate::supply::MirroredVolume;
use crate::work::Work;

const INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct WriteBack {
    files: GuestFiles,
    mirrors: Arc<Mutex<Mirrors>>,
    has_mirrors: bool,
    checkpoint_wanted: Arc<Notify>,
    /// What the user should know about the commits that were carried back.
    notes: Arc<parking_lot::Mutex<Vec<String>>>,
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
        placement: &Placement,
        volumes: Vec<MirroredVolume>,
    ) -> Option<Self> {
        let everything = ApplyOptions::new().include_ignored(true);
        let mut trees = Vec::new();
        let workspace = placement.workspace();
        let is_mirrored = placement.workspace_method() == Method::Mirror;
        if is_mirrored
            || (work.options.write_mode == WriteMode::Direct && workspace.has(Part::LinkedGit))
        {
            let write_mode = if is_mirrored { WriteMode::Mirrored } else { WriteMode::CommitsOnly };
            let options = CollectorOptions { write_mode, ..work.options.clone() };
            trees.push((Collector::new(options, workspace.clone()), everything.clone()));
        }
        for (volume, directory) in volumes {
            let size = volume.size_limit.as_u64();
            let options = CollectorOptions {
                files: Arc::new(files.clone().with_room_for(size)),
                path: volume.path,
                write_mode: WriteMode::Mirrored,
                disk_limit: work.options.disk_limit.max(size),
                ..work.options.clone()
            };
            // A cache has repositories, and only sandboxes run git in a volume.
            trees.push((
                Collector::new(options, directory),
                everything.clone().include_git_control_files(true).merge(false),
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
                let mut notes = write_back.notes.lock();
                result = result.and(carried.map(|applied| notes.extend(applied.notes)));
            }
            result
        })
    }

    pub(crate) async fn mirror(&self) -> Result<()> {
        if !self.has_mirrors {
            return Ok(());
        }
        self.begin_mirroring().await.map_err(Error::other)?
    }

    /// Call this when the sandbox is gone.
    pub(crate) async fn close(&self) -> Result<()> {
        for (collector, _) in &self.mirrors.lock().await.trees {
            collector.close().await?;
        }
        Ok(())
    }

    pub(crate) async fn after_a_write(&self) -> Result<()> {
        self.checkpoint_wanted.notify_one();
        self.mirror().await
    }

    /// Holds back the answer to an operation that writes, until the host has what it wrote.
    pub(crate) async fn after_operation(&self, answer: FileAnswer) -> Result<FileAnswer> {
        match answer {
            FileAnswer::Sink(sink) => {
                Ok(FileAnswer::Sink(Box::new(WrittenBackFile { sink, write_back: self.clone() })))
            }
            answer => self.after_a_write().await.map(|()| answer),
        }
    }

    pub(crate) fn notes(&self) -> Vec<String> {
        self.notes.lock().clone()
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
        mirrored.map_err(Error::other)?.map(|()| exit)
    }
}

struct WrittenBackFile {
    sink: Box<dyn FileSink>,
    write_back: WriteBack,
}

#[async_trait]
impl FileSink for WrittenBackFile {
    async fn write(&mut self, piece: cofferdam_runtime::Bytes) -> Result<()> {
        self.sink.write(piece).await
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        self.sink.finish().await?;
        self.write_back.after_a_write().await
    }
}
