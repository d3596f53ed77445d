//! Adds to a project's entry in the user's file, and leaves the rest of that file as the user wrote it.

use std::io::{ErrorKind, Write};
use std::path::Path;

use cofferdam_leftovers::{Lock, Readers, write_whole};
use cofferdam_runtime::settings;
use toml_edit::{Array, DocumentMut, Item, Table, value};

use super::files::{WHAT, is_preset, users_file};
use super::host::origin_of;
use crate::{Error, Result};

/// Allows a rule or a preset in every later sandbox for this directory.
pub(crate) fn allow_for_project(project: &Path, rule: &str) -> Result<()> {
    let file =
        users_file().ok_or_else(|| Error::invalid(WHAT, "you have no home to keep it in"))?;
    let failed = |error| Error::io("write to", &file, error);
    let directory = file.parent().unwrap_or(&file);
    std::fs::create_dir_all(directory).map_err(failed)?;
    let _turn = Lock::exclusive(directory).map_err(failed)?;
    let text = match settings::read(WHAT, &file) {
        Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => "version = 1\n".into(),
        text => text?,
    };
    let project = project.canonicalize().map_err(|error| Error::io("find", project, error))?;
    let invalid = || {
        Error::invalid(WHAT, format!("{} cannot take an entry for this project", file.display()))
    };
    let text = with_rule(&text, &project, rule).ok_or_else(invalid)?;
    write_whole(&file, Readers::Any, |mut out| out.write_all(text.as_bytes())).map_err(failed)
}

fn with_rule(text: &str, project: &Path, rule: &str) -> Option<String> {
    let mut document: DocumentMut = text.parse().ok()?;
    let mut implicit = Table::new();
    implicit.set_implicit(true);
    let projects =
        document.entry("projects").or_insert(Item::Table(implicit)).as_table_like_mut()?;
    let key = project.to_str()?;
    if !projects.contains_key(key) {
        let mut entry = Table::new();
        entry.extend(origin_of(project).map(|origin| ("repository", origin)));
        projects.insert(key, Item::Table(entry));
    }
    let entry = projects.get_mut(key)?.as_table_like_mut()?;
    let list = if is_preset(rule.as_ref()) { "policy" } else { "allow" };
    let list = entry.entry(list).or_insert(value(Array::new())).as_array_mut()?;
    if list.iter().all(|known| known.as_str() != Some(rule)) {
        list.push(rule);
    }
    Some(document.to_string())
}
