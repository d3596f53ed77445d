//! Snapshots and forks, which can take the environment along.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::Sandbox;
use crate::{Error, Result, Snapshot};

type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// What a snapshot or a fork is to have. This is for backends.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct CopyOptions {
    /// Whether it has the home and the system layer too.
    pub includes_environment: bool,
    /// Whether that environment has `/tmp` too.
    #[serde(default)]
    pub includes_tmp: bool,
    /// The step whose files it has, in place of the present ones.
    pub step: Option<u64>,
}

/// Makes the forks of a sandbox.
#[async_trait]
pub trait Forker: Send + Sync {
    /// Creates a fork, with the parent's workspace and perhaps its environment.
    async fn fork(&self, parent: &dyn Sandbox, options: CopyOptions) -> Result<Box<dyn Sandbox>>;
}

impl fmt::Debug for dyn Forker {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Forker")
    }
}

/// The future of a snapshot or a fork. By default, that has only the workspace.
#[must_use = "nothing happens until it is awaited"]
pub struct Copying<'a, T> {
    sandbox: &'a dyn Sandbox,
    options: CopyOptions,
    begin: fn(&'a dyn Sandbox, CopyOptions) -> Pending<'a, T>,
    pending: Option<Pending<'a, T>>,
}

impl<T> Copying<'_, T> {
    /// Whether to take the home directory and what root has changed in the system too. A file that holds a
    /// secret, a placeholder or the gateway's certificate is left out.
    pub fn include_environment(mut self, include: bool) -> Self {
        self.options.includes_environment = include;
        self
    }

    /// Takes the files as they were at this [step](Sandbox::history), beside the newest ignored ones.
    pub fn at_step(mut self, step: u64) -> Self {
        self.options.step = Some(step);
        self
    }
}

impl<T> Future for Copying<'_, T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { sandbox, options, begin, pending } = self.get_mut();
        pending.get_or_insert_with(|| begin(*sandbox, *options)).as_mut().poll(context)
    }
}

impl<T> fmt::Debug for Copying<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Copying").finish_non_exhaustive()
    }
}

impl dyn Sandbox + '_ {
    /// Records the workspace as it is now. Commands run on meanwhile, so let those that write end first.
    pub fn snapshot(&self) -> Copying<'_, Snapshot> {
        Copying {
            sandbox: self,
            options: CopyOptions::default(),
            begin: begin_snapshot,
            pending: None,
        }
    }

    /// Creates another sandbox from the same builder, with the workspace as it is now and the policy now in
    /// force. It shares no later write, process, approval or lease, its volumes are read-only, and it has a
    /// home and a whole lifetime of its own.
    pub fn fork(&self) -> Copying<'_, Box<dyn Sandbox>> {
        Copying { sandbox: self, options: CopyOptions::default(), begin: begin_fork, pending: None }
    }
}

fn begin_snapshot(sandbox: &dyn Sandbox, options: CopyOptions) -> Pending<'_, Snapshot> {
    sandbox.take_snapshot(options)
}

pub(crate) fn begin_fork(
    parent: &dyn Sandbox,
    options: CopyOptions,
) -> Pending<'_, Box<dyn Sandbox>> {
    Box::pin(async move {
        let unfinished = || {
            Error::invalid("request", "a sandbox can be forked once its builder has returned it")
        };
        parent.info().forker.as_ref().ok_or_else(unfinished)?.fork(parent, options).await
    })
}
