//! The user's terminal while a command has it.

use std::borrow::Cow;
use std::io::{IsTerminal, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cofferdam::{
    Approval, ApprovalRequest, Approver, BoxError, ChildHandle, Signal, TerminalApprover,
    TerminalFilter, TerminalSize, async_trait,
};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::modes::{ModeTracker, Scope};
use crate::terminal::{self, RawMode};

/// This much of the end of the output is kept, to find the cause of a failure in.
const KEPT_OUTPUT: usize = 4 << 10;
/// A program must have time to notice one size before it gets the next.
const RESIZE_PAUSE: Duration = Duration::from_millis(100);

/// The kernel stops every thread of ours within this time.
const TIME_TO_STOP: Duration = Duration::from_millis(100);

/// Somebody who has pressed no key for this long is not in the middle of a word.
const TYPING_PAUSE: Duration = Duration::from_millis(1500);

/// Is held while a question is open.
static QUESTION_TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Clones share one state. As an approver, it asks on top of the command's output.
#[derive(Clone, Default)]
pub(crate) struct Screen {
    state: Arc<Mutex<State>>,
    needs_redraw: Arc<Notify>,
}

#[derive(Default)]
struct State {
    /// This is set while the command's terminal is joined to ours.
    raw_mode: Option<RawMode>,
    has_terminal: bool,
    modes: ModeTracker,
    filter: TerminalFilter,
    last_output: Vec<u8>,
    is_detached: bool,
    /// When the user last typed, unless that ended a line.
    typed_at: Option<Instant>,
}

impl Screen {
    /// A command can cause a question before we have joined it. That question must keep its echo, and
    /// puts back the settings that it found, so the command gets the terminal only afterwards.
    pub(super) async fn hand_to_new_command(&self) {
        self.state.lock().has_terminal = true;
        let _turn = QUESTION_TURN.lock().await;
        self.hand_to_command();
    }

    /// Passes every key to the command from now on, with the terminal as the command last had it.
    pub(super) fn hand_to_command(&self) {
        let mut state = self.state.lock();
        state.raw_mode = RawMode::enter();
        write_to_terminal(&state.modes.redo(Scope::All));
    }

    /// Puts the terminal back as it was before the command.
    pub(super) fn take_back(&self) {
        let mut state = self.state.lock();
        if state.raw_mode.is_some() {
            write_to_terminal(&state.modes.undo(Scope::All));
            state.raw_mode = None;
        }
    }

    fn switch_input_modes_off(&self) {
        let state = self.state.lock();
        if state.raw_mode.is_some() {
            write_to_terminal(&state.modes.undo(Scope::Input));
        }
    }

    fn switch_input_modes_on(&self) {
        let state = self.state.lock();
        if state.raw_mode.is_some() && !state.modes.redo(Scope::All).is_empty() {
            write_to_terminal(&state.modes.redo(Scope::Input));
            self.ask_for_redraw();
        }
    }

    /// No more of the command's output is shown after this, and none that was can disguise what we say next.
    pub(super) fn detach(&self) {
        self.state.lock().is_detached = true;
        self.take_back();
        if self.state.lock().filter.needs_reset() && std::io::stderr().is_terminal() {
            write_to_terminal(TerminalFilter::RESET);
        }
    }

    /// Takes note of the command's output, and returns what may be shown of it.
    pub(super) fn admit<'a>(&self, output: &'a [u8], is_for_a_terminal: bool) -> Cow<'a, [u8]> {
        let mut state = self.state.lock();
        if state.is_detached {
            return Cow::default();
        }
        state.last_output.extend_from_slice(&output[output.len().saturating_sub(KEPT_OUTPUT)..]);
        let excess = state.last_output.len().saturating_sub(KEPT_OUTPUT);
        state.last_output.drain(..excess);
        if !is_for_a_terminal {
            return output.into();
        }
        let shown = state.filter.pass(output);
        if state.has_terminal {
            state.modes.observe(&shown);
        }
        shown.into()
    }

    /// Stops us along with the command. It returns once the user's shell has continued us.
    pub(super) fn stop_with(&self, command: &ChildHandle) {
        self.take_back();
        // With no shell above us to continue the job, the kernel drops this signal, and we go straight on.
        rustix::process::kill_current_process_group(rustix::process::Signal::TSTP).ok();
        std::thread::sleep(TIME_TO_STOP);
        self.hand_to_command();
        command.signal(Signal::CONTINUE);
        self.ask_for_redraw();
    }

    /// Takes note of what the user has typed for the command.
    pub(super) fn note_input(&self, input: &[u8]) {
        // The terminal's own reports, as of the mouse, begin with an escape.
        if !input.starts_with(b"\x1b") {
            let ends_line = input.ends_with(b"\r") || input.ends_with(b"\n");
            self.state.lock().typed_at = (!ends_line).then(Instant::now);
        }
    }

    /// A question in the middle of typing would swallow the next keys, or take them for its answer.
    async fn pause_in_typing(&self) {
        while self.state.lock().typed_at.is_some_and(|time| time.elapsed() < TYPING_PAUSE) {
            tokio::time::sleep(TYPING_PAUSE / 10).await;
        }
    }

    pub(crate) fn last_output(&self) -> String {
        String::from_utf8_lossy(&self.state.lock().last_output).into()
    }

    pub(super) fn ask_for_redraw(&self) {
        self.needs_redraw.notify_one();
    }

    /// Never returns. A change of size is the one thing at which every program draws itself anew.
    pub(super) async fn redraw_when_needed(&self, command: &ChildHandle) {
        loop {
            self.needs_redraw.notified().await;
            let size = terminal::size();
            command.resize(TerminalSize::new(size.rows(), size.columns().saturating_sub(1)));
            tokio::time::sleep(RESIZE_PAUSE).await;
            command.resize(terminal::size());
        }
    }
}

fn write_to_terminal(text: &str) {
    // If the terminal is closed, there is nothing to switch.
    std::io::stderr().write_all(text.as_bytes()).ok();
}

#[async_trait]
impl Approver for Screen {
    async fn review(&self, request: &ApprovalRequest) -> Result<Approval, BoxError> {
        let _turn = QUESTION_TURN.lock().await;
        self.pause_in_typing().await;
        // Reports of the mouse, and keys in another encoding, would garble the answer.
        self.switch_input_modes_off();
        scopeguard::defer!(self.switch_input_modes_on());
        TerminalApprover::new().review(request).await
    }
}
