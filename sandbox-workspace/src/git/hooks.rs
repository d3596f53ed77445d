//! The files of a work tree that the host's git runs, or reads its configuration from.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::process::Stdio;
use std::{fs, io};

use super::link;

/// A setting whose key ends in one of these is a command line that git runs.
#[rustfmt::skip]
const COMMAND_KEYS: [&str; 14] = [
    ".askpass", ".clean", ".cmd", ".command", ".driver", ".editor", ".external", ".fsmonitor", ".helper",
    ".process", ".program", ".smudge", ".sshcommand", ".textconv",
];

const INTERPRETERS: [&str; 10] =
    [".", "bash", "node", "perl", "php", "python", "python3", "ruby", "sh", "source"];

/// A hook that names one of these managers runs what its files say.
const MANAGERS: [(&str, &[&str]); 2] = [
    ("pre-commit", &[".pre-commit-config.yaml"]),
    ("lefthook", &["lefthook.yml", ".lefthook.yml", "lefthook-local.yml", ".lefthook"]),
];

/// A larger hook is a compiled program.
const LARGEST_HOOK: u64 = 256 << 10;

/// Files and whole directories, relative to the workspace. They need not exist.
#[derive(Debug, Default)]
pub(crate) struct RunByGit(BTreeSet<PathBuf>);

impl RunByGit {
    /// Asks the host's git about each of these work trees. They and the root are absolute.
    pub(crate) fn find(root: &Path, work_trees: impl Iterator<Item = PathBuf>) -> io::Result<Self> {
        let mut paths = BTreeSet::new();
        for work_tree in work_trees.filter(|it| super::is_installed() && it.join(".git").exists()) {
            let mut search = Search { work_tree: &work_tree, found: BTreeSet::new() };
            search.read_settings()?;
            let within = search.found.iter().filter_map(|path| path.strip_prefix(root).ok());
            paths.extend(within.filter(|path| path.file_name().is_some()).map(Path::to_owned));
        }
        Ok(Self(paths))
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.0.iter()
    }

    pub(crate) fn contains(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.0.contains(above))
    }

    /// Whether a link at this path would decide what git finds at one of them.
    pub(crate) fn is_reached_through(&self, path: &Path) -> bool {
        self.0.iter().any(|found| found.starts_with(path))
    }
}

struct Search<'a> {
    work_tree: &'a Path,
    found: BTreeSet<PathBuf>,
}

impl Search<'_> {
    fn read_settings(&mut self) -> io::Result<()> {
        let dot_git = self.work_tree.join(".git");
        let git_directory = link::git_directory_of(&dot_git).unwrap_or(dot_git);
        let mut hooks = link::common_directory_of(&git_directory).join("hooks");
        let mut git = super::host_git()?;
        git.args(["config", "--list", "-z", "--show-origin"]).current_dir(self.work_tree);
        // A repository that is named is read even if another user owns it.
        git.env("GIT_DIR", git_directory).env_remove("GIT_WORK_TREE").env_remove("GIT_COMMON_DIR");
        let listing = git.stdin(Stdio::null()).output()?.stdout;
        let mut fields = listing.split(|&byte| byte == 0);
        while let Some((origin, setting)) = fields.next().zip(fields.next()) {
            let file = self
                .work_tree
                .join(OsStr::from_bytes(origin.strip_prefix(b"file:").unwrap_or_default()));
            let setting = String::from_utf8_lossy(setting);
            let Some((key, value)) = setting.split_once('\n') else { continue };
            if key == "core.hookspath" {
                hooks = locate(self.work_tree, value);
            } else if key.starts_with("include") && key.ends_with(".path") {
                self.add(&locate(file.parent().unwrap_or(self.work_tree), value));
            } else if COMMAND_KEYS.iter().any(|ending| key.ends_with(ending)) {
                self.read_script(value);
            }
        }
        self.read_hooks(&hooks);
        Ok(())
    }

    fn read_hooks(&mut self, directory: &Path) {
        // Husky's own hooks run those of the directory above.
        let of_husky = directory.parent().filter(|_| directory.ends_with("_"));
        for directory in of_husky.into_iter().chain([directory]) {
            self.add(directory);
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                let hook = entry.path();
                // The name of a hook has no dot, as that of a sample has.
                if hook.extension().is_some() || !hook.is_file() {
                    continue;
                }
                self.add(&hook);
                if hook.metadata().is_ok_and(|found| found.len() < LARGEST_HOOK) {
                    self.read_script(&String::from_utf8_lossy(&fs::read(hook).unwrap_or_default()));
                }
            }
        }
    }

    /// Adds the programs of the work tree that a script names.
    fn read_script(&mut self, script: &str) {
        let lines = script.lines().filter(|line| !line.trim_start().starts_with('#'));
        let words = lines.flat_map(|line| {
            line.split(|letter: char| letter.is_whitespace() || "\"'`;&|()=".contains(letter))
        });
        let mut is_interpreted = false;
        for word in words.filter(|word| !word.is_empty()) {
            let name = word.rsplit('/').next().unwrap_or(word);
            // What stands before the first slash is often a variable that names the work tree.
            let relative = match word.split_once('/') {
                Some((start, rest)) if start.is_empty() || start.starts_with('$') => rest,
                _ => word,
            };
            for file in [word, relative].map(|path| locate(self.work_tree, path)) {
                let is_run = |found: fs::Metadata| {
                    found.is_file() && (is_interpreted || found.permissions().mode() & 0o111 != 0)
                };
                if file.metadata().is_ok_and(is_run) {
                    self.add(&file);
                }
            }
            for (_, files) in MANAGERS.iter().filter(|(manager, _)| *manager == name) {
                files.iter().for_each(|file| self.add(&self.work_tree.join(file)));
            }
            is_interpreted =
                INTERPRETERS.contains(&name) || (is_interpreted && word.starts_with('-'));
        }
    }

    /// Adds a path as it is written, and as links make it.
    fn add(&mut self, path: &Path) {
        let mut plain = PathBuf::new();
        for part in path.components() {
            match part {
                Component::ParentDir => drop(plain.pop()),
                other => plain.push(other),
            }
        }
        self.found.insert(plain);
        self.found.extend(path.canonicalize());
    }
}

/// A path of git's configuration may start at the home directory.
pub(super) fn locate(start: &Path, written: &str) -> PathBuf {
    match written.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => start.join(written),
    }
}
