//! Saving work, applying it, and writing its patch.

use std::fs;
use std::path::Path;
use std::time::Instant;

use cofferdam::storage::WorkStore;
use cofferdam::{Command, ProcessBackend, Sandbox, SandboxBuilder, Workspace};

use crate::contenders::Bench;
use crate::measure::{Seconds, Target, compare, medians, timed};
use crate::support::on_host;

/// A sandbox that saves its work, after it has run a script.
fn after(bench: &Bench, store: &WorkStore, work: &Path, script: &str) -> Box<dyn Sandbox> {
    let builder =
        SandboxBuilder::new(ProcessBackend::new()).workspace(Workspace::copy_on_write(work));
    let sandbox = bench.runtime.block_on(builder.save_work_in(store).create()).unwrap();
    bench.exec(&*sandbox, Command::shell(script));
    sandbox
}

/// Nothing that is waiting for the disk from an earlier step counts against the next.
fn settle(directory: &Path) {
    on_host(directory, "sync -f .");
}

pub(crate) fn timed_script(directory: &Path, script: &str) -> Seconds {
    timed(|| drop(on_host(directory, script)))
}

pub(crate) fn save(bench: &Bench) {
    const FILL: &str =
        "for d in $(seq 100); do mkdir $d; for f in $(seq 1000); do echo $f > $d/$f; done; done";
    let work = bench.workspace("to-save", 1, 1);
    let model = bench.workspace("to-copy", 1, 1);
    on_host(&model, FILL);
    let store = WorkStore::open(bench.path("store")).unwrap();
    let save = |is_written_out: bool| {
        let sandbox = after(bench, &store, &work, FILL);
        if is_written_out {
            settle(&work);
        }
        let took = timed(|| {
            bench.runtime.block_on(sandbox.destroy()).unwrap();
        });
        on_host(store.path(), "rm -r work/* layers/*files; sync -f .");
        took
    };
    let [fresh, settled, copy] = medians(
        3,
        [&mut || save(false), &mut || save(true), &mut || {
            let took = timed_script(&model, "cp -a . ../by-cp");
            on_host(&model, "rm -r ../by-cp; sync -f .");
            took
        }],
    );
    let peer = ("`cp -a`", copy);
    compare("saving 100,000 files that were just written", fresh, peer, Target::AtMost(0.1), &[]);
    compare(
        "the same, once the kernel has written them out",
        settled,
        peer,
        Target::AtMost(0.1),
        &[],
    );
}

pub(crate) fn apply(bench: &Bench) {
    let work = bench.workspace("to-apply", 100, 100);
    let rewrite = |word: &str| format!("for file in */*/*; do echo {word} > $file; done");
    on_host(&work, &rewrite("start"));
    let store = WorkStore::open(bench.path("store")).unwrap();
    let mut round = 0;
    let [ours, copy] = medians(
        5,
        [
            &mut || {
                round += 1;
                let sandbox = after(bench, &store, &work, &rewrite(&round.to_string()));
                bench.runtime.block_on(sandbox.destroy()).unwrap();
                let changes = bench.runtime.block_on(sandbox.changes()).unwrap();
                assert_eq!(changes.iter().count(), 10_000);
                settle(&work);
                timed(|| bench.runtime.block_on(changes.apply_to(&work)).unwrap())
            },
            &mut || {
                on_host(&work, "rm -rf ../by-cp; sync -f .");
                timed_script(&work, "cp -a . ../by-cp; sync -f .")
            },
        ],
    );
    compare(
        "applying 10,000 modified files",
        ours,
        ("`cp -a` and `sync`", copy),
        Target::AtMost(3.0),
        &[],
    );
}

pub(crate) fn patch(bench: &Bench) {
    const EDIT: &str = "sed -i '0~10s/$/ changed/' text";
    let measure = |lines: usize| {
        let work = bench.path(&format!("lines-{lines}"));
        fs::create_dir(&work).unwrap();
        on_host(
            &work,
            &format!("seq -f 'line %.0f of the text' {lines} > text; git init -q; git add text"),
        );
        let sandbox = bench.create(&work);
        bench.exec(&*sandbox, Command::shell(EDIT));
        let began = Instant::now();
        let changes = bench.runtime.block_on(sandbox.changes()).unwrap();
        let collecting = Some(began.elapsed().as_secs_f64());
        on_host(&work, EDIT);
        let file = bench.path("patch");
        let [ours, git] = medians(
            5,
            [
                &mut || timed(|| bench.runtime.block_on(changes.save_patch(&file)).unwrap()),
                &mut || timed_script(&work, "git diff > ../git-patch"),
            ],
        );
        [ours, git, collecting]
    };
    let [short, ..] = measure(100_000);
    let [long, git, collecting] = measure(1_000_000);
    let name = "a patch of a million lines, every tenth changed";
    compare(
        name,
        long,
        ("`git diff`", git),
        Target::AtMost(2.0),
        &[("collecting first", collecting)],
    );
    compare(name, long, ("a tenth of the lines", short), Target::AtMost(15.0), &[]);
}
