//! The steps of some work, each with what caused it.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::text::printable;
use crate::{AuditRecord, Change};

/// All steps of some work.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct History {
    /// The steps, from the oldest. Step 0, which is the base, is not among them.
    pub steps: Vec<Step>,
    /// What the user should know, such as why a step could not be made. Each is safe to print.
    pub notes: Vec<String>,
}

/// The workspace's files at one moment, without those that git ignores, and how they came to be so.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// Its number, from 1.
    pub step: u64,
    /// The number of the oldest step that was merged into it to save room, or else its own.
    pub first: u64,
    /// When it was made, in RFC 3339 and UTC.
    pub time: String,
    /// All that may have written since the step before. What has ended comes first.
    pub causes: Vec<Cause>,
    /// What differs from the step before. All changes in a git directory count as one.
    pub files: Vec<Change>,
    /// The hosts that were reached meanwhile.
    pub hosts: Vec<String>,
    /// The first 200 requests meanwhile, and the first 200 denials and approvals since the step before.
    pub records: Vec<AuditRecord>,
    /// Where it stands in the audit log, if there is one.
    pub audit: Option<AuditPlace>,
    /// What the user should know about it. Each is safe to print.
    pub notes: Vec<String>,
}

/// A place in an audit log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditPlace {
    /// The id of the sandbox.
    pub sandbox: String,
    /// The [`step`](AuditRecord::step) of that sandbox's last record before this place.
    pub record: u64,
}

/// Something that has led to a [`Step`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cause {
    /// What sort of thing it is.
    pub kind: CauseKind,
    /// A shell's script, another program's command line, or else a few words. It has no known secret.
    pub command: String,
    /// The status that a shell would report, if it has ended and that is known.
    pub exit: Option<i32>,
    /// Whether it was still running when the step was made.
    pub is_running: bool,
}

/// The sort of a [`Cause`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CauseKind {
    /// A command that the application has started.
    Command,
    /// A shell that such a command has started.
    Shell,
    /// A call on a file, such as `write`.
    File,
    /// A sync.
    Sync,
    /// A rewind.
    Rewind,
    /// A revert.
    Revert,
    /// Anything else, such as a restore, or a process that a command has left behind.
    Other,
}

/// What a rewind or a revert has done.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rewound {
    /// The step that it has made, unless the files were as wanted already.
    pub step: Option<Step>,
    /// What the user should know. Each is one sentence that is safe to print.
    pub notes: Vec<String>,
}

impl History {
    /// Keeps the steps that have changed anything at or beneath these paths, and only those of their files.
    pub fn keep_only(&mut self, paths: &[impl AsRef<Path>]) {
        for step in &mut self.steps {
            step.files.retain(|file| paths.iter().any(|path| file.path.starts_with(path)));
        }
        self.steps.retain(|step| !step.files.is_empty());
    }
}

impl Step {
    /// A step of now that has only these causes so far. This is for backends.
    pub fn caused_by(causes: Vec<Cause>) -> Self {
        let time = humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string();
        Self { time, causes, ..Self::default() }
    }

    /// Its number, or the range of those that it stands for, as in `1-40`.
    pub fn label(&self) -> String {
        if self.first == self.step {
            self.step.to_string()
        } else {
            format!("{}-{}", self.first, self.step)
        }
    }
}

/// Shows the step on a few lines that are safe to print.
impl fmt::Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_FILES: usize = 10;
        let mut lines: Vec<String> = self.causes.iter().map(Cause::to_string).collect();
        let files = self.files.iter().take(MOST_FILES);
        lines.extend(files.map(|file| format!("  {file}")));
        if self.files.len() > MOST_FILES {
            lines.push(format!("  and {} more", self.files.len() - MOST_FILES));
        }
        if !self.hosts.is_empty() {
            lines.push(format!("  reached {}", crate::text::first_few(&self.hosts)));
        }
        lines.extend(self.notes.iter().map(|note| format!("  {note}")));
        write!(out, "{:<5} {}", self.label(), lines.join("\n      "))
    }
}

impl Cause {
    /// A cause that has ended, with no status. This is for backends.
    pub fn new(kind: CauseKind, command: impl Into<String>) -> Self {
        Self { kind, command: command.into(), exit: None, is_running: false }
    }

    /// The command without what a known agent puts around each of its calls.
    pub fn call(&self) -> String {
        let of_our_tools = self.command.strip_prefix("eval \"$COFFERDAM_SESSION\"; ");
        let call = of_our_tools.map(String::from).or_else(|| call_of_claude_code(&self.command));
        call.unwrap_or_else(|| self.command.clone())
    }
}

/// Claude Code loads the user's shell settings first, and notes the directory afterwards.
fn call_of_claude_code(script: &str) -> Option<String> {
    let (before, rest) = script.split_once(" && eval ")?;
    let (call, after) = rest.rsplit_once(" && pwd -P >| ")?;
    if !before.starts_with("source ") || after.contains(char::is_whitespace) {
        return None;
    }
    let call = call.strip_suffix(" < /dev/null").unwrap_or(call);
    let quoted = call.strip_prefix('\'').and_then(|call| call.strip_suffix('\''));
    Some(quoted.map_or_else(|| call.into(), |call| call.replace(r#"'"'"'"#, "'")))
}

/// Shows the call and its end on one line that is safe to print.
impl fmt::Display for Cause {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LONGEST: usize = 300;
        let call = printable(self.call());
        let more = if call.chars().count() > LONGEST { " ..." } else { "" };
        write!(out, "{call:.LONGEST$}{more}")?;
        match self.exit {
            Some(exit) => write!(out, "  (exit {exit})"),
            None if self.is_running => write!(out, "  (running)"),
            None => Ok(()),
        }
    }
}
