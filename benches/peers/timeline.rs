//! Steps, beside the snapshots that agents take with git, and beside nono's.

use std::path::{Path, PathBuf};

use cofferdam::{ByteSize, Command, Sandbox};

use crate::contenders::Bench;
use crate::layers::{WRITE, repository, saving};
use crate::measure::{Seconds, Target, compare, medians, timed, verdict};
use crate::python::Timer;
use crate::support::on_host;
use crate::work::timed_script;

const EDIT: &str = "date +%N >> src/0/0/file-1.txt";
const COMMIT: &str = "git -c user.name=bench -c user.email=bench@example.test commit -qam more";
const STEPS: usize = 1000;

fn write_ignored_files() -> String {
    format!("mkdir -p build; cd build; {WRITE}")
}

fn with_ignored_files(bench: &Bench, budget: ByteSize) -> Box<dyn Sandbox> {
    let builder = saving(bench, &repository(bench)).step_budget(budget);
    let sandbox = bench.runtime.block_on(builder.create()).unwrap();
    bench.exec(&*sandbox, Command::shell(write_ignored_files()));
    sandbox
}

fn clone_for(bench: &Bench, peer: &str) -> PathBuf {
    let script = format!(
        "git clone -q . ../{peer}; cd ../{peer}; sleep 1; git status -s; {}",
        write_ignored_files()
    );
    on_host(&repository(bench), &script);
    bench.path(peer)
}

/// The next command waits for the step, so the time includes a `true`.
fn step_after(bench: &Bench, sandbox: &dyn Sandbox, script: &str) -> Seconds {
    bench.exec(sandbox, Command::shell(script));
    timed(|| bench.exec(sandbox, Command::new("true")))
}

fn newest_step(bench: &Bench, sandbox: &dyn Sandbox) -> u64 {
    bench.runtime.block_on(sandbox.history()).unwrap().steps.last().unwrap().step
}

fn beside_the_faster(measure: &str, [ours, git, nono]: [Seconds; 3]) {
    let mut peers = [("git", git), ("nono", nono)];
    if nono.is_some() && nono < git {
        peers.reverse();
    }
    compare(measure, ours, peers[0], Target::AtMost(0.25), &peers[1..]);
}

pub(crate) fn steps(bench: &Bench) {
    let sandbox = with_ignored_files(bench, ByteSize::gib(1));
    let by_git = clone_for(bench, "for-git");
    let by_nono = clone_for(bench, "for-nono");
    let nono = Timer::start(bench, include_str!("nono.py"), &by_nono);
    if let Some(nono) = &nono {
        // An edit that came before its first snapshot would be no change.
        nono.time("wait");
    }
    let step_by_git = || {
        on_host(&by_git, EDIT);
        timed_script(&by_git, "git add -A; git write-tree")
    };
    let step_by_nono = || {
        // nono misses an edit that leaves the size and the second as they were in its last snapshot.
        on_host(&by_nono, &format!("sleep 1; {EDIT}"));
        nono.as_ref()?.time("step")
    };
    let steps = medians(
        9,
        [&mut || step_after(bench, &*sandbox, EDIT), &mut || step_by_git(), &mut || step_by_nono()],
    );
    beside_the_faster("a step after one edit", steps);

    let rewinds = medians(
        9,
        [
            &mut || {
                step_after(bench, &*sandbox, EDIT);
                let before = newest_step(bench, &*sandbox) - 1;
                timed(|| {
                    drop(bench.runtime.block_on(sandbox.rewind(before)).unwrap().step.unwrap())
                })
            },
            &mut || {
                let before = on_host(&by_git, "git write-tree");
                step_by_git();
                timed_script(&by_git, &format!("git read-tree -u --reset {before}"))
            },
            &mut || step_by_nono().and_then(|_| nono.as_ref()?.time("rewind")),
        ],
    );
    beside_the_faster("a rewind by one step", rewinds);

    let without = with_ignored_files(bench, ByteSize::bytes(0));
    bench.exec(&*without, Command::shell(EDIT));
    let time_true = |sandbox: &dyn Sandbox| timed(|| bench.exec(sandbox, Command::new("true")));
    let [on, off] = medians(1000, [&mut || time_true(&*sandbox), &mut || time_true(&*without)]);
    let added = on.zip(off).map(|(on, off)| on - off);
    compare(
        "steps add to a command that changes nothing",
        added,
        ("0.3 ms", Some(0.0003)),
        Target::AtMost(1.0),
        &[],
    );
}

/// Makes many steps, and reports their size and whether the last are slower.
fn many_steps(bench: &Bench, sandbox: &dyn Sandbox, (name, script): (&str, &str)) {
    let times: Vec<f64> = (0..STEPS).flat_map(|_| step_after(bench, sandbox, script)).collect();
    let median = |times: &[f64]| {
        let mut sorted = times.to_vec();
        sorted.sort_by(f64::total_cmp);
        Some(sorted[sorted.len() / 2])
    };
    let [first, last] = [&times[..50], &times[STEPS - 50..]].map(median);
    compare(
        &format!("the last of 1,000 steps {name}"),
        last,
        ("the first", first),
        Target::AtMost(1.5),
        &[],
    );
    let timeline = bench.path(&format!("state/cofferdam/work/{}/timeline", sandbox.id()));
    let megabytes: u64 =
        on_host(&timeline, "du -s --block-size=1MB . | cut -f1").trim().parse().unwrap();
    println!(
        "| the size of those steps | {megabytes} MB | | | under 50 MB: {} | |",
        verdict(megabytes < 50)
    );
}

fn add_worktree(repository: &Path) -> Seconds {
    let took = timed_script(repository, "git worktree add -q --detach ../worktree");
    on_host(repository, "git worktree remove ../worktree");
    took
}

pub(crate) fn long_history(bench: &Bench) {
    let sandbox = with_ignored_files(bench, ByteSize::gib(1));
    many_steps(bench, &*sandbox, ("of small edits", "date +%N > src/0/0/file-1.txt"));
    let fork_at = |step| {
        let mut fork = None;
        let took = timed(|| {
            let fork = fork.insert(bench.runtime.block_on(sandbox.fork().at_step(step)).unwrap());
            bench.exec(&**fork, Command::new("true"));
        });
        bench.runtime.block_on(fork.unwrap().destroy()).map(|_| took).unwrap()
    };
    let by_git = clone_for(bench, "for-worktrees");
    let [oldest, newest, worktree] = medians(
        5,
        [&mut || fork_at(1), &mut || fork_at(STEPS as u64), &mut || add_worktree(&by_git)],
    );
    for (step, fork) in [("1", oldest), ("1,000", newest)] {
        let measure = format!("a fork from step {step}, with its first command");
        compare(&measure, fork, ("`git worktree add`", worktree), Target::AtMost(0.05), &[]);
    }
}

pub(crate) fn commits(bench: &Bench) {
    let sandbox = with_ignored_files(bench, ByteSize::gib(1));
    many_steps(bench, &*sandbox, ("with a commit each", &format!("{EDIT}; {COMMIT}")));
}
