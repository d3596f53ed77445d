//! Processes that run on between calls.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_runtime::{ChildHandle, Command, Exit, Signal};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout;

use crate::excerpt::Excerpt;
use crate::reply::{Answer, Failure, fail, with_exit, with_status};
use crate::session::ShellRun;
use crate::tool::Tool;
use crate::toolbox::Context;

const MOST_PROCESSES: usize = 64;
const LONGEST_WAIT_SECONDS: u32 = 600;
const TIME_TO_TAKE_INPUT: Duration = Duration::from_secs(10);
const TIME_TO_STOP: Duration = Duration::from_secs(2);

pub(crate) struct Processes {
    places: Arc<Semaphore>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    last_id: u32,
    by_id: BTreeMap<u32, Arc<Process>>,
}

struct Process {
    handle: ChildHandle,
    unread: watch::Sender<Unread>,
    _place: OwnedSemaphorePermit,
}

struct Unread {
    output: Excerpt,
    ending: Option<Result<Exit, String>>,
}

impl Default for Processes {
    fn default() -> Self {
        Self { places: Arc::new(Semaphore::new(MOST_PROCESSES)), table: Mutex::default() }
    }
}

impl Processes {
    fn find(&self, id: u32) -> Result<Arc<Process>, Failure> {
        let table = self.table.lock();
        let missing = || format!("There is no process {id}. There are: {:?}", table.by_id.keys());
        table.by_id.get(&id).cloned().ok_or_else(|| Failure(missing()))
    }

    /// Takes the unread output. A process is forgotten once its end has been told.
    fn report(&self, id: u32, process: &Process) -> Answer {
        let mut output = String::new();
        let mut ending = None;
        process.unread.send_modify(|unread| {
            output = unread.output.take();
            ending = unread.ending.clone();
        });
        let Some(ending) = ending else { return Ok(with_status(&output, "still running")) };
        self.table.lock().by_id.remove(&id);
        ending.map(|exit| with_exit(&output, &exit)).or_else(|why| fail(with_status(&output, &why)))
    }
}

impl Process {
    async fn wait_for(&self, longest: Duration, holds: impl FnMut(&Unread) -> bool) -> bool {
        timeout(longest, self.unread.subscribe().wait_for(holds)).await.is_ok()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.handle.kill();
    }
}

async fn collect_output(turn: ShellRun, unread: watch::Sender<Unread>) {
    let ending = turn.finish(|data| unread.send_modify(|unread| unread.output.push(data))).await;
    let ending = ending.map(|(exit, _)| exit).map_err(|error| error.to_string());
    unread.send_modify(|unread| {
        unread.output.close();
        unread.ending = Some(ending);
    });
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct StartProcess {
    /// A shell script.
    command: String,
}

impl Tool for StartProcess {
    const NAME: &'static str = "start_process";
    const DESCRIPTION: &'static str = "Starts a shell command in the background, with the directory and \
        variables of run_command, and returns its id for poll_process, write_process and stop_process.";

    async fn run(self, Context { sandbox, session, processes, budget, .. }: Context<'_>) -> Answer {
        let Ok(place) = processes.places.clone().try_acquire_owned() else {
            let ids = format!("{:?}", processes.table.lock().by_id.keys());
            return fail(format!("{MOST_PROCESSES} processes is the limit. Stop one of {ids}."));
        };
        let turn = session.spawn(sandbox, &self.command, Command::stdin_piped).await?;
        let unread = watch::Sender::new(Unread { output: Excerpt::new(budget), ending: None });
        let process =
            Process { handle: turn.child.handle(), unread: unread.clone(), _place: place };
        tokio::spawn(collect_output(turn, unread));
        let mut table = processes.table.lock();
        let id = table.last_id.wrapping_add(1);
        table.last_id = id;
        table.by_id.insert(id, Arc::new(process));
        Ok(format!("Started process {id}."))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct PollProcess {
    /// From start_process.
    id: u32,
    /// How long to wait if it has neither new output nor ended.
    #[serde(default)]
    #[schemars(range(max = LONGEST_WAIT_SECONDS))]
    wait_seconds: u32,
}

impl Tool for PollProcess {
    const NAME: &'static str = "poll_process";
    const DESCRIPTION: &'static str = "Returns what a background process has printed since the last poll, and whether it has ended.";
    const IS_READ_ONLY: bool = true;

    async fn run(self, Context { processes, .. }: Context<'_>) -> Answer {
        let process = processes.find(self.id)?;
        let longest = Duration::from_secs(self.wait_seconds.min(LONGEST_WAIT_SECONDS).into());
        process
            .wait_for(longest, |unread| unread.ending.is_some() || !unread.output.is_empty())
            .await;
        processes.report(self.id, &process)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct WriteProcess {
    /// From start_process.
    id: u32,
    /// Sent exactly as it is. End a line with a newline.
    #[serde(default)]
    input: String,
    /// Whether to end its input afterwards.
    #[serde(default)]
    close: bool,
}

impl Tool for WriteProcess {
    const NAME: &'static str = "write_process";
    const DESCRIPTION: &'static str =
        "Writes to the standard input of a background process. Use poll_process to see its answer.";

    async fn run(self, Context { processes, .. }: Context<'_>) -> Answer {
        let process = processes.find(self.id)?;
        let Ok(written) = timeout(TIME_TO_TAKE_INPUT, process.handle.write(&self.input)).await
        else {
            return fail("The process is not reading its input, and got only part of it.");
        };
        written?;
        if self.close {
            process.handle.close_stdin();
        }
        Ok(format!("Sent {} bytes.", self.input.len()))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct StopProcess {
    /// From start_process.
    id: u32,
}

impl Tool for StopProcess {
    const NAME: &'static str = "stop_process";
    const DESCRIPTION: &'static str = "Stops a background process, by force if it takes two seconds, and returns its last output.";

    async fn run(self, Context { processes, .. }: Context<'_>) -> Answer {
        let process = processes.find(self.id)?;
        for signal in [Signal::TERMINATE, Signal::KILL] {
            process.handle.signal(signal);
            if process.wait_for(TIME_TO_STOP, |unread| unread.ending.is_some()).await {
                break;
            }
        }
        processes.report(self.id, &process)
    }
}
