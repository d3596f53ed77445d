//! Plans the sandbox's file system, from what the host has.

use cofferdam_runtime::backend::Spec;
use std::path::Path;

use cofferdam_host::Launch;
use cofferdam_host::wire::namespaces::{Item, NamespacePlan, Node};
use cofferdam_image::etc::HOME;
use cofferdam_runtime::{Error, Result, WORKSPACE};
use cofferdam_workspace::placement::{Abilities, Ability, Method, Placement};
use cofferdam_workspace::{homes, users_store};

use crate::layout::Layout;
use crate::plan::{CreateRequest, ResourcePlan};
use crate::scratch::{Medium, ScratchDisk};
use crate::toolchains::{self, ToolchainFinder};
use crate::{etc, kept, mounts};

const NO_ROOT: &str =
    "the policy grants root, but there is none inside, because the sandbox has no image";

/// The system directories and toolchains that the sandbox will see.
pub(crate) struct HostSurvey {
    pub(crate) layout: Layout,
}

impl HostSurvey {
    /// Reads the host. This is the slow part of a start, and it blocks.
    pub(crate) fn take(request: &CreateRequest) -> Result<Self> {
        let spec = &request.spec;
        let inside = spec.workspace().path();

        let maps_owners = rustix::process::geteuid().is_root() && request.refusal.is_none();
        let network = spec.traffic().map(|traffic| traffic.network());
        let mut layout = match &request.image {
            Some(image) => image.layout(spec, maps_owners)?,
            None => {
                let mut layout = Layout::new(maps_owners);
                let home = request.home.as_deref().filter(|home| layout.show_home_at(home));
                if let Some(home) = home {
                    spec.show_home_at(home);
                }
                etc::add(&mut layout, network.is_some(), home);
                layout
            }
        };
        layout.check_fits_the_image("workspace path", inside)?;
        if let Some(other) = layout.obstacle(inside) {
            let reason = format!("{} would overlap {}", inside.display(), other.display());
            return Err(Error::invalid("workspace path", reason));
        }

        if request.image.is_some() {
            return Ok(Self { layout });
        }

        let homes = homes();
        let path = if request.backend.no_toolchains {
            toolchains::system_path()
        } else {
            ToolchainFinder {
                layout: &mut layout,
                homes: &homes,
                workspace: (request.files.root(), inside),
                network: network.as_deref(),
                has_lasting_home: spec
                    .volumes()
                    .iter()
                    .any(|volume| volume.path == Path::new(HOME)),
            }
            .follow_path()
        };
        layout.set("PATH", path);
        // On some systems, homes are beneath /usr. A service's home can be /usr/sbin itself, which stays.
        for home in homes.iter().filter(|home| home.iter().count() > 3) {
            layout.mask(home);
        }
        Ok(Self { layout })
    }

    /// Plans the placement, shows its readable paths, and masks what those must not expose.
    pub(crate) fn place(
        &mut self,
        request: &CreateRequest,
        abilities: &Abilities,
        scratch: &ScratchDisk,
    ) -> Result<Placement> {
        let placement = Placement::plan(&request.spec, request.files.clone(), abilities)?;
        mounts::add_readable(&mut self.layout, &placement)?;
        // The original directory has the secrets that the workspace hides.
        if let Some(root) = request.files.root() {
            self.layout.mask(root);
        }
        // A toolchain's directory may hold the store, as `~/.local` does.
        for store in request.files.store().into_iter().chain(users_store().as_deref()) {
            self.layout.mask(store);
        }
        // The scratch disk has the files of other sandboxes.
        self.layout.mask(&scratch.path);
        Ok(placement)
    }

    pub(crate) fn into_launch(self, spec: &Spec, placement: Placement) -> Launch {
        Launch {
            env: self.layout.env,
            files: self.layout.later_files,
            ..Launch::new(spec, placement)
        }
    }

    /// Completes the file system for a sandbox in namespaces.
    pub(crate) fn complete(
        mut self,
        request: &CreateRequest,
        resources: ResourcePlan,
    ) -> Result<(Vec<Item>, Launch)> {
        let ResourcePlan { plan, enforcement, scratch } = resources;
        let refusal = request.refusal.as_deref();
        let abilities = mounts::abilities(overlay_ability(request, &scratch), refusal);
        let placement = self.place(request, &abilities, &scratch)?;
        if placement.workspace_method() == Method::Mirror {
            return Err(mounts::cannot_bind(refusal.unwrap_or_default()));
        }
        describe_machine(&mut self.layout, &plan);
        mounts::add_directories(&mut self.layout, &placement)?;
        if request.spec.needs_workspace_link() {
            self.layout.link(WORKSPACE, request.spec.workspace().path());
        }
        etc::add_browser_policy(&mut self.layout, &request.spec);
        if request.image.is_none() {
            etc::add_packaged(&mut self.layout, &request.spec);
        }

        let mut items = self.layout.items();
        let layers = kept::keep_layers(&mut items, &request.spec, &placement, &plan);
        let mut launch =
            Launch { enforcement, layers, ..self.into_launch(&request.spec, placement) };
        if scratch.medium == Medium::Memory {
            let path = scratch.path.display();
            launch.notes.push(format!(
                "what the sandbox writes counts as memory, because {path} is in memory"
            ));
        }
        match &request.image {
            Some(image) => image.describe(&mut launch, &items),
            None if request.spec.allows_root() => launch.notes.push(NO_ROOT.into()),
            None => {}
        }
        Ok((items, launch))
    }
}

fn overlay_ability(request: &CreateRequest, scratch: &ScratchDisk) -> Ability {
    if let Some(reason) = &request.refusal {
        return Ability::Blocked(reason.clone());
    }
    if scratch.medium == Medium::Plain {
        return Ability::Blocked(format!("{} cannot hold an overlay", scratch.path.display()));
    }
    if !request.files.can_be_mounted() {
        return Ability::Blocked(
            "the store's file system cannot hold the layers of an overlay".into(),
        );
    }
    if request.backend.always_copy { Ability::No } else { Ability::Yes }
}

/// The little of `/sys` that runtimes read to size themselves.
fn describe_machine(layout: &mut Layout, plan: &NamespacePlan) {
    let mut online = plan.cpus.clone();
    online.sort_unstable();
    let online: Vec<String> = online.iter().map(u32::to_string).collect();
    for name in ["online", "present"] {
        layout.file(Path::new("/sys/devices/system/cpu").join(name), online.join(",") + "\n");
    }
    let possible = "/sys/devices/system/cpu/possible";
    if let Ok(content) = std::fs::read(possible) {
        layout.file(possible, content);
    }
    if let Some(unified) = plan.cgroups.iter().find(|group| group.unified) {
        layout.add("/sys/fs/cgroup", Node::SystemDirectory(unified.path.clone()));
    }
}
