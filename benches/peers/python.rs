//! The Python package, beside `subprocess`, sandlock's package and a Jupyter kernel.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use cofferdam::ProcessBackend;

use crate::contenders::{Bench, once_on};
use crate::measure::{Seconds, Target, compare, medians, timed};
use crate::start::PAUSE;

/// A Python program that times one contender for each line of its input.
pub(crate) struct Timer {
    process: Child,
    answers: RefCell<Lines<BufReader<ChildStdout>>>,
}

impl Timer {
    /// Returns `None`, and says so, if there is no Python with the peers.
    pub(crate) fn start(bench: &Bench, program: &str, work: &Path) -> Option<Self> {
        let Some(python) = std::env::var_os("BENCH_PYTHON") else {
            eprintln!("NOT RUN: what runs in Python needs BENCH_PYTHON");
            return None;
        };
        let mut command = Command::new(python);
        command.args(["-c", program]).arg(work).env_remove("LD_LIBRARY_PATH");
        // With a store of the user's in existence, each start would have to keep that out of sight.
        command.env("XDG_STATE_HOME", bench.path("no-state"));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap()).lines().into();
        Some(Self { process, answers })
    }

    pub(crate) fn time(&self, contender: &str) -> Seconds {
        self.process
            .stdin
            .as_ref()
            .unwrap()
            .write_all(format!("{contender}\n").as_bytes())
            .unwrap();
        Some(self.answers.borrow_mut().next().unwrap().unwrap().parse().expect(contender))
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        assert!(self.process.wait().unwrap().success());
    }
}

pub(crate) fn all(bench: &Bench) {
    let work = bench.workspace("small", 2, 10);
    let Some(timer) = Timer::start(bench, include_str!("python.py"), &work) else { return };
    let time = |contender: &str| timer.time(contender);

    let [ours, bare] = medians(2000, [&mut || time("command"), &mut || time("bare_command")]);
    let peer = ("`subprocess.run`", bare);
    compare("Python: `true` in a live sandbox", ours, peer, Target::AtMost(1.2), &[]);

    let backend = ProcessBackend::new();
    let after_a_pause = |contender: &dyn Fn() -> Seconds| {
        std::thread::sleep(PAUSE);
        contender()
    };
    let [ours, library, sandlock] = medians(
        100,
        [
            &mut || after_a_pause(&|| time("start")),
            &mut || after_a_pause(&|| timed(|| once_on(&bench.runtime, backend.clone(), &work))),
            &mut || after_a_pause(&|| time("sandlock_start")),
        ],
    );
    let peer = ("sandlock", sandlock);
    compare("Python: a start 50 ms after the last", ours, peer, Target::AtMost(0.5), &[]);
    compare("library: a start 50 ms after the last", library, peer, Target::AtMost(0.5), &[]);

    let [ours, sandlock] = medians(9, [&mut || time("crowd"), &mut || time("sandlock_crowd")]);
    let measure = "Python: 100 sandboxes on all processors";
    compare(measure, ours, ("sandlock", sandlock), Target::SpeedAtLeast(1.5), &[]);

    let [ours, jupyter] = medians(500, [&mut || time("cell"), &mut || time("jupyter_cell")]);
    let peer = ("a Jupyter kernel", jupyter);
    compare("Python: a cell in a live interpreter", ours, peer, Target::AtMost(1.0), &[]);
}
