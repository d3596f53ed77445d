//! Named sandboxes. Each lives in a supervisor process of its own, and these commands are its clients.

mod amend;
mod approve;
mod copy;
mod exec;
mod inspect;
mod lifecycle;
mod logs;
mod status;
mod supervisor;
mod sync;

pub(crate) use amend::amend;
#[cfg(feature = "mcp")]
pub(crate) use approve::answer_approvals;
pub(crate) use approve::{ApproveCommand, approve};
use cofferdam::named::NamedSandbox;
use cofferdam::remote::RemoteSandbox;
use cofferdam::storage::Store;
use cofferdam::{Error, Result};
pub(crate) use copy::copy;
pub(crate) use exec::{ExecCommand, attach, exec};
pub(crate) use inspect::inspect;
pub(crate) use lifecycle::{CreateCommand, ForkCommand, create, fork, remove, start, stop};
pub(crate) use logs::logs;
pub(crate) use status::Status;
pub(crate) use supervisor::supervise;
pub(crate) use sync::{SyncCommand, sync};

fn open(name: &str) -> Result<NamedSandbox> {
    NamedSandbox::open(&Store::of_user()?, name)
}

pub(crate) async fn connect(name: &str) -> Result<RemoteSandbox> {
    open(name)?.connect().await
}

pub(crate) fn stopped_error(name: &str) -> Error {
    Error::Other(format!("the sandbox {name} is stopped; \"cofferdam start {name}\" starts it again, with its work").into())
}
