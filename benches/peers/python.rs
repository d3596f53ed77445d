//! The Python package, beside `subprocess`, sandlock's package and a Jupyter kernel.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use crate::contenders::Bench;
use crate::measure::{Seconds, Target, compare, medians, timed};

pub(crate) fn all(bench: &Bench) {
    let Some(python) = std::env::var_os("BENCH_PYTHON") else {
        return eprintln!("NOT RUN: the Python rows need BENCH_PYTHON");
    };
    let work = bench.workspace("small", 2, 10);
    let mut server = Command::new(python);
    server.args(["-c", include_str!("python.py")]).arg(&work).env_remove("LD_LIBRARY_PATH");
    // With a store of the user's in existence, each start would have to keep that out of sight.
    server
        .env("XDG_STATE_HOME", bench.path("no-state"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut server = server.spawn().unwrap();
    let answers = BufReader::new(server.stdout.take().unwrap()).lines();
    let pipes = RefCell::new((server.stdin.take().unwrap(), answers));
    let time = |contender: &str| -> Seconds {
        let (requests, answers) = &mut *pipes.borrow_mut();
        requests.write_all(format!("{contender}\n").as_bytes()).unwrap();
        Some(answers.next().unwrap().unwrap().parse().expect(contender))
    };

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
    drop(pipes);
    assert!(server.wait().unwrap().success());
}
