//! The user's file of defaults, and how every file of settings is read.

use std::path::{Path, PathBuf};

use cofferdam_policy::syntax::{error_at, syntax_error};
use cofferdam_runtime::{directories, passes_through, settings};
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use super::Config;
use crate::{Error, Result, Rules};

pub(super) const WHAT: &str = "configuration";

/// The text of a file that may be missing, with its name.
pub(super) struct Source {
    what: &'static str,
    name: String,
    text: String,
}

impl Source {
    pub(super) fn new(what: &'static str, name: &str, text: &str) -> Self {
        Self { what, name: name.into(), text: text.into() }
    }

    pub(super) fn read(what: &'static str, file: &Path) -> Result<Option<Self>> {
        match settings::read(what, file) {
            Err(error) if error.io_kind() == Some(std::io::ErrorKind::NotFound) => Ok(None),
            text => Ok(Some(Self::new(what, &file.to_string_lossy(), &text?))),
        }
    }

    /// A file of the user's decides what a sandbox gets, so it must be none that a sandbox can have written.
    pub(super) fn read_users(
        what: &'static str,
        file: &Path,
        workspace: Option<&Path>,
    ) -> Result<Option<Self>> {
        if file.exists() && workspace.is_some_and(|workspace| passes_through(file, workspace)) {
            let reason = format!(
                "{} is inside the workspace; keep it where no sandbox can change it",
                file.display()
            );
            return Err(Error::invalid(what, reason));
        }
        Self::read(what, file)
    }

    fn error<T>(&self, value: &Spanned<T>, cause: impl std::fmt::Display) -> Error {
        error_at(self.what, (&self.name, &self.text), value.span(), cause)
    }

    /// All but the version, which is checked first, since a later one may have keys that we do not know.
    pub(super) fn table(&self) -> Result<Spanned<DeTable<'_>>> {
        let parsed = DeTable::parse(&self.text);
        let mut table =
            parsed.map_err(|error| syntax_error(self.what, (&self.name, &self.text), &error))?;
        if let Some(version) = table.get_mut().remove("version")
            && version.get_ref().as_integer().is_none_or(|number| number.as_str() != "1")
        {
            return Err(self.error(&version, "this release reads version 1; use a newer cofferdam"));
        }
        Ok(table)
    }

    pub(super) fn decode<T: DeserializeOwned>(&self, table: Spanned<DeTable<'_>>) -> Result<T> {
        let decoded = T::deserialize(Deserializer::from(table));
        decoded.map_err(|error| syntax_error(self.what, (&self.name, &self.text), &error))
    }

    fn as_table<'a>(&self, value: Spanned<DeValue<'a>>) -> Result<Spanned<DeTable<'a>>> {
        let refusal = self.error(&value, "this must be a table, as in [projects.\"~/app\"]");
        let span = value.span();
        let DeValue::Table(table) = value.into_inner() else { return Err(refusal) };
        Ok(Spanned::new(span, table))
    }
}

impl Config {
    /// These settings on top of those in the user's file, `~/.config/cofferdam/config.toml`.
    pub fn over_users_file(self) -> Result<Self> {
        match users_file() {
            Some(file) => self.over_file(file),
            None => Ok(self),
        }
    }

    /// These settings on top of a file's, and of its entry for this workspace. A missing file has none.
    pub fn over_file(self, file: impl AsRef<Path>) -> Result<Self> {
        let file = file.as_ref();
        let Some(source) = Source::read_users(WHAT, file, self.directory())? else {
            return Ok(self);
        };
        let place = file.parent().unwrap_or(file);
        let mut table = source.table()?;
        let projects =
            table.get_mut().remove("projects").map(|it| source.as_table(it)).transpose()?;
        let mut defaults = source.decode::<Self>(table)?.starting_from(place);

        let workspace = self.directory().and_then(|directory| directory.canonicalize().ok());
        let mut entries = Vec::new();
        for (path, entry) in projects.into_iter().flat_map(Spanned::into_inner) {
            let mut entry = source.as_table(entry)?;
            let repository = entry.get_mut().remove("repository");
            let settings = source.decode::<Self>(entry)?.starting_from(place);
            // The entry of a project that is gone is for no workspace.
            let Ok(project) = locate(place, path.get_ref().as_ref().as_ref()).canonicalize() else {
                continue;
            };
            if !workspace.as_ref().is_some_and(|workspace| workspace.starts_with(&project)) {
                continue;
            }
            if let Some(repository) = repository
                && repository.get_ref().as_str() != super::host::origin_of(&project).as_deref()
            {
                let cause = format!(
                    "{} now has another origin; change this entry, or remove it",
                    project.display()
                );
                return Err(source.error(&repository, cause));
            }
            entries.push((project, settings));
        }
        // The entry of the nearest directory comes last, and so has the last word.
        entries.sort_by(|first, second| first.0.cmp(&second.0));
        for (_, settings) in entries {
            defaults = settings.over(defaults);
        }
        Ok(self.over(defaults))
    }

    /// Makes the host paths absolute that start from this directory.
    pub(crate) fn starting_from(mut self, directory: &Path) -> Self {
        let policies =
            self.policy.iter_mut().chain(&mut self.ceiling).filter(|name| !is_preset(name));
        let files = [
            &mut self.audit,
            &mut self.audit_key,
            &mut self.seccomp_profile,
            &mut self.kernel,
            &mut self.modules,
        ];
        for path in policies.chain(&mut self.read).chain(files.into_iter().flatten()) {
            *path = locate(directory, path);
        }
        self
    }
}

pub(super) fn users_file() -> Option<PathBuf> {
    Some(directories::configuration()?.join("config.toml"))
}

pub(super) fn is_preset(name: &Path) -> bool {
    Rules::presets().any(|preset| name.as_os_str().eq_ignore_ascii_case(preset))
}

pub(super) fn locate(directory: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => directory.join(path),
    }
}
