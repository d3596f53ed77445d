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
