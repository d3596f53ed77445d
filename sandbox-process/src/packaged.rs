//! Copies the files in the host's `/etc` that are just as their packages installed them. Those say
//! nothing about the host, and many programs cannot start without theirs.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use cofferdam_leftovers::make_private;
use cofferdam_runtime::secrets::holds_credential;
use md5::{Digest, Md5};

/// dpkg records the MD5 of each configuration file here.
const DPKG_STATUS: &str = "/var/lib/dpkg/status";
/// ucf records here those that a package writes as it is installed.
const UCF_DIGESTS: &str = "/var/lib/ucf/hashfile";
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
    let name =
        format!("{COPY_PREFIX}2-{}-{}-{}", status.len(), status.mtime(), status.mtime_nsec());
    let copy = std::path::absolute(cache)?.join(name);
    if copy.is_dir() {
        return Ok(Some(copy));
    }
    make_private(cache)?;
    remove_old_copies(cache);
    let draft = tempfile::Builder::new().prefix(COPY_PREFIX).tempdir_in(cache)?;
    let listing = String::from_utf8_lossy(&fs::read(DPKG_STATUS)?).into_owned();
    let generated = fs::read_to_string(UCF_DIGESTS).unwrap_or_default();
    copy_unchanged((&listing, &generated), "/etc".as_ref(), draft.path())?;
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

/// Each path beneath `/etc` that dpkg or ucf names, with its digest and whether it was generated here.
fn configuration_files<'a>(
    (of_dpkg, of_ucf): (&'a str, &'a str),
) -> impl Iterator<Item = (&'a Path, &'a str, bool)> {
    let shipped = of_dpkg.lines().filter_map(|line| {
        let mut words = line.strip_prefix(" /etc/")?.split(' ');
        Some((Path::new(words.next()?), words.next()?, false))
    });
    let generated = of_ucf.lines().filter_map(|line| {
        let (digest, path) = line.split_once(' ')?;
        Some((Path::new(path.trim_start().strip_prefix("/etc/")?), digest, true))
    });
    shipped.chain(generated).filter(|(path, ..)| {
        let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
        is_plain && !NEVER_SHOWN.iter().any(|never| path.starts_with(never))
    })
}

fn copy_unchanged(listings: (&str, &str), etc: &Path, copy: &Path) -> io::Result<()> {
    // The sandbox may have another user id than we have, whatever our umask.
    let make_public =
        |directory: &Path| fs::set_permissions(directory, Permissions::from_mode(0o755));
    make_public(copy)?;
    for (path, digest, is_generated) in configuration_files(listings) {
        let is_public =
            |path: &Path| etc.join(path).metadata().is_ok_and(|it| it.mode() & 0o004 != 0);
        let Ok(metadata) = etc.join(path).symlink_metadata() else { continue };
        if !metadata.is_file() || metadata.len() > LARGEST_FILE || !path.ancestors().all(is_public)
        {
            continue;
        }
        let Ok(content) = fs::read(etc.join(path)) else { continue };
        if hex::encode(Md5::digest(&content)) != digest
            || (is_generated && holds_credential(&content))
        {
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
            listing += &format!(" /etc/{name} {}\n", hex::encode(Md5::digest("packaged")));
        }
        let mut generated = String::new();
        for (name, content) in [("made", "colour = red"), ("login", "password = madeup-123")] {
            fs::write(etc.path().join(name), content).unwrap();
            generated += &format!("{}  /etc/{name}\n", hex::encode(Md5::digest(content)));
        }
        copy_unchanged((&listing, &generated), etc.path(), copy.path()).unwrap();
        let mut copied: Vec<_> =
            fs::read_dir(copy.path()).unwrap().map(|it| it.unwrap().file_name()).collect();
        copied.sort();
        assert_eq!(copied, ["made", "same"]);
    }
}
