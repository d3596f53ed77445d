//! Keeps track of what may have written to the workspace since the last step.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use cofferdam_runtime::backend::Witnessed;
use cofferdam_runtime::text::command_line;
use cofferdam_runtime::{Cause, CauseKind};

/// A step names this many of the causes that have ended, and this many of those that run.
const MOST_NAMED: usize = 20;

/// Names something that is at work.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Writer {
    /// The command on this stream.
    Command(u32),
    /// The shell of the `Exec` with this id, beneath the command on this stream.
    Shell(u64, u32),
    /// A call on a file.
    File(u64),
}

/// What has happened since the last look.
#[derive(Default)]
pub(super) struct Past {
    ended: Vec<(Option<Writer>, Cause)>,
    /// How many more have ended than are named.
    unnamed: usize,
    pub(super) witnessed: Witnessed,
}

#[derive(Default)]
pub(super) struct Causes {
    pub(super) running: BTreeMap<Writer, Cause>,
    pub(super) past: Past,
    /// Whether a process may have written since the last look.
    pub(super) may_have_changed: bool,
    /// Counts all that has begun or ended.
    pub(super) version: u64,
}

/// A shell's script says more than its whole command line, with all of the quoting.
pub(super) fn describe(kind: CauseKind, argv: &[OsString]) -> Cause {
    let is_shell = argv
        .first()
        .and_then(|program| Path::new(program).file_name())
        .is_some_and(|name| cofferdam_wire::SHELLS.iter().any(|shell| name == *shell));
    let arguments = argv.get(1..).unwrap_or_default();
    let options =
        arguments.iter().take_while(|word| word.as_encoded_bytes().starts_with(b"-")).count();
    let has_script = is_shell
        && cofferdam_wire::takes_a_script(arguments.iter().map(|it| it.as_encoded_bytes()));
    let text = match &arguments[options..] {
        [script] if has_script => script.to_string_lossy().into(),
        _ => command_line(argv),
    };
    Cause::new(kind, text.chars().take(Witnessed::LONGEST_COMMAND).collect::<String>())
}

impl Past {
    pub(super) fn add(&mut self, writer: Option<Writer>, cause: Cause) {
        if self.ended.len() == MOST_NAMED {
            self.ended.remove(0);
            self.unnamed += 1;
        }
        self.ended.push((writer, cause));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ended.is_empty()
    }

    /// Calls on files that follow each other share a step, since a program may make thousands of them.
    pub(super) fn has_only_files(&self) -> bool {
        self.ended.iter().all(|(_, cause)| cause.kind == CauseKind::File)
    }

    /// Requests and commands that have changed nothing belong to no step.
    pub(super) fn forget_causes(&mut self) {
        self.ended.clear();
        self.unnamed = 0;
        self.witnessed.forget_requests();
    }

    pub(super) fn extend(&mut self, later: Self) {
        self.unnamed += later.unnamed;
        self.witnessed.extend(later.witnessed);
        for (writer, cause) in later.ended {
            self.add(writer, cause);
        }
    }

    /// All that a step names. A command that waits for a shell of its own is not among them.
    pub(super) fn causes_beside(&self, running: &BTreeMap<Writer, Cause>) -> Vec<Cause> {
        let writers =
            self.ended.iter().filter_map(|(writer, _)| writer.as_ref()).chain(running.keys());
        let waits = |writer: &Writer| {
            writers.clone().any(|other| matches!(other, Writer::Shell(_, stream) if *writer == Writer::Command(*stream)))
        };
        let mut causes = Vec::new();
        if self.unnamed > 0 {
            causes.push(Cause::new(CauseKind::Other, format!("{} earlier calls", self.unnamed)));
        }
        causes.extend(self.ended.iter().map(|(_, cause)| cause.clone()));
        let at_work = running.iter().filter(|(writer, _)| !waits(writer)).take(MOST_NAMED);
        causes.extend(at_work.map(|(_, cause)| cause.clone()));
        if causes.is_empty() {
            causes.push(Cause::new(CauseKind::Other, "a process that a command has left running"));
        }
        causes
    }
}
