//! Freezing a large repository, and the snapshots of a sandbox that has written much.

use std::fs;
use std::path::{Path, PathBuf};

use cofferdam::storage::WorkStore;
use cofferdam::{ByteSize, Command, ProcessBackend, Sandbox, SandboxBuilder, Workspace};

use crate::contenders::{Bench, run};
use crate::measure::{Seconds, Target, compare, medians, timed};
use crate::support::{self, on_host};
use crate::work::timed_script;

const LIST: &str = r"-printf '%p %i %s %C@\n' > /dev/null";
pub(crate) const WRITE: &str = "mkdir written; cd written
    for d in $(seq 400); do mkdir $d; for f in $(seq 50); do echo $d $f > $d/$f; done; done";
const EDIT: &str = "echo more >> written/1/1";

/// A repository of 50,000 tracked and 50,000 ignored files, of up to 4 KB each.
pub(crate) fn repository(bench: &Bench) -> PathBuf {
    let root = bench.path("repository");
    if root.exists() {
        return root;
    }
    for (top, number) in
        ["src", "build"].into_iter().flat_map(|top| (0..50_000).map(move |it| (top, it)))
    {
        let directory = root.join(format!("{top}/{}/{}", number / 1000, number / 25 % 40));
        fs::create_dir_all(&directory).unwrap();
        let content = format!("line {number} of {top}\n").repeat(1 + number % 200);
        fs::write(directory.join(format!("file-{number}.txt")), content).unwrap();
    }
    let commit =
        "git -c user.name=bench -c user.email=bench@example.test -c gc.auto=0 commit -qm first";
    on_host(
        &root,
        &format!(
            "echo build > .gitignore; git init -q; git add -A; {commit}; git gc -q; sleep 1; git status -s; sync -f ."
        ),
    );
    root
}

fn timed_cli(bench: &Bench, work: &Path, arguments: &str) -> Seconds {
    timed(|| run(bench.cli_with(work, arguments, &[]).stderr(std::process::Stdio::null())))
}

pub(crate) fn first_start(bench: &Bench) {
    let work = repository(bench);
    let clear = || on_host(&work, "rm -rf ../state ../by-cp; sync -f .");
    let [ours, copy] = medians(
        3,
        [
            &mut || {
                clear();
                timed_cli(bench, &work, "run -- true")
            },
            &mut || {
                clear();
                timed_script(&work, "cp -a . ../by-cp; sync -f .")
            },
        ],
    );
    compare(
        "the first start on a large repository",
        ours,
        ("`cp -a` and `sync`", copy),
        Target::AtMost(1.0),
        &[],
    );
}

pub(crate) fn later_start(bench: &Bench) {
    let work = repository(bench);
    let small = bench.workspace("small", 2, 10);
    let start_after = |script: &str| {
        on_host(
            &work,
            &format!(
                "for n in 1 2 3; do echo more >> src/0/0/file-$n.txt; done; {script}; sleep 0.02"
            ),
        );
        timed_cli(bench, &work, "run -- true")
    };
    let mut status = || timed_script(&work, "git status --short");
    let [edited, staged, plain, find] = medians(
        9,
        [
            &mut || start_after("true"),
            &mut || start_after("git add -u"),
            &mut || timed_cli(bench, &small, "run -- true"),
            &mut || timed_script(&work, &format!("find . {LIST}")),
        ],
    );
    for (name, start) in [
        ("a later start, after three edits, adds", edited),
        ("the same, after `git add` too", staged),
    ] {
        let added = start.zip(plain).map(|(start, plain)| start - plain);
        compare(name, added, ("`find -printf`", find), Target::AtMost(0.7), &[]);
    }

    let mut inside = || {
        let sandbox = create(bench, &work);
        let took = timed(|| bench.exec(&*sandbox, Command::new("git").args(["status", "--short"])));
        bench.runtime.block_on(sandbox.destroy()).map(|_| took).unwrap()
    };
    let [inside, outside] = medians(7, [&mut inside, &mut status]);
    compare(
        "the first `git status` inside",
        inside,
        ("outside", outside),
        Target::AtMost(2.0),
        &[],
    );
}

pub(crate) fn saving(bench: &Bench, work: &Path) -> SandboxBuilder {
    let store = WorkStore::open(bench.path("state/cofferdam")).unwrap();
    SandboxBuilder::new(ProcessBackend::new())
        .workspace(Workspace::copy_on_write(work))
        .save_work_in(store)
}

fn create(bench: &Bench, work: &Path) -> Box<dyn Sandbox> {
    bench.runtime.block_on(saving(bench, work).create()).unwrap()
}

pub(crate) fn snapshots(bench: &Bench) {
    // The step of the edit would be timed too.
    let builder = saving(bench, &repository(bench)).step_budget(ByteSize::bytes(0));
    let sandbox = bench.runtime.block_on(builder.create()).unwrap();
    bench.exec(&*sandbox, Command::shell(WRITE));
    let written = bench.workspace("written", 1, 1);
    on_host(&written, &format!("{WRITE}; sync -f ."));
    let earlier = bench.runtime.block_on(sandbox.snapshot()).unwrap();
    let edit = || bench.runtime.block_on(support::run(&*sandbox, &format!("{EDIT}; sleep 0.02")));
    let [snapshot, fork, restore, find] = medians(
        9,
        [
            &mut || {
                edit();
                timed(|| drop(bench.runtime.block_on(sandbox.snapshot()).unwrap()))
            },
            &mut || {
                edit();
                let mut fork = None;
                let took = timed(|| fork = bench.runtime.block_on(sandbox.fork()).ok());
                bench.runtime.block_on(fork.unwrap().destroy()).map(|_| took).unwrap()
            },
            &mut || {
                edit();
                timed(|| bench.runtime.block_on(sandbox.restore(&earlier)).unwrap())
            },
            &mut || timed_script(&written, &format!("find . {LIST}")),
        ],
    );
    let name = "20,000 written files: a snapshot after one more edit";
    compare(name, snapshot, ("`find -printf`", find), Target::AtMost(1.5), &[]);
    compare("a fork, likewise", fork, ("that snapshot", snapshot), Target::AtMost(2.0), &[]);
    compare("a restore, likewise", restore, ("that snapshot", snapshot), Target::AtMost(2.0), &[]);
}

pub(crate) fn restart(bench: &Bench) {
    let work = repository(bench);
    timed_cli(bench, &work, "create large");
    run(&mut bench.cli_with(&work, "exec large -- sh -c", &[WRITE]));
    let [restart, start] = medians(
        5,
        [
            &mut || {
                run(&mut bench.cli_with(&work, "exec large -- sh -c", &[EDIT]));
                on_host(&work, "sync -f .");
                Some(
                    timed_cli(bench, &work, "stop large")?
                        + timed_cli(bench, &work, "start large")?,
                )
            },
            &mut || timed_cli(bench, &work, "run -- true"),
        ],
    );
    timed_cli(bench, &work, "rm large");
    compare(
        "`stop` and `start`, with those files",
        restart,
        ("a plain start", start),
        Target::AtMost(10.0),
        &[],
    );
}
