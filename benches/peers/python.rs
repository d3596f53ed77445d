//! The Python package, beside `subprocess`, sandlock's package and a Jupyter kernel.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::contenders::Bench;
use crate::measure::{Seconds, Target, compare, medians, timed};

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

    let [ours, library, sandlock] = medians(
        300,
        [&mut || time("start"), &mut || timed(|| bench.once(&work)), &mut || {
            time("sandlock_start")
        }],
    );
    let measure = "Python: create, run `true`, destroy";
    compare(measure, ours, ("the Rust library", library), Target::AtMost(1.1), &[]);
    compare(measure, ours, ("sandlock", sandlock), Target::AtMost(1.0), &[]);

    let [ours, jupyter] = medians(500, [&mut || time("cell"), &mut || time("jupyter_cell")]);
    let peer = ("a Jupyter kernel", jupyter);
    compare("Python: a cell in a live interpreter", ours, peer, Target::AtMost(1.0), &[]);
}
