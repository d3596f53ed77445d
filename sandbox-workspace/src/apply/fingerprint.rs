//! Tells one version of a file from another by its content.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use cofferdam_layers::format::StoredPath;
use cofferdam_layers::{HostDir, Status, is_missing};
use cofferdam_runtime::FileType;
use serde::{Deserialize, Serialize};

use crate::blocking::Job;
use crate::changes::{Digest, digest_of};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Fingerprint {
    File { mode: u32, digest: Digest },
    Symlink(StoredPath),
    Directory,
    Special,
}

impl Fingerprint {
    /// Returns `None` if the path does not exist.
    pub(super) fn read(directory: &HostDir, path: &Path, job: &Job) -> io::Result<Option<Self>> {
        Ok(Self::read_with_status(directory, path, job)?.map(|(fingerprint, _)| fingerprint))
    }

    pub(super) fn read_with_status(
        directory: &HostDir,
        path: &Path,
        job: &Job,
    ) -> io::Result<Option<(Self, Status)>> {
        let Some(status) = directory.status(path)? else { return Ok(None) };
        let read = match status.file_type {
            FileType::File => open_even_if_closed(directory, path, &status)
                .and_then(|file| digest_of(file, job))
                .map(|digest| Self::File { mode: status.mode & 0o777, digest }),
            FileType::Symlink => {
                directory.read_link(path).map(|target| Self::Symlink(StoredPath(target)))
            }
            FileType::Directory => Ok(Self::Directory),
            _ => Ok(Self::Special),
        };
        match read {
            Ok(fingerprint) => Ok(Some((fingerprint, status))),
            // The user has removed it since we looked.
            Err(error) if is_missing(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// A sandbox can make a file that its owner cannot read, and an undo must still check it.
pub(super) fn open_even_if_closed(
    directory: &HostDir,
    path: &Path,
    status: &Status,
) -> io::Result<File> {
    match directory.open_file(path) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied && status.mode & 0o400 == 0 => {
            directory.set_mode(path, status.mode | 0o400)?;
            let opened = directory.open_file(path);
            directory.set_mode(path, status.mode)?;
            opened
        }
        other => other,
    }
}
