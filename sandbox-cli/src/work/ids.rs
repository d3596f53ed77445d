//! How the command line names a piece of saved work.

/// The label under which saved work has the command that did it.
pub(crate) const COMMAND_LABEL: &str = "command";

/// This much of an id is enough to tell it from thousands of others.
const SHORT_ID: usize = 8;

pub(crate) fn short_id(id: &str) -> &str {
    id.get(..SHORT_ID).unwrap_or(id)
}

/// The command that applies a piece of work, for a message.
pub(crate) fn apply_command(id: &str, has_directory: bool) -> String {
    format!("cofferdam apply {}{}", short_id(id), if has_directory { "" } else { " --to DIR" })
}
