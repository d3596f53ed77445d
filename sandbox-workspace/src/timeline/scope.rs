//! Which paths steps are about.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_layers::Node;

use crate::changes::ignored::IgnoreRules;
use crate::git::control::{is_unfinished, within_git};
use crate::private::Private;
use crate::state::{Origin, Part, Parts, State, Trees};

/// Leaves out what the base's rules ignore, secrets, and the locks of a git that is at work.
pub(super) struct Scope {
    origin: Arc<Origin>,
    base: Trees,
    private: Parts<HashSet<PathBuf>>,
    /// They are read when the first path is asked about, since many sandboxes write nothing.
    rules: Option<IgnoreRules>,
}

impl Scope {
    pub(super) fn new(state: &State, private: &Private) -> Self {
        let mut paths = Parts::<HashSet<PathBuf>>::default();
        for (part, path) in private.paths() {
            paths[part].insert(path.clone());
        }
        Self { origin: state.origin.clone(), base: state.base.trees(), private: paths, rules: None }
    }

    /// Whether a sync or a restore has brought other rules.
    pub(super) fn is_outdated_by(&mut self, state: &State) -> bool {
        let base = std::mem::replace(&mut self.base, state.base.trees());
        let has_rules =
            |path: &Path| path.ends_with(".gitignore") || path.ends_with("info/exclude");
        let differ =
            |part| base[part].compare(&self.base[part]).iter().any(|it| has_rules(&it.path));
        self.origin != state.origin || Part::ALL.into_iter().any(differ)
    }

    pub(super) fn takes(&mut self, part: Part, path: &Path, node: &Node) -> bool {
        !matches!(node, Node::Special)
            && !self.leaves_out(part, path, node.as_directory().is_some())
    }

    /// A directory that is left out is so with all that is in it.
    pub(super) fn leaves_out(&mut self, part: Part, path: &Path, is_directory: bool) -> bool {
        let is_in_git = || part == Part::LinkedGit || within_git(path).is_some();
        let is_a_lock = !is_directory && path.file_name().is_some_and(is_unfinished) && is_in_git();
        if is_a_lock || self.private[part].contains(path) {
            return true;
        }
        if part == Part::LinkedGit
            || self.origin.repositories.iter().any(|it| it.work_tree.starts_with(path))
        {
            return false;
        }
        let rules = self.rules.get_or_insert_with(|| IgnoreRules::new(&self.origin, &self.base));
        self.origin.hides(path) || rules.is_ignored(path, is_directory)
    }
}
