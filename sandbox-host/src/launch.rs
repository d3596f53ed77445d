//! A backend's description of the guest that it has started.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Instant;

use cofferdam_image::Observer;
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Enforcement, ImageId};
use cofferdam_wire::contained::Contained;
use cofferdam_workspace::LayerPlan;
use cofferdam_workspace::placement::Placement;

use crate::SystemLayer;

/// What a guest is there for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    /// The guest serves the caller's sandbox.
    #[default]
    Sandbox,
    /// The guest receives the read-only copies, and runs nothing. A guest cannot fill what is read-only
    /// to it, so in a container another one has to do that first.
    Loader,
    /// The guest runs the caller's set-up script. It has the network, but none of the caller's variables.
    SetUp,
}

/// What [`connect`](crate::connect) needs to know about a guest and its isolation.
#[derive(Debug, Default)]
pub struct Launch {
    /// What the guest is there for.
    pub role: Role,
    /// The backend has made its mounts, and an empty directory for each writable copy.
    pub placement: Placement,
    /// The guest receives the read-only copies beneath this. Unless it is a loader, it then seals them.
    pub staging: Option<PathBuf>,
    /// These overrule a contained guest's findings, except where it has found a restriction absent.
    pub enforcement: Enforcement,
    /// The plan of a guest that was started inside isolation that it did not build.
    pub contained: Option<Contained>,
    /// What else the user should know.
    pub notes: Vec<String>,
    /// Variables that suit what is inside, such as `PATH` and `HOME`.
    pub env: BTreeMap<OsString, OsString>,
    /// The image's variables, which yield to all others.
    pub image_env: BTreeMap<OsString, OsString>,
    /// Files for the guest to write before the first command.
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// Is told how a copy goes.
    pub observer: Observer,
    /// The host directories that receive the workspace's writes. Without any, checkpoints save the work.
    pub layers: Vec<LayerPlan>,
    /// The image that the sandbox is made from.
    pub image: Option<ImageId>,
    /// The system layer, if there is root inside.
    pub system: Option<SystemLayer>,
    /// When the platform ends the sandbox by itself, if that cannot be put off.
    pub last_moment: Option<Instant>,
    /// What must live until the isolation is gone, such as a host directory or a lock on the image.
    pub held: Vec<Box<dyn Any + Send + Sync>>,
}

impl Launch {
    /// The caller's sandbox, or the one for a set-up script if the specification is for that.
    pub fn new(spec: &Spec, placement: Placement) -> Self {
        let role = if spec.is_set_up() { Role::SetUp } else { Role::Sandbox };
        Self { role, notes: placement.notes().to_vec(), placement, ..Self::default() }
    }

    /// Adds variables to [`env`](Self::env).
    pub fn set(&mut self, variables: impl IntoIterator<Item = (&'static str, &'static str)>) {
        self.env.extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
    }

    /// Names the image and takes its variables. For a set-up script they are the sandbox's own.
    pub fn set_image(&mut self, image: ImageId, variables: &BTreeMap<OsString, OsString>) {
        let env = if self.role == Role::SetUp { &mut self.env } else { &mut self.image_env };
        env.extend(variables.clone());
        self.image = Some(image);
    }

    pub(crate) fn is_for_the_caller(&self) -> bool {
        self.role == Role::Sandbox
    }
}
