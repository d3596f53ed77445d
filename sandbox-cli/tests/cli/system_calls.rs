//! Counts of system calls, which unlike times are stable enough to fail on.

use crate::http::{Server, of_type};
use crate::{Place, is_installed};

/// Their calls are not ours.
const OTHER_PROGRAMS: [&str; 5] = ["<bash>", "<curl>", "<git>", "<sh>", "<true>"];
/// How often a process waits depends on the scheduler, and `/etc` on the machine's packages.
const UNSTABLE: [&str; 6] =
    [" futex(", " epoll_wait(", " ppoll(", " sched_yield(", "EAGAIN", "/etc"];

const ROUNDS: usize = 3;
const REPEATS: usize = 20;

/// The fewest calls that our processes have made for a script. The first round also fills the caches.
fn calls_of(place: &Place, script: &str) -> usize {
    // The loader would search each directory of Cargo's library path. A start would search the build directory
    // for secrets if that were on `PATH`.
    let script = script.replace("cofferdam ", "$PROGRAM ");
    let trace = "env -u LD_LIBRARY_PATH PROGRAM=$(command -v cofferdam) PATH=/usr/bin:/bin strace -f -qq --decode-pids=comm -e status=successful,failed -e signal=none";
    let count = |_| {
        place.sh(&format!("{trace} -o ../calls bash -ec '{script}'")).expect(0);
        let calls = std::fs::read_to_string(place.path("home/calls")).unwrap();
        let is_counted = |call: &&str| {
            let process = call.split(' ').next().unwrap();
            let is_ours = !OTHER_PROGRAMS.iter().any(|name| process.ends_with(name));
            is_ours && !UNSTABLE.iter().any(|part| call.contains(part))
        };
        calls.lines().filter(is_counted).count()
    };
    (0..ROUNDS).map(count).min().unwrap()
}

/// The calls that each repeat adds, where the script repeats something `COUNT` times.
fn calls_of_each(place: &Place, script: &str) -> usize {
    let with = |count: usize| calls_of(place, &script.replace("COUNT", &count.to_string()));
    (with(1 + REPEATS) - with(1)) / REPEATS
}

/// A count that has fallen must be recorded too, or it could rise again unseen.
#[track_caller]
fn assert_near(counted: usize, recorded: usize) {
    assert!(counted * 10 < recorded * 11, "{counted} calls, where there were {recorded}");
    assert!(counted * 4 > recorded * 3, "only {counted} calls; record that in place of {recorded}");
}

#[test]
fn of_a_start() {
    if is_installed("strace") {
        let place = Place::new("echo one > a.txt");
        assert_near(calls_of(&place, "cofferdam run -- true"), 1610);
    }
}

#[test]
fn of_a_command() {
    if is_installed("strace") {
        let script = "cofferdam create box; for _ in {1..COUNT}; do cofferdam exec box -- true; done; cofferdam rm box";
        assert_near(calls_of_each(&Place::new(""), script), 304);
    }
}

#[test]
fn of_an_inspected_request() {
    if is_installed("strace") {
        let place = Place::new("");
        let (server, variables) =
            Server::hosted(&place, &["api.example.test"], |_| of_type("text/plain", "yes"));
        let script = format!(
            "{variables} cofferdam run --allow \"GET api.example.test/**\" -- curl -fsS \"https://api.example.test/[1-COUNT]\""
        );
        assert_near(calls_of_each(&place, &script), 56);
        assert_eq!(server.requests().len(), ROUNDS * (REPEATS + 2));
    }
}
