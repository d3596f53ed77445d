//! What a day's work adds: named sandboxes, kept homes and package presets.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use cofferdam::remote::Registry;

use crate::contenders::{Bench, command, run};
use crate::footprint::{children, report_idle};
use crate::measure::{Seconds, Target, compare, medians, timed};
use crate::support::on_host;

/// A named sandbox would outlive the benchmark, so this removes it.
pub(crate) struct Running<'a> {
    bench: &'a Bench,
    work: PathBuf,
}

impl<'a> Running<'a> {
    fn create(bench: &'a Bench) -> Self {
        Self::on(bench, bench.workspace("small", 2, 10), "")
    }

    pub(crate) fn on(bench: &'a Bench, work: PathBuf, options: &str) -> Self {
        run(&mut bench.cli_with(&work, &format!("create dev --quiet {options}"), &[]));
        Self { bench, work }
    }

    fn exec_true(&self) {
        run(&mut self.bench.cli_with(&self.work, "exec dev --", &["true"]));
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        run(&mut self.bench.cli_with(&self.work, "rm dev", &[]));
    }
}

pub(crate) fn exec(bench: &Bench) {
    let sandbox = Running::create(bench);
    let [ours, bubblewrap, loading] = medians(
        300,
        [
            &mut || timed(|| sandbox.exec_true()),
            &mut || timed(|| run(&mut bench.bubblewrap(&sandbox.work, &["true"]))),
            &mut || timed(|| run(&mut bench.cli_with(&sandbox.work, "--version", &[]))),
        ],
    );
    compare(
        "`cofferdam exec NAME -- true`",
        ours,
        ("bubblewrap", bubblewrap),
        Target::AtMost(0.5),
        &[("`cofferdam --version`", loading)],
    );
}

/// The command returns once the rule is in force.
pub(crate) fn allow(bench: &Bench) {
    let sandbox = Running::create(bench);
    let change = |verb| {
        let mut command = bench.cli_with(&sandbox.work, verb, &["dev", "example.test"]);
        run(command.stderr(Stdio::null()));
    };
    let mut allow = || {
        change("deny");
        timed(|| change("allow"))
    };
    let [ours] = medians(100, [&mut allow]);
    compare("`cofferdam allow NAME HOST`", ours, ("50 ms", Some(0.05)), Target::AtMost(1.0), &[]);
}

/// Each round moves one commit of one file, to or from a remote on this machine's disk. That is the least time
/// that a remote can take, so the host's share is as large as it can be.
pub(crate) fn remotes(bench: &Bench) {
    const SET_UP: &str = r#"git init -q -b main; git config user.name a; git config user.email a@example.test
        git add -A; git commit -qm first
        git clone -q --bare . ../remote; git remote add origin ../remote; git clone -q ../remote ../other
        echo 'git.allow = ["fetch origin", "push origin agent/*"]' > ../remotes.toml"#;
    const COMMIT: &str = "date +%N > new; git add new; git -c user.name=a -c user.email=a@example.test commit -qm new";
    let work = bench.workspace("with-remote", 100, 20);
    on_host(&work, SET_UP);
    let sandbox = Running::on(bench, work, "--policy ../remotes.toml");
    let inside = |script: &str| {
        timed(|| run(&mut bench.cli_with(&sandbox.work, "exec dev -- sh -ec", &[script])))
    };
    let outside =
        |script: &str| timed(|| run(&mut command("sh".as_ref(), &sandbox.work, "-ec", &[script])));

    let push_with = |shell: &dyn Fn(&str) -> Seconds, branch: &str| {
        shell(COMMIT);
        shell(&format!("git push -q origin HEAD:refs/heads/agent/{branch}"))
    };
    let [ours, bare] =
        medians(30, [&mut || push_with(&inside, "in"), &mut || push_with(&outside, "out")]);
    compare("`git push` through the host", ours, ("outside", bare), Target::AtMost(1.5), &[]);

    let fetch_with = |shell: &dyn Fn(&str) -> Seconds| {
        on_host(&bench.path("other"), &format!("{COMMIT}; git push -q"));
        shell("git fetch -q origin")
    };
    let [ours, bare] = medians(30, [&mut || fetch_with(&inside), &mut || fetch_with(&outside)]);
    compare("`git fetch` through the host", ours, ("outside", bare), Target::AtMost(1.5), &[]);
}

pub(crate) fn idle(bench: &Bench) {
    let sandbox = Running::create(bench);
    sandbox.exec_true();
    let registry = Registry::open(bench.path("state/cofferdam/sandboxes")).unwrap();
    let supervisor = bench.runtime.block_on(registry.server_process("dev")).unwrap();
    let mut processes = vec![supervisor.to_string()];
    processes.extend(children(&processes[0]));
    processes.extend(children(&processes[1]));
    assert_eq!(processes.len(), 3);
    report_idle(bench, "an idle named sandbox, with its supervisor", &processes, 10.0);
}

/// Each round edits one file and builds again, as a working day does.
pub(crate) fn second_builds(bench: &Bench) {
    const GO: &str = r#"printf 'module server\n' > go.mod
        printf 'package main\nimport "net/http"\nfunc main() { http.ListenAndServe(word, nil) }\n' > main.go"#;
    const BUILD_GO: &str = r#"printf 'package main\nconst word = "%s"\n' $(date +%N) > word.go
        go build -o "$HOME/server" ."#;
    const CARGO: &str = r#"cargo init --quiet --vcs none --name app
        for n in $(seq 2000); do echo "pub fn f$n(text: &str) -> String { format!(\"{text:?} $n\") }"; done > src/lib.rs"#;
    const BUILD_CARGO: &str = r#"echo "fn main() { println!(\"{} $(date +%N)\", app::f1(\"\")) }" > src/main.rs
        cargo build --quiet --offline --target-dir "$HOME/target""#;

    for (tool, set_up, build) in [("Go", GO, BUILD_GO), ("cargo", CARGO, BUILD_CARGO)] {
        let work = bench.workspace(tool, 1, 1);
        let home = bench.workspace(&format!("home-of-{tool}"), 1, 1);
        on_host(&work, set_up);
        let options = format!("run --home {tool} --at host --discard --quiet --");
        let mut inside = bench.cli_with(&work, &options, &["sh", "-ec", build]);
        let mut outside = in_another_home(&home, &work, build);
        let [ours, bare] =
            medians(15, [&mut || timed(|| run(&mut inside)), &mut || timed(|| run(&mut outside))]);
        let name = format!("a second {tool} build, with a kept home");
        compare(&name, ours, ("outside", bare), Target::AtMost(1.1), &[]);
    }
}

/// The benchmark must not fill the user's own caches.
fn in_another_home(home: &Path, work: &Path, script: &str) -> std::process::Command {
    let mut shell = command("sh".as_ref(), work, "-ec", &[script]);
    let rustup = std::env::home_dir().unwrap().join(".rustup");
    shell.env("RUSTUP_HOME", std::env::var_os("RUSTUP_HOME").unwrap_or(rustup.into()));
    shell.env("HOME", home);
    shell
}

pub(crate) fn package_presets(bench: &Bench) {
    let work = bench.workspace("small", 2, 10);
    let start = |options| timed(|| run(&mut bench.cli_with(&work, options, &["true"])));
    let [pypi, npm, plain] = medians(
        200,
        [&mut || start("run --policy pypi --"), &mut || start("run --policy npm --"), &mut || {
            start("run --allow example.test --")
        }],
    );
    for (preset, ours) in [("pypi", pypi), ("npm", npm)] {
        let name = format!("`cofferdam run` under the `{preset}` preset");
        compare(&name, ours, ("a plain allow-list", plain), Target::AtMost(1.2), &[]);
    }
}
