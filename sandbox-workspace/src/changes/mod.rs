//! Works out what a sandbox has changed, by comparing what it reports with what it started from.

pub(crate) mod candidates;
pub(crate) mod changeset;
mod compare;
pub(crate) mod fetch;
mod handle;
pub(crate) mod node;
mod repositories;
pub(crate) mod spool;
pub(crate) mod state;

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candidates::Candidates;
use changeset::{Changeset, Content, Manifest};
use cofferdam_core::text::printable;
use cofferdam_core::{
    Applied, ApplyOptions, Change, Changes, Error, Result, WorkProgress, WorkStage,
};
pub(crate) use handle::ChangesHandle;
use node::{Difference, Node, Reason};
use state::CollectorState;

use crate::base::{Copying, EnclosingRepository, Originals};
use crate::blocking::{Job, run_blocking, run_cancellable};
use crate::saved::WorkDirectory;
use crate::scan::Listing;
use crate::{HostDir, HostWorkspace, SandboxFiles};

/// How much to find out.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    /// Fetch only as much content as it takes to tell whether a file changed.
    Names,
    /// Fetch all that a patch or an apply needs.
    Content,
}

/// How a sandbox's writes relate to the host's directory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WriteMode {
    /// Writes reach the directory only by an apply.
    Isolated,
    /// The sandbox cannot write.
    ReadOnly,
    /// Writes are in the directory already, so changes can only be listed.
    Direct,
    /// Writes are carried back as they are made, and whoever writes last wins.
    Mirrored,
    /// The files are written directly, and only the commits in a linked repository are carried back.
    CommitsOnly,
}

/// What a [`Collector`] works on.
#[derive(Clone)]
pub struct CollectorOptions {
    /// The sandbox.
    pub files: Arc<dyn SandboxFiles>,
    /// The sandbox's id.
    pub id: String,
    /// Where the tree is inside it.
    pub path: PathBuf,
    /// What the tree started from, unless it started empty.
    pub workspace: Option<Arc<HostWorkspace>>,
    /// How its writes reach the host.
    pub write_mode: WriteMode,
    /// How many bytes the sandbox may write to the tree.
    pub disk_limit: u64,
    /// A host directory on disk, for the content of changes.
    pub temporary_directory: PathBuf,
    /// Is told how far the work has come.
    pub progress: WorkProgress,
}

impl fmt::Debug for CollectorOptions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("CollectorOptions").field("path", &self.path).finish_non_exhaustive()
    }
}

/// Collects the changes to one tree of a sandbox. It remembers what it has fetched and applied, so
/// that nothing is copied twice. Clones share that memory.
#[derive(Debug, Clone)]
pub struct Collector {
    pub(crate) options: Arc<CollectorOptions>,
    pub(crate) originals: Arc<Originals>,
    pub(crate) state: Arc<Mutex<CollectorState>>,
    /// Where applies keep their journals and what they displace, if the work is saved.
    pub(crate) work: Option<WorkDirectory>,
    /// The saved layer that the files are in, if any. Their content can then stay where it is.
    pub(crate) layer: Option<Arc<HostDir>>,
    copying: Option<Arc<Copying>>,
}

impl Collector {
    /// A collector that keeps nothing beyond this process.
    pub fn new(options: CollectorOptions) -> Self {
        let originals = Originals::temporary(&options.temporary_directory);
        let state = CollectorState::new(&options.temporary_directory);
        Self::with_parts(options, Arc::new(originals), state, None).copying_dirty_files()
    }

    pub(crate) fn with_parts(
        options: CollectorOptions,
        originals: Arc<Originals>,
        state: CollectorState,
        work: Option<WorkDirectory>,
    ) -> Self {
        let state = Arc::new(Mutex::new(state));
        Self { options: Arc::new(options), originals, state, work, layer: None, copying: None }
    }

    pub(crate) fn copying_dirty_files(mut self) -> Self {
        if let Some(workspace) = &self.options.workspace
            && self.options.write_mode == WriteMode::Isolated
        {
            self.copying =
                Some(Arc::new(Copying::start(workspace.clone(), self.originals.clone())));
        }
        self
    }

    /// Returns once a small tree's dirty files are copied, so that even an edit that the user makes at
    /// once can be merged.
    pub async fn wait_for_first_copies(&self) {
        if let Some(copying) = &self.copying {
            copying.wait_for_first_files().await;
        }
    }

    /// Ends the copying of dirty files, which is of no more use once the sandbox ends.
    pub fn stop_copying(&self) {
        if let Some(copying) = &self.copying {
            copying.stop();
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, CollectorState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The changes with their content, which stay usable when the sandbox is gone.
    pub async fn changes(&self) -> Result<Changes> {
        let collector = self.clone();
        run_cancellable(&self.options.progress, move |job| {
            let changeset = collector.collect(Detail::Content, job)?;
            Ok(ChangesHandle::of_live(changeset, &collector).into_changes())
        })
        .await
    }

    /// Lists the changes, without their content.
    pub async fn changed_files(&self) -> Result<Vec<Change>> {
        let collector = self.clone();
        let list = move |job: &Job| Ok(collector.collect(Detail::Names, job)?.list());
        run_cancellable(&self.options.progress, list).await
    }

    /// Applies what is new since the last call to the directory that the tree came from. It finishes
    /// even if the future is dropped.
    pub async fn carry_back(&self, options: ApplyOptions) -> Result<Applied> {
        let collector = self.clone();
        run_blocking(move || {
            let Some(workspace) = &collector.options.workspace else {
                return Ok(Applied::default());
            };
            let job = Job::uncancellable(&collector.options.progress);
            let changeset = collector.collect(Detail::Content, &job)?;
            if changeset.is_empty() {
                collector.state().note_seen();
                return Ok(Applied::default());
            }
            let is_dropped = |reason| matches!(reason, Reason::TooDeep | Reason::TooLarge);
            let mut differences = changeset.manifest.differences.iter();
            let dropped = differences.find_map(|found| {
                let reason = found.withheld.filter(|reason| is_dropped(*reason))?;
                let cause = io::Error::other(cofferdam_core::Withheld::from(reason).to_string());
                Some(Error::io("carry back", workspace.root().join(&found.path), cause))
            });
            let applied = ChangesHandle::of_live(changeset, &collector).apply_now(
                workspace.root(),
                &options,
                &job,
            );
            // A conflict's work is in its patch, and must not fail every later command too.
            if matches!(applied, Ok(_) | Err(Error::Conflict { .. })) {
                collector.state().note_seen();
            }
            dropped.map_or(applied, Err)
        })
        .await
    }

    /// Every path of the workspace that may differ from the start.
    pub(crate) fn candidates(&self, state: &CollectorState, job: &Job) -> Result<Candidates> {
        if matches!(self.options.write_mode, WriteMode::ReadOnly | WriteMode::CommitsOnly) {
            return Ok(Candidates::new());
        }
        let entries = self.options.files.list(&self.options.path, job)?;
        let empty = Listing::default();
        let start = self.options.workspace.as_ref().map_or(&empty, |workspace| &workspace.listing);
        candidates::find(entries, start, state.added_by_applies())
            .map_err(|what| self.options.files.breach(what))
    }

    /// The most that one collection copies out.
    pub(crate) fn budget(&self) -> u64 {
        self.options.disk_limit.saturating_mul(2)
    }

    pub(crate) fn collect(&self, detail: Detail, job: &Job) -> Result<Changeset> {
        let mut state = self.state();
        job.begin(WorkStage::Collecting);
        state.compact(job).map_err(|error| Error::io("keep a copy of", "the changes", error))?;
        let mut candidates = self.candidates(&state, job)?;
        fetch::forget_others(
            &mut state.fetched,
            candidates.values().filter_map(|found| found.now.as_ref()),
        );
        let repositories = repositories::collect(self, &mut state, &mut candidates, job)?;
        if self.options.write_mode == WriteMode::Mirrored {
            state.drop_already_mirrored(&mut candidates);
        }
        let mut differences =
            compare::compare(self, &mut state, candidates, &repositories, detail, job)?;
        differences.extend(repositories.left_out);
        differences.sort_by(|first, second| first.path.cmp(&second.path));

        let mut manifest = Manifest {
            differences,
            repositories: repositories.exported.iter().map(|found| found.change.clone()).collect(),
            notes: repositories.notes,
            ..Manifest::default()
        };
        if let Some(workspace) =
            self.options.workspace.as_ref().filter(|_| !manifest.differences.is_empty())
        {
            describe_repository(workspace, &mut manifest);
        }
        if self.options.write_mode == WriteMode::Isolated && detail == Detail::Content {
            manifest.notes.extend(note_unknown_bases(&manifest));
        }
        Ok(Changeset {
            manifest,
            content: Content { spool: state.spool.clone(), layer: self.layer.clone() },
            states: repositories.exported.into_iter().map(|found| found.after).collect(),
            spool_number: state.spool_number(),
        })
    }
}

/// `git apply` reads a patch's paths from the top of the repository, and its ids in that one's hash.
fn describe_repository(workspace: &HostWorkspace, manifest: &mut Manifest) {
    let own = workspace.repositories.iter().find(|found| found.work_tree == Path::new(""));
    if let Some(repository) = own {
        manifest.is_sha256 = repository.is_sha256;
    } else if let Some(enclosing) = EnclosingRepository::find(workspace.root()) {
        manifest.is_sha256 = enclosing.is_sha256();
        manifest.patch_prefix = enclosing.prefix;
    }
}

fn note_unknown_bases(manifest: &Manifest) -> Option<String> {
    let is_unknown = |found: &&Difference| {
        matches!(found.old, Some(Node::Unknown { .. }))
            && found.withheld.is_none()
            && !found.is_ignored
    };
    let mut unknown = manifest.differences.iter().filter(is_unknown);
    let first = printable(&unknown.next()?.path);
    let more = match unknown.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    Some(format!(
        "the host has changed {first}{more} too, and what the sandbox started from is not known; \
         that cannot be merged, and a patch has the whole file"
    ))
}
