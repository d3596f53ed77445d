//! Creates a sandbox, runs `true` and destroys it, in each way that an application can.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use cofferdam::ProcessBackend;

use crate::contenders::{self, Bench, once_on, run};
use crate::measure::{Seconds, Target, compare, medians, timed};

/// The argument with which the benchmark starts itself to time a process's first sandbox.
pub(crate) const FIRST: &str = "--first-sandbox";

pub(crate) const PAUSE: Duration = Duration::from_millis(50);
/// So many in a row show what one sandbox leaves for the next to pay.
const IN_A_ROW: u32 = 10;

pub(crate) fn all(bench: &Bench) {
    let work = bench.workspace("small", 2, 10);
    from_nothing(bench, &work);
    with_a_backend_in_use(bench, &work);
    processor_time(bench, &work);
    beside_an_earlier_build(bench, &work);
}

/// Prints how long it took.
pub(crate) fn first_in_this_process(work: &Path) {
    let runtime = contenders::runtime();
    print!("{}", timed(|| once_on(&runtime, ProcessBackend::new(), work)).unwrap());
}

fn from_nothing(bench: &Bench, work: &Path) {
    let mut first = Command::new(std::env::current_exe().unwrap());
    first.arg(FIRST).arg(work);
    let [cli, library, first, bubblewrap, sandlock] = medians(
        300,
        [
            &mut || timed(|| run(&mut bench.cli(work, &["true"]))),
            &mut || timed(|| bench.once(work)),
            &mut || String::from_utf8(first.output().unwrap().stdout).unwrap().parse().ok(),
            &mut || timed(|| run(&mut bench.bubblewrap(work, &["true"]))),
            &mut || bench.sandlock(work, &["true"]).and_then(|mut peer| timed(|| run(&mut peer))),
        ],
    );
    let peer = ("bubblewrap", bubblewrap);
    compare("`cofferdam run -- true`", cli, peer, Target::None, &[]);
    if sandlock.is_some() {
        compare("`cofferdam run -- true`", cli, ("sandlock", sandlock), Target::AtMost(0.9), &[]);
    }
    compare("library: the first sandbox in a process", first, peer, Target::AtMost(1.0), &[]);
    compare("library: the first sandbox of a backend", library, peer, Target::AtMost(1.0), &[]);
}

fn with_a_backend_in_use(bench: &Bench, work: &Path) {
    let bubblewrap = || run(&mut bench.bubblewrap(work, &["true"]));
    let after_a_pause = |contender: &dyn Fn()| {
        std::thread::sleep(PAUSE);
        timed(contender)
    };
    let deferring = ProcessBackend::new().defer_removal(true);
    let [ours, theirs] = medians(
        150,
        [&mut || after_a_pause(&|| once_on(&bench.runtime, deferring.clone(), work)), &mut || {
            after_a_pause(&bubblewrap)
        }],
    );
    let measure = "library: 50 ms after the last, removal deferred";
    compare(measure, ours, ("bubblewrap", theirs), Target::AtMost(0.5), &[]);

    let in_a_row = |contender: &dyn Fn()| {
        contender();
        let took = timed(|| (0..IN_A_ROW).for_each(|_| contender()));
        took.map(|took| took / f64::from(IN_A_ROW))
    };
    let backend = ProcessBackend::new();
    let [ours, theirs] = medians(
        40,
        [&mut || in_a_row(&|| once_on(&bench.runtime, backend.clone(), work)), &mut || {
            in_a_row(&bubblewrap)
        }],
    );
    compare("library: back to back", ours, ("bubblewrap", theirs), Target::AtMost(1.0), &[]);
}

/// It is the whole machine's, so that what a spare or the kernel's threads do is counted.
fn processor_time(bench: &Bench, work: &Path) {
    let each = |contender: &dyn Fn()| -> Seconds {
        const COUNT: u32 = 200;
        let before = busy_seconds();
        (0..COUNT).for_each(|_| contender());
        std::thread::sleep(PAUSE);
        Some((busy_seconds() - before) / f64::from(COUNT))
    };
    let backend = ProcessBackend::new().defer_removal(true);
    let [with_spare, without, cli, bubblewrap] = medians(
        3,
        [
            &mut || each(&|| once_on(&bench.runtime, backend.clone(), work)),
            &mut || each(&|| bench.once(work)),
            &mut || each(&|| run(&mut bench.cli(work, &["true"]))),
            &mut || each(&|| run(&mut bench.bubblewrap(work, &["true"]))),
        ],
    );
    let others = [("without a spare", without), ("`cofferdam run`", cli)];
    let peer = ("bubblewrap", bubblewrap);
    compare("library: processor time for a sandbox", with_spare, peer, Target::None, &others);
}

/// The time that all processors have spent in programs, the kernel and interrupts.
fn busy_seconds() -> f64 {
    const TICKS_IN_A_SECOND: f64 = 100.0;
    let statistics = std::fs::read_to_string("/proc/stat").unwrap();
    let ticks: Vec<f64> =
        statistics.split_whitespace().skip(1).take(7).map(|it| it.parse().unwrap()).collect();
    let [user, nice, system, _idle, _waiting, hard, soft] = ticks[..] else { panic!("{ticks:?}") };
    (user + nice + system + hard + soft) / TICKS_IN_A_SECOND
}

fn beside_an_earlier_build(bench: &Bench, work: &Path) {
    let Some(earlier) = std::env::var_os("COFFERDAM_EARLIER") else { return };
    let mut earlier = contenders::command(earlier.as_ref(), work, "run --", &["true"]);
    let [now, before] = medians(
        500,
        [&mut || timed(|| run(&mut bench.cli(work, &["true"]))), &mut || {
            timed(|| run(&mut earlier))
        }],
    );
    compare("`cofferdam run -- true`", now, ("an earlier build", before), Target::AtMost(1.0), &[]);
}
