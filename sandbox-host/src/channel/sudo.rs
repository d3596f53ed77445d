//! Takes each `sudo` to the gate, and says what the guest is to run for it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use cofferdam_image::etc::USER;
use cofferdam_runtime::backend::{Lineage, Process};
use cofferdam_runtime::{Command, Error, Invocation, Result, TerminalSize};
use cofferdam_wire::Spawn;
use cofferdam_wire::sudo::{Sudo, SudoRequest};

use super::Channel;
use crate::command;

/// With a plain value, these change only how output looks, so nobody need be shown them.
const HARMLESS_VARIABLES: [&str; 4] = ["TERM", "COLORTERM", "LANG", "LC_ALL"];
/// Every shell sets these anew.
const SHELL_VARIABLES: [&str; 4] = ["_", "OLDPWD", "PWD", "SHLVL"];

#[derive(Default)]
pub(crate) struct Settings {
    /// The variables of every command. Root starts from these, and not from those of whoever asks.
    pub(crate) env: BTreeMap<OsString, OsString>,
    pub(crate) has_root: bool,
}

/// What the policy and the approver have seen is exactly what is returned.
pub(super) async fn admit(
    channel: Arc<Channel>,
    settings: Arc<Settings>,
    lineage: Lineage,
    sudo: Sudo,
) -> Result<Spawn> {
    let SudoRequest { user, argv, env, directory, has_terminal } = sudo.request;
    let (program, args) =
        argv.split_first().ok_or_else(|| Error::invalid("command", "it names no program"))?;
    let args = args.iter().map(|argument| argument.as_path());
    let directory = directory.as_path();
    let mut command = Command::new(program.as_path()).args(args.clone()).current_dir(directory);
    command = command.user(&user).env("SUDO_USER", USER);
    if has_terminal {
        // The client has made the terminal, and sets its size.
        command = command.terminal(TerminalSize::new(0, 0));
    }

    let usual = command::describe(&command, &settings.env, directory).env;
    let mut shown = Vec::new();
    for pair in env.iter().filter(|pair| !usual.contains(pair)) {
        let mut halves = pair.0.splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        let Some((name, value)) = halves.next().zip(halves.next()) else { continue };
        if SHELL_VARIABLES.iter().any(|known| name == *known) {
            continue;
        }
        let is_plain = value
            .as_bytes()
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-@".contains(byte));
        if !is_plain || !HARMLESS_VARIABLES.iter().any(|known| name == *known) {
            shown.push(String::from_utf8_lossy(&pair.0).into());
        }
        command = command.env(name, value);
    }
    let spawn = command::describe(&command, &settings.env, directory);

    let mut invocation = Invocation::new(program.as_path(), args);
    invocation.aliases = command::aliases(&channel, spawn.clone()).await?;
    invocation.directory = Some(directory.into());
    let process = Process::new(sudo.origin.pid, sudo.origin.parent, sudo.origin.started, false);
    match command.get_user() {
        Some(_) => lineage.admit_as(process, (user, shown), invocation, settings.has_root).await?,
        None => lineage.admit(process, invocation).await?,
    }
    Ok(spawn)
}
