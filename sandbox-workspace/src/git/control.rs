//! Which files in a git directory can make git run code.
//!
//! Hooks and configuration are the known ones, but `commondir` redirects both, and a rebase's list
//! of steps can hold commands. So this lists what is only data, and distrusts the rest.

use std::ffi::OsStr;
use std::path::Path;

/// The names beneath the first `.git` in a path, if it has one.
pub(crate) fn within_git(path: &Path) -> Option<Vec<&OsStr>> {
    let mut names = path.iter().skip_while(|name| !name.eq_ignore_ascii_case(".git"));
    names.next().map(|_| names.collect())
}

/// Whether the path is in the directory of jj, whose files fit only the repository that they were made with.
pub(crate) fn is_within_jj(path: &Path) -> bool {
    path.iter().any(|name| name.eq_ignore_ascii_case(".jj"))
}

/// Whether a name in a git directory is that of a lock, or of a file that git is still writing.
pub(crate) fn is_unfinished(name: &OsStr) -> bool {
    let name = name.as_encoded_bytes();
    let is_temporary = ["tmp_obj_", "tmp_pack_", "tmp_idx_", "tmp_rev_"]
        .iter()
        .any(|prefix| name.starts_with(prefix.as_bytes()));
    is_temporary || name.ends_with(b".lock") || name == b"gc.pid"
}

/// Whether a path in a git directory is that of an object, a pack or a large file. Their names are made
/// from their content, so they never change.
pub(crate) fn is_object(path: &Path) -> bool {
    let is_hexadecimal = |name: &str| name.bytes().all(|byte| byte.is_ascii_hexdigit());
    let names: Vec<&str> = path.iter().rev().take(5).map_while(|name| name.to_str()).collect();
    match names[..] {
        [name, "pack", "objects", ..] => {
            let extension = name.strip_prefix("pack-").and_then(|name| name.rsplit('.').next());
            matches!(extension, Some("pack" | "idx" | "rev"))
        }
        [name, _, _, "objects", "lfs"] => name.len() == 64 && is_hexadecimal(name),
        [name, fan, "objects", ..] => {
            fan.len() == 2 && is_hexadecimal(fan) && name.len() >= 38 && is_hexadecimal(name)
        }
        _ => false,
    }
}

/// Whether a file at this path could make the host's git run code.
pub fn is_control_file(path: &Path) -> bool {
    is_within_jj(path)
        || within_git(path).is_some_and(|names| {
            !is_data(&names.iter().map(|name| name.to_str().unwrap_or("")).collect::<Vec<_>>())
        })
}

/// Whether a path, relative to a git directory, is git's own bookkeeping: objects, refs, reflogs, the
/// index, locks and notes on the last command. Those come home as commits, and never as files.
pub(crate) fn is_bookkeeping(path: &Path) -> bool {
    let names: Vec<&str> = path.iter().map(|name| name.to_str().unwrap_or("")).collect();
    match names[..] {
        ["objects", "info", name] => !name.contains("alternates"),
        ["objects" | "refs" | "logs" | "reftable" | "rr-cache" | "lfs", ..] | ["info", "refs"] => {
            true
        }
        [
            "index" | "packed-refs" | "AUTO_MERGE" | "MERGE_MODE" | "MERGE_RR" | "gc.log"
            | "gc.pid",
        ] => true,
        [name] => {
            ["HEAD", "MSG", ".lock"].iter().any(|ending| name.ends_with(ending))
                || name.starts_with("sharedindex.")
        }
        _ => false,
    }
}

fn is_data(names: &[&str]) -> bool {
    match names {
        ["objects", "info", name] => !name.contains("alternates"),
        ["objects" | "refs" | "logs" | "reftable", _, ..] | ["lfs", "objects", ..] => true,
        ["info", "exclude" | "refs"] => true,
        ["index" | "packed-refs" | "shallow" | "description" | "AUTO_MERGE" | "MERGE_MODE"] => true,
        [name] => {
            name.ends_with("HEAD") || name.ends_with("MSG") || name.starts_with("sharedindex.")
        }
        // A submodule's name may have slashes, so we cannot tell where its directory starts.
        ["modules", rest @ ..] => {
            let is_control = |name: &&str| {
                ["hooks", "config", "config.worktree", "commondir"].contains(&&*name.to_lowercase())
            };
            let is_steps = |name: &&str| {
                name.starts_with("rebase-") || *name == "sequencer" || name.contains("alternates")
            };
            !rest.iter().any(|name| is_control(name) || is_steps(name))
                && (1..rest.len()).any(|start| is_data(&rest[start..]))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_data_is_trusted() {
        for path in [
            "src/config",
            "hooks/pre-commit",
            ".gitignore",
            ".git/HEAD",
            ".git/index",
            ".git/objects/ab/cd",
            ".git/refs/heads/config",
            ".git/modules/a/b/HEAD",
        ] {
            assert!(!is_control_file(path.as_ref()), "{path}");
        }
        for path in [
            ".git/config",
            ".GIT/config",
            ".git/hooks/pre-commit",
            ".git/commondir",
            ".git/rebase-merge/git-rebase-todo",
            ".git/objects/info/alternates",
            ".git/modules/refs/a/config",
            ".git/modules/a/refs/hooks/post-checkout",
            "vendor/x/.git/hooks/pre-push",
            "vendor/x/.git",
        ] {
            assert!(is_control_file(path.as_ref()), "{path}");
        }
    }
}
