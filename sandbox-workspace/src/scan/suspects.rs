//! Judges the entries that the walk could not: their content decides, and whether git tracks them.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use cofferdam_layers::Node;

use super::secrets::{Guess, SNIFFED, is_for_localhost};
use super::{HostWorkspace, Patterns};
use crate::git::enclosing::EnclosingRepository;
use crate::git::{config, index};

/// With no state, Terraform would plan to create all that exists. It refuses this one, and quotes its version.
const STATE_STAND_IN: &str = "{\"version\": 4, \"terraform_version\": \
    \"cofferdam hides this state, which holds secrets; --reveal terraform.tfstate shows it\"}\n";

#[derive(Debug)]
pub(super) struct Suspect {
    pub(super) path: PathBuf,
    pub(super) suspicion: Suspicion,
    /// Whether the caller has asked to see it, whatever it holds.
    pub(super) is_revealed: bool,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Suspicion {
    Secret(Guess),
    /// git's configuration, from which credentials are taken out.
    GitSettings,
    /// One of git's logs, which repeat the URLs that were typed.
    GitLog,
}

/// What a sandbox gets in place of a secret.
enum Verdict {
    Hidden,
    Edited(Vec<u8>),
}

impl HostWorkspace {
    /// Hides or edits each suspect that turns out to be a secret. The repositories must be known by now.
    pub(super) fn judge_suspects(&mut self, patterns: &Patterns) {
        let mut suspects = std::mem::take(&mut self.suspects);
        self.staged = self.staged_among(&suspects);
        while let Some(suspect) = suspects.pop() {
            if self.tree.directory(&suspect.path).is_some() && self.is_tracked(&suspect.path) {
                // git would miss the tracked files of a hidden directory, so each file is judged by itself.
                for (path, _) in self.tree.files_beneath(&suspect.path) {
                    let is_revealed = patterns.hides(|| path.clone(), false) == Some(false);
                    suspects.push(Suspect { path, is_revealed, ..suspect });
                }
                continue;
            }
            let Some(verdict) = self.verdict(&suspect) else { continue };
            // What a link with a secret's name leads to is as secret.
            let target = self.target_of(&suspect.path);
            let paths = target.into_iter().chain([suspect.path.clone()]);
            match verdict {
                _ if suspect.is_revealed => self.revealed.extend(paths),
                Verdict::Hidden => paths.for_each(|path| self.hide(&path)),
                Verdict::Edited(content) => {
                    self.secrets.push(suspect.path.clone());
                    self.edits.insert(suspect.path, Some(content));
                }
            }
        }
        self.forget_what_is_within_hidden();
    }

    /// Returns `None` if the suspect is harmless.
    fn verdict(&self, Suspect { path, suspicion, .. }: &Suspect) -> Option<Verdict> {
        let guess = match suspicion {
            Suspicion::Secret(guess) => guess,
            Suspicion::GitSettings => return self.edit(path, config::without_credentials),
            Suspicion::GitLog => {
                return self
                    .edit(path, |log| Some(config::without_logins(log)).filter(|it| it != log));
            }
        };
        let node = self.tree.get(path)?;
        let target = self.target_of(path);
        let is_link = matches!(node, Node::Symlink(_));
        // A link to a directory is no secret: `.env` can be a Python environment.
        if is_link && self.root.join(path).is_dir() {
            return None;
        }
        let real = target.as_ref().unwrap_or(path);
        let start = || match self.directory.read(real, SNIFFED) {
            Err(error) if is_link || cofferdam_layers::is_missing(&error) => Some(Vec::new()),
            read => read.ok(),
        };
        let is_tracked = self.is_tracked(real);
        if !guess.holds(real, is_tracked, start) || (is_tracked && self.is_key_for_localhost(real))
        {
            return None;
        }
        let is_state =
            path.ends_with("terraform.tfstate") && !path.iter().any(|it| it == ".terraform");
        Some(if is_state && node.as_file().is_some() {
            Verdict::Edited(STATE_STAND_IN.into())
        } else {
            Verdict::Hidden
        })
    }

    /// Projects ship such a key, so that their servers work on a developer's machine.
    fn is_key_for_localhost(&self, key: &Path) -> bool {
        key.extension().is_some_and(|extension| extension == "key")
            && self
                .directory
                .read(&key.with_extension("crt"), SNIFFED)
                .is_ok_and(|it| is_for_localhost(&it))
    }

    fn edit(&self, path: &Path, clean: impl Fn(&[u8]) -> Option<Vec<u8>>) -> Option<Verdict> {
        match self.directory.read(path, config::LARGEST) {
            Ok(content) if (content.len() as u64) < config::LARGEST => {
                clean(&content).map(Verdict::Edited)
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            // We cannot take the credentials out of what we cannot read.
            _ => Some(Verdict::Hidden),
        }
    }

    /// What the path leads to, if it is a link into the tree.
    fn target_of(&self, path: &Path) -> Option<PathBuf> {
        let is_link = matches!(self.tree.get(path), Some(Node::Symlink(_)));
        is_link.then(|| super::target_within(&self.root, path)).flatten()
    }

    /// Whether git tracks the path, or a file beneath it.
    fn is_tracked(&self, path: &Path) -> bool {
        let next = self.staged.range(path.to_owned()..).next();
        next.is_some_and(|(staged, _)| staged.starts_with(path))
    }

    /// What git has staged at and beneath the suspects and the hidden paths.
    pub(super) fn staged_among(&self, suspects: &[Suspect]) -> BTreeMap<PathBuf, String> {
        let guessed = suspects.iter().filter(|it| matches!(it.suspicion, Suspicion::Secret(_)));
        let mut wanted: HashSet<PathBuf> = self.edits.keys().cloned().collect();
        for suspect in guessed {
            wanted.extend(self.target_of(&suspect.path));
            wanted.insert(suspect.path.clone());
        }
        let mut staged = BTreeMap::new();
        if wanted.is_empty() {
            return staged;
        }
        let mut add = |path: &Path, entry: &index::IndexEntry<'_>| {
            if path.ancestors().any(|above| wanted.contains(above)) {
                staged.insert(path.to_owned(), entry.object_id());
            }
        };
        for repository in &self.repositories {
            let content = self.read_index(repository).unwrap_or_default();
            index::entries(&content, |entry| add(&repository.work_tree.join(entry.path), &entry));
        }
        if let Some(enclosing) = EnclosingRepository::find(&self.root) {
            let content = fs::read(enclosing.git_directory.join("index")).unwrap_or_default();
            index::entries(&content, |entry| {
                if let Ok(path) = entry.path.strip_prefix(&enclosing.prefix) {
                    add(path, &entry);
                }
            });
        }
        staged
    }

    /// A secret directory was walked before it was judged.
    fn forget_what_is_within_hidden(&mut self) {
        let hidden = self.edits.iter().filter(|(_, content)| content.is_none());
        let hidden: HashSet<PathBuf> = hidden.map(|(path, _)| path.clone()).collect();
        let is_in_sight =
            |path: &Path| !path.ancestors().skip(1).any(|above| hidden.contains(above));
        self.edits.retain(|path, _| is_in_sight(path));
        self.secrets.retain(|path| is_in_sight(path));
        self.secrets.sort();
        self.secrets.dedup();
        self.survey.endpoints.retain(|path| is_in_sight(path));
        self.survey.git_directories.retain(|path| is_in_sight(path));
        self.repositories.retain(|found| is_in_sight(&found.work_tree.join(".git")));
    }
}
