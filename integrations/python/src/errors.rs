//! Turns the library's errors into the exceptions of `cofferdam._errors`.

use std::io::ErrorKind;
use std::path::PathBuf;

use cofferdam::Error;
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::import_exception;
use pyo3::prelude::*;

import_exception!(cofferdam._errors, SandboxError);
import_exception!(cofferdam._errors, AuditError);
import_exception!(cofferdam._errors, ConflictError);
import_exception!(cofferdam._errors, DeniedError);
import_exception!(cofferdam._errors, EndedError);
import_exception!(cofferdam._errors, LimitError);
import_exception!(cofferdam._errors, SyncConflictError);
import_exception!(cofferdam._errors, UnavailableError);

pub(crate) fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Invalid { .. } | Error::Workspace { .. } => PyValueError::new_err(message),
        Error::Io { action, path, source } => {
            let number = source.raw_os_error().unwrap_or_else(|| errno_of(source.kind()));
            os_error(number, format!("cannot {action}: {source}"), path)
        }
        Error::ProgramNotFound { program, reason } => os_error(libc::ENOENT, reason, program),
        Error::NotExecutable { program, reason } => os_error(libc::EACCES, reason, program),
        Error::Denied(denial) => DeniedError::new_err((message, denial.rule, denial.reason)),
        Error::Conflict { paths } | Error::RevertConflict { paths } => {
            ConflictError::new_err((message, paths))
        }
        Error::SyncConflict { paths } => SyncConflictError::new_err((message, paths)),
        Error::LimitReached(_) | Error::TooLargeToCopy { .. } => LimitError::new_err(message),
        Error::Audit(_) => AuditError::new_err(message),
        Error::Expired | Error::Ended(_) | Error::Protocol(_) => EndedError::new_err(message),
        Error::Unavailable { .. } | Error::Unenforceable { .. } | Error::Platform { .. } => {
            UnavailableError::new_err(message)
        }
        _ => SandboxError::new_err(message),
    }
}

/// Python picks the subclass, such as `FileNotFoundError`, by the number.
fn os_error(number: i32, message: String, path: PathBuf) -> PyErr {
    PyOSError::new_err((number, message, path.into_os_string()))
}

/// An error from a sandbox has only a kind, because its numbers need not be this host's.
fn errno_of(kind: ErrorKind) -> i32 {
    const HIGHEST: i32 = 133;
    let has_kind = |number: &i32| std::io::Error::from_raw_os_error(*number).kind() == kind;
    // The kinds of these are shared by several numbers.
    [libc::EACCES, libc::EIO].into_iter().chain(1..=HIGHEST).find(has_kind).unwrap_or(libc::EIO)
}
