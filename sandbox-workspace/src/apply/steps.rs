//! The steps that change the user's tree, and their undoing.
//!
//! A step's slot is a file in the staging directory. It holds the new content before the step, and the
//! displaced content after it. So the slots alone tell how far an apply had come when it was cut off.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use cofferdam_layers::paths::parent_of;
use cofferdam_layers::sys::SafeRename;
use cofferdam_layers::{HostDir, is_missing};
use cofferdam_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

use super::fingerprint::Fingerprint;
use super::spelling::{Spellings, collision};
use crate::blocking::Job;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Step {
    #[serde(with = "cofferdam_layers::format::path")]
    pub(super) path: PathBuf,
    pub(super) action: Action,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Action {
    /// Sets a directory's mode. The bits above the permissions stay.
    SetMode {
        from: u32,
        to: u32,
    },
    /// Moves a file or a link into its slot.
    Remove {
        slot: u64,
        expected: Fingerprint,
    },
    /// Unless it is required, a directory that is not empty stays.
    RemoveDirectory {
        mode: u32,
        is_required: bool,
    },
    MakeDirectory {
        mode: u32,
        owner: Option<(u32, u32)>,
    },
    /// Swaps a slot with the path, or moves it there if nothing is expected.
    Install {
        slot: u64,
        expected: Option<Fingerprint>,
        installed: Fingerprint,
    },
}

impl Step {
    /// The slot that holds a file of the user's once the step is taken, and what that should be.
    pub(super) fn displaced(&self) -> Option<(u64, &Fingerprint)> {
        match &self.action {
            Action::Remove { slot, expected }
            | Action::Install { slot, expected: Some(expected), .. } => Some((*slot, expected)),
            _ => None,
        }
    }
}

pub(super) fn slot_name(slot: u64) -> PathBuf {
    slot.to_string().into()
}

/// Where a displaced file waits, on a file system that cannot exchange two names.
fn aside(slot: &Path) -> PathBuf {
    slot.with_extension("aside")
}

/// Takes every step, and checks what they displaced. Returns a path that the user has changed meanwhile.
pub(super) fn perform(
    directory: &HostDir,
    target: &Path,
    staging: &Path,
    steps: &[Step],
    job: &Job,
) -> Result<Option<PathBuf>> {
    let failed =
        |step: &Step, error| Error::io("apply the change to", target.join(&step.path), error);
    for step in steps {
        match job.check().and_then(|()| take(directory, staging, step)) {
            Ok(()) => {}
            Err(error) if is_race(&error) => {
                // An earlier step may have taken the name, under another spelling.
                return match Spellings::new(directory).other(&step.path) {
                    Ok(Some(other)) => Err(failed(step, collision(&other))),
                    _ => Ok(Some(step.path.clone())),
                };
            }
            Err(error) => return Err(failed(step, error)),
        }
    }
    // This comes last, so that a program which had a file open has had the most time to write to it.
    for step in steps {
        let Some((slot, expected)) = step.displaced() else { continue };
        let displaced = Fingerprint::read(directory, &staging.join(slot_name(slot)), job);
        if displaced.map_err(|error| failed(step, error))?.as_ref() != Some(expected) {
            return Ok(Some(step.path.clone()));
        }
    }
    Ok(None)
}

/// Whether an error means that the tree is no longer as it was when the plan was made.
fn is_race(error: &io::Error) -> bool {
    is_missing(error)
        || matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty)
}

fn take(directory: &HostDir, staging: &Path, Step { path, action }: &Step) -> io::Result<()> {
    fault_point();
    match action {
        Action::SetMode { from, to } => change_mode(directory, path, *from, *to),
        Action::Remove { slot, .. } => directory.rename(path, &staging.join(slot_name(*slot))),
        Action::RemoveDirectory { is_required, .. } => match directory.remove_directory(path) {
            Err(error) if !is_required && is_race(&error) => Ok(()),
            other => other,
        },
        Action::MakeDirectory { mode, owner } => make_directory(directory, path, *mode, *owner),
        Action::Install { slot, expected: None, .. } => {
            move_to_free_name(directory, &staging.join(slot_name(*slot)), path)
        }
        Action::Install { slot, .. } => exchange(directory, &staging.join(slot_name(*slot)), path),
    }
}

/// Undoes the steps that were taken, however far that was, and even if an undoing was cut off before.
/// What the user has changed since stays. Returns each slot that then still holds a file of the user's,
/// with the path that it came from.
pub(super) fn roll_back(
    directory: &HostDir,
    staging: &Path,
    steps: &[Step],
) -> io::Result<Vec<(PathBuf, PathBuf)>> {
    let mut stranded = Vec::new();
    for step in steps.iter().rev() {
        match take_back(directory, staging, step) {
            Err(error) if !is_race(&error) => return Err(error),
            _ => {}
        }
        let (Action::Remove { slot, .. } | Action::Install { slot, .. }) = &step.action else {
            continue;
        };
        let slot = staging.join(slot_name(*slot));
        for left in [aside(&slot), slot] {
            let found = Fingerprint::read(directory, &left, &Job::default())?;
            let is_ours = matches!(&step.action, Action::Install { installed, .. } if found.as_ref() == Some(installed));
            if found.is_some() && !is_ours {
                stranded.push((left, step.path.clone()));
            }
        }
    }
    Ok(stranded)
}

fn take_back(directory: &HostDir, staging: &Path, Step { path, action }: &Step) -> io::Result<()> {
    fault_point();
    let (slot, expected, installed) = match action {
        Action::SetMode { from, to } => return change_mode(directory, path, *to, *from),
        Action::MakeDirectory { .. } => return directory.remove_directory(path),
        Action::RemoveDirectory { mode, .. } => {
            let parent = directory.status(parent_of(path))?;
            return make_directory(directory, path, *mode, parent.map(|parent| parent.owner));
        }
        Action::Remove { slot, .. } => {
            let slot = staging.join(slot_name(*slot));
            finish_cut_off_renames(directory, &slot, path)?;
            return move_to_free_name(directory, &slot, path);
        }
        Action::Install { slot, expected, installed } => {
            (staging.join(slot_name(*slot)), expected, installed)
        }
    };
    finish_cut_off_renames(directory, &slot, path)?;
    let holds_ours = |place: &Path| -> io::Result<bool> {
        Ok(Fingerprint::read(directory, place, &Job::default())?.as_ref() == Some(installed))
    };
    if holds_ours(&slot)? || !holds_ours(path)? {
        return Ok(());
    }
    // The user may save the file just now, so what is displaced is checked here too.
    if expected.is_some() {
        exchange(directory, &slot, path)?;
        if !holds_ours(&slot)? {
            exchange(directory, &slot, path)?;
        }
    } else if !directory.has(&slot)? {
        directory.rename(path, &slot)?;
        if !holds_ours(&slot)? {
            move_to_free_name(directory, &slot, path)?;
        }
    }
    Ok(())
}

fn change_mode(directory: &HostDir, path: &Path, from: u32, to: u32) -> io::Result<()> {
    match directory.status(path)? {
        Some(status) if status.is_directory() && status.mode & 0o777 == from => {
            directory.set_mode(path, status.mode & !0o777 | to & 0o777)
        }
        _ => Ok(()),
    }
}

fn make_directory(
    directory: &HostDir,
    path: &Path,
    mode: u32,
    owner: Option<(u32, u32)>,
) -> io::Result<()> {
    directory.make_directory(path, 0o700)?;
    if let Some(owner) = owner {
        // A user who is not in that group cannot give it the directory, and keeps it.
        directory.set_owner(path, owner).ok();
    }
    // The mode is set after the directory is made, so that the umask does not apply.
    change_mode(directory, path, 0o700, mode)
}

/// Returns false if the file system cannot rename in this way.
fn rename_safely(directory: &HostDir, from: &Path, to: &Path, how: SafeRename) -> io::Result<bool> {
    #[cfg(test)]
    if crate::tests::faults::refuses_rename_flags() {
        return Ok(false);
    }
    directory.rename_safely(from, to, how)
}

/// Fails if the new name exists.
fn move_to_free_name(directory: &HostDir, from: &Path, to: &Path) -> io::Result<()> {
    if rename_safely(directory, from, to, SafeRename::NoReplace)? {
        return Ok(());
    }
    // Making a link fails on an existing name too, on every file system that has links.
    match directory.hard_link(from, directory, to) {
        Ok(()) => {
            fault_point();
            directory.remove_file(from)
        }
        Err(error) if is_race(&error) => Err(error),
        Err(_) if directory.has(to)? => Err(ErrorKind::AlreadyExists.into()),
        Err(_) => directory.rename(from, to),
    }
}

fn exchange(directory: &HostDir, slot: &Path, path: &Path) -> io::Result<()> {
    if rename_safely(directory, slot, path, SafeRename::Exchange)? {
        return Ok(());
    }
    if directory.has(&aside(slot))? {
        return Err(ErrorKind::AlreadyExists.into());
    }
    directory.rename(path, &aside(slot))?;
    fault_point();
    move_to_free_name(directory, slot, path)?;
    fault_point();
    directory.rename(&aside(slot), slot)
}

/// Where renames stand in for an exchange, a crash can come between them.
fn finish_cut_off_renames(directory: &HostDir, slot: &Path, path: &Path) -> io::Result<()> {
    if let Some((in_slot, in_tree)) = directory.status(slot)?.zip(directory.status(path)?)
        && in_slot.inode == in_tree.inode
    {
        directory.remove_file(slot)?;
    }
    match (directory.has(&aside(slot))?, directory.has(slot)?) {
        (false, _) => Ok(()),
        (true, false) => directory.rename(&aside(slot), slot),
        (true, true) => move_to_free_name(directory, &aside(slot), path),
    }
}

/// A moment at which a test can act as the user, or cut the apply off.
pub(super) fn fault_point() {
    #[cfg(test)]
    crate::tests::faults::reach_point();
}
