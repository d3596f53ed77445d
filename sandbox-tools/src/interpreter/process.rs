//! One Python process that runs `driver.py`, which describes the messages.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use cofferdam_runtime::{Child, Command, Error, Event, Result, Sandbox, Signal};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Cell, Listener, PythonSession};
use crate::excerpt::Excerpt;

const DRIVER: &str = include_str!("driver.py");
/// The driver arrives as input, so that an approver and the audit trail see a short command.
const BOOTSTRAP: &str = "exec(eval(input()))";
/// Each cell has a time-out of its own, and the sandbox's default one must not end the session.
const LONGEST_SESSION: Duration = Duration::from_secs(365 * 24 * 3600);
const START_TIMEOUT: Duration = Duration::from_secs(60);
const LARGEST_RESULT: usize = 128 << 20;
const INTERRUPT_INTERVAL: Duration = Duration::from_secs(1);
const INTERRUPTS_BEFORE_KILL: u32 = 5;
/// More events than this cannot have been waiting, so they come from a thread that prints on and on.
const MOST_WAITING_EVENTS: usize = 10_000;

pub(super) struct Request {
    pub(super) code: String,
    pub(super) env: BTreeMap<String, String>,
    pub(super) listener: Option<Listener>,
}

impl Request {
    pub(super) fn plain(code: &str) -> Self {
        Self { code: code.into(), env: BTreeMap::new(), listener: None }
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Message {
    Printed { stderr: String },
    Result(Cell),
}

pub(super) struct Process {
    child: Child,
    transcript: Transcript,
}

/// What has arrived since the last cell ended.
struct Transcript {
    marker: Vec<u8>,
    output: Excerpt,
    /// The end of the output, which may be the start of the marker.
    held_back: Vec<u8>,
    has_marker: bool,
    line: Vec<u8>,
    result: Option<Cell>,
    listener: Option<Listener>,
}

impl Transcript {
    fn new(marker: &str, budget: usize) -> Self {
        Self {
            marker: marker.into(),
            output: Excerpt::new(budget),
            held_back: Vec::new(),
            has_marker: false,
            line: Vec::new(),
            result: None,
            listener: None,
        }
    }

    fn push_output(&mut self, data: &[u8]) {
        self.held_back.extend_from_slice(data);
        if let Some(at) = memchr::memmem::find(&self.held_back, &self.marker) {
            self.held_back.drain(at..at + self.marker.len());
            self.has_marker = true;
        }
        let certain = self.held_back.len().saturating_sub(self.marker.len());
        // The marker has no line end, so a whole line need not wait.
        let whole_lines = memchr::memrchr(b'\n', &self.held_back).map_or(0, |at| at + 1);
        self.release(certain.max(whole_lines));
    }

    fn release(&mut self, length: usize) {
        let released = self.held_back.drain(..length);
        self.output.push(released.as_slice());
        if let Some(listener) = &mut self.listener {
            listener.push(false, released.as_slice());
        }
    }

    /// Lines that are no result are Python's own complaints, from before the driver started.
    fn push_results(&mut self, data: &[u8]) {
        for piece in data.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend_from_slice(piece);
            if piece.ends_with(b"\n") || self.line.len() > LARGEST_RESULT {
                let line = std::mem::take(&mut self.line);
                match (serde_json::from_slice(&line), &mut self.listener) {
                    (Ok(Message::Result(result)), _) => self.result = Some(result),
                    (Ok(Message::Printed { stderr }), Some(listener)) => {
                        listener.push(true, stderr.as_bytes())
                    }
                    (Ok(Message::Printed { stderr }), None) => self.output.push(stderr.as_bytes()),
                    (Err(_), _) => self.output.push(&line),
                }
            }
        }
    }

    fn is_complete(&self) -> bool {
        self.has_marker && self.result.is_some()
    }

    /// Only what the driver is meant to say is taken from its result.
    fn take(&mut self) -> Cell {
        self.release(self.held_back.len());
        if let Some(mut listener) = self.listener.take() {
            listener.finish();
        }
        self.output.close();
        self.has_marker = false;
        let Cell { value, error, tables, images, .. } = self.result.take().unwrap_or_default();
        Cell { output: self.output.take(), value, error, tables, images, ..Cell::default() }
    }
}

impl Process {
    pub(super) async fn start(
        sandbox: &dyn Sandbox,
        session: &PythonSession,
        budget: usize,
    ) -> Result<Self> {
        let marker = format!("\u{1}{:016x}\u{1}", RandomState::new().hash_one(0));
        let mut command = Command::new("python3").args(["-u", "-c", BOOTSTRAP, &marker]);
        if let Some(directory) = &session.directory {
            command = command.current_dir(directory);
        }
        for (name, value) in &session.env {
            command = command.env(name, value);
        }
        let mut child = sandbox.spawn(command.stdin_piped().timeout(LONGEST_SESSION)).await?;
        // A session that waits for its next cell does not keep the sandbox from being idle.
        cofferdam_runtime::remote::take_use(&mut child);
        let mut process = Self { child, transcript: Transcript::new(&marker, budget) };
        let ready = process.exchange(DRIVER.into(), START_TIMEOUT, std::future::pending()).await?;
        if ready.success() {
            return Ok(process);
        }
        let cause = ready.crash.unwrap_or_else(|| "it took a minute".into());
        let reason = format!("Python has not started ({cause}): {}", ready.output.trim());
        Err(Error::Unavailable { reason, fix: "give the sandbox Python 3.8 or later".into() })
    }

    /// Reads what has arrived between cells, and returns how the process has ended, if it has.
    pub(super) async fn catch_up(&mut self) -> Result<Option<String>> {
        for _ in 0..MOST_WAITING_EVENTS {
            let ending = tokio::select! {
                biased;
                ending = self.read_event() => ending?,
                () = std::future::ready(()) => break,
            };
            if ending.is_some() {
                return Ok(ending);
            }
        }
        Ok(None)
    }

    /// Runs a cell until it ends, its time is up or `interrupted` is ready.
    pub(super) async fn run(
        &mut self,
        Request { code, env, listener }: Request,
        limit: Duration,
        interrupted: impl Future<Output = ()>,
    ) -> Result<Cell> {
        let request = json!({ "code": code, "env": env, "keeps_stderr_apart": listener.is_some() });
        self.transcript.listener = listener;
        self.exchange(request, limit, interrupted).await
    }

    async fn exchange(
        &mut self,
        request: Value,
        limit: Duration,
        interrupted: impl Future<Output = ()>,
    ) -> Result<Cell> {
        let request = format!("{request}\n");
        let handle = self.child.handle();
        let send = async {
            // If the process is gone, its exit says why.
            handle.write(request).await.ok();
            std::future::pending().await
        };
        let mut timed_out = false;
        let finish = async {
            tokio::select! {
                crash = self.read_to_the_end() => return crash,
                () = interrupted => {}
                () = tokio::time::sleep(limit) => timed_out = true,
            }
            self.interrupt().await
        };
        let crash = tokio::select! {
            biased;
            never = send => never,
            crash = finish => crash?,
        };
        Ok(Cell { crash, timed_out, ..self.transcript.take() })
    }

    /// The signal is repeated, because one that comes before the cell has begun is ignored.
    async fn interrupt(&mut self) -> Result<Option<String>> {
        for _ in 0..INTERRUPTS_BEFORE_KILL {
            self.child.handle().signal(Signal::INTERRUPT);
            if let Ok(crash) = timeout(INTERRUPT_INTERVAL, self.read_to_the_end()).await {
                return crash;
            }
        }
        self.child.handle().kill();
        while self.read_event().await?.is_none() {}
        Ok(Some("it was killed, because it ignored the interrupt".into()))
    }

    /// Returns how the process has ended, if it did so before the cell.
    async fn read_to_the_end(&mut self) -> Result<Option<String>> {
        while !self.transcript.is_complete() {
            if let Some(ending) = self.read_event().await? {
                return Ok(Some(ending));
            }
        }
        Ok(None)
    }

    async fn read_event(&mut self) -> Result<Option<String>> {
        match self.child.next_event().await? {
            Event::Stdout(data) => self.transcript.push_output(&data),
            Event::Stderr(data) => self.transcript.push_results(&data),
            Event::Exit(exit) => return Ok(Some(exit.to_string())),
            _ => {}
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_cell_reads_the_same_in_any_pieces(before in "[aé<m\n]{0,40}", after in "[a<]{0,9}", size in 1usize..12) {
            let mut transcript = Transcript::new("<mark>", 1000);
            for piece in format!("{before}<mark>{after}").as_bytes().chunks(size) {
                transcript.push_output(piece);
            }
            for piece in b"{\"value\":\"1\",\"tables\":[],\"images\":[],\"crash\":\"forged\"}\n".chunks(size) {
                prop_assert!(!transcript.is_complete());
                transcript.push_results(piece);
            }
            prop_assert!(transcript.is_complete());
            let expected = Cell { output: before + &after, value: Some("1".into()), ..Cell::default() };
            prop_assert_eq!(transcript.take(), expected);
        }
    }
}
