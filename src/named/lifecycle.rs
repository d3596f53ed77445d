//! Starts, stops and removes a named sandbox, from outside its supervisor.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use super::NamedSandbox;
use crate::storage::{SavedWork, Shelf};
use crate::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(5);

impl NamedSandbox {
    /// Has `program`, which is the `cofferdam` command, hold the sandbox in a process of its own, unless it
    /// runs already. `messages` gets what that process says until clients can connect.
    pub async fn start(&self, program: &Path, mut messages: impl Write + Send) -> Result<()> {
        if self.is_running() {
            return Ok(());
        }
        let failed = |error| Error::io("start a supervisor for", &self.name, error);
        // It writes to a file, and holds no descriptor of ours, so that whoever reads our output does not
        // wait for the sandbox's end.
        let log = File::create(self.log_file()).map_err(failed)?;
        let mut said = File::open(self.log_file()).map_err(failed)?;
        let mut command = Command::new(program);
        command.args(["supervise", &self.name]).arg(self.store.path());
        let mut supervisor = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(log)
            .spawn()
            .map_err(failed)?;
        let output =
            supervisor.stdout.take().ok_or_else(|| failed(ErrorKind::BrokenPipe.into()))?;
        // An application that stays must not collect dead supervisors.
        std::thread::spawn(move || supervisor.wait());

        let mut first_line =
            tokio::task::spawn_blocking(move || BufReader::new(output).lines().next());
        let line = loop {
            let waited = tokio::time::timeout(POLL_INTERVAL, &mut first_line).await;
            // If nobody takes the messages, the log still has them.
            io::copy(&mut said, &mut messages).ok();
            if let Ok(line) = waited {
                break line.map_err(Error::other)?;
            }
        };
        let line =
            line.unwrap_or_else(|| Err(io::Error::other("it was killed"))).map_err(failed)?;
        serde_json::from_str(&line).map_err(|error| failed(error.into()))?
    }

    /// Ends its processes, and returns once its work is saved. It fails if that could not be done.
    pub async fn stop(&self) -> Result<()> {
        self.end_supervisor().await?;
        // With the disk full, the supervisor could not even write down what went wrong.
        let work = self.work().await?;
        let unsaved = work.as_ref().and_then(SavedWork::problem).map(String::from);
        match unsaved.or(self.record()?.problem) {
            Some(problem) => Err(Error::Other(problem.into())),
            None => Ok(()),
        }
    }

    /// Stops it, and removes it with its own home. Returns its work, which stays saved if it holds anything.
    pub async fn remove(&self) -> Result<Vec<SavedWork>> {
        self.end_supervisor().await?;
        // Holding the name keeps the sandbox from being started meanwhile.
        let _claim = self.registry.listen(&self.name).await?;
        let mut kept = Vec::new();
        // The work of a record that cannot be read stays, as ordinary saved work.
        for id in self.record().map(|record| record.work).unwrap_or_default() {
            let Some(work) = self.store.work().find(id).await? else { continue };
            let is_needed =
                work.problem().is_some() || work.ignored_count() > 0 || work.has_displaced_files();
            if is_needed || work.has_unapplied_changes().await? {
                kept.push(work);
            } else {
                work.remove().await?;
            }
        }
        self.store.remove(Shelf::SandboxHomes, &self.name)?;
        std::fs::remove_dir_all(&self.directory)
            .map_err(|error| Error::io("remove", &self.directory, error))?;
        Ok(kept)
    }

    async fn end_supervisor(&self) -> Result<()> {
        let mut is_told = false;
        while self.is_running() {
            is_told = is_told || self.tell_to_end().await?;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Returns false if the supervisor has no socket, as in its first and last moments.
    async fn tell_to_end(&self) -> Result<bool> {
        let process = match self.registry.server_process(&self.name).await {
            Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => return Ok(false),
            other => other?,
        };
        // An application that serves a sandbox has more to do, so only the sandbox is ended.
        if !self.log_file().exists() {
            let stop = async { crate::Sandbox::stop(&self.connect().await?).await };
            // It may end before it answers, and its record says if it has failed.
            stop.await.ok();
            return Ok(true);
        }
        // A signal also reaches a supervisor of another release, whose protocol we may not speak.
        let process = i32::try_from(process).ok().and_then(Pid::from_raw);
        Ok(process.is_some_and(|process| kill_process(process, Signal::TERM).is_ok()))
    }
}
