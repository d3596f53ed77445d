//! The user's terminal. The sandbox gets one of its own, and never a descriptor of this one.

use cofferdam::TerminalSize;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{
    OptionalActions, Termios, isatty, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr,
};

/// Whether we may read the terminal. A background job that tried would be stopped.
pub(crate) fn is_foreground() -> bool {
    isatty(stdin()) && tcgetpgrp(stdin()).map_or(true, |group| group == rustix::process::getpgrp())
}

/// A terminal merges both outputs, so it is used only if neither is redirected.
pub(crate) fn is_interactive() -> bool {
    is_foreground() && isatty(stdout()) && isatty(stderr())
}

pub(crate) fn size() -> TerminalSize {
    let size = tcgetwinsize(stdout()).ok().filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or(TerminalSize::new(24, 80), |size| TerminalSize::new(size.ws_row, size.ws_col))
}

/// Passes every key through, until it is dropped.
pub(crate) struct RawMode(Termios);

impl RawMode {
    pub(crate) fn enter() -> Option<Self> {
        let saved = tcgetattr(stdin()).ok()?;
        let mut raw = saved.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(saved))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This fails only if the terminal is gone.
        tcsetattr(stdin(), OptionalActions::Drain, &self.0).ok();
    }
}
