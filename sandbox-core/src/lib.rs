//! The traits that an application implements, and the values that they speak of. It uses none of our
//! other crates, and no runtime. Applications get these through the `cofferdam` crate.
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
mod autorun;
mod carried;
mod change;
mod commits;
mod credential;
pub mod encoding;
mod enforcement;
mod environment;
mod error;
mod exit;
mod files;
mod formats;
mod history;
mod identity;
mod limits;
pub mod network;
mod policy;
mod push;
pub mod settings;
pub mod text;
mod units;

pub use action::{Access, Action, Apply, FileUse, ImageUse, Invocation, RunAs, ToolUse};
pub use apply::{Applied, ApplyOptions};
pub use approval::{Approval, ApprovalRequest, ApprovalScope, Approver};
pub use async_trait::async_trait;
pub use audit::{AuditRecord, AuditSink, Outcome};
pub use change::{Change, ChangeKind, LineCounts, Withheld};
pub use commits::{Commit, RefChange};
pub use credential::{Attach, Credential, CredentialBroker, Lease, LeaseRequest};
pub use enforcement::{Enforcement, Level, Restriction, Safeguard};
pub use environment::{ImageId, SavedLayer};
pub use error::{BoxError, Error, PlatformProblem, Result};
pub use exit::{CurrentUsage, Exit, Limit, Report, Usage};
pub use files::{FileType, Metadata, Transfer};
pub use history::{AuditPlace, Cause, CauseKind, History, Rewound, Step};
pub use identity::{Identity, SandboxId};
pub use limits::{Limits, check_duration};
pub use policy::{Decision, Denial, Narrowed, Policy, Verdict, consult};
pub use push::Push;
pub use secrecy::{ExposeSecret, SecretString};
pub use units::{ByteSize, parse_duration};
