//! Asks on the controlling terminal.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};

use cofferdam_core::text::printable;
use cofferdam_core::{Approval, ApprovalRequest, Approver, BoxError, async_trait};
use parking_lot::RwLock;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, OutputModes, QueueSelector};

use crate::TerminalFilter;

/// Undoes changes of the palette, for a caller who has no [`TerminalFilter`].
const USUAL_COLOURS: &str = "\x1b]104\x1b\\\x1b]110\x1b\\\x1b]111\x1b\\";
/// More could push the start of the action off the screen.
const LONGEST_QUESTION: usize = 4000;
/// How long input must pause before we ask, so that neither typing meant for the command nor the
/// terminal's reply to one of its queries becomes the answer.
const QUIET: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

static SCREEN: RwLock<()> = RwLock::new(());
static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Asks on the controlling terminal, which no sandbox has a descriptor of. With no terminal, or in
/// the background, the answer is no.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct TerminalApprover;

impl TerminalApprover {
    /// A new one.
    pub fn new() -> Self {
        Self
    }

    /// Runs `work` while no prompt is showing, and blocks until then.
    ///
    /// Use it for every write of a sandbox's output to the terminal and every read of input for
    /// it. The sandbox can then neither draw over a prompt nor take its answer.
    pub fn between_prompts<T>(work: impl FnOnce() -> T) -> T {
        let _shared = SCREEN.read();
        work()
    }
}

#[async_trait]
impl Approver for TerminalApprover {
    async fn review(&self, request: &ApprovalRequest) -> Result<Approval, BoxError> {
        let question: String =
            request.facts().iter().map(|(label, value)| format!("  {label:<9}{value}\n")).collect();
        if question.len() > LONGEST_QUESTION {
            return Err("the action is too long to show on a terminal".into());
        }
        let offer = request.offer.as_ref().map(printable);
        let _turn = TURN.lock().await;
        let (withdrawn, _waiting) = io::pipe()?;
        Ok(tokio::task::spawn_blocking(move || prompt(&question, offer.as_deref(), &withdrawn))
            .await??)
    }
}

fn prompt(question: &str, offer: Option<&str>, withdrawn: &PipeReader) -> io::Result<Approval> {
    let terminal = File::options().read(true).write(true).open("/dev/tty").ok();
    let terminal =
        terminal.filter(|terminal| termios::tcgetpgrp(terminal) == Ok(rustix::process::getpgrp()));
    let terminal = terminal.ok_or_else(|| io::Error::other("there is no terminal to ask on"))?;
    let _alone = SCREEN.write();
    let saved = termios::tcgetattr(&terminal)?;
    let mut cooked = saved.clone();
    cooked.local_modes |=
        LocalModes::ICANON | LocalModes::ECHO | LocalModes::ECHOE | LocalModes::ISIG;
    cooked.input_modes |= InputModes::ICRNL;
    cooked.output_modes |= OutputModes::OPOST | OutputModes::ONLCR;
    termios::tcsetattr(&terminal, OptionalActions::Drain, &cooked)?;
    let answer = ask_on_terminal(&terminal, question, offer, withdrawn);
    termios::tcsetattr(&terminal, OptionalActions::Drain, &saved)?;
    answer
}

fn ask_on_terminal(
    mut terminal: &File,
    question: &str,
    offer: Option<&str>,
    withdrawn: &PipeReader,
) -> io::Result<Approval> {
    let wait = |terminal: &File, timeout| {
        let mut waiting =
            [PollFd::new(terminal, PollFlags::IN), PollFd::new(withdrawn, PollFlags::IN)];
        let ready = rustix::io::retry_on_intr(|| poll(&mut waiting, timeout))?;
        if waiting[1].revents().is_empty() {
            Ok(ready > 0)
        } else {
            Err(io::Error::other("the question was withdrawn"))
        }
    };
    let user = std::env::var("SUDO_USER")
        .or_else(|_| std::env::var("USER"))
        .map(printable)
        .unwrap_or_default();
    let by = format!("{user} uid {} at the terminal", rustix::process::getuid().as_raw())
        .trim_start()
        .to_owned();
    writeln!(terminal, "{}{USUAL_COLOURS}", TerminalFilter::RESET)?;
    while wait(terminal, Some(&QUIET))? {
        termios::tcflush(terminal, QueueSelector::IFlush)?;
    }
    termios::tcflush(terminal, QueueSelector::IFlush)?;
    write!(terminal, "cofferdam: approval needed\n{question}")?;
    let lasting = match offer {
        Some(offer) => format!("[a]llow {offer} in this sandbox, always for this [p]roject"),
        None => "[a]lways in this sandbox".into(),
    };
    loop {
        write!(terminal, "Allow it? [y]es once, {lasting}, [N]o: ")?;
        wait(terminal, None).inspect_err(|_| _ = writeln!(terminal, "(withdrawn)"))?;
        let mut line = [0; 4096];
        let count = terminal.read(&mut line)?;
        match &line[..count].trim_ascii().to_ascii_lowercase()[..] {
            b"y" | b"yes" | b"once" => return Ok(Approval::once(by)),
            b"a" | b"always" | b"allow" => return Ok(Approval::for_sandbox(by)),
            b"p" | b"project" if offer.is_some() => return Ok(Approval::for_project(by)),
            b"" | b"n" | b"no" => return Ok(Approval::refused(by)),
            _ => {}
        }
    }
}
