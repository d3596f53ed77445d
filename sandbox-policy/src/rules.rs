//! A checked and indexed policy.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_core::network::{Ecosystem, Endpoint, Host, Network, Package, Route};
use cofferdam_core::{Access, Action, Decision, Error, Limits, Policy, Result, Verdict};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::commands::{CommandRule, CommandRules};
use crate::git::{GitRule, GitRules};
use crate::names::NameRules;
use crate::network::{NetworkRule, NetworkRules, preset_for_index};
use crate::paths::{PathRule, PathRules};
use crate::rule::{Table, Written, default_decision, strictest};
use crate::{RulesBuilder, load};

/// A [`Policy`] made of rules, from a file, a preset or a [`RulesBuilder`]. It is cheap to clone.
#[derive(Debug, Clone)]
pub struct Rules(Arc<Compiled>);

#[derive(Debug)]
struct Compiled {
    source: RulesBuilder,
    commands: CommandRules,
    files: PathRules,
    tools: NameRules,
    images: NameRules,
    apply: PathRules,
    network: NetworkRules,
    git: GitRules,
    packages: BTreeMap<Ecosystem, NameRules>,
    reach: Option<Network>,
    /// The defaults for commands, files and changes.
    defaults: [Decision; 3],
}

impl Compiled {
    fn of_registry(&self, endpoint: &Endpoint, package: Option<&Package>) -> Option<Decision> {
        let ecosystem = endpoint.registry?;
        let rules = self.packages.get(&ecosystem)?;
        Some(package.map_or_else(
            || Decision::allow(Table::Packages(ecosystem).to_string()),
            |package| rules.decide(package.as_str()).clone(),
        ))
    }

    fn of_changes(&self, paths: &[PathBuf]) -> Option<Decision> {
        let [_, _, other_changes] = &self.defaults;
        let of_path = |path: &PathBuf| self.apply.decide(Access::Write, [], Some(path));
        strictest(paths.iter().map(|path| of_path(path).unwrap_or(other_changes))).cloned()
    }

    fn of_credential(&self, name: &str) -> Decision {
        let rule = format!("credentials.{name}");
        match self.source.reach.credentials.get(name).map(|credential| credential.ask) {
            Some(false) => Decision::allow(rule),
            Some(true) => Decision::ask(rule).because("its first use needs approval"),
            None => Decision::deny(rule).because("the policy has no such credential"),
        }
    }
}

/// Says what is wrong with a rule.
pub(crate) fn check(written: &Written) -> Result<(), String> {
    let checked = match written.table {
        _ if written.text.is_empty() || written.text.len() > 4096 => {
            Err("it must have from 1 to 4096 bytes".into())
        }
        Table::Commands => CommandRule::parse(written).map(drop),
        Table::Files | Table::Apply => PathRule::parse(written).map(drop),
        Table::Git => GitRule::parse(written).map(drop),
        Table::Network => NetworkRule::parse(written, &BTreeMap::new()).map(drop),
        Table::Images
            if written.text.contains(char::is_whitespace) && !written.text.starts_with('/') =>
        {
            Err("write one registry, name or digest, such as \"python:3*\"".into())
        }
        Table::Tools | Table::Packages(_) | Table::Images | Table::System => Ok(()),
    };
    checked.map_err(|cause| format!("the rule \"{}\" is wrong: {cause}", written.text))
}

impl Rules {
    /// Starts from a policy that allows everything.
    pub fn builder() -> RulesBuilder {
        RulesBuilder::default()
    }

    /// Loads a policy file, and those that it extends. An error names the file and the line.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        load::file(path.as_ref())
    }

    /// Reads the text of a policy file. It can extend presets, and name absolute paths.
    pub fn from_toml(text: &str) -> Result<Self> {
        load::text(text)
    }

    /// One of the [`presets`](Self::presets).
    pub fn preset(name: &str) -> Result<Self> {
        load::preset(name)
    }

    /// A preset, or else a file. A preset's name always means the preset, so that a repository cannot
    /// plant a file in its place.
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        let name = name.as_ref();
        match Self::preset(&name.to_string_lossy()) {
            Err(_) if name.exists() || name.extension().is_some() => Self::from_file(name),
            preset => preset,
        }
    }

    /// The names of the presets.
    pub fn presets() -> impl Iterator<Item = &'static str> {
        load::PRESETS.iter().map(|(name, _)| *name)
    }

    /// The JSON Schema of the policy file, for editors.
    pub fn json_schema() -> String {
        include_str!("schema.json").trim_end().into()
    }

    /// For each host and package index that these rules open, one action that they let through. Putting
    /// those to another policy shows whether it stands in the way.
    pub fn network_examples(&self) -> Vec<Action> {
        let of_index = |ecosystem: &Ecosystem| {
            let mut endpoint = Endpoint::new(Host::Name(format!("{ecosystem}.invalid")), 443);
            endpoint.registry = Some(*ecosystem);
            Action::Connect(endpoint)
        };
        self.0.network.examples().chain(self.0.packages.keys().map(of_index)).collect()
    }

    /// The preset that opens a host, if there is one that speaks of nothing but hosts.
    pub fn preset_for(host: &str) -> Option<&'static str> {
        let opens_it = |preset: &Self| {
            let route_is_exact =
                |route: &Route| route.to.exact().is_some_and(|it| it.to_string() == host);
            let routes = preset.network().unwrap_or_default().routes;
            preset.is_only_about_hosts()
                && routes.iter().any(|route| route.is_open && route_is_exact(route))
        };
        preset_for_index(host).or_else(|| {
            Self::presets().find(|name| Self::preset(name).is_ok_and(|it| opens_it(&it)))
        })
    }

    /// Whether they speak of hosts and packages, and of nothing else.
    pub fn is_only_about_hosts(&self) -> bool {
        let RulesBuilder { rules, defaults, hidden, readable, reach, .. } = self.source();
        let mut tables = rules.iter().map(|rule| &rule.table).chain(defaults.keys());
        tables.all(|table| matches!(table, Table::Network | Table::Packages(_)))
            && hidden.is_empty()
            && readable.is_empty()
            && reach.credentials.is_empty()
    }

    pub(crate) fn source(&self) -> &RulesBuilder {
        &self.0.source
    }

    pub(crate) fn compile(source: RulesBuilder) -> Result<Self> {
        let invalid = |cause| Error::invalid("policy", cause);
        source.limits.validate()?;
        source.rules.iter().try_for_each(check).map_err(invalid)?;
        let of = |table| source.rules.iter().filter(move |written| written.table == table);
        let paths = |table| {
            of(table)
                .map(PathRule::parse)
                .collect::<Result<_, _>>()
                .and_then(PathRules::new)
                .map_err(invalid)
        };
        let default = |table| {
            default_decision(table, source.defaults.get(&table).copied().unwrap_or(Verdict::Allow))
        };
        let network =
            NetworkRules::new(of(Table::Network), &source.reach.services).map_err(invalid)?;
        let git = of(Table::Git).map(GitRule::parse).collect::<Result<_, _>>();
        let git = GitRules(git.map_err(invalid)?);
        let commands = of(Table::Commands).flat_map(|written| git.in_place_of(written));
        let commands = commands.map(|written| CommandRule::parse(&written));
        let packages = |&ecosystem| {
            let table = Table::Packages(ecosystem);
            let spell = |name: &str| Package::new(ecosystem, name).as_str().into();
            (ecosystem, NameRules::new(of(table), spell, default(table)))
        };
        Ok(Self(Arc::new(Compiled {
            commands: CommandRules::new(commands.collect::<Result<_, _>>().map_err(invalid)?),
            files: paths(Table::Files)?,
            tools: NameRules::new(of(Table::Tools), str::to_owned, default(Table::Tools)),
            images: NameRules::new(of(Table::Images), str::to_owned, default(Table::Images)),
            packages: source.reach.registries.keys().map(packages).collect(),
            reach: source.reach.network(network.routes(), git.open_remotes()).map_err(invalid)?,
            git,
            network,
            apply: paths(Table::Apply)?,
            defaults: [Table::Commands, Table::Files, Table::Apply].map(default),
            source,
        })))
    }
}

impl Policy for Rules {
    fn decide(&self, action: &Action) -> Decision {
        let Compiled {
            commands,
            files,
            tools,
            network,
            defaults: [other_commands, other_files, _],
            ..
        } = &*self.0;
        let decision = match action {
            Action::Run(invocation) => commands.decide(invocation, other_commands),
            Action::File(file) => {
                let absolute = file.real_path.iter().chain([&file.path]).map(PathBuf::as_path);
                files
                    .decide(file.access, absolute, file.in_workspace.as_deref())
                    .unwrap_or(other_files)
            }
            Action::Tool(tool) => tools.decide(&tool.name),
            Action::Image(image) => self.0.images.decide_on_any(&image.spellings),
            Action::RunAs(_) => {
                let verdict = self.root();
                let reason = format!("the policy says root = \"{verdict}\"");
                return Decision::new(verdict, "system.root").because(reason);
            }
            Action::Credential(name) => return self.0.of_credential(name),
            Action::Resolve(name) => return network.resolve(name),
            Action::Connect(endpoint) => {
                return network.connect(endpoint, self.0.of_registry(endpoint, None));
            }
            Action::Request(request) => {
                let of_registry = self.0.of_registry(&request.endpoint, request.package.as_ref());
                return network.request(request, of_registry);
            }
            Action::Apply(changes) => {
                return self
                    .0
                    .of_changes(&changes.paths)
                    .unwrap_or_else(|| Decision::allow("no changes"));
            }
            Action::Fetch(remote) => return self.0.git.fetch(remote),
            Action::Push(push) => {
                let of_branch = self.0.git.push(push);
                let of_paths = self.0.of_changes(&push.paths);
                return of_paths
                    .filter(|it| it.verdict() > of_branch.verdict())
                    .unwrap_or(of_branch);
            }
            _ => return Decision::deny("default").because("no rule allows this kind of action"),
        };
        decision.clone()
    }

    fn limits(&self) -> Limits {
        self.source().limits
    }

    fn hidden(&self) -> Vec<String> {
        self.source().hidden.clone()
    }

    fn readable(&self) -> Vec<PathBuf> {
        self.source().readable.clone()
    }

    fn network(&self) -> Option<Network> {
        self.0.reach.clone()
    }

    fn root(&self) -> Verdict {
        self.source().defaults.get(&Table::System).copied().unwrap_or(Verdict::Deny)
    }

    fn files(&self) -> Vec<PathBuf> {
        self.source().files.clone()
    }

    fn apply_rules(&self) -> Option<Vec<String>> {
        let RulesBuilder { rules, defaults, .. } = self.source();
        let mut table = json!({ "allow": [], "ask": [], "deny": [] });
        table["default"] = json!(defaults.get(&Table::Apply).unwrap_or(&Verdict::Allow));
        for Written { verdict, text, reason, .. } in
            rules.iter().filter(|it| it.table == Table::Apply)
        {
            let entry = match reason {
                Some(reason) => json!({ "rule": text, "reason": reason }),
                None => json!(text),
            };
            table[verdict.to_string()].as_array_mut()?.push(entry);
        }
        Some(vec![toml::to_string(&json!({ "version": 1, "apply": table })).ok()?])
    }

    /// The hash is of what the rules say, so comments, order and spelling make no difference.
    fn fingerprint(&self) -> Option<String> {
        let RulesBuilder { rules, defaults, limits, hidden, readable, reach, .. } = self.source();
        let rules: Vec<_> = rules
            .iter()
            .map(|rule| {
                (rule.table.to_string(), rule.verdict.to_string(), &rule.text, &rule.reason)
            })
            .collect();
        let defaults: Vec<_> =
            defaults.iter().map(|(table, verdict)| format!("{table} {verdict}")).collect();
        let readable: Vec<_> = readable.iter().map(|path| path.to_string_lossy()).collect();
        let mut all = json!([rules, defaults, limits, hidden, readable, reach.summary()]);
        // Any crate in the application can make serde_json keep keys in the order they were written.
        all.sort_all_objects();
        let digest = Sha256::digest(all.to_string());
        Some(format!("sha256:{}", hex::encode(digest)))
    }
}
