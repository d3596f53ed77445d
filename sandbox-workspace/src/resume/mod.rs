//! Puts saved work into a new sandbox, so that an agent can carry on with it.
//!
//! The new sandbox started from the user's directory as it is now. Wherever that is no longer what the
//! work started from, the work's own base is inherited. A later apply then merges the user's edit, or
//! names the conflict, and never takes it for something that the sandbox has reverted.

mod commits;

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cofferdam_core::{Changes, Error, FileType, Result, WorkStage};

use crate::base::Bases;
use crate::blocking::{Job, run_cancellable};
use crate::changes::changeset::Changeset;
use crate::changes::node::{Difference, Node, Reason, is_directory};
use crate::changes::spool::Spool;
use crate::changes::{ChangesHandle, Collector, WriteMode};
use crate::{Entry, EntryKind, Outgoing, Timestamp};

impl Collector {
    /// Makes saved work the sandbox's own. Returns the paths that could not be put back.
    pub async fn resume(&self, work: &Changes) -> Result<Vec<PathBuf>> {
        let handle = work.store().as_any().and_then(|store| store.downcast_ref::<ChangesHandle>());
        let Some(handle) = handle.cloned() else {
            return Err(Error::invalid(
                "work",
                "it is not from a store or a sandbox of this process",
            ));
        };
        if self.options.write_mode != WriteMode::Isolated {
            return Err(Error::invalid(
                "request",
                "only a copy-on-write workspace can resume work",
            ));
        }
        let collector = self.clone();
        run_cancellable(&self.options.progress, move |job| resume(&collector, &handle, job)).await
    }
}

fn resume(collector: &Collector, handle: &ChangesHandle, job: &Job) -> Result<Vec<PathBuf>> {
    let options = &collector.options;
    let changeset = &*handle.changeset;
    let is_applied =
        handle.is_saved_work && handle.work.as_ref().is_some_and(|work| work.is_applied());
    job.begin(WorkStage::Collecting);
    let workspace = options.workspace.as_deref();
    let mut plan = Plan {
        collector,
        changeset,
        bases: workspace.map(|workspace| Bases::new(workspace, &collector.originals, job)),
        spool: Spool::nameless(&options.temporary_directory),
        changed: changeset.manifest.differences.iter().map(|found| &*found.path).collect(),
        wanted: BTreeMap::new(),
        left_out: Vec::new(),
        job,
    };
    for difference in &changeset.manifest.differences {
        // The user may have edited applied work since, and that is the newer version.
        if !is_applied || difference.is_ignored || difference.withheld.is_some() {
            plan.add(difference).map_err(|error| Error::io("resume", &difference.path, error))?;
        }
    }
    let mut entries =
        plan.wanted.iter().flat_map(|(path, node)| match outgoing(changeset, path, node) {
            Ok(entries) => entries.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(Error::io("resume", path, error))],
        });
    options.files.unpack(&options.path, &mut entries, job)?;

    let mut left_out = plan.left_out.clone();
    for change in changeset.manifest.repositories.iter().filter(|_| !is_applied) {
        if !commits::resume(collector, changeset, change, job)? {
            left_out.push(change.dot_git());
        }
    }
    Ok(left_out)
}

struct Plan<'a> {
    collector: &'a Collector,
    changeset: &'a Changeset,
    bases: Option<Bases<'a>>,
    /// Holds the host's files while they are compared.
    spool: Spool,
    changed: HashSet<&'a Path>,
    /// What to put at each path, or `None` to remove it. Parents come first.
    wanted: BTreeMap<PathBuf, Option<Node>>,
    left_out: Vec<PathBuf>,
    job: &'a Job,
}

impl Plan<'_> {
    fn add(&mut self, difference: &Difference) -> io::Result<()> {
        self.job.count_file()?;
        let Difference { path, old, new, withheld, is_ignored, .. } = difference;
        // Sockets and pipes went with their processes. Nor is a mere mention of a repository any work.
        let is_mention =
            *withheld == Some(Reason::Repository) && new.as_ref().and_then(Node::content).is_none();
        if *new == Some(Node::Special) || is_mention {
            return Ok(());
        }
        let is_hidden = self.bases.as_ref().is_some_and(|bases| bases.workspace.hides(path));
        let has_no_content = matches!(withheld, Some(Reason::TooDeep | Reason::TooLarge));
        if has_no_content || (is_hidden && *withheld != Some(Reason::HiddenOnHost)) {
            self.left_out.push(path.clone());
            return Ok(());
        }
        // An ignored file never conflicts, so its base need not be looked at.
        if !is_ignored && !is_hidden {
            let on_host = self.on_host(path)?;
            if self.are_same(path, &on_host, new)? {
                return Ok(());
            }
            if !self.are_same(path, &on_host, old)? {
                self.inherit(path, old)?;
            }
        }
        if !is_directory(new) {
            self.spare_new_files_beneath(path)?;
        }
        if self.add_parents(path, new.is_some())? {
            self.wanted.insert(path.clone(), new.clone());
        }
        Ok(())
    }

    fn on_host(&mut self, path: &Path) -> io::Result<Option<Node>> {
        let Some(bases) = &mut self.bases else { return Ok(None) };
        let Some(listed) = bases.workspace.listing.get(path) else { return Ok(None) };
        bases.find(path, listed, &self.spool).map(Some)
    }

    fn are_same(
        &self,
        path: &Path,
        on_host: &Option<Node>,
        saved: &Option<Node>,
    ) -> io::Result<bool> {
        let mut pair = Difference::new(path.into(), on_host.clone(), saved.clone());
        let looks_alike = pair.looks_alike();
        if let Some(blob) = pair.new.as_mut().and_then(Node::content_mut).filter(|_| looks_alike) {
            blob.digest = Some(self.changeset.content.digest(path, *blob, self.job)?);
        }
        Ok(pair.is_no_change())
    }

    fn inherit(&self, path: &Path, base: &Option<Node>) -> io::Result<()> {
        let content = base.as_ref().and_then(Node::content);
        let reader = content.map(|blob| self.changeset.content.reader(path, blob)).transpose()?;
        self.collector.originals.inherit(path, base.clone(), reader, self.job)
    }

    /// What the user has put into a directory that the work removes is not the work's to remove.
    fn spare_new_files_beneath(&self, path: &Path) -> io::Result<()> {
        let Some(bases) = &self.bases else { return Ok(()) };
        let is_removed_above = path
            .parent()
            .is_some_and(|parent| self.wanted.get(parent).is_some_and(|node| !is_directory(node)));
        if is_removed_above {
            return Ok(());
        }
        for (beneath, _) in bases.workspace.listing.descendants(path) {
            if !self.changed.contains(&*beneath) {
                self.inherit(&beneath, &None)?;
            }
        }
        Ok(())
    }

    /// Returns false if nothing is left to do for the path, because what is above it is removed.
    fn add_parents(&mut self, path: &Path, must_exist: bool) -> io::Result<bool> {
        let mut parents: Vec<&Path> = path.ancestors().skip(1).collect();
        parents.pop();
        for parent in parents.into_iter().rev() {
            if let Some(planned) = self.wanted.get(parent) {
                if is_directory(planned) {
                    continue;
                }
                return Ok(false);
            }
            let listing = self.bases.as_ref().map(|bases| &bases.workspace.listing);
            let mode = listing.and_then(|listing| listing.directory_mode(parent));
            if mode.is_none() && !must_exist {
                return Ok(false);
            }
            let directory = Some(Node::Directory { mode: mode.unwrap_or(0o755) & 0o777 });
            let listed = listing.and_then(|listing| listing.get(parent));
            if listed.is_some_and(|listed| listed.file_type != FileType::Directory) {
                // The user has put a file in the directory's place, which the work must not replace.
                self.inherit(parent, &directory)?;
            }
            self.wanted.insert(parent.into(), directory);
        }
        Ok(true)
    }
}

fn outgoing<'a>(
    changeset: &'a Changeset,
    path: &Path,
    node: &Option<Node>,
) -> io::Result<Vec<Outgoing<'a>>> {
    let removal = without_content(path, EntryKind::Removed, 0);
    Ok(match node {
        Some(Node::Directory { mode }) => {
            vec![without_content(path, EntryKind::WholeDirectory, *mode)]
        }
        Some(Node::Symlink(target)) => {
            vec![removal, without_content(path, EntryKind::Symlink(target.0.clone()), 0o777)]
        }
        Some(Node::File { mode, modified, content }) => {
            let entry = Entry {
                path: path.into(),
                kind: EntryKind::File,
                mode: *mode,
                size: content.length,
                time: *modified,
            };
            let reader: Box<dyn Read> = Box::new(changeset.content.reader(path, *content)?);
            vec![removal, (entry, reader)]
        }
        _ => vec![removal],
    })
}

fn without_content(path: &Path, kind: EntryKind, mode: u32) -> Outgoing<'static> {
    (
        Entry { path: path.into(), kind, mode, size: 0, time: Timestamp::now() },
        Box::new(io::empty()),
    )
}
