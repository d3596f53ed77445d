//! `history`, `rewind`, `revert` and `fork`.

use serde_json::{Value, json};

use crate::agents::{KEY, message_events, path_with_agents};
use crate::governance::{BROWSER, path_to};
use crate::http::{Server, of_type};
use crate::{Place, REPOSITORY};

const TIMELINE: &str = "$(echo ~/.local/state/cofferdam/work/*/timeline)";

fn after(options: &str, scripts: &[&str]) -> Place {
    let place = Place::new(&format!("{REPOSITORY}; cofferdam create dev {options}"));
    for script in scripts {
        place
            .shell("cofferdam exec dev -- sh -c \"$SCRIPT\"")
            .env("SCRIPT", script)
            .output()
            .unwrap();
    }
    place
}

fn steps(place: &Place, work: &str) -> Vec<Value> {
    serde_json::from_str(&place.sh(&format!("cofferdam history {work} --json")).expect(0).stdout)
        .unwrap()
}

#[test]
fn the_commands_work_alike_on_a_running_and_a_stopped_sandbox() {
    for stop in ["", "cofferdam stop dev;"] {
        let place =
            after("", &["echo 1 > n", "cat n", "mkdir d; echo 2 | tee n d/g; exit 3", "rm a.txt"]);
        let second = "2     mkdir d; echo 2 | tee n d/g; exit 3  (exit 3)\n        A d/g\n";
        let all = format!(
            "1     echo 1 > n  (exit 0)\n        A n\n{second}        M n\n3     rm a.txt  (exit 0)\n        D a.txt\n"
        );
        place.sh(&format!("{stop} cofferdam history")).prints(&all);
        place.sh("mkdir d; cd d; cofferdam history dev -- g").prints(second);
        place.sh("cofferdam diff dev --step 2 --stat -- n").shows("M n  +1 -1");

        place
            .sh("cofferdam revert dev 3")
            .expect(0)
            .says("\"cofferdam rewind dev 3\" takes that back");
        place.sh("cofferdam revert dev 1").expect(125).says("conflict with later changes in n");
        place.sh("cofferdam rewind 1").expect(0).shows("D d/g");
        place.sh("cofferdam rewind dev 1").expect(0).says("already");
        place.sh("cofferdam rewind dev 9").expect(125).says("the newest is 5");
        place.sh("cofferdam fork dev dev").expect(125).says("already");
        place.sh("cofferdam fork dev other --step 3 -e MARK=fork; cofferdam start dev").expect(0);
        place
            .sh("cofferdam exec other -- sh -c 'echo $MARK *'; cofferdam exec dev -- cat n a.txt")
            .prints("fork d n\n1\none\n");
    }
}

#[test]
fn a_fork_has_the_rules_of_its_parent_and_what_that_hides() {
    let place = Place::new(
        "echo HUSH > private; cofferdam create dev --hide private --allow a.test -p 0:80; cofferdam deny dev b.test",
    );
    place.sh("cofferdam fork dev other; cofferdam inspect other").shows("a.test").shows("b.test");
    let run = "cofferdam rm dev other; cofferdam run --hide private -- touch made";
    let id = "$(cofferdam ls --json | grep -o '[0-9a-f]\\{16\\}' | head -1)";
    place
        .sh(&format!(
            "{run}; cofferdam fork {id} third; cofferdam sync third; cofferdam exec third -- ls"
        ))
        .prints("made\n");
    place.sh("grep -rl HUSH ~/.local").prints("");
}

#[test]
fn steps_hold_no_secret_and_survive_a_kill() {
    let place = Place::new(
        "echo TOKEN=HUSH-1234 > .env; API_TOKEN=hushed-word cofferdam create dev --reveal .env -e API_TOKEN",
    );
    place.sh("cofferdam exec dev -- sh -c 'touch a # hushed-word'; cofferdam exec dev -- sh -c 'echo >> .env; touch b'").expect(0);
    place.sh("cofferdam history dev").shows("touch a # [redacted]").shows("A b");
    place.sh(&format!("grep -rli hush {TIMELINE}")).prints("");

    let registry =
        cofferdam::remote::Registry::open(place.path("home/.local/state/cofferdam/sandboxes"))
            .unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let supervisor = runtime.block_on(registry.server_process("dev")).unwrap();
    place.sh("cofferdam exec dev --detach -- sh -c 'touch c; sleep 60'").expect(0);
    place.wait_until("cofferdam diff dev --stat | grep 'A c'");
    place.sh(&format!("kill -9 {supervisor}")).expect(0);
    place.wait_until("cofferdam history dev -- c | grep 'what the sandbox did last'");
    assert_eq!(steps(&place, "dev").len(), 3);
}

#[test]
fn past_the_budget_old_steps_are_merged_and_the_base_and_the_newest_stay() {
    let scripts: Vec<_> = (1..=12)
        .map(|number| format!("yes {number} | head -c 100000 > big; touch {number}"))
        .collect();
    let place = after("--step-budget 500KB", &scripts.iter().map(|it| &**it).collect::<Vec<_>>());
    let all = steps(&place, "dev");
    let oldest = all[0]["step"].as_u64().unwrap();
    assert!(all[0]["first"] == 1 && (7..11).contains(&oldest), "{all:?}");
    assert_eq!(all[0]["files"].as_array().unwrap().len() as u64, oldest + 1);
    let size: u64 =
        place.sh(&format!("du -sk {TIMELINE} | cut -f1")).stdout.trim().parse().unwrap();
    assert!(size < 700, "{size}");

    place.sh("cofferdam rewind dev 2").expect(125).says(&format!("merged into step {oldest}"));
    let look = "cofferdam exec dev -- head -1 big";
    place.sh(&format!("cofferdam stop dev; cofferdam start dev; cofferdam rewind dev {oldest} > /dev/null; {look}")).prints(&format!("{oldest}\n"));
    place.sh(&format!("cofferdam rewind dev 12 > /dev/null; {look}")).prints("12\n");
    place.sh("cofferdam rewind dev 0 > /dev/null; cofferdam exec dev -- ls").prints("a.txt\n");
}

#[test]
fn a_step_that_cannot_be_made_is_reported_and_stops_no_command() {
    let place = after("--audit ../log", &["touch a"]);
    place.sh(&format!("cofferdam history dev; mkdir {TIMELINE}/2")).expect(0);
    place.sh("cofferdam exec dev -- touch b; cofferdam exec dev -- touch c").expect(0);
    place.sh("cofferdam history dev").says("the newest changes are in no step yet");
    place.sh("cofferdam audit show ../log --event step").shows("failure");
    place.sh("cofferdam rewind dev 0").expect(125);
    let mended = place.sh(&format!("rmdir {TIMELINE}/2; cofferdam history dev -- b c"));
    assert_eq!(mended.shows("touch b").shows("touch c").stderr, "");
    assert!(steps(&place, "dev")[1]["audit"]["record"].as_u64() > Some(4));
}

#[test]
fn a_damaged_step_is_named_and_costs_no_work() {
    let place = after("", &["echo 1 > n", "echo 2 > n", "echo 3 > n"]);
    place
        .sh(&format!(
            "cofferdam history dev; cofferdam stop dev; cd {TIMELINE}; : > 2; : > files/0"
        ))
        .expect(0);
    place.sh("cofferdam history dev").says("some later steps are lost").shows("M n");
    place.sh("cofferdam rewind dev 1").expect(125).says("damaged");
    place.sh("cofferdam apply dev; cat n").prints("3\n");
}

#[test]
fn a_worktree_gets_its_git_back() {
    let place = Place::new(&format!(
        "{REPOSITORY}; git worktree add -q ../side; cd ../side; cofferdam create dev"
    ));
    let commit = "cofferdam exec dev -- git commit -q --allow-empty -m";
    place.sh(&format!("{commit} two; {commit} three; cofferdam exec dev -- rm .git a.txt; cofferdam rewind dev 1")).expect(0);
    place.sh("cofferdam exec dev -- sh -c 'git log -1 --format=%s; git status -s'").prints("two\n");
}

#[test]
fn there_are_no_steps_where_that_is_asked_or_the_directory_is_written() {
    after("--step-budget 0B", &["touch a"]).sh("cofferdam history dev").expect(125).says("budget");
    after("--mode rw", &["touch a"]).sh("cofferdam history dev").expect(125).says("copy-on-write");
}

#[test]
fn the_page_has_each_steps_diff_requests_and_decisions_and_all_text_stays_text() {
    let server =
        Server::start(|_| of_type("text/plain", "<script>document.title='owned'</script>\n"));
    let host = format!("127.0.0.1:{}", server.port);
    let place = after(
        &format!("--allow 'GET {host}/docs/**' --task '<b>' --audit ../log"),
        &[
            &format!("curl -s http://{host}/docs/unchanging"),
            &format!(
                "curl -s http://{host}/docs/page > '<img src=x onerror=alert(1)>'; curl -s http://{host}/closed # \"><i>"
            ),
            "echo two >> a.txt",
        ],
    );
    let all = steps(&place, "dev");
    assert_eq!([&all[0]["hosts"], &all[1]["hosts"]], [&json!(["127.0.0.1"]), &json!([])]);
    assert!(!all[0].to_string().contains("unchanging"));
    place.sh("cofferdam history dev --html | grep -c step-2; cofferdam stop dev; cofferdam history dev --html=../page.html").prints("2\n");

    let Some(path) = path_to("chromium") else { return };
    let page = place.sh(&format!("{path}; {BROWSER} ../page.html")).expect(0).stdout;
    let (history, audit) = page.split_once("<h1>Audit report").unwrap();
    assert!(["<script", "<img", "<b>", "<i>"].iter().all(|tag| !page.contains(tag)), "{page}");
    assert!(audit.contains("is whole"));
    for part in [
        "<title>History<",
        "+&lt;script&gt;",
        "Requests",
        "/docs/page",
        "Denials",
        "/closed",
        ">+two<",
        "href=\"#step-2\"",
    ] {
        assert!(history.contains(part), "{part}: {history}");
    }
}

#[test]
fn the_call_of_claude_code_that_destroys_something_is_named_and_taken_out() {
    let Some(path) = path_with_agents() else { return };
    let call = |number| {
        if number == 6 { "rm -r 'src' a.txt".into() } else { format!("echo {number} >> notes") }
    };
    let model = Server::start(move |request| {
        let number = request.body.matches(r#""tool_use_id""#).count() + 1;
        let wants_a_call = request.body.contains(r#""name":"Bash""#) && number <= 10;
        message_events(request, wants_a_call.then(|| ("Bash", json!({ "command": call(number) }))))
    });
    let place = Place::new(&format!("mkdir src; echo code > src/main; {REPOSITORY}"));
    let variables =
        format!("ANTHROPIC_API_KEY={KEY} ANTHROPIC_BASE_URL=http://127.0.0.1:{}", model.port);
    let agent = "cofferdam agent claude -- -p go --dangerously-skip-permissions";
    place
        .sh(&format!("env -i HOME=$HOME PATH={path} {variables} {agent}"))
        .expect(0)
        .says("D src/main");

    assert_eq!(steps(&place, "").len(), 10);
    place.sh("cofferdam history -- src").shows("6     rm -r 'src' a.txt").shows("D src/main");
    place.sh("cofferdam revert 6; cofferdam apply").expect(0);
    place.sh("git status -s; tr -d '\\n' < notes").prints("?? notes\n1234578910");
}
