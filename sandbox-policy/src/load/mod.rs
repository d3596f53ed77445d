//! From text to rules, with errors that name the file, the line and a way out.

mod network;

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use cofferdam_core::{Error, Limits, Result, Verdict, parse_duration, settings};
use toml::{Spanned, Value};

use crate::file::{Entries, Entry, LimitsTable, PolicyFile};
use crate::rule::{Table, Written};
use crate::rules::check;
use crate::syntax::{error_at, hint, syntax_error};
use crate::{Rules, RulesBuilder};

const MOST_FILES: usize = 64;

macro_rules! presets {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../presets/", $name, ".toml")))),*]
    };
}

pub(crate) const PRESETS: &[(&str, &str)] = presets! {
    "coding" "code-review" "docs" "kubernetes-readonly" "terraform-plan" "security-scan"
    "pypi" "npm" "crates" "go" "debian" "github-read" "gh" "slack" "jira" "pagerduty" "prometheus"
    "aws-readonly" "anthropic" "openai" "chatgpt" "bedrock" "gemini" "openrouter" "basics" "git-read"
};

pub(crate) fn file(path: &Path) -> Result<Rules> {
    Loader::default().file(path)
}

pub(crate) fn text(text: &str) -> Result<Rules> {
    Loader::default().parse(&Source {
        name: "the policy".into(),
        text: text.trim_start_matches('\u{feff}'),
        directory: None,
    })
}

pub(crate) fn preset(name: &str) -> Result<Rules> {
    let found = PRESETS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
    text(found.ok_or_else(|| Error::invalid("policy", no_such_preset(name)))?.1)
}

fn no_such_preset(name: &str) -> String {
    format!("\"{name}\" is no preset or file{}", hint(name, Rules::presets()))
}

struct Source<'a> {
    name: String,
    text: &'a str,
    directory: Option<&'a Path>,
}

impl Source<'_> {
    fn error(&self, span: Range<usize>, cause: impl Display) -> Error {
        error_at("policy", (&self.name, self.text), span, cause)
    }

    fn locate(&self, entry: &Spanned<String>) -> Result<PathBuf> {
        let path = Path::new(entry.get_ref().trim());
        let located = match path.strip_prefix("~") {
            Ok(rest) => std::env::home_dir().map(|home| home.join(rest)),
            Err(_) if path.is_absolute() => Some(path.into()),
            Err(_) => self.directory.map(|directory| directory.join(path)),
        };
        located.ok_or_else(|| {
            self.error(
                entry.span(),
                format_args!("{} has no directory to start from", path.display()),
            )
        })
    }

    fn limits(&self, table: &LimitsTable) -> Result<Limits> {
        type Setter = fn(Limits, &str) -> Result<Limits>;
        let setters: [(_, Setter); 7] = [
            (&table.cpus, |limits, text| Ok(limits.with_cpus(number(text)?))),
            (&table.memory, |limits, text| Ok(limits.with_memory(text.parse()?))),
            (&table.disk, |limits, text| Ok(limits.with_disk(text.parse()?))),
            (&table.processes, |limits, text| Ok(limits.with_processes(number(text)?))),
            (&table.timeout, |limits, text| Ok(limits.with_lifetime(parse_duration(text)?))),
            (&table.idle_timeout, |limits, text| {
                Ok(limits.with_idle_timeout(parse_duration(text)?))
            }),
            (&table.command_timeout, |limits, text| {
                Ok(limits.with_command_timeout(parse_duration(text)?))
            }),
        ];
        setters.into_iter().try_fold(Limits::new(), |limits, (value, set)| {
            let Some(value) = value else { return Ok(limits) };
            let set =
                set(limits, &plain(value)).and_then(|limits| limits.validate().map(|()| limits));
            set.map_err(|error| self.error(value.span(), error))
        })
    }

    fn verdict(&self, written: &Spanned<String>) -> Result<Verdict> {
        let named = written.get_ref().trim();
        let verdict = [Verdict::Allow, Verdict::Ask, Verdict::Deny]
            .into_iter()
            .find(|verdict| verdict.to_string().eq_ignore_ascii_case(named));
        verdict.ok_or_else(|| {
            let hint = hint(named, ["allow", "ask", "deny"].into_iter());
            self.error(written.span(), format_args!("\"{named}\" is no verdict{hint}"))
        })
    }

    fn rules(
        &self,
        mut builder: RulesBuilder,
        table: Table,
        default: Option<&Spanned<String>>,
        lists: [&Entries; 3],
    ) -> Result<RulesBuilder> {
        if let Some(default) = default {
            builder = builder.default_for(table, self.verdict(default)?);
        }
        let lists = [Verdict::Allow, Verdict::Ask, Verdict::Deny].into_iter().zip(lists);
        for (verdict, entry) in
            lists.flat_map(|(verdict, list)| list.iter().map(move |entry| (verdict, entry)))
        {
            let Entry(explained) = entry.get_ref();
            let written = Written {
                table,
                verdict,
                text: explained.rule.trim().into(),
                reason: explained.reason.clone(),
            };
            check(&written).map_err(|cause| self.error(entry.span(), cause))?;
            builder.rules.insert(written);
        }
        Ok(builder)
    }
}

fn number<T: std::str::FromStr>(text: &str) -> Result<T> {
    text.trim()
        .parse()
        .map_err(|_| Error::invalid("number", format!("\"{text}\" is not like 2 or 100")))
}

fn plain(value: &Spanned<Value>) -> String {
    value.get_ref().as_str().map_or_else(|| value.get_ref().to_string(), Into::into)
}

#[derive(Default)]
struct Loader {
    /// Each file seen, with its rules once it has been read to the end.
    files: HashMap<PathBuf, Option<Rules>>,
    /// Those files as they were named, which may be through links.
    named: Vec<PathBuf>,
}

impl Loader {
    fn file(&mut self, path: &Path) -> Result<Rules> {
        let text = settings::read("policy", path)?;
        let name = path.display().to_string();
        if text.trim().is_empty() {
            let reason =
                format!("{name} is empty; for a policy with no rules, write \"version = 1\"");
            return Err(Error::invalid("policy", reason));
        }
        let real = path.canonicalize().unwrap_or_else(|_| path.into());
        if self.files.len() >= MOST_FILES {
            return Err(Error::invalid(
                "policy",
                format!("{name}: a policy may have {MOST_FILES} files"),
            ));
        }
        self.named.extend(std::path::absolute(path));
        self.files.insert(real.clone(), None);
        let rules = self.parse(&Source { name, text: &text, directory: real.parent() })?;
        self.files.insert(real, Some(rules.clone()));
        Ok(rules)
    }

    fn parent(&mut self, source: &Source<'_>, entry: &Spanned<String>) -> Result<Rules> {
        let name = entry.get_ref();
        if let Ok(preset) = preset(name) {
            return Ok(preset);
        }
        let missing = || source.error(entry.span(), no_such_preset(name));
        let path = source.locate(entry).map_err(|_| missing())?;
        match self.files.get(&path.canonicalize().map_err(|_| missing())?) {
            Some(Some(rules)) => Ok(rules.clone()),
            Some(None) => Err(source.error(
                entry.span(),
                format_args!(
                    "extending \"{name}\" makes a cycle; move the shared rules to a third file"
                ),
            )),
            None => self.file(&path),
        }
    }

    fn parse(&mut self, source: &Source<'_>) -> Result<Rules> {
        let file: PolicyFile = toml::from_str(source.text)
            .map_err(|error| syntax_error("policy", (&source.name, source.text), &error))?;
        if let Some(version) =
            file.version.as_ref().filter(|version| !["1", "1.0"].contains(&plain(version).trim()))
        {
            return Err(
                source.error(version.span(), "this release reads version 1; use a newer cofferdam")
            );
        }
        let mut builder = Rules::builder().limits(source.limits(&file.limits)?);
        for entry in &file.extends {
            builder = builder.extend(&self.parent(source, entry)?);
        }
        for entry in &file.filesystem.read {
            builder = builder.readable(source.locate(entry)?);
        }
        for pattern in &file.filesystem.hide {
            let glob = globset::Glob::new(pattern.get_ref());
            builder =
                builder.hide(glob.map_err(|error| source.error(pattern.span(), error))?.glob());
        }
        for (table, rules) in [
            (Table::Commands, &file.commands),
            (Table::Files, &file.files),
            (Table::Tools, &file.tools),
            (Table::Apply, &file.apply),
            (Table::Images, &file.images),
        ] {
            let lists = [&rules.allow, &rules.ask, &rules.deny];
            builder = source.rules(builder, table, rules.default.as_ref(), lists)?;
        }
        let git = &file.git;
        builder = source.rules(builder, Table::Git, None, [&git.allow, &git.ask, &git.deny])?;
        if let Some(root) = &file.system.root {
            builder = builder.root(source.verdict(root)?);
        }
        builder.files.clone_from(&self.named);
        source.reach(builder, &file)?.build()
    }
}
