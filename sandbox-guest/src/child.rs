//! A child that must not outlive the host.

use std::os::fd::OwnedFd;
use std::time::Duration;

use cofferdam_wire::Fault;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, getppid, pidfd_open};

use crate::channel;
use crate::error::{Context, Result, failure};
use crate::sys::{exempt, process, signals};

/// Dropping this value kills and reaps the process.
pub(crate) struct Child(pub(crate) i32);

impl Child {
    /// Returns when it has ended, the host has gone, or we are told to stop.
    pub(crate) fn wait_for_the_end(&self) -> Result<()> {
        self.wait(PollFlags::empty(), None).map(drop)
    }

    /// Returns whether the host has sent something, before the end and within this time.
    pub(crate) fn wait_for_input(&self, patience: Duration) -> Result<bool> {
        Ok(self.wait(PollFlags::IN, Some(patience))? == PollFlags::IN)
    }

    /// Waits for the end, or for these further events on the channel. Returns the channel's events.
    fn wait(&self, events: PollFlags, timeout: Option<Duration>) -> Result<PollFlags> {
        let watch =
            |pid: Option<Pid>| -> Option<OwnedFd> { pidfd_open(pid?, PidfdFlags::empty()).ok() };
        let guest = watch(Pid::from_raw(self.0));
        let guest = guest.ok_or_else(|| failure(Fault::Other, "cannot watch the guest"))?;
        // A fork of the host can hold the channel open after the host itself has died.
        let host = watch(getppid());
        let stop = signals::watch(&[libc::SIGTERM, libc::SIGINT, libc::SIGHUP]).bare()?;

        let channel = PollFd::from_borrowed_fd(channel::descriptor(), events | PollFlags::RDHUP);
        let mut ends = vec![channel];
        ends.extend(
            [&guest, &stop].into_iter().chain(&host).map(|fd| PollFd::new(fd, PollFlags::IN)),
        );
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        rustix::io::retry_on_intr(|| poll(&mut ends, timeout.as_ref()))
            .cannot("wait for the guest")?;
        Ok(ends[0].revents())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        exempt::kill(self.0, libc::SIGKILL);
        // The process may have been reaped already.
        process::reap(self.0).ok();
    }
}
