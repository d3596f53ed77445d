//! What is known of a sandbox from its start.

use std::path::PathBuf;
use std::sync::Arc;

use super::Forker;
use crate::ending::EndSignal;
use crate::leaves::Dialer;
use crate::spec::Spec;
use crate::{Enforcement, ImageId};

/// The facts about a sandbox that do not change.
#[derive(Debug, Clone)]
pub struct Info {
    pub(crate) spec: Spec,
    pub(crate) enforcement: Enforcement,
    /// The workspace's hidden paths.
    pub hidden: Vec<PathBuf>,
    /// The user's directory behind the workspace, with links resolved.
    pub host_directory: Option<PathBuf>,
    /// What else the user should know about this sandbox.
    pub notes: Vec<String>,
    /// Whether it has a gateway. Creation fails if the policy asks for one in vain.
    pub has_gateway: bool,
    /// Whether it has the volumes that were asked for. Creation fails if one was asked for in vain.
    pub has_volumes: bool,
    /// Whether its work is saved where that was asked for, and `changes` reads it from there once the
    /// sandbox is destroyed. Creation fails if a store was named in vain.
    pub saves_work: bool,
    /// Whether it makes steps.
    pub has_steps: bool,
    /// Whether it can run a command as [another user](crate::Command::user).
    pub has_root: bool,
    /// The id of its saved work.
    pub work_id: Option<String>,
    /// The image that it was made from.
    pub image: Option<ImageId>,
    /// The signal on which the backend announces an end that nobody asked for.
    pub end: EndSignal,
    /// What connects to its ports, for a server that stands before it.
    #[doc(hidden)]
    pub dialer: Option<Arc<dyn Dialer>>,
    pub(crate) forker: Option<Arc<dyn Forker>>,
}

impl Info {
    /// A sandbox made to this specification, and enforced like this.
    pub fn new(spec: &Spec, enforcement: Enforcement) -> Self {
        let left_out =
            spec.asked.workspace.snapshot.as_ref().and_then(|snapshot| snapshot.note_on_left_out());
        Self {
            spec: spec.clone(),
            enforcement,
            hidden: Vec::new(),
            host_directory: None,
            notes: spec.choice.clone().into_iter().chain(left_out).collect(),
            has_gateway: false,
            has_volumes: false,
            saves_work: false,
            has_steps: false,
            has_root: false,
            dialer: None,
            forker: None,
            work_id: None,
            image: None,
            end: EndSignal::default(),
        }
    }

    /// What was asked for.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }
}
