//! Answers the system calls that the filter has trapped.

use cofferdam_wire::Event;

use super::Server;
use crate::landlock_tier::{attributes, targets, terminals};
use crate::seccomp::{exec, rename, set_id, stop};
use crate::sys::seccomp::{Answer, Call};

/// Why a call was trapped.
#[derive(Clone, Copy)]
enum Trap {
    /// The host decides on the program.
    Exec,
    /// We make and connect all sockets.
    Socket,
    /// On the Landlock tier, the other end of a terminal is opened by us.
    Terminal,
    /// Space that is reserved at once could pass the disk limit unseen.
    Allocation,
    /// Landlock does not guard a file's attributes.
    Attributes,
    /// A program may be stopping its own job.
    Stop(i32),
    /// With no namespaces, a call that names a process could reach the host's.
    Target,
    /// A connection goes to the gateway.
    Connect,
    /// No file on the host may become set-id.
    SetId,
    /// An overlay cannot rename every directory by itself.
    Rename,
}

impl Server {
    fn trap_of(&self, call: &Call) -> Trap {
        let is_landlock_tier = self.writable.is_some();
        if let Some(signal) = stop::signal_of(call) {
            return Trap::Stop(signal);
        }
        match call.number {
            number if self.execs.is_some() && exec::CALLS.contains(&number) => Trap::Exec,
            _ if self.network.as_ref().is_some_and(|network| network.handles(call)) => Trap::Socket,
            libc::SYS_ioctl => Trap::Terminal,
            libc::SYS_fallocate => Trap::Allocation,
            number if is_landlock_tier && attributes::CALLS.contains(&number) => Trap::Attributes,
            _ if is_landlock_tier => Trap::Target,
            libc::SYS_connect => Trap::Connect,
            number if set_id::CALLS.contains(&number) => Trap::SetId,
            _ => Trap::Rename,
        }
    }

    pub(super) fn answer_calls(&mut self) {
        if let Some(execs) = &mut self.execs {
            execs.report_ended_shells(&mut self.outbox);
        }
        for call in std::mem::take(&mut self.calls) {
            self.answer_call(call);
        }
        let Some(listener) = &self.listener else { return };
        if let Some(network) = &mut self.network {
            network.review_sockets(listener, &mut self.outbox, &mut self.buffer);
        }
        if let Some(execs) = &mut self.execs {
            execs.review(listener, &mut self.commands, &mut self.outbox);
        }
    }

    fn answer_call(&mut self, call: Call) {
        let Some(listener) = &self.listener else { return };
        let has_real_ids = self.system.as_ref().is_some_and(|system| system.has_real_ids);
        let answer = match (self.trap_of(&call), &mut self.execs, &mut self.network, &self.writable)
        {
            // These three may answer later.
            (Trap::Exec, Some(execs), ..) => {
                return execs.hold(call, listener, &self.commands, &mut self.outbox);
            }
            (Trap::Socket, _, Some(network), _) => {
                return network.serve_socket_call(call, listener, &mut self.buffer);
            }
            (Trap::Terminal, ..) => return terminals::open_peer(call, listener),

            (Trap::Allocation, ..) => self.commands.monitor.disks.judge_allocation(&call),
            (Trap::Attributes, .., Some(writable)) => {
                Answer::Return(attributes::perform(&call, writable))
            }
            (Trap::Stop(signal), ..) => match self.commands.job_stopped_by(&call, signal) {
                Some((stream, group)) => {
                    self.outbox.event(stream, &Event::Suspended);
                    return listener.answer_and_stop(call, group);
                }
                None if self.writable.is_some() && call.arguments[0] as i32 != 0 => {
                    targets::judge(&call)
                }
                None => Answer::Continue,
            },
            (Trap::Target, ..) => targets::judge(&call),
            (Trap::Connect, _, Some(network), _) => network.redirect(&call, listener),
            (Trap::SetId, ..) => Answer::Return(set_id::perform(&call)),
            (Trap::Rename, ..) => rename::emulate(&call, has_real_ids),
            _ => Answer::Return(Err(rustix::io::Errno::NOSYS)),
        };
        listener.answer(call, answer);
    }
}
