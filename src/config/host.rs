//! Looks things up on the host, from where the user stands.

use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// The address of a repository's remote `origin`, without any login.
pub(super) fn origin_of(project: &Path) -> Option<String> {
    let mut git = cofferdam_workspace::host_git().ok()?;
    git.args(["config", "--local", "remote.origin.url"]).current_dir(project);
    // Where git cannot say, the project has no origin that an entry could match.
    let output = git.output().ok().filter(|output| output.status.success())?;
    Some(crate::GitSource::new(String::from_utf8_lossy(&output.stdout).trim()).url().into())
}

/// The top of the repository that holds a directory. One that holds the whole home directory, as a
/// repository of dotfiles does, is nobody's project.
pub fn repository_around(directory: &Path) -> Option<&Path> {
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok()).unwrap_or_default();
    let mut candidates = directory.ancestors().take_while(|above| !home.starts_with(above));
    candidates.find(|above| above.join(".git/HEAD").exists() || above.join(".git").is_file())
}

/// The real path of the program that the user's shell would run. A workspace is not trusted to say
/// what of the host a sandbox sees, so directories of `PATH` inside it are passed over.
pub fn find_program(name: &OsStr, workspace: Option<&Path>) -> Option<PathBuf> {
    let workspace = workspace.and_then(|workspace| workspace.canonicalize().ok());
    let is_trusted = |directory: &PathBuf| {
        directory.is_absolute()
            && directory
                .canonicalize()
                .is_ok_and(|real| !workspace.iter().any(|it| real.starts_with(it)))
    };
    let is_program = |file: &PathBuf| {
        file.metadata()
            .is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
    };
    let path = std::env::var_os("PATH")?;
    let mut candidates = std::env::split_paths(&path).filter(is_trusted).map(|bin| bin.join(name));
    candidates.find(is_program)?.canonicalize().ok()
}
