//! Why something was not carried, in a form that an HTTP client can be told.

use std::fmt::Display;

use cofferdam_runtime::Error;
use cofferdam_runtime::text::printable;
use hyper::StatusCode;

use crate::meter::RATE_RULE;

#[derive(Debug, Clone)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: printable(message.to_string()) }
    }

    /// The fault is the server's, or that of the way there.
    pub(crate) fn upstream(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, message)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match &error {
            Error::Denied(denial) if denial.rule == RATE_RULE => {
                Self::new(StatusCode::TOO_MANY_REQUESTS, error)
            }
            Error::Denied(_) => Self::new(StatusCode::FORBIDDEN, error),
            _ => Self::upstream(error),
        }
    }
}

/// An error with all of its causes.
pub(crate) fn explain(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {}", explain(cause)))
}
