//! Writes a file so that nobody ever finds half of it.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::sys;

/// Who may read a new file. One that replaces another keeps that one's mode.
#[derive(Debug, Clone, Copy)]
pub enum Readers {
    /// Only its owner.
    Owner = 0o600,
    /// Whoever the umask lets.
    Any = 0o666,
}

/// Has `fill` write a file, which gets its name only when it is whole and on the disk. A device or a pipe
/// is written in place. A link stays a link, and the file that it leads to is replaced.
pub fn write_whole(
    path: &Path,
    readers: Readers,
    fill: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<()> {
    let existing = fs::metadata(path).ok();
    // Such a name can stand for an open descriptor, whose file must not be replaced.
    let is_stream =
        path.starts_with("/proc") || (path.starts_with("/dev") && !path.starts_with("/dev/shm"));
    if is_stream || existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return fill(&File::create(path)?);
    }
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let directory = path.parent().unwrap_or(&path);
    let mut builder = tempfile::Builder::new();
    builder.prefix(".partial-").permissions(Permissions::from_mode(readers as u32));

    // A file with no name leaves nothing behind if this process is killed.
    let (file, name) = match sys::create_nameless(directory, readers as u32) {
        Ok(file) => (file, None),
        Err(_) => match builder.tempfile_in(directory).map(|draft| draft.into_parts()) {
            Ok((file, name)) => (file, Some(name)),
            // Only the file itself is ours to write.
            Err(error) if error.kind() == ErrorKind::PermissionDenied && existing.is_some() => {
                return fill(&File::create(&path)?);
            }
            Err(error) => return Err(error),
        },
    };
    if let Some(existing) = existing {
        file.set_permissions(existing.permissions())?;
    }
    fill(&file)?;
    file.sync_all()?;
    let name = match name {
        Some(name) => name,
        None => builder.make_in(directory, |name| sys::give_name(&file, name))?.into_temp_path(),
    };
    name.persist(&path)?;
    match File::open(directory) {
        // A directory that can be written but not listed cannot be synced.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        opened => opened?.sync_all(),
    }
}
