//! What the caller has chosen about a sandbox's image and container.

use std::path::PathBuf;
use std::sync::Arc;

use crate::Progress;

type Observer = Arc<dyn Fn(&Progress) + Send + Sync>;

/// When to pull the image.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pull {
    /// If the engine does not have it.
    #[default]
    Missing,
    /// The image is pulled for every sandbox.
    Always,
    /// The image is never pulled.
    Never,
}

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub(crate) image: String,
    pub(crate) pull: Pull,
    pub(crate) set_up: Option<String>,
    pub(crate) runtime: Option<String>,
    pub(crate) seccomp_profile: Option<PathBuf>,
    pub(crate) apparmor_profile: Option<String>,
    pub(crate) selinux_type: Option<String>,
    pub(crate) cgroup_parent: Option<String>,
    pub(crate) observer: Option<Observer>,
}

impl Options {
    pub(crate) fn report(&self, progress: Progress) {
        if let Some(observer) = &self.observer {
            observer(&progress);
        }
    }
}
