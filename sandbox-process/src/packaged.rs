//! Copies the files in the host's `/etc` that are just as their packages installed them. Those say
//! nothing about the host, and many programs cannot start without theirs.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use cofferdam_core::text::hex;
use md5::{Digest, Md5};

/// dpkg records the MD5 of each configuration file here.
const DPKG_STATUS: &str = "/var/lib/dpkg/status";
const COPY_PREFIX: &str = "etc-";
const LARGEST_FILE: u64 = 4 << 20;
/// A copy for an earlier set of packages may be mounted in a sandbox that has run for long.
const OLD_COPIES_STAY: Duration = Duration::from_secs(90 * 24 * 60 * 60);

/// These are about users, logins and keys, or would reset the sandbox's `PATH`.
const NEVER_SHOWN: [&str; 17] = [
    "adduser.conf",
    "cron.d",
    "deluser.conf",
    "group",
    "gshadow",
    "init.d",
    "login.defs",
    "pam.conf",
    "pam.d",
    "passwd",
    "profile",
    "security",
    "shadow",
    "ssh",
    "sudo.conf",
    "sudoers",
    "sudoers.d",
];

/// The copy in the cache, which is made anew whenever packages change. A host without dpkg has none.
pub(crate) fn verified_copy(cache: &Path) -> io::Result<Option<PathBuf>> {
    let Ok(status) = fs::metadata(DPKG_STATUS) else { return Ok(None) };
    let name = format!("{COPY_PREFIX}{}-{}-{}", status.len(), status.mtime(), status.mtime_nsec());
    let copy = std::path::absolute(cache)?.join(name);
    if copy.is_dir() {
        return Ok(Some(copy));
    }
    DirBuilder::new().recursive(true).mode(0o700).create(cache)?;
    remove_old_copies(cache);
    let draft = tempfile::Builder::new().prefix(COPY_PREFIX).tempdir_in(cache)?;
    let listing = String::from_utf8_lossy(&fs::read(DPKG_STATUS)?).into_owned();
    copy_unchanged(&listing, "/etc".as_ref(), draft.path())?;
    match fs::rename(draft.path(), &copy) {
        // Another process has made the same copy meanwhile.
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
        renamed => renamed?,
    }
    Ok(Some(copy))
}

fn remove_old_copies(cache: &Path) {
    for entry in fs::read_dir(cache).into_iter().flatten().flatten() {
        let age = entry.metadata().and_then(|found| found.modified()).map(|time| time.elapsed());
        let is_copy = entry.file_name().as_encoded_bytes().starts_with(COPY_PREFIX.as_bytes());
        if is_copy && matches!(age, Ok(Ok(age)) if age > OLD_COPIES_STAY) {
            // A copy that stays only takes a little room.
            fs::remove_dir_all(entry.path()).ok();
        }
    }
}

/// Each path beneath `/etc` that the listing names, with its digest.
fn configuration_files(listing: &str) -> impl Iterator<Item = (&Path, &str)> {
    listing.lines().filter_map(|line| {
        let mut words = line.strip_prefix(" /etc/")?.split(' ');
        let path = Path::new(words.next()?);
        let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
        let is_allowed = !NEVER_SHOWN.iter().any(|never| path.starts_with(never));
        Some((path, words.next()?)).filter(|_| is_plain && is_allowed)
    })
}

fn copy_unchanged(listing: &str, etc: &Path, copy: &Path) -> io::Result<()> {
    // The sandbox may have another user id than we have, whatever our umask.
    let make_public =
        |directory: &Path| fs::set_permissions(directory, Permissions::from_mode(0o755));
    make_public(copy)?;
    for (path, digest) in configuration_files(listing) {
        let is_public =
            |path: &Path| etc.join(path).metadata().is_ok_and(|it| it.mode() & 0o004 != 0);
        let Ok(metadata) = etc.join(path).symlink_metadata() else { continue };
        if !metadata.is_file() || metadata.len() > LARGEST_FILE || !path.ancestors().all(is_public)
        {
            continue;
        }
        let Ok(content) = fs::read(etc.join(path)) else { continue };
        if hex(&Md5::digest(&content)) != digest {
            continue;
        }
        let target = copy.join(path);
        fs::create_dir_all(target.parent().unwrap_or(copy))?;
        for directory in path.ancestors().skip(1) {
            make_public(&copy.join(directory))?;
        }
        fs::write(&target, content)?;
        fs::set_permissions(&target, Permissions::from_mode(metadata.mode() & 0o755))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_public_files_that_match_their_packages_digest_are_copied() {
        let etc = tempfile::tempdir().unwrap();
        let copy = tempfile::tempdir().unwrap();
        fs::set_permissions(etc.path(), Permissions::from_mode(0o755)).unwrap();
        let mut listing = "Package: a\nConffiles:\n".to_owned();
        for (name, content, mode) in [
            ("same", "packaged", 0o644),
            ("edited", "password", 0o644),
            ("private", "packaged", 0o600),
            ("sudoers", "packaged", 0o644),
        ] {
            fs::write(etc.path().join(name), content).unwrap();
            fs::set_permissions(etc.path().join(name), Permissions::from_mode(mode)).unwrap();
            listing += &format!(" /etc/{name} {}\n", hex(&Md5::digest("packaged")));
        }
        copy_unchanged(&listing, etc.path(), copy.path()).unwrap();
        let copied: Vec<_> =
            fs::read_dir(copy.path()).unwrap().map(|it| it.unwrap().file_name()).collect();
        assert_eq!(copied, ["same"]);
    }
}
