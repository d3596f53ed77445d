//! What a fake answers to commands.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use crate::backend::{Control, Events};
use crate::{
    Bytes, Child, Command, Error, Event, Exit, Limit, Result, Signal, TerminalSize, Usage,
    async_trait,
};

/// What a scripted command does. By default it succeeds, and prints nothing.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Response {
    output: Vec<Event>,
    exit_code: i32,
    limit: Option<Limit>,
    pub(super) writes: Vec<(PathBuf, Vec<u8>)>,
}

impl Response {
    /// A command that succeeds, and prints nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a piece of standard output.
    pub fn stdout(mut self, data: impl AsRef<[u8]>) -> Self {
        self.output.push(Event::Stdout(Bytes::copy_from_slice(data.as_ref())));
        self
    }

    /// Adds a piece of standard error.
    pub fn stderr(mut self, data: impl AsRef<[u8]>) -> Self {
        self.output.push(Event::Stderr(Bytes::copy_from_slice(data.as_ref())));
        self
    }

    /// Sets the exit code.
    pub fn exit_code(self, exit_code: i32) -> Self {
        Self { exit_code, ..self }
    }

    /// Has the command killed at once for reaching this limit.
    pub fn reaches(self, limit: Limit) -> Self {
        Self { limit: Some(limit), ..self }
    }

    /// Has the command write a file. A relative path starts from the workspace.
    pub fn writes(mut self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Self {
        self.writes.push((path.as_ref().into(), content.as_ref().into()));
        self
    }

    pub(super) fn into_child(self) -> Child {
        let exit = match self.limit {
            Some(_) => Exit::killed(Signal::KILL.number(), Usage::default()),
            None => Exit::exited(self.exit_code, Usage::default()),
        };
        let replay = Replay { output: self.output.into(), exit: exit.with_limit(self.limit) };
        Child::new(Box::new(replay), std::sync::Arc::new(IgnoredInput))
    }
}

#[derive(Debug, Default)]
pub(super) struct Script {
    responses: BTreeMap<String, VecDeque<Response>>,
    pub(super) asked: Vec<String>,
}

impl Script {
    pub(super) fn add(&mut self, command: String, response: Response) {
        self.responses.entry(command).or_default().push_back(response);
    }

    pub(super) fn answer(&mut self, command: &Command) -> Result<Response> {
        let text = text_of(command);
        self.asked.push(text.clone());
        let response = self.responses.get_mut(&text).and_then(|queue| match queue.len() {
            1 => queue.front().cloned(),
            _ => queue.pop_front(),
        });
        response.ok_or_else(|| {
            Error::invalid("command", format!("the fake sandbox has no response to \"{text}\""))
        })
    }
}

fn text_of(command: &Command) -> String {
    /// The tools put this before each script, to load their shell's state.
    const TOOLS_PRELUDE: &str = "eval \"$COFFERDAM_SESSION\"; ";
    match command.get_argv() {
        [shell, flag, script] if flag == "-c" && shell.as_encoded_bytes().ends_with(b"sh") => {
            script.to_string_lossy().trim_start_matches(TOOLS_PRELUDE).into()
        }
        _ => command.to_string(),
    }
}

struct Replay {
    output: VecDeque<Event>,
    exit: Exit,
}

#[async_trait]
impl Events for Replay {
    async fn next(&mut self) -> Result<Event> {
        Ok(self.output.pop_front().unwrap_or_else(|| Event::Exit(self.exit.clone())))
    }
}

struct IgnoredInput;

#[async_trait]
impl Control for IgnoredInput {
    async fn write(&self, _data: &[u8]) -> Result<()> {
        Ok(())
    }

    fn close_stdin(&self) {}

    fn signal(&self, _signal: Signal) {}

    fn resize(&self, _size: TerminalSize) {}
}
