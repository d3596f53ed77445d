//! The shape of a policy file. `schema.json` describes each key, and a test keeps the two in step.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use toml::{Spanned, Value};

type Texts = Vec<Spanned<String>>;
pub(crate) type Entries = Vec<Spanned<Entry>>;

/// A cofferdam policy. Every table is optional.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct PolicyFile {
    pub(crate) version: Option<Spanned<Value>>,
    pub(crate) extends: Texts,
    pub(crate) limits: LimitsTable,
    pub(crate) filesystem: Filesystem,
    pub(crate) commands: RuleTable,
    pub(crate) files: RuleTable,
    pub(crate) tools: RuleTable,
    pub(crate) apply: RuleTable,
    pub(crate) images: RuleTable,
    pub(crate) git: GitTable,
    pub(crate) system: SystemTable,
    pub(crate) network: NetworkTable,
    pub(crate) packages: BTreeMap<Spanned<String>, PackagesTable>,
    pub(crate) credentials: BTreeMap<Spanned<String>, CredentialTable>,
}

/// The most that a sandbox may use.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LimitsTable {
    pub(crate) cpus: Option<Spanned<Value>>,
    pub(crate) memory: Option<Spanned<Value>>,
    pub(crate) disk: Option<Spanned<Value>>,
    pub(crate) processes: Option<Spanned<Value>>,
    pub(crate) timeout: Option<Spanned<Value>>,
    pub(crate) command_timeout: Option<Spanned<Value>>,
    pub(crate) idle_timeout: Option<Spanned<Value>>,
}

/// What the sandbox sees.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Filesystem {
    pub(crate) read: Texts,
    pub(crate) hide: Texts,
}

/// What may be done to the sandbox's system.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SystemTable {
    pub(crate) root: Option<Spanned<String>>,
}

/// Deny always wins. Between allow and ask the more specific rule wins, and a tie asks.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RuleTable {
    pub(crate) default: Option<Spanned<String>>,
    pub(crate) allow: Entries,
    pub(crate) ask: Entries,
    pub(crate) deny: Entries,
}

/// What may be done with git remotes, through the host. All else is denied.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct GitTable {
    pub(crate) allow: Entries,
    pub(crate) ask: Entries,
    pub(crate) deny: Entries,
}

/// What may be reached. A rule is "[METHOD ]host[:port][/path]"; all else is denied.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct NetworkTable {
    pub(crate) allow: Entries,
    pub(crate) ask: Entries,
    pub(crate) deny: Entries,
    pub(crate) services: BTreeMap<String, Spanned<String>>,
    pub(crate) hosts: BTreeMap<String, Spanned<String>>,
    pub(crate) ca: Texts,
    pub(crate) connections: Option<Spanned<Value>>,
    pub(crate) rate: Option<Spanned<Value>>,
    pub(crate) sent: Option<Spanned<Value>>,
}

/// Downloads from one kind of index, and rules on the names of packages.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct PackagesTable {
    pub(crate) index: Option<Spanned<Value>>,
    pub(crate) default: Option<Spanned<String>>,
    pub(crate) allow: Entries,
    pub(crate) ask: Entries,
    pub(crate) deny: Entries,
}

/// A secret that the gateway uses on the sandbox's behalf.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CredentialTable {
    pub(crate) source: Spanned<String>,
    #[serde(default)]
    pub(crate) hosts: Texts,
    pub(crate) attach: Option<Spanned<String>>,
    pub(crate) env: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) user_env: Option<String>,
    pub(crate) ttl: Option<Spanned<Value>>,
    #[serde(default)]
    pub(crate) ask: bool,
    #[serde(default)]
    pub(crate) plain_http: bool,
    #[serde(default)]
    pub(crate) scope: serde_json::Map<String, serde_json::Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Explained {
    pub(crate) rule: String,
    pub(crate) reason: Option<String>,
}

pub(crate) struct Entry(pub(crate) Explained);

impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EntryVisitor)
    }
}

struct EntryVisitor;

impl<'de> Visitor<'de> for EntryVisitor {
    type Value = Entry;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a rule in quotes, or { rule = \"...\", reason = \"...\" }")
    }

    fn visit_str<E: de::Error>(self, rule: &str) -> Result<Entry, E> {
        Ok(Entry(Explained { rule: rule.into(), reason: None }))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Entry, A::Error> {
        Explained::deserialize(de::value::MapAccessDeserializer::new(map)).map(Entry)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde::de::DeserializeOwned;

    use super::*;

    /// serde lists the keys that it knows when it meets one that it does not.
    fn keys_of<T: DeserializeOwned>() -> BTreeSet<String> {
        let error = toml::from_str::<T>("unheard-of = 1").err().unwrap();
        error.message().split('`').skip(3).step_by(2).map(Into::into).collect()
    }

    #[test]
    fn the_schema_describes_each_key_and_no_other() {
        let schema: serde_json::Value = serde_json::from_str(&crate::Rules::json_schema()).unwrap();
        let tables = [
            ("", keys_of::<PolicyFile>()),
            ("/$defs/LimitsTable", keys_of::<LimitsTable>()),
            ("/$defs/Filesystem", keys_of::<Filesystem>()),
            ("/$defs/SystemTable", keys_of::<SystemTable>()),
            ("/$defs/RuleTable", keys_of::<RuleTable>()),
            ("/$defs/NetworkTable", keys_of::<NetworkTable>()),
            ("/$defs/PackagesTable", keys_of::<PackagesTable>()),
            ("/$defs/CredentialTable", keys_of::<CredentialTable>()),
            ("/$defs/Explained", keys_of::<Explained>()),
        ];
        for (pointer, known) in tables {
            let described = schema.pointer(pointer).unwrap()["properties"].as_object().unwrap();
            assert_eq!(described.keys().cloned().collect::<BTreeSet<_>>(), known, "{pointer}");
        }
    }
}
