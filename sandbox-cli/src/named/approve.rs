//! `cofferdam approve`, and the answering of requests by the other clients.

use clap::{ArgGroup, Args};
use cofferdam::named::NamedSandbox;
use cofferdam::remote::{RemoteSandbox, WaitingApproval};
use cofferdam::storage::Store;
use cofferdam::text::printable;
use cofferdam::{
    Approval, ApprovalRequest, Approver, BoxError, Error, Result, TerminalApprover, async_trait,
};

use crate::foreground::Screen;
use crate::output::{print, say};
use crate::terminal;

#[derive(Args)]
#[command(group = ArgGroup::new("answer").requires("name"))]
pub(crate) struct ApproveCommand {
    /// The sandbox [default: all of them]
    name: Option<String>,
    /// Allow this request once, without asking
    #[arg(long, value_name = "NUMBER", group = "answer")]
    yes: Option<u64>,
    /// Allow this request, and the same action again until the sandbox stops
    #[arg(long, value_name = "NUMBER", group = "answer")]
    always: Option<u64>,
    /// Refuse this request
    #[arg(long, value_name = "NUMBER", group = "answer")]
    no: Option<u64>,
}

impl ApproveCommand {
    fn answer(&self) -> Option<(u64, Approval)> {
        let by = format!("uid {} with cofferdam approve", rustix::process::getuid().as_raw());
        match (self.yes, self.always, self.no) {
            (Some(id), ..) => Some((id, Approval::once(by))),
            (_, Some(id), _) => Some((id, Approval::for_sandbox(by))),
            (.., id) => Some((id?, Approval::refused(by))),
        }
    }
}

pub(crate) async fn approve(command: &ApproveCommand) -> Result<u8> {
    let mut found = 0;
    if let Some(name) = &command.name {
        let sandbox = super::connect(name).await?;
        if let Some((id, approval)) = command.answer() {
            return sandbox.answer(id, approval).await.map(|()| 0);
        }
        found += review(name, &sandbox).await?;
    } else {
        for named in
            NamedSandbox::all(&Store::of_user()?)?.iter().filter(|named| named.is_running())
        {
            // One sandbox that cannot be asked must not hide the requests of the others.
            match async { review(named.name(), &named.connect().await?).await }.await {
                Ok(count) => found += count,
                Err(error) => say(format_args!("{}: {error}", named.name())),
            }
        }
    }
    if found == 0 {
        say("nothing is waiting for approval");
    }
    Ok(0)
}

/// Asks about each request that waits now, or lists them if there is no terminal. Returns their number.
async fn review(name: &str, sandbox: &RemoteSandbox) -> Result<usize> {
    let waiting = sandbox.waiting_approvals().await.map_err(|error| match error {
        Error::Unavailable { .. } => Error::Other(
            "its requests go to its agent's terminal, to Slack or to a webhook; answer them there"
                .into(),
        ),
        other => other,
    })?;
    for WaitingApproval { id, request, .. } in &waiting {
        if terminal::is_interactive()
            && let Ok(approval) = TerminalApprover::new().review(request).await
        {
            sandbox.answer(*id, approval).await?;
            continue;
        }
        let facts: String =
            request.facts().iter().map(|(label, value)| format!("  {label:<9}{value}\n")).collect();
        print(format_args!("{name} {id}\n{facts}"))?;
        say(format_args!(
            "\"cofferdam approve {name} --yes {id}\" allows it, and --no {id} refuses it"
        ));
    }
    Ok(waiting.len())
}

/// Puts the sandbox's requests to an approver, and never returns.
pub(crate) async fn answer_approvals(sandbox: &RemoteSandbox, approver: &dyn Approver) {
    // It fails if the requests go to Slack or a webhook, or if the sandbox ends, which the caller sees too.
    sandbox.answer_with(approver).await.ok();
    std::future::pending().await
}

/// Asks on our terminal. With none, it says how to answer, and leaves the request waiting.
pub(super) struct AskOrLeave {
    pub(super) name: String,
    pub(super) screen: Screen,
}

#[async_trait]
impl Approver for AskOrLeave {
    async fn review(&self, request: &ApprovalRequest) -> Result<Approval, BoxError> {
        self.screen.review(request).await.inspect_err(|_| {
            let action = printable(request.action.to_string());
            say(format_args!(
                "waiting for approval to {action:.200}; \"cofferdam approve {}\" answers",
                self.name
            ));
        })
    }
}
