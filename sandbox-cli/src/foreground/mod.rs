//! Joins a command in a sandbox to our own input, output, terminal and signals.

pub(crate) mod hints;
mod input;
mod modes;
mod relay;
mod screen;

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use cofferdam::{Child, Command, Exit, Limits, Result};
pub(crate) use screen::Screen;

use crate::signals::Signals;
use crate::terminal;

/// How a command is joined to us.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Link {
    /// The command gets none of our input.
    OutputOnly,
    Pipes,
    Terminal,
    /// The command has a terminal, and runs on when we leave.
    Session,
    /// The same, for a session that has been running without us.
    Reattached,
    /// The command has been running without us. It gets no input, but Ctrl-C reaches it.
    Watcher,
}

impl Link {
    /// What suits our own standard streams.
    pub(crate) fn for_our_streams() -> Self {
        if terminal::is_interactive() {
            Self::Terminal
        } else if input::is_worth_reading() {
            Self::Pipes
        } else {
            Self::OutputOnly
        }
    }

    fn has_terminal(self) -> bool {
        matches!(self, Self::Terminal | Self::Session | Self::Reattached)
    }

    fn can_detach(self) -> bool {
        matches!(self, Self::Session | Self::Reattached | Self::Watcher)
    }

    /// `argv` must not be empty.
    pub(crate) fn command(self, argv: &[OsString], workdir: Option<&Path>) -> Command {
        let mut command = Command::new(&argv[0]).args(&argv[1..]);
        if let Some(workdir) = workdir {
            command = command.current_dir(workdir);
        }
        match self {
            Self::OutputOnly | Self::Watcher => command,
            Self::Pipes => command.stdin_piped(),
            _ => command.terminal(terminal::size()),
        }
    }
}

/// Tells a command on a terminal which kind ours is.
pub(crate) fn with_our_terminal_type(command: Command) -> Command {
    match std::env::var_os("TERM") {
        Some(kind) if command.get_terminal().is_some() => command.env("TERM", kind),
        _ => command,
    }
}

/// Puts the terminal back however the command's time in the foreground ends.
struct TakeBack<'a>(&'a Screen);

impl Drop for TakeBack<'_> {
    fn drop(&mut self) {
        self.0.detach();
        self.0.take_back();
    }
}

/// Returns `None` if we have detached from a session.
pub(crate) async fn follow(
    child: Child,
    link: Link,
    limits: &Limits,
    screen: &Screen,
    signals: &mut Signals,
) -> Result<Option<Exit>> {
    let handle = child.handle();
    let _take_back = TakeBack(screen);
    let forward_input = async {
        if link.has_terminal() {
            screen.hand_to_new_command().await;
        }
        if link == Link::Reattached {
            screen.ask_for_redraw();
        }
        input::forward_until_detached(handle.clone(), link, screen.clone()).await
    };
    let timeout = limits.command_timeout().unwrap_or(Duration::MAX).min(limits.lifetime());
    tokio::select! {
        // The terminal must be the command's before any output is shown.
        biased;
        detached = forward_input => detached.map(|()| None),
        () = screen.redraw_when_needed(&handle) => Ok(None),
        exit = relay::relay(child, link, screen, signals, timeout) => exit,
    }
}
