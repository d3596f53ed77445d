//! Starts the guest from memory, and waits for it to have cleared everything away.

use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream as StdStream;
use std::path::PathBuf;
use std::process::Stdio;

use cofferdam_core::{Error, Result, async_trait};
use cofferdam_host::wire::wall::Plan;
use cofferdam_host::{Wall, guest_command, wire, with_length};
use rustix::net::SendFlags;
use rustix::net::sockopt::set_socket_send_buffer_size;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::Child;

/// The guest's first process, which stays outside the wall. It ends when the channel does.
pub(crate) struct Keeper {
    channel: StdStream,
    wall: KeptWall,
}

pub(crate) struct KeptWall {
    process: Option<Child>,
    /// What the keeper removes: directories, and control groups.
    traces: (Vec<PathBuf>, Vec<PathBuf>),
}

impl Keeper {
    pub(crate) fn start(argument: Option<&str>) -> Result<Self> {
        let start = || -> io::Result<_> {
            let (channel, theirs) = StdStream::pair()?;
            // Room for a few whole frames, or for all of a gateway's trust files.
            for end in [&channel, &theirs] {
                set_socket_send_buffer_size(end, 512 << 10).ok();
            }
            let process = guest_command()?
                .args(argument)
                .stdin(OwnedFd::from(theirs))
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()?;
            Ok(Self {
                channel,
                wall: KeptWall { process: Some(process), traces: Default::default() },
            })
        };
        start().map_err(|error| Error::Unavailable {
            reason: format!("cannot start the guest: {error}"),
            fix: "it needs /proc, free descriptors and processes, and vm.memfd_noexec below 2"
                .into(),
        })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.wall.process.as_ref().and_then(Child::id).unwrap_or_default()
    }

    /// If sending fails, the keeper has, and its reason is waiting on the channel.
    pub(crate) fn send_plan(&mut self, plan: &Plan) {
        let directories =
            plan.temporary.iter().chain([&plan.scratch]).map(|path| path.as_path().into());
        self.wall.traces = (
            directories.collect(),
            plan.cgroups.iter().map(|group| group.path.as_path().into()).collect(),
        );
        rustix::net::send(&self.channel, &with_length(wire::encode(plan)), SendFlags::NOSIGNAL)
            .ok();
    }

    /// A directory to remove if the keeper has not.
    pub(crate) fn answer_for(&mut self, directory: PathBuf) {
        self.wall.traces.0.push(directory);
    }

    /// The last of what precedes the frames.
    pub(crate) async fn send_last(
        self,
        part: Result<Vec<u8>, wire::WireError>,
    ) -> Result<(UnixStream, KeptWall)> {
        let channel =
            self.channel.set_nonblocking(true).and_then(|()| UnixStream::from_std(self.channel));
        let mut channel = channel.map_err(|error| Error::Other(error.into()))?;
        channel.write_all(&with_length(part)).await.ok();
        Ok((channel, self.wall))
    }

    /// Waits until what it has built so far is gone.
    pub(crate) async fn abandon(mut self) {
        self.channel.shutdown(Shutdown::Both).ok();
        self.wall.tear_down().await.ok();
    }
}

#[async_trait]
impl Wall for KeptWall {
    async fn tear_down(&mut self) -> Result<()> {
        let Some(mut process) = self.process.take() else { return Ok(()) };
        if let Some(output) = &mut process.stdout
            && output.read_u8().await.is_ok()
        {
            tokio::spawn(async move { process.wait().await });
            return Ok(());
        }
        process.wait().await.ok();
        let (directories, cgroups) = std::mem::take(&mut self.traces);
        let clearing = tokio::task::spawn_blocking(move || {
            crate::scratch::clear_leftovers(&directories, &cgroups)
        });
        clearing.await.map_err(|error| Error::Other(error.into()))?
    }
}
