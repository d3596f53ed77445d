//! Which paths git ignores, by the rules in a tree that came from the user. So a sandbox cannot hide a
//! file from a review by editing `.gitignore`.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use cofferdam_layers::paths::parent_of;
use encoding_rs::UTF_8;
use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::git::control::within_git;
use crate::git::enclosing::EnclosingRepository;
use crate::git::index;
use crate::state::{Origin, Part, Trees};

pub(crate) struct IgnoreRules {
    origin: Origin,
    trees: Trees,
    /// For each directory, its rules with the strongest first.
    by_directory: HashMap<PathBuf, Vec<Gitignore>>,
    ignored_directories: HashMap<PathBuf, bool>,
    /// For each work tree, the paths in its index and the directories above those.
    tracked: HashMap<PathBuf, HashSet<PathBuf>>,
    enclosing: Option<Enclosing>,
    global: OnceCell<Gitignore>,
}

/// What a repository above the workspace says. No sandbox can change that.
struct Enclosing {
    repository: EnclosingRepository,
    /// The strongest first, each with the path from its own directory to the workspace.
    rules: Vec<(PathBuf, Gitignore)>,
    tracked: OnceCell<HashSet<PathBuf>>,
}

impl IgnoreRules {
    pub(crate) fn new(origin: &Origin, trees: &Trees) -> Self {
        let enclosing =
            origin.directory.as_ref().and_then(|it| EnclosingRepository::find(&it.path()));
        Self {
            origin: origin.clone(),
            trees: trees.clone(),
            by_directory: HashMap::new(),
            ignored_directories: HashMap::new(),
            tracked: HashMap::new(),
            enclosing: enclosing.and_then(Enclosing::new),
            global: OnceCell::new(),
        }
    }

    pub(crate) fn is_ignored(&mut self, path: &Path, is_directory: bool) -> bool {
        let matches = if is_directory {
            self.is_ignored_directory(path)
        } else {
            self.is_ignored_directory(parent_of(path)) || self.matches(path, false)
        };
        matches && !self.is_tracked(path)
    }

    fn is_tracked(&mut self, path: &Path) -> bool {
        let Some(repository) = self.origin.repository_of(path) else {
            return self.enclosing.as_ref().is_some_and(|above| above.tracks(path));
        };
        let tracked = self.tracked.entry(repository.work_tree.clone()).or_insert_with(|| {
            let mut tracked = HashSet::new();
            let index = read(&self.trees, repository.part, &repository.index_path());
            index::entries(&index.unwrap_or_default(), |entry| {
                add_with_parents(&mut tracked, entry.path)
            });
            tracked
        });
        path.strip_prefix(&repository.work_tree).is_ok_and(|path| tracked.contains(path))
    }

    fn is_ignored_directory(&mut self, path: &Path) -> bool {
        if let Some(known) = self.ignored_directories.get(path) {
            return *known;
        }
        // A repository inside has only its own rules, even where the one around it ignores it.
        let is_top = path.as_os_str().is_empty()
            || self.origin.repositories.iter().any(|repository| repository.work_tree == path);
        let is_ignored =
            !is_top && (self.is_ignored_directory(parent_of(path)) || self.matches(path, true));
        self.ignored_directories.insert(path.into(), is_ignored);
        is_ignored
    }

    /// Whether the strongest rule that speaks of this very path ignores it.
    fn matches(&mut self, path: &Path, is_directory: bool) -> bool {
        if within_git(path).is_some() {
            return false;
        }
        let ruling = |rules: &Gitignore, path: &Path| match rules.matched(path, is_directory) {
            Match::None => None,
            found => Some(found.is_ignore()),
        };
        let repository = self.origin.repository_of(path);
        let top = repository.map_or(Path::new(""), |repository| &repository.work_tree);
        for directory in path.ancestors().skip(1).take_while(|above| above.starts_with(top)) {
            if !self.by_directory.contains_key(directory) {
                self.by_directory
                    .insert(directory.into(), rules_in(&self.origin, &self.trees, directory));
            }
            let relative = path.strip_prefix(directory).unwrap_or(path);
            let mut rules = self.by_directory.get(directory).into_iter().flatten();
            if let Some(is_ignored) = rules.find_map(|rules| ruling(rules, relative)) {
                return is_ignored;
            }
        }
        let enclosing = self.enclosing.iter().filter(|_| repository.is_none());
        let mut above = enclosing.flat_map(|enclosing| &enclosing.rules);
        let global = || {
            let rules = self.global.get_or_init(|| GitignoreBuilder::new("").build_global().0);
            ruling(rules, path.strip_prefix(top).unwrap_or(path))
        };
        above.find_map(|(prefix, rules)| ruling(rules, &prefix.join(path))).or_else(global)
            == Some(true)
    }
}

fn add_with_parents(paths: &mut HashSet<PathBuf>, path: &Path) {
    for above in path.ancestors() {
        if !paths.insert(above.into()) {
            return;
        }
    }
}

/// A file that cannot be read has no rules, so nothing is left out of a review for it.
fn read(trees: &Trees, part: Part, path: &Path) -> Option<Vec<u8>> {
    trees[part].read(path).ok().flatten()
}

fn rules_in(origin: &Origin, trees: &Trees, directory: &Path) -> Vec<Gitignore> {
    let own = read(trees, Part::Workspace, &directory.join(".gitignore"));
    let repository = origin.repositories.iter().find(|found| found.work_tree == directory);
    let exclude = repository.and_then(|it| read(trees, it.part, &it.common.join("info/exclude")));
    own.into_iter().chain(exclude).filter_map(|content| compile(&content)).collect()
}

fn compile(content: &[u8]) -> Option<Gitignore> {
    let mut builder = GitignoreBuilder::new("");
    for line in UTF_8.decode_with_bom_removal(content).0.lines() {
        // git passes over a line that is no pattern, too.
        builder.add_line(None, line).ok();
    }
    builder.build().ok().filter(|rules| !rules.is_empty())
}

impl Enclosing {
    /// Returns `None` if the repository ignores the whole workspace, as one of dotfiles in the home
    /// may.
    fn new(repository: EnclosingRepository) -> Option<Self> {
        let mut files: Vec<(&Path, PathBuf)> = Vec::new();
        for directory in repository.prefix.ancestors().skip(1) {
            files.push((directory, repository.work_tree.join(directory).join(".gitignore")));
        }
        files.push(("".as_ref(), repository.common_directory().join("info/exclude")));
        let mut rules = Vec::new();
        for (directory, file) in files {
            let Some(compiled) = fs::read(file).ok().and_then(|content| compile(&content)) else {
                continue;
            };
            let prefix = repository.prefix.strip_prefix(directory).ok()?;
            if compiled.matched_path_or_any_parents(prefix, true).is_ignore() {
                return None;
            }
            rules.push((prefix.to_owned(), compiled));
        }
        Some(Self { repository, rules, tracked: OnceCell::new() })
    }

    fn tracks(&self, path: &Path) -> bool {
        let tracked = self.tracked.get_or_init(|| {
            let mut tracked = HashSet::new();
            let index = fs::read(self.repository.git_directory.join("index")).unwrap_or_default();
            index::entries(&index, |entry| {
                if let Ok(path) = entry.path.strip_prefix(&self.repository.prefix) {
                    add_with_parents(&mut tracked, path);
                }
            });
            tracked
        });
        tracked.contains(path)
    }
}
