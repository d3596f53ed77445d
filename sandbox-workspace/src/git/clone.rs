//! Clones a repository with the host's own git, so that no credential enters the sandbox.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use cofferdam_leftovers::{OwnedDirectory, temporary_directory};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Error, ExposeSecret, GitSource, Result, WorkspaceSource};
use tokio::process::Command;

use super::config::without_logins;

/// The login travels in git's environment, which other users cannot read, and not in its arguments.
const HELPER: &str = r#"credential.helper=!f() { printf 'username=%s\npassword=%s\n' "$COFFERDAM_USER" "$COFFERDAM_PASSWORD"; }; f"#;

/// Clones into an empty directory, and checks out the revision.
async fn fetch(source: &GitSource, directory: &Path, timeout: Duration) -> Result<()> {
    let refuse = |reason: String| Error::Workspace { location: redact(source.url()), reason };
    let revision = source.revision();
    if revision.is_some_and(|revision| {
        revision.is_empty() || revision.starts_with('-') || revision.contains(':')
    }) {
        return Err(refuse("the revision is no branch, tag, commit or ref".into()));
    }
    let git = async |args: &[&str]| run(source, directory, args).await?.map_err(refuse);
    let steps = async {
        // A relative path would otherwise be looked up from the new directory.
        let local = Path::new(source.url())
            .canonicalize()
            .ok()
            .and_then(|path| path.into_os_string().into_string().ok());
        let url = local.as_deref().unwrap_or(source.url());
        let checkout = if revision.is_some() { "--no-checkout" } else { "--checkout" };
        git(&["clone", "--quiet", "--no-hardlinks", "--template=", checkout, "--", url, "."])
            .await?;
        let Some(revision) = revision else { return Ok(()) };
        if git(&["checkout", "--quiet", revision, "--"]).await.is_err() {
            // A clone has only branches and tags, and not a ref such as refs/pull/1/head.
            git(&["fetch", "--quiet", "origin", revision]).await?;
            git(&["checkout", "--quiet", "FETCH_HEAD", "--"]).await?;
        }
        Ok(())
    };
    tokio::time::timeout(timeout, steps)
        .await
        .map_err(|_| refuse(format!("the clone took over {timeout:?}")))?
}

/// The inner error is what git said.
async fn run(source: &GitSource, directory: &Path, args: &[&str]) -> Result<Result<(), String>> {
    let git = super::host_git().map_err(|_| Error::Unavailable {
        reason: "git is not on PATH".into(),
        fix: "install git to use a URL as the workspace".into(),
    });
    let mut git = Command::from(git?);
    git.args([
        "-c",
        "protocol.ext.allow=never",
        "-c",
        "core.hooksPath=/dev/null",
        "-c",
        "gc.auto=0",
    ]);
    if let Some((user, password)) = source.login() {
        // The empty value keeps the user's own helpers from storing this login.
        git.args(["-c", "credential.helper=", "-c", HELPER]);
        git.env("COFFERDAM_USER", user.expose_secret())
            .env("COFFERDAM_PASSWORD", password.expose_secret());
    }
    for name in super::REPOSITORY_VARIABLES {
        git.env_remove(name);
    }
    git.args(args).current_dir(directory).env("GIT_TERMINAL_PROMPT", "0").stdin(Stdio::null());
    match git.kill_on_drop(true).output().await {
        Ok(output) if output.status.success() => Ok(Ok(())),
        Ok(output) => Ok(Err(redact(
            &String::from_utf8_lossy(&output.stderr)
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" "),
        ))),
        Err(error) => Err(Error::io("run", "git", error)),
    }
}

pub(super) fn redact(text: &str) -> String {
    String::from_utf8_lossy(&without_logins(text.as_bytes())).into()
}

/// Clones the workspace into a temporary directory, if it is a git URL.
pub(crate) async fn clone_workspace(spec: &Spec) -> Result<Option<OwnedDirectory>> {
    let WorkspaceSource::Git(source) = spec.workspace().source() else { return Ok(None) };
    let clone =
        OwnedDirectory::new(&temporary_directory(), &spec.identity().sandbox().to_string())?;
    fetch(source, clone.path(), spec.limits().lifetime().unwrap_or(Duration::MAX)).await?;
    Ok(Some(clone))
}
