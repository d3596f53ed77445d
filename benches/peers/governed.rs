//! What a policy and an audit trail cost.

use std::fs;
use std::hint::black_box;
use std::path::{Path, PathBuf};

use cofferdam::{
    Action, AuditRecord, AuditSink, Identity, JsonlSink, Outcome, Policy, Rules, Verdict,
};

use crate::contenders::{Bench, command, run};
use crate::measure::{Target, compare, medians, timed, verdict};

pub(crate) const BUILD: &str = "exec 2>&1; make -s -j2 && make -s clean";

pub(crate) fn decide(_: &Bench) {
    let action = Action::run("kubectl", ["-n", "web", "verb4", "pods"]);
    let [many, few] = [1000, 10].map(|count| {
        // Half of them are on the same program.
        let rule = |number| {
            if number % 2 == 0 {
                format!("kubectl verb{number}")
            } else {
                format!("program{number} verb")
            }
        };
        (0..count)
            .fold(Rules::builder(), |rules, number| rules.command(Verdict::Ask, &rule(number)))
            .build()
            .unwrap()
    });
    let thousand = |rules: &Rules| {
        timed(|| {
            for _ in 0..1000 {
                assert_eq!(rules.decide(black_box(&action)).verdict(), Verdict::Ask);
            }
        })
    };
    let [many, few] = medians(101, [&mut || thousand(&many), &mut || thousand(&few)]);
    compare("1,000 decisions among 1,000 rules", many, ("among 10", few), Target::AtMost(3.0), &[]);
}

fn script(bench: &Bench, work: &Path, (measure, script): (&str, &str), rounds: usize, target: f64) {
    let argv = ["/bin/sh", "-c", script];
    let [governed, plain, bare] = medians(
        rounds,
        [
            &mut || {
                timed(|| {
                    run(&mut bench.cli_with(
                        work,
                        "run -q --policy coding --audit ../log --",
                        &argv,
                    ))
                })
            },
            &mut || timed(|| run(&mut bench.cli_with(work, "run -q --", &argv))),
            &mut || {
                timed(|| {
                    run(command(argv[0].as_ref(), work, "", &argv[1..])
                        .env_clear()
                        .env("PATH", "/usr/bin"))
                })
            },
        ],
    );
    let sandlock = bench.sandlock(work, &argv).and_then(|mut peer| {
        let mut worked = false;
        timed(|| worked = peer.output().unwrap().status.success()).filter(|_| worked)
    });
    compare(
        measure,
        governed,
        ("bare", bare),
        Target::AtMost(target),
        &[("no policy or log", plain), ("sandlock, once", sandlock)],
    );
}

pub(crate) fn execs(bench: &Bench) {
    let job = (
        "a shell starts 1,000 programs, each decided and logged",
        "for i in $(seq 1000); do /bin/true; done",
    );
    script(bench, &bench.workspace("small", 2, 10), job, 11, 1.2);
}

/// A copy of the C project that `BENCH_PROJECT` names, which must be configured and have `make clean`.
pub(crate) fn c_project(bench: &Bench) -> Option<PathBuf> {
    let Some(project) = std::env::var_os("BENCH_PROJECT") else {
        eprintln!("NOT RUN: the build needs BENCH_PROJECT");
        return None;
    };
    let work = bench.workspace("build", 1, 0);
    run(std::process::Command::new("cp").arg("-aT").arg(project).arg(&work));
    Some(work)
}

pub(crate) fn build(bench: &Bench) {
    let Some(work) = c_project(bench) else { return };
    script(bench, &work, ("a C build, likewise", BUILD), 3, 1.05);
}

pub(crate) fn verify(bench: &Bench) {
    let work = bench.workspace("verify", 1, 0);
    let sink = JsonlSink::open(work.join("log")).unwrap();
    let mut record =
        AuditRecord::new(&Identity::new("agent", "task").unwrap(), "exec", Outcome::Started);
    record.command = Some("/usr/bin/cc -O2 -c src/main.c -o build/main.o".into());
    record.rule = Some("commands.default".into());
    record.details.extend(
        [("directory", "/workspace".into()), ("parent", 2.into()), ("pid", 3.into())]
            .map(|(key, value)| (key.into(), value)),
    );
    for _ in 0..1_000_000 {
        bench.runtime.block_on(sink.record(&record)).unwrap();
    }

    let mut peak = 0.0;
    let mut verify = || {
        let mut child = bench
            .cli_with(&work, "audit verify log", &[])
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap();
        while child.try_wait().unwrap().is_none() {
            let status =
                fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
            let kibibytes = status.lines().find_map(|line| {
                line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<f64>().ok()
            });
            peak = f64::max(peak, kibibytes.unwrap_or(0.0) * 1024.0 / 1e6);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        assert!(child.wait().unwrap().success());
    };
    let [ours, theirs] = medians(
        3,
        [&mut || timed(&mut verify), &mut || {
            timed(|| run(&mut command("sha256sum".as_ref(), &work, "log", &[])))
        }],
    );
    compare(
        "`audit verify` on a million records",
        ours,
        ("`sha256sum`", theirs),
        Target::AtMost(5.0),
        &[],
    );
    println!("| its peak memory | {peak:.1} MB | | | under 32 MB: {} | |", verdict(peak < 32.0));
}
