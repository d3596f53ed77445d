//! Shows the toolchains that the caller's `PATH` leads to, read-only, under their own names.

mod python;
mod rust;
mod secrets;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cofferdam_image::etc::HOME;

use crate::layout::Layout;

/// Cargo's home, if it works offline and the sandbox's own home is a lasting one.
pub(crate) const OFFLINE_CARGO_HOME: &str = "/tmp/.cargo";

const SYSTEM_PATH: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

/// One of these beside a `bin` directory marks an installation, which is shown whole: conda,
/// Node, Go, a JDK, Rust, Maven, Gradle, Ruby and Homebrew.
const MARKS: [&str; 9] = [
    "conda-meta",
    "include/node",
    "pkg/tool",
    "lib/modules",
    "lib/rustlib",
    "bin/m2.conf",
    "bin/gradle",
    "lib/ruby",
    "Cellar",
];

/// Version managers, by the name of their directory, and the variable that leads to it.
const MANAGERS: [(&str, &str); 6] = [
    ("pyenv", "PYENV_ROOT"),
    ("rbenv", "RBENV_ROOT"),
    ("nodenv", "NODENV_ROOT"),
    ("goenv", "GOENV_ROOT"),
    ("asdf", "ASDF_DATA_DIR"),
    ("mise", "MISE_DATA_DIR"),
];

/// The most links to follow out of one directory.
const MOST_LINKS: usize = 200;

pub(crate) struct ToolchainFinder<'a> {
    pub(crate) network: Option<&'a cofferdam_runtime::network::Network>,
    pub(crate) layout: &'a mut Layout,
    pub(crate) homes: &'a [PathBuf],
    /// Whether the sandbox's home directory is a volume.
    pub(crate) has_lasting_home: bool,
    /// The workspace on the host, and inside.
    pub(crate) workspace: (Option<&'a Path>, &'a Path),
}

pub(crate) fn system_path() -> OsString {
    SYSTEM_PATH.join(":").into()
}

impl ToolchainFinder<'_> {
    /// Returns the sandbox's `PATH`.
    pub(crate) fn follow_path(&mut self) -> OsString {
        let mut path = Vec::new();
        let host_path = std::env::var_os("PATH").unwrap_or_default();
        let mut seen = BTreeSet::new();
        for entry in std::env::split_paths(&host_path).chain(SYSTEM_PATH.map(PathBuf::from)) {
            let usable = if SYSTEM_PATH.iter().any(|system| entry == Path::new(system)) {
                Some(entry)
            } else if entry.is_absolute() && seen.insert(entry.canonicalize().ok()) {
                self.admit(&entry)
            } else {
                None
            };
            path.extend(usable.filter(|usable| !path.contains(usable)));
        }
        // This may be rustup's, or a distribution's.
        let has_cargo = |bin: &PathBuf| {
            bin.is_absolute() && ["cargo", "rustup"].iter().any(|name| bin.join(name).exists())
        };
        let is_trusted = |bin: &PathBuf| {
            !self
                .workspace
                .0
                .is_some_and(|host| bin.canonicalize().is_ok_and(|real| real.starts_with(host)))
        };
        if let Some(bin) = std::env::split_paths(&host_path).filter(has_cargo).find(is_trusted) {
            rust::add(self, &bin.canonicalize().unwrap_or(bin));
        }
        python::add_for_workspace(self);
        self.add_own_prefix(&mut path);
        std::env::join_paths(path).unwrap_or_else(|_| system_path())
    }

    /// What is installed for the user or globally goes to the sandbox's home, and is found there.
    fn add_own_prefix(&mut self, path: &mut Vec<PathBuf>) {
        let home =
            self.layout.env.get(std::ffi::OsStr::new("HOME")).map_or(Path::new(HOME), Path::new);
        let prefix = home.join(".local");
        let first_of_system = path
            .iter()
            .position(|entry| SYSTEM_PATH.iter().any(|system| entry == Path::new(system)));
        path.insert(first_of_system.unwrap_or(0), prefix.join("bin"));
        self.layout.set("npm_config_prefix", prefix);
    }

    /// Returns the directory's path in the sandbox, if it is there.
    fn admit(&mut self, entry: &Path) -> Option<PathBuf> {
        let bin = entry.canonicalize().ok()?;
        if let (Some(host), inside) = self.workspace
            && let Ok(relative) = bin.strip_prefix(host)
        {
            // Scripts in a virtual environment name its interpreter by its path on the host.
            if host != inside {
                self.layout.alias(host, inside);
            }
            self.follow_links(&bin);
            return Some(inside.join(relative));
        }
        let root = bin.parent()?;
        if bin.ends_with("shims") && self.show_manager(root) {
            return Some(bin);
        }
        let mut inside = bin.clone();
        if !self.layout.shows(&bin) {
            if !self.show_installation(root) {
                inside = self.show_loose(&bin)?;
            }
            self.follow_links(&bin);
        }
        if bin.join("javac").exists()
            && root.join("lib/modules").exists()
            && !self.layout.env.contains_key(std::ffi::OsStr::new("JAVA_HOME"))
        {
            self.layout.set("JAVA_HOME", root);
        }
        Some(inside)
    }

    fn show_manager(&mut self, root: &Path) -> bool {
        let name = root.file_name().unwrap_or_default().to_string_lossy();
        let Some((_, variable)) =
            MANAGERS.iter().find(|(known, _)| *known == name.trim_start_matches('.'))
        else {
            return false;
        };
        self.layout.set(variable, root);
        let is_shown = self.show(root).is_some();
        if is_shown {
            secrets::hide_in_installation(self.layout, root);
        }
        is_shown
    }

    fn show_installation(&mut self, root: &Path) -> bool {
        if root.ends_with(".local") {
            return false;
        }
        let is_shown = if root.join("pyvenv.cfg").exists() {
            python::show_environment(self, root)
        } else {
            let is_marked =
                MARKS.iter().any(|mark| root.join(mark).exists()) || python::is_installed_in(root);
            is_marked && self.show(root).is_some()
        };
        if is_shown {
            secrets::hide_in_installation(self.layout, root);
        }
        is_shown
    }

    /// A directory of single programs, such as `~/.local/bin`. Its parent may be anything.
    fn show_loose(&mut self, bin: &Path) -> Option<PathBuf> {
        let inside = self.show_out_of_home(bin)?;
        secrets::hide_among_programs(self.layout, bin);
        Some(inside)
    }

    /// uv, pipx and virtual environments link to programs that are installed elsewhere.
    fn follow_links(&mut self, bin: &Path) {
        let links = fs::read_dir(bin)
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
        for link in links.take(MOST_LINKS) {
            let Ok(target) = fs::read_link(link.path()) else { continue };
            let Some(named) = target
                .parent()
                .filter(|parent| !parent.as_os_str().is_empty())
                .map(|parent| bin.join(parent))
            else {
                continue;
            };
            let Ok(directory) = named.canonicalize() else { continue };
            let is_new = !self.layout.shows(&directory)
                && !self.workspace.0.is_some_and(|host| directory.starts_with(host));
            if is_new && directory.parent().is_some_and(|root| self.show_installation(root)) {
                self.follow_links(&directory);
            } else if is_new && let Ok(program) = link.path().canonicalize() {
                self.show_program(&program, target.is_relative() && !self.layout.shows(bin));
            }
            if target.is_absolute()
                && self.layout.shows(&directory)
                && !named.iter().any(|name| name == "..")
            {
                self.layout.alias(&named, &directory);
            }
            // A relative link starts from wherever its own directory is shown.
            let moved = self.layout.out_of_home(&directory);
            if target.is_relative()
                && moved != directory
                && !self.layout.shows(bin)
                && self.layout.shows(&directory)
            {
                self.layout.alias(&moved, &directory);
            }
        }
    }

    /// Shows a program that is in no installation: with the packages that it is among, or else by itself.
    fn show_program(&mut self, program: &Path, is_out_of_home: bool) {
        let Ok(metadata) = program.metadata() else { return };
        if !metadata.is_file()
            || metadata.mode() & 0o111 == 0
            || cofferdam_workspace::is_likely_secret(program)
        {
            return;
        }
        let packages = program.ancestors().filter(|above| above.ends_with("node_modules")).last();
        let (shown, metadata) =
            match packages.and_then(|packages| Some((packages, self.examine(packages)?))) {
                Some(packages) => packages,
                None if self.is_free(program) => (program, metadata),
                None => return,
            };
        if is_out_of_home {
            self.layout.show_out_of_home(shown, &metadata);
        } else {
            self.layout.show(shown, &metadata);
        }
    }

    fn show(&mut self, directory: &Path) -> Option<()> {
        let metadata = self.examine(directory)?;
        self.layout.show(directory, &metadata);
        Some(())
    }

    /// Installers write to `~/.local/bin` and the like, so the user's own is shown elsewhere. Returns where.
    fn show_out_of_home(&mut self, directory: &Path) -> Option<PathBuf> {
        let metadata = self.examine(directory)?;
        self.layout.show_out_of_home(directory, &metadata);
        Some(self.layout.out_of_home(directory))
    }

    /// Refuses whatever would take the user's own files with it.
    fn examine(&self, directory: &Path) -> Option<fs::Metadata> {
        let metadata = directory.symlink_metadata().ok().filter(|metadata| metadata.is_dir())?;
        let is_everyones = metadata.mode() & 0o1002 == 0o1002;
        let holds_more = self.homes.iter().any(|home| home.starts_with(directory));
        (!is_everyones && !holds_more && self.is_free(directory)).then_some(metadata)
    }

    /// Whether the path is clear of the workspace, and of what the sandbox has of its own.
    fn is_free(&self, path: &Path) -> bool {
        let is_ours = ["/dev", "/proc", "/sys", "/etc"].iter().any(|top| path.starts_with(top))
            || path.parent() == Some(Path::new("/"));
        let (host, inside) = self.workspace;
        let clashes = inside.starts_with(path)
            || path.starts_with(inside)
            || host.is_some_and(|host| path.starts_with(host));
        !clashes && (!is_ours || self.layout.obstacle(path).is_none())
    }
}
