//! A confined monitor, which ends when its channel does.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;

use cofferdam_core::{Error, Result, async_trait};
use cofferdam_host::container::Complaint;
use cofferdam_host::wire::machine::{Confinement, MONITOR_ARGUMENT};
use cofferdam_host::{Loss, Wall, blocking, guest_command, wire, with_length};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::Child;
use tokio::task::JoinSet;

/// Only there to turn a hang into an error, even under emulation.
const LONGEST_BOOT: Duration = Duration::from_secs(120);

pub(crate) struct Running {
    jailer: Child,
    complaint: Complaint,
    console: JoinSet<()>,
    /// The clone of a git workspace.
    pub(crate) clone: Option<TempDir>,
}

impl Running {
    /// Returns once init waits for its plan.
    pub(crate) async fn boot(
        confinement: &Confinement,
        scratch: File,
        fix: &str,
    ) -> Result<(UnixStream, Self)> {
        let (mut channel, mut running) = Self::start(scratch)
            .map_err(|error| Error::io("start", "the machine's monitor", error))?;
        channel.write_all(&with_length(wire::encode(confinement))).await.ok();
        if let Ok(Ok(0)) = tokio::time::timeout(LONGEST_BOOT, channel.read_u8()).await {
            return Ok((channel, running));
        }
        drop(channel);
        Err(Error::Unavailable {
            reason: format!("the machine did not start ({})", running.last_words().await),
            fix: fix.into(),
        })
    }

    fn start(scratch: File) -> io::Result<(UnixStream, Self)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let mut jailer = guest_command()?
            .arg(MONITOR_ARGUMENT)
            .stdin(OwnedFd::from(theirs))
            .stdout(scratch)
            .stderr(Stdio::piped())
            .spawn()?;
        let (complaint, mut console) = (Complaint::default(), JoinSet::new());
        if let Some(mut output) = jailer.stderr.take() {
            let (noted, mut buffer) = (complaint.clone(), vec![0; 4096]);
            console.spawn(async move {
                while let Ok(count @ 1..) = output.read(&mut buffer).await {
                    noted.add(&buffer[..count]);
                }
            });
        }
        ours.set_nonblocking(true)?;
        Ok((UnixStream::from_std(ours)?, Self { jailer, complaint, console, clone: None }))
    }

    async fn last_words(&mut self) -> String {
        tokio::time::timeout(Duration::from_secs(2), self.console.join_next()).await.ok();
        Some(self.complaint.text())
            .filter(|said| !said.is_empty())
            .unwrap_or("it has said nothing".into())
    }
}

#[async_trait]
impl Wall for Running {
    async fn tear_down(&mut self) -> Result<()> {
        self.jailer
            .wait()
            .await
            .map_err(|error| Error::io("wait for", "the machine's monitor", error))?;
        let clone = self.clone.take();
        blocking::run_blocking(|| Ok(clone.map(drop))).await.map(drop)
    }

    async fn explain_loss(&mut self) -> Option<Loss> {
        Some(format!("its machine has stopped ({})", self.last_words().await).into())
    }
}
