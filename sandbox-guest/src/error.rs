//! Turns system errors into failures that name what was being done.

use std::fmt::Display;
use std::io;

use cofferdam_wire::{Failure, Fault, WireError};

pub(crate) type Result<T> = std::result::Result<T, Failure>;

pub(crate) fn failure(fault: Fault, message: impl Into<String>) -> Failure {
    Failure { fault, message: message.into() }
}

pub(crate) fn bad_frame(error: WireError) -> Failure {
    failure(Fault::Other, error.to_string())
}

pub(crate) trait Context<T> {
    /// Completes the sentence "cannot ...".
    fn cannot(self, action: impl Display) -> Result<T>;

    /// Adds no context. This suits requests, where the host already knows what it asked for.
    fn bare(self) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.bare()
            .map_err(|error| failure(error.fault, format!("cannot {action}: {}", error.message)))
    }

    fn bare(self) -> Result<T> {
        self.map_err(|error| {
            let error: io::Error = error.into();
            failure(error.raw_os_error().map_or(Fault::Other, Fault::Errno), error.to_string())
        })
    }
}

/// Replaces the fault, so that the host can tell which fix to name.
pub(crate) fn with_fault(fault: Fault) -> impl Fn(Failure) -> Failure {
    move |error| Failure { fault, ..error }
}
