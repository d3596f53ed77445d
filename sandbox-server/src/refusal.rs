//! Why a request fails, in the forms that the SDKs read.

use std::io::ErrorKind;

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use cofferdam::{Error, Limit, PlatformProblem};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// It is above the 2 MiB that a command may have.
pub(crate) const LARGEST_MESSAGE: usize = 4 << 20;

pub(crate) type Answer<T> = Result<T, Refusal>;

#[derive(Debug, Clone)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn missing(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(crate) fn too_many(message: impl ToString) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    pub(crate) fn unsupported(what: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("cofferdam does not support {what}"))
    }

    /// The SDKs know a sandbox that has ended by these very words.
    pub(crate) fn not_running() -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "The sandbox was not found")
    }

    pub(crate) fn to_json(&self) -> Value {
        json!({ "code": self.status.as_u16(), "message": self.message })
    }
}

/// This is for errors from within a sandbox, whose paths are the client's own.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Expired | Error::Ended(_) => return Self::not_running(),
            Error::Invalid { .. } | Error::ProgramNotFound { .. } | Error::NotExecutable { .. } => {
                StatusCode::BAD_REQUEST
            }
            Error::Denied(_) => StatusCode::FORBIDDEN,
            Error::LimitReached(Limit::Disk) => StatusCode::INSUFFICIENT_STORAGE,
            Error::LimitReached(_)
            | Error::Platform {
                problem: PlatformProblem::QuotaFull | PlatformProblem::Throttled,
                ..
            } => StatusCode::TOO_MANY_REQUESTS,
            Error::Io { source, .. } => status_of(source.kind()),
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl From<std::io::Error> for Refusal {
    fn from(error: std::io::Error) -> Self {
        match error.downcast::<Error>() {
            Ok(own) => own.into(),
            Err(other) => Self::new(status_of(other.kind()), other),
        }
    }
}

fn status_of(kind: ErrorKind) -> StatusCode {
    match kind {
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => StatusCode::FORBIDDEN,
        ErrorKind::StorageFull | ErrorKind::FileTooLarge => StatusCode::INSUFFICIENT_STORAGE,
        _ => StatusCode::BAD_REQUEST,
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, Json(self.to_json())).into_response()
    }
}

/// An empty body stands for an object with nothing in it.
pub(crate) async fn read_json<T: DeserializeOwned>(body: Body) -> Answer<T> {
    let too_large =
        |_| Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "the request exceeds 4 MiB, or is cut off");
    let bytes = axum::body::to_bytes(body, LARGEST_MESSAGE).await.map_err(too_large)?;
    parse_json(if bytes.is_empty() { b"{}" } else { &bytes })
}

pub(crate) fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Answer<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| Refusal::invalid(format!("the request is wrong: {error}")))
}
