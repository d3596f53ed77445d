//! Memory and processor time, read from `/proc`.

use std::fs;
use std::time::Duration;

use crate::contenders::Bench;
use crate::measure::verdict;

fn megabytes(file: &str, keys: &[&str]) -> f64 {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.lines().filter(|line| keys.iter().any(|key| line.starts_with(key)));
    lines
        .map(|line| line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6)
        .sum()
}

fn children(pid: &str) -> Vec<String> {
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

    let nanoseconds = |pid: &String| {
        fs::read_to_string(format!("/proc/{pid}/schedstat"))
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    let pause = |seconds| {
        bench.runtime.block_on(async { tokio::time::sleep(Duration::from_secs(seconds)).await })
    };
    pause(1);
    let before: u64 = processes.iter().map(nanoseconds).sum();
    pause(3);
    let used = processes.iter().map(nanoseconds).sum::<u64>() - before;
    let memory: f64 = processes
        .iter()
        .map(|pid| megabytes(&format!("/proc/{pid}/status"), &["RssAnon:", "VmPTE:"]))
        .sum();
    let is_met = memory < 2.0 && used == 0;
    println!(
        "| an idle sandbox | {memory:.2} MB, {used} ns of CPU in 3 s | | | under 2 MB, no CPU: {} | |",
        verdict(is_met)
    );
}
