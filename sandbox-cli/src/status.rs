//! Exit statuses.

use cofferdam::{Error, Exit};

pub(crate) const REJECTED: u8 = 1;
pub(crate) const INCOMPLETE: u8 = 2;
const LIMIT_REACHED: u8 = 123;
const TIMED_OUT: u8 = 124;
pub(crate) const FAILED: u8 = 125;
const NOT_ALLOWED: u8 = 126;
const NOT_FOUND: u8 = 127;

pub(crate) fn of_exit(exit: &Exit) -> u8 {
    match exit.signal() {
        _ if exit.timed_out() => TIMED_OUT,
        Some(signal) => of_signal(signal),
        None if exit.code() == Some(0) && exit.limit().is_some() => LIMIT_REACHED,
        None => exit.code().map_or(FAILED, |code| code as u8),
    }
}

pub(crate) fn of_signal(signal: i32) -> u8 {
    128u8.saturating_add(signal as u8)
}

pub(crate) fn of_error(error: &Error) -> u8 {
    match error {
        Error::ProgramNotFound { .. } => NOT_FOUND,
        Error::NotExecutable { .. } | Error::Denied(_) => NOT_ALLOWED,
        Error::Expired => TIMED_OUT,
        _ => FAILED,
    }
}

/// For a command that goes on after a failure, as with the next of several names.
#[derive(Default)]
pub(crate) struct Failures {
    pub(crate) status: u8,
}

impl Failures {
    pub(crate) fn note(&mut self, outcome: cofferdam::Result<()>) {
        if let Err(error) = outcome {
            crate::output::say(error);
            self.status = FAILED;
        }
    }
}
