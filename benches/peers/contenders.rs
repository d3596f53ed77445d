//! How each contender is started.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use cofferdam::{ProcessBackend, Sandbox, SandboxBuilder, Workspace};
use tempfile::TempDir;
use tokio::runtime::Runtime;

pub(crate) struct Bench {
    pub(crate) runtime: Runtime,
    directory: TempDir,
    cli: PathBuf,
    bubblewrap: PathBuf,
    sandlock: Option<PathBuf>,
}

impl Bench {
    pub(crate) fn new() -> Self {
        let cli = std::env::var_os("COFFERDAM").map_or_else(build_cli, PathBuf::from);
        Self {
            runtime: runtime(),
            // Where sandboxes write by default, so that all contenders use one file system.
            directory: TempDir::new_in("/var/tmp").unwrap(),
            cli,
            bubblewrap: on_path("bwrap").expect("install bubblewrap"),
            // It is kept off `PATH`, where it would be one more toolchain for each sandbox to mount.
            sandlock: std::env::var_os("BENCH_SANDLOCK").map(PathBuf::from),
        }
    }

    pub(crate) fn workspace(
        &self,
        name: &str,
        directories: usize,
        files_in_each: usize,
    ) -> PathBuf {
        let root = self.directory.path().join(name);
        for number in 0..directories {
            let directory = root.join(format!("{}/{}", number / 50, number % 50));
            fs::create_dir_all(&directory).unwrap();
            for file in 0..files_in_each {
                fs::write(directory.join(format!("file-{file}.txt")), "").unwrap()
            }
        }
        root
    }

    pub(crate) fn create(&self, work: &Path) -> Box<dyn Sandbox> {
        let builder =
            SandboxBuilder::new(ProcessBackend::new()).workspace(Workspace::copy_on_write(work));
        self.runtime.block_on(builder.create()).unwrap()
    }

    pub(crate) fn exec(&self, sandbox: &dyn Sandbox, command: cofferdam::Command) {
        assert!(self.runtime.block_on(sandbox.exec(command)).unwrap().success());
    }

    pub(crate) fn once(&self, work: &Path) {
        once_on(&self.runtime, ProcessBackend::new(), work);
    }

    pub(crate) fn cli(&self, work: &Path, argv: &[&str]) -> Command {
        self.cli_with(work, "run --", argv)
    }

    /// The command line, with these arguments in place of `run --`.
    pub(crate) fn cli_with(&self, work: &Path, options: &str, argv: &[&str]) -> Command {
        let mut cli = command(&self.cli, work, options, argv);
        cli.env("XDG_STATE_HOME", self.path("state"));
        cli
    }

    /// A place of the benchmark's own.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub(crate) fn bubblewrap(&self, work: &Path, argv: &[&str]) -> Command {
        let options = "--unshare-all --ro-bind /usr /usr --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 \
                       --proc /proc --dev /dev --tmpfs /tmp --bind . /workspace --chdir /workspace";
        command(&self.bubblewrap, work, options, argv)
    }

    /// The command for sandlock, with copy-on-write and limits like ours.
    pub(crate) fn sandlock(&self, work: &Path, argv: &[&str]) -> Option<Command> {
        let options = format!(
            "run -r /usr -r /lib -r /lib64 -r /bin -r /etc -r /proc -w /dev/null -w /tmp -w {0} --workdir {0} --cwd {0} -m 4G -P 100 --",
            work.display()
        );
        Some(command(self.sandlock.as_ref()?, work, &options, argv))
    }
}

pub(crate) fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Creates a sandbox, runs `true` in it and destroys it.
pub(crate) fn once_on(runtime: &Runtime, backend: ProcessBackend, work: &Path) {
    runtime.block_on(async {
        let builder = SandboxBuilder::new(backend).workspace(Workspace::copy_on_write(work));
        let sandbox = builder.create().await.unwrap();
        assert!(sandbox.exec(cofferdam::Command::new("true")).await.unwrap().success());
        sandbox.destroy().await.unwrap();
    });
}

pub(crate) fn command(program: &Path, work: &Path, options: &str, argv: &[&str]) -> Command {
    let mut command = Command::new(program);
    // Cargo's library path would slow every dynamic program down.
    command
        .args(options.split_whitespace())
        .args(argv)
        .current_dir(work)
        .env_remove("LD_LIBRARY_PATH")
        .stdin(Stdio::null());
    command
}

pub(crate) fn run(command: &mut Command) {
    assert!(command.stdout(Stdio::null()).status().unwrap().success(), "{command:?}");
}

fn on_path(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
}

fn build_cli() -> PathBuf {
    run(Command::new(env!("CARGO")).args([
        "build",
        "--quiet",
        "--release",
        "--package",
        "cofferdam-cli",
    ]));
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("cofferdam")
}
