//! Gives `..` and a final slash the meaning that the kernel gives them, before a policy sees the path.

use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use crate::backend::FileOperation;
use crate::workspace::check_path;
use crate::{Error, FileType, Result, Sandbox};

/// The absolute path, in the directory's real place.
pub(super) fn absolute(sandbox: &dyn Sandbox, path: &Path) -> Result<PathBuf> {
    check_path(path)?;
    Ok(sandbox.gate().real_path(sandbox.workspace().join(path)))
}

/// The absolute path with no `.` or `..`. Links after the last `..` are left for the backend.
pub(super) async fn resolve(sandbox: &dyn Sandbox, path: &Path) -> Result<PathBuf> {
    let absolute = absolute(sandbox, path)?;
    let parts: Vec<Component<'_>> = absolute.components().collect();
    let Some(last_up) = parts.iter().rposition(|part| *part == Component::ParentDir) else {
        return Ok(parts.iter().collect());
    };
    let (start, rest) = parts.split_at(last_up + 1);
    let start: PathBuf = start.iter().collect();
    let mut resolved = resolve_directory(sandbox, &start).await?;
    resolved.extend(rest);
    Ok(resolved)
}

/// Resolves a path that is to be looked at. With a final slash it must be a directory, and a link
/// to one is followed.
pub(super) async fn resolve_existing(sandbox: &dyn Sandbox, path: &Path) -> Result<PathBuf> {
    let resolved = resolve(sandbox, path).await?;
    if names_a_directory(path) {
        return resolve_directory(sandbox, &resolved).await;
    }
    Ok(resolved)
}

pub(super) async fn resolve_written(sandbox: &dyn Sandbox, path: &Path) -> Result<PathBuf> {
    if names_a_directory(path) {
        return Err(Error::io("write", path, ErrorKind::IsADirectory));
    }
    resolve(sandbox, path).await
}

/// Resolves a name that is to be taken away. `action` is "remove" or "rename".
pub(super) async fn resolve_removed(
    sandbox: &dyn Sandbox,
    action: &'static str,
    path: &Path,
) -> Result<PathBuf> {
    refuse_final_dots(action, path)?;
    let resolved = resolve(sandbox, path).await?;
    if names_a_directory(path) && !is_directory(sandbox, &resolved).await? {
        return Err(Error::io(action, path, ErrorKind::NotADirectory));
    }
    Ok(resolved)
}

/// Resolves the new name of `from`. Only a directory can get one with a final slash.
pub(super) async fn resolve_renamed(
    sandbox: &dyn Sandbox,
    from: &Path,
    to: &Path,
) -> Result<PathBuf> {
    refuse_final_dots("rename to", to)?;
    if names_a_directory(to) && !is_directory(sandbox, from).await? {
        return Err(Error::io("rename to", to, ErrorKind::NotADirectory));
    }
    resolve(sandbox, to).await
}

async fn resolve_directory(sandbox: &dyn Sandbox, path: &Path) -> Result<PathBuf> {
    sandbox.file(path, FileOperation::ResolveDirectory).await?.into_path()
}

fn refuse_final_dots(action: &'static str, path: &Path) -> Result<()> {
    if matches!(last_name(path), b"." | b"..") {
        let cause = "it ends in \".\" or \"..\"; name the directory itself";
        return Err(Error::io(action, path, std::io::Error::new(ErrorKind::InvalidInput, cause)));
    }
    Ok(())
}

async fn is_directory(sandbox: &dyn Sandbox, path: &Path) -> Result<bool> {
    Ok(sandbox.file(path, FileOperation::Stat).await?.into_entry()?.file_type
        == FileType::Directory)
}

fn names_a_directory(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(b"/") || last_name(path) == b"."
}

/// `Path::file_name` would pass over a final `.`.
fn last_name(path: &Path) -> &[u8] {
    let mut names = path.as_os_str().as_encoded_bytes().rsplit(|&byte| byte == b'/');
    names.find(|name| !name.is_empty()).unwrap_or_default()
}
