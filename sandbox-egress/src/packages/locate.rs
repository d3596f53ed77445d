//! Where each ecosystem's index is, as the host's own client has it, and how to tell the sandbox's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use cofferdam_runtime::network::Ecosystem;
use cofferdam_runtime::{Error, Result};
use encoding_rs::UTF_8;
use parking_lot::Mutex;
use url::Url;

use super::cache::CachedIndexes;
use crate::Setup;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// The sandbox's client must be told of it.
    Configured,
    /// The client goes there by itself.
    BuiltIn,
}

pub(super) type Found = Vec<(String, Role)>;

/// Runs a client's command line, and returns its output if it succeeds.
pub(crate) type Ask<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Starting a client takes longer than starting a sandbox.
static ASKED: Mutex<BTreeMap<Ecosystem, Found>> = Mutex::new(BTreeMap::new());

fn configured(addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Found {
    let is_url =
        |address: &&str| address.trim_start_matches("sparse+").to_lowercase().starts_with("http");
    addresses
        .into_iter()
        .filter_map(|address| {
            Some(address.as_ref().trim()).filter(is_url).map(|it| (it.into(), Role::Configured))
        })
        .collect()
}

pub(super) fn indexes(
    ecosystem: Ecosystem,
    named: &[String],
    cache: Option<&Path>,
) -> Result<Found> {
    if !named.is_empty() {
        return Ok(configured(named));
    }
    let cached = cache.and_then(|cache| CachedIndexes::new(cache, ecosystem));
    if let Some(addresses) = cached.as_ref().and_then(CachedIndexes::read) {
        return Ok(configured(addresses));
    }
    let mut asked = ASKED.lock();
    let is_fresh = !asked.contains_key(&ecosystem);
    let found = asked
        .get(&ecosystem)
        .cloned()
        .or_else(|| of_clients(ecosystem, &ask_on_the_host, &variable));
    let found = found.ok_or_else(|| not_found(ecosystem, "on this host"))?;
    if let Some(cached) = cached.filter(|_| is_fresh) {
        let addresses: Vec<&str> = found.iter().map(|(address, _)| address.as_str()).collect();
        // Without the file, the next start is only slower.
        cached.write(&addresses).ok();
    }
    Ok(asked.entry(ecosystem).or_insert(found).clone())
}

/// Where the clients in an image go by themselves.
pub(super) fn in_image(ecosystem: Ecosystem, ask: Ask<'_>) -> Result<Found> {
    let found =
        if ecosystem == Ecosystem::Crates { None } else { of_clients(ecosystem, ask, &|_| None) };
    found.ok_or_else(|| not_found(ecosystem, "on this host or in the image"))
}

fn of_clients(ecosystem: Ecosystem, ask: Ask<'_>, variable: Ask<'_>) -> Option<Found> {
    let found = match ecosystem {
        Ecosystem::Pypi => pip(ask, variable),
        Ecosystem::Npm => npm(ask, variable),
        Ecosystem::Crates => cargo(),
        Ecosystem::Go => go(ask, variable),
        Ecosystem::Debian => apt(ask),
        _ => None,
    };
    found.filter(|found| !found.is_empty())
}

fn not_found(ecosystem: Ecosystem, place: &str) -> Error {
    Error::Unavailable {
        reason: format!("no client {place} says where the index for {ecosystem} is"),
        fix: format!("set packages.{ecosystem}.index in the policy"),
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// The client runs in `/`, so that a repository's own configuration cannot grant the sandbox a
/// host.
fn ask_on_the_host(line: &str) -> Option<String> {
    let mut words = line.split(' ');
    let mut client = Command::new(words.next()?);
    client.args(words).current_dir("/").env("COLUMNS", "1000").stdin(Stdio::null());
    String::from_utf8(client.output().ok().filter(|output| output.status.success())?.stdout).ok()
}

fn pip(ask: Ask<'_>, variable: Ask<'_>) -> Option<Found> {
    let pip = |arguments| {
        ["pip", "pip3", "python3 -m pip"].iter().find_map(|pip| ask(&format!("{pip} {arguments}")))
    };
    let named =
        ["PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL"].into_iter().find_map(variable);
    let settings = if named.is_some() { String::new() } else { pip("config list")? };
    let setting = |key: &str| {
        let within = |section| {
            settings.lines().find_map(|line| line.strip_prefix(&format!("{section}.{key}=")))
        };
        [":env:", "install", "global"]
            .into_iter()
            .find_map(within)
            .map(|value| value.trim_matches('\'').replace("\\n", " "))
    };
    // The help text is the one place where pip says what its default index is.
    let default = || {
        let help = pip("install --help")?;
        Some(
            help.split_once("--index-url")?
                .1
                .split_once("(default")?
                .1
                .split(')')
                .next()?
                .split_whitespace()
                .collect(),
        )
    };
    let main: String = named.or_else(|| setting("index-url")).or_else(default)?;
    let more =
        variable("PIP_EXTRA_INDEX_URL").or_else(|| setting("extra-index-url")).unwrap_or_default();
    Some(configured([&*main].into_iter().chain(more.split_whitespace())))
}

/// The first is npm's. Yarn 1 knows the public registry by another name, which it writes into lock files.
fn npm(ask: Ask<'_>, variable: Ask<'_>) -> Option<Found> {
    let named = variable("npm_config_registry").or(variable("NPM_CONFIG_REGISTRY"));
    let of_npm = named.or_else(|| ask("npm config get registry"));
    let of_yarn = ask("yarn config get registry");
    Some(configured(of_npm.into_iter().chain(of_yarn)))
}

fn cargo() -> Option<Found> {
    let home = variable("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".cargo")))?;
    let bytes = ["config.toml", "config"]
        .iter()
        .find_map(|name| std::fs::read(home.join(name)).ok())
        .unwrap_or_default();
    let (text, ..) = UTF_8.decode(&bytes);
    let config: toml::Table = text.parse().ok()?;
    let setting =
        |table: &str, name: &str, key: &str| config.get(table)?.get(name)?.get(key)?.as_str();
    let replacements =
        std::iter::successors(Some("crates-io"), |name| setting("source", name, "replace-with"));
    if let Some(name) = replacements.take(16).skip(1).last() {
        let mirror = setting("source", name, "registry").or(setting("registries", name, "index"));
        return Some(configured(mirror.filter(|address| address.starts_with("sparse+"))));
    }
    // Cargo does not print its default, but files what it has downloaded under the host's name.
    let used = std::fs::read_dir(home.join("registry/index"))
        .ok()?
        .flatten()
        .filter(|entry| entry.path().join("config.json").is_file());
    let mut hosts: Vec<String> = used
        .filter_map(|entry| Some(entry.file_name().to_str()?.rsplit_once('-')?.0.into()))
        .collect();
    hosts.retain(|host| !text.contains(host.as_str()));
    hosts.sort();
    hosts.dedup();
    let [host] = &hosts[..] else { return None };
    Some(vec![(format!("https://{host}/"), Role::BuiltIn)])
}

fn go(ask: Ask<'_>, variable: Ask<'_>) -> Option<Found> {
    let settings = ask("go env GOPROXY GOSUMDB").or_else(|| variable("GOPROXY"))?;
    let mut lines = settings.lines();
    let mut found = configured(lines.next()?.split([',', '|']));
    let checksums = lines
        .next()
        .and_then(|line| line.split_whitespace().last()?.split('+').next())
        .filter(|name| *name != "off");
    let with_scheme =
        |name: &str| if name.contains("://") { name.into() } else { format!("https://{name}") };
    found.extend(
        checksums.filter(|_| !found.is_empty()).map(|name| (with_scheme(name), Role::BuiltIn)),
    );
    Some(found)
}

fn apt(ask: Ask<'_>) -> Option<Found> {
    let sources = ask("apt-get indextargets --no-release-info --format $(REPO_URI)")?;
    Some(configured(std::collections::BTreeSet::from_iter(sources.lines())))
}

/// `addresses` hold no login.
pub(super) fn configure(ecosystem: Ecosystem, addresses: &[String], setup: &mut Setup) {
    let [first, more @ ..] = addresses else { return };
    match ecosystem {
        Ecosystem::Pypi => {
            for name in ["PIP_INDEX_URL", "UV_DEFAULT_INDEX"] {
                setup.set(name, first);
            }
            for name in
                ["PIP_EXTRA_INDEX_URL", "UV_EXTRA_INDEX_URL"].iter().filter(|_| !more.is_empty())
            {
                setup.set(name, more.join(" "));
            }
            let plain: Vec<_> = addresses
                .iter()
                .filter_map(|address| address.strip_prefix("http://")?.split('/').next())
                .collect();
            if !plain.is_empty() {
                setup.set("PIP_TRUSTED_HOST", plain.join(" "));
            }
            setup.set("PIP_DISABLE_PIP_VERSION_CHECK", "1");
        }
        Ecosystem::Npm => {
            // Yarn 2 and pnpm 11 no longer read npm's variable.
            for name in ["npm_config_registry", "pnpm_config_registry"] {
                setup.set(name, first);
            }
            setup.set("YARN_NPM_REGISTRY_SERVER", first.trim_end_matches('/'));
            let plain = Url::parse(first).ok().filter(|url| url.scheme() == "http");
            if let Some(host) = plain.as_ref().and_then(Url::host_str) {
                setup.set("YARN_UNSAFE_HTTP_WHITELIST", host);
            }
            // An audit uploads the list of dependencies, which is no download.
            for name in
                ["npm_config_audit", "npm_config_update_notifier", "pnpm_config_update_notifier"]
            {
                setup.set(name, "false");
            }
        }
        Ecosystem::Crates => {
            let address = toml::Value::from(format!("sparse+{}/", first.trim_end_matches('/')));
            setup.cargo_config = Some(format!(
                "source.crates-io.replace-with = \"mirror\"\nregistries.mirror.index = {address}\n"
            ));
        }
        Ecosystem::Go => setup.set("GOPROXY", addresses.join(",")),
        _ => {}
    }
}
