//! From a request to the mounts of a sandbox, and from the guest's byte stream to the sandbox itself.

use std::ffi::OsString;
use std::path::PathBuf;

use cofferdam_host::Launch;
use cofferdam_host::contained::{check_paths, explain, sandbox_plan};
use cofferdam_host::wire::contained::Contained;
use cofferdam_image::etc::USER_VARIABLES;
use cofferdam_leftovers::{OwnedDirectory, temporary_directory};
use cofferdam_workspace::WorkspaceFiles;
use cofferdam_workspace::placement::{Abilities, Placement};
use tokio::io::{AsyncRead, AsyncWrite};

use super::{Isolation, Mount, mounts};
use crate::backend::Spec;
use crate::{Level, Restriction, Result, Safeguard, Sandbox};

/// A sandbox that is being made. See the [module's documentation](crate::kit) for the steps.
#[derive(Debug)]
#[must_use]
pub struct Setup {
    spec: Spec,
    mounts: Vec<Mount>,
    launch: Launch,
    guest_plan: Contained,
    safeguards: Vec<Safeguard>,
}

impl Setup {
    /// Checks the request, freezes or clones its workspace, and plans the mounts.
    pub async fn new(spec: &Spec) -> Result<Self> {
        check_paths(spec)?;
        let files = WorkspaceFiles::open(spec).await?;
        // Whatever is writable is copied, so a backend never lets the sandbox write a host directory.
        let abilities =
            Abilities { bind_read_only: true, bind_readable: true, ..Abilities::default() };
        let placement = Placement::plan(spec, files, &abilities)?;
        let mut mounts = mounts::plan(spec, &placement);
        mounts.sort_by(|first, second| first.target().cmp(second.target()));
        let guest_plan = sandbox_plan(spec, &placement);
        let mut launch = Launch::new(spec, placement);
        launch.set(USER_VARIABLES);
        Ok(Self { spec: spec.clone(), mounts, guest_plan, launch, safeguards: Vec::new() })
    }

    /// What to mount, in order. Mount your system directories first, since these may lie within them.
    pub fn mounts(&self) -> &[Mount] {
        &self.mounts
    }

    /// Whether the sandbox has a gateway. The guest then listens on ports below 1024, so set
    /// `net.ipv4.ip_unprivileged_port_start` to 0 in its network namespace.
    pub fn needs_low_ports(&self) -> bool {
        self.spec.traffic().is_some()
    }

    /// Creates a private directory on the host's disk. It is removed after [`Isolation::tear_down`], or
    /// by [`collect_garbage`](super::collect_garbage) if this process dies first.
    pub fn temporary_directory(&mut self) -> Result<PathBuf> {
        let label = self.spec.identity().sandbox().to_string();
        let directory = OwnedDirectory::new(&temporary_directory(), &label)?;
        let path = directory.path().to_owned();
        self.launch.held.push(Box::new(directory));
        Ok(path)
    }

    /// Sets a variable for every command, such as `PATH`. The caller's own variables overrule it.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.launch.env.insert(name.into(), value.into());
        self
    }

    /// Describes how you enforce a restriction, in place of the guest's description. If the guest finds
    /// the restriction absent, its finding stands.
    pub fn safeguard(mut self, safeguard: Safeguard) -> Self {
        self.safeguards.retain(|other| other.restriction != safeguard.restriction);
        self.safeguards.push(safeguard);
        self
    }

    /// Says that no other process counts as the sandbox's user, as in a user namespace of its own. The
    /// guest can then cap threads without a cgroup.
    pub fn dedicated_user(mut self) -> Self {
        self.guest_plan.has_own_user = true;
        self
    }

    /// Says that the guest cannot use seccomp notification here, and why. The policy and the audit trail
    /// then see only each command's first program, and `enforcement()` has [`Restriction::Programs`] as
    /// absent. A sandbox with a policy or a trail is refused unless the caller waives that.
    pub fn cannot_watch_programs(mut self, reason: impl Into<String>) -> Self {
        self.guest_plan.watch_execs = false;
        self.guest_plan.follow_shells = false;
        self.safeguard(Safeguard::new(Restriction::Programs, Level::Absent, reason))
    }

    /// Greets the guest, copies the workspace in, and returns the sandbox. If this fails, the isolation
    /// has been torn down.
    pub async fn connect(
        self,
        guest_output: impl AsyncRead + Send + Unpin + 'static,
        guest_input: impl AsyncWrite + Send + Unpin + 'static,
        isolation: impl Isolation + 'static,
    ) -> Result<Box<dyn Sandbox>> {
        let enforcement = self.safeguards.into_iter().collect();
        let launch = Launch { contained: Some(self.guest_plan), enforcement, ..self.launch };
        let stream = (guest_output, guest_input);
        cofferdam_host::connect(&self.spec, launch, stream, isolation).await.map_err(explain)
    }
}
