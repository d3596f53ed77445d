//! Keeps what root has installed in a named sandbox from one start to the next.
//!
//! A layer fits only the image that it was made on, so its file is named after that image.

use std::path::PathBuf;

use super::NamedSandbox;
use crate::text::printable;
use crate::{Result, Sandbox};

const PREFIX: &str = "system-";

fn layer_file(named: &NamedSandbox, sandbox: &dyn Sandbox) -> Option<PathBuf> {
    let image = sandbox.image().filter(|_| sandbox.has_root())?;
    let digits: String =
        image.digest().rsplit(':').next()?.matches(char::is_alphanumeric).collect();
    Some(named.directory.join(format!("{PREFIX}{digits}.tar")))
}

pub(super) async fn load(
    named: &NamedSandbox,
    sandbox: &dyn Sandbox,
    say: impl Fn(String),
) -> Result<()> {
    if let Some(file) = layer_file(named, sandbox).filter(|file| file.exists()) {
        return sandbox.load_system_layer(&file).await;
    }
    for entry in named.directory.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PREFIX) {
            say(format!(
                "what root had installed is not used, because the image has changed or root is now denied; it stays in {}",
                printable(entry.path())
            ));
        }
    }
    Ok(())
}

pub(super) async fn save(named: &NamedSandbox, sandbox: &dyn Sandbox) -> Result<()> {
    if let Some(file) = layer_file(named, sandbox) {
        sandbox.write_system_layer(&file, true).await?;
    }
    Ok(())
}
