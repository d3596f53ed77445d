//! Finds which candidates really differ from what the sandbox started from.

use std::collections::HashSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cofferdam_core::{Error, FileType, Result};

use super::candidates::{Candidate, Candidates};
use super::changeset::Content;
use super::fetch::Fetch;
use super::node::{Difference, Node, Reason, is_directory};
use super::repositories::Repositories;
use super::spool::{Blob, Place, digest_of};
use super::state::CollectorState;
use super::{Collector, Detail, WriteMode};
use crate::base::{Bases, IgnoreRules};
use crate::blocking::Job;
use crate::entry::parent_of;
use crate::git::control::{is_control_file, within_git};
use crate::git::index;
use crate::{EntryKind, HostWorkspace};

pub(super) fn compare(
    collector: &Collector,
    state: &mut CollectorState,
    candidates: Candidates,
    repositories: &Repositories,
    detail: Detail,
    job: &Job,
) -> Result<Vec<Difference>> {
    if candidates.is_empty() {
        return Ok(Vec::new());
    }
    let workspace = collector.options.workspace.as_deref();
    let mut comparison = Comparison {
        collector,
        workspace,
        bases: workspace.map(|workspace| Bases::new(workspace, &collector.originals, job)),
        contested: collector.originals.contested(),
        content: Content { spool: state.spool.clone(), layer: collector.layer.clone() },
        state,
        detail,
        job,
    };
    let failed = |path: &Path, error| {
        Error::io(
            "compare",
            workspace.map_or(path.into(), |workspace| workspace.root().join(path)),
            error,
        )
    };

    let mut differences = Vec::new();
    for (path, candidate) in &candidates {
        differences.extend(comparison.pair(path, candidate).map_err(|error| failed(path, error))?);
    }
    comparison.mark_ignored(&mut differences, repositories);
    if collector.options.write_mode == WriteMode::Direct {
        return Ok(differences);
    }
    match &collector.layer {
        Some(_) => comparison.refer_to_layer(&mut differences)?,
        None => comparison.fetch(&mut differences, &candidates)?,
    }
    let mut real = Vec::new();
    for mut difference in differences {
        if repositories.unsound_files.contains(&difference.path) {
            difference.withheld.get_or_insert(Reason::Repository);
        }
        if comparison.settle(&mut difference).map_err(|error| failed(&difference.path, error))? {
            real.push(difference);
        }
    }
    Ok(real)
}

struct Comparison<'a> {
    collector: &'a Collector,
    workspace: Option<&'a HostWorkspace>,
    bases: Option<Bases<'a>>,
    contested: HashSet<PathBuf>,
    content: Content,
    state: &'a mut CollectorState,
    detail: Detail,
    job: &'a Job,
}

impl Comparison<'_> {
    /// Puts the base beside what the sandbox has. Nothing if the path must not be reported.
    fn pair(&mut self, path: &Path, candidate: &Candidate) -> io::Result<Option<Difference>> {
        self.job.count_file()?;
        let mut difference =
            Difference::new(path.into(), None, candidate.now.as_ref().map(Node::from_entry));
        let is_direct = self.collector.options.write_mode == WriteMode::Direct;
        if let Some(workspace) = self.workspace {
            let was_special = candidate.was.is_some_and(|was| was.file_type == FileType::Special);
            let stays = || workspace.hides(path) || workspace.holds_concealed(path) || was_special;
            // What covers a secret in a mounted directory is new, but the sandbox cannot have written it.
            let is_cover =
                is_direct && workspace.edits.contains_key(path) && !index::is_index(path);
            if is_cover || (difference.new.is_none() && stays()) {
                return Ok(None);
            }
            if workspace.hides(path) {
                return Ok(Some(Difference { withheld: Some(Reason::HiddenOnHost), ..difference }));
            }
            difference.parent_inode = workspace.listing.directory_inode(parent_of(path));
        }
        difference.old = self.base(path, candidate)?;
        if candidate.now.as_ref().is_some_and(|entry| entry.kind == EntryKind::TooDeep) {
            difference.withheld = Some(Reason::TooDeep);
            return Ok(Some(difference));
        }
        let is_same_directory =
            is_direct && is_directory(&difference.old) && is_directory(&difference.new);
        Ok((!is_same_directory && !difference.is_no_change()).then_some(difference))
    }

    fn base(&mut self, path: &Path, candidate: &Candidate) -> io::Result<Option<Node>> {
        if let Some(applied) = self.state.applied.get(path) {
            return Ok(applied.clone());
        }
        if self.contested.contains(path) {
            return Ok(Some(Node::Unknown { is_link: false }));
        }
        if let Some(known) = self.state.bases.get(path) {
            return Ok(Some(known.clone()));
        }
        if let Some(inherited) =
            self.collector.originals.inherited(path, &self.content.spool, self.job)?
        {
            self.state.bases.extend(inherited.clone().map(|node| (path.into(), node)));
            return Ok(inherited);
        }
        let Some((listed, bases)) = candidate.was.zip(self.bases.as_mut()) else { return Ok(None) };
        let needs_content = match self.collector.options.write_mode {
            WriteMode::Isolated => self.detail == Detail::Content || candidate.now.is_some(),
            // A file that had credentials taken out is compared with what the sandbox was shown.
            WriteMode::Mirrored => bases.workspace.edits.contains_key(path),
            _ => false,
        };
        if !needs_content && matches!(listed.file_type, FileType::File | FileType::Symlink) {
            return Ok(Some(Node::Unknown { is_link: listed.file_type == FileType::Symlink }));
        }
        let base = bases.find(path, listed, &self.content.spool)?;
        if matches!(base, Node::File { .. } | Node::Symlink(_)) {
            self.state.bases.insert(path.into(), base.clone());
        }
        Ok(Some(base))
    }

    fn mark_ignored(&mut self, differences: &mut [Difference], repositories: &Repositories) {
        let is_mirror = self.collector.options.write_mode == WriteMode::Mirrored;
        let Some(bases) = self.bases.as_mut().filter(|_| !is_mirror && !differences.is_empty())
        else {
            return;
        };
        let mut rules = IgnoreRules::new(bases.workspace);
        let staged = repositories.exported.iter().flat_map(|exported| exported.change.paths());
        let mut needed: HashSet<PathBuf> = staged.collect();
        // Children come first here, so that a directory is not ignored if anything in it is not.
        for difference in differences.iter_mut().rev() {
            let Difference { path, old, new, .. } = &*difference;
            let is_directory = is_directory(if new.is_some() { new } else { old });
            if !needed.contains(path) && rules.is_ignored(bases, path, is_directory) {
                difference.is_ignored = true;
            } else if !needed.contains(parent_of(path)) {
                needed.extend(path.ancestors().skip(1).map(Path::to_owned));
            }
        }
        // A file cannot take the place of a directory unless all in that goes, ignored or not.
        let mut replaced: Option<PathBuf> = None;
        for difference in differences {
            if replaced.as_ref().is_some_and(|directory| difference.path.starts_with(directory)) {
                difference.is_ignored = false;
            } else if !difference.is_ignored
                && is_directory(&difference.old)
                && difference.new.is_some()
            {
                replaced = (!is_directory(&difference.new)).then(|| difference.path.clone());
            }
        }
    }

    fn needs_content(&self, difference: &Difference) -> bool {
        matches!(difference.new, Some(Node::File { .. }))
            && (self.detail == Detail::Content
                || difference.looks_alike()
                || index::is_index(&difference.path))
    }

    fn fetch(&mut self, differences: &mut [Difference], candidates: &Candidates) -> Result<()> {
        let wanted = differences.iter().filter(|difference| self.needs_content(difference));
        let listed = wanted
            .filter_map(|difference| candidates.get(&difference.path)?.now.as_ref())
            .collect();
        let fetch = Fetch {
            files: &*self.collector.options.files,
            root: &self.collector.options.path,
            spool: &self.content.spool,
            budget: self.collector.budget(),
            job: self.job,
        };
        let mut fetched = fetch.run(listed, &mut self.state.fetched)?;
        for difference in differences.iter_mut().filter(|difference| self.needs_content(difference))
        {
            if fetched.too_large.contains(&difference.path) {
                difference.withheld = Some(Reason::TooLarge);
                continue;
            }
            difference.new =
                fetched.items.remove(&difference.path).map(
                    |(entry, content)| match Node::from_entry(&entry) {
                        Node::File { mode, modified, .. } => Node::File { mode, modified, content },
                        other => other,
                    },
                );
        }
        Ok(())
    }

    /// Ignored files are most of the bytes and are seldom wanted, so they are read only if need be.
    fn refer_to_layer(&self, differences: &mut [Difference]) -> Result<()> {
        for difference in differences {
            let needs_digest = !difference.is_ignored || difference.looks_alike();
            let Some(blob) = difference.new.as_mut().and_then(Node::content_mut) else { continue };
            blob.place = Place::Layer;
            if blob.length / 16 > self.collector.budget() {
                difference.withheld = Some(Reason::TooLarge);
            } else if needs_digest {
                let path = &difference.path;
                let digest =
                    self.content.reader(path, *blob).and_then(|file| digest_of(file, self.job));
                blob.digest =
                    Some(digest.map_err(|error| Error::io("read the saved", path, error))?);
            }
        }
        Ok(())
    }

    /// Returns whether it is a difference, and if so decides on withholding it.
    fn settle(&self, difference: &mut Difference) -> io::Result<bool> {
        if difference.withheld != Some(Reason::TooDeep) && difference.is_no_change() {
            return Ok(false);
        }
        let is_edited =
            self.workspace.is_some_and(|workspace| workspace.edits.contains_key(&difference.path));
        if index::is_index(&difference.path) {
            if difference.withheld.is_none() && !self.settle_index(difference)? {
                return Ok(false);
            }
        } else if is_edited {
            difference.withheld = Some(Reason::HiddenOnHost);
        }
        difference.withheld = difference.withheld.or_else(|| danger_of(difference));
        Ok(true)
    }

    /// Settles an index that is applied as a plain file. Returns whether it stages anything else.
    fn settle_index(&self, difference: &mut Difference) -> io::Result<bool> {
        let Difference { path, old, new, .. } = difference;
        let read = |blob: Blob| -> io::Result<Vec<u8>> {
            let mut content = Vec::new();
            self.content.reader(path, blob)?.read_to_end(&mut content).map(|_| content)
        };
        let new =
            new.as_mut().and_then(Node::content_mut).filter(|blob| blob.length <= index::LARGEST);
        let Some((new, workspace)) = new.zip(self.workspace) else { return Ok(true) };
        let content = read(*new)?;
        if let Some(old) = old.as_ref().and_then(Node::content)
            && index::staged_digest(&read(old)?) == index::staged_digest(&content)
        {
            return Ok(false);
        }
        // The marks that we set for the sandbox must not reach the host's index.
        let work_tree = parent_of(parent_of(path));
        let is_hidden = |tracked: &Path| workspace.hides(&work_tree.join(tracked));
        if let Some(unmarked) = index::assume_unchanged(content, false, is_hidden) {
            *new = self.content.spool.store(&unmarked[..], self.job)?;
        }
        Ok(true)
    }
}

/// Why a change must be withheld, as far as the change itself shows.
pub(super) fn danger_of(Difference { path, old, new, .. }: &Difference) -> Option<Reason> {
    let is_link_in_git = matches!(new, Some(Node::Symlink(_))) && within_git(path).is_some();
    let has_no_file = [old, new].into_iter().all(|node| node.is_none() || is_directory(node));
    if *new == Some(Node::Special) {
        Some(Reason::SpecialFile)
    } else if is_link_in_git || (!has_no_file && is_control_file(path)) {
        Some(Reason::GitControlFile)
    } else {
        None
    }
}
