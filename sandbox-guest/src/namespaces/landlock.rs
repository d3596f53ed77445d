//! The second line of defence: if a descriptor or a mount ever led outside, Landlock would still refuse.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use cofferdam_wire::namespaces::{Item, Node};
use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
    Scope,
};

use crate::error::Result;

/// The newest rights that we ask for. An older kernel enforces those that it knows.
const TARGET: ABI = ABI::V6;

pub(super) fn apply(items: &[Item], scratch: &OwnedFd) -> Result<()> {
    crate::landlock_tier::rules::check_enforced(restrict(items, scratch))
}

fn restrict(
    items: &[Item],
    scratch: &OwnedFd,
) -> std::result::Result<landlock::RestrictionStatus, Box<dyn std::error::Error>> {
    let read = AccessFs::from_read(TARGET);
    let all = AccessFs::from_all(TARGET);
    let write_files = AccessFs::WriteFile | AccessFs::Truncate;
    let mut rules: Vec<(&Path, BitFlags<AccessFs>)> = vec![
        ("/".as_ref(), read),
        ("/dev".as_ref(), write_files | AccessFs::IoctlDev),
        ("/dev/shm".as_ref(), all),
        ("/proc".as_ref(), write_files),
    ];
    for item in items {
        match &item.node {
            Node::Scratch => rules.push((item.path.as_path(), all)),
            Node::Tree(tree) if tree.writable => rules.push((item.path.as_path(), all)),
            _ => {}
        }
    }
    let mut ruleset = Ruleset::default()
        .handle_access(all)?
        .scope(Scope::from_all(TARGET))?
        .create()?
        .add_rule(PathBeneath::new(scratch.as_fd(), read))?;
    for (path, access) in rules {
        ruleset = ruleset.add_rule(PathBeneath::new(PathFd::new(path)?, access))?;
    }
    Ok(ruleset.restrict_self()?)
}
