//! The sandbox's processes, as `/proc` shows them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use rustix::fs::{self, AtFlags, CWD};
use rustix::param::{clock_ticks_per_second, page_size};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::disk::is_fuse;
use super::field;
use super::offenders::Share;
use crate::files::directory::{names, open_child};
use crate::files::kind;
use crate::sys::exempt;

/// This is set if `/proc` has the host's processes too. Ours have the 2^32 tags below it.
static TOP_TAG: OnceLock<u64> = OnceLock::new();

/// A process that has taken less than this since the last sample is not growing.
const LEAST_GROWTH: u64 = 1 << 20;
/// The mere start of a program takes less than this, however long it takes.
const CLEAR_GROWTH: u64 = 2 << 20;

pub(crate) struct Process {
    pub(super) pid: i32,
    group: i32,
    /// When it started, in clock ticks.
    pub(super) started: u64,
    /// How much more is resident than at the last sample.
    pub(super) growth: u64,
    is_new: bool,
    /// Whether it has clearly grown beyond its mark, which then moves up.
    pub(super) has_grown: bool,
    /// The least that it has had since it last grew clearly.
    mark: u64,
    pub(super) tag: u64,
    pub(super) threads: u64,
    pub(super) resident: u64,
    /// The process's own time, and that of the children it has reaped.
    pub(super) cpu: Duration,
}

/// The bytes that a process has written to storage.
#[derive(Clone, Copy, Default)]
pub(super) struct Written {
    pub(super) own: u64,
    /// This has those of the children that it has reaped, too.
    pub(super) in_all: u64,
}

fn numbers_in(directory: &str) -> Vec<i32> {
    let entries = open_child(CWD, directory).and_then(names).unwrap_or_default();
    entries.iter().filter_map(|(name, _)| name.to_str().ok()?.parse().ok()).collect()
}

pub(crate) fn read(path: &str) -> Option<String> {
    let mut bytes = [0; 2048];
    let count = File::open(path).ok()?.read(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes[..count]).into())
}

pub(crate) fn ignores_signal(pid: i32, signal: i32) -> bool {
    is_in_mask(pid, "SigIgn:", signal)
}

pub(crate) fn catches_signal(pid: i32, signal: i32) -> bool {
    is_in_mask(pid, "SigCgt:", signal)
}

fn is_in_mask(pid: i32, key: &str, signal: i32) -> bool {
    let status = read(&format!("/proc/{pid}/status")).unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix(key));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (signal - 1)) != 0)
}

/// Every process but the guest.
pub(crate) fn ids() -> Vec<i32> {
    let mut ids = numbers_in("/proc");
    ids.retain(|&pid| is_ours(pid));
    ids
}

/// The tag of every process.
pub(crate) fn live_tags() -> Vec<u64> {
    ids().into_iter().filter_map(exempt::tag_of).collect()
}

pub(crate) fn own_only_tags_below(top: u64) {
    // This is called once, so the value cannot be set already.
    TOP_TAG.set(top).ok();
}

/// Whether a process belongs to a command.
pub(crate) fn is_ours(pid: i32) -> bool {
    TOP_TAG.get().map_or(pid != 1, |top| {
        exempt::tag_of(pid).is_some_and(|tag| (top - (1 << 32) + 1..*top).contains(&tag))
    })
}

/// Without a PID namespace, one round can miss a process that is forking.
pub(crate) fn signal_everything(signal: i32) {
    match TOP_TAG.get() {
        None => exempt::kill(-1, signal),
        Some(_) => _ = signal_each(is_ours, signal),
    }
}

/// Every live process but the guest.
pub(super) fn sample() -> Vec<Process> {
    let mut sample: Vec<_> = ids().into_iter().filter_map(Process::read).collect();
    sample.sort_unstable_by_key(|process| process.pid);
    sample
}

/// The fields of `/proc/PID/stat`, from the third on. The name before them may hold anything.
pub(crate) struct ProcessStat(String);

impl ProcessStat {
    pub(crate) fn of(pid: i32) -> Option<Self> {
        Some(Self(read(&format!("/proc/{pid}/stat"))?.rsplit_once(") ")?.1.into()))
    }

    /// Fields are numbered as in proc(5).
    pub(crate) fn number<T: std::str::FromStr>(&self, position: usize) -> Option<T> {
        self.0.split(' ').nth(position - 3)?.parse().ok()
    }
}

impl Process {
    fn read(pid: i32) -> Option<Self> {
        let stat = ProcessStat::of(pid)?;
        let number = |position| stat.number::<u64>(position);
        // One that has been killed is about to give back all that it has.
        if number(31)? & (1 << (libc::SIGKILL - 1)) != 0 {
            return None;
        }
        if stat.0.starts_with('Z') {
            // If other threads remain, only the process's first thread has ended.
            let thread =
                numbers_in(&format!("/proc/{pid}/task")).into_iter().find(|&id| id != pid)?;
            let resident =
                read(&format!("/proc/{thread}/statm"))?.split(' ').nth(1)?.parse().ok()?;
            return Self::new(thread, &stat, resident, 0);
        }
        Self::new(pid, &stat, number(24)?, (14..=17).filter_map(number).sum())
    }

    fn new(pid: i32, stat: &ProcessStat, pages: u64, ticks: u64) -> Option<Self> {
        let cpu = Duration::from_millis(ticks * 1000 / clock_ticks_per_second());
        let resident = pages * page_size() as u64;
        Some(Self {
            pid,
            group: stat.number(5)?,
            started: stat.number(22)?,
            growth: resident,
            is_new: true,
            has_grown: false,
            mark: resident,
            tag: exempt::tag_of(pid)?,
            threads: stat.number(20)?,
            resident,
            cpu,
        })
    }

    /// `earlier` is the sample before this one.
    pub(super) fn compare_with(&mut self, earlier: &[Self]) {
        let found = earlier.binary_search_by_key(&self.pid, |process| process.pid).ok();
        if let Some(before) = found.map(|at| &earlier[at]).filter(|it| it.started == self.started) {
            self.growth = self.resident.saturating_sub(before.resident);
            self.is_new = false;
            self.has_grown = self.resident >= before.mark + CLEAR_GROWTH;
            if !self.has_grown {
                self.mark = before.mark.min(self.resident);
            }
        }
    }

    /// A new process counts pages as its own that it only shares, so its growth is at most its amount.
    pub(super) fn share(&self, amount: u64, growth: u64) -> Share {
        let Self { pid, group, tag, started, .. } = *self;
        Share { pid, group, tag, started, amount, growth: growth.min(amount) }
    }

    /// Tells the kernel how soon to kill it for want of memory. The guest comes last in any case.
    ///
    /// The one that was the last to grow stays ahead of those that hold still, since it may be growing slowly.
    pub(super) fn rank_by_growth(&self, may_lower: bool, was_last_to_grow: bool) {
        let is_suspect = self.is_new || self.has_grown || self.growth >= LEAST_GROWTH;
        if is_suspect || may_lower {
            let score = match (is_suspect, was_last_to_grow) {
                (true, _) => "1000",
                (false, true) => "600",
                (false, false) => "100",
            };
            // If this fails, the limit still holds.
            std::fs::write(format!("/proc/{}/oom_score_adj", self.pid), score).ok();
        }
    }

    /// Memory that the kernel cannot drop, with shared pages split among their users.
    pub(super) fn anonymous_share(&self) -> u64 {
        let Some(text) = read(&format!("/proc/{}/smaps_rollup", self.pid)) else {
            return self.resident;
        };
        ["Pss_Anon:", "Pss_Shmem:", "SwapPss:"]
            .iter()
            .filter_map(|key| field(&text, key))
            .sum::<u64>()
            * 1024
    }

    pub(super) fn bytes_written(&self) -> Written {
        let in_file =
            |path: String| field(&read(&path).unwrap_or_default(), "write_bytes:").unwrap_or(0);
        let pid = self.pid;
        let in_all = in_file(format!("/proc/{pid}/io"));
        if in_all == 0 {
            return Written::default();
        }
        let threads = numbers_in(&format!("/proc/{pid}/task")).into_iter();
        Written {
            own: threads.map(|thread| in_file(format!("/proc/{pid}/task/{thread}/io"))).sum(),
            in_all,
        }
    }

    /// Moves back any thread that has given itself other processors.
    pub(super) fn confine(&self, cpus: &CpuSet) {
        for thread in numbers_in(&format!("/proc/{}/task", self.pid)) {
            let strayed = sched_getaffinity(Pid::from_raw(thread)).is_ok_and(|own| {
                own != *cpus && (0..CpuSet::MAX_CPU).any(|cpu| own.is_set(cpu) && !cpus.is_set(cpu))
            });
            if strayed {
                exempt::set_affinity(thread, cpus);
            }
        }
    }
}

/// A process that has the socket with this inode open.
pub(crate) fn holder_of(inode: u64) -> Option<i32> {
    open_sockets().get(&inode).map(|(pid, _)| *pid)
}

/// Each socket that a process has open, by inode, with the last such process and its descriptor.
pub(crate) fn open_sockets() -> BTreeMap<u64, (i32, i32)> {
    let mut sockets = BTreeMap::new();
    for pid in ids() {
        for descriptor in numbers_in(&format!("/proc/{pid}/fd")) {
            sockets.extend(socket_at(pid, descriptor).map(|inode| (inode, (pid, descriptor))));
        }
    }
    sockets
}

/// The inode behind a thread's descriptor, if that is a socket.
pub(crate) fn socket_at(thread: i32, descriptor: i32) -> Option<u64> {
    let target = std::fs::read_link(format!("/proc/{thread}/fd/{descriptor}")).ok()?;
    target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

/// The bytes in files that exist only because a process holds them open, on the chosen devices.
fn nameless_files(sample: &[Process], is_counted: impl Fn(u64) -> bool) -> u64 {
    let mut found = BTreeMap::new();
    for process in sample {
        let Ok(directory) = open_child(CWD, format!("/proc/{}/fd", process.pid)) else { continue };
        for (name, _) in names(&directory).unwrap_or_default() {
            let Ok(stat) = fs::statat(&directory, &name, AtFlags::empty()) else { continue };
            if !is_counted(stat.st_dev) {
                continue;
            }
            let link = || format!("/proc/{}/fd/{}", process.pid, name.to_string_lossy());
            let is_on_fuse = kind(&stat).is_file() && is_deleted_on_fuse(&link());
            if stat.st_nlink == 0 || is_on_fuse {
                // On FUSE, the count of blocks lags while a file is being written.
                let bytes =
                    if is_on_fuse { stat.st_size as u64 } else { stat.st_blocks as u64 * 512 };
                found.insert((stat.st_dev, stat.st_ino), bytes);
            }
        }
    }
    found.values().sum()
}

/// A FUSE file system may keep a deleted file under a hidden name, so that its count of links stays 1.
fn is_deleted_on_fuse(link: &str) -> bool {
    let is_deleted = |target: PathBuf| target.to_string_lossy().ends_with(" (deleted)");
    std::fs::read_link(link).is_ok_and(is_deleted)
        && fs::statfs(link).is_ok_and(|system| is_fuse(&system))
}

/// All memory files are on one device, which a new one reveals.
fn memory_file_device() -> Option<u64> {
    Some(fs::memfd_create(c"", fs::MemfdFlags::CLOEXEC).and_then(fs::fstat).ok()?.st_dev)
}

pub(super) fn nameless_on_disk(sample: &[Process]) -> u64 {
    // An overlay has a device number of its own, so rule out memory instead of ruling in disks.
    let in_memory = [memory_file_device(), fs::stat("/dev/shm").ok().map(|stat| stat.st_dev)];
    nameless_files(sample, |device| !in_memory.contains(&Some(device)))
}

/// Memory that belongs to no process: `/dev/shm`, System V segments and memory files.
pub(super) fn shared_memory(sample: &[Process]) -> u64 {
    let shm =
        fs::statfs("/dev/shm").map_or(0, |shm| (shm.f_blocks - shm.f_bfree) * shm.f_bsize as u64);
    let segments = std::fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    let resident = |line: &str| line.split_ascii_whitespace().nth(14)?.parse::<u64>().ok();
    let memory_files = memory_file_device();
    let named = shm + segments.lines().filter_map(resident).sum::<u64>();
    // Without namespaces those are the host's, and out of our commands' reach.
    TOP_TAG.get().map_or(named, |_| 0)
        + nameless_files(sample, |device| Some(device) == memory_files)
}

/// Signals every process of a command, wherever it has moved. Returns whether there was any.
pub(crate) fn signal_tagged(tag: u64, signal: i32) -> bool {
    signal_each(|pid| exempt::tag_of(pid) == Some(tag), signal)
}

fn signal_each(is_meant: impl Fn(i32) -> bool, signal: i32) -> bool {
    let newest = || read("/proc/loadavg")?.split_ascii_whitespace().last()?.parse::<i32>().ok();
    let mut found = false;
    let mut seen = newest().unwrap_or(0);
    let mut pids = ids();
    // A process that keeps forking and exiting outruns one listing, so follow the new ids too.
    for _ in 0..64 {
        for pid in pids {
            if is_meant(pid) {
                exempt::kill(pid, signal);
                found = true;
            }
        }
        let now = newest().unwrap_or(0);
        if now == seen || signal != libc::SIGKILL {
            break;
        }
        pids = if now > seen { (seen + 1..=now).rev().collect() } else { ids() };
        seen = now;
    }
    found
}
