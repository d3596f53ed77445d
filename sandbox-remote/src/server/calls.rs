//! What each request does. All of it goes through the sandbox's gate.

use cofferdam_runtime::remote::{Description, begin_use, fork};
use cofferdam_runtime::{Action, Error, Result, Signal};

use super::connection::{Exchange, Held};
use super::processes::Follower;
use super::{Served, files, work};
use crate::ApprovalQueue;
use crate::protocol::{ControlRequest, GateRequest, ProcessRequest, Request};

pub(super) async fn answer(exchange: &mut Exchange, request: Request) -> Result<()> {
    let sandbox = exchange.served.sandbox.clone();

    match request {
        Request::Describe => exchange.reply(Description::of(&*sandbox)).await,
        Request::AwaitEnding => exchange.reply(sandbox.ended().await).await,
        Request::Report => exchange.reply(sandbox.report().await?).await,
        Request::CurrentUsage => exchange.reply(sandbox.current_usage().await?).await,
        Request::ExtendLifetime(by) => {
            sandbox.extend_lifetime(by).await?;
            exchange.reply(()).await
        }
        Request::Revoke(credential) => {
            sandbox.revoke(&credential).await?;
            exchange.reply(()).await
        }
        Request::Amend(amendment) => {
            let refusal = || Error::Unavailable {
                reason: "this server does not let clients change its sandbox's rules".into(),
                fix: "have it call Server::allow_amendments".into(),
            };
            let amender = exchange.connection.server.amender.clone().ok_or_else(refusal)?;
            exchange.finish(async move { amender.amend(amendment).await }).await
        }
        Request::Stop => exchange.finish(async move { sandbox.stop().await }).await,
        Request::Destroy => exchange.finish(async move { sandbox.destroy().await }).await,
        Request::ForwardPort { port, host_port } => {
            exchange.check_host_grant()?;
            let forwarded = sandbox.forward_port(port, host_port).await?;
            exchange.reply(forwarded.address()).await?;
            // The port stays open until the client drops the call.
            std::future::pending().await
        }
        Request::Fork(options) => {
            let fork = Served::new(fork(&*sandbox, options).await?.into());
            let handle = exchange.hold(Held::Fork(fork));
            exchange.reply(handle).await
        }
        Request::Process(request) => answer_on_process(exchange, request).await,
        Request::File(path, request) => files::answer(exchange, &path, request).await,
        Request::Work(request) => work::answer(exchange, request).await,
        Request::Gate(request) => answer_on_gate(exchange, request).await,
        Request::Piece(handle, piece) => files::take_piece(exchange, handle, piece).await,
        Request::Events => {
            let mut events = sandbox.events().await?;
            exchange.reply(()).await?;
            while let Some(event) = events.next().await {
                let json = serde_json::to_string(&event?);
                exchange.reply(Some(json.map_err(Error::other)?)).await?;
            }
            exchange.reply(None::<String>).await
        }
    }
}

async fn answer_on_process(exchange: &mut Exchange, request: ProcessRequest) -> Result<()> {
    let served = exchange.served.clone();
    let processes = &served.processes;
    match request {
        ProcessRequest::Spawn { command, is_background } => {
            let follower = processes.spawn(&*served.sandbox, *command, is_background).await?;
            // A foreground command keeps its sandbox from being idle by itself, until it is detached.
            let _in_use = is_background.then(|| begin_use(&*served.sandbox));
            send_events(exchange, follower).await
        }
        ProcessRequest::Attach(id) => {
            let _in_use = begin_use(&*served.sandbox);
            send_events(exchange, processes.attach(id)?).await
        }
        ProcessRequest::List => exchange.reply(processes.list()).await,
        ProcessRequest::RecentOutput(id) => {
            exchange.reply(processes.in_background(id)?.recent_output()).await
        }
        ProcessRequest::Control(id, request) => {
            let process = processes.get(id)?;
            let handle = &process.handle;
            let mut is_done = true;
            match request {
                ControlRequest::Write(data) => handle.write(data).await?,
                ControlRequest::CloseInput => handle.close_stdin(),
                ControlRequest::Signal(number) => {
                    let unknown = || Error::invalid("signal", "it is not between 1 and 64");
                    handle.signal(Signal::from_number(number).ok_or_else(unknown)?);
                }
                ControlRequest::Resize(size) => handle.resize(size),
                ControlRequest::Suspend => is_done = handle.suspend().await,
                ControlRequest::Detach => process.move_to_background(),
            }
            exchange.reply(is_done).await
        }
    }
}

async fn send_events(exchange: &mut Exchange, mut follower: Follower) -> Result<()> {
    exchange.reply(follower.process_id()).await?;
    loop {
        let event = follower.next().await?;
        let is_last = matches!(event, cofferdam_runtime::Event::Exit(_));
        exchange.reply(event).await?;
        if is_last {
            // The client may still write to the command, and is then told that it has ended.
            return std::future::pending().await;
        }
    }
}

async fn answer_on_gate(exchange: &mut Exchange, request: GateRequest) -> Result<()> {
    let gate = exchange.served.sandbox.gate().clone();
    match request {
        // Other actions are recorded when they really happen, and a client must not forge those records.
        GateRequest::Admit(action) if !matches!(action, Action::Tool(_)) => {
            Err(Error::invalid("action", "a client can put only its own tools to the gate"))
        }
        GateRequest::Admit(action) => {
            let permit = gate.admit(action).await?;
            let handle = exchange.hold(Held::Permit(Box::new(permit)));
            exchange.reply(handle).await
        }
        GateRequest::Finish(handle, outcome) => {
            exchange.connection.take_permit(handle)?.finish(outcome).await?;
            exchange.reply(()).await
        }
        GateRequest::Consult(action) => exchange.reply(gate.consult(&action).await?).await,
        GateRequest::Redact(text) => exchange.reply(gate.redact(text).await?).await,
        GateRequest::WatchApprovals => {
            let mut queue = approvals(exchange)?.watch();
            loop {
                let waiting = queue.borrow_and_update().list();
                exchange.reply(waiting).await?;
                queue.changed().await.map_err(Error::other)?;
            }
        }
        GateRequest::Attend => {
            let _attending = approvals(exchange)?.attend();
            exchange.reply(()).await?;
            std::future::pending().await
        }
        GateRequest::Answer(id, approval) => {
            approvals(exchange)?.answer(id, approval)?;
            exchange.reply(()).await
        }
    }
}

fn approvals(exchange: &Exchange) -> Result<&ApprovalQueue> {
    exchange.connection.server.approvals.as_ref().ok_or_else(|| Error::Unavailable {
        reason: "this server does not let clients approve".into(),
        fix: "answer through its own approver, or have it call Server::allow_approvals".into(),
    })
}
