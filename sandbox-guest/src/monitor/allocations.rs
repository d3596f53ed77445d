//! `fallocate` takes any amount of room at once, so sampling comes too late for it. Each call asks first.

use std::time::{Duration, Instant};

use super::processes::read;
use crate::sys::seccomp::Call;

/// No allocation takes longer than this.
const LONGEST_CALL: Duration = Duration::from_secs(10);

/// The calls that were let through, and whose room the file system may not show yet.
#[derive(Default)]
pub(super) struct Allocations(Vec<(i32, u64, Instant)>);

impl Allocations {
    pub(super) fn add(&mut self, call: &Call, bytes: u64) {
        self.0
            .retain(|(thread, _, since)| *thread != call.thread && since.elapsed() < LONGEST_CALL);
        self.0.push((call.thread, bytes, Instant::now()));
    }

    /// The bytes that other threads than the caller's may still be allocating.
    pub(super) fn under_way(&mut self, call: &Call) -> u64 {
        self.0.retain(|(thread, _, since)| {
            *thread != call.thread && since.elapsed() < LONGEST_CALL && may_be_allocating(*thread)
        });
        self.0.iter().map(|(_, bytes, _)| bytes).sum()
    }
}

fn may_be_allocating(thread: i32) -> bool {
    let Some(state) = read(&format!("/proc/{thread}/syscall")) else { return false };
    let first_word = state.split_whitespace().next().unwrap_or_default();
    first_word == "running" || first_word.parse() == Ok(libc::SYS_fallocate)
}
