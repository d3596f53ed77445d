//! cofferdam beside its peers, with every default protection on. Arguments filter the rows.
//!
//! Contenders take turns within each round, so that a busy moment affects them alike.
#![allow(
    clippy::expect_used,
    clippy::panic,
    clippy::unwrap_used,
    reason = "a failed benchmark must stop"
)]

#[path = "../../tests/it/kubernetes/cluster.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod cluster;
mod contenders;
#[path = "../../tests/it/network/crowd.rs"]
mod crowd;
mod docker;
mod egress;
#[path = "../../tests/it/docker/host.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod engine;
mod everyday;
#[path = "../../tests/it/images/fixtures.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod fixtures;
mod footprint;
mod governed;
mod images;
mod kubernetes;
mod landlock;
mod layers;
mod mcp;
mod measure;
mod named;
mod python;
mod served;
#[path = "../../tests/it/servers.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod servers;
mod start;
#[path = "../../tests/it/support.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod support;
mod timeline;
mod vm;
mod work;

use std::fs;
use std::io::Read;
use std::process::Stdio;

use cofferdam::{Command, Event};
use contenders::Bench;
use measure::{Target, compare, medians, timed};

const CHURN: &str = "--churn";
const GIGABYTE: [&str; 5] = ["dd", "if=/dev/zero", "bs=1000000", "count=1000", "status=none"];

type Row = fn(&Bench);

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if arguments == [CHURN] {
        return churn();
    }
    if let [flag, work] = &arguments[..]
        && flag == start::FIRST
    {
        return start::first_in_this_process(work.as_ref());
    }
    let filters: Vec<_> = arguments.iter().filter(|argument| !argument.starts_with('-')).collect();
    let bench = Bench::new();
    println!(
        "| measure | cofferdam | compared with | ratio | target | others |\n|---|---|---|---|---|---|"
    );
    // Streaming goes before the large workspace, which would spoil its figure for memory.
    let rows: [(&str, Row); 42] = [
        ("start", start::all),
        ("live", live),
        ("mcp", mcp::call),
        ("python", python::all),
        ("stream", stream),
        ("download", egress::download),
        ("idle", footprint::idle),
        ("files", files),
        ("freeze", layers::first_start),
        ("refreeze", layers::later_start),
        ("snapshot", layers::snapshots),
        ("restart", layers::restart),
        ("steps", timeline::steps),
        ("history", timeline::long_history),
        ("commits", timeline::commits),
        ("save", work::save),
        ("apply", work::apply),
        ("patch", work::patch),
        ("named", named::exec),
        ("everyday", everyday::all),
        ("allow", named::allow),
        ("remotes", named::remotes),
        ("idle-named", named::idle),
        ("home", named::second_builds),
        ("presets", named::package_presets),
        ("decide", governed::decide),
        ("execs", governed::execs),
        ("build", governed::build),
        ("verify", governed::verify),
        ("request", egress::request),
        ("gateway", egress::start),
        ("connections", egress::connections),
        ("landlock-download", landlock::download),
        ("landlock-build", landlock::build),
        ("container", docker::start),
        ("contained", docker::live),
        ("image", images::all),
        ("dockerfile", images::dockerfile),
        ("serve", served::once),
        ("clients", served::many_clients),
        ("vm", vm::start),
        ("pod", kubernetes::start_and_live),
    ];
    for (name, row) in rows {
        if filters.is_empty() || filters.iter().any(|filter| *filter == name) {
            row(&bench);
        }
    }
}

fn bare_spawn() {
    let mut command = std::process::Command::new("true");
    command.env_remove("LD_LIBRARY_PATH").env("PATH", "/usr/bin");
    assert!(command.output().unwrap().status.success());
}

fn live(bench: &Bench) {
    let sandbox = bench.create(&bench.workspace("small", 2, 10));
    let [inside, bare] = medians(
        2000,
        [&mut || timed(|| bench.exec(&*sandbox, Command::new("true"))), &mut || timed(bare_spawn)],
    );
    compare("`true` in a live sandbox", inside, ("bare spawn", bare), Target::AtMost(1.5), &[]);
}

/// Runs inside each contender, and prints how long it took.
fn churn() {
    let names: Vec<_> = (0..5000).map(|number| format!("churn/{number}")).collect();
    let took = timed(|| {
        fs::create_dir("churn").unwrap();
        for name in names.iter() {
            fs::write(name, [b'x'; 1024]).unwrap();
        }
        for name in names.iter() {
            assert_eq!(fs::read(name).unwrap().len(), 1024);
        }
        for name in names.iter() {
            fs::remove_file(name).unwrap();
        }
        fs::remove_dir("churn").unwrap();
    });
    print!("{}", took.unwrap());
}

fn files(bench: &Bench) {
    let work = bench.workspace("churn", 2, 10);
    fs::copy(std::env::current_exe().unwrap(), work.join("bench")).unwrap();
    let argv = ["./bench", CHURN];
    let reported = |command: &mut std::process::Command| {
        String::from_utf8(command.output().unwrap().stdout).unwrap().parse().ok()
    };
    let [inside, bare, bubblewrap] = medians(
        15,
        [
            &mut || reported(&mut bench.cli(&work, &argv)),
            &mut || {
                reported(
                    std::process::Command::new(work.join("bench")).arg(CHURN).current_dir(&work),
                )
            },
            &mut || reported(&mut bench.bubblewrap(&work, &argv)),
        ],
    );
    // One round is enough, because sandlock takes a hundred times as long.
    let sandlock = bench.sandlock(&work, &argv).and_then(|mut peer| reported(&mut peer));
    let others = [("bubblewrap", bubblewrap), ("sandlock", sandlock)];
    compare(
        "write, read and delete 5,000 files",
        inside,
        ("bare", bare),
        Target::AtMost(1.5),
        &others,
    );
}

fn stream(bench: &Bench) {
    let sandbox = bench.create(&bench.workspace("small", 2, 10));
    let through_sandbox = async || {
        let mut child =
            sandbox.spawn(Command::new(GIGABYTE[0]).args(&GIGABYTE[1..])).await.unwrap();
        let mut total = 0;
        while let Event::Stdout(data) = child.next_event().await.unwrap() {
            total += data.len();
        }
        total
    };
    let through_pipe = || {
        let mut child = std::process::Command::new(GIGABYTE[0])
            .args(&GIGABYTE[1..])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut pipe = child.stdout.take().unwrap();
        let mut buffer = vec![0; 128 << 10];
        let mut total = 0;
        while let count @ 1.. = pipe.read(&mut buffer).unwrap() {
            total += count;
        }
        child.wait().map(|_| total).unwrap()
    };
    let [inside, bare] = medians(
        7,
        [
            &mut || timed(|| assert_eq!(bench.runtime.block_on(through_sandbox()), 1_000_000_000)),
            &mut || timed(|| assert_eq!(through_pipe(), 1_000_000_000)),
        ],
    );
    compare(
        "1 GB streamed from a command",
        inside,
        ("bare pipe", bare),
        Target::SpeedAtLeast(0.5),
        &[],
    );
    footprint::host_peak();
}
