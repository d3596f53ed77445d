//! The one decision on how a host directory gets inside a sandbox. It does no I/O.

use crate::Part;

/// How a directory gets inside.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// The directory starts empty, and is writable.
    Empty,
    /// An overlay over the frozen layers receives the writes.
    Overlay,
    /// A read-only overlay shows the frozen layers.
    ReadOnlyOverlay,
    /// The host's directory is mounted, and writes reach it at once.
    Bind,
    /// A directory is mounted read-only: the host's own, or one that holds a frozen workspace.
    ReadOnlyBind,
    /// The backend provides an empty, writable directory, and the host fills it.
    Copy,
    /// Works like [`Copy`](Self::Copy), and its changes are applied to the host's directory after
    /// each command.
    Mirror,
    /// The host fills a directory that the backend then makes read-only.
    ReadOnlyCopy,
}

impl Method {
    /// Whether the backend has to provide an empty, writable directory.
    pub fn starts_empty(self) -> bool {
        matches!(self, Self::Empty | Self::Copy | Self::Mirror)
    }
}

/// What a directory is to the sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The workspace.
    Workspace,
    /// The git directory of a workspace that is a worktree or a submodule.
    LinkedGit,
    /// A volume.
    Volume,
    /// A further host path that the caller has made readable.
    Readable,
}

impl Purpose {
    /// The part of the workspace that it is, if any.
    pub fn part(self) -> Option<Part> {
        match self {
            Self::Workspace => Some(Part::Workspace),
            Self::LinkedGit => Some(Part::LinkedGit),
            Self::Volume | Self::Readable => None,
        }
    }
}

/// Where the caller wants the sandbox's writes to a directory to go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Writes {
    Refused,
    KeptApart,
    ReachTheHost,
}

/// Whether a backend can do something for one sandbox.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Ability {
    /// The backend can do it.
    Yes,
    /// The backend never can, or the caller has chosen otherwise.
    #[default]
    No,
    /// The backend usually can, but not here. The user is told the reason.
    Blocked(String),
}

/// What a backend can do with host directories. By default it can mount nothing.
#[derive(Debug, Clone, Default)]
pub struct Abilities {
    /// Lay an overlay over the workspace and over its git directory.
    pub overlay: Ability,
    /// Mount the workspace so that writes reach the host.
    pub bind_workspace: Ability,
    /// Mount volumes so that writes reach the host.
    pub bind_volumes: bool,
    /// Mount the workspace and volumes read-only.
    pub bind_read_only: bool,
    /// Mount readable paths.
    pub bind_readable: bool,
    /// Cover a directory that lies within a readable path.
    pub mask_within_readable: bool,
}

pub(super) fn choose(purpose: Purpose, writes: Writes, abilities: &Abilities) -> Method {
    let can_overlay = abilities.overlay == Ability::Yes;
    match (purpose, writes) {
        (Purpose::Readable, _) if abilities.bind_readable => Method::ReadOnlyBind,
        (Purpose::Readable, _) => Method::ReadOnlyCopy,

        // git refreshes its index even to show a status, so this is writable wherever that is cheap.
        (Purpose::LinkedGit, _) if can_overlay => Method::Overlay,
        (Purpose::Workspace, Writes::Refused) if can_overlay => Method::ReadOnlyOverlay,
        (_, Writes::Refused) if abilities.bind_read_only => Method::ReadOnlyBind,
        (_, Writes::Refused) => Method::ReadOnlyCopy,

        // The user's repository is never written directly. Commits are carried back once they are verified.
        (Purpose::LinkedGit, _) => Method::Copy,
        (_, Writes::KeptApart) if can_overlay => Method::Overlay,
        (_, Writes::KeptApart) => Method::Copy,

        (Purpose::Workspace, _) if abilities.bind_workspace == Ability::Yes => Method::Bind,
        (Purpose::Volume, _) if abilities.bind_volumes => Method::Bind,
        (_, Writes::ReachTheHost) => Method::Mirror,
    }
}

/// What to tell the user if the workspace got a slower method than it usually would.
pub(super) fn explain(workspace: Method, abilities: &Abilities) -> Option<String> {
    match (workspace, &abilities.overlay, &abilities.bind_workspace) {
        (Method::Copy, Ability::Blocked(reason), _) => {
            Some(format!("the workspace is copied, because {reason}"))
        }
        (Method::Mirror, _, Ability::Blocked(reason)) => Some(format!(
            "the workspace is copied, and its changes are applied after each command, because {reason}"
        )),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::Method::*;
    use super::*;

    const WRITES: [Writes; 3] = [Writes::Refused, Writes::KeptApart, Writes::ReachTheHost];

    fn with_bits(bits: u8) -> Abilities {
        let has = |bit: u8| bits & (1 << bit) != 0;
        let ability = |bit| if has(bit) { Ability::Yes } else { Ability::No };
        Abilities {
            overlay: ability(0),
            bind_workspace: ability(1),
            bind_volumes: has(2),
            bind_read_only: has(3),
            bind_readable: has(4),
            mask_within_readable: false,
        }
    }

    #[test]
    fn the_cheapest_method_that_the_backend_has_is_chosen() {
        let methods =
            |purpose, bits| WRITES.map(|writes| choose(purpose, writes, &with_bits(bits)));
        assert_eq!(methods(Purpose::Workspace, 0b11111), [ReadOnlyOverlay, Overlay, Bind]);
        assert_eq!(methods(Purpose::Workspace, 0b11110), [ReadOnlyBind, Copy, Bind]);
        assert_eq!(methods(Purpose::Workspace, 0), [ReadOnlyCopy, Copy, Mirror]);
        assert_eq!(methods(Purpose::LinkedGit, 0b11110), [ReadOnlyBind, Copy, Copy]);
    }

    #[test]
    fn writes_reach_the_host_only_where_the_caller_asked_for_that() {
        for bits in 0..32 {
            for purpose in [Purpose::Workspace, Purpose::LinkedGit, Purpose::Volume] {
                for writes in WRITES {
                    let method = choose(purpose, writes, &with_bits(bits));
                    let is_wanted = writes == Writes::ReachTheHost && purpose != Purpose::LinkedGit;
                    assert_eq!(matches!(method, Bind | Mirror), is_wanted, "{purpose:?} {bits:b}");
                }
            }
        }
    }

    #[test]
    fn a_copy_is_explained_only_if_something_was_in_the_way() {
        let blocked = Abilities { overlay: Ability::Blocked("of this".into()), ..with_bits(0) };
        assert_eq!(explain(Copy, &blocked).unwrap(), "the workspace is copied, because of this");
        assert_eq!(explain(Copy, &with_bits(0)), None);
        assert_eq!(explain(Bind, &blocked), None);
    }
}
