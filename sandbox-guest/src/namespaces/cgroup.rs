//! Creates, joins and removes the planned control groups.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use cofferdam_wire::namespaces::{NamespacePlan, ShellPlan, SparePlan};
use rustix::fs::{Mode, OFlags, mkdir, open, rmdir};
use rustix::io::write;

use crate::error::{Context, Result};
use crate::monitor::Counter;

/// The groups that exist so far.
#[derive(Default)]
pub(super) struct Cgroups(Vec<PathBuf>);

impl Cgroups {
    /// Supervisor: the version 2 group, for the child to be born in. Moving a process is far slower.
    pub(super) fn create_unified(&mut self, shell: &ShellPlan) -> Result<Option<OwnedFd>> {
        let Some(path) = &shell.unified_cgroup else { return Ok(None) };
        self.create(path.as_path())?;
        open_file(path.as_path(), OFlags::PATH).map(Some)
    }

    /// Supervisor: the version 1 groups of a spare, which have no limits yet.
    pub(super) fn create_ahead(&mut self, spare: &SparePlan) -> Result<()> {
        spare.cgroups.iter().try_for_each(|path| self.create(path.as_path()))
    }

    /// Supervisor: creates the groups that are missing, and sets the limits of all. Returns the files
    /// that [`join`] takes.
    pub(super) fn configure(&mut self, plan: &NamespacePlan) -> Result<Vec<OwnedFd>> {
        let mut files = Vec::new();
        for group in &plan.cgroups {
            let path = group.path.as_path();
            if !group.unified {
                self.create(path)?;
                files.push(open_file(&path.join("tasks"), OFlags::WRONLY)?);
            }
            for (file, value) in &group.settings {
                let file = path.join(file);
                write(open_file(&file, OFlags::WRONLY)?, value.as_bytes())
                    .cannot(format_args!("write {value} to {}", file.display()))?;
            }
            for (_, file, _) in &group.counters {
                files.push(open_file(&path.join(file), OFlags::RDONLY)?);
            }
        }
        Ok(files)
    }

    /// Returns whether all are gone.
    pub(super) fn remove(&mut self) -> bool {
        // The last process can take a moment to leave its group after it was reaped.
        for _ in 0..1000 {
            self.0.retain(|path| rmdir(path).is_err());
            if self.0.is_empty() {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        std::mem::take(&mut self.0).is_empty()
    }

    fn create(&mut self, path: &Path) -> Result<()> {
        if !self.0.iter().any(|created| created == path) {
            mkdir(path, Mode::from_raw_mode(0o755))
                .cannot(format_args!("create {}", path.display()))?;
            self.0.push(path.into());
        }
        Ok(())
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        self.remove();
    }
}

/// Child: joins the version 1 groups, and keeps the counters of both versions.
pub(super) fn join(plan: &NamespacePlan, files: Vec<OwnedFd>) -> Result<Vec<Counter>> {
    let mut files = files.into_iter();
    let mut counters = Vec::new();
    for group in &plan.cgroups {
        if !group.unified {
            // Moving only the calling thread spares the kernel a global lock.
            let tasks = files.next().ok_or(rustix::io::Errno::BADF);
            tasks.and_then(|tasks| write(tasks, b"0")).cannot("join a cgroup")?;
        }
        for ((limit, _, key), file) in group.counters.iter().zip(files.by_ref()) {
            counters.push(Counter::new(*limit, File::from(file), key.clone()));
        }
    }
    Ok(counters)
}

fn open_file(path: &Path, flags: OFlags) -> Result<OwnedFd> {
    open(path, flags | OFlags::CLOEXEC, Mode::empty())
        .cannot(format_args!("open {}", path.display()))
}
