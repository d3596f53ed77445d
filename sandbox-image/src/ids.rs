//! The range of the host's ids that root inside and the other users of an image can have. It blocks.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::LazyLock;

use cofferdam_wire::root::{Handover, IdRange, OWNERS_ARGUMENT, RANGE_LENGTH};
use cofferdam_wire::{OsBytes, encode_plan};
use rustix::process::geteuid;

use crate::guest_command;

/// These ids are far above the ranges that distributions, systemd and container engines hand out.
const FIRST_OF_ROOTS_RANGE: u32 = 0x7200_0000;

/// The range that this process may use, if it has one.
pub fn available() -> Option<&'static IdRange> {
    static RANGE: LazyLock<Option<IdRange>> =
        LazyLock::new(|| if geteuid().is_root() { of_root() } else { subordinate() });
    RANGE.as_ref()
}

fn of_root() -> Option<IdRange> {
    let last = FIRST_OF_ROOTS_RANGE + RANGE_LENGTH - 1;
    let is_usable = is_mapped_here(FIRST_OF_ROOTS_RANGE) && is_mapped_here(last);
    is_usable.then_some(IdRange {
        first_uid: FIRST_OF_ROOTS_RANGE,
        first_gid: FIRST_OF_ROOTS_RANGE,
        mappers: None,
    })
}

/// Whether this process's user namespace has a user and a group with this id.
pub fn is_mapped_here(id: u32) -> bool {
    ["/proc/self/uid_map", "/proc/self/gid_map"].into_iter().all(|map| is_mapped(&read(map), id))
}

fn is_mapped(map: &str, id: u32) -> bool {
    map.lines().any(|line| {
        match line.split_whitespace().flat_map(str::parse::<u64>).collect::<Vec<_>>()[..] {
            [first, _, count] => (first..first + count).contains(&id.into()),
            _ => false,
        }
    })
}

fn subordinate() -> Option<IdRange> {
    let uid = geteuid().as_raw().to_string();
    let users = read("/etc/passwd");
    let own_line = users.lines().find(|line| line.split(':').nth(2) == Some(&uid));
    let name = own_line.and_then(|line| line.split(':').next()).map(String::from);
    let name = name.or_else(|| std::env::var("USER").ok()).unwrap_or_default();
    let range = IdRange {
        first_uid: first_subordinate(&read("/etc/subuid"), [&uid, &name])?,
        first_gid: first_subordinate(&read("/etc/subgid"), [&uid, &name])?,
        mappers: Some([find_program("newuidmap")?, find_program("newgidmap")?].map(OsBytes::new)),
    };
    // The two programs are set-id ones, which do not work in every container and service.
    let works = take_back(&range, "".as_ref()).is_ok();
    works.then_some(range)
}

fn first_subordinate(table: &str, names: [&str; 2]) -> Option<u32> {
    table.lines().find_map(|line| {
        let [owner, first, count] = line.trim().split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let first: u32 = first.parse().ok()?;
        let is_enough =
            count.parse::<u32>().ok()? >= RANGE_LENGTH && first.checked_add(RANGE_LENGTH).is_some();
        (names.contains(&owner) && is_enough).then_some(first)
    })
}

fn find_program(name: &str) -> Option<PathBuf> {
    let places = std::env::var_os("PATH")?;
    let mut candidates = std::env::split_paths(&places).map(|place| place.join(name));
    candidates.find(|path| path.is_absolute() && path.is_file())
}

fn read(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// Gives a tree that may have files of subordinate ids back to this user, so that it can be read and
/// removed. Root needs nothing of the kind.
pub fn reclaim(tree: &Path) -> io::Result<()> {
    match available().filter(|range| range.mappers.is_some() && tree.exists()) {
        Some(range) => take_back(range, tree),
        None => Ok(()),
    }
}

fn take_back(range: &IdRange, tree: &Path) -> io::Result<()> {
    let tree = OsBytes::new(tree);
    hand_over(&Handover { range: range.clone(), tree, owners: None, shared: None })
}

pub(crate) fn hand_over(plan: &Handover) -> io::Result<()> {
    let mut command = guest_command()?;
    command.arg(OWNERS_ARGUMENT).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut helper = command.spawn()?;
    let sent = helper.stdin.take().map(|mut input| input.write_all(&encode_plan(plan)));
    let output = helper.wait_with_output()?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim()));
    }
    sent.unwrap_or(Ok(()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_usable_only_within_a_mapped_range() {
        let container = "  0  1000  1\n  1  100000  65536\n";
        assert!(is_mapped(container, 65534) && !is_mapped(container, FIRST_OF_ROOTS_RANGE));
        assert!(!is_mapped("0 1000 1\n", 65534));
    }

    #[test]
    fn only_a_whole_range_of_this_users_is_taken() {
        let table =
            "other:100000:65536\nme:200000:100\n# note\nme:4294967290:65536\n501:300000:65536\r\n";
        assert_eq!(first_subordinate(table, ["501", "me"]), Some(300_000));
        assert_eq!(first_subordinate(table, ["502", "me"]), None);
    }
}
