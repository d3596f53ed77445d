//! Memory and processor time, read from `/proc`.

use std::fs;
use std::time::Duration;

use crate::contenders::Bench;
use crate::measure::verdict;

pub(crate) fn megabytes(file: &str, keys: &[&str]) -> f64 {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.lines().filter(|line| keys.iter().any(|key| line.starts_with(key)));
    lines
        .map(|line| line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6)
        .sum()
}

pub(crate) fn children(pid: &str) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let lists = threads.map(|thread| {
        fs::read_to_string(thread.unwrap().path().join("children")).unwrap_or_default()
    });
    lists.collect::<String>().split_whitespace().map(Into::into).collect()
}

pub(crate) fn host_peak() {
    let peak = megabytes("/proc/self/status", &["VmHWM:"]);
    println!(
        "| the host process's peak memory meanwhile | {peak:.1} MB | | | under 32 MB: {} | |",
        verdict(peak < 32.0)
    );
}

/// The supervisor and the guest, after one command. Pages that only they share count too.
pub(crate) fn idle(bench: &Bench) {
    let earlier = children("self");
    let sandbox = bench.create(&bench.workspace("small", 2, 10));
    bench.exec(&*sandbox, cofferdam::Command::new("true"));
    let mut processes: Vec<_> =
        children("self").into_iter().filter(|pid| !earlier.contains(pid)).collect();
    processes.extend(children(&processes[0]));
    assert_eq!(processes.len(), 2);

    report_idle(bench, "an idle sandbox", &processes, 2.0);
}

/// The processor time of all of a process's threads.
fn nanoseconds(pid: &str) -> u64 {
    let mut total = 0;
    for thread in fs::read_dir(format!("/proc/{pid}/task")).unwrap() {
        let statistics = fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap();
        total += statistics.split(' ').next().unwrap().parse::<u64>().unwrap();
    }
    total
}

/// Prints the private memory of these processes, and the processor time that they take while idle.
pub(crate) fn report_idle(bench: &Bench, name: &str, processes: &[String], most_megabytes: f64) {
    let pause = |seconds| {
        bench.runtime.block_on(async { tokio::time::sleep(Duration::from_secs(seconds)).await })
    };
    let processor_time = || processes.iter().map(|pid| nanoseconds(pid)).sum::<u64>();
    // Tokio's spare threads end after ten seconds, and take their times with them.
    pause(12);
    let before = processor_time();
    pause(3);
    let used = processor_time() - before;
    let memory: f64 = processes
        .iter()
        .map(|pid| megabytes(&format!("/proc/{pid}/status"), &["RssAnon:", "VmPTE:"]))
        .sum();
    let is_met = memory < most_megabytes && used == 0;
    println!(
        "| {name} | {memory:.2} MB, {used} ns of CPU in 3 s | | | under {most_megabytes} MB, no CPU: {} | |",
        verdict(is_met)
    );
}
