//! Keeps git from showing what is hidden.
//!
//! Taking objects out of a repository breaks `git log -p`, `clone` and `checkout`. So git is left out where
//! it has a file that the user has hidden, and for a secret the user has to choose. The search of the history is remembered, and later ones look only at new commits.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_layers::paths::join;
use cofferdam_runtime::text::first_few;
use cofferdam_runtime::{Error, Result, secrets};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::secrets::{Guess, SNIFFED, contains, guess_file};
use super::{Depth, HostWorkspace, Patterns, ScanRules};
use crate::freeze::bases::Base;
use crate::git::control::within_git;
use crate::git::repository::Repository;
use crate::git::{self, Git};

/// Revealing this accepts that git shows whatever it has.
const OBJECTS: &str = ".git/objects";

/// The searches that found nothing, by a digest of the repository and of the hidden files that they were for.
pub(crate) type Examined = BTreeMap<String, Search>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Search {
    /// A digest of the refs, and of what was staged for the hidden files.
    state: String,
    /// The commits whose history it has covered.
    tips: Vec<String>,
}

/// Why a file that git has must stay out of sight.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Ord, Eq)]
enum Cause {
    /// The caller's patterns hide it.
    Pattern,
    /// It holds a secret.
    Secret,
}

type Exposed = BTreeMap<PathBuf, Cause>;

/// Scans a directory for a new sandbox. Returns the rules that it ends up with, which may hide git too.
pub(crate) fn scan(
    directory: &Path,
    rules: &ScanRules,
    depth: Depth,
    store: Option<&Path>,
) -> Result<(HostWorkspace, ScanRules)> {
    let scanned = HostWorkspace::open(directory, rules, depth, store)?;
    let exposed = find(&scanned, rules, store)?;
    if exposed.is_empty() {
        return Ok((scanned, rules.clone()));
    }
    if exposed.values().any(|cause| *cause == Cause::Secret) {
        return Err(refusal(&scanned, &exposed));
    }

    let rules = without_git(rules);
    let mut scanned = HostWorkspace::open(directory, &rules, depth, store)?;
    check(&scanned, &rules, store)?;
    scanned.survey.notes.push(format!(
        "git is left out, since it could show {}; --reveal {OBJECTS} keeps git, and accepts that",
        names(&exposed)
    ));
    Ok((scanned, rules))
}

impl HostWorkspace {
    /// Scans a directory whose files are to go elsewhere than into a sandbox. `patterns` are those of a workspace.
    /// git is left out wherever it could show a hidden file. This call blocks.
    pub fn for_copying(directory: &Path, patterns: &[String]) -> Result<Self> {
        let rules = ScanRules { patterns: patterns.into(), shown_live: Vec::new() };
        let scanned = Self::open(directory, &rules, Depth::Names, None)?;
        if find(&scanned, &rules, None)?.is_empty() {
            return Ok(scanned);
        }
        Self::open(directory, &without_git(&rules), Depth::Names, None)
    }

    /// The relative path of all that is not hidden.
    pub fn paths(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        self.tree.walk("".as_ref(), &mut |path, _| paths.push(path.to_owned()));
        paths
    }
}

pub(crate) fn without_git(rules: &ScanRules) -> ScanRules {
    let mut rules = rules.clone();
    rules.patterns.push(".git".into());
    rules
}

/// Fails if git could show anything that is hidden.
pub(crate) fn check(
    scanned: &HostWorkspace,
    rules: &ScanRules,
    store: Option<&Path>,
) -> Result<()> {
    let exposed = find(scanned, rules, store)?;
    if exposed.is_empty() { Ok(()) } else { Err(refusal(scanned, &exposed)) }
}

/// Fails if a mirror of one of the top repository's remotes could show anything that is hidden.
pub(crate) fn check_mirror(
    scanned: &HostWorkspace,
    rules: &ScanRules,
    store: Option<&Path>,
    repository: &Repository,
    mirror: &Git,
) -> Result<()> {
    let patterns = Patterns::new(&rules.patterns)?;
    let history = History::of(scanned, repository, &patterns);
    if history.hidden.is_empty() || accepts_objects(&patterns) {
        return Ok(());
    }
    let search = || {
        let examined = Base::open(store, &scanned.root, rules)?.examined();
        let tips = examined.get(&history.key()).map_or(&[][..], |search| &search.tips);
        history.judge(mirror, history.committed(mirror, tips)?.into_iter().collect())
    };
    let exposed = search().map_err(|error| Error::io("search", "the remote's history", error))?;
    if exposed.is_empty() { Ok(()) } else { Err(refusal(scanned, &exposed)) }
}

fn accepts_objects(patterns: &Patterns) -> bool {
    patterns.hides(|| OBJECTS.into(), true) == Some(false)
}

fn names(exposed: &Exposed) -> String {
    first_few(&Vec::from_iter(exposed.keys().cloned()))
}

fn refusal(scanned: &HostWorkspace, exposed: &Exposed) -> Error {
    let names = names(exposed);
    let problem = format!("git could show the secrets in {names}, which would be hidden");
    with_ways_out(scanned, &format!("{problem}; --reveal PATTERN shows such a file"))
}

fn with_ways_out(scanned: &HostWorkspace, problem: &str) -> Error {
    Error::Workspace {
        location: scanned.root.display().to_string(),
        reason: format!(
            "{problem}; --reveal {OBJECTS} accepts that git shows them, and --hide .git leaves git out"
        ),
    }
}

fn find(scanned: &HostWorkspace, rules: &ScanRules, store: Option<&Path>) -> Result<Exposed> {
    let hides_files = scanned.secrets.iter().any(|path| within_git(path).is_none());
    if !hides_files || scanned.repositories.is_empty() {
        return Ok(Exposed::new());
    }
    let patterns = Patterns::new(&rules.patterns)?;
    if accepts_objects(&patterns) {
        return Ok(Exposed::new());
    }
    let cannot_search = |error: io::Error| {
        with_ways_out(scanned, &format!("its history may hold hidden files, and {error}"))
    };

    let base = Base::open(store, &scanned.root, rules).map_err(cannot_search)?;
    let earlier = base.examined();
    let mut examined = Examined::new();
    let mut exposed = Exposed::new();
    for repository in &scanned.repositories {
        let history = History::of(scanned, repository, &patterns);
        if history.hidden.is_empty() {
            continue;
        }
        let key = history.key();
        let mut search = earlier.get(&key).cloned().unwrap_or_default();
        let state = history.state();
        if search.state != state {
            search.state = state;
            exposed.extend(history.search(&mut search.tips).map_err(cannot_search)?);
        }
        examined.insert(key, search);
    }

    if exposed.is_empty() && examined != earlier {
        base.keep_examined(examined);
    }
    Ok(exposed)
}

/// One repository, and the hidden paths in its work tree.
struct History<'a> {
    scanned: &'a HostWorkspace,
    repository: &'a Repository,
    patterns: &'a Patterns,
    /// These are relative to the work tree.
    hidden: Vec<&'a Path>,
}

fn digest(facts: impl std::fmt::Debug) -> String {
    hex::encode(Sha256::digest(format!("{facts:?}")))
}

fn version_of(holder: &HostWorkspace, path: &Path) -> Option<cofferdam_layers::Stamp> {
    holder.directory.status(path).ok().flatten().map(|status| status.stamp())
}

impl<'a> History<'a> {
    fn of(scanned: &'a HostWorkspace, repository: &'a Repository, patterns: &'a Patterns) -> Self {
        let hidden = scanned.secrets.iter().filter(|path| within_git(path).is_none());
        let hidden = hidden.filter_map(|path| path.strip_prefix(&repository.work_tree).ok());
        Self { scanned, repository, patterns, hidden: hidden.collect() }
    }

    fn key(&self) -> String {
        let paths = self.hidden.iter().map(|path| self.repository.work_tree.join(path));
        let versions = paths.map(|path| (version_of(self.scanned, &path), path));
        digest((&self.repository.work_tree, Vec::from_iter(versions)))
    }

    fn state(&self) -> String {
        let Some(holder) = self.scanned.part(self.repository.part) else { return String::new() };
        let mut versions = Vec::new();
        for (path, file) in self.repository.state_files(&holder.tree) {
            // Each `git status` writes the index anew.
            if path != self.repository.index_path() {
                versions.push(file.stamp.or_else(|| version_of(holder, &path)));
            }
        }
        digest((versions, Vec::from_iter(self.staged())))
    }

    /// The id and the path of each hidden file that is staged.
    fn staged(&self) -> impl Iterator<Item = (String, PathBuf)> {
        self.scanned.staged.iter().filter_map(|(path, id)| {
            let path = path.strip_prefix(&self.repository.work_tree).ok()?;
            let is_hidden = self.hidden.iter().any(|hidden| path.starts_with(hidden));
            is_hidden.then(|| (id.clone(), path.to_owned()))
        })
    }

    /// Returns the hidden files that git has, other than behind the tips, and moves those to the newest commits.
    fn search(&self, tips: &mut Vec<String>) -> io::Result<Exposed> {
        let repository = self.repository;
        let in_workspace = |path: PathBuf| repository.work_tree.join(path);
        let holder = self.scanned.part(repository.part).filter(|_| git::is_installed());
        let Some(holder) = holder else {
            // An image may have git though the host has not, so all that is tracked counts.
            return Ok(self
                .staged()
                .map(|(_, path)| (in_workspace(path), Cause::Secret))
                .collect());
        };
        let git_directory = join(&holder.root, &repository.git_directory());
        let work_tree = join(&self.scanned.root, &repository.work_tree);
        let git = Git::of_user(&git_directory, &work_tree, repository.is_sha256);

        let newest = git.text(&["rev-list", "--no-walk", "--all"])?;
        let mut versions: BTreeSet<(String, PathBuf)> = self.staged().collect();
        versions.extend(self.committed(&git, tips)?);
        *tips = newest.lines().map(Into::into).collect();

        self.judge(&git, versions)
    }

    /// Returns the hidden files that these versions give away.
    fn judge(&self, git: &Git, versions: BTreeSet<(String, PathBuf)>) -> io::Result<Exposed> {
        // The listing has directories too, and a partial clone lacks some files.
        let kinds = git.answers(
            &["cat-file", "--batch-check=%(objecttype)"],
            versions.iter().map(|it| &it.0),
        )?;
        let mut exposed = Exposed::new();
        for ((id, path), kind) in versions.into_iter().zip(kinds) {
            let path = self.repository.work_tree.join(path);
            if kind != "blob" || exposed.get(&path) == Some(&Cause::Secret) {
                continue;
            }
            if self.gives_away(git, &id, &path)? {
                exposed.insert(path, Cause::Secret);
            } else if self.patterns.hides(|| path.clone(), false) == Some(true) {
                exposed.insert(path, Cause::Pattern);
            }
        }
        Ok(exposed)
    }

    /// The id and the path of each version of a hidden file in a commit, a stash or a reflog.
    fn committed(&self, git: &Git, tips: &[String]) -> io::Result<Vec<(String, PathBuf)>> {
        let mut input: Vec<u8> =
            tips.iter().flat_map(|tip| format!("^{tip}\n").into_bytes()).collect();
        input.extend(b"--\n");
        for path in &self.hidden {
            input.extend(path.as_os_str().as_bytes());
            input.push(b'\n');
        }
        let arguments = [
            "rev-list",
            "--ignore-missing",
            "--all",
            "--reflog",
            "--objects",
            "--full-history",
            "--missing=allow-any",
            "--stdin",
        ];
        let listing = git.bytes(&arguments, &input[..])?;
        let versions = listing.split(|&byte| byte == b'\n').filter_map(|line| {
            let (id, path) = line.split_at(line.iter().position(|&byte| byte == b' ')?);
            let path = Path::new(OsStr::from_bytes(&path[1..]));
            let is_hidden = self.hidden.iter().any(|hidden| path.starts_with(hidden));
            is_hidden.then(|| (String::from_utf8_lossy(id).into(), path.to_owned()))
        });
        Ok(versions.collect())
    }

    /// A template, or a version whose secrets have been replaced since, gives nothing away.
    fn gives_away(&self, git: &Git, id: &str, path: &Path) -> io::Result<bool> {
        let Ok(own) = self.scanned.directory.read(path, SNIFFED) else { return Ok(false) };
        let version = git.bytes(&["cat-file", "blob", id], io::empty())?;
        let name = path.file_name().unwrap_or_default().as_bytes();
        if guess_file(name) == Some(Guess::Store) {
            return Ok(!own.is_empty() && version.starts_with(&own));
        }
        Ok(secrets::find(&own).into_iter().any(|credential| contains(&version, &own[credential])))
    }
}
