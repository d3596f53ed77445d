//! Starts the namespaces that a sandbox is then built in.

use cofferdam_host::wire::OsBytes;
use cofferdam_host::wire::namespaces::{SANDBOX_ID, ShellPlan, SparePlan};
use cofferdam_host::wire::root::Ids;
use cofferdam_image::etc::HOSTNAME;
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Limits, Result};

use crate::image::ImageRoot;
use crate::supervisor::Supervisor;
use crate::{ProcessBackend, cgroup, kernel};

/// What a shell is made from. None of it comes from a workspace.
pub(crate) struct ShellOptions {
    /// The name of its cgroups, unless those are turned off.
    pub(crate) cgroup_name: Option<String>,
    /// How users are told apart, if there is root inside.
    pub(crate) root: Option<Ids>,
    /// Its cgroups are left empty here, because only the shell knows where they go.
    pub(crate) spare: Option<SparePlan>,
}

impl ShellOptions {
    pub(crate) fn of_sandbox(
        backend: &ProcessBackend,
        spec: &Spec,
        image: Option<&ImageRoot>,
    ) -> Self {
        let name = || cofferdam_leftovers::name(spec.identity().sandbox());
        Self {
            cgroup_name: (!backend.no_cgroups).then(name),
            root: image.and_then(ImageRoot::ids),
            spare: None,
        }
    }
}

/// A supervisor that is at work on its namespaces, and waits for the rest of the plan.
pub(crate) struct Shell {
    pub(crate) supervisor: Supervisor,
    pub(crate) plan: ShellPlan,
    pub(crate) cgroups: cgroup::Location,
}

impl Shell {
    /// This may ask systemd for a scope, so it blocks.
    pub(crate) fn start(options: ShellOptions) -> Result<Self> {
        let ShellOptions { cgroup_name, root, mut spare } = options;
        let mut supervisor = Supervisor::start(None)?;
        let host_id = match &root {
            Some(Ids::Range(range)) if range.mappers.is_none() => {
                Some(range.first_uid + SANDBOX_ID)
            }
            _ => kernel::host_id(supervisor.pid())?,
        };
        let cgroups = match cgroup_name {
            Some(name) => cgroup::Location::find(name, supervisor.pid()),
            None => cgroup::Location::Nowhere("they are turned off".into()),
        };
        if let Some(spare) = &mut spare {
            // Which groups there are does not depend on the limits.
            let groups = cgroups.plan(&Limits::new()).groups.into_iter();
            spare.cgroups = groups.filter(|group| !group.unified).map(|group| group.path).collect();
        }
        let unified_cgroup = cgroups.unified_group().map(OsBytes::new);
        let plan = ShellPlan { host_id, hostname: HOSTNAME.into(), root, unified_cgroup, spare };
        supervisor.send_shell_plan(&plan);
        Ok(Self { supervisor, plan, cgroups })
    }
}
