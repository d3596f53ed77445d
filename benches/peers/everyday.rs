//! Real work in a named sandbox, beside the same work outside.

use std::path::Path;

use crate::contenders::{Bench, command, run};
use crate::governed::{BUILD, c_project};
use crate::measure::{Target, compare, medians, timed};
use crate::named::Running;
use crate::support::on_host;

/// A repository of 10,000 files, with a Python package and a crate that each have 200 tests.
const PROJECT: &str = r##"
    for file in $(find . -type f); do seq 400 > "$file"; done
    mkdir tests
    for n in $(seq 200); do
        echo "def test_$n(tmp_path): (tmp_path / 'file').write_text('$n')" > "tests/test_$n.py"
    done
    cargo init --quiet --lib --vcs none --name app
    for n in $(seq 200); do echo "#[test] fn t$n() { assert_eq!(format!(\"{}\", $n), \"$n\") }"; done > src/lib.rs
    printf '%s\n' target venv __pycache__ .pytest_cache > .gitignore
    python3 -m pip download --quiet --dest wheels pytest==9.0.2
    git init -q; git add -A; git -c user.name=a -c user.email=a@example.test commit -qm first"##;

/// The name, the script and the number of rounds. The tests need what the install leaves.
const JOBS: [(&str, &str, usize); 5] = [
    ("`git status`", "git status --short", 41),
    ("`grep -r`", "grep -r absent . || true", 21),
    (
        "a package install",
        "rm -rf venv; python3 -m venv venv; venv/bin/pip install -q --no-index -f wheels pytest",
        3,
    ),
    ("pytest", "venv/bin/pytest -q tests", 7),
    ("`cargo test`", "touch src/lib.rs; cargo test -q --offline", 7),
];

pub(crate) fn all(bench: &Bench) {
    let work = bench.workspace("everyday", 200, 50);
    on_host(&work, PROJECT);
    beside_outside(bench, &work, &JOBS);
    let Some(work) = c_project(bench) else { return };
    beside_outside(bench, &work, &[("a C build", BUILD, 3)]);
}

fn beside_outside(bench: &Bench, work: &Path, jobs: &[(&str, &str, usize)]) {
    let _sandbox = Running::on(bench, work.to_owned(), "");
    for (name, script, rounds) in jobs {
        let mut inside = bench.cli_with(work, "exec dev -- sh -ec", &[script]);
        let mut outside = command("sh".as_ref(), work, "-ec", &[script]);
        let [ours, bare] = medians(
            *rounds,
            [&mut || timed(|| run(&mut inside)), &mut || timed(|| run(&mut outside))],
        );
        let measure = format!("{name} in a named sandbox");
        compare(&measure, ours, ("outside", bare), Target::AtMost(1.15), &[]);
    }
}
