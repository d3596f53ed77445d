//! What an index stages, as git lists it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::Git;
use super::standing::Staged;

/// A path with an unresolved merge has no entry of its own.
///
/// The keys are bytes, which come in git's own order and compare many times faster than paths.
#[derive(Debug, Clone)]
pub(crate) struct Index(BTreeMap<OsString, Option<Staged>>);

impl Index {
    pub(super) fn read(git: &Git) -> io::Result<Self> {
        let listing = git.bytes(&["ls-files", "--stage", "-v", "-z"], io::empty())?;
        let lines = listing.split(|&byte| byte == 0).filter(|line| !line.is_empty());
        let entries: Option<BTreeMap<_, _>> = lines.map(parse).collect();
        let mut entries =
            entries.ok_or_else(|| io::Error::other("git lists its index in an unknown form"))?;
        // git lists no such flag, and every entry that has it is empty.
        if entries.values().flatten().any(|staged| super::command::is_empty_blob(&staged.id)) {
            super::index::entries(&std::fs::read(git.directory().join("index"))?, |entry| {
                if entry.is_intended()
                    && let Some(Some(staged)) = entries.get_mut(entry.path.as_os_str())
                {
                    staged.flags.intent_to_add = true;
                }
            });
        }
        Ok(Self(entries))
    }

    pub(crate) fn get(&self, path: &Path) -> Option<&Staged> {
        self.0.get(path.as_os_str())?.as_ref()
    }

    pub(crate) fn is_unmerged(&self, path: &Path) -> bool {
        self.0.get(path.as_os_str()) == Some(&None)
    }

    /// The paths at which the other one stages something else, or nothing, and is not in a merge.
    pub(crate) fn changed_in<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a Path> {
        let mut changed = BTreeSet::new();
        let mut own = self.0.iter().peekable();
        let mut others = other.0.iter().peekable();
        while let Some(path) = own.peek().into_iter().chain(others.peek()).map(|it| it.0).min() {
            let before = own.next_if(|(next, _)| *next == path).and_then(|(_, it)| it.as_ref());
            let after = others.next_if(|(next, _)| *next == path).map(|(_, it)| it.as_ref());
            if after != Some(None) && before != after.flatten() {
                changed.insert(Path::new(path));
            }
        }
        changed
    }
}

/// A line is `TAG MODE ID STAGE`, a tab and the path.
fn parse(line: &[u8]) -> Option<(OsString, Option<Staged>)> {
    let tab = line.iter().position(|&byte| byte == b'\t')?;
    let path = OsStr::from_bytes(&line[tab + 1..]);
    let mut fields = str::from_utf8(&line[..tab]).ok()?.split(' ');
    let tag = fields.next()?;
    let mode = u32::from_str_radix(fields.next()?, 8).ok()?;
    let mut staged = Staged::new(mode, fields.next()?);
    staged.flags.assume_unchanged = matches!(tag, "h" | "s");
    staged.flags.skip_worktree = matches!(tag, "S" | "s");
    Some((path.into(), (fields.next()? == "0").then_some(staged)))
}

#[cfg(test)]
mod tests {
    use proptest::collection::btree_map;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn index() -> impl Strategy<Value = Index> {
        let path = "[ab]([-/][ab])?".prop_map(OsString::from);
        let entry = proptest::option::of("[12]".prop_map(|id| Staged::new(0o100_644, id)));
        btree_map(path, entry, 0..8).prop_map(Index)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(5),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn one_pass_finds_what_looking_up_each_path_would(before in index(), after in index()) {
            let paths = before.0.keys().chain(after.0.keys()).map(Path::new);
            let expected = paths.filter(|path| before.get(path) != after.get(path) && !after.is_unmerged(path));
            prop_assert_eq!(before.changed_in(&after), expected.collect());
        }
    }
}
