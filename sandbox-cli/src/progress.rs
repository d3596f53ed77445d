//! Shows what a slow creation is busy with.

use std::io::{IsTerminal, Write};
use std::mem::discriminant;

use cofferdam::images::Progress;
use parking_lot::Mutex;

use crate::output::say;

const BAR_WIDTH: u64 = 24;

/// The line that the terminal shows now.
static SHOWN: Mutex<String> = Mutex::new(String::new());

/// On a terminal, it rewrites one line. Elsewhere, it prints a line for each slow step.
pub(crate) fn reporter() -> impl Fn(&Progress) {
    let last = Mutex::new(None);
    move |progress| {
        let step = discriminant(progress);
        let is_new = last.lock().replace(step) != Some(step);
        if std::io::stderr().is_terminal() {
            show(&format!("cofferdam: {:.68}", format!("{}{progress}", bar(progress))));
        } else if is_new && !matches!(progress, Progress::Copying { .. }) {
            say(progress);
        }
    }
}

fn bar(progress: &Progress) -> String {
    let Progress::Pulling { done, total, .. } = progress else { return String::new() };
    let filled = done.as_u64().saturating_mul(BAR_WIDTH).checked_div(total.as_u64()).unwrap_or(0);
    format!("[{:width$}] ", "=".repeat(filled.min(BAR_WIDTH) as usize), width = BAR_WIDTH as usize)
}

/// Rewrites the line on the terminal.
pub(crate) fn show(line: &str) {
    let mut shown = SHOWN.lock();
    if *shown != line {
        *shown = line.into();
        // If the terminal has gone, there is nobody to tell.
        write!(std::io::stderr(), "\r\x1b[K{line}\r").ok();
    }
}

/// Clears what a reporter has left on the terminal.
pub(crate) fn clear_progress() {
    show("");
}
