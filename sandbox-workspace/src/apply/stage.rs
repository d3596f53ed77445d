//! Writes a plan's new content into the staging directory, and turns the plan into steps.

use std::fs::Permissions;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use cofferdam_layers::format::StoredPath;
use cofferdam_layers::paths::parent_of;
use cofferdam_layers::{HostDir, Node, RegularFile, SparseWriter, Status};
use cofferdam_runtime::{Error, Result};
use sha2::{Digest, Sha256};

use super::Request;
use super::fingerprint::Fingerprint;
use super::plan::{ApplyPlan, Planned};
use super::steps::{Action, Step, slot_name};

const COPY_BUFFER: usize = 256 << 10;
/// What a directory's owner needs in order to change what is in it.
const OPEN: u32 = 0o700;

pub(super) fn stage(
    request: &Request<'_>,
    directory: &HostDir,
    staging: &Path,
    plan: &ApplyPlan<'_>,
) -> Result<Vec<Step>> {
    let slots = directory
        .subdirectory(staging)
        .map_err(|error| Error::io("open", request.target.join(staging), error))?;
    let mut stager = Stager {
        request,
        directory,
        slots,
        buffer: vec![0; COPY_BUFFER],
        phases: Phases::default(),
    };
    for (slot, planned) in plan.changes.iter().enumerate() {
        let failed = |error| {
            Error::io("apply the change to", request.target.join(&planned.difference.path), error)
        };
        stager.add(slot as u64, planned).map_err(failed)?;
    }
    let Phases { opening, removing, installing, closing } = stager.phases;
    let removing = removing.into_iter().rev();
    Ok(opening
        .into_iter()
        .chain(removing)
        .chain(installing)
        .chain(closing.into_iter().rev())
        .collect())
}

/// Each list has parents first. Removing and closing are then done with children first.
#[derive(Default)]
struct Phases {
    opening: Vec<Step>,
    removing: Vec<Step>,
    installing: Vec<Step>,
    closing: Vec<Step>,
}

struct Stager<'a> {
    request: &'a Request<'a>,
    directory: &'a HostDir,
    slots: HostDir,
    buffer: Vec<u8>,
    phases: Phases,
}

impl Stager<'_> {
    fn add(&mut self, slot: u64, planned: &Planned<'_>) -> io::Result<()> {
        self.request.job.count_file()?;
        let path = &planned.difference.path;
        let new = &planned.difference.new;
        let step = |action| Step { path: path.clone(), action };
        let set_mode = |from, to| (from != to).then(|| step(Action::SetMode { from, to }));

        let mut expected = None;
        match (&planned.current, new) {
            (None, _) => {}
            (Some((Fingerprint::Directory, status)), _) => {
                let mode = status.mode & 0o777;
                self.phases.opening.extend(set_mode(mode, mode | OPEN));
                if let Some(Node::Directory(wanted)) = new {
                    self.phases.closing.extend(set_mode(mode | OPEN, wanted.mode));
                    return Ok(());
                }
                let is_required = new.is_some();
                self.phases
                    .removing
                    .push(step(Action::RemoveDirectory { mode: mode | OPEN, is_required }));
                // The directory stays if it still holds hidden or withheld files, or new ones of
                // the user's.
                self.phases.closing.extend(set_mode(mode | OPEN, mode).filter(|_| !is_required));
            }
            (Some((current, _)), None | Some(Node::Directory(_))) => {
                self.phases.removing.push(step(Action::Remove { slot, expected: current.clone() }));
            }
            (Some((current, _)), Some(_)) => expected = Some(current.clone()),
        }

        let Some(new) = new else { return Ok(()) };
        let owner = self.owner_for(planned)?;
        let installed = match new {
            Node::Directory(directory) => {
                let mode = directory.mode;
                self.phases
                    .installing
                    .push(step(Action::MakeDirectory { mode: mode | OPEN, owner }));
                self.phases.closing.extend(set_mode(mode | OPEN, mode));
                return Ok(());
            }
            Node::Symlink(target) => {
                self.slots.make_link(&slot_name(slot), target)?;
                Fingerprint::Symlink(StoredPath(target.clone()))
            }
            Node::File(file) => self.write(slot, path, planned.merged.as_ref().unwrap_or(file))?,
            Node::Special => return Err(io::Error::other("it has no content")),
        };
        if let Some(owner) = owner {
            // A user who is not in that group cannot give it the file, and keeps it.
            self.slots.set_owner(&slot_name(slot), owner).ok();
        }
        self.phases.installing.push(step(Action::Install { slot, expected, installed }));
        Ok(())
    }

    /// The owner of what is replaced, or else of the nearest directory. Nothing if that is us.
    fn owner_for(&self, planned: &Planned<'_>) -> io::Result<Option<(u32, u32)>> {
        let mut model = planned.current.as_ref().map(|(_, status)| *status);
        let mut above = parent_of(&planned.difference.path).ancestors();
        while model.is_none()
            && let Some(directory) = above.next()
        {
            model = self.directory.status(directory)?;
        }
        let own = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        Ok(model.map(|status| status.owner).filter(|owner| *owner != own))
    }

    fn write(&mut self, slot: u64, path: &Path, new: &RegularFile) -> io::Result<Fingerprint> {
        let mut content = new.open(path)?;
        let mut out = SparseWriter::new(self.slots.create_new(&slot_name(slot))?);
        let mut hasher = Sha256::new();
        while let count @ 1.. = content.read(&mut self.buffer)? {
            self.request.job.check()?;
            hasher.update(&self.buffer[..count]);
            out.write(&self.buffer[..count])?;
        }
        let file = out.finish()?;
        if self.request.is_mirror {
            file.set_modified(new.modified.to_system_time())?;
        }
        file.set_permissions(Permissions::from_mode(new.mode))?;
        // Some file systems keep no modes, so the fingerprint has the one that the file really got.
        let mode = Status::of_file(&file)?.mode & 0o777;
        Ok(Fingerprint::File { mode, digest: hasher.finalize().into() })
    }
}
