//! Saved work: the commands that list, show, apply and remove it.

mod apply;
mod diff;
mod history;
mod ids;
mod list;
mod lookup;
mod remove;
pub(crate) mod show;
pub(crate) mod summary;
pub(crate) mod watch;

pub(crate) use apply::{ApplyCommand, apply, report_applied};
pub(crate) use diff::{DiffCommand, diff};
pub(crate) use history::{HistoryCommand, StepCommand, history, revert, rewind};
pub(crate) use ids::{COMMAND_LABEL, apply_command, short_id};
pub(crate) use list::{age, list, table, timestamp};
pub(crate) use lookup::{Found, current_directory};
pub(crate) use remove::{RemoveCommand, remove, size_warning};
