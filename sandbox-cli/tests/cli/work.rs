//! Saved work: `ls`, `diff`, `apply` and `rm`, and the ways in which a run can end.

use std::process::Child;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::backends::{IMAGE, with_docker};
use crate::hosts::is_root;
use crate::{Place, Ran};

const REPOSITORY: &str = "git init -q -b main; echo built > .gitignore; mkdir d; seq 30 > d/text; git add -A; git commit -qm first";
const STORE: &str = "~/.local/state/cofferdam";

fn ended(child: Child) -> Ran {
    child.wait_with_output().unwrap().into()
}

fn wait_until(mut holds: impl FnMut() -> bool) {
    let began = std::time::Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(120), "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn is_staging(place: &Place) -> bool {
    let mut entries = std::fs::read_dir(place.path("home/work")).unwrap().flatten();
    entries.any(|entry| entry.file_name().to_string_lossy().starts_with(".cofferdam-apply-"))
}

#[test]
fn work_is_listed_shown_applied_undone_and_removed() {
    let place = Place::new(REPOSITORY);
    place
        .sh(&format!("cofferdam run -q -- git status -s; ls -A {STORE}/work; stat -c %a {STORE}"))
        .prints("700\n");
    let script = "sed -i s/^2$/sandbox/ d/text; git commit -qam second; echo x | tee y built";
    place
        .sh(&format!("cofferdam run -- sh -c '{script}'"))
        .says("1 commit on main:")
        .says(" second\n")
        .says("saved; \"cofferdam apply ");
    let listed: serde_json::Value =
        serde_json::from_str(&place.sh("cofferdam ls --json").stdout).unwrap();
    let counts = ["files", "ignored", "commits"].map(|key| listed[0][key].as_u64());
    assert_eq!((counts, listed[0]["state"].as_str()), ([Some(2), Some(1), Some(1)], Some("saved")));
    let id = listed[0]["id"].as_str().unwrap();

    place
        .sh("cofferdam diff --stat | head -3")
        .prints("M d/text  +1 -1\nA y  +1 -0\n2 changes, +2 -1\n");
    place
        .sh("cd d; cofferdam diff -- text | grep '^[-+]'")
        .prints("--- a/d/text\n+++ b/d/text\n-2\n+sandbox\n");
    place.sh(&format!("cd /; cofferdam diff {} --ignored | grep -c ^diff", &id[..4])).prints("3\n");

    let look = "git status --short --ignored; git log --format=%s; grep '[a-z]' d/text";
    place
        .sh("sed -i s/^28$/user/ d/text; cofferdam apply")
        .expect(0)
        .says("merged with your own edits: d/text")
        .says("--ignored");
    place.sh(look).prints(" M d/text\n?? y\nsecond\nfirst\nsandbox\nuser\n");
    place.sh(&format!("cofferdam apply --undo; {look}")).prints(" M d/text\nfirst\nuser\n");
    place.sh("cofferdam apply --ignored -- built; ls").prints("built\nd\n");
    place.sh(&format!("cofferdam rm {id}; ls -A {STORE}/work; cofferdam ls --json")).prints("[]\n");
}

#[test]
fn a_mistaken_command_names_its_cause_and_changes_nothing() {
    let place = Place::new(REPOSITORY);
    place.sh("cofferdam apply").expect(125).says("none is saved for");
    place.sh("cofferdam run -- touch a built").expect(0);
    for (arguments, cause) in [
        ("apply zzz", "no saved work has the id \"zzz\""),
        ("rm ''", "empty"),
        ("rm ../..", "no saved work"),
        ("apply -- typo", "typo: the work has no change there"),
        ("diff -- built", "add --ignored"),
        ("apply -- ../a", "outside"),
        ("apply --undo", "left to undo"),
        ("apply --to ../missing", "missing"),
    ] {
        place.sh(&format!("cofferdam {arguments}")).expect(125).says(cause);
    }
    place.sh("ls; cofferdam apply; ls").prints("d\na\nd\n");
}

#[test]
fn ignored_files_are_in_an_apply_and_a_patch_only_if_they_are_asked_for() {
    let place = Place::new(REPOSITORY);
    let run = |flags: &str| {
        format!(
            "cofferdam run --apply --patch ../p {flags} -- touch a built; grep -c ^diff ../p; ls; rm -f a built"
        )
    };
    place.sh(&run("--ignored")).prints("2\na\nbuilt\nd\n");
    place.sh(&run("")).prints("1\na\nd\n").says("1 ignored file left out");
}

#[test]
fn a_patch_says_that_it_does_not_hold_commits() {
    let place = Place::new(REPOSITORY);
    let script =
        "git checkout -qb side; git commit -q --allow-empty -m aside; git checkout -q main";
    place
        .sh(&format!("cofferdam run -q --patch ../p -- sh -c '{script}'"))
        .says("does not hold commits; \"cofferdam apply ");
    place.sh("cofferdam apply; git log -1 --format=%s side").prints("aside\n");
}

#[test]
fn a_kill_of_the_application_or_of_its_supervisor_too_loses_nothing() {
    for (flags, directory) in [
        ("", "."),
        ("--tier landlock", "."),
        ("", "../tree"),
        ("--tier landlock", "../tree"),
        ("--mode rw", "../tree"),
    ] {
        for kills_supervisor in [false, true] {
            let place = Place::new(&format!("{REPOSITORY}; git worktree add -q ../tree"));
            let script = "echo x > y; git add y; git commit -qm second; echo; sleep 300";
            let mut child = place.started(&format!(
                "cd {directory}; exec cofferdam run {flags} -- sh -c '{script}'"
            ));
            if kills_supervisor {
                let supervisor = crate::faults::children(child.id())[0];
                kill_process(Pid::from_child(&child), Signal::STOP).unwrap();
                kill_process(Pid::from_raw(supervisor as i32).unwrap(), Signal::KILL).unwrap();
            }
            child.kill().unwrap();
            child.wait().unwrap();
            let look = "cat y; git status --short; git log -1 --format=%s";
            let script = format!(
                "cd {directory}; DOCKER_HOST=unix:///none cofferdam gc >&2; cofferdam apply; {look}"
            );
            place.sh(&script).prints("x\nsecond\n");
            place.wait_until_clean();
        }
    }
}

#[test]
fn a_kill_between_saving_and_clearing_away_leaves_nothing_for_good() {
    let place = Place::new("");
    let mut child =
        place.started("exec cofferdam run --tier landlock -- sh -c 'echo x > y; echo; sleep 300'");
    child.kill().unwrap();
    child.wait().unwrap();
    place.wait_until("test $(ls $TMPDIR/* | wc -l) = 2");
    // Putting the layer and its run back after the saving gives the state that such a kill leaves.
    let leftovers = format!("$TMPDIR/* {STORE}/work/*/run-*");
    place
        .sh(&format!("tar -cPf ../before {leftovers}; cofferdam ls; tar -xPf ../before"))
        .expect(0);
    place.sh("cofferdam apply; cat y; ls -A $TMPDIR").prints("x\n");
}

#[test]
fn a_kill_in_docker_keeps_the_last_checkpoint() {
    let Some(place) = with_docker("") else { return };
    let mut child = place.started(&format!(
        "exec cofferdam run --backend docker --image {IMAGE} -- sh -c 'echo x > y; echo; sleep 300'"
    ));
    wait_until(|| {
        std::thread::sleep(Duration::from_millis(500));
        let layer = format!("$(ls {STORE}/layers/*/files/y | awk -F/ '{{ print $(NF - 2) }}')");
        place.sh(&format!("grep -q -e {layer} {STORE}/work/*/state")).code == 0
    });
    child.kill().unwrap();
    child.wait().unwrap();
    place.sh("cofferdam apply; cat y").prints("x\n").says("this is the checkpoint of 2");
}

#[test]
fn a_ceilings_time_out_is_named_and_the_patch_is_written() {
    let place = Place::new("printf '[limits]\ntimeout = \"3s\"' > ../org.toml");
    let ran = place
        .sh("cofferdam run --ceiling ../org.toml --patch ../p -- sh -c 'echo w > w; sleep 10'");
    let ran = ran.expect(124).says("(3s), which the ceiling ../org.toml sets");
    assert!(!ran.stderr.contains("--timeout"), "{}", ran.stderr);
    place.sh("git apply ../p; cat w").prints("w\n");
}

#[test]
fn the_rules_and_the_log_of_a_run_hold_for_its_saved_work() {
    let place = Place::new(
        "for verdict in ask deny; do printf '[apply]\n%s = [\"y\"]' $verdict > ../$verdict.toml; done",
    );
    let run = |rules: &str| {
        place
            .sh(&format!("rm -f y; cofferdam run --apply {rules} -- touch y"))
            .expect(126)
            .says("\"cofferdam apply ")
    };
    run("--policy ../ask.toml --audit ../log");
    place.sh("cd ..; cd work; cofferdam apply; ls; cofferdam audit verify ../log >&2; grep -c '\"apply\".*\"success\"' ../log").prints("y\n1\n");
    run("--policy ../deny.toml");
    place.sh("cofferdam apply").expect(126).says("--overrule-policy");
    place.sh("ls; cofferdam apply --overrule-policy; ls").prints("y\n");
    run("--ceiling ../deny.toml");
    place.sh("cofferdam apply --overrule-policy").expect(126);
}

#[test]
fn output_that_cannot_be_written_costs_no_work() {
    let place = Place::new("mkfifo ../stalled");
    let command = "sh -c 'echo x > y; echo >&2; yes'";
    for script in [
        format!("cofferdam run -- {command} > /dev/full"),
        format!("cofferdam run --timeout 1s -- {command} 1<> ../stalled"),
        format!("timeout -s TERM --foreground 2 cofferdam run -- {command} 1<> ../stalled"),
    ] {
        place.sh(&script).says("\"cofferdam apply ");
        place.sh("cofferdam apply; cat y; rm y").prints("x\n");
    }
}

#[test]
fn a_directory_that_cannot_be_written_costs_no_work() {
    if is_root() {
        return;
    }
    let place = Place::new("mkdir d; echo old | tee a d/b");
    let child = place.started("exec cofferdam run --apply -- sh -c 'echo new | tee a d/b; cat'");
    place.sh("chmod 555 d");
    ended(child).expect(125).says("Permission denied").says("\"cofferdam apply ");
    place.sh("cat a; chmod 755 d; cofferdam apply; cat a d/b").prints("old\nnew\nnew\n");
}

#[test]
fn a_full_store_names_where_the_work_still_is() {
    if !is_root() {
        return;
    }
    let place = Place::new("mkdir ~/.local");
    let script = r#"mount -t tmpfs -o size=200k none ~/.local
        cofferdam run -- sh -c 'head -c 1M /dev/urandom > big' 2> ../said && exit 1
        test -s "$(sed -n 's/.*No space.*the work is still in \([^,]*\),.*/\1/p' ../said | head -1)/big"
        DOCKER_HOST=unix:///none cofferdam gc || :
        mount -o remount,size=9M ~/.local; cofferdam apply; wc -c < big"#;
    std::fs::write(place.path("script"), script).unwrap();
    place.sh("unshare --mount bash -e ../../script || cat ../said").prints("1048576\n");
    place.wait_until_clean();
}

#[test]
fn a_file_that_the_user_saves_during_a_large_apply_is_a_conflict() {
    let place = Place::new("for n in $(seq 3000); do echo old > $n; done");
    let mut child = place
        .started("exec cofferdam run --apply -- sh -c 'for n in *; do echo new > $n; done; echo'");
    wait_until(|| is_staging(&place) || child.try_wait().unwrap().is_some());
    std::fs::write(place.path("home/work/999"), "user\n").unwrap();
    ended(child).expect(125).says("conflict with changes on the host in 999\n");
    place.sh("cat 999; cat * | sort -u; ls -A | wc -l").prints("user\nold\nuser\n3000\n");
}

#[test]
fn a_signal_stops_a_large_apply_and_a_kill_is_undone_even_in_a_renamed_project() {
    let place = Place::new("for n in $(seq 3000); do echo old > $n; done");
    place.sh("cofferdam run -q -- sh -c 'rm 1*; for n in *; do echo new > $n; done'").expect(0);
    let look = "cat * | uniq -c; ls -A | wc -l";
    let before = place.sh(look).stdout;

    let child = place.started("echo; exec cofferdam apply");
    wait_until(|| is_staging(&place));
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    ended(child).expect(143).says("\"cofferdam apply ");
    place.sh(look).prints(&before);

    let mut child = place.started("echo; exec cofferdam apply");
    wait_until(|| !place.path("home/work/1999").exists());
    child.kill().unwrap();
    child.wait().unwrap();
    let script = format!(
        "cd ..; mv work renamed; DOCKER_HOST=unix:///none cofferdam gc >&2; cd renamed; {look}"
    );
    place.sh(&script).prints(&before).says("the remains of an apply in");
}
