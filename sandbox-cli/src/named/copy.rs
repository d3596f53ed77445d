//! `cofferdam cp`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam::text::first_few;
use cofferdam::{Error, FileType, Result};

use super::connect;

/// Splits `NAME:PATH`. A host's path that has a colon can be written with `./` before it.
fn in_sandbox(place: &Path) -> Option<(&str, &Path)> {
    let bytes = place.as_os_str().as_bytes();
    let colon = bytes.iter().position(|&byte| byte == b':')?;
    let name = str::from_utf8(&bytes[..colon]).ok().filter(|name| !name.contains('/'))?;
    let path = match &bytes[colon + 1..] {
        b"" => b".",
        path => path,
    };
    Some((name, Path::new(OsStr::from_bytes(path))))
}

/// As with `cp`, a copy to a directory goes into that.
fn destination(source: &Path, target: &Path, is_directory: bool) -> PathBuf {
    let ends_in_slash = target.as_os_str().as_bytes().ends_with(b"/");
    match source.file_name() {
        Some(name) if is_directory || ends_in_slash => target.join(name),
        _ => target.into(),
    }
}

pub(crate) async fn copy(source: &Path, target: &Path) -> Result<u8> {
    let transfer = match (in_sandbox(source), in_sandbox(target)) {
        (Some((name, source)), None) => {
            let sandbox = connect(name).await?;
            sandbox.copy_out(source, destination(source, target, target.is_dir())).await?
        }
        (None, Some((name, target))) => {
            let sandbox = connect(name).await?;
            let found = sandbox.stat_target(target).await;
            let is_directory = found.is_ok_and(|found| found.file_type == FileType::Directory);
            sandbox.copy_in(source, destination(source, target, is_directory)).await?
        }
        _ => {
            let reason =
                "write NAME:PATH for one of the two, as in \"cofferdam cp dev:report.html .\"";
            return Err(Error::invalid("usage", reason));
        }
    };
    if transfer.skipped.is_empty() {
        return Ok(0);
    }
    let skipped = first_few(&transfer.skipped);
    Err(Error::Other(
        format!("special files, and links that lead out of the tree, were not copied: {skipped}")
            .into(),
    ))
}
