//! Named sandboxes.

use std::io::Write;
use std::os::unix::net::UnixStream;

use rustix::process::{Pid, Signal, kill_process};

use crate::Place;
use crate::backends::{IMAGE, with_docker};
use crate::http::{Server, of_type};

pub(crate) const REPOSITORY: &str = "git init -q -b main; seq 30 > text; echo old > other; echo build > .gitignore; git add -A; git commit -qm first";
const ASK: &str = "echo 'commands.ask = [\"uname\"]' > ../ask.toml";
const DIRECTORY: &str = "home/.local/state/cofferdam/sandboxes/dev";

/// The process that serves the sandbox `dev`, if one does.
pub(crate) fn supervisor(place: &Place) -> Option<Pid> {
    let socket = UnixStream::connect(place.path(DIRECTORY).join("socket")).ok()?;
    Some(rustix::net::sockopt::socket_peercred(&socket).ok()?.pid)
}

fn signal_supervisor(place: &Place, signal: Signal) {
    kill_process(supervisor(place).unwrap(), signal).unwrap();
}

fn check_life_cycle(place: &Place, options: &str) {
    place.sh(&format!("cofferdam create dev {options}")).expect(0);
    let exec = |script: &str| place.sh(&format!("cofferdam exec dev -- sh -ec '{script}'"));
    exec("sed -i s/^2$/sandbox/ text; git commit -qam second; echo new > other; mkdir build; echo b > build/b; echo h > ~/h").expect(0);
    place
        .sh("echo piped | cofferdam exec dev --workdir build -- sh -c 'cat - b; exit 3'")
        .expect(3)
        .prints("piped\nb\n");
    place.sh("cofferdam diff --stat").shows("M other").shows("1 commit on main");

    place.sh("cofferdam stop dev; sed -i s/^28$/user/ text; echo mine > added").expect(0);
    exec("true").expect(125).says("cofferdam start dev");
    place.sh("cofferdam diff dev -- other").shows("+new");
    place.sh("cofferdam start dev").expect(0).says("has moved on");
    exec("git log -1 --format=%s; cat other build/b ~/h; ls")
        .prints("second\nnew\nb\nh\nbuild\nother\ntext\n");
    place.sh("cofferdam ls | grep ^dev").shows("2 files, 1 commit, 1 ignored file");
    place.sh("cofferdam sync dev").expect(0).says("synced 2 files: added, text");
    exec("cat added").prints("mine\n");
    place.sh("cofferdam sync dev").expect(0).says("nothing new");

    place
        .sh("cofferdam apply dev; grep '[a-z]' text other -h")
        .expect(0)
        .prints("sandbox\nuser\nnew\n");
    exec("echo newer > later").expect(0);
    place.sh("cofferdam diff dev --stat").prints("A later  +1 -0\n1 change, +1 -0\n");
    place.sh("cofferdam rm dev; cofferdam ls --json | grep -c '\"name\"'; ls -A ~/.local/state/cofferdam/sandbox-homes | grep dev").prints("0\n").says("its work stays saved");
    place.sh("cofferdam apply; cat later").prints("newer\n");
}

#[test]
fn a_sandbox_is_stopped_started_and_applied_while_it_runs() {
    check_life_cycle(&Place::new(REPOSITORY), "");
}

#[test]
fn the_same_holds_in_docker() {
    let Some(place) = with_docker(REPOSITORY) else { return };
    check_life_cycle(&place, &format!("--backend docker --image {IMAGE}"));
}

#[test]
#[ignore = "it needs the options of a cluster or a machine in COFFERDAM_BACKEND_OPTIONS"]
fn the_same_holds_on_another_backend() {
    check_life_cycle(&Place::new(REPOSITORY), &std::env::var("COFFERDAM_BACKEND_OPTIONS").unwrap());
}

#[test]
fn a_killed_supervisor_leaves_a_stopped_sandbox_with_its_work() {
    let place = Place::new(&format!("{REPOSITORY}; cofferdam create dev"));
    for round in 1..=3 {
        place
            .sh(&format!(
                "cofferdam exec dev -- sh -c 'echo {round} >> other; git commit -qam {round}'"
            ))
            .expect(0);
        signal_supervisor(&place, Signal::KILL);
        place.wait_until("cofferdam ls | grep '^dev *stopped'");
        place.sh("cofferdam diff dev").shows(&format!("+{round}"));
        place.sh("cofferdam start dev").expect(0);
    }
    place.sh("cofferdam stop dev; cofferdam apply dev; cat other; git log --format=%s; git status -s").prints("old\n1\n2\n3\n3\n2\n1\nfirst\n");
}

#[test]
fn an_apply_to_a_running_sandbox_can_be_undone_and_made_again() {
    let place = Place::new(&format!("{REPOSITORY}; cofferdam create dev"));
    place.sh("cofferdam exec dev -- sh -c 'echo new > other; git commit -qam second'; cofferdam apply").expect(0);
    let state = "cat other; git log -1 --format=%s; git status -s";
    let undone = place.sh(&format!("cofferdam apply --undo; {state}")).prints("old\nfirst\n");
    place.sh("cofferdam apply dev --undo").expect(125).says("no apply is left");
    let again = undone.stderr.split('"').nth(1).unwrap();
    place
        .sh(&format!("cofferdam stop dev; cofferdam start dev; {again}; {state}"))
        .prints("new\nsecond\n");
    place.sh(&format!("cofferdam apply dev --undo; {state}")).prints("old\nfirst\n");
}

#[test]
fn a_diff_and_an_apply_copy_ignored_files_only_if_they_are_asked_for() {
    let place = Place::new(REPOSITORY);
    let edit =
        "echo new > other; mkdir build; for n in $(seq 50); do echo $n > build/part-$n; done";
    let copies = "find ~/.local/state/cofferdam/layers -name \"part-*\" | wc -l";
    place.sh(&format!("cofferdam create dev; cofferdam exec dev -- sh -ec '{edit}'")).expect(0);
    place.sh("cofferdam diff dev").shows("+new").says("50 ignored files not shown");
    place.sh(&format!("cofferdam apply dev >&2; cat other; {copies}")).prints("new\n0\n");
    place.sh("cofferdam diff dev --ignored").shows("+50");
    place.sh(copies).prints("50\n");
    place.sh("cofferdam apply dev --ignored >&2; cat build/part-7").prints("7\n");
}

#[test]
fn background_processes_have_logs_and_can_be_attached_to() {
    let place = Place::new("cofferdam create dev");
    let script = "echo early; until test -e /tmp/go; do sleep 0.05; done; echo late; exit 4";
    place.sh(&format!("cofferdam exec dev --detach -- sh -c '{script}'")).prints("1\n");
    place.wait_until("cofferdam logs dev | grep early");
    place.sh("cofferdam ls --json").shows("\"state\": \"running\"").shows("\"approvals\": 0");
    place.sh("cofferdam attach dev & sleep 0.5; kill -HUP $!; wait $!").expect(0).says("detached");
    place
        .sh("cofferdam exec dev -- touch /tmp/go; cofferdam attach dev 1")
        .expect(4)
        .prints("early\nlate\n");
    place.sh("cofferdam logs dev").says("process 1 (exit code 4)");
    place.sh("cofferdam attach dev").expect(125).says("there is none to attach to");
}

#[test]
fn a_request_waits_until_somebody_answers_it_with_approve() {
    let place =
        Place::new(&format!("{ASK}; cofferdam create dev --policy ../ask.toml --audit ../log"));
    for (number, answer, code) in [(1, "no", 126), (2, "always", 0)] {
        let waiting = place.started("echo; cofferdam exec dev -- uname");
        place.wait_until("cofferdam ls | grep '1 waiting'");
        place.sh("cofferdam approve").shows(&format!("dev {number}")).shows("uname");
        place.sh(&format!("cofferdam approve dev --{answer} {number}")).expect(0);
        crate::Ran::from(waiting.wait_with_output().unwrap()).expect(code);
        place
            .sh(&format!("cofferdam approve dev --yes {number}"))
            .expect(125)
            .says("answered or withdrawn");
    }
    place
        .sh("cofferdam exec dev -- uname; cofferdam approve")
        .prints("Linux\n")
        .says("nothing is waiting");
    place.sh("cofferdam stop dev; cofferdam audit verify ../log; grep -c 'with cofferdam approve' ../log").expect(0);
}

#[test]
fn requests_can_go_to_a_webhook_or_to_slack() {
    let service = Server::start(|request| {
        let id = serde_json::from_str::<serde_json::Value>(&request.body).unwrap_or_default()["id"]
            .clone();
        let answer = r#"{"answer":"once","by":"the service"}"#;
        let signed = format!("answer.{}.{answer}", id.as_str().unwrap_or_default());
        let sign = format!(
            "printf %s '{signed}' | openssl dgst -r -sha256 -hmac sixteen-bytes-long | head -c 64"
        );
        (format!("cofferdam-signature: v1={}", Place::new("").sh(&sign).stdout), answer.into())
    });
    let place = Place::new(ASK);
    let create = format!(
        "cofferdam create dev --policy ../ask.toml --webhook http://127.0.0.1:{}",
        service.port
    );
    place.sh(&create).expect(125).says("COFFERDAM_WEBHOOK_SECRET");
    place
        .sh(&format!(
            "COFFERDAM_WEBHOOK_SECRET=sixteen-bytes-long {create}; cofferdam exec dev -- uname"
        ))
        .prints("Linux\n");
    place.sh("cofferdam approve dev").expect(125).says("a webhook");
    place.sh("cofferdam stop dev; COFFERDAM_WEBHOOK_SECRET=another-long-secret cofferdam start dev; cofferdam exec dev -- uname").expect(126);

    let slack =
        Server::start(|_| of_type("application/json", r#"{"ok":false,"error":"invalid_auth"}"#));
    let variables = format!(
        "SLACK_BOT_TOKEN=xoxb-1 SLACK_APP_TOKEN=xapp-1 SLACK_API_URL=http://127.0.0.1:{}",
        slack.port
    );
    let run = "cofferdam run --policy ../ask.toml --slack-channel C1 --slack-approver U1 -- uname";
    place.sh(&format!("{variables} {run}")).expect(126).says("invalid_auth");
    assert!(slack.requests()[0].head.contains("bearer xapp-1"));
}

#[test]
fn a_mistake_is_named_with_its_fix_and_leaves_nothing() {
    let place = Place::new("cofferdam create dev");
    let taken = Server::start(|_| of_type("text/plain", ""));
    for (command, fix) in [
        ("create dev", "cofferdam rm dev"),
        ("create ../up", "letters, digits"),
        ("exec absent -- true", "cofferdam create absent"),
        ("create new --apply", "unexpected argument '--apply'"),
        ("create new -e API_TOKEN=hush", "write -e API_TOKEN"),
        ("create new --policy absent", "is no preset or file"),
        (&format!("create new -p {}:80", taken.port), "publish HOST-PORT:80 with another port"),
        ("mcp dev --allow a.test", "cannot be used with"),
        ("run --read ~/.local/state/cofferdam/sandboxes/dev -- true", "keep the two apart"),
    ] {
        place.sh(&format!("cofferdam {command}")).expect(125).says(fix);
    }
    place
        .sh("cd ~/.local/state/cofferdam; ls sandboxes; stat -c %a sandboxes sandboxes/dev/socket")
        .prints("dev\n700\n600\n");
    place.sh("cofferdam exec dev -- test -e ~/.local/state/cofferdam/sandboxes").expect(1);
}

#[test]
fn a_client_that_says_nothing_or_a_supervisor_that_is_suspended_stalls_nobody_else() {
    let place = Place::new("cofferdam create dev; cofferdam create other");
    let mut silent = UnixStream::connect(place.path(DIRECTORY).join("socket")).unwrap();
    silent.write_all(b"cofferdam rem").unwrap();
    place.sh("cofferdam exec dev -- echo served").prints("served\n");
    signal_supervisor(&place, Signal::STOP);
    let listed = place.sh("cofferdam ls | awk '{ print $1, $2 }'");
    signal_supervisor(&place, Signal::CONT);
    listed.prints("SANDBOX STATE\ndev busy\nother running\n");
}

#[test]
fn a_start_reads_the_ceiling_and_looks_for_secrets_anew_and_a_time_limit_keeps_the_work() {
    let place = Place::new(
        "echo version = 1 > ../ceiling.toml; cofferdam create dev --ceiling ../ceiling.toml; cofferdam exec dev -- touch made",
    );
    place.sh("cofferdam stop dev; echo HUSH > .env; printf 'limits.timeout = \"4s\"' > ../ceiling.toml; cofferdam start dev").says(".env");
    place.sh("cofferdam exec dev -- sh -c 'cat .env; touch more; sleep 60'").expect(124).prints("");
    place.wait_until("cofferdam logs dev | grep 'time limit'");
    place.sh("cofferdam apply dev; ls").prints("made\nmore\n");
}

#[test]
fn version_1_of_a_sandboxs_record_starts_and_a_later_one_is_left_alone() {
    let place = Place::new(
        "mkdir -p ~/.local/state/cofferdam; mkdir -m 700 ~/.local/state/cofferdam/sandboxes{,/kept}",
    );
    let file = place.path("home/.local/state/cofferdam/sandboxes/kept/sandbox.json");
    let sample = include_str!("../../../tests/it/samples/sandbox-v1.json");
    let sample = sample.replace("/project", place.path("home/work").to_str().unwrap());
    std::fs::write(&file, sample.replace("\"version\": 1", "\"version\": 3")).unwrap();
    place
        .sh("cofferdam ls; cofferdam start kept")
        .expect(125)
        .shows("unreadable")
        .says("use a newer cofferdam");
    std::fs::write(&file, sample).unwrap();
    place.sh("cofferdam start kept; cofferdam exec kept -- printenv WORD").prints("stored\n");
}

#[test]
fn a_large_store_is_named_with_the_command_and_gives_up_nothing() {
    const FILL: &str = "sh -c 'mkdir build; truncate -s 6G build/sparse; touch made'";
    let place = Place::new(&format!(
        "{REPOSITORY}; cofferdam create dev; cofferdam exec dev -- {FILL}; cofferdam stop dev"
    ));
    assert!(!place.sh("cofferdam ls").stderr.contains("GiB"));
    place
        .sh(&format!("cofferdam run -- {FILL}"))
        .says("takes about 12 GiB")
        .says("cofferdam rm ID");
    place.sh("cofferdam run -- touch other; cofferdam ls | grep -c '1 ignored'").prints("2\n");
}

#[test]
fn an_undo_never_reaches_the_work_of_an_earlier_sandbox_of_the_same_name() {
    let place = Place::new(
        "cofferdam create dev; cofferdam exec dev -- touch applied; cofferdam apply dev; cofferdam rm dev
        mkdir ../other; cd ../other; cofferdam create dev",
    );
    place.sh("cofferdam apply dev --undo").expect(125).says("no apply is left");
    place.sh("ls; cofferdam apply --undo; ls").prints("applied\n");
}

#[test]
fn a_sandbox_that_did_nothing_leaves_nothing_and_still_holds_still() {
    let place = Place::new("echo old > a; cofferdam create dev; cofferdam stop dev; echo new > a");
    place.sh("cofferdam start dev; cofferdam exec dev -- cat a; cofferdam rm dev; cofferdam ls --json").prints("old\n[]\n");
}

#[test]
fn a_stop_keeps_a_file_of_roots_that_holds_a_secret() {
    let Some(place) = crate::images::with_image() else { return };
    let script = "export PGPASSWORD=postgres; cofferdam create dev --backend process --image small --root --at /workspace -e PGPASSWORD
        cofferdam exec dev --user root -- sh -c 'echo postgres > /conf'
        cofferdam stop dev; cofferdam start dev; cofferdam exec dev -- cat /conf";
    place.sh(script).prints("postgres\n");
}

#[test]
fn a_save_on_the_host_wakes_a_watcher_inside_and_the_watch_ends_with_the_sandbox() {
    let place = Place::new("echo old > a; cofferdam create dev");
    let watch = place.started("echo; exec cofferdam sync dev --watch");
    let wait = "import ctypes, os; libc = ctypes.CDLL(None); events = libc.inotify_init()
libc.inotify_add_watch(events, b\".\", 0x80); print(flush=True); os.read(events, 999); print(open(\"a\").read(), end=\"\")";
    let watcher = place.started(&format!("exec cofferdam exec dev -- python3 -c '{wait}'"));
    place.sh("echo new > ../draft; mv ../draft a");
    crate::Ran::from(watcher.wait_with_output().unwrap()).prints("new\n");
    place.sh("cofferdam stop dev").expect(0);
    crate::Ran::from(watch.wait_with_output().unwrap())
        .expect(0)
        .says("synced 1 file: a")
        .says("dev has stopped");
}
