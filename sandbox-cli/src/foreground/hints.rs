//! Names the cause and the option, for failures that come of being in a sandbox.

use std::path::Path;

use cofferdam::config::{find_program, repository_around};
use cofferdam::text::printable;
use cofferdam::{Error, Exit, Sandbox};

use super::Screen;

/// What bubblewrap, Chromium, `unshare` and Podman print when they may not make a namespace.
const NESTED_SANDBOX: [&str; 6] = [
    "bwrap: No permissions to creat",
    "bwrap: Creating new namespace failed",
    "No usable sandbox",
    "Failed to move to new namespace",
    "unshare: unshare failed",
    "cannot clone: Operation not permitted",
];

/// What APT and dpkg print when they cannot write to the system.
const SYSTEM_PACKAGES: [&str; 5] = [
    "E: Could not open lock file",
    "E: List directory /var/lib/apt",
    "E: Unable to locate package",
    "E: Unable to determine a suitable packaging system",
    "requires superuser privilege",
];

/// What the clients of each preset for packages print when they cannot reach their index.
const PACKAGE_CLIENTS: [(&str, &[&str]); 4] = [
    ("pypi", &["No matching distribution found", "Failed to fetch: `"]),
    ("npm", &["npm error code EAI_AGAIN", "npm error code ENOTFOUND", "ERR_PNPM_META_FETCH_FAIL"]),
    ("crates", &["you're using offline mode", "failed to download from `"]),
    ("go", &["/@v/"]),
];

/// What our own `sudo` prints, and a shell where there is none.
const ROOT_IS_DENIED: [&str; 3] = ["under [system]", "sudo: not found", "sudo: command not found"];

/// How to get system packages into this sandbox.
fn for_packages(sandbox: &dyn Sandbox) -> String {
    let hint = if sandbox.has_root() {
        "system packages need root inside; begin with \"sudo apt-get update\", under a policy that has the debian preset"
    } else if sandbox.image().is_some() {
        "this sandbox has no root, and cannot install system packages; --root --policy debian grants sudo, and \
        --set-up 'apt-get install ...' adds them to the image once"
    } else {
        "a sandbox has no root, and cannot install system packages, unless it has an image; install them on the \
        host, or use --image REF with --root or --set-up 'apt-get install ...'"
    };
    hint.into()
}

/// A hint never quotes what the command has printed.
pub(crate) fn for_outcome(
    sandbox: &dyn Sandbox,
    outcome: Result<&Exit, &Error>,
    screen: &Screen,
) -> Option<String> {
    match outcome {
        Ok(exit) => for_exit(sandbox, exit, &screen.last_output()),
        Err(error) => for_error(sandbox, error),
    }
}

fn for_exit(sandbox: &dyn Sandbox, exit: &Exit, last_output: &str) -> Option<String> {
    let has_any = |signs: &[&str]| signs.iter().any(|sign| last_output.contains(sign));
    if exit.success() {
        None
    } else if has_any(&NESTED_SANDBOX) {
        let hint = "a sandbox cannot start another inside itself; turn the program's own off, as with \
            Chromium's --no-sandbox, which \"cofferdam agent\" does for agents";
        Some(hint.into())
    } else if has_any(&SYSTEM_PACKAGES) || (has_any(&ROOT_IS_DENIED) && !sandbox.has_root()) {
        Some(for_packages(sandbox))
    } else if let Some(preset) = missing_preset(last_output)
        && !sandbox.info().has_gateway
    {
        Some(format!("the sandbox has no network; --policy {preset} lets it download packages"))
    } else if has_any(&["not a git repository"]) {
        for_subdirectory(sandbox.host_directory()?)
    } else {
        None
    }
}

/// The preset for the packages that a client says it cannot download.
pub(crate) fn missing_preset(last_output: &str) -> Option<&'static str> {
    let has_any = |signs: &[&str]| signs.iter().any(|sign| last_output.contains(sign));
    PACKAGE_CLIENTS.iter().find(|(_, signs)| has_any(signs)).map(|(preset, _)| *preset)
}

fn for_subdirectory(workspace: &Path) -> Option<String> {
    let top = repository_around(workspace).filter(|top| *top != workspace)?;
    let below = printable(workspace.strip_prefix(top).ok()?);
    Some(format!(
        "the workspace is only a part of the repository; use --workspace {} --workdir {below}",
        printable(top)
    ))
}

fn for_error(sandbox: &dyn Sandbox, error: &Error) -> Option<String> {
    if matches!(error, Error::Denied(denial) if denial.rule == "system.root") && !sandbox.has_root()
    {
        return Some(
            "--root grants it for a sandbox that has an --image, as far as the ceiling does".into(),
        );
    }
    let Error::ProgramNotFound { program, reason } = error else { return None };
    if program == Path::new("sudo") {
        return Some(for_packages(sandbox));
    }
    let workspace = sandbox.host_directory()?;
    let on_host = if program.components().count() > 1 {
        workspace.join(program).canonicalize().ok()?
    } else {
        find_program(program.as_os_str(), Some(workspace))?
    };
    if sandbox.backend() != "process" || sandbox.image().is_some() {
        return Some(
            "only the image's programs are inside; name an image that has this one".into(),
        );
    }
    if reason.contains("interpreter") {
        return Some(
            "--read DIR shows the sandbox an interpreter that is installed elsewhere".into(),
        );
    }
    let directory = printable(on_host.parent().filter(|_| !on_host.starts_with(workspace))?);
    Some(format!(
        "the program is in {directory}, which the sandbox does not see; --read {directory} shows it"
    ))
}
