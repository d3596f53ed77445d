//! Names the home that an agent keeps for one project. It holds conversations, and files that a shell runs,
//! so another project that takes the same path must not get it.

use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cofferdam_leftovers::{Readers, make_private, write_whole};
use sha2::{Digest, Sha256};

use crate::storage::Store;
use crate::{Error, Result};

/// The name is readable in `cofferdam ls`, and differs between two projects with the same last name.
pub(super) fn home_of_project(
    agent: &str,
    workspace: &Path,
    store: Option<&Store>,
) -> Result<String> {
    let path = workspace.canonicalize().unwrap_or_else(|_| workspace.into());
    let last = path.file_name().unwrap_or_default().to_string_lossy();
    let last: String = last.chars().filter(char::is_ascii_alphanumeric).take(32).collect();
    let usual = format!("{agent}-{last}-{}", digest(path.as_os_str().as_encoded_bytes()));
    let Some((store, of_directory)) = store.zip(identity(&path)) else { return Ok(usual) };
    let own = identity(&path.join(".git")).unwrap_or_else(|| of_directory.clone());

    let records = store.path().join("projects");
    let record = records.join(digest(usual.as_bytes()));
    let failed = |error| Error::io("note whose home it is in", &record, error);
    match std::fs::read_to_string(&record) {
        Ok(first) if first == own => return Ok(usual),
        // The directory has become a repository since.
        Ok(first) if first == of_directory => {}
        Ok(_) => return Ok(format!("{usual}-{own}")),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(failed(error)),
    }
    make_private(&records).map_err(failed)?;
    write_whole(&record, Readers::Owner, |mut file| file.write_all(own.as_bytes()))
        .map_err(failed)?;
    Ok(usual)
}

/// A new file may get the inode of a removed one, but not its time of birth.
fn identity(path: &Path) -> Option<String> {
    let found = path.symlink_metadata().ok()?;
    let born =
        found.created().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    Some(digest(format!("{} {}", found.ino(), born.unwrap_or_default().as_nanos()).as_bytes()))
}

fn digest(bytes: &[u8]) -> String {
    hex::encode(&Sha256::digest(bytes)[..4])
}
