//! The traits, value types, builder and gate of cofferdam. No OS code, and none of our other crates.
//!
//! Applications use the `cofferdam` crate, which re-exports all of this. A backend supplies a
//! [`Sandbox`]; [`SandboxBuilder`] wraps it so that every [`Action`] passes the [`Gate`].
//!
//! ```
//! use cofferdam_core::{Action, Decision, Policy, Verdict};
//!
//! struct NoApply;
//!
//! impl Policy for NoApply {
//!     fn decide(&self, action: &Action) -> Decision {
//!         match action {
//!             Action::Apply(_) => Decision::deny("no-apply").because("this task only reviews"),
//!             _ => Decision::allow("default"),
//!         }
//!     }
//! }
//!
//! assert_eq!(NoApply.decide(&Action::run("ls", ["-l"])).verdict(), Verdict::Allow);
//! ```
#![forbid(unsafe_code)]

mod action;
mod apply;
mod approval;
mod audit;
mod auto;
pub mod backend;
mod builder;
mod capacity;
mod changes;
mod child;
mod command;
mod commits;
mod credential;
#[doc(hidden)]
pub mod encoding;
mod ending;
mod enforcement;
mod environment;
mod error;
mod events;
mod exit;
mod file_streams;
mod files;
mod forward;
mod gate;
mod identity;
mod limits;
pub mod network;
mod output;
mod policy;
mod pool;
mod progress;
#[doc(hidden)]
pub mod remote;
mod sandbox;
mod snapshot;
pub mod text;
mod units;
mod volume;
mod workspace;

pub use action::{Access, Action, Apply, FileUse, ImageUse, Invocation, RunAs, ToolUse};
pub use apply::{Applied, ApplyOptions};
pub use approval::{Approval, ApprovalRequest, ApprovalScope, Approver};
pub use async_trait::async_trait;
pub use audit::{AuditRecord, AuditSink, Outcome};
pub use auto::AutoBackend;
pub use backend::Backend;
pub use builder::SandboxBuilder;
pub use bytes::Bytes;
pub use capacity::Capacity;
pub use changes::{Change, ChangeKind, Changes, LineCounts, Withheld};
pub use child::{Child, ChildHandle, Event};
pub use command::{Command, Signal, TerminalSize};
pub use commits::{Commit, RefChange};
pub use credential::{Attach, Credential, CredentialBroker, Lease, LeaseRequest};
pub use ending::Ending;
pub use enforcement::{Enforcement, Level, Restriction, Safeguard};
pub use environment::{ImageId, SavedLayer, SnapshotOptions};
pub use error::{BoxError, Error, PlatformProblem, Result};
pub use events::EventStream;
pub use exit::{CurrentUsage, Exit, Limit, Report, Usage};
pub use file_streams::{FileReader, FileWriter};
pub use files::{FileType, Metadata, Transfer};
pub use forward::ForwardedPort;
pub use gate::{Gate, Permit};
pub use identity::{Identity, SandboxId};
pub use limits::Limits;
pub use output::{Captured, Output};
pub use policy::{Decision, Denial, Narrowed, Policy, Verdict};
pub use pool::Pool;
pub use progress::{WorkProgress, WorkStage};
pub use sandbox::Sandbox;
pub use secrecy::{ExposeSecret, SecretString};
pub use snapshot::Snapshot;
pub use units::{ByteSize, parse_duration};
pub use workspace::{GitSource, Workspace, WorkspaceSource};
