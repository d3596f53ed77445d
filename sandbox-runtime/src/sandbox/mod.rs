//! The sandbox itself.

mod copying;
mod files;
mod info;
mod operation;

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
pub(crate) use copying::begin_fork;
pub use copying::{CopyOptions, Copying, Forker};
pub use info::Info;
pub use operation::{FileAnswer, FileOperation};

use crate::{
    Change, Changes, Child, Command, CurrentUsage, Ending, Enforcement, EventStream, ForwardedPort,
    Gate, History, Identity, ImageId, Limits, Output, Report, Result, Rewound, SandboxId,
    SavedLayer, Snapshot, SyncOptions, Synced,
};

/// The part of a [`Sandbox`] that only its backend and the gate deal with.
#[async_trait]
pub trait Plumbing: Send + Sync {
    /// The facts behind `enforcement` and its like.
    fn info(&self) -> &Info;

    /// Carries out an operation on an absolute path. It is behind `read` and its like.
    async fn file(&self, path: &Path, operation: FileOperation) -> Result<FileAnswer>;

    /// Records the workspace, and perhaps the home and the system layer. It is behind `snapshot`.
    async fn take_snapshot(&self, options: CopyOptions) -> Result<Snapshot>;

    /// Is behind `save_system_layer`. A file that keeps the secrets is only for a later start of the same
    /// sandbox.
    async fn write_system_layer(&self, file: &Path, keeps_secrets: bool) -> Result<SavedLayer>;
}

/// A disposable place to work. Dropping it, or the death of this process, ends it.
///
/// Relative paths start from the workspace. Any number of calls may run at once, and dropping a
/// future abandons that call and leaves the sandbox usable.
#[async_trait]
pub trait Sandbox: Plumbing {
    /// Starts a command, to stream its output or to let it run in the background.
    async fn spawn(&self, command: Command) -> Result<Child>;

    /// Runs a command to its end, and captures its output.
    ///
    /// It ends when its first process does; what that leaves behind lives on with the sandbox.
    async fn exec(&self, command: Command) -> Result<Output> {
        let is_left_open = command.has_input() && command.input.is_none();
        let child = self.spawn(command).await?;
        if is_left_open {
            child.handle().close_stdin();
        }
        child.wait_with_output().await
    }

    /// Copies out what has changed in the workspace, to show, save or apply.
    async fn changes(&self) -> Result<Changes>;

    /// Works like [`changes`](Self::changes), and is quicker beside many new files that git ignores. Those are
    /// listed, but may not have been copied, and selecting one is then an error.
    async fn changes_without_ignored(&self) -> Result<Changes> {
        self.changes().await
    }

    /// Lists what has changed, withheld or not, without copying its content.
    async fn changed_files(&self) -> Result<Vec<Change>>;

    /// Lays a file from [`save_system_layer`](#method.save_system_layer) over the system. It must come from a sandbox of the same
    /// [`image`](#method.image), and the policy must grant root.
    async fn load_system_layer(&self, file: &Path) -> Result<()>;

    /// Puts the workspace back as it was at a snapshot of this sandbox, or of another that started
    /// from the same directory. Processes, and files outside the workspace, stay as they are. If the
    /// future is dropped, the workspace may be between the two states; restoring again mends that.
    async fn restore(&self, snapshot: &Snapshot) -> Result<()>;

    /// Lists the steps of the work. A step is made by itself when a command has changed files, or a shell that a
    /// command has started has. It holds `.git`, and no file that git ignores.
    async fn history(&self) -> Result<History>;

    /// What one step has changed, to show. These changes cannot be applied.
    async fn changes_in(&self, step: u64) -> Result<Changes>;

    /// Puts the files back as they were at a step, where 0 is the base. That is a step itself, so the later
    /// ones stay. Processes run on, and ignored files stay as they are.
    async fn rewind(&self, step: u64) -> Result<Rewound>;

    /// Takes what one step has changed out of the work tree, and keeps the later changes. A
    /// [conflict](crate::Error::RevertConflict) changes nothing.
    async fn revert(&self, step: u64) -> Result<Rewound>;

    /// Brings in the files and commits that the user's directory has got since the start or the last
    /// sync, and merges them with the sandbox's own. Commands may run meanwhile, and their file watchers
    /// wake. A [conflict](crate::Error::SyncConflict) changes nothing.
    async fn sync(&self, options: &SyncOptions) -> Result<Synced>;

    /// Whether the user's directory has changed since the last [`sync`](Self::sync) looked at it. This
    /// reads no file, and is true before the first sync.
    async fn needs_sync(&self) -> Result<bool>;

    /// Carries on with saved work: its files and commits become this sandbox's own changes. Call it
    /// before the first command, on a sandbox of the directory that the work started on.
    ///
    /// What the user has changed since is in sight, except in the files that the work changes too.
    /// A later apply merges those, or names the conflict. Returns the paths that could not be put back.
    async fn resume_work(&self, work: &Changes) -> Result<Vec<PathBuf>>;

    /// Moves the end of the lifetime later, as far as the policy's own limit permits.
    async fn extend_lifetime(&self, by: Duration) -> Result<()>;

    /// Lets the host's programs reach a TCP port on the sandbox's loopback, at `127.0.0.1:host_port`.
    /// With 0, a free port is picked. Any user of the host can connect to it.
    async fn forward_port(&self, port: u16, host_port: u16) -> Result<ForwardedPort>;

    /// Stops all use of a credential at once and for good, and has its provider revoke its leases.
    async fn revoke(&self, credential: &str) -> Result<()>;

    /// What the sandbox has used so far.
    async fn report(&self) -> Result<Report>;

    /// What the sandbox is using now.
    async fn current_usage(&self) -> Result<CurrentUsage>;

    /// How much of the lifetime is left. Absent if there is no limit.
    fn time_remaining(&self) -> Option<Duration>;

    /// Ends every lease and every process. Processes get SIGTERM, and five seconds before SIGKILL.
    /// Files can still be read and changes collected, until the sandbox is destroyed or dropped.
    async fn stop(&self) -> Result<Report>;

    /// Ends every process and removes every trace, but for work that the caller asked to have saved.
    /// Calling it again returns the same report.
    async fn destroy(&self) -> Result<Report>;
}

impl dyn Sandbox + '_ {
    /// The sandbox's id.
    pub fn id(&self) -> SandboxId {
        self.identity().sandbox()
    }

    /// The id of its work in the store, if that is saved. It is the sandbox's own id, unless the sandbox
    /// goes on with earlier work.
    pub fn work_id(&self) -> Option<&str> {
        self.info().work_id.as_deref()
    }

    /// The sandbox, agent and task.
    pub fn identity(&self) -> &Identity {
        self.info().spec.identity()
    }

    /// The gate, for putting the application's own actions under the sandbox's policy.
    pub fn gate(&self) -> &Gate {
        self.info().spec.gate()
    }

    /// The name of the backend that made it.
    pub fn backend(&self) -> &str {
        &self.info().spec.backend
    }

    /// The image that it was made from, if the backend knows one.
    pub fn image(&self) -> Option<&ImageId> {
        self.info().image.as_ref()
    }

    /// Whether it has a system layer, and can run commands as root when the policy agrees.
    pub fn has_root(&self) -> bool {
        self.info().has_root
    }

    /// Where the workspace is, inside.
    pub fn workspace(&self) -> &Path {
        self.info().spec.workspace().path()
    }

    /// The user's directory behind the workspace. An empty workspace and a git URL have none.
    pub fn host_directory(&self) -> Option<&Path> {
        self.info().host_directory.as_deref()
    }

    /// Whether the workspace is the user's directory itself, so that there is nothing to apply.
    pub fn writes_to_the_host(&self) -> bool {
        matches!(self.info().spec.workspace().source(), crate::WorkspaceSource::ReadWrite(_))
    }

    /// The limits in force.
    pub fn limits(&self) -> &Limits {
        self.info().spec.limits()
    }

    /// How firmly each restriction holds, and by what.
    pub fn enforcement(&self) -> &Enforcement {
        &self.info().enforcement
    }

    /// The workspace's paths that are hidden, or that had a credential taken out.
    pub fn hidden(&self) -> &[PathBuf] {
        &self.info().hidden
    }

    /// What else a user should know about this sandbox, one sentence each.
    pub fn notes(&self) -> &[String] {
        &self.info().notes
    }

    /// What has ended the sandbox, if it has ended.
    pub fn ending(&self) -> Option<Ending> {
        self.info().end.get()
    }

    /// Waits until the sandbox has ended. Waiting does not keep it from being idle.
    pub async fn ended(&self) -> Ending {
        self.info().end.wait().await
    }

    /// Every action from now on, until the sandbox ends. The programs that commands start are among
    /// them only if there is a policy or an audit sink.
    pub async fn events(&self) -> Result<EventStream> {
        self.gate().events().await
    }

    /// Writes what root has changed in the system to a host file, as an uncompressed OCI layer. It
    /// works until the sandbox is destroyed.
    pub async fn save_system_layer(&self, file: &Path) -> Result<SavedLayer> {
        self.write_system_layer(file, false).await
    }
}

impl fmt::Debug for dyn Sandbox + '_ {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Sandbox").field("identity", self.identity()).finish_non_exhaustive()
    }
}
