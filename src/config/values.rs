//! The values of the settings that have a syntax of their own. Each reads the same as a flag and in a file.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::{OsStringValueParser, TypedValueParser};
use cofferdam_runtime::secrets;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Access, Credential, Error, Result, parse_duration};

/// How the directory is shown.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Copy-on-write: the directory changes only on apply
    Cow,
    /// Read-only
    Ro,
    /// Read-write: changes land directly
    Rw,
}

/// What a sandbox is made of.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    /// Linux namespaces, on this machine's programs or on --image
    Process,
    /// A container of --image, on Docker or Podman
    Docker,
    /// A pod of --image
    Kubernetes,
    /// A microVM whose root is --image
    Vm,
    /// process if it works here, or else docker
    Auto,
}

/// What the process backend builds its isolation of.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TierKind {
    /// Namespaces, seccomp and Landlock
    Namespaces,
    /// Landlock and seccomp alone, which is weaker
    Landlock,
}

/// When to pull an image.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PullWhen {
    /// If it is not here
    Missing,
    /// At every start
    Always,
    /// At no time
    Never,
}

/// A file may have a number where a flag has text, as for a port.
#[derive(Deserialize)]
#[serde(untagged, expecting = "this must be text in quotes")]
enum Written {
    Text(String),
    Number(i64),
}

fn from_text<'de, T: FromStr<Err = Error>, D: Deserializer<'de>>(input: D) -> Result<T, D::Error> {
    let text = match Written::deserialize(input)? {
        Written::Text(text) => text,
        Written::Number(number) => number.to_string(),
    };
    text.parse().map_err(serde::de::Error::custom)
}

macro_rules! stored_as_text {
    ($type:ty, $text:expr) => {
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                let text: fn(&Self) -> String = $text;
                text(self).serialize(out)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                from_text(input)
            }
        }
    };
}

/// A time such as `90s`, or `none`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Time(pub Option<Duration>);

impl FromStr for Time {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(Self(None));
        }
        Ok(Self(Some(parse_duration(text)?)))
    }
}

stored_as_text!(Time, |time| time.0.map_or("none".into(), |it| format!("{}s", it.as_secs_f64())));

/// `[HOST-PORT:]PORT`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct PublishedPort {
    /// The port on the host. With 0, a free one is picked.
    pub on_host: u16,
    /// The port in the sandbox.
    pub inside: u16,
}

impl PublishedPort {
    /// The error for a port of the host that cannot be had.
    pub(crate) fn is_taken(self, cause: impl std::fmt::Display) -> Error {
        let fix = format!(
            "publish HOST-PORT:{} with another port, or with 0 for any free one",
            self.inside
        );
        Error::invalid("port", format!("{cause}; {fix}"))
    }
}

impl FromStr for PublishedPort {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (on_host, inside) = text.split_once(':').unwrap_or((text, text));
        let (Ok(on_host), Ok(inside @ 1..)) = (on_host.parse(), inside.parse()) else {
            let reason = "write a port from 1 to 65535, as in 3000, or the host's port first, as in 8080:3000; a program's own options follow --";
            return Err(Error::invalid("port", reason));
        };
        Ok(Self { on_host, inside })
    }
}

stored_as_text!(PublishedPort, |port| format!("{}:{}", port.on_host, port.inside));

/// `NAME:PATH[:ro|:shared]`.
#[derive(Debug, Clone, PartialEq)]
pub struct NamedVolume {
    pub(super) name: String,
    pub(super) path: PathBuf,
    pub(crate) access: Access,
    pub(crate) is_shared: bool,
}

impl FromStr for NamedVolume {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |reason: &str| Err(Error::invalid("volume", reason));
        let (name, path, ending) = match text.split(':').collect::<Vec<_>>()[..] {
            [name, path] => (name, path, "rw"),
            [name, path, ending @ ("rw" | "ro" | "shared")] => (name, path, ending),
            _ => return refuse("write NAME:PATH, with :ro or :shared after it if you like"),
        };
        if name.contains('/') {
            return refuse(
                "a volume has a name, not a path; --read PATH shows a directory of the host",
            );
        }
        let access = if ending == "ro" { Access::Read } else { Access::Write };
        Ok(Self { name: name.into(), path: path.into(), access, is_shared: ending == "shared" })
    }
}

stored_as_text!(NamedVolume, |volume| {
    let ending = match (volume.access, volume.is_shared) {
        (Access::Read, _) => ":ro",
        (_, true) => ":shared",
        _ => "",
    };
    format!("{}:{}{ending}", volume.name, volume.path.display())
});

/// A variable for every command.
#[derive(Debug, Clone, PartialEq)]
pub struct Variable {
    /// Its name.
    pub name: String,
    /// Its value. With none, it has the one that this process has.
    pub value: Option<OsString>,
}

impl Variable {
    /// Reads `NAME[=VALUE]` from a flag.
    pub fn parser() -> impl TypedValueParser<Value = Self> {
        OsStringValueParser::new().map(|flag| {
            let mut halves = flag.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let name = halves.next().unwrap_or(&flag).to_string_lossy().into();
            Self { name, value: halves.next().map(Into::into) }
        })
    }

    /// Its value, or else the one that this process has.
    pub fn resolve(&self) -> Result<OsString> {
        let name = &self.name;
        self.value.clone().or_else(|| std::env::var_os(name)).ok_or_else(|| {
            let reason = format!("{name:?} has no value here; export it, or write -e KEY=VALUE");
            Error::invalid("variable", reason)
        })
    }

    /// Such a value is never stored.
    pub(super) fn looks_secret(&self) -> bool {
        let value = self.value.as_deref().unwrap_or_default();
        secrets::is_secret_variable(&self.name)
            || secrets::holds_credential(value.as_encoded_bytes())
    }
}

/// A table of variables, in which `true` passes on the process's own.
pub(super) mod variables {
    use std::collections::BTreeMap;

    use cofferdam_runtime::encoding;

    use super::*;

    #[derive(Serialize, Deserialize)]
    #[serde(
        untagged,
        expecting = "a variable's value must be text in quotes, or true for your own"
    )]
    enum Value {
        IsPassedOn(bool),
        Given(#[serde(with = "encoding")] OsString),
    }

    pub(crate) fn serialize<S: Serializer>(list: &[Variable], out: S) -> Result<S::Ok, S::Error> {
        let value = |variable: &Variable| {
            variable.value.clone().map_or(Value::IsPassedOn(true), Value::Given)
        };
        let table: BTreeMap<_, _> = list.iter().map(|it| (&it.name, value(it))).collect();
        table.serialize(out)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        input: D,
    ) -> Result<Vec<Variable>, D::Error> {
        let table = BTreeMap::<String, Value>::deserialize(input)?;
        let variable = |(name, value)| match value {
            Value::IsPassedOn(false) => None,
            Value::IsPassedOn(true) => Some(Variable { name, value: None }),
            Value::Given(value) => Some(Variable { name, value: Some(value) }),
        };
        Ok(table.into_iter().filter_map(variable).collect())
    }
}

/// A size with its unit.
pub(super) mod size {
    use super::*;
    use crate::ByteSize;

    #[derive(Deserialize)]
    struct Size(#[serde(deserialize_with = "from_text")] ByteSize);

    pub(crate) fn serialize<S: Serializer>(
        size: &Option<ByteSize>,
        out: S,
    ) -> Result<S::Ok, S::Error> {
        size.map(|size| format!("{}B", size.as_u64())).serialize(out)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        input: D,
    ) -> Result<Option<ByteSize>, D::Error> {
        Ok(Option::<Size>::deserialize(input)?.map(|size| size.0))
    }
}

/// Parses `--credential NAME=SOURCE@HOST[,HOST]`. No error quotes the source, because a user may have
/// pasted the secret itself there.
pub(super) fn parse_credential(text: &str) -> Result<Credential> {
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
            let parsed = format!("{on_host}:{inside}").parse::<PublishedPort>().ok();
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
            prop_assert_eq!(format!("cache:/cache:{ending}").parse::<NamedVolume>().is_ok(), is_known);
        }
    }
}
