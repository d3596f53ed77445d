//! Brings the user's instructions and settings into an agent's home, without their secrets.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use cofferdam_runtime::secrets::holds_credential;
use cofferdam_runtime::text::first_few;
use cofferdam_runtime::{HOME, settings};
use cofferdam_workspace::is_likely_secret;
use serde_json::{Map, Value};

use crate::{Error, Result, Sandbox};

const MOST_ENTRIES: usize = 10_000;
const MOST_BYTES: u64 = 64 << 20;
/// What tools keep for themselves is neither instruction nor setting.
const PASSED_OVER: [&str; 4] = [".git", ".venv", "__pycache__", "node_modules"];

type Table = Map<String, Value>;

/// What a profile carries, as it was read from the user's home. Paths are relative to that.
#[derive(Debug, Clone, Default)]
pub(super) struct Carried {
    files: Vec<File>,
    settings: Vec<(PathBuf, Table)>,
    /// The files that were left out, or had something taken out.
    secrets: Vec<PathBuf>,
    entries: usize,
    size: u64,
}

#[derive(Debug, Clone)]
struct File {
    path: PathBuf,
    content: Vec<u8>,
    is_executable: bool,
}

fn is_toml(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "toml")
}

fn parse(path: &Path, text: &str) -> Result<Table, String> {
    if text.trim().is_empty() {
        Ok(Table::new())
    } else if is_toml(path) {
        toml::from_str(text).map_err(|error| error.message().into())
    } else {
        serde_json::from_str(text).map_err(|error| error.to_string())
    }
}

/// Takes out each text within that holds a credential. Returns whether the value itself may stay.
fn clean(value: &mut Value) -> bool {
    match value {
        Value::String(text) => return !holds_credential(text.as_bytes()),
        Value::Array(list) => list.retain_mut(clean),
        Value::Object(table) => table.retain(|_, value| clean(value)),
        _ => {}
    }
    true
}

impl Carried {
    /// What the user does not have is passed over. A file that cannot be read is an error, since it may
    /// hold what the user forbids the agent.
    pub(super) fn read(paths: &[PathBuf], keys: &BTreeMap<PathBuf, Vec<String>>) -> Result<Self> {
        let is_beneath =
            |path: &&PathBuf| path.components().all(|it| matches!(it, Component::Normal(_)));
        if let Some(path) = paths.iter().chain(keys.keys()).find(|path| !is_beneath(path)) {
            let reason = format!("write {} as a path within the home directory", path.display());
            return Err(Error::invalid("profile", reason));
        }
        let mut carried = Self::default();
        let Some(home) = std::env::home_dir() else { return Ok(carried) };
        for path in paths {
            carried
                .add(&home, path)
                .map_err(|error| Error::io("carry in", home.join(path), error))?;
        }
        for (path, keys) in keys {
            carried.add_settings(&home, path, keys)?;
        }
        Ok(carried)
    }

    /// People link their settings, and single skills, from a repository of dotfiles. A skill is often another's
    /// work, so a link within one is followed only if it stays in that skill.
    fn add(&mut self, home: &Path, path: &Path) -> io::Result<()> {
        let mut pending = vec![(path.to_owned(), 0, None::<PathBuf>)];
        while let Some((path, depth, mut bound)) = pending.pop() {
            let real = match home.join(&path).canonicalize() {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                real => real?,
            };
            if bound.as_ref().is_some_and(|bound| !real.starts_with(bound))
                || is_likely_secret(&real)
            {
                self.secrets.push(path);
                continue;
            }
            if depth == 1 {
                bound = Some(real.clone());
            }
            let found = real.metadata()?;
            self.entries += 1;
            self.size += found.len();
            if self.entries > MOST_ENTRIES || self.size > MOST_BYTES {
                return Err(io::Error::other("a profile carries at most 10,000 files and 64 MiB"));
            }
            if found.is_dir() {
                for entry in real.read_dir()? {
                    let name = entry?.file_name();
                    if !PASSED_OVER.iter().any(|passed| name == *passed) {
                        pending.push((path.join(name), depth + 1, bound.clone()));
                    }
                }
            } else if found.is_file() {
                let is_executable = found.permissions().mode() & 0o100 != 0;
                self.add_file(File { path, content: std::fs::read(real)?, is_executable });
            }
        }
        Ok(())
    }

    fn add_file(&mut self, file: File) {
        if holds_credential(&file.content) {
            self.secrets.push(file.path);
        } else {
            self.files.push(file);
        }
    }

    fn add_settings(&mut self, home: &Path, path: &Path, keys: &[String]) -> Result<()> {
        let file = home.join(path);
        let text = match settings::read("settings", &file) {
            Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => return Ok(()),
            text => text?,
        };
        let invalid = |cause| Error::invalid("settings", format!("{}: {cause}", file.display()));
        let mut table = parse(path, &text).map_err(invalid)?;
        table.retain(|key, _| keys.contains(key));
        let whole = table.clone();
        table.retain(|_, value| clean(value));
        if table != whole {
            self.secrets.push(path.into());
        }
        self.settings.push((path.into(), table));
        Ok(())
    }

    /// What the user should know.
    pub(super) fn note(&self) -> Option<String> {
        let names = first_few(&self.secrets);
        let note = format!("what may be secret in your agent's settings stays outside: {names}");
        (!self.secrets.is_empty()).then_some(note)
    }

    /// The other keys of a settings file inside are the agent's own, and stay.
    pub(super) async fn write(&self, sandbox: &dyn Sandbox) -> Result<()> {
        for File { path, content, is_executable } in &self.files {
            let path = Path::new(HOME).join(path);
            sandbox.write(&path, content).await?;
            if *is_executable {
                sandbox.set_mode(&path, 0o755).await?;
            }
        }
        for (path, own) in &self.settings {
            let path = Path::new(HOME).join(path);
            let inside = match sandbox.read(&path).await {
                Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => Vec::new(),
                content => content?,
            };
            // An agent must not be able to shake off the user's rules by breaking the file.
            let mut table = parse(&path, &String::from_utf8_lossy(&inside)).unwrap_or_default();
            table.extend(own.clone());
            let text = if is_toml(&path) {
                toml::to_string(&table).map_err(Error::other)?
            } else {
                format!("{:#}\n", Value::from(table))
            };
            sandbox.write(&path, text).await?;
        }
        Ok(())
    }
}
