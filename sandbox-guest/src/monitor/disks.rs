//! The sandbox's own disk limit, and each volume's.

use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::Breach;
use super::disk::{Area, CLEANUP_ALLOWANCE, Disk};
use super::processes::Process;
use crate::error::{Context, Result};
use crate::files::directory::open_path;
use crate::sys::seccomp::{Answer, Call};

pub(crate) struct Disks {
    own: Disk,
    volumes: Vec<(PathBuf, Disk)>,
}

impl Disks {
    pub(super) fn new(areas: Vec<Area>, limit: u64) -> Self {
        Self { own: Disk::new(areas, limit), volumes: Vec::new() }
    }

    pub(crate) fn add_volume(&mut self, path: &Path, limit: u64) -> Result<()> {
        let area = Area::new(open_path(path).bare()?, None);
        self.volumes.push((path.into(), Disk::with_content(area, limit)));
        Ok(())
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Disk> {
        self.volumes.iter_mut().map(|(_, disk)| disk).chain([&mut self.own])
    }

    pub(crate) fn holding(&mut self, path: &Path) -> &mut Disk {
        let volume = self.volumes.iter_mut().find(|(root, _)| path.starts_with(root));
        volume.map_or(&mut self.own, |(_, disk)| disk)
    }

    pub(super) fn own_use(&self) -> Result<u64> {
        self.own.named_use()
    }

    /// Answers a call of `fallocate` as a file system of the limit's size would.
    pub(crate) fn judge_allocation(&mut self, call: &Call) -> Answer {
        let [descriptor, _mode, _offset, length, ..] = call.arguments;
        let link = format!("/proc/{}/fd/{}", call.thread, descriptor as i32);
        // A file that cannot be named counts towards the sandbox's own limit.
        let path = std::fs::read_link(link).unwrap_or_default();
        let is_memory =
            path.starts_with("/dev/shm") || path.to_string_lossy().starts_with("/memfd:");
        if is_memory || self.holding(&path).admit_allocation(call, length) {
            return Answer::Continue;
        }
        Answer::Return(Err(Errno::NOSPC))
    }

    /// The largest file that a new command may write. While any is full, that is only enough to clean up.
    pub(crate) fn largest_file(&mut self) -> u64 {
        let is_any_full = self.all().any(|disk| disk.is_still_full());
        let largest = self.all().map(|disk| disk.limit).max().unwrap_or(0);
        if is_any_full { CLEANUP_ALLOWANCE.min(largest) } else { largest }
    }

    /// Every one is looked at, so that each knows its use.
    pub(crate) fn have_overflowed(&mut self) -> bool {
        self.all().map(Disk::has_overflowed).filter(|has| *has).count() > 0
    }

    pub(crate) fn note_written(&mut self, bytes: u64) {
        for disk in self.all() {
            disk.note_written(bytes);
        }
    }

    pub(super) fn check(&mut self, sample: &[Process]) -> Option<Breach> {
        self.all().find_map(|disk| disk.check(sample))
    }
}
