//! The ways in which a profile's agent can reach a model, with the secret kept outside.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::json;

use crate::{Error, Policy, Result, Rules};

/// What an agent has in place of its key. It is the same each time, because an agent may remember which
/// key its user has accepted. The gateway sets the real one whatever the agent sends.
const PLACEHOLDER: &str = "cofferdam-keeps-the-real-key-outside";

/// The user's own program may renew a subscription's token at any time, after which the old one fails.
const SUBSCRIPTION_TTL: &str = "1m";

/// One way to reach a model. Of those for one service, the first that the user has is used.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Login {
    /// It holds a placeholder inside and, unless there is a subscription, the secret on the host.
    variable: String,
    /// The subscription whose token is the secret. It is used only if the user has no other login.
    subscription: Option<String>,
    /// The variable with which the user chooses this login over all that have none.
    chosen_by: Option<String>,
    /// The preset that allows the API, which has a service of the same name.
    preset: String,
    /// How the secret is sent, as in a policy.
    attach: String,
    /// Further places in a request, and the source of what goes there if that is not the same secret.
    #[serde(default)]
    also: Vec<Attachment>,
    /// The API's usual address, unless the preset has it. `{NAME}` stands for one of the variables in `pass`.
    url: Option<String>,
    /// The variable that gives the API another address.
    url_variable: Option<String>,
    /// Further addresses, written like `url`, beneath which the agent may read with the same secret.
    #[serde(default)]
    reads: Vec<String>,
    /// The variables that hold no secret and are passed on, each with the value that it has by default.
    #[serde(default)]
    pass: BTreeMap<String, String>,
    /// More arguments for the program, in which `{url}` stands for the API's address.
    #[serde(default)]
    args: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Attachment {
    attach: String,
    source: Option<String>,
}

/// A login that the user has.
pub(super) struct Usable<'a> {
    login: &'a Login,
    /// Whether a credential in the user's own policy fills its variable already.
    is_brokered: bool,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// One login for each service.
pub(super) fn usable<'a>(logins: &'a [Login], policy: Option<&Rules>) -> Vec<Usable<'a>> {
    let credentials = policy.and_then(Policy::network).unwrap_or_default().credentials;
    let is_chosen = |login: &Login| {
        login.chosen_by.as_deref().and_then(variable).is_some_and(|value| value != "0")
    };
    let has_chosen = logins.iter().any(is_chosen);
    let is_wanted =
        |login: &&Login| if has_chosen { is_chosen(login) } else { login.chosen_by.is_none() };
    let mut services = BTreeSet::new();
    let mut usable = Vec::new();
    for login in logins.iter().filter(is_wanted) {
        let is_brokered = credentials.iter().any(|own| own.env.as_ref() == Some(&login.variable));
        let is_there = match &login.subscription {
            Some(name) => usable.is_empty() && cofferdam_credentials::has_subscription(name),
            None => is_brokered || variable(&login.variable).is_some(),
        };
        if is_there && services.insert(&login.preset) {
            usable.push(Usable { login, is_brokered });
        }
    }
    usable
}

/// The error for a user who has none of these.
pub(super) fn none_of(logins: &[Login], help: Option<&str>) -> Error {
    let exported = logins.iter().filter(|login| login.subscription.is_none());
    let variables: Vec<&str> = exported.map(|login| &*login.variable).collect();
    let help = help.map(|help| format!(". {help}")).unwrap_or_default();
    Error::invalid(
        "login",
        format!("export {}; its value stays outside the sandbox{help}", variables.join(" or ")),
    )
}

impl<'a> Usable<'a> {
    /// Every login, as if the user had it, for looking at the rules of a sandbox that does not run.
    pub(super) fn all(logins: &'a [Login]) -> Vec<Self> {
        logins.iter().map(|login| Self { login, is_brokered: false }).collect()
    }

    fn invalid(&self, cause: impl std::fmt::Display) -> Error {
        Error::invalid("profile", format!("the login {}: {cause}", self.login.variable))
    }

    fn passed(&self) -> impl Iterator<Item = (String, String)> {
        let value = |(name, usual): (&String, &String)| {
            (name.clone(), variable(name).unwrap_or(usual.clone()))
        };
        self.login.pass.iter().map(value).filter(|(_, value)| !value.is_empty())
    }

    fn url(&self) -> Result<String> {
        let Login { preset, url, url_variable, .. } = self.login;
        let of_preset =
            Rules::preset(preset)?.network().unwrap_or_default().services.remove(preset);
        let url = url_variable.as_deref().and_then(variable).or(url.clone()).or(of_preset);
        let none =
            || self.invalid(format_args!("the preset {preset} is not that of a model's API"));
        Ok(self.filled_in(&url.ok_or_else(none)?))
    }

    fn filled_in(&self, url: &str) -> String {
        let mut url = url.trim_end_matches('/').to_owned();
        for (name, value) in self.passed() {
            url = url.replace(&format!("{{{name}}}"), &value);
        }
        url
    }

    pub(super) fn arguments(&self) -> Result<Vec<String>> {
        let url = self.url()?;
        Ok(self.login.args.iter().map(|argument| argument.replace("{url}", &url)).collect())
    }

    pub(super) fn variables(&self) -> Vec<(String, String)> {
        let login = self.login;
        let mut variables = Vec::from_iter(self.passed());
        for name in login.url_variable.iter().chain(&login.chosen_by) {
            variables.extend(variable(name).map(|value| (name.clone(), value)));
        }
        if !self.is_brokered {
            variables.push((login.variable.clone(), PLACEHOLDER.into()));
        }
        variables
    }

    /// The policy that allows the API, and sends the secret there and nowhere else.
    pub(super) fn rules(&self) -> Result<Rules> {
        let login = self.login;
        let url = self.url()?;
        let reads: Vec<String> = login.reads.iter().map(|url| self.filled_in(url)).collect();
        let mut origins = Vec::new();
        for address in [&url].into_iter().chain(&reads) {
            let parsed = url::Url::parse(address);
            let parsed = parsed.map_err(|error| {
                self.invalid(format_args!("its API's address is wrong: {error}"))
            })?;
            origins.push(parsed.origin().ascii_serialization());
        }
        let allow: Vec<String> = reads.iter().map(|url| format!("GET {url}/**")).collect();
        let network = json!({ "services": { &login.preset: url }, "allow": allow });
        let mut policy = json!({ "extends": [login.preset], "network": network });
        if !self.is_brokered {
            let own_source = match &login.subscription {
                Some(name) => format!("subscription:{name}"),
                None => format!("env:{}", login.variable),
            };
            let further = login
                .also
                .iter()
                .map(|also| (&also.attach, also.source.as_ref().unwrap_or(&own_source)));
            for (number, (attach, source)) in
                [(&login.attach, &own_source)].into_iter().chain(further).enumerate()
            {
                let name = if number == 0 {
                    login.variable.clone()
                } else {
                    format!("{}.{number}", login.variable)
                };
                let credential = &mut policy["credentials"][name];
                *credential = json!({ "source": source, "hosts": origins, "attach": attach });
                if login.subscription.is_some() {
                    credential["ttl"] = SUBSCRIPTION_TTL.into();
                }
            }
        }
        let text = toml::to_string(&policy).map_err(|error| self.invalid(error))?;
        Rules::from_toml(&text).map_err(|error| self.invalid(error))
    }
}
