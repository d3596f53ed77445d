//! What a backend is asked to create.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use crate::demands::Demands;
use crate::gate::{InUse, Traffic};
use crate::network::Resolver;
use crate::volume::Mount;
use crate::{
    Action, ByteSize, CredentialBroker, Enforcement, Gate, HOME, Identity, Limits, Outcome, Result,
    SecretString, StoredRules, Verdict, WORKSPACE, WorkProgress, Workspace, WorkspaceSource,
};

/// Every sandbox has these for itself, so a project within or above one cannot keep its path.
const TAKEN: [&str; 14] = [
    "/bin",
    "/dev",
    "/etc",
    "/lib",
    "/lib64",
    "/nix/store",
    "/proc",
    "/run",
    "/sbin",
    "/sys",
    "/usr",
    "/var/run",
    HOME,
    WORKSPACE,
];

/// The sandbox that the caller asked for.
#[derive(Clone)]
pub struct Spec {
    pub(crate) gate: Gate,
    pub(crate) backend: String,
    /// Why this backend was picked, if there was a choice.
    pub(crate) choice: Option<String>,
    pub(crate) volumes: Vec<Mount>,
    pub(crate) is_set_up: bool,
    pub(crate) is_build: bool,
    pub(crate) asked: Asked,
}

/// What a builder collects and hands to its backend, once it is checked.
#[derive(Clone, Default)]
pub(crate) struct Asked {
    pub(crate) workspace: Workspace,
    pub(crate) limits: Limits,
    pub(crate) env: BTreeMap<OsString, OsString>,
    pub(crate) readable: Vec<PathBuf>,
    pub(crate) demands: Demands,
    pub(crate) brokers: BTreeMap<String, Arc<dyn CredentialBroker>>,
    pub(crate) resolver: Option<Arc<dyn Resolver>>,
    pub(crate) work: WorkOptions,
    pub(crate) cache: Option<PathBuf>,
    pub(crate) uses_git_settings: bool,
}

/// What the caller has said about the sandbox's work.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct WorkOptions {
    /// The store that the work is saved in. Say that it is with `Info::saves_work`.
    pub store: Option<PathBuf>,
    /// A store that is only there for its frozen directories, and to be kept out of sight.
    pub other_store: Option<PathBuf>,
    /// Whether the work is saved even if it holds no change.
    pub keeps_unchanged: bool,
    /// Where to report the slow steps of handling the work.
    pub progress: WorkProgress,
    pub(crate) step_budget: Option<ByteSize>,
    pub(crate) labels: BTreeMap<String, String>,
}

impl Spec {
    pub(crate) fn new(gate: Gate, backend: String, asked: Asked) -> Self {
        let volumes = Vec::new();
        Self { gate, backend, choice: None, volumes, is_set_up: false, is_build: false, asked }
    }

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
        &self.asked.workspace
    }

    /// Moves the workspace and other directories, for a backend that cannot show them where it was asked
    /// to. `moved` has each usual path with its real one. The gate uses the new paths too.
    #[must_use]
    pub fn with_directories_at(&self, path: &Path, moved: Vec<(PathBuf, PathBuf)>) -> Self {
        let mut spec = self.clone();
        spec.asked.workspace.place_at(path);
        self.gate.move_directories(&self.asked.workspace, path, moved);
        spec
    }

    /// Gives the workspace the path that it has on the host, unless the caller has chosen one, or something
    /// else needs that path. `is_free` is the backend's own say. If the result
    /// [`needs_workspace_link`](Self::needs_workspace_link), the backend must make that link.
    #[must_use]
    pub fn at_host_path(&self, is_free: impl FnOnce(&Path) -> bool) -> Self {
        let directory =
            self.asked.workspace.source().directory().and_then(|it| it.canonicalize().ok());
        match directory {
            Some(path)
                if !self.asked.workspace.has_chosen_path()
                    && self.has_room_at(&path)
                    && is_free(&path) =>
            {
                self.with_directories_at(&path, Vec::new())
            }
            _ => self.clone(),
        }
    }

    /// Whether `/workspace` must lead to the workspace, which is elsewhere.
    pub fn needs_workspace_link(&self) -> bool {
        !self.asked.workspace.has_chosen_path()
            && self.asked.workspace.path() != Path::new(WORKSPACE)
    }

    /// The user's home directory, unless it is in something that the sandbox is shown.
    pub fn users_home(&self) -> Option<PathBuf> {
        let home = std::env::home_dir()?.canonicalize().ok()?;
        let readable = self.asked.readable.iter().filter_map(|named| named.canonicalize().ok());
        let volumes = self.volumes.iter().map(|volume| volume.path.clone());
        let workspace = self.asked.workspace.path();
        let mut shown = readable.chain(volumes).chain([workspace.into()]);
        let is_covered = shown.any(|path| home.starts_with(path));
        // The list of users could not hold any other name.
        let is_plain = home.to_str().is_some_and(|text| !text.contains([':', '\n']));
        // A workspace in the home would have a second path, which rules on its files do not know.
        (is_plain
            && !is_covered
            && !workspace.starts_with(HOME)
            && !Path::new("/var/tmp").starts_with(&home))
        .then_some(home)
    }

    /// Says that the home is also at this path, so that rules on either of its names hold.
    pub fn show_home_at(&self, path: &Path) {
        let shown = self.asked.readable.iter().filter_map(|named| named.canonicalize().ok());
        let volumes = self.volumes.iter().map(|volume| volume.path.clone());
        self.gate.name_home(path, shown.chain(volumes).collect());
    }

    fn has_room_at(&self, path: &Path) -> bool {
        let overlaps = |other: &Path| other.starts_with(path) || path.starts_with(other);
        let is_frozen = !matches!(self.asked.workspace.source(), WorkspaceSource::ReadWrite(_));
        // A directory within a frozen workspace is shown there, wherever the workspace is.
        let is_shown_within =
            |real: &Path| is_frozen && real.is_dir() && real != path && real.starts_with(path);
        let mut readable = self.asked.readable.iter().filter_map(|named| named.canonicalize().ok());
        !["/tmp", "/var/tmp"].iter().any(|own| Path::new(own).starts_with(path))
            && !TAKEN.iter().any(|taken| overlaps(taken.as_ref()))
            && !self.volumes.iter().any(|volume| overlaps(&volume.path))
            && !readable.any(|real| overlaps(&real) && !is_shown_within(&real))
    }

    /// The limits.
    pub fn limits(&self) -> &Limits {
        &self.asked.limits
    }

    /// Variables for every command, on top of the backend's own.
    pub fn env(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.asked.env.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str()))
    }

    /// More host paths to show, read-only, under their own names.
    pub fn readable(&self) -> &[PathBuf] {
        &self.asked.readable
    }

    /// The volumes to show. Say that they are there with `Info::has_volumes`.
    pub fn volumes(&self) -> &[Mount] {
        &self.volumes
    }

    /// What to do with the sandbox's work.
    pub fn work(&self) -> &WorkOptions {
        &self.asked.work
    }

    /// How much room the old versions of files may take, which only steps need.
    pub fn step_budget(&self) -> ByteSize {
        self.asked.work.step_budget.unwrap_or(ByteSize::gib(1))
    }

    /// Whether steps are to be made. Say that they are with `Info::has_steps`.
    pub fn has_steps(&self) -> bool {
        let is_shared = matches!(
            self.asked.workspace.source(),
            WorkspaceSource::ReadOnly(_) | WorkspaceSource::ReadWrite(_)
        );
        !is_shared && !self.is_set_up && self.step_budget().as_u64() > 0
    }

    /// What to save beside the work: the caller's labels, and the rules that are now in force.
    pub fn work_labels(&self) -> BTreeMap<String, String> {
        let mut labels = self.asked.work.labels.clone();
        for value in labels.values_mut() {
            *value = self.gate.redacted(&*value);
        }
        labels.insert(StoredRules::LABEL.into(), self.gate.stored_rules().to_label());
        labels
    }

    /// Where to remember what is slow to find out about the host.
    pub fn cache(&self) -> Option<&Path> {
        self.asked.cache.as_deref()
    }

    /// Whether git in the sandbox should have the user's identity and settings.
    pub fn uses_git_settings(&self) -> bool {
        self.asked.uses_git_settings
    }

    /// Whether the policy may grant root inside. Say that there is one with `Info::has_root`.
    pub fn allows_root(&self) -> bool {
        self.is_set_up || self.gate.allows_root()
    }

    /// Puts an image to the policy, before it is pulled. `spellings` are all the names that a rule may
    /// know it by.
    pub async fn admit_image(&self, name: &str, spellings: Vec<String>) -> Result<()> {
        if !self.gate.has_policy() {
            return Ok(());
        }
        self.gate.admit_and_record(&Action::image(name, spellings), Value::Null).await
    }

    /// Refuses an admitted image if the policy denies what its name has turned out to stand for.
    pub async fn recheck_image(&self, name: &str, spellings: Vec<String>) -> Result<()> {
        let action = Action::image(name, spellings);
        if self.gate.decide(&action).verdict() != Verdict::Deny {
            return Ok(());
        }
        self.gate.admit_and_record(&action, Value::Null).await
    }

    /// The sandbox in which a set-up script runs. It has root and this one's limits and network, and
    /// none of the caller's files.
    #[must_use]
    pub fn for_set_up(&self) -> Self {
        let Asked { limits, demands, brokers, resolver, cache, .. } = self.asked.clone();
        let asked = Asked { limits, demands, brokers, resolver, cache, ..Asked::default() };
        Self { asked, volumes: Vec::new(), is_set_up: true, ..self.clone() }
    }

    /// Works like [`for_set_up`](Self::for_set_up), for a step of a Dockerfile. That may write to `/tmp` and
    /// `/workspace` as to any other directory, and give any id to a user.
    #[must_use]
    pub fn for_build(&self) -> Self {
        let mut spec = self.for_set_up();
        spec.asked.workspace = Workspace::empty().at("/.cofferdam-build");
        spec.is_build = true;
        spec
    }

    /// Whether this came from [`for_build`](Self::for_build).
    pub fn is_build(&self) -> bool {
        self.is_build
    }

    /// Whether this came from [`for_set_up`](Self::for_set_up).
    pub fn is_set_up(&self) -> bool {
        self.is_set_up
    }

    /// Whether each program that a command starts must be put to the gate. A set-up script is the
    /// caller's own, and is not.
    pub fn watches_programs(&self) -> bool {
        self.gate.is_watching() && !self.is_set_up
    }

    /// Every secret that the sandbox may have seen, to keep out of what is saved of it.
    pub fn secrets(&self) -> Vec<SecretString> {
        self.gate.secrets()
    }

    /// Keeps the idle time-out from running, for as long as the result is held.
    pub fn in_use(&self) -> Result<InUse> {
        self.gate.in_use()
    }

    /// The gate for traffic, if the policy asks for a gateway. Say that there is one with
    /// `Info::has_gateway`.
    pub fn traffic(&self) -> Option<Traffic> {
        self.gate.has_network().then(|| Traffic(self.gate.clone()))
    }

    /// Records something that the backend does by itself, with the keys of a JSON object.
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
    pub fn broker(&self, name: &str) -> Option<Arc<dyn CredentialBroker>> {
        self.asked.brokers.get(name).cloned()
    }

    /// The application's resolver.
    pub fn resolver(&self) -> Option<Arc<dyn Resolver>> {
        self.asked.resolver.clone()
    }

    /// Whether the caller accepts this enforcement. The builder checks it again after creation;
    /// call it earlier to fail before the isolation is built.
    pub fn accepts(&self, enforcement: &Enforcement) -> Result<()> {
        self.asked.demands.check(enforcement, self.watches_programs())
    }
}

cofferdam_core::debug_shows!(Spec, identity(), workspace(), limits());
