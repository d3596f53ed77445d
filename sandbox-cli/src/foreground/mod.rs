//! Joins a command in a sandbox to our own input, output, terminal and signals.

pub(crate) mod hints;
mod input;
mod modes;
mod relay;
mod screen;

use std::ffi::OsString;
use std::time::Duration;

use cofferdam::config::Config;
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
    pub(crate) fn command(self, argv: &[OsString], config: &Config) -> Command {
        let mut command = Command::new(&argv[0]).args(&argv[1..]);
        if let Some(workdir) = &config.workdir {
            command = command.current_dir(workdir);
        }
        if let Some(user) = &config.user {
            command = command.user(user);
        }
        let names_terminal = config.env.iter().any(|variable| variable.name == "TERM");
        if let Some(kind) = std::env::var_os("TERM")
            && self.has_terminal()
            && !names_terminal
        {
            command = command.env("TERM", kind);
        }
        match self {
            Self::OutputOnly | Self::Watcher => command,
            Self::Pipes => command.stdin_piped(),
            _ => command.terminal(terminal::size()).suspendable(),
        }
    }
}

/// The longest that a command can run.
pub(crate) fn time_limit(limits: &Limits) -> Option<Duration> {
    limits.command_timeout().into_iter().chain(limits.lifetime()).min()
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
    scopeguard::defer!(screen.detach());
    let forward_input = async {
        if link.has_terminal() {
            screen.hand_to_new_command().await;
        }
        if link == Link::Reattached {
            screen.ask_for_redraw();
        }
        input::forward_until_detached(handle.clone(), link, screen.clone()).await
    };
    let timeout = time_limit(limits).unwrap_or(Duration::MAX);
    tokio::select! {
        // The terminal must be the command's before any output is shown.
        biased;
        detached = forward_input => detached.map(|()| None),
        () = screen.redraw_when_needed(&handle) => Ok(None),
        exit = relay::relay(child, link, screen, signals, timeout) => exit,
    }
}
