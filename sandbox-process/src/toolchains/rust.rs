//! rustup and Cargo. Cargo gets a home of its own, with the host's downloaded crates to read.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use cofferdam_runtime::network::{Ecosystem, Host, Network};
use cofferdam_workspace::without_logins;

use super::{OFFLINE_CARGO_HOME, ToolchainFinder};
use cofferdam_image::etc::{CARGO_OFFLINE, HOME};

pub(super) fn add(finder: &mut ToolchainFinder<'_>, bin: &Path) {
    let locate = |variable, default: &str| {
        let homes = finder.homes.iter().map(PathBuf::as_path).chain(bin.ancestors().nth(2));
        let named = std::env::var_os(variable).map(PathBuf::from);
        named
            .into_iter()
            .chain(homes.map(|home| home.join(default)))
            .find_map(|path| path.canonicalize().ok())
    };
    let rustup = locate("RUSTUP_HOME", ".rustup");
    let cargo = locate("CARGO_HOME", ".cargo");
    if let Some(rustup) = rustup
        && finder.show(&rustup).is_some()
    {
        finder.layout.set("RUSTUP_HOME", rustup);
    }
    let indexes = cargo
        .iter()
        .flat_map(|cargo| fs::read_dir(cargo.join("registry/index")))
        .flatten()
        .flatten();
    let is_online = finder
        .network
        .is_some_and(|network| reaches_crates(network, indexes.map(|index| index.file_name())));
    let Some(cargo) = cargo else { return };
    let mut own = Path::new(HOME).join(".cargo");
    if finder.has_lasting_home && !is_online {
        // The links below would stay in the home, and keep a later sandbox from downloading.
        own = OFFLINE_CARGO_HOME.into();
        finder.layout.set("CARGO_HOME", &own);
    }
    // To download, Cargo must write where these links would be.
    if !is_online && let Some(registry) = finder.show_out_of_home(&cargo.join("registry")) {
        // Cargo unpacks into `src`, so that one must be the sandbox's own.
        for part in ["index", "cache"] {
            finder.layout.link(own.join("registry").join(part), registry.join(part));
        }
    }
    // Cargo would spend its time on retries before it tried what it has.
    let mut settings = String::from(if is_online { "" } else { CARGO_OFFLINE });
    settings += &sources(&fs::read_to_string(cargo.join("config.toml")).unwrap_or_default());
    if !settings.is_empty() {
        finder.layout.file(own.join("config.toml"), without_logins(settings.as_bytes()));
    }
}

/// Cargo names its directory for an index after the host. With none, it has nothing to work from.
fn reaches_crates(network: &Network, indexes: impl Iterator<Item = OsString>) -> bool {
    let hosts: Vec<Host> =
        indexes.filter_map(|name| name.to_str()?.rsplit_once('-')?.0.parse().ok()).collect();
    network.registries.contains_key(&Ecosystem::Crates)
        || hosts.is_empty()
        || hosts.iter().any(|host| network.routes_to(host).any(|route| route.is_open))
}

/// The settings that say which mirror the downloaded crates are filed under, and no others.
fn sources(config: &str) -> String {
    let mut kept = String::new();
    let mut is_wanted = false;
    for line in config.lines().map(str::trim) {
        if line.starts_with('[') {
            is_wanted = line.starts_with("[source.") || line.starts_with("[registries.");
        }
        let key = line.split('=').next().unwrap_or(line).trim();
        if is_wanted
            && (line.starts_with('[') || ["replace-with", "registry", "index"].contains(&key))
        {
            kept.extend([line, "\n"]);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    #[test]
    fn mirrors_are_kept_and_tokens_are_not() {
        let config = "[registry]\ntoken = 'a'\n[registries.own]\ntoken = 'b'\nindex = 'i'\n[source.main]\r\nreplace-with = 'own'\r\n";
        assert_eq!(
            super::sources(config),
            "[registries.own]\nindex = 'i'\n[source.main]\nreplace-with = 'own'\n"
        );
    }
}
