//! A served sandbox's commands. Each keeps its recent output, so that clients can come and go.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use cofferdam_runtime::backend::InUse;
use cofferdam_runtime::remote::take_use;
use cofferdam_runtime::{Child, ChildHandle, Command, Error, Event, Exit, Result, Sandbox};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::BackgroundProcess;

const RECENT_OUTPUT: usize = 256 << 10;
/// What a piece of output counts for beyond its bytes, so that tiny pieces are bounded too.
const PIECE_OVERHEAD: usize = 32;
/// A background process waits this long for a client that is behind. The client then misses output.
const SLOW_CLIENT_TIMEOUT: Duration = Duration::from_secs(2);
/// This many background processes that have ended are remembered.
const MOST_ENDED: usize = 32;

#[derive(Clone, Default)]
pub(super) struct Processes(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    last_id: u64,
    processes: BTreeMap<u64, Arc<Process>>,
}

pub(super) struct Process {
    id: u64,
    command: String,
    has_terminal: bool,
    started: SystemTime,
    pub(super) handle: ChildHandle,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    output: VecDeque<Event>,
    /// The number of the first piece in `output`, counted from the process's start.
    first: u64,
    size: usize,
    end: Option<Result<Exit>>,
    is_background: bool,
    /// Whether its client has left a foreground command, which ends it.
    is_abandoned: bool,
    in_use: Option<InUse>,
    last_follower: u64,
    /// The next piece for each client that keeps up.
    positions: BTreeMap<u64, u64>,
}

/// One client's reading of a process.
pub(super) struct Follower {
    processes: Processes,
    process: Arc<Process>,
    id: u64,
    position: u64,
}

impl Processes {
    pub(super) async fn spawn(
        &self,
        sandbox: &dyn Sandbox,
        command: Command,
        is_background: bool,
    ) -> Result<Follower> {
        let line = sandbox.gate().redacted(command.to_string());
        let has_terminal = command.get_terminal().is_some();
        let mut child = sandbox.spawn(command).await?;
        let in_use = take_use(&mut child).filter(|_| !is_background);
        let mut table = self.0.lock();
        table.forget_old_processes();
        table.last_id += 1;
        let process = Arc::new(Process {
            id: table.last_id,
            command: line,
            has_terminal,
            started: SystemTime::now(),
            handle: child.handle(),
            state: watch::Sender::new(State { is_background, in_use, ..State::default() }),
        });
        table.processes.insert(process.id, process.clone());
        let follower = self.follow(process.clone());
        tokio::spawn(process.collect_output(child));
        Ok(follower)
    }

    pub(super) fn get(&self, id: u64) -> Result<Arc<Process>> {
        let unknown =
            || Error::invalid("process", format!("the sandbox has none with the id {id}"));
        self.0.lock().processes.get(&id).cloned().ok_or_else(unknown)
    }

    pub(super) fn attach(&self, id: u64) -> Result<Follower> {
        Ok(self.follow(self.in_background(id)?))
    }

    /// What a foreground command prints is only for the client that started it.
    pub(super) fn in_background(&self, id: u64) -> Result<Arc<Process>> {
        let process = self.get(id)?;
        if !process.state.borrow().is_background {
            return Err(Error::invalid("process", format!("{id} belongs to another client")));
        }
        Ok(process)
    }

    fn follow(&self, process: Arc<Process>) -> Follower {
        let mut follower =
            Follower { processes: self.clone(), process: process.clone(), id: 0, position: 0 };
        process.state.send_modify(|state| {
            state.last_follower += 1;
            follower.id = state.last_follower;
            follower.position = state.first;
            state.positions.insert(follower.id, follower.position);
        });
        follower
    }

    pub(super) fn list(&self) -> Vec<BackgroundProcess> {
        self.0.lock().processes.values().filter_map(|process| process.describe()).collect()
    }
}

impl Table {
    fn forget_old_processes(&mut self) {
        let described = self.processes.values().filter_map(|process| process.describe());
        let ended: Vec<u64> =
            described.filter(|process| !process.is_running).map(|it| it.id).collect();
        for id in ended.iter().rev().skip(MOST_ENDED) {
            self.processes.remove(id);
        }
    }
}

impl Process {
    /// Returns `None` for a foreground command.
    fn describe(&self) -> Option<BackgroundProcess> {
        let state = self.state.borrow();
        state.is_background.then(|| BackgroundProcess {
            id: self.id,
            command: self.command.clone(),
            has_terminal: self.has_terminal,
            started: self.started,
            is_running: state.end.is_none(),
            exit: state.end.iter().flatten().next().cloned(),
        })
    }

    pub(super) fn recent_output(&self) -> Bytes {
        self.state.borrow().output.iter().flat_map(data_of).copied().collect()
    }

    pub(super) fn move_to_background(&self) {
        self.state.send_modify(|state| {
            state.is_background = true;
            state.in_use = None;
        });
    }

    /// Returning early drops the child, which kills it.
    async fn collect_output(self: Arc<Self>, mut child: Child) {
        let mut changes = self.state.subscribe();
        let collect = async {
            loop {
                match child.next_event().await {
                    Ok(Event::Exit(exit)) => return Ok(exit),
                    Ok(piece) => self.push(piece).await,
                    Err(error) => return Err(error),
                }
            }
        };
        let abandoned = async { changes.wait_for(|state| state.is_abandoned).await.map(drop) };
        let end = tokio::select! {
            end = collect => end,
            _ = abandoned => Err(Error::Ended("its client has left".into())),
        };
        self.state.send_modify(|state| {
            state.end = Some(end);
            state.in_use = None;
        });
    }

    async fn push(&self, piece: Event) {
        self.state.send_modify(|state| {
            state.size += data_of(&piece).len() + PIECE_OVERHEAD;
            state.output.push_back(piece);
        });
        let mut changes = self.state.subscribe();
        while self.state.borrow().is_overfull() {
            let is_read = async { changes.wait_for(State::is_first_read).await.map(drop) };
            let is_late = tokio::time::timeout(SLOW_CLIENT_TIMEOUT, is_read).await.is_err();
            self.state.send_if_modified(|state| {
                if is_late && state.is_background {
                    let first = state.first;
                    state.positions.retain(|_, position| *position > first);
                }
                if state.is_first_read() {
                    let dropped = state.output.pop_front();
                    state.size -= dropped.map_or(0, |piece| data_of(&piece).len() + PIECE_OVERHEAD);
                    state.first += 1;
                }
                false
            });
        }
    }
}

impl State {
    fn is_overfull(&self) -> bool {
        self.size > RECENT_OUTPUT && self.output.len() > 1
    }

    fn is_first_read(&self) -> bool {
        self.positions.values().all(|position| *position > self.first)
    }

    fn next_number(&self) -> u64 {
        self.first + self.output.len() as u64
    }
}

fn data_of(piece: &Event) -> &[u8] {
    match piece {
        Event::Stdout(data) | Event::Stderr(data) => data,
        _ => &[],
    }
}

impl Follower {
    pub(super) fn process_id(&self) -> u64 {
        self.process.id
    }

    pub(super) async fn next(&mut self) -> Result<Event> {
        let mut changes = self.process.state.subscribe();
        let state = changes
            .wait_for(|state| state.next_number() > self.position || state.end.is_some())
            .await;
        let state = state.map_err(Error::other)?;
        let has_missed_output = self.position < state.first;
        self.position = self.position.max(state.first);
        let event = match (state.output.get((self.position - state.first) as usize), &state.end) {
            _ if has_missed_output => Event::Stderr("\r\n[output was missed here]\r\n".into()),
            (Some(piece), _) => {
                self.position += 1;
                piece.clone()
            }
            (None, Some(Ok(exit))) => Event::Exit(exit.clone()),
            // Each client gets a copy of the error, which cannot be cloned.
            (None, Some(Err(error))) => {
                return Err(serde_json::from_value(serde_json::json!(error)).map_err(Error::other)?);
            }
            (None, None) => {
                return Err(Error::Other("the process has neither output nor an end".into()));
            }
        };
        let is_caught_up = self.position == state.next_number();
        drop(state);
        self.process.state.send_modify(|state| {
            // A client that was left behind is waited for again only once it has caught up.
            if is_caught_up || state.positions.contains_key(&self.id) {
                state.positions.insert(self.id, self.position);
            }
        });
        Ok(event)
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.process.state.send_modify(|state| {
            state.positions.remove(&self.id);
            state.is_abandoned = !state.is_background;
        });
        if self.process.state.borrow().is_abandoned {
            self.processes.0.lock().processes.remove(&self.process.id);
        }
    }
}
