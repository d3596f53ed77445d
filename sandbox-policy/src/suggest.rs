//! The narrowest policy that allows what an audit trail shows.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use cofferdam_core::Push;
use cofferdam_core::network::Ecosystem;
use cofferdam_core::{AuditRecord, Outcome, Verdict};

use crate::commands::subcommand;
use crate::git::narrowest_rule;
use crate::network::parse_location;
use crate::rule::{Table, Written};
use crate::rules::check;

/// For other programs, the first word is a file or a pattern, and would make a useless rule.
const WITH_SUBCOMMANDS: [&str; 19] = [
    "aws",
    "az",
    "cargo",
    "docker",
    "gcloud",
    "gh",
    "git",
    "go",
    "helm",
    "kubectl",
    "npm",
    "oc",
    "pip",
    "pnpm",
    "terraform",
    "tofu",
    "uv",
    "vault",
    "yarn",
];

/// Gathers audit records, and displays as a policy file.
///
/// What happened is allowed, what happened with approval asks, and all else is denied.
#[derive(Debug, Default)]
pub struct Suggestion {
    rules: BTreeMap<(Table, String), Verdict>,
    /// For each sandbox, where its workspace is and what it changed.
    sandboxes: BTreeMap<String, (String, BTreeSet<String>)>,
    /// Allowed only if no request was seen on them.
    connections: BTreeMap<String, Verdict>,
    inspected: BTreeSet<String>,
    credentials: BTreeSet<String>,
    /// The verdict on root inside, if it was used.
    root: Option<Verdict>,
}

impl Suggestion {
    /// A suggestion that allows nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes one record into account.
    pub fn add(&mut self, record: &AuditRecord) {
        let (workspace, changed) = self.sandboxes.entry(record.sandbox.clone()).or_default();
        let resource = record.resource.as_deref().unwrap_or_default();
        let pattern = |path: &str| format!("./{}", globset::escape(path));
        let verdict = if record.approver.is_some() { Verdict::Ask } else { Verdict::Allow };
        let detail = |key| record.details.get(key)?.as_str();
        let registry =
            Ecosystem::all().find(|known| detail("registry") == Some(&known.to_string()));
        let (table, texts) = match (record.event.as_str(), record.result) {
            ("change", Outcome::Success) => return changed.extend([resource.into()]),
            ("sandbox", Outcome::Started) => {
                *workspace = record
                    .details
                    .get("workspace")
                    .and_then(|found| found["path"].as_str())
                    .unwrap_or_default()
                    .into();
                return;
            }
            ("command" | "exec", Outcome::Started) => (
                Table::Commands,
                record.command.as_deref().and_then(command_rule).into_iter().collect::<Vec<_>>(),
            ),
            ("root", Outcome::Started) => return self.root = self.root.max(Some(verdict)),
            ("credential", Outcome::Success) => return self.credentials.extend([resource.into()]),
            ("connect", Outcome::Started) if registry.is_none() => {
                let known = self.connections.entry(resource.into()).or_insert(verdict);
                return *known = verdict.max(*known);
            }
            ("request", result @ (Outcome::Started | Outcome::Denied)) => {
                let Ok((hosts, path)) = parse_location(resource) else { return };
                self.inspected.insert(hosts.to_string());
                let words =
                    [detail("method"), Some(&format!("{hosts}{path}")), detail("operation")]
                        .map(|word| word.map(String::from));
                let rule = words.into_iter().flatten().collect::<Vec<_>>().join(" ");
                match registry {
                    _ if result == Outcome::Denied => return,
                    Some(ecosystem) => (
                        Table::Packages(ecosystem),
                        detail("package").map(String::from).into_iter().collect::<Vec<_>>(),
                    ),
                    None => (Table::Network, vec![rule]),
                }
            }
            ("git.fetch", Outcome::Started) => (Table::Git, vec![format!("fetch {resource}")]),
            ("git.push", Outcome::Started) => {
                let mut push = Push::default();
                push.remote = resource.into();
                push.reference = detail("ref").unwrap_or_default().into();
                push.after = detail("after").map(Into::into);
                push.is_forced = record.details.get("forced").is_some_and(|it| it == true);
                (Table::Git, vec![narrowest_rule(&push)])
            }
            ("tool", Outcome::Started) => (Table::Tools, vec![resource.into()]),
            ("apply", Outcome::Started) => {
                (Table::Apply, changed.iter().map(|path| pattern(path)).collect())
            }
            (event @ ("file.read" | "file.write"), Outcome::Started) => {
                let relative = Path::new(resource)
                    .strip_prefix(&*workspace)
                    .ok()
                    .and_then(Path::to_str)
                    .filter(|path| !path.is_empty());
                (
                    Table::Files,
                    vec![format!(
                        "{} {}",
                        &event["file.".len()..],
                        relative.map_or_else(|| globset::escape(resource), pattern)
                    )],
                )
            }
            _ => return,
        };
        // What the sandbox named "*" must not become a rule for all names.
        let is_on_names = matches!(table, Table::Network | Table::Packages(_) | Table::Git);
        let is_sound = |text: &String| {
            let written = Written { table, verdict, text: text.clone(), reason: None };
            !is_on_names
                || (!text.contains('*')
                    && !text.contains("%2a")
                    && !text.contains("%2A")
                    && check(&written).is_ok())
        };
        for text in texts.into_iter().filter(is_sound) {
            self.rules
                .entry((table, text))
                .and_modify(|known| *known = verdict.max(*known))
                .or_insert(verdict);
        }
    }
}

fn command_rule(line: &str) -> Option<String> {
    // Only the first words matter, so a later one that cannot be split does no harm.
    let mut words = shlex::Shlex::new(line);
    let program = words.next()?.rsplit('/').next()?.to_owned();
    let args: Vec<_> = words.map(Cow::from).collect();
    let word = subcommand(&program, &args)
        .filter(|word| WITH_SUBCOMMANDS.contains(&&*program) && !word.contains('*'));
    // A program that was named "*" must not become a rule for all programs.
    let is_plain = !program.is_empty() && !program.contains('*') && !program.starts_with('-');
    let flag = args
        .first()
        .filter(|_| word.is_none() && args.len() == 1 && WITH_SUBCOMMANDS.contains(&&*program));
    shlex::try_join(
        [Some(&*program), word.as_deref(), flag.map(|flag| &**flag)].into_iter().flatten(),
    )
    .ok()
    .filter(|_| is_plain)
}

impl fmt::Display for Suggestion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "version = 1")?;
        let mut rules = self.rules.clone();
        let whole = self.connections.iter().filter(|(place, _)| !self.inspected.contains(*place));
        rules.extend(whole.map(|(place, verdict)| ((Table::Network, place.clone()), *verdict)));
        let mut tables =
            BTreeSet::from([Table::Commands, Table::Files, Table::Tools, Table::Apply]);
        tables.extend(rules.keys().map(|(table, _)| *table));
        for table in tables {
            let default = if table == Table::Network { "" } else { "\ndefault = \"deny\"" };
            writeln!(formatter, "\n[{table}]{default}")?;
            for verdict in [Verdict::Allow, Verdict::Ask] {
                let chosen =
                    rules.iter().filter(|((own, _), known)| *own == table && **known == verdict);
                let lines: String =
                    chosen.map(|((_, text), _)| format!("    \"{}\",\n", quoted(text))).collect();
                if !lines.is_empty() {
                    writeln!(formatter, "{verdict} = [\n{lines}]")?;
                }
            }
        }
        if let Some(verdict) = self.root {
            writeln!(formatter, "\n[system]\nroot = \"{verdict}\"")?;
        }
        self.credentials.iter().try_for_each(|name| {
            writeln!(
                formatter,
                "\n# Copy [credentials.{}] here: a log does not hold its source.",
                quoted(name)
            )
        })
    }
}

/// Escapes all but plain ASCII, since the file will be read on a terminal.
fn quoted(text: &str) -> String {
    let escape = |character: char| match character {
        '"' | '\\' => format!("\\{character}"),
        ' '..='~' => character.into(),
        _ => format!("\\U{:08x}", u32::from(character)),
    };
    text.chars().map(escape).collect()
}
