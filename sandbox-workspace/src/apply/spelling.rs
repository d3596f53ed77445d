//! Notices where a file system takes two spellings for one name, as those of macOS do for `a` and `A`,
//! and for an accent that is written in two ways. The file system is asked, so its rules do not matter.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use cofferdam_layers::paths::parent_of;
use cofferdam_layers::{HostDir, Status, is_missing};
use cofferdam_runtime::text::printable;

/// An editor that saves by renaming can make one listing miss a name.
const MOST_LISTINGS: u32 = 3;

pub(super) struct Spellings<'a> {
    directory: &'a HostDir,
    listings: HashMap<PathBuf, HashSet<OsString>>,
}

impl<'a> Spellings<'a> {
    pub(super) fn new(directory: &'a HostDir) -> Self {
        Self { directory, listings: HashMap::new() }
    }

    /// If the path leads to something that the host spells differently, returns the host's spelling.
    pub(super) fn other(&mut self, path: &Path) -> io::Result<Option<PathBuf>> {
        let mut spelled = PathBuf::new();
        for name in path {
            spelled.push(name);
            if let Some(listed) = self.listed_name(&spelled)? {
                spelled.set_file_name(listed);
            }
        }
        Ok((spelled != path).then_some(spelled))
    }

    /// The name under which the parent lists this path, unless that is the path's own.
    fn listed_name(&mut self, path: &Path) -> io::Result<Option<OsString>> {
        let parent = parent_of(path);
        let name = path.file_name().unwrap_or_default();
        if self.listings.get(parent).is_some_and(|names| names.contains(name)) {
            return Ok(None);
        }
        for _ in 0..MOST_LISTINGS {
            let names = match self.directory.names(parent) {
                Ok(names) => names.into_iter().collect(),
                // A directory may let its files be changed without letting them be listed.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => return Ok(None),
                Err(error) if is_missing(&error) => return Ok(None),
                Err(error) => return Err(error),
            };
            let names = self.listings.entry(parent.into()).insert_entry(names).into_mut();
            if names.contains(name) {
                return Ok(None);
            }
            let Some(status) = self.directory.status(path)? else { return Ok(None) };
            let mut lookalikes = Vec::new();
            for listed in names.iter() {
                let Some(other) = self.directory.status(&parent.join(listed))? else { continue };
                if other.inode == status.inode {
                    return Ok(Some(listed.clone()));
                }
                lookalikes.extend(looks_the_same(&other, &status).then_some(listed));
            }
            // Some network and FUSE file systems make up another inode for each spelling.
            if let [only] = lookalikes[..] {
                return Ok(Some(only.clone()));
            }
        }
        Err(io::Error::other("this file system has it under another spelling of its name"))
    }
}

fn looks_the_same(first: &Status, second: &Status) -> bool {
    let looks = |status: &Status| (status.file_type, status.size, status.modified, status.changed);
    looks(first) == looks(second)
}

/// The cause for a path that cannot be created beside `other`.
pub(super) fn collision(other: &Path) -> io::Error {
    io::Error::other(format!(
        "this file system takes it for the same name as {}, so nothing was changed; rename one of them, or apply the other paths",
        printable(other)
    ))
}
