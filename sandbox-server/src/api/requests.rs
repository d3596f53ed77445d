//! What clients ask for. A setting that is not known here is refused, and never passed over.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use cofferdam::network::HostPattern;
use serde::Deserialize;
use serde_json::Value;

use crate::fleet::USUAL_TIMEOUT;
use crate::keys::random_word;
use crate::record::{Record, Size, VERSION};
use crate::refusal::{Answer, Refusal};

const MOST_FORKS: usize = 100;
const MOST_HOSTS: usize = 1000;
const LARGEST_METADATA: usize = 64 << 10;
const LONGEST_NAME: usize = 128;
const ALL_TRAFFIC: [&str; 2] = ["0.0.0.0/0", "::/0"];
const NO_MEMORY: &str = "keeping memory: a pause, a snapshot and a fork keep files, and no process";

type Others = BTreeMap<String, Value>;

/// A setting that is off asks for nothing.
fn refuse_others(others: &Others) -> Answer<()> {
    let is_off = |value: &Value| match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(table) => table.is_empty(),
        other => other.is_null() || *other == false,
    };
    match others.iter().find(|(_, value)| !is_off(value)) {
        Some((name, _)) if ["memory", "autoPauseMemory"].contains(&name.as_str()) => {
            Err(Refusal::unsupported(NO_MEMORY))
        }
        Some((name, _)) => Err(Refusal::unsupported(format!("the setting {name:.100}"))),
        None => Ok(()),
    }
}

#[derive(Deserialize)]
pub(super) struct Timeout {
    timeout: Option<u32>,
}

impl Timeout {
    pub(super) fn duration(&self) -> Duration {
        self.timeout.map_or(USUAL_TIMEOUT, |seconds| Duration::from_secs(seconds.into()))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    #[serde(flatten)]
    pub(super) timeout: Timeout,
    #[serde(flatten)]
    size: Size,
    #[serde(default)]
    metadata: BTreeMap<String, String>,
    #[serde(default)]
    env_vars: BTreeMap<String, String>,
    #[serde(default)]
    auto_pause: bool,
    #[serde(default)]
    auto_resume: Switch,
    #[serde(rename = "allow_internet_access")]
    allows_internet: Option<bool>,
    #[serde(default)]
    network: Network,
    #[serde(flatten)]
    others: Others,
}

#[derive(Default, Deserialize)]
struct Switch {
    enabled: bool,
}

impl NewSandbox {
    pub(super) fn into_record(
        mut self,
        owner: &str,
        idempotency_key: Option<String>,
    ) -> Answer<Record> {
        // Every sandbox needs its token, whatever this says.
        self.others.remove("secure");
        refuse_others(&self.others)?;
        if self.metadata.iter().map(|(name, value)| name.len() + value.len() + 1).sum::<usize>()
            > LARGEST_METADATA
        {
            return Err(Refusal::invalid("the metadata exceeds 64 KiB"));
        }
        crate::inside::check_variables(&self.env_vars)?;
        let allows_internet = self.allows_internet.or(self.network.allows_internet);
        Ok(Record {
            version: VERSION,
            id: random_word()?,
            owner: owner.into(),
            token: random_word()?,
            asked_as: self.template.clone(),
            template: self.template,
            started: SystemTime::now(),
            metadata: self.metadata,
            env: self.env_vars,
            size: self.size,
            hosts: Network { allows_internet, ..self.network }.into_hosts()?,
            pauses_at_timeout: self.auto_pause,
            resumes_on_use: self.auto_resume.enabled,
            idempotency_key,
            name: None,
            taken_of: None,
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Network {
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    #[serde(rename = "allow_internet_access")]
    allows_internet: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

impl Network {
    /// The only hosts to reach, if the client denies all others. Alone, a list of allowed ones takes nothing away.
    pub(super) fn into_hosts(mut self) -> Answer<Option<Vec<String>>> {
        // A port on the sandbox's loopback is always reached.
        self.others.remove("exposeLocalhostPorts");
        refuse_others(&self.others)?;
        let denies_all = self.allows_internet == Some(false)
            || self.deny_out.iter().any(|it| it == ALL_TRAFFIC[0]);
        if !denies_all && !self.deny_out.is_empty() {
            return Err(Refusal::unsupported(
                "denying single addresses; deny all traffic, and allow what is needed",
            ));
        }
        if self.allow_out.len() > MOST_HOSTS {
            return Err(Refusal::invalid("at most 1,000 hosts can be allowed"));
        }
        for host in &self.allow_out {
            host.parse::<HostPattern>()?;
        }
        let allows_all = self.allow_out.iter().any(|host| ALL_TRAFFIC.contains(&host.as_str()));
        Ok((denies_all && !allows_all).then_some(self.allow_out))
    }
}

#[derive(Deserialize)]
pub(super) struct Connect {
    #[serde(flatten)]
    pub(super) timeout: Timeout,
    #[serde(flatten)]
    pub(super) size: Size,
}

/// A pause, or a snapshot.
#[derive(Deserialize)]
pub(super) struct Keep {
    pub(super) name: Option<String>,
    /// Files are only ever read from a sandbox that answers.
    #[serde(rename = "requireHealthyGuest")]
    _requires_health: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

impl Keep {
    pub(super) fn check(&self) -> Answer<()> {
        if self.name.as_ref().is_some_and(|name| name.len() > LONGEST_NAME) {
            return Err(Refusal::invalid("a snapshot's name has at most 128 bytes"));
        }
        refuse_others(&self.others)
    }
}

#[derive(Deserialize)]
pub(super) struct Fork {
    #[serde(flatten)]
    pub(super) timeout: Timeout,
    count: Option<usize>,
}

impl Fork {
    pub(super) fn count(&self) -> Answer<usize> {
        match self.count.unwrap_or(1) {
            count @ 1..=MOST_FORKS => Ok(count),
            _ => Err(Refusal::invalid("from 1 to 100 forks can be made at once")),
        }
    }
}
