//! Remembers where the indexes are, because asking pip or npm takes a hundred times as long as a start.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cofferdam_leftovers::{Readers, make_private, write_whole};
use cofferdam_runtime::network::Ecosystem;

/// A client has more sources of settings than are watched here, so it is asked again now and then.
const LONGEST_USE: Duration = Duration::from_secs(24 * 60 * 60);

const VARIABLE_PREFIXES: [&str; 4] = ["pip_", "uv_", "npm_config_", "xdg_config_"];
const FILES_IN_HOME: [&str; 3] = [".pip/pip.conf", ".config/pip/pip.conf", ".npmrc"];
const SYSTEM_FILES: [&str; 5] = [
    "/etc/pip.conf",
    "/etc/xdg/pip/pip.conf",
    "/etc/npmrc",
    "/usr/etc/npmrc",
    "/usr/local/etc/npmrc",
];
/// The variables that name a file of settings or a directory with one, and its name in there.
const NAMED_FILES: [(&str, &str); 6] = [
    ("PIP_CONFIG_FILE", ""),
    ("NPM_CONFIG_USERCONFIG", ""),
    ("npm_config_userconfig", ""),
    ("XDG_CONFIG_HOME", "pip/pip.conf"),
    ("VIRTUAL_ENV", "pip.conf"),
    ("CONDA_PREFIX", "pip.conf"),
];

/// The file with one ecosystem's addresses: a line that stands for the host's settings, and one for each.
pub(super) struct CachedIndexes {
    file: PathBuf,
    settings: String,
}

impl CachedIndexes {
    /// The other ecosystems' clients answer at once, and are not cached.
    pub(super) fn new(cache: &Path, ecosystem: Ecosystem) -> Option<Self> {
        matches!(ecosystem, Ecosystem::Pypi | Ecosystem::Npm).then(|| Self {
            file: cache.join(format!("indexes-{ecosystem}")),
            settings: format!("{:016x}", digest_of_settings()),
        })
    }

    pub(super) fn read(&self) -> Option<Vec<String>> {
        let age = self.file.metadata().ok()?.modified().ok()?.elapsed().ok()?;
        let text = std::fs::read_to_string(&self.file).ok()?;
        let mut lines = text.lines();
        (age < LONGEST_USE && lines.next()? == self.settings)
            .then(|| lines.map(Into::into).collect())
    }

    pub(super) fn write(&self, addresses: &[&str]) -> io::Result<()> {
        // An address with a login is a secret, which is never stored.
        if addresses.iter().any(|address| address.contains('@')) {
            return Ok(());
        }
        let directory = self.file.parent().ok_or(io::ErrorKind::InvalidInput)?;
        make_private(directory)?;
        let addresses = addresses.join("\n");
        write_whole(&self.file, Readers::Owner, |mut file| {
            writeln!(file, "{}\n{addresses}", self.settings)
        })
    }
}

fn digest_of_settings() -> u64 {
    let mut hasher = DefaultHasher::new();
    for (name, value) in std::env::vars_os() {
        let lower = name.to_string_lossy().to_lowercase();
        if lower == "path" || VARIABLE_PREFIXES.iter().any(|prefix| lower.starts_with(prefix)) {
            (name, value).hash(&mut hasher);
        }
    }
    let home = std::env::home_dir().unwrap_or_default();
    let mut files: Vec<PathBuf> = SYSTEM_FILES.map(Into::into).into();
    files.extend(FILES_IN_HOME.map(|file| home.join(file)));
    for (variable, within) in NAMED_FILES {
        let Some(named) = std::env::var_os(variable).map(PathBuf::from) else { continue };
        files.push(if within.is_empty() { named } else { named.join(within) });
    }
    for file in files {
        let version =
            file.metadata().ok().map(|found| (found.ino(), found.ctime(), found.ctime_nsec()));
        (file, version).hash(&mut hasher);
    }
    hasher.finish()
}
