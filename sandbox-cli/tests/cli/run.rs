//! Statuses, streams, signals and changes.

use rustix::process::{Pid, Signal, kill_process};

use crate::Place;

#[test]
fn the_exit_status_tells_what_happened() {
    let place = Place::new("touch plain");
    for (arguments, code, message) in [
        ("-- true", 0, ""),
        ("-- sh -c 'exit 124'", 124, ""),
        ("-- sh -c 'kill -9 $$'", 137, ""),
        ("--timeout 100ms -- sleep 60", 124, "time limit (100ms); --timeout"),
        (
            "--disk 1m -- sh -c 'exec head -c 9M /dev/zero > /tmp/a'",
            153,
            "disk limit (1 MiB); --disk",
        ),
        ("-- ./plain", 126, "cannot run ./plain"),
        ("-- no-such", 127, "cannot find no-such"),
    ] {
        let ran =
            place.sh(&format!("cofferdam run {arguments}")).expect(code).prints("").says(message);
        assert_eq!(ran.stderr.is_empty(), message.is_empty());
    }
}

#[test]
fn bad_usage_is_125_names_its_cause_and_runs_nothing() {
    let place = Place::new("");
    for (arguments, cause) in [
        ("--memory 4", "no unit"),
        ("--memory 0g", "memory limit"),
        ("--cpus -1", "CPU limit"),
        ("--processes 0", "process limit"),
        ("--timeout 0s", "time-out"),
        ("--disk 9999999T", "disk limit"),
        ("--mode none", "--mode"),
        ("--unknown", "--unknown"),
        ("--waive walls", "filesystem, network"),
        ("--require-kernel disk", "monitored"),
        ("-e NAME", "KEY=VALUE"),
        ("--workspace missing", "missing"),
        ("--workspace ~", "home directory"),
        ("--workspace ~/..", "home directory"),
        ("--read ~", "home directory"),
        ("--mode rw --apply", "--mode cow"),
        ("--patch missing/a.patch", "missing/a.patch"),
        ("--patch ../x --audit ../work/../x", "the same file"),
        ("--discard --apply", "--discard"),
        ("--read ~/.local", "saved work"),
        ("--discard --workspace ~/.local/state", "saved work"),
    ] {
        place
            .sh(&format!("cofferdam run {arguments} -- echo ran"))
            .expect(125)
            .prints("")
            .says(cause);
    }
    place.sh("cofferdam run").expect(125).says("PROGRAM");
    place.wait_until_clean();
}

#[test]
fn streams_pass_through_untouched() {
    let place = Place::new("head -c 20M /dev/urandom > ../data");
    place.sh("cofferdam run -- cat < ../data | cmp - ../data").expect(0);
    place.sh("cofferdam run -- sh -c 'echo out; echo err >&2' <&-").prints("out\n").says("err\n");
    place.sh("cofferdam run -- yes | head -1; echo ${PIPESTATUS[0]}").prints("y\n141\n");
    place.sh("cofferdam run -- echo lost > /dev/full").expect(125).says("No space");
}

#[test]
fn nothing_of_the_caller_is_inherited() {
    let place = Place::new("mkdir ~/.ssh; echo HUSH | tee ~/.ssh/id_ed25519 .env");
    let look = "echo ${TOKEN-unset} $GIVEN; ls /proc/self/fd | wc -l; cat $1/.ssh/id_ed25519 .env; grep SigIgn /proc/self/status";
    let script = format!(
        "trap '' HUP; TOKEN=HUSH cofferdam run -e GIVEN=a=b -- sh -c '{look}' sh ~ 7< .env"
    );
    place
        .sh(&script)
        .prints("unset a=b\n4\nSigIgn:\t0000000000000000\n")
        .says("secrets hidden: .env");
    place
        .sh("cofferdam run --reveal .env --read ~/.ssh -- cat .env ~/.ssh/id_ed25519")
        .prints("HUSH\nHUSH\n");
}

#[test]
fn changes_are_listed_and_then_discarded_saved_or_applied() {
    let place = Place::new("echo old > a");
    let edit = r#"-- sh -c 'echo new > a; touch "$(printf "\033[2J")"; mkdir out; cd out; touch $(seq 30)'"#;
    let listed = "32 changes:\n  A \\x1b[2J\n  M a\n  A out/ (30 files)\n";
    place
        .sh(&format!("cofferdam run --discard {edit}; cat *; ls -A ~/.local/state/cofferdam/work"))
        .prints("old\n")
        .says(listed)
        .says("discarded");
    let quiet = place.sh(&format!(
        "cofferdam run --quiet --patch ../a.patch {edit}; cat *; git apply --check ../a.patch"
    ));
    assert_eq!(quiet.expect(0).prints("old\n").stderr, "");
    place
        .sh(&format!("cofferdam run --apply {edit}; cat a; ls out | wc -l"))
        .prints("new\n30\n")
        .says("applied");
    place.sh("cofferdam run --mode ro -- touch b").expect(1);
    place.sh("cofferdam run --mode rw -- touch b; ls b").expect(0).says("A b\n");
}

#[test]
fn a_conflict_changes_nothing_and_names_the_saved_work() {
    let place = Place::new("echo old > a");
    let child = place.started("exec cofferdam run --apply -- sh -c 'echo sandbox | tee a b; cat'");
    place.sh("echo user > a");
    let output = child.wait_with_output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.code() == Some(125)
            && message.contains("conflict with changes on the host in a\n"),
        "{message}"
    );
    assert!(message.contains("\"cofferdam apply "), "{message}");
    place.sh("cat *; echo old > a; cofferdam apply; cat *").prints("user\nsandbox\nsandbox\n");
}

#[test]
fn a_signal_is_passed_on_and_being_killed_leaves_nothing() {
    let place = Place::new("");
    for (signal, code) in [(Signal::TERM, Some(7)), (Signal::INT, Some(130)), (Signal::KILL, None)]
    {
        let mut child = place.started(
            "exec cofferdam run -- sh -c 'trap \"exit 7\" TERM; touch a; echo; sleep 300 & wait'",
        );
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().code(), code);
        place.wait_until_clean();
        place.sh("ls -A").prints("");
    }
}
