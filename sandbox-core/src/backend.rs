//! For the authors of backends. Applications need only [`Backend`] itself.
//!
//! A backend receives a checked [`Spec`] and absolute, normalized paths. It need not consult the
//! policy or write audit records for calls on its [`Sandbox`]: the builder's wrapper does that.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use serde_json::Value;

pub use crate::ending::EndSignal;
use crate::enforcement::Demands;
#[doc(hidden)]
pub use crate::gate::{Approved, InUse, Traffic};
pub use crate::gate::{Lineage, Process};
use crate::network::Resolver;
pub use crate::volume::{Claim, Mount, VolumeSource};
use crate::{
    Action, Applied, ApplyOptions, CredentialBroker, Enforcement, Error, Event, Gate, Identity,
    ImageId, Limits, LineCounts, Metadata, Outcome, Result, Sandbox, SecretString, Signal,
    TerminalSize, Transfer, Verdict, WorkProgress, Workspace,
};

/// Builds one kind of isolation.
#[async_trait]
pub trait Backend: Send + Sync {
    /// A short name, such as `process`.
    fn name(&self) -> &str;

    /// Creates a sandbox. If this fails or the future is dropped, nothing may be left behind.
    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>>;

    /// Removes what processes that have died left behind, and never a live one's. Describes each.
    async fn collect_garbage(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Stands between the finished sandbox, gate and all, and the caller. This lets the conformance
    /// suite test a layer above the gate.
    #[doc(hidden)]
    async fn present(&self, sandbox: Box<dyn Sandbox>) -> Result<Box<dyn Sandbox>> {
        Ok(sandbox)
    }
}

#[async_trait]
impl<B: Backend + ?Sized> Backend for Arc<B> {
    fn name(&self) -> &str {
        B::name(self)
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        B::create(self, spec).await
    }

    async fn collect_garbage(&self) -> Result<Vec<String>> {
        B::collect_garbage(self).await
    }

    async fn present(&self, sandbox: Box<dyn Sandbox>) -> Result<Box<dyn Sandbox>> {
        B::present(self, sandbox).await
    }
}

/// The sandbox that the caller asked for.
#[derive(Clone)]
pub struct Spec {
    pub(crate) gate: Gate,
    pub(crate) backend: String,
    /// Why this backend was picked, if there was a choice.
    pub(crate) choice: Option<String>,
    pub(crate) workspace: Workspace,
    pub(crate) limits: Limits,
    pub(crate) env: BTreeMap<OsString, OsString>,
    pub(crate) readable: Vec<PathBuf>,
    pub(crate) volumes: Vec<Mount>,
    pub(crate) demands: Demands,
    pub(crate) brokers: BTreeMap<String, Arc<dyn CredentialBroker>>,
    pub(crate) resolver: Option<Arc<dyn Resolver>>,
    pub(crate) work: WorkOptions,
    pub(crate) cache: Option<PathBuf>,
    pub(crate) uses_git_settings: bool,
    pub(crate) is_set_up: bool,
}

/// What the caller has said about the sandbox's work.
#[derive(Clone, Default)]
pub(crate) struct WorkOptions {
    pub(crate) store: Option<PathBuf>,
    /// False if the store is only to be kept out of sight.
    pub(crate) is_saved: bool,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) progress: WorkProgress,
}

impl Spec {
    /// The sandbox, agent and task.
    pub fn identity(&self) -> &Identity {
        self.gate.identity()
    }

    /// The gate, for actions that begin inside the sandbox.
    pub fn gate(&self) -> &Gate {
        &self.gate
    }

    /// The workspace.
    pub fn workspace(&self) -> &Workspace {
        &self.workspace
    }

    /// Moves the workspace and other directories, for a backend that cannot show them where it was asked
    /// to. `moved` has each usual path with its real one. The gate uses the new paths too.
    #[doc(hidden)]
    #[must_use]
    pub fn with_directories_at(&self, path: &Path, moved: Vec<(PathBuf, PathBuf)>) -> Self {
        self.gate.move_directories(path, moved);
        Self { workspace: self.workspace.clone().at(path), ..self.clone() }
    }

    /// The limits.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Variables for every command, on top of the backend's own.
    pub fn env(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.env.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str()))
    }

    /// More host paths to show, read-only, under their own names.
    pub fn readable(&self) -> &[PathBuf] {
        &self.readable
    }

    /// The volumes to show. Say that they are there with [`Info::with_volumes`].
    pub fn volumes(&self) -> &[Mount] {
        &self.volumes
    }

    /// Whether to save the work in the store. Say that it is saved with [`Info::with_saved_work`].
    #[doc(hidden)]
    pub fn saves_work(&self) -> bool {
        self.work.is_saved
    }

    /// The store of saved work, which the sandbox must not see.
    #[doc(hidden)]
    pub fn work_store(&self) -> Option<&Path> {
        self.work.store.as_deref()
    }

    /// What to save beside the work.
    #[doc(hidden)]
    pub fn work_labels(&self) -> &BTreeMap<String, String> {
        &self.work.labels
    }

    /// Where to report the slow steps of handling the work.
    #[doc(hidden)]
    pub fn work_progress(&self) -> &WorkProgress {
        &self.work.progress
    }

    /// Where to remember what is slow to find out about the host, if the caller has named a place.
    #[doc(hidden)]
    pub fn cache(&self) -> Option<&Path> {
        self.cache.as_deref()
    }

    /// Whether git in the sandbox should have the user's identity and settings.
    #[doc(hidden)]
    pub fn uses_git_settings(&self) -> bool {
        self.uses_git_settings
    }

    /// Whether the policy may grant root inside. Say that there is one with [`Info::with_root`].
    pub fn allows_root(&self) -> bool {
        self.is_set_up || self.gate.allows_root()
    }

    /// Whether the policy has anything to say about images.
    #[doc(hidden)]
    pub fn restricts_images(&self) -> bool {
        self.gate.restricts_images()
    }

    /// Puts an image to the policy, before it is pulled. `spellings` are all the names that a rule may
    /// know it by.
    pub async fn admit_image(&self, name: &str, spellings: Vec<String>) -> Result<()> {
        if !self.gate.restricts_images() {
            return Ok(());
        }
        self.gate.admit_and_record(&Action::image(name, spellings), Value::Null).await
    }

    /// Refuses an admitted image if the policy denies what its name has turned out to stand for.
    #[doc(hidden)]
    pub async fn recheck_image(&self, name: &str, spellings: Vec<String>) -> Result<()> {
        let action = Action::image(name, spellings);
        if self.gate.decide(&action).verdict() != Verdict::Deny {
            return Ok(());
        }
        self.gate.admit_and_record(&action, Value::Null).await
    }

    /// The sandbox in which a set-up script runs. It has root and this one's limits and network, and
    /// none of the caller's files.
    #[doc(hidden)]
    #[must_use]
    pub fn for_set_up(&self) -> Self {
        Self {
            workspace: Workspace::empty(),
            env: BTreeMap::new(),
            readable: Vec::new(),
            volumes: Vec::new(),
            work: WorkOptions::default(),
            uses_git_settings: false,
            is_set_up: true,
            ..self.clone()
        }
    }

    /// Whether this came from [`for_set_up`](Self::for_set_up).
    #[doc(hidden)]
    pub fn is_set_up(&self) -> bool {
        self.is_set_up
    }

    /// Whether each program that a command starts must be put to the gate. A set-up script is the
    /// caller's own, and is not.
    #[doc(hidden)]
    pub fn watches_programs(&self) -> bool {
        self.gate.is_watching() && !self.is_set_up
    }

    /// Every secret that the sandbox may have seen, to keep out of what is saved of it.
    #[doc(hidden)]
    pub fn secrets(&self) -> Vec<SecretString> {
        self.gate.secrets()
    }

    /// Keeps the idle time-out from running, for as long as the result is held.
    #[doc(hidden)]
    pub fn in_use(&self) -> Result<InUse> {
        self.gate.in_use()
    }

    /// The gate for traffic, if the policy asks for a gateway. Say that there is one with
    /// [`Info::with_gateway`].
    #[doc(hidden)]
    pub fn traffic(&self) -> Option<Traffic> {
        self.gate.has_network().then(|| Traffic(self.gate.clone()))
    }

    /// Records something that the backend does by itself, with the keys of a JSON object.
    #[doc(hidden)]
    pub async fn note(
        &self,
        event: &str,
        resource: &str,
        outcome: Outcome,
        details: Value,
    ) -> Result<()> {
        Traffic(self.gate.clone()).note(event, resource, outcome, details).await
    }

    /// The application's broker of this name.
    #[doc(hidden)]
    pub fn broker(&self, name: &str) -> Option<Arc<dyn CredentialBroker>> {
        self.brokers.get(name).cloned()
    }

    /// The application's resolver.
    #[doc(hidden)]
    pub fn resolver(&self) -> Option<Arc<dyn Resolver>> {
        self.resolver.clone()
    }

    /// Whether the caller accepts this enforcement. The builder checks it again after creation;
    /// call it earlier to fail before the isolation is built.
    pub fn accepts(&self, enforcement: &Enforcement) -> Result<()> {
        self.demands.check(enforcement, self.watches_programs())
    }
}

/// Leaves out the values of variables, which may be secret.
impl std::fmt::Debug for Spec {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (formatter.debug_struct("Spec").field("identity", self.identity()))
            .field("workspace", &self.workspace)
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}

/// The facts about a sandbox that do not change.
#[derive(Debug, Clone)]
pub struct Info {
    pub(crate) spec: Spec,
    pub(crate) enforcement: Enforcement,
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) host_directory: Option<PathBuf>,
    pub(crate) notes: Vec<String>,
    pub(crate) has_gateway: bool,
    pub(crate) has_volumes: bool,
    pub(crate) saves_work: bool,
    pub(crate) has_root: bool,
    pub(crate) image: Option<ImageId>,
    pub(crate) end: EndSignal,
}

impl Info {
    /// A sandbox made to this specification, and enforced like this.
    pub fn new(spec: &Spec, enforcement: Enforcement) -> Self {
        let left_out =
            spec.workspace.snapshot.as_ref().and_then(|snapshot| snapshot.note_on_left_out());
        Self {
            spec: spec.clone(),
            enforcement,
            hidden: Vec::new(),
            host_directory: None,
            notes: spec.choice.clone().into_iter().chain(left_out).collect(),
            has_gateway: false,
            has_volumes: false,
            saves_work: false,
            has_root: false,
            image: None,
            end: EndSignal::default(),
        }
    }

    pub(crate) fn lacks(&self, what: &str) -> Error {
        let reason = format!("the {} backend has no {what}", self.spec.backend);
        Error::Unavailable { reason, fix: "use another backend".into() }
    }

    /// Says whether the sandbox has a gateway. Creation fails if the policy asks for one in vain.
    #[must_use]
    pub fn with_gateway(self, has_gateway: bool) -> Self {
        Self { has_gateway, ..self }
    }

    /// Says that the sandbox has the volumes that were asked for. Without it, asking for one fails.
    #[must_use]
    pub fn with_volumes(self) -> Self {
        Self { has_volumes: true, ..self }
    }

    /// Says that the work is saved where that was asked for, and that `changes` reads it from there
    /// once the sandbox is destroyed. Without it, asking for a store fails.
    #[doc(hidden)]
    #[must_use]
    pub fn with_saved_work(self) -> Self {
        Self { saves_work: true, ..self }
    }

    /// Says whether the sandbox can run a command as [another user](crate::Command::user). Without it,
    /// asking for that fails.
    #[must_use]
    pub fn with_root(self, has_root: bool) -> Self {
        Self { has_root, ..self }
    }

    /// Names the image that the sandbox was made from.
    #[must_use]
    pub fn with_image(self, image: Option<ImageId>) -> Self {
        Self { image, ..self }
    }

    /// Sets the signal on which the backend announces an end that nobody asked for.
    #[must_use]
    pub fn with_end_signal(self, end: EndSignal) -> Self {
        Self { end, ..self }
    }

    /// Lists the workspace's hidden paths.
    #[must_use]
    pub fn with_hidden(self, hidden: Vec<PathBuf>) -> Self {
        Self { hidden, ..self }
    }

    /// Names the user's directory behind the workspace, with links resolved.
    #[must_use]
    pub fn with_host_directory(self, host_directory: Option<PathBuf>) -> Self {
        Self { host_directory, ..self }
    }

    /// Adds what else the user should know about this sandbox.
    #[must_use]
    pub fn with_notes(mut self, notes: Vec<String>) -> Self {
        self.notes.extend(notes);
        self
    }
}

/// The reading half of a command. Dropping it before the exit must kill the command.
#[async_trait]
pub trait Events: Send {
    /// The next event. It must lose nothing if the future is dropped. Not called after the exit.
    async fn next(&mut self) -> Result<Event>;
}

/// The writing half of a command. See [`ChildHandle`](crate::ChildHandle).
#[async_trait]
pub trait Control: Send + Sync {
    /// Writes to the command's input.
    async fn write(&self, data: &[u8]) -> Result<()>;
    /// Ends its input.
    fn close_stdin(&self);
    /// Signals its process group.
    fn signal(&self, signal: Signal);
    /// Resizes its terminal.
    fn resize(&self, size: TerminalSize);
    /// Stops it as Ctrl-Z would, and says whether it did. By default it does not.
    async fn suspend(&self) -> bool {
        false
    }
    /// Is told that the command is to run on in the background.
    fn detach(&self) {}
}

/// A sandbox's files. See the methods of the same names on [`dyn Sandbox`](Sandbox).
#[async_trait]
pub trait Files: Send + Sync {
    /// The path, with no link and no `..`, of the directory that a command would reach by this one.
    /// By default, `..` is taken out as text.
    async fn resolve_directory(&self, path: &Path) -> Result<PathBuf> {
        crate::sandbox::normalize(Path::new(""), path)
    }
    /// Reads at most `length` bytes from `offset`.
    async fn read(&self, path: &Path, offset: u64, length: u64) -> Result<Vec<u8>>;
    /// Creates or replaces a file.
    async fn write(&self, path: &Path, content: &[u8]) -> Result<()>;
    /// Describes a path.
    async fn stat(&self, path: &Path) -> Result<Metadata>;
    /// Describes the entries of a directory.
    async fn list(&self, path: &Path) -> Result<Vec<Metadata>>;
    /// Removes a file or a tree.
    async fn remove(&self, path: &Path) -> Result<()>;
    /// Copies a file or a tree from the host.
    async fn copy_in(&self, host: &Path, path: &Path) -> Result<Transfer>;
    /// Copies a file or a tree to the host.
    async fn copy_out(&self, path: &Path, host: &Path) -> Result<Transfer>;
    /// Copies the files beneath `root` that match a pattern to a host directory.
    async fn collect(&self, root: &Path, patterns: &[String], host: &Path) -> Result<Transfer>;

    /// Adds to the end of a file. This and the methods below fail unless the backend has them.
    async fn append(&self, _path: &Path, _content: &[u8]) -> Result<()> {
        Err(cannot("append to files"))
    }
    /// Makes a directory and its parents.
    async fn create_dir(&self, _path: &Path) -> Result<()> {
        Err(cannot("make directories"))
    }
    /// Renames a file or a tree.
    async fn rename(&self, _from: &Path, _to: &Path) -> Result<()> {
        Err(cannot("rename files"))
    }
    /// Sets permission bits.
    async fn set_mode(&self, _path: &Path, _mode: u32) -> Result<()> {
        Err(cannot("set modes"))
    }
    /// Resolves the links in a path, which may hold `..`.
    async fn real_path(&self, _path: &Path) -> Result<PathBuf> {
        Err(cannot("resolve links"))
    }
    /// Opens a file, to read it piece by piece.
    async fn source(&self, _path: &Path) -> Result<Box<dyn FileSource>> {
        Err(cannot("stream files"))
    }
    /// Begins a new content for a file.
    async fn sink(&self, _path: &Path) -> Result<Box<dyn FileSink>> {
        Err(cannot("stream files"))
    }
}

fn cannot(what: &str) -> Error {
    let reason = format!("this backend cannot {what}");
    Error::Unavailable { reason, fix: "run a command for that, or use another backend".into() }
}

/// The content behind a [`FileReader`](crate::FileReader).
#[async_trait]
pub trait FileSource: Send {
    /// The next piece, or `None` at the end. It is not called again after the end or an error.
    async fn next(&mut self) -> Result<Option<Bytes>>;
}

/// The file behind a [`FileWriter`](crate::FileWriter). If it is dropped unfinished, the file must keep
/// its old content.
#[async_trait]
pub trait FileSink: Send {
    /// Adds a piece to the new content.
    async fn write(&mut self, piece: Bytes) -> Result<()>;
    /// Puts the new content in the file's place.
    async fn finish(self: Box<Self>) -> Result<()>;
}

/// The content behind [`Changes`](crate::Changes).
#[async_trait]
pub trait ChangeStore: Send + Sync {
    /// The patch.
    async fn patch(&self) -> Result<Vec<u8>>;
    /// Writes the patch to a file.
    async fn save_patch(&self, file: &Path) -> Result<()>;
    /// The SHA-256 of each changed file's new content, in hexadecimal, for the audit trail.
    async fn digests(&self) -> Result<BTreeMap<PathBuf, String>> {
        Ok(BTreeMap::new())
    }
    /// The store itself, for a backend that must recognise one of its own.
    #[doc(hidden)]
    fn as_any(&self) -> Option<&dyn Any> {
        None
    }

    /// Applies all of the changes, or none.
    async fn apply(&self, directory: &Path, options: &ApplyOptions) -> Result<()>;

    /// Applies the selected changes, or none. By default, only all of them can be selected.
    async fn apply_selected(&self, directory: &Path, options: &ApplyOptions) -> Result<Applied> {
        check_whole(options)?;
        self.apply(directory, options).await?;
        Ok(Applied::default())
    }

    /// The lines added and removed in each selected text file. By default, none are known.
    async fn line_counts(&self, _options: &ApplyOptions) -> Result<BTreeMap<PathBuf, LineCounts>> {
        Ok(BTreeMap::new())
    }

    /// Writes the patch of the selected changes to a file.
    async fn save_selected_patch(&self, file: &Path, options: &ApplyOptions) -> Result<()> {
        check_whole(options)?;
        self.save_patch(file).await
    }

    /// Writes the patch of the selected changes to a stream.
    async fn write_patch(
        &self,
        mut out: Box<dyn std::io::Write + Send>,
        options: &ApplyOptions,
    ) -> Result<()> {
        check_whole(options)?;
        let patch = self.patch().await?;
        out.write_all(&patch).map_err(|error| Error::io("write", "the patch", error))
    }
}

fn check_whole(options: &ApplyOptions) -> Result<()> {
    if options.is_whole() {
        return Ok(());
    }
    Err(Error::Unavailable {
        reason: "this backend cannot select or merge changes".into(),
        fix: "use the default options".into(),
    })
}

/// The content behind a [`Snapshot`](crate::Snapshot).
#[async_trait]
pub trait SnapshotStore: Any + Send + Sync {
    /// Fails if what the snapshot leans on has changed since it was taken.
    async fn check(&self) -> Result<()>;
    /// Writes it to a file.
    async fn save(&self, file: &Path) -> Result<()>;
    /// Whether it has a home and a system layer too.
    fn has_environment(&self) -> bool {
        false
    }
    /// A copy that a new sandbox can start from, if the content is in another process.
    #[doc(hidden)]
    async fn download(&self) -> Result<Option<crate::Snapshot>> {
        Ok(None)
    }
}
