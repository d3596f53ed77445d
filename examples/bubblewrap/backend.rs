//! A backend on bubblewrap 0.7 or later, written with `cofferdam::kit` alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use cofferdam::backend::Spec;
use cofferdam::kit::{self, Isolation, Mount, Setup};
use cofferdam::{Backend, Error, Result, Sandbox, async_trait};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

/// What programs need of the host. The rest of its `/etc` stays out of sight.
const SYSTEM_PATHS: &str = "/usr /bin /sbin /lib /lib64 /etc/alternatives /etc/ld.so.cache \
                            /etc/ssl/certs /etc/java-17-openjdk /etc/java-21-openjdk";

/// bubblewrap cannot set a sysctl. So a first bubblewrap makes the network namespace, this script
/// opens the low ports in it, and a second bubblewrap does the rest. The guest arrives as descriptor 9.
const OUTER_OPTIONS: &str = "--unshare-user --uid 0 --cap-add ALL --unshare-net --dev-bind / /";
const SCRIPT: &str =
    r#"echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start && exec bwrap "$@" 9< "$0""#;
const INNER_OPTIONS: &str = "--unshare-all --share-net --unshare-user --cap-drop ALL --as-pid-1 \
                             --new-session --proc /proc --dev /dev --perms 0555 --file 9 /.guest";

/// Sandboxes that see the host's system directories, and the toolchains that are named here.
#[derive(Debug, Default)]
pub(crate) struct Bubblewrap {
    /// Directories to show. The `bin` in each is on `PATH`.
    pub(crate) toolchains: Vec<PathBuf>,
}

#[async_trait]
impl Backend for Bubblewrap {
    fn name(&self) -> &str {
        "bubblewrap"
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        // The sandbox has the caller's id on the host, and root's would open every file that it sees.
        if rustix::process::geteuid().is_root() {
            return Err(Error::Unavailable {
                reason: "a sandbox of bubblewrap would be root on the host".into(),
                fix: "run as an ordinary user".into(),
            });
        }
        let mut setup = Setup::new(spec).await?.dedicated_user().env("PATH", self.search_path());
        let directory = setup.temporary_directory()?;
        let mut command = self
            .command(&setup, &directory)
            .map_err(|error| Error::io("prepare a sandbox in", &directory, error))?;
        let mut child = command.spawn().map_err(|error| Error::Unavailable {
            reason: format!("cannot start bwrap: {error}"),
            fix: "install bubblewrap".into(),
        })?;
        let Some((output, input)) = child.stdout.take().zip(child.stdin.take()) else {
            return Err(Error::Other("bwrap has no pipes".into()));
        };
        setup.connect(output, input, BubblewrapProcess(child)).await
    }

    async fn collect_garbage(&self) -> Result<Vec<String>> {
        kit::collect_garbage().await
    }
}

impl Bubblewrap {
    fn search_path(&self) -> String {
        let own = self.toolchains.iter().map(|toolchain| format!("{}/bin:", toolchain.display()));
        own.collect::<String>() + "/usr/local/bin:/usr/bin:/bin"
    }

    /// Creates in `directory` all that the sandbox mounts, and returns the command that starts it.
    fn command(&self, setup: &Setup, directory: &Path) -> std::io::Result<Command> {
        let guest = directory.join("guest");
        fs::write(&guest, kit::guest())?;
        let id = kit::USER_ID.to_string();

        let mut command = Command::new("bwrap");
        command.args(OUTER_OPTIONS.split_whitespace()).args(["/bin/sh", "-c", SCRIPT]).arg(guest);
        command.args(INNER_OPTIONS.split_whitespace());
        command.args(["--uid", &id, "--gid", &id, "--hostname", kit::HOSTNAME]);
        for path in SYSTEM_PATHS.split_whitespace() {
            command.args(["--ro-bind-try", path, path]);
        }
        for (number, mount) in setup.mounts().iter().enumerate() {
            add_mount(&mut command, mount, &directory.join(number.to_string()))?;
        }
        for toolchain in &self.toolchains {
            command.arg("--ro-bind").args([toolchain, toolchain]);
        }
        command.args(["--remount-ro", "/dev", "--remount-ro", "/", "/.guest", kit::GUEST_ARGUMENT]);

        command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").current_dir("/");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // In a process group of its own, the terminal's Ctrl-C does not end it before the work is saved.
        command.process_group(0);
        Ok(command)
    }
}

/// `backing` is a free path on the host, for a mount that needs something created there.
fn add_mount(command: &mut Command, mount: &Mount, backing: &Path) -> std::io::Result<()> {
    match mount {
        Mount::Empty { .. } => {
            fs::create_dir(backing)?;
            command.arg("--bind").arg(backing);
        }
        Mount::File { content, .. } => {
            fs::write(backing, content)?;
            command.arg("--ro-bind").arg(backing);
        }
        Mount::Memory { size, .. } => {
            command.args(["--size", &size.as_u64().to_string(), "--tmpfs"]);
        }
        Mount::ReadOnly { source, .. } => {
            command.arg("--ro-bind").arg(source);
        }
        unknown => return Err(std::io::Error::other(format!("cannot mount {unknown:?}"))),
    }
    command.arg(mount.target());
    Ok(())
}

/// The guest exits when its input closes, and bubblewrap exits with the guest.
struct BubblewrapProcess(Child);

#[async_trait]
impl Isolation for BubblewrapProcess {
    async fn tear_down(&mut self) -> Result<()> {
        self.0.wait().await.map_err(|error| Error::io("wait for", "bwrap", error))?;
        Ok(())
    }

    async fn explain_loss(&mut self) -> Option<String> {
        let mut message = String::new();
        self.0.stderr.take()?.take(500).read_to_string(&mut message).await.ok()?;
        (!message.is_empty()).then(|| cofferdam::text::printable(message.trim()))
    }
}
