//! Takes back an apply that has finished, from its record and the files that it displaced.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use cofferdam_layers::format::Durability;
use cofferdam_leftovers::remove_tree;
use cofferdam_runtime::text::first_few;
use cofferdam_runtime::{Applied, ApplyOptions, Error, Result, WorkStage};

use super::fingerprint::Fingerprint;
use super::journal::{ApplyRecord, Journal, STEPS};
use super::spelling::Spellings;
use super::steps::{Action, Step, slot_name};
use super::{keep, recovery};
use crate::HostDir;
use crate::blocking::Job;
use crate::git::change::RepositoryChange;
use crate::git::import::{Direction, Import};
use crate::saved::WorkDirectory;

pub(crate) struct Undo<'a> {
    pub(crate) work: &'a WorkDirectory,
    /// The target directory, with links resolved.
    pub(crate) target: &'a Path,
    pub(crate) is_original: bool,
    pub(crate) options: &'a ApplyOptions,
    pub(crate) job: &'a Job,
}

impl Undo<'_> {
    /// Undoes the newest apply that wrote any of the selected paths.
    pub(crate) fn run(&self) -> Result<Applied> {
        self.job.begin(WorkStage::Applying);
        let failed = |error| Error::io("undo the apply in", self.target, error);
        let (directory, _lock) =
            recovery::open_settled(self.target, Some(self.work.store()), self.job, failed)?;
        let (kept_in, whole) = self.newest_record()?;

        let is_selected = |step: &Step| self.options.selects_path(&step.path, false);
        let (selected, rest): (Vec<Step>, Vec<Step>) =
            whole.steps.into_iter().partition(is_selected);
        // Commits move back only together with all of the files.
        let moves_commits = rest.is_empty() && self.options.includes_commits();
        let reversed =
            whole.repositories.iter().filter(|_| moves_commits).map(RepositoryChange::reversed);
        let reversed: Vec<RepositoryChange> = reversed.collect();
        let imports = self.open_imports(&directory, &reversed).map_err(failed)?;
        let record = ApplyRecord {
            steps: self.still_applied(&directory, selected).map_err(failed)?,
            repositories: Vec::new(),
        };

        // This comes first. If a kill came between the two, undone work would else pass for applied.
        if self.is_original {
            let mut paths: Vec<&Path> = record.steps.iter().map(|step| &*step.path).collect();
            paths.sort_unstable();
            self.work.move_merge_base_back(&kept_in, &paths, &reversed).map_err(failed)?;
        }
        let keep_in = self.work.next_undo_directory();
        let journal =
            Journal::begin(&directory, self.target, Some(self.work.store()), Some(keep_in))?;
        let staged = self.stage(&directory, journal.staging(), &kept_in, &record.steps);
        if let Err(error) = staged.and_then(|()| journal.write_steps(&directory, &record)) {
            journal.discard(&directory, self.target)?;
            return Err(failed(error));
        }
        journal.undo(&directory, self.target, &record)?;

        let mut undone = Applied::default();
        for import in imports {
            undone.notes.extend(import.finish(true).map_err(failed)?.0);
        }
        let remaining = ApplyRecord { steps: rest, repositories: whole.repositories };
        let updated =
            if moves_commits || (remaining.steps.is_empty() && remaining.repositories.is_empty()) {
                remove_tree(&kept_in)
            } else {
                STEPS.write(&kept_in, &remaining, Durability::Synced)
            };
        updated.map_err(|error| Error::io("note the undo in", kept_in, error))?;
        Ok(undone)
    }

    fn newest_record(&self) -> Result<(PathBuf, ApplyRecord)> {
        for kept_in in self.work.apply_directories().into_iter().rev() {
            let record =
                ApplyRecord::read(&kept_in).map_err(|error| Error::io("read", &kept_in, error))?;
            let is_meant = |record: &ApplyRecord| {
                let files = record.steps.iter().map(|step| step.path.clone());
                let mut paths =
                    files.chain(record.repositories.iter().map(RepositoryChange::dot_git));
                paths.any(|path| self.options.selects_path(&path, false))
            };
            if let Some(record) = record.filter(is_meant) {
                return Ok((kept_in, record));
            }
        }
        Err(Error::invalid("request", "no apply is left to undo, of this work or of these paths"))
    }

    fn open_imports<'c>(
        &'c self,
        directory: &HostDir,
        changes: &'c [RepositoryChange],
    ) -> io::Result<Vec<Import<'c>>> {
        let mut imports = Vec::new();
        for change in changes {
            let id = self.work.id();
            let opened = Import::open(
                self.target,
                directory,
                change,
                self.is_original,
                id,
                Direction::Undo,
            )?;
            let Some(import) = opened else { continue };
            if import.is_built_upon()? {
                let cause = "there are newer commits on top of its commits, so nothing was undone; use git revert";
                return Err(io::Error::other(cause));
            }
            imports.push(import);
        }
        Ok(imports)
    }

    /// Leaves out the steps that are undone already. Fails if the user has changed any file since.
    fn still_applied(&self, directory: &HostDir, steps: Vec<Step>) -> io::Result<Vec<Step>> {
        let is_made = |step: &&Step| matches!(step.action, Action::MakeDirectory { .. });
        let made: HashSet<PathBuf> =
            steps.iter().filter(is_made).map(|step| step.path.clone()).collect();
        let is_removed = |step: &&Step| matches!(step.action, Action::RemoveDirectory { .. });
        let removed: HashSet<PathBuf> =
            steps.iter().filter(is_removed).map(|step| step.path.clone()).collect();
        let mut changed = Vec::new();
        let mut applied = Vec::new();
        let mut spellings = Spellings::new(directory);
        for step in steps {
            let mut current = Fingerprint::read(directory, &step.path, self.job)?;
            if current.is_some() && spellings.other(&step.path)?.is_some() {
                current = None;
            }
            let is_directory = current == Some(Fingerprint::Directory);
            let is_applied = match &step.action {
                Action::Install { installed, .. } => current.as_ref() == Some(installed),
                Action::Remove { .. } => {
                    current.is_none() || (is_directory && made.contains(&step.path))
                }
                _ => true,
            };
            let is_undone = current.as_ref() == step.displaced().map(|(_, expected)| expected)
                || (is_directory && removed.contains(&step.path));
            if is_applied {
                applied.push(step);
            } else if !is_undone {
                changed.push(step.path.clone());
            }
        }
        if changed.is_empty() {
            return Ok(applied);
        }
        let changed = first_few(&changed);
        Err(io::Error::other(format!("nothing was undone, because of later changes to {changed}")))
    }

    /// Fills the slots as they were when the apply had taken its steps.
    fn stage(
        &self,
        directory: &HostDir,
        staging: &Path,
        kept_in: &Path,
        steps: &[Step],
    ) -> io::Result<()> {
        let kept = HostDir::open(kept_in)?;
        for (slot, _) in steps.iter().filter_map(Step::displaced) {
            self.job.count_file()?;
            let name = slot_name(slot);
            keep::copy(
                &kept,
                &Path::new(keep::SLOTS).join(&name),
                directory,
                &staging.join(&name),
            )?;
        }
        Ok(())
    }
}
