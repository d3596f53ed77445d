//! Starts the guest from memory, and waits for it to have cleared everything away.

use cofferdam_workspace::blocking::run_blocking;
use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;

use cofferdam_host::wire::namespaces::{NamespacePlan, ShellPlan};
use cofferdam_host::{Isolation, wire};
use cofferdam_image::guest_command;
use cofferdam_runtime::{Error, Result, async_trait};
use rustix::net::SendFlags;
use rustix::net::sockopt::set_socket_send_buffer_size;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use crate::socket::{self, Reader, Writer};

/// The guest's first process, which stays outside the isolation. It ends when the channel does.
pub(crate) struct Supervisor {
    channel: UnixStream,
    isolation: SupervisorProcess,
}

#[derive(Default)]
pub(crate) struct SupervisorProcess {
    process: Option<Child>,
    /// The supervisor removes these directories and cgroups. If it was killed, we do.
    directories: Vec<PathBuf>,
    cgroups: Vec<PathBuf>,
}

impl Supervisor {
    pub(crate) fn start(argument: Option<&str>) -> Result<Self> {
        let start = || -> io::Result<_> {
            let (channel, theirs) = UnixStream::pair()?;
            // Room for a few whole frames, or for all of a gateway's trust files.
            for end in [&channel, &theirs] {
                // With a smaller buffer, the start is only slower.
                set_socket_send_buffer_size(end, 512 << 10).ok();
            }
            let process = Command::from(guest_command()?)
                .args(argument)
                .stdin(OwnedFd::from(theirs))
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()?;
            let isolation = SupervisorProcess { process: Some(process), ..Default::default() };
            Ok(Self { channel, isolation })
        };
        start().map_err(|error| Error::Unavailable {
            reason: format!("cannot start the guest: {error}"),
            fix: "it needs /proc, free descriptors and processes, and vm.memfd_noexec below 2"
                .into(),
        })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.isolation.process.as_ref().and_then(Child::id).unwrap_or_default()
    }

    pub(crate) fn channel(&self) -> &UnixStream {
        &self.channel
    }

    pub(crate) fn send_shell_plan(&mut self, plan: &ShellPlan) {
        let of_spare = plan.spare.iter().flat_map(|spare| &spare.cgroups);
        let cgroups = plan.unified_cgroup.iter().chain(of_spare);
        self.isolation.cgroups.extend(cgroups.map(|path| path.as_path().into()));
        self.send(&wire::encode_plan(plan));
    }

    pub(crate) fn send_plan(&mut self, plan: &NamespacePlan) {
        self.isolation.directories = vec![plan.scratch.as_path().into()];
        self.isolation.cgroups.extend(plan.cgroups.iter().map(|group| group.path.as_path().into()));
        self.send(&wire::encode_plan(plan));
    }

    fn send(&self, part: &[u8]) {
        // If sending fails, the supervisor has, and its reason is waiting on the channel.
        rustix::net::send(&self.channel, part, SendFlags::NOSIGNAL).ok();
    }

    /// A directory to remove if the supervisor has not.
    pub(crate) fn remove_if_killed(&mut self, directory: PathBuf) {
        self.isolation.directories.push(directory);
    }

    /// The last of what precedes the frames.
    pub(crate) async fn send_last(
        self,
        encoded_plan: Vec<u8>,
    ) -> Result<((Reader, Writer), SupervisorProcess)> {
        let (reader, mut writer) = socket::split(self.channel).map_err(Error::other)?;
        // If this fails, the supervisor has, and its reason is waiting on the channel.
        writer.write_all(&encoded_plan).await.ok();
        Ok(((reader, writer), self.isolation))
    }

    /// Waits until what it has built so far is gone.
    pub(crate) async fn abandon(mut self) {
        // The caller has an error to report already, so those of the clean-up are dropped.
        self.channel.shutdown(Shutdown::Both).ok();
        self.isolation.tear_down().await.ok();
    }
}

#[async_trait]
impl Isolation for SupervisorProcess {
    async fn tear_down(&mut self) -> Result<()> {
        let Some(mut process) = self.process.take() else { return Ok(()) };
        if let Some(output) = &mut process.stdout
            && output.read_u8().await.is_ok()
        {
            tokio::spawn(async move { process.wait().await });
            return Ok(());
        }
        // However the supervisor has ended, what it left is cleared next.
        process.wait().await.ok();
        let directories = std::mem::take(&mut self.directories);
        let cgroups = std::mem::take(&mut self.cgroups);
        run_blocking(move || crate::scratch::clear_leftovers(&directories, &cgroups)).await
    }
}
