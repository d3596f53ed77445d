//! Settings that a start writes into a lasting home, where somebody may have edited them since.

use std::io::ErrorKind;
use std::path::Path;

use cofferdam_runtime::Result;

use crate::files::GuestFiles;

/// The first line of a TOML file that is ours to replace.
const MARK: &[u8] = b"# Written anew at each start. Delete this line to keep your own edits.\n";

/// Writes the file unless it is the sandbox's own. Returns a note if it was not written.
///
/// What an earlier sandbox left in the home must never keep a later one from starting.
pub(crate) async fn write(files: &GuestFiles, path: &Path, content: &[u8]) -> Option<String> {
    let reason = match write_if_ours(files, path, content).await {
        Ok(true) => return None,
        Ok(false) => "the home has one of its own".into(),
        Err(error) => error.to_string(),
    };
    Some(format!("{} does not get the settings for package mirrors: {reason}", path.display()))
}

/// Lets Cargo download in a sandbox that began without that. Its home may have been laid out for working
/// offline, with links to the host's downloads, and a file of settings that says so.
#[cfg(feature = "egress")]
pub(crate) async fn take_cargo_online(files: &GuestFiles, home: &Path, config: &str) -> Result<()> {
    use cofferdam_runtime::backend::FileOperation;

    let file = home.join("config.toml");
    let offline = cofferdam_image::etc::CARGO_OFFLINE.as_bytes();
    if !files.read(&file, 0, offline.len() as u64).await.is_ok_and(|start| start == offline) {
        return write_if_ours(files, &file, config.as_bytes()).await.map(drop);
    }
    for part in ["registry/index", "registry/cache"] {
        match files.perform(&home.join(part), FileOperation::Remove, &Default::default()).await {
            Err(error) if error.io_kind() != Some(ErrorKind::NotFound) => return Err(error),
            _ => {}
        }
    }
    files.write(&file, config.as_bytes()).await
}

async fn write_if_ours(files: &GuestFiles, path: &Path, content: &[u8]) -> Result<bool> {
    let is_ours = match files.read(path, 0, MARK.len() as u64).await {
        Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => true,
        start => start? == MARK,
    };
    if is_ours {
        files.write(path, &[MARK, content].concat()).await?;
    }
    Ok(is_ours)
}
