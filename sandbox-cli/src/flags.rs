//! The values of the flags that have a syntax of their own.

use std::path::PathBuf;
use std::time::Duration;

use cofferdam::{Credential, Error, Result, parse_duration};

/// `--timeout TIME|none`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Timeout {
    After(Duration),
    Never,
}

pub(crate) fn parse_timeout(text: &str) -> Result<Timeout> {
    if text.trim().eq_ignore_ascii_case("none") {
        return Ok(Timeout::Never);
    }
    parse_duration(text).map(Timeout::After)
}

/// `--publish [HOST-PORT:]PORT`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct PublishedPort {
    /// With 0, a free port is picked.
    pub(crate) on_host: u16,
    pub(crate) inside: u16,
}

pub(crate) fn parse_port(text: &str) -> Result<PublishedPort, &'static str> {
    let (on_host, inside) = text.split_once(':').unwrap_or((text, text));
    match (on_host.parse(), inside.parse()) {
        (Ok(on_host), Ok(inside @ 1..)) => Ok(PublishedPort { on_host, inside }),
        _ => Err(
            "write a port from 1 to 65535, as in 3000, or the host's port first, as in 8080:3000",
        ),
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum VolumeUse {
    ReadOnly,
    OneWriter,
    Shared,
}

/// `--volume NAME:PATH[:ro|:shared]`.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct VolumeFlag {
    pub(crate) name: String,
    pub(crate) path: PathBuf,
    pub(crate) usage: VolumeUse,
}

pub(crate) fn parse_volume(text: &str) -> Result<VolumeFlag, &'static str> {
    let parts: Vec<&str> = text.split(':').collect();
    let (name, path, usage) = match parts[..] {
        [name, path] | [name, path, "rw"] => (name, path, VolumeUse::OneWriter),
        [name, path, "ro"] => (name, path, VolumeUse::ReadOnly),
        [name, path, "shared"] => (name, path, VolumeUse::Shared),
        _ => return Err("write NAME:PATH, with :ro or :shared after it if you like"),
    };
    if name.contains('/') {
        return Err("a volume has a name, not a path; --read PATH shows a directory of the host");
    }
    Ok(VolumeFlag { name: name.into(), path: path.into(), usage })
}

/// Parses `--credential NAME=SOURCE@HOST[,HOST]`. No error quotes the source, because a user may have
/// pasted the secret itself there.
pub(crate) fn parse_credential(text: &str) -> Result<Credential> {
    let unclear = || {
        let reason = "write NAME=SOURCE@HOST, as in GITHUB_TOKEN=env:GITHUB_TOKEN@api.github.com";
        Error::invalid("credential", reason)
    };
    let (name, rest) = text.split_once('=').ok_or_else(unclear)?;
    let (source, hosts) = rest.rsplit_once('@').ok_or_else(unclear)?;
    let source = match source.split_once(':').ok_or_else(unclear)? {
        // A shell does not expand a tilde in the middle of a word.
        ("file", path) if path.starts_with("~/") => {
            let home = std::env::home_dir().ok_or_else(unclear)?;
            format!("file:{}", home.join(&path[2..]).display())
        }
        _ => source.into(),
    };
    let mut credential = Credential::new(name, source);
    credential.env = Some(name.into());
    credential.hosts = hosts.split(',').map(str::parse).collect::<Result<_>>()?;
    Ok(credential)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(14), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn ports_are_taken_exactly_when_they_are_in_range(on_host in 0u32..70_000, inside in 0u32..70_000) {
            let parsed = parse_port(&format!("{on_host}:{inside}")).ok();
            let parsed = parsed.map(|port| (u32::from(port.on_host), u32::from(port.inside)));
            let is_valid = on_host < 65_536 && (1..65_536).contains(&inside);
            prop_assert_eq!(parsed, is_valid.then_some((on_host, inside)));
        }

        #[test]
        fn a_source_may_hold_any_of_the_separators(target in "[a-z@=:, ]{0,12}") {
            let credential = parse_credential(&format!("KEY=command:{target}@a.test,b.test:8443")).unwrap();
            prop_assert_eq!(credential.source, format!("command:{target}"));
            prop_assert_eq!(credential.hosts.len(), 2);
        }

        #[test]
        fn a_volume_with_an_unknown_ending_is_refused(ending in "[a-z:]{0,7}") {
            let is_known = ["ro", "rw", "shared"].contains(&&*ending);
            prop_assert_eq!(parse_volume(&format!("cache:/cache:{ending}")).is_ok(), is_known);
        }
    }
}
