//! Python's installations and virtual environments.

use std::fs;
use std::path::{Path, PathBuf};

use super::ToolchainFinder;

const USUAL_ENVIRONMENTS: [&str; 2] = [".venv", "venv"];

/// All that an environment needs. It may share its directory with a project.
const PARTS_OF_AN_ENVIRONMENT: [&str; 7] =
    ["bin", "etc", "include", "lib", "lib64", "pyvenv.cfg", "share"];

const MOST_LINKS: usize = 8;

/// Whether the directory has a standard library.
pub(super) fn is_installed_in(root: &Path) -> bool {
    let is_library = |entry: fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        (name.starts_with("python3") || name.starts_with("pypy3"))
            && entry.path().join("os.py").is_file()
    };
    root.join("bin/pydoc3").exists()
        || fs::read_dir(root.join("lib")).into_iter().flatten().flatten().any(is_library)
}

pub(super) fn show_environment(finder: &mut ToolchainFinder<'_>, root: &Path) -> bool {
    if finder.examine(root).is_none() {
        return false;
    }
    for part in PARTS_OF_AN_ENVIRONMENT.map(|name| root.join(name)) {
        match part.symlink_metadata() {
            Ok(metadata) if metadata.is_symlink() => finder.layout.mirror(&part),
            Ok(metadata) => finder.layout.show(&part, &metadata),
            Err(_) => {}
        }
    }
    true
}

/// A virtual environment links to an interpreter that need not be on `PATH`. The workspace is not
/// trusted, so its link can bring in an installation of Python, and nothing else.
pub(super) fn add_for_workspace(finder: &mut ToolchainFinder<'_>) {
    let Some(workspace) = finder.workspace.0 else { return };
    for environment in USUAL_ENVIRONMENTS {
        if let Some(interpreter) =
            first_absolute_target(workspace.join(environment).join("bin/python"))
        {
            add_interpreter(finder, &interpreter);
        }
    }
}

fn first_absolute_target(mut link: PathBuf) -> Option<PathBuf> {
    for _ in 0..MOST_LINKS {
        let target = fs::read_link(&link).ok()?;
        if target.is_absolute() {
            return Some(target);
        }
        link.set_file_name(target);
    }
    None
}

fn add_interpreter(finder: &mut ToolchainFinder<'_>, named: &Path) -> Option<()> {
    let named_bin = named.parent()?;
    let bin = named_bin.canonicalize().ok()?;
    let root = bin.parent()?;
    let is_shown =
        finder.layout.shows(root) || (is_installed_in(root) && finder.show_installation(root));
    if is_shown && !named_bin.iter().any(|name| name == "..") {
        // uv names an installation through a link, and Python finds its library by that name.
        let named_root =
            named_bin.parent().filter(|named| named.canonicalize().is_ok_and(|real| real == root));
        let (name, real) = named_root.map_or((named_bin, &*bin), |named| (named, root));
        finder.layout.alias(name, real);
    }
    Some(())
}
