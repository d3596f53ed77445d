//! What the caller has chosen about a sandbox's image and container.

use std::path::PathBuf;

use cofferdam_image::{Observer, Pull};

#[derive(Debug, Clone, Default)]
pub(crate) struct Options {
    pub(crate) image: String,
    pub(crate) pull: Pull,
    pub(crate) set_up: Option<String>,
    pub(crate) runtime: Option<String>,
    pub(crate) seccomp_profile: Option<PathBuf>,
    pub(crate) apparmor_profile: Option<String>,
    pub(crate) selinux_type: Option<String>,
    pub(crate) cgroup_parent: Option<String>,
    pub(crate) defers_removal: bool,
    pub(crate) observer: Observer,
}
