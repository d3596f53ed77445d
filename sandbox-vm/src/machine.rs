//! A confined monitor, which ends when its channel does.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;

use cofferdam_host::contained::StderrHead;
use cofferdam_host::wire::machine::{Confinement, MONITOR_ARGUMENT};
use cofferdam_host::{Isolation, wire};
use cofferdam_image::guest_command;
use cofferdam_runtime::{Error, Result, async_trait};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::task::JoinSet;

/// This limit only turns a hang into an error, so it is long enough even for emulation.
const LONGEST_BOOT: Duration = Duration::from_secs(120);

pub(crate) struct RunningMachine {
    jailer: Child,
    stderr: StderrHead,
    console: JoinSet<()>,
}

impl RunningMachine {
    /// Returns once init waits for its plan.
    pub(crate) async fn boot(
        confinement: &Confinement,
        scratch: File,
        fix: &str,
    ) -> Result<(UnixStream, Self)> {
        let (mut channel, mut running) = Self::start(scratch)
            .map_err(|error| Error::io("start", "the machine's monitor", error))?;
        // If this fails, the monitor has ended, and the read below fails too.
        channel.write_all(&wire::encode_plan(confinement)).await.ok();
        if let Ok(Ok(0)) = tokio::time::timeout(LONGEST_BOOT, channel.read_u8()).await {
            return Ok((channel, running));
        }
        drop(channel);
        Err(Error::Unavailable {
            reason: format!("the machine did not start ({})", running.console_output().await),
            fix: fix.into(),
        })
    }

    fn start(scratch: File) -> io::Result<(UnixStream, Self)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let mut jailer = Command::from(guest_command()?)
            .arg(MONITOR_ARGUMENT)
            .stdin(OwnedFd::from(theirs))
            .stdout(scratch)
            .stderr(Stdio::piped())
            .spawn()?;
        let stderr = StderrHead::default();
        let mut console = JoinSet::new();
        if let Some(mut output) = jailer.stderr.take() {
            let noted = stderr.clone();
            let mut buffer = vec![0; 4096];
            console.spawn(async move {
                while let Ok(count @ 1..) = output.read(&mut buffer).await {
                    noted.add(&buffer[..count]);
                }
            });
        }
        ours.set_nonblocking(true)?;
        Ok((UnixStream::from_std(ours)?, Self { jailer, stderr, console }))
    }

    async fn console_output(&mut self) -> String {
        // After the time-out, what has arrived so far will do.
        tokio::time::timeout(Duration::from_secs(2), self.console.join_next()).await.ok();
        Some(self.stderr.text())
            .filter(|said| !said.is_empty())
            .unwrap_or("it has said nothing".into())
    }
}

#[async_trait]
impl Isolation for RunningMachine {
    async fn tear_down(&mut self) -> Result<()> {
        self.jailer
            .wait()
            .await
            .map_err(|error| Error::io("wait for", "the machine's monitor", error))?;
        Ok(())
    }

    async fn explain_loss(&mut self) -> Option<String> {
        Some(format!("its machine has stopped ({})", self.console_output().await))
    }
}
