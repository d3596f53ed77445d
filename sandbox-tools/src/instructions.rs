//! Tells a model what kind of place it works in.

use cofferdam_runtime::Sandbox;
use cofferdam_runtime::text::printable;

const MOST_NAMED: usize = 30;

pub(crate) fn describe(sandbox: &dyn Sandbox) -> String {
    let mut text = format!(
        "These tools work in a sandbox. The workspace is {}.",
        printable(sandbox.workspace())
    );
    if let Some(directory) = sandbox.host_directory() {
        text += &format!(" It shows the user's directory {}.", printable(directory));
    }
    text += if sandbox.writes_to_the_host() {
        " Edits there reach the user's files at once."
    } else {
        " Edits and commits stay in the sandbox until the user applies them, so the user's files and any \
         tools outside the sandbox do not show them yet. show_changes lists them."
    };
    match sandbox.gate().allowed_hosts() {
        hosts if hosts.is_empty() => text += " There is no network.",
        hosts => text += &format!(" Only these can be reached: {}.", list(hosts)),
    }
    if !sandbox.hidden().is_empty() {
        let hidden = list(sandbox.hidden().iter().map(printable).collect());
        text += &format!(" These may hold secrets, and are hidden or cleaned: {hidden}.");
    }
    if sandbox.has_root() {
        text += " sudo works, for installing system packages, if the policy or the user agrees.";
    }
    text + " A policy decides what may run, and some actions wait for the user's approval."
}

fn list(mut names: Vec<String>) -> String {
    if let Some(more @ 1..) = names.len().checked_sub(MOST_NAMED) {
        names.truncate(MOST_NAMED);
        names.push(format!("and {more} more"));
    }
    names.join(", ")
}
