//! `cofferdam create`, `start` and `stop`, and the removal of a named sandbox.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::process::{Command, Stdio};
use std::time::Duration;

use cofferdam::storage::WorkStore;
use cofferdam::{Error, Result};
use rustix::process::{Pid, Signal, kill_process};

use super::record::{Named, Record};
use super::supervisor::{CreateCommand, READY};
use crate::host::current_directory;
use crate::output::say;
use crate::work::open_store;
use crate::{status, volumes};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A stop that takes this many intervals says what it is waiting for.
const POLLS_BEFORE_NOTICE: u32 = 50;

pub(crate) async fn create(command: &CreateCommand) -> Result<u8> {
    let CreateCommand { name, options, .. } = command;
    if options.apply
        || options.patch.is_some()
        || options.discard
        || options.exclude_ignored
        || options.apply_git_control_files
    {
        let reason = format!(
            "a named sandbox keeps its work until \"cofferdam apply {name}\", so create has no options to apply or discard it"
        );
        return Err(Error::invalid("usage", reason));
    }
    if let Some(problem) = options.flag_with_a_secret() {
        return Err(Error::invalid(
            "usage",
            format!("a named sandbox stores its options, and {problem}"),
        ));
    }
    // The first two are the program and the word "create".
    let arguments = std::env::args_os().skip(2).map(|argument| argument.into_string());
    let arguments = arguments.collect::<Result<_, _>>();
    let arguments = arguments
        .map_err(|_| Error::invalid("usage", "the options of a named sandbox must be UTF-8"))?;
    let named = Named::new(name)?;
    named.create(&Record::new(current_directory()?, arguments))?;

    let started = start_supervisor(&named).await;
    if !matches!(started, Ok(0)) {
        remove(&named, &open_store()?).await?;
    } else if !options.quiet {
        say(format_args!(
            "{name} is running; \"cofferdam exec {name} -- bash\" opens a shell in it"
        ));
    }
    started
}

pub(crate) async fn start(name: &str) -> Result<u8> {
    let named = Named::existing(name)?;
    let exit_status = if named.is_running() { 0 } else { start_supervisor(&named).await? };
    if exit_status == 0 {
        say(format_args!("{name} is running"));
    }
    Ok(exit_status)
}

/// Shows what the supervisor says until it is ready, or has failed. It writes to a file, and holds no
/// descriptor of ours, so that whoever reads our output does not wait for the sandbox's end.
async fn start_supervisor(named: &Named) -> Result<u8> {
    let failed = |error| Error::io("start a supervisor for", &named.name, error);
    let log = File::create(named.log_file()).map_err(failed)?;
    let mut messages = File::open(named.log_file()).map_err(failed)?;
    let mut command = Command::new(std::env::current_exe().map_err(failed)?);
    command
        .args(["supervise", &named.name])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(log);
    let mut supervisor = command.spawn().map_err(failed)?;
    let output = supervisor.stdout.take().ok_or_else(|| failed(ErrorKind::BrokenPipe.into()))?;
    let mut first_line = tokio::task::spawn_blocking(move || {
        let mut line = String::new();
        BufReader::new(output).read_line(&mut line).map(|_| line)
    });
    let line = loop {
        let waited = tokio::time::timeout(POLL_INTERVAL, &mut first_line).await;
        // If our own output is closed, there is nobody to tell.
        io::copy(&mut messages, &mut io::stderr()).ok();
        if let Ok(line) = waited {
            break line.map_err(|error| Error::Other(error.into()))?.map_err(failed)?;
        }
    };
    if line == READY {
        return Ok(0);
    }
    let code = supervisor.wait().map_err(failed)?.code().filter(|code| *code != 0);
    code.map(|code| code as u8).ok_or_else(|| failed(io::Error::other("it was killed")))
}

pub(crate) async fn stop(names: &[String]) -> Result<u8> {
    let mut exit_status = 0;
    for name in names {
        let stop_one = async {
            let named = Named::existing(name)?;
            stop_supervisor(&named).await?;
            named.read()?.problem.map_or(Ok(()), |problem| Err(Error::Other(problem.into())))
        };
        match stop_one.await {
            Ok(()) => say(format_args!(
                "{name} is stopped; \"cofferdam start {name}\" goes on with its work"
            )),
            Err(error) => {
                say(error);
                exit_status = status::FAILED;
            }
        }
    }
    Ok(exit_status)
}

/// A signal also reaches a supervisor of another release, whose protocol we may not speak.
async fn stop_supervisor(named: &Named) -> Result<()> {
    let mut is_told = false;
    let mut polls = 0;
    while named.is_running() {
        if !is_told {
            is_told = send_termination(named).await?;
        }
        polls += 1;
        if polls == POLLS_BEFORE_NOTICE {
            say(format_args!("waiting for {} to save its work", named.name));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// Returns false if the supervisor has no socket, as in its first and last moments.
async fn send_termination(named: &Named) -> Result<bool> {
    let process = match named.registry.server_process(&named.name).await {
        Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => return Ok(false),
        other => other?,
    };
    let process = i32::try_from(process).ok().and_then(Pid::from_raw);
    Ok(process.is_some_and(|process| kill_process(process, Signal::TERM).is_ok()))
}

/// Removes the sandbox with its work and its own home. A home that it shares stays.
pub(crate) async fn remove(named: &Named, store: &WorkStore) -> Result<()> {
    stop_supervisor(named).await?;
    // Holding the name keeps the sandbox from being started meanwhile.
    let _claim = named.registry.listen(&named.name).await?;
    // The work of a record that cannot be read stays, as ordinary saved work.
    if let Ok(record) = named.read() {
        for id in record.work_ids() {
            if let Some(work) = store.find(id).await? {
                work.remove().await?;
            }
        }
    }
    volumes::Kind::SandboxHome.remove(&named.name)?;
    std::fs::remove_dir_all(&named.directory)
        .map_err(|error| Error::io("remove", &named.directory, error))
}
