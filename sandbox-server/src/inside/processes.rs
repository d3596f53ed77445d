//! Commands and terminals. A command runs on when its client leaves, and another can then attach to it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use axum::body::Body;
use axum::extract::Extension;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cofferdam::{Child, ChildHandle, Command, Event, Exit, Signal, TerminalSize};
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::rpc::{self, Receiver, Sender, Unary};
use super::user::User;
use super::{Live, Variables};
use crate::refusal::{Answer, Refusal, read_json};

/// This is above every real process id, so that `kill` inside cannot take one of ours for another process.
const FIRST_ID: u32 = 5_000_000;
const MOST_LISTENERS: usize = 64;

#[derive(Default)]
pub(super) struct Processes {
    started: AtomicU32,
    running: Mutex<BTreeMap<u32, Arc<Process>>>,
}

struct Process {
    id: u32,
    config: Config,
    tag: Option<String>,
    handle: ChildHandle,
    /// This is `None` once the process has ended.
    listeners: Mutex<Option<Vec<Sender>>>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: Variables,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Deserialize)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    rows: u16,
    cols: u16,
}

impl Terminal {
    fn size(&self) -> TerminalSize {
        TerminalSize::new(self.size.rows, self.size.cols)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

/// The bytes are in Base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

/// The request of every call on a running process.
#[derive(Deserialize)]
struct Call {
    process: Selector,
    input: Option<Input>,
    pty: Option<Terminal>,
    signal: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Streamed {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

pub(super) fn router() -> Router {
    Router::new()
        .route("/process.Process/Start", post(start))
        .route("/process.Process/Connect", post(attach))
        .route("/process.Process/List", post(list))
        .route("/process.Process/SendInput", post(send_input))
        .route("/process.Process/StreamInput", post(stream_input))
        .route("/process.Process/CloseStdin", post(close_input))
        .route("/process.Process/SendSignal", post(send_signal))
        .route("/process.Process/Update", post(resize))
}

fn event(kind: &str, details: Value) -> Value {
    json!({ "event": { kind: details } })
}

impl Processes {
    fn find(&self, selector: &Selector) -> Answer<Arc<Process>> {
        let running = self.running.lock();
        let found = match selector {
            Selector::Pid(id) => running.get(id),
            Selector::Tag(tag) => {
                running.values().find(|process| process.tag.as_ref() == Some(tag))
            }
        };
        found.cloned().ok_or_else(no_such_process)
    }
}

fn no_such_process() -> Refusal {
    Refusal::missing("no such process is running; none outlives a pause")
}

impl Process {
    fn listen(&self) -> Answer<Receiver> {
        let mut listeners = self.listeners.lock();
        let listeners = listeners.as_mut().ok_or_else(no_such_process)?;
        listeners.retain(|listener| !listener.is_closed());
        if listeners.len() == MOST_LISTENERS {
            return Err(Refusal::too_many("at most 64 clients can follow one process"));
        }
        let (sender, receiver) = rpc::channel();
        // A new channel has room.
        sender.try_send(Ok(event("start", json!({ "pid": self.id })))).ok();
        listeners.push(sender);
        Ok(receiver)
    }

    async fn write(&self, input: &Input) -> Answer<()> {
        let (Input::Stdin(text) | Input::Pty(text)) = input;
        Ok(self.handle.write(BASE64_STANDARD.decode(text).map_err(Refusal::invalid)?).await?)
    }
}

/// A slow listener slows the process down, so that it loses nothing. Output that nobody listens to is dropped.
async fn tell(listeners: Option<Vec<Sender>>, message: Answer<Value>) {
    for listener in listeners.unwrap_or_default() {
        // One that has left wants no more.
        listener.send(message.clone()).await.ok();
    }
}

async fn follow(live: Arc<Live>, process: Arc<Process>, mut child: Child, has_terminal: bool) {
    let last = loop {
        let (stream, data) = match child.next_event().await {
            Ok(Event::Stdout(data)) if has_terminal => ("pty", data),
            Ok(Event::Stdout(data)) => ("stdout", data),
            Ok(Event::Stderr(data)) => ("stderr", data),
            Ok(Event::Exit(exit)) => break describe_end(&exit),
            Ok(_) => continue,
            Err(error) => break Err(error.into()),
        };
        let listeners = process.listeners.lock().clone();
        tell(listeners, Ok(event("data", json!({ stream: BASE64_STANDARD.encode(data) })))).await;
    };
    live.processes.running.lock().remove(&process.id);
    let listeners = process.listeners.lock().take();
    tell(listeners, last).await;
}

fn describe_end(exit: &Exit) -> Answer<Value> {
    if exit.timed_out() {
        return Err(Refusal::new(
            StatusCode::GATEWAY_TIMEOUT,
            "the command was ended at its time-out",
        ));
    }
    // A command that has run into a limit may have lost output or files, so it must not look like a success.
    let code = exit.code().filter(|code| *code != 0 || exit.success());
    let mut end = json!({ "exitCode": code.unwrap_or(-1), "exited": code.is_some(), "status": exit.to_string() });
    let mut problems: Vec<_> = exit.denials().iter().map(ToString::to_string).collect();
    if !exit.success() {
        problems.insert(0, exit.to_string());
    }
    if !problems.is_empty() {
        end["error"] = problems.join("\n").into();
    }
    Ok(event("end", end))
}

async fn start(Extension(live): Extension<Arc<Live>>, headers: HeaderMap, body: Body) -> Response {
    let start = async {
        let Start { process: config, pty, tag, stdin } = rpc::first_message(body).await?;
        let user = User::of(&headers)?;
        let mut command = user.running(Command::new(&config.cmd).args(&config.args));
        for (name, value) in live.env.iter().chain(&config.envs) {
            command = command.env(name, value);
        }
        if let Some(directory) = &config.cwd {
            command = command.current_dir(user.locate(directory));
        }
        if let Some(timeout) = rpc::timeout_in(&headers) {
            command = command.timeout(
                live.sandbox.limits().command_timeout().map_or(timeout, |most| most.min(timeout)),
            );
        }
        if let Some(terminal) = &pty {
            command = command.terminal(terminal.size());
        } else if stdin.unwrap_or(true) {
            command = command.stdin_piped();
        }

        let child = live.sandbox.spawn(command).await?;
        let id = FIRST_ID.wrapping_add(live.processes.started.fetch_add(1, Relaxed));
        let listeners = Mutex::new(Some(Vec::new()));
        let process = Arc::new(Process { id, config, tag, handle: child.handle(), listeners });
        let receiver = process.listen()?;
        live.processes.running.lock().insert(id, process.clone());
        tokio::spawn(follow(live.clone(), process, child, pty.is_some()));
        Ok(receiver)
    };
    rpc::respond(start.await, event("keepalive", json!({})))
}

async fn attach(Extension(live): Extension<Arc<Live>>, body: Body) -> Response {
    let attach =
        async { live.processes.find(&rpc::first_message::<Call>(body).await?.process)?.listen() };
    rpc::respond(attach.await, event("keepalive", json!({})))
}

async fn list(Extension(live): Extension<Arc<Live>>) -> Json<Value> {
    let describe = |process: &Arc<Process>| json!({ "pid": process.id, "config": process.config, "tag": process.tag });
    Json(
        json!({ "processes": live.processes.running.lock().values().map(describe).collect::<Value>() }),
    )
}

async fn send_input(Extension(live): Extension<Arc<Live>>, body: Body) -> Unary {
    let call: Call = read_json(body).await?;
    let input = call.input.ok_or_else(|| Refusal::invalid("the call has no input"))?;
    live.processes.find(&call.process)?.write(&input).await?;
    Ok(Json(json!({})))
}

async fn stream_input(Extension(live): Extension<Arc<Live>>, body: Body) -> Response {
    let pass_on = async {
        let mut messages = rpc::messages(body);
        let mut process = None;
        while let Some(message) = messages.next().await {
            match message? {
                Streamed::Start { process: selector } => {
                    process = Some(live.processes.find(&selector)?)
                }
                Streamed::Data { input } => {
                    process.as_ref().ok_or_else(no_such_process)?.write(&input).await?
                }
                Streamed::Keepalive {} => {}
            }
        }
        Ok(rpc::only(json!({})))
    };
    rpc::respond(pass_on.await, json!({}))
}

async fn close_input(Extension(live): Extension<Arc<Live>>, body: Body) -> Unary {
    live.processes.find(&read_json::<Call>(body).await?.process)?.handle.close_stdin();
    Ok(Json(json!({})))
}

async fn send_signal(Extension(live): Extension<Arc<Live>>, body: Body) -> Unary {
    let call: Call = read_json(body).await?;
    let signal = match call.signal.as_deref() {
        Some("SIGNAL_SIGKILL") => Signal::KILL,
        Some("SIGNAL_SIGTERM") => Signal::TERMINATE,
        _ => return Err(Refusal::invalid("the signal is neither SIGTERM nor SIGKILL").into()),
    };
    live.processes.find(&call.process)?.handle.signal(signal);
    Ok(Json(json!({})))
}

async fn resize(Extension(live): Extension<Arc<Live>>, body: Body) -> Unary {
    let call: Call = read_json(body).await?;
    let terminal = call.pty.ok_or_else(|| Refusal::invalid("the call has no size"))?;
    live.processes.find(&call.process)?.handle.resize(terminal.size());
    Ok(Json(json!({})))
}
