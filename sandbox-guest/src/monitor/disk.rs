//! The disk limit. Without root there are no quotas, so we measure.
//!
//! Measuring means walking the tree. The file system's free space is cheap to read, and tells when
//! a walk is worth it; a slow periodic walk covers for others who free space meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use cofferdam_wire::{Fault, Limit};
use rustix::fs::{AtFlags, OFlags, Stat, StatFs, fstatfs, statat};

use super::allocations::Allocations;
use super::processes::{self, Process, Written};
use super::{Breach, Target};
use crate::error::{Result, failure};
use crate::files::walk::{Found, Walker};
use crate::files::{changed_at, kind, open_regular};
use crate::sys::seccomp::Call;

/// The least that an entry counts for, so that the limit also bounds their number.
const SMALLEST_ENTRY: u64 = 4096;

/// How much may still be written over the limit, so that a command can clean up.
pub(super) const CLEANUP_ALLOWANCE: u64 = 1 << 20;

/// A rootless engine's containers are often on FUSE.
pub(super) fn is_fuse(system: &StatFs) -> bool {
    system.f_type == 0x6573_5546
}

/// On FUSE, the count of blocks lags while a file is being written, until anybody closes the file.
fn bytes_taken(found: &Found, is_on_fuse: bool) -> u64 {
    let allocated = |stat: &Stat| stat.st_blocks as u64 * 512;
    let size = found.stat.st_size as u64;
    if !is_on_fuse || allocated(&found.stat) >= size || !kind(&found.stat).is_file() {
        return allocated(&found.stat);
    }
    let is_flushed =
        open_regular(&found.parent, &found.name, OFlags::RDONLY | OFlags::NOFOLLOW).is_ok();
    let again = statat(&found.parent, &found.name, AtFlags::SYMLINK_NOFOLLOW);
    again.ok().filter(|_| is_flushed).map_or(size, |stat| allocated(&stat))
}

/// A directory that commands write to.
pub(crate) struct Area {
    directory: OwnedFd,
    /// In a host directory, only what was written after this counts.
    since: Option<Duration>,
    is_one_mount: bool,
}

impl Area {
    pub(crate) fn new(directory: OwnedFd, since: Option<Duration>) -> Self {
        Self { directory, since, is_one_mount: false }
    }

    /// Stays on one mount, because in a container other things are mounted beneath the directory.
    pub(crate) fn within_its_mount(self) -> Self {
        Self { is_one_mount: true, ..self }
    }

    fn free(&self) -> u64 {
        fstatfs(&self.directory).map_or(0, |stat| stat.f_bfree * stat.f_bsize as u64)
    }

    fn used(&self) -> Result<u64> {
        let walker = Walker::whole(&self.directory)?;
        let mut linked = BTreeSet::new();
        let mut total = 0;
        let is_on_fuse = fstatfs(&self.directory).is_ok_and(|system| is_fuse(&system));
        let mut walker = if self.is_one_mount { walker.within_its_mount() } else { walker };
        while let Some(found) = walker.next()? {
            let stat = &found.stat;
            let is_new = self.since.is_none_or(|since| changed_at(stat) > since);
            let is_first = stat.st_nlink == 1 || kind(stat).is_dir() || linked.insert(stat.st_ino);
            if is_new && is_first {
                total += bytes_taken(&found, is_on_fuse).max(SMALLEST_ENTRY);
            }
        }
        Ok(total)
    }
}

pub(crate) struct Disk {
    areas: Vec<Area>,
    pub(super) limit: u64,
    /// Use from which a measurement is a breach. It rises with each, so that the next command runs.
    ceiling: u64,
    used: u64,
    free: Vec<u64>,
    /// The bytes written by the processes that have ended since the last measurement.
    written_since: u64,
    /// What each process had written at the last measurement.
    written: BTreeMap<i32, Written>,
    /// Whether use has passed the limit, and no writer was left to kill.
    has_missed_the_writer: bool,
    next_walk: Instant,
    unmeasurable: bool,
    /// Files with no name cannot be told apart by area, so only the sandbox's own limit has them.
    counts_nameless: bool,
    allocations: Allocations,
}

impl Disk {
    pub(super) fn new(areas: Vec<Area>, limit: u64) -> Self {
        let free = areas.iter().map(Area::free).collect();
        let next_walk = Instant::now() + Duration::from_secs(1);
        let written = BTreeMap::new();
        Self {
            areas,
            limit,
            ceiling: limit,
            used: 0,
            free,
            written_since: 0,
            written,
            next_walk,
            unmeasurable: false,
            has_missed_the_writer: false,
            counts_nameless: true,
            allocations: Allocations::default(),
        }
    }

    /// Monitors a volume, which does not start empty.
    pub(super) fn with_content(area: Area, limit: u64) -> Self {
        let mut disk = Self { counts_nameless: false, ..Self::new(vec![area], limit) };
        disk.measure(&[]);
        disk
    }

    fn is_full(&self) -> bool {
        self.used >= self.limit || self.unmeasurable
    }

    /// Room may have been freed since the last measurement, as when the holder of a removed file ends.
    pub(super) fn is_still_full(&self) -> bool {
        if !self.is_full() {
            return false;
        }
        let nameless = self.nameless_use(&processes::sample());
        !self.named_use().is_ok_and(|named| named + nameless < self.limit)
    }

    /// Whether use has passed the limit since the last look. For when no sample is due.
    pub(crate) fn has_overflowed(&mut self) -> bool {
        (self.is_full() || self.may_have_overflowed())
            && self.measure(&processes::sample()).is_some()
    }

    /// Others who free space meanwhile can hide these bytes from the file system's count.
    pub(crate) fn note_written(&mut self, bytes: u64) {
        self.written_since += bytes;
    }

    /// Accounts for bytes that the guest itself has written for the host, and for those that it
    /// has `buffered` to write later.
    pub(crate) fn admit(&mut self, bytes: usize, buffered: usize) -> Result<()> {
        self.used += bytes as u64;
        if self.used >= self.limit {
            self.measure(&processes::sample());
            self.used += buffered as u64;
        }
        if self.used < self.limit {
            Ok(())
        } else {
            Err(failure(Fault::Limit(Limit::Disk), "the disk limit is reached"))
        }
    }

    /// Whether a command may allocate this many bytes at once.
    pub(super) fn admit_allocation(&mut self, call: &Call, bytes: u64) -> bool {
        if self.used.saturating_add(bytes) >= self.limit {
            // Calls are looked at first, so that one that ends meanwhile is counted and not missed.
            let under_way = self.allocations.under_way(call);
            let Ok(named) = self.named_use() else { return false };
            self.used = named + self.nameless_use(&processes::sample()) + under_way;
        }
        let fits = self.used.saturating_add(bytes) < self.limit;
        if fits {
            self.used += bytes;
            self.allocations.add(call, bytes);
        }
        fits
    }

    pub(super) fn named_use(&self) -> Result<u64> {
        self.areas.iter().map(Area::used).sum()
    }

    fn nameless_use(&self, sample: &[Process]) -> u64 {
        if self.counts_nameless { processes::nameless_on_disk(sample) } else { 0 }
    }

    pub(super) fn check(&mut self, sample: &[Process]) -> Option<Breach> {
        (Instant::now() >= self.next_walk || self.may_have_overflowed())
            .then(|| self.measure(sample))?
    }

    fn may_have_overflowed(&self) -> bool {
        let shrunk = |(area, free): (&Area, &u64)| free.saturating_sub(area.free());
        let growth = self.areas.iter().zip(&self.free).map(shrunk).sum::<u64>();
        self.used + growth.max(self.written_since) >= self.ceiling
    }

    fn measure(&mut self, sample: &[Process]) -> Option<Breach> {
        let began = Instant::now();
        self.written_since = 0;
        self.free = self.areas.iter().map(Area::free).collect();
        let named = self.named_use();
        // What we cannot measure, such as a tree past the depth limit, counts as too much.
        self.unmeasurable = named.is_err();
        let nameless = self.nameless_use(sample);
        let used = named.map_or(self.limit, |named| named + nameless);
        let growth = used.saturating_sub(std::mem::replace(&mut self.used, used));
        self.next_walk = began + (began.elapsed() * 30).max(Duration::from_secs(1));

        let written = sample.iter().map(|process| (process.pid, process.bytes_written())).collect();
        let earlier = std::mem::replace(&mut self.written, written);
        let has_written = |process: &Process, bytes: fn(&Written) -> u64| {
            let [now, before] =
                [&self.written, &earlier].map(|all| all.get(&process.pid).map_or(0, bytes));
            now.saturating_sub(before)
        };
        let writer = sample.iter().max_by_key(|process| has_written(process, |it| it.own));
        let writer = writer.filter(|process| has_written(process, |it| it.own) > growth / 4);
        // Writers that live only for a moment leave their count with the program that starts them.
        let starters =
            sample.iter().filter(|process| has_written(process, |it| it.in_all) > growth / 4);
        let starter = starters.max_by_key(|process| (process.started, process.pid));
        let culprit = writer.or(starter);
        let breached = used >= self.ceiling || (self.unmeasurable && culprit.is_some());
        self.has_missed_the_writer &= used >= self.limit;
        self.ceiling = match used < self.limit {
            true => self.limit,
            false if breached => used + CLEANUP_ALLOWANCE,
            false => self.ceiling.min(used + CLEANUP_ALLOWANCE),
        };
        if !breached {
            return None;
        }
        // A writer that has ended does no more harm. Only if use goes on growing must another be killed.
        let has_missed_before =
            std::mem::replace(&mut self.has_missed_the_writer, writer.is_none());
        let target = match culprit {
            _ if writer.is_none() && !has_missed_before => None,
            Some(process) => Some(Target::Process(process.pid)),
            None => Some(Target::Everything),
        };
        let tags = culprit.iter().map(|process| process.tag).collect();
        Some(Breach { limit: Limit::Disk, tags, targets: Vec::from_iter(target) })
    }
}
