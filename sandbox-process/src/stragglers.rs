//! Ends the commands of a Landlock sandbox whose supervisor was killed. No namespace ends them with it.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cofferdam_host::wire::landlock_tier::tags;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// One listing can miss a process that is forking.
const MOST_ROUNDS: usize = 200;
const EXIT_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// Kills what has the tags and the owner of this scratch directory. Returns whether there was any.
pub(crate) fn end(scratch: &Path) -> bool {
    let name = scratch.file_name().and_then(|name| name.to_str());
    let sandbox = name.and_then(|name| u64::from_str_radix(name.split('-').nth(1)?, 16).ok());
    let Some((sandbox, owner)) = sandbox.zip(scratch.symlink_metadata().ok()) else { return false };
    let kill_all = || {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids =
            entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
        let is_meant = |pid: &Pid| belongs(*pid, sandbox, owner.uid()) == Some(true);
        // Asked again once it is held, in case its id has passed to another.
        let held = pids
            .filter(is_meant)
            .filter_map(|pid| pidfd_open(pid, PidfdFlags::empty()).ok().filter(|_| is_meant(&pid)));
        let killed: Vec<_> = held
            .filter(|process| {
                !has_ended(process, &Timespec::default())
                    && pidfd_send_signal(process, Signal::KILL).is_ok()
            })
            .collect();
        for process in killed.iter() {
            has_ended(process, &EXIT_TIMEOUT);
        }
        !killed.is_empty()
    };
    (0..MOST_ROUNDS).take_while(|_| kill_all()).count() > 0
}

fn has_ended(process: &OwnedFd, within: &Timespec) -> bool {
    poll(&mut [PollFd::new(process, PollFlags::IN)], Some(within)) == Ok(1)
}

/// Anybody can name a directory after another's sandbox, so the user counts too.
fn belongs(pid: Pid, sandbox: u64, user: u32) -> Option<bool> {
    let read = |file| fs::read(format!("/proc/{}/{file}", pid.as_raw_nonzero())).ok();
    let number = |text: &[u8], key: &str, nth| {
        let text = String::from_utf8_lossy(text);
        let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
        rest.split_whitespace().nth(nth)?.parse::<u64>().ok()
    };
    let limits = read("limits")?;
    let is_tagged = ["Max file locks", "Max resident set"]
        .iter()
        .any(|limit| number(&limits, limit, 1).is_some_and(|tag| tags(sandbox).contains(&tag)));
    Some(is_tagged && number(&read("status")?, "Uid:", 0)? == u64::from(user))
}
