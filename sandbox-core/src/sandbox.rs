//! The sandbox itself.

use std::fmt;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;

use crate::backend::{Files, Info};
use crate::{
    Change, Changes, Child, Command, CurrentUsage, Ending, Enforcement, Error, EventStream,
    FileReader, FileType, FileWriter, ForwardedPort, Gate, Identity, ImageId, Limits, Metadata,
    Output, Report, Result, SandboxId, SavedLayer, Snapshot, SnapshotOptions, Transfer,
};

/// The most that [`read`](trait.Sandbox.html#method.read) holds in memory.
const LARGEST_READ: u64 = 256 << 20;

/// A disposable place to work. Dropping it, or the death of this process, ends it.
///
/// Relative paths start from the workspace. Any number of calls may run at once, and dropping a
/// future abandons that call and leaves the sandbox usable.
#[async_trait]
pub trait Sandbox: Send + Sync {
    /// The facts behind [`enforcement`](#method.enforcement) and its like. This is for backends.
    fn info(&self) -> &Info;

    /// The operations behind [`read`](#method.read) and its like. This is for backends.
    fn files(&self) -> &dyn Files;

    /// Starts a command, to stream its output or to let it run in the background.
    async fn spawn(&self, command: Command) -> Result<Child>;

    /// The target of each link on the way to a command's program, for the policy. This is for
    /// backends.
    async fn aliases(&self, _command: &Command) -> Result<Vec<PathBuf>> {
        Ok(Vec::new())
    }

    /// Starts the lifetime anew, for a [`Pool`](crate::Pool), or fails if it has ended. This is for
    /// backends.
    async fn restart_lifetime(&self) -> Result<()> {
        self.report().await.map(drop)
    }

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

    /// Lists what has changed, withheld or not, without copying its content.
    async fn changed_files(&self) -> Result<Vec<Change>> {
        Ok(self.changes().await?.all.to_vec())
    }

    /// Records the workspace as it is now. Commands run on meanwhile, so let those that write end first.
    async fn snapshot(&self) -> Result<Snapshot> {
        Err(self.info().lacks("snapshots"))
    }

    /// Works like [`snapshot`](Self::snapshot), and can take the home and the system layer too. A new
    /// sandbox that starts from the snapshot gets those, and needs the same image if root has changed
    /// anything.
    async fn snapshot_with(&self, options: SnapshotOptions) -> Result<Snapshot> {
        if options.includes_environment() {
            return Err(self.info().lacks("snapshots of an environment"));
        }
        self.snapshot().await
    }

    /// Gives a new sandbox the home and the system layer of a snapshot. This is for backends.
    #[doc(hidden)]
    async fn restore_environment(&self, _snapshot: &Snapshot) -> Result<()> {
        Err(self.info().lacks("snapshots of an environment"))
    }

    /// Writes what root has changed in the system to a host file, as an uncompressed OCI layer. It
    /// works until the sandbox is destroyed.
    async fn save_system_layer(&self, _file: &Path) -> Result<SavedLayer> {
        Err(self.info().lacks("system layer"))
    }

    /// Lays such a file over the system. It must come from a sandbox of the same
    /// [`image`](#method.image), and the policy must grant root.
    async fn load_system_layer(&self, _file: &Path) -> Result<()> {
        Err(self.info().lacks("system layer"))
    }

    /// Puts the workspace back as it was at a snapshot of this sandbox, or of another that started
    /// from the same directory. Processes, and files outside the workspace, stay as they are. If the
    /// future is dropped, the workspace may be between the two states; restoring again mends that.
    async fn restore(&self, _snapshot: &Snapshot) -> Result<()> {
        Err(self.info().lacks("snapshots"))
    }

    /// Carries on with saved work: its files and commits become this sandbox's own changes. Call it
    /// before the first command, on a sandbox of the directory that the work started on.
    ///
    /// What the user has changed since is in sight, except in the files that the work changes too.
    /// A later apply merges those, or names the conflict. Returns the paths that could not be put back.
    async fn resume_work(&self, _work: &Changes) -> Result<Vec<PathBuf>> {
        Err(self.info().lacks("way to resume saved work"))
    }

    /// Creates another sandbox from the same builder, with the workspace as it is now and the policy
    /// now in force. It shares no later write, process, approval or lease, its volumes are read-only,
    /// and it has a whole lifetime of its own. Backends need not implement this.
    async fn fork(&self) -> Result<Box<dyn Sandbox>> {
        Err(self.info().lacks("forks"))
    }

    /// Works like [`fork`](Self::fork), and can take the home and the system layer along. Backends
    /// need not implement this.
    async fn fork_with(&self, options: SnapshotOptions) -> Result<Box<dyn Sandbox>> {
        if options.includes_environment() {
            return Err(self.info().lacks("forks of an environment"));
        }
        self.fork().await
    }

    /// Moves the end of the lifetime later, as far as the policy's own limit permits.
    async fn extend_lifetime(&self, _by: Duration) -> Result<()> {
        Err(self.info().lacks("extension of a lifetime"))
    }

    /// Lets the host's programs reach a TCP port on the sandbox's loopback, at `127.0.0.1:host_port`.
    /// With 0, a free port is picked. Any user of the host can connect to it.
    async fn forward_port(&self, _port: u16, _host_port: u16) -> Result<ForwardedPort> {
        Err(self.info().lacks("forwarding of ports"))
    }

    /// Stops all use of a credential at once and for good, and has its provider revoke its leases.
    async fn revoke(&self, credential: &str) -> Result<()> {
        Err(Error::invalid("credential", format!("the sandbox has none named \"{credential}\"")))
    }

    /// What the sandbox has used so far.
    async fn report(&self) -> Result<Report>;

    /// What the sandbox is using now.
    async fn current_usage(&self) -> Result<CurrentUsage> {
        Err(self.info().lacks("measure of its current use"))
    }

    /// Every action from now on, until the sandbox ends. The programs that commands start are among
    /// them only if there is a policy or an audit sink. Backends need not implement this.
    async fn events(&self) -> Result<EventStream> {
        Err(self.info().lacks("stream of events"))
    }

    /// How much of the lifetime is left. Absent if there is no limit, or the backend does not say.
    fn time_remaining(&self) -> Option<Duration> {
        None
    }

    /// Ends every process and every lease, as the end of the lifetime does. Files can still be read
    /// and changes collected, until the sandbox is destroyed or dropped.
    async fn stop(&self) -> Result<Report> {
        Err(self.info().lacks("way to stop without being destroyed"))
    }

    /// Ends every process and removes every trace, but for work that the caller asked to have saved.
    /// Calling it again returns the same report.
    async fn destroy(&self) -> Result<Report>;
}

impl dyn Sandbox + '_ {
    /// The sandbox's id.
    pub fn id(&self) -> SandboxId {
        self.identity().sandbox()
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

    /// Reads a file of up to 256 MiB. Links are followed inside the sandbox, never on the host.
    pub async fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let path = self.locate(path)?;
        let content = self.files().read(&path, 0, LARGEST_READ + 1).await?;
        if content.len() as u64 > LARGEST_READ {
            let cause = "it exceeds 256 MiB; copy it out, or read it in ranges";
            return Err(Error::io(
                "read",
                path,
                std::io::Error::new(ErrorKind::FileTooLarge, cause),
            ));
        }
        Ok(content)
    }

    /// Reads at most `length` bytes of a file, from `offset`.
    pub async fn read_range(
        &self,
        path: impl AsRef<Path>,
        offset: u64,
        length: u64,
    ) -> Result<Vec<u8>> {
        self.files().read(&self.locate(path)?, offset, length).await
    }

    /// Creates or replaces a file, making its parent directories. If it fails or is dropped, the file
    /// keeps its old content.
    pub async fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        self.files().write(&self.locate(path)?, content.as_ref()).await
    }

    /// Adds to the end of a file, all at once. It creates the file and its parents if need be.
    pub async fn append(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        self.files().append(&self.locate(path)?, content.as_ref()).await
    }

    /// Opens a file of any size, as an `AsyncRead`.
    pub async fn reader(&self, path: impl AsRef<Path>) -> Result<FileReader> {
        FileReader::open(self.files().source(&self.locate(path)?).await?).await
    }

    /// Works like [`write`](#method.write) for a file of any size, as an `AsyncWrite`. The file changes
    /// when the writer is [finished](FileWriter::finish).
    pub async fn writer(&self, path: impl AsRef<Path>) -> Result<FileWriter> {
        Ok(FileWriter::new(self.files().sink(&self.locate(path)?).await?))
    }

    /// Makes a directory and its parents. It is no error if the directory exists.
    pub async fn create_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.files().create_dir(&self.locate(path)?).await
    }

    /// Renames a file, a link or a directory, as [`std::fs::rename`] does: it replaces a file at `to`,
    /// and fails with `CrossesDevices` between file systems, such as the workspace and `/tmp`.
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.files().rename(&self.locate(from)?, &self.locate(to)?).await
    }

    /// Sets the permission bits, such as `0o755`, of what a path leads to. Set-id bits are refused.
    pub async fn set_mode(&self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        if mode > 0o1777 {
            return Err(Error::invalid("mode", format!("{mode:#o} has bits beyond 0o1777")));
        }
        self.files().set_mode(&self.locate(path)?, mode).await
    }

    /// The absolute path with no link, `.` or `..` in it. Names that do not exist are kept.
    pub async fn real_path(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        self.files().real_path(&self.locate(path)?).await
    }

    /// Works like [`stat`](#method.stat), but describes what a final link leads to, under its real path.
    pub async fn stat_target(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        let metadata = self.stat(path).await?;
        if metadata.file_type != FileType::Symlink {
            return Ok(metadata);
        }
        self.stat(self.real_path(&metadata.path).await?).await
    }

    /// Describes a path, without following a final link.
    pub async fn stat(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        self.files().stat(&self.locate(path)?).await
    }

    /// Describes the entries of a directory, sorted by name.
    pub async fn list(&self, path: impl AsRef<Path>) -> Result<Vec<Metadata>> {
        self.files().list(&self.locate(path)?).await
    }

    /// Removes a file, a link, or a directory with all that is in it.
    pub async fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        self.files().remove(&self.locate(path)?).await
    }

    /// Copies a host file or tree so that it stands at `path`. Nothing in it is hidden.
    pub async fn copy_in(
        &self,
        host: impl AsRef<Path>,
        path: impl AsRef<Path>,
    ) -> Result<Transfer> {
        self.files().copy_in(host.as_ref(), &self.locate(path)?).await
    }

    /// Copies a file or tree so that it stands at `host`. Set-id bits are dropped, and links that
    /// lead out of the tree are skipped.
    pub async fn copy_out(
        &self,
        path: impl AsRef<Path>,
        host: impl AsRef<Path>,
    ) -> Result<Transfer> {
        self.files().copy_out(&self.locate(path)?, host.as_ref()).await
    }

    /// Copies the workspace's files that match a glob, such as `reports/**/*.xml`, into a host
    /// directory, under their relative paths. Links are skipped.
    pub async fn collect(
        &self,
        patterns: impl IntoIterator<Item = impl Into<String>>,
        host: impl AsRef<Path>,
    ) -> Result<Transfer> {
        let patterns: Vec<_> = patterns.into_iter().map(Into::into).collect();
        self.files().collect(self.workspace(), &patterns, host.as_ref()).await
    }

    /// Keeps `..` and a final slash, whose meaning depends on the links inside.
    fn locate(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        check_path(path.as_ref())?;
        Ok(self.workspace().join(path))
    }
}

impl fmt::Debug for dyn Sandbox + '_ {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Sandbox").field("identity", self.identity()).finish_non_exhaustive()
    }
}

pub(crate) fn check_path(path: &Path) -> Result<()> {
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.is_empty() || bytes.contains(&0) || bytes.len() > 4095 {
        return Err(Error::invalid("path", "it is empty, holds a NUL byte or exceeds 4095 bytes"));
    }
    Ok(())
}

/// Joins the paths and takes out `.` and `..` as text.
pub(crate) fn normalize(base: &Path, path: &Path) -> Result<PathBuf> {
    check_path(path)?;
    let mut normal = PathBuf::new();
    for component in base.join(path).components() {
        match component {
            Component::ParentDir => drop(normal.pop()),
            other => normal.push(other),
        }
    }
    Ok(normal)
}
