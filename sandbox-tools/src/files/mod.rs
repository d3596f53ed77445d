//! The tools on files. They use the sandbox's API, so they need no shell and obey `[files]` rules.

mod list;
mod read;
mod search;
mod write;

use std::path::{Path, PathBuf};

use cofferdam_runtime::text::printable;
use cofferdam_runtime::{Access, Action, Error, Sandbox, Verdict};
pub(crate) use list::ListFiles;
pub(crate) use read::ReadFile;
pub(crate) use search::SearchFiles;
pub(crate) use write::{EditFile, WriteFile};

use crate::reply::Failure;

fn workspace() -> String {
    ".".into()
}

fn one() -> u32 {
    1
}

/// Shows a path relative to the workspace, if it is in there.
fn show(sandbox: &dyn Sandbox, path: &Path) -> String {
    printable(path.strip_prefix(sandbox.workspace()).unwrap_or(path))
}

/// A model often names a file by its path on the host, which it has from its own client.
pub(crate) fn inside(sandbox: &dyn Sandbox, named: &str) -> PathBuf {
    let named = Path::new(named);
    let on_host = sandbox.host_directory().filter(|_| !named.starts_with(sandbox.workspace()));
    match on_host.and_then(|directory| named.strip_prefix(directory).ok()) {
        Some(relative) => sandbox.workspace().join(relative),
        None => named.into(),
    }
}

/// Says why a file could not be read, if the reason is that it is hidden.
fn explain_hidden(sandbox: &dyn Sandbox, path: &Path, error: Error) -> Failure {
    let whole: PathBuf = sandbox.workspace().join(path).components().collect();
    let is_hidden =
        sandbox.hidden().iter().any(|hidden| whole.starts_with(sandbox.workspace().join(hidden)));
    if !is_hidden || error.io_kind().is_none() {
        return error.into();
    }
    Failure(format!(
        "{} is hidden from the sandbox, because it may hold secrets. Go on without it, or ask the user for what you need from it.",
        show(sandbox, &whole)
    ))
}

/// A walk passes over the rest, so that nobody is asked about a file that the agent did not name.
async fn is_freely_read(sandbox: &dyn Sandbox, path: &Path) -> bool {
    let action = Action::file(Access::Read, path, sandbox.workspace());
    sandbox.gate().consult(&action).await.is_ok_and(|decision| decision.verdict() == Verdict::Allow)
}

fn is_binary(content: &[u8]) -> bool {
    content[..content.len().min(8000)].contains(&0)
}
