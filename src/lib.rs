//! A disposable, confined place for an AI agent to work: create a sandbox, run commands, collect
//! what changed, destroy it. This crate re-exports all that an application needs.
//!
//! Start from [`SandboxBuilder`]. What it creates is described under [`Sandbox`].
//!
//! ```no_run
#![doc = include_str!("../examples/quickstart.rs")]
//! ```
#![forbid(unsafe_code)]

#[cfg(all(feature = "config", any(target_os = "linux", target_os = "macos")))]
pub mod apparmor;
#[cfg(feature = "blocking")]
pub mod blocking;
#[cfg(all(feature = "config", any(target_os = "linux", target_os = "macos")))]
pub mod config;
#[cfg(feature = "conformance")]
pub mod conformance;
#[cfg(all(feature = "kit", any(target_os = "linux", target_os = "macos")))]
pub mod kit;
#[cfg(all(feature = "config", any(target_os = "linux", target_os = "macos")))]
pub mod named;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(not(target_os = "linux"))]
#[allow(unused_imports, reason = "there may be no backend")]
mod unsupported;

#[cfg(all(feature = "approval", unix))]
pub use approval::TerminalApprover;
#[cfg(feature = "approval")]
pub use approval::TerminalFilter;
#[cfg(feature = "audit")]
pub use audit::JsonlSink;
#[cfg(feature = "approval")]
#[doc(inline)]
pub use cofferdam_approval as approval;
#[cfg(feature = "audit")]
#[doc(inline)]
pub use cofferdam_audit as audit;
#[cfg(all(feature = "docker", any(target_os = "linux", target_os = "macos")))]
#[doc(inline)]
pub use cofferdam_docker::{self as docker, DockerBackend};
#[cfg(all(feature = "kubernetes-own-api", any(target_os = "linux", target_os = "macos")))]
#[doc(inline)]
pub use cofferdam_kubernetes::{self as kubernetes, KubernetesBackend};
#[cfg(all(feature = "process", target_os = "linux"))]
pub use cofferdam_process::{ProcessBackend, Tier};
pub use cofferdam_runtime::{
    Access, Action, Applied, Apply, ApplyOptions, Approval, ApprovalRequest, ApprovalScope,
    Approver, Attach, AuditPlace, AuditRecord, AuditSink, AutoBackend, Backend, BoxError, ByteSize,
    Bytes, Capacity, Captured, Cause, CauseKind, Change, ChangeKind, Changes, Child, ChildHandle,
    Command, Commit, Copying, Credential, CredentialBroker, CurrentUsage, Decision, Denial, Ending,
    Enforcement, Error, Event, EventStream, Exit, ExposeSecret, FileReader, FileType, FileUse,
    FileWriter, ForwardedPort, Gate, GitSource, History, Identity, ImageId, ImageUse, Invocation,
    Lease, LeaseRequest, Level, Limit, Limits, LineCounts, Metadata, Narrowed, Outcome, Output,
    Permit, PlatformProblem, Policy, Pool, Push, RefChange, Report, Restriction, Result, Rewound,
    RunAs, Safeguard, Sandbox, SandboxBuilder, SandboxId, SavedLayer, SecretString, Signal,
    Snapshot, Step, SyncOptions, Synced, TerminalSize, ToolUse, Transfer, Usage, Verdict, Withheld,
    WorkProgress, WorkStage, Workspace, WorkspaceSource, async_trait, backend, network,
    parse_duration, text,
};
#[cfg(feature = "tools")]
#[doc(inline)]
pub use cofferdam_tools as tools;
#[cfg(all(feature = "vm", target_os = "linux"))]
#[doc(inline)]
pub use cofferdam_vm::{self as vm, VmBackend};
#[cfg(feature = "policy")]
pub use policy::Rules;
#[cfg(not(target_os = "linux"))]
#[allow(unused_imports, reason = "there may be no backend")]
pub use unsupported::*;

/// Brokers that lend out secrets. A policy's `source` names one, which is then set up from the
/// usual variables of its provider. To set one up in code, give it to [`SandboxBuilder::broker`].
#[cfg(feature = "egress")]
pub mod credentials {
    pub use cofferdam_credentials::*;
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    pub use cofferdam_host::revoke_abandoned;
}

/// OCI images with no engine, for the process and VM backends.
#[cfg(all(feature = "images", any(target_os = "linux", target_os = "macos")))]
pub mod images {
    #[cfg(all(feature = "build", target_os = "linux"))]
    pub use cofferdam_build::{Built, ImageBuild};
    pub use cofferdam_image::store::{Image, ImageStore, Origin};
    pub use cofferdam_image::{Progress, Pull};
}

/// Rules, policy files and presets.
#[cfg(feature = "policy")]
pub mod policy {
    pub use cofferdam_policy::{Rules, RulesBuilder, Suggestion};
}

/// Serves a sandbox over any byte stream, and is an ordinary [`Sandbox`] at the other end.
#[cfg(all(feature = "remote", any(target_os = "linux", target_os = "macos")))]
pub mod remote {
    pub use cofferdam_remote::{
        Amender, Amendment, ApprovalQueue, BackgroundProcess, Listener, Registry, RemoteSandbox,
        Server, WaitingApproval,
    };
}

/// What outlives a sandbox: saved work, volumes, artifacts and saved snapshots.
#[cfg(all(feature = "storage", any(target_os = "linux", target_os = "macos")))]
pub mod storage {
    pub use cofferdam_host::open_snapshot;
    pub use cofferdam_storage::*;
    pub use cofferdam_workspace::{SavedWork, WorkState, WorkStore};
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/library.md")]
#[doc = include_str!("../docs/approval.md")]
#[doc = include_str!("../docs/configuration.md")]
#[doc = include_str!("../docs/credentials.md")]
#[doc = include_str!("../docs/docker.md")]
#[doc = include_str!("../docs/backends.md")]
#[doc = include_str!("../docs/images.md")]
#[doc = include_str!("../docs/dockerfiles.md")]
#[doc = include_str!("../docs/history.md")]
#[doc = include_str!("../docs/kit.md")]
#[doc = include_str!("../docs/tools.md")]
#[doc = include_str!("../docs/state.md")]
#[doc = include_str!("../docs/work.md")]
#[doc = include_str!("../docs/remote.md")]
#[doc = include_str!("../docs/kubernetes.md")]
#[doc = include_str!("../docs/vm.md")]
struct Guides;
