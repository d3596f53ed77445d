//! What the kit does for a backend whose isolation is lacking.

use std::path::PathBuf;
use std::process::Stdio;

use cofferdam::backend::Spec;
use cofferdam::kit::{self, Isolation, Mount, Setup};
use cofferdam::{
    Backend, Error, Level, Restriction, Result, Rules, Sandbox, SandboxBuilder, async_trait,
};
use tokio::process::{Child, Command};

use crate::servers::programs;
use crate::support::run;

/// Leaves the root writable, and says that the guest cannot watch programs.
struct Lacking {
    bwrap: PathBuf,
}

#[async_trait]
impl Backend for Lacking {
    fn name(&self) -> &str {
        "lacking"
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        let mut setup = Setup::new(spec).await?.cannot_watch_programs("it is emulated");
        let guest = setup.temporary_directory()?.join("guest");
        std::fs::write(&guest, kit::guest()).unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$@" 9< "$0""#]).arg(guest).arg(&self.bwrap);
        command.args("--unshare-all --as-pid-1 --proc /proc --dev /dev".split(' '));
        for path in ["/usr", "/bin", "/lib", "/lib64"] {
            command.args(["--ro-bind-try", path, path]);
        }
        for mount in setup.mounts().iter().filter(|mount| matches!(mount, Mount::Empty { .. })) {
            command.arg("--tmpfs").arg(mount.target());
        }
        command.args(["--perms", "0555", "--file", "9", "/guest", "/guest", kit::GUEST_ARGUMENT]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = child.stdout.take().unwrap();
        let input = child.stdin.take().unwrap();
        setup.connect(output, input, Process(child)).await
    }
}

struct Process(Child);

#[async_trait]
impl Isolation for Process {
    async fn tear_down(&mut self) -> Result<()> {
        self.0.wait().await.unwrap();
        Ok(())
    }
}

fn waiving_all_but(kept: Restriction) -> Option<SandboxBuilder> {
    let [bwrap] = programs(["bwrap"])?;
    let waived = Restriction::all().filter(|restriction| *restriction != kept);
    Some(waived.fold(SandboxBuilder::new(Lacking { bwrap }), SandboxBuilder::waive))
}

async fn refused_for(builder: SandboxBuilder) -> (Restriction, String) {
    match builder.create().await.unwrap_err() {
        Error::Unenforceable { restriction, reason, .. } => (restriction, reason),
        other => panic!("{other}"),
    }
}

#[tokio::test]
async fn a_gap_that_the_guest_finds_fails_creation() {
    let Some(builder) = waiving_all_but(Restriction::Filesystem) else { return };
    let (restriction, reason) = refused_for(builder).await;
    assert_eq!(restriction, Restriction::Filesystem);
    assert!(reason.contains("root is writable"), "{reason}");
}

#[tokio::test]
async fn a_backend_that_cannot_watch_programs_says_so_and_a_policy_needs_a_waiver() {
    let Some(builder) = waiving_all_but(Restriction::Programs) else { return };
    builder.clone().create().await.unwrap().destroy().await.unwrap();

    let governed = builder.policy(Rules::from_toml("commands.deny = ['ls']").unwrap());
    let (restriction, reason) = refused_for(governed.clone()).await;
    assert_eq!(restriction, Restriction::Programs);
    assert!(reason.contains("it is emulated"), "{reason}");

    let sandbox = governed.waive(Restriction::Programs).create().await.unwrap();
    let safeguard = sandbox.enforcement().get(Restriction::Programs).unwrap();
    assert_eq!(safeguard.level, Level::Absent);
    assert!(matches!(sandbox.exec(cofferdam::Command::new("ls")).await, Err(Error::Denied(_))));
    assert_eq!(run(&*sandbox, "ls -d /usr").await, "/usr\n");
}
