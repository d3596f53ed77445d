//! Flags, the user's file, Python and Rust all describe the same sandbox.

use std::path::Path;
use std::process::Command;

use cofferdam::config::{Config, Plan};
use cofferdam::{ByteSize, Limits, ProcessBackend, Rules, SandboxBuilder, Workspace};

/// Prints what a sandbox is like. `/dev/shm` follows the memory limit.
const PROBE: &str =
    "exec 2>/dev/null; pwd; echo $HOME $GREETING; ls -A; nproc; grep processes /proc/self/limits
    df /dev/shm; ls /etc; git config user.name; uname; touch new; ls /workspace";

struct Row {
    flags: &'static str,
    file: &'static str,
    python: &'static str,
    rust: fn(SandboxBuilder, &Path) -> SandboxBuilder,
}

const ROWS: [Row; 5] = [
    Row { flags: "", file: "", python: "", rust: |builder, _| builder },
    Row {
        flags: "--cpus 1 --memory 256MiB --processes 50",
        file: "cpus = 1\nmemory = '256MiB'\nprocesses = 50",
        python: "cpus=1, memory='256MiB', processes=50",
        rust: |builder, _| {
            builder.limits(
                Limits::new().with_cpus(1.0).with_memory(ByteSize::mib(256)).with_processes(50),
            )
        },
    },
    Row {
        flags: "-e GREETING=hello --hide private --at /project",
        file: "hide = ['private']\nat = '/project'\nenv.GREETING = 'hello'",
        python: "env={'GREETING': 'hello'}, hide=['private'], at='/project'",
        rust: |builder, project| {
            builder
                .env("GREETING", "hello")
                .workspace(Workspace::copy_on_write(project).hide("private").at("/project"))
        },
    },
    Row {
        flags: "--mode ro",
        file: "mode = 'ro'",
        python: "mode='ro'",
        rust: |builder, project| builder.workspace(Workspace::read_only(project)),
    },
    Row {
        flags: "--ceiling ../rules.toml",
        file: "ceiling = '../rules.toml'",
        python: "ceiling='../rules.toml'",
        rust: |builder, project| {
            builder.ceiling(Rules::from_file(project.join("../rules.toml")).unwrap())
        },
    },
];

async fn probe(builder: SandboxBuilder) -> String {
    let sandbox = builder.create().await.unwrap();
    sandbox.exec(cofferdam::Command::shell(PROBE)).await.unwrap().stdout().to_string()
}

#[tokio::test]
#[ignore = "scripts/test-python runs this, with the package installed"]
async fn each_gives_the_same_sandbox() {
    let top = tempfile::tempdir().unwrap();
    let project = top.path().join("project");
    let users_file = top.path().join("cofferdam/config.toml");
    for directory in ["project/private", "cofferdam"] {
        std::fs::create_dir_all(top.path().join(directory)).unwrap();
    }
    std::fs::write(project.join("private/file"), "").unwrap();
    std::fs::write(top.path().join("rules.toml"), "commands.deny = ['uname']").unwrap();
    let output_of = |program: &str, arguments: &[&str]| {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&project);
        command.env("XDG_CONFIG_HOME", top.path()).env("XDG_STATE_HOME", top.path().join("state"));
        let output = command.output().unwrap();
        assert!(!output.stdout.is_empty(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let run = |flags: &str| {
        let flags: Vec<&str> = flags.split_whitespace().collect();
        output_of(
            env!("CARGO_BIN_EXE_cofferdam"),
            &[&["run"], &flags[..], &["--", "sh", "-c", PROBE]].concat(),
        )
    };

    let mut seen = Vec::new();
    for row in ROWS {
        std::fs::write(&users_file, "").unwrap();
        let expected = run(row.flags);
        assert!(!seen.contains(&expected), "the probe does not show {}", row.flags);

        // Only the command line may heed the user's file, so Python and Rust get one that would show.
        std::fs::write(&users_file, "env.GREETING = 'leaked'").unwrap();
        let program = format!(
            "import cofferdam, sys; print(cofferdam.Sandbox(workspace='.', {}).run(sys.argv[1]).stdout, end='')",
            row.python
        );
        let python = std::env::var("COFFERDAM_PYTHON").unwrap();
        assert_eq!(
            output_of(&python, &["-c", &program, PROBE]),
            expected,
            "Python: {}",
            row.python
        );
        let builder = SandboxBuilder::new(ProcessBackend::new())
            .workspace(Workspace::copy_on_write(&project));
        assert_eq!(probe((row.rust)(builder, &project)).await, expected, "Rust: {}", row.flags);

        std::fs::write(&users_file, row.file).unwrap();
        assert_eq!(run(""), expected, "the file: {}", row.file);
        let mut config = Config::default();
        config.workspace = Some(project.clone());
        let plan = Plan::new(config.over_file(&users_file).unwrap());
        assert_eq!(probe(plan.builder().unwrap()).await, expected, "a plan: {}", row.file);
        seen.push(expected);
    }
}
