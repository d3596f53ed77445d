//! One day's work in a named sandbox, and one with each real agent, in a real terminal.

use std::process::Child;

use serde_json::json;

use crate::agents::{KEY, anthropic_model, messages_reply, path_with_agents};
use crate::http::{Server, free_port, of_type, with_status};
use crate::named::REPOSITORY;
use crate::ssh::SshServer;
use crate::subscriptions::{HOSTS, INSTALL, responses_reply};
use crate::tmux::Tmux;
use crate::{Place, is_installed};

const WHEEL: &str = "greeting-1-py3-none-any.whl";
const MAKE_WHEEL: &str = r#"mkdir -p ~/package/greeting-1.dist-info; cd ~/package; echo 'TEXT = "a page from inside"' > greeting.py
    printf 'Metadata-Version: 2.1\nName: greeting\nVersion: 1\n' > greeting-1.dist-info/METADATA
    printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > greeting-1.dist-info/WHEEL
    touch greeting-1.dist-info/RECORD; python3 -m zipfile -c ../wheel *"#;

struct GitDaemon(Child);

impl Drop for GitDaemon {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

fn index_with_the_wheel(place: &Place) -> Server {
    let wheel = std::fs::read(place.path("home/wheel")).unwrap();
    Server::start(move |request| match request.head.contains(WHEEL) {
        true => of_type("application/zip", wheel.clone()),
        false => of_type("text/html", format!("<a href=\"{WHEEL}\">{WHEEL}</a>")),
    })
}

#[test]
fn a_whole_day_passes() {
    let Some(path) = path_with_agents().filter(|_| is_installed("tmux")) else { return };
    let git_port = free_port();
    let page_port = free_port();
    let place = Place::new(&format!(
        "{REPOSITORY}; echo .venv >> .git/info/exclude; git worktree add -q ../feature; git init -q --bare ../remote
        git remote add origin git://localhost:{git_port}/remote; git config --global user.name Someone; git config --global user.email s@example.test
        {MAKE_WHEEL}"
    ));
    let daemon = format!(
        "exec $(git --exec-path)/git-daemon --listen=127.0.0.1 --port={git_port} --base-path=$HOME --export-all --enable=receive-pack"
    );
    let _daemon = GitDaemon(place.shell(&daemon).spawn().unwrap());
    let index = index_with_the_wheel(&place);
    let model = anthropic_model(
        "echo by the agent > other; git commit -qam 'Edit the other file'; echo draft > notes; echo keep > wanted",
    );
    std::fs::write(
        place.path("home/variables"),
        format!(
            "cd ~/feature; export PATH={path} ANTHROPIC_API_KEY={KEY} ANTHROPIC_BASE_URL=http://127.0.0.1:{} PIP_INDEX_URL=http://localhost:{}/simple",
            model.port, index.port
        ),
    ).unwrap();
    let tmux = Tmux::start(&place);

    let morning = tmux.open("morning");
    morning.enters(&format!(". ~/variables; cofferdam create dev --profile claude --policy pypi --allow localhost:{git_port} -p {page_port}:8000"));
    morning
        .shows("dev is running")
        .enters("cofferdam exec dev -- env PS1=inner: bash --norc")
        .shows("^inner:");
    morning.enters("python3 -m venv .venv && .venv/bin/pip install -q greeting && .venv/bin/python -c 'import greeting; print(greeting.TEXT)' > /tmp/index.html; echo installed $?");
    morning.shows("^installed 0").enters("KEPT=across; clear");

    let second = tmux.open("second");
    second.enters(". ~/variables; cofferdam exec dev --detach -- .venv/bin/python -m http.server -d /tmp 8000");
    place
        .wait_until(&format!("curl -fsS http://127.0.0.1:{page_port} | grep 'a page from inside'"));
    second
        .enters("cofferdam exec dev -- claude -p go --dangerously-skip-permissions < /dev/null")
        .shows("all done");

    morning
        .enters(
            "until test -e /tmp/go; do sleep 0.1; done; git push -q origin feature; echo pushed $?",
        )
        .shows("pushed");
    morning.close();
    second
        .enters("clear; cofferdam exec dev -- touch /tmp/go < /dev/null; echo touched")
        .shows("^touched");
    place.wait_until("cofferdam ls | grep '1 waiting'");
    second
        .enters("cofferdam approve")
        .shows("push 2 commits to the branch feature of origin")
        .shows("Allow it")
        .enters("y");
    place.wait_until(
        "git -C ~/remote log -1 --format='%an %s' feature | grep 'Someone Edit the other file'",
    );

    let noon = tmux.open("noon");
    noon.enters("cofferdam attach dev").shows("pushed 0");
    // Keys are taken only once the terminal has answered what was replayed.
    std::thread::sleep(std::time::Duration::from_secs(1));
    noon.enters("echo $KEPT").shows("^across").presses("C-\\").shows("detached");

    second.enters("clear; cofferdam stop dev && cofferdam start dev").shows("dev is running");
    second
        .enters("cofferdam exec dev -- .venv/bin/python -c 'import greeting; print(1 + 1)'")
        .shows("^2");
    second.enters("cofferdam apply dev -- other wanted").shows("applied to");
    place
        .sh("cd ~/feature; git log -1 --format=%s; git status -s")
        .prints("Edit the other file\n?? wanted\n");
    place.sh("cofferdam diff dev --stat").prints("A notes  +1 -0\n1 change, +1 -0\n");
}

/// What the mock model has the agent run for each prompt, from the last prompt of the day to the first. Each
/// leaves a mark for the test to wait for.
const STEPS: [(&str, &str); 4] = [
    ("step-resumed", "cat draft > resumed"),
    (
        "step-push",
        "git add installed; git commit -qm 'By the agent'; git fetch -q host; git rebase -q host/main && git push -q origin HEAD:refs/heads/fix; echo $? > /tmp/pushed",
    ),
    (
        "step-again",
        "python3 -m pip install -q --target /tmp/packages greeting; ls /tmp/packages > installed; echo unfinished > draft",
    ),
    (
        "step-install",
        "python3 -m pip install -q --retries 0 --target /tmp/packages greeting; echo $? > /tmp/tried",
    ),
];

/// `greeting` is what the agent shows when it is ready for a prompt.
fn spend_a_day_with(agent: &str, arguments: &str, greeting: &str) {
    if path_with_agents().is_none() || !is_installed("tmux") {
        return;
    }
    let place = Place::new(&format!(
        "{REPOSITORY}; git branch -M main; git config --global user.name Someone; git config --global user.email s@example.test
        {INSTALL}; {MAKE_WHEEL}"
    ));
    let Some(_origin) = SshServer::as_origin(&place) else { return };
    let index = index_with_the_wheel(&place);
    let (model, variables) = Server::hosted(&place, &HOSTS, |request| {
        let command = STEPS
            .iter()
            .find(|(prompt, _)| request.body.contains(prompt))
            .map_or(":", |step| step.1);
        if request.head.contains("/v1/messages") {
            messages_reply(request, "Bash", json!({ "command": command }))
        } else if request.head.contains("/responses") {
            responses_reply(request, command)
        } else {
            with_status("404 Not Found")
        }
    });
    let variables = format!(
        "{variables} ANTHROPIC_API_KEY={KEY} OPENAI_API_KEY={KEY} PIP_INDEX_URL=http://localhost:{}/simple",
        index.port
    );
    let start = format!(
        "env -i HOME=$HOME TMPDIR=$TMPDIR TERM=$TERM PATH=~/.local/bin:$PATH {variables} cofferdam agent {agent} --audit ~/log"
    );
    let name = format!("{agent}-work");
    let tmux = Tmux::start(&place);
    let window = tmux.open("day");
    let prompt = |text: &str| window.types(text).shows(text).after_a_pause().presses("Enter");
    let wait_inside =
        |test: &str| window.stays_until(&format!("cofferdam exec {name} -- sh -c '{test}'"));

    window.enters(&format!("{start} -- {arguments}")).shows("[Tt]rust").after_a_pause();
    if agent == "claude" {
        window.presses("Down");
    }
    window.presses("Enter").shows(greeting);
    place.sh("cofferdam audit show ~/log --result denied; cofferdam audit show ~/log --event approval").prints("");

    prompt("step-install").shows("llow pypi in this sandbox").enters("n");
    wait_inside("grep 1 /tmp/tried");
    window.shows("all done");
    place.sh(&format!("cofferdam allow {name} pypi")).expect(0);
    prompt("step-again");
    wait_inside("test -e draft && grep greeting installed");

    place
        .sh(&format!(
            "echo mine > mine; git add mine; git commit -qm 'By the user'; cofferdam sync {name}"
        ))
        .expect(0);
    prompt("step-push").shows("to the branch fix of origin").shows("Allow it").enters("y");
    wait_inside("grep 0 /tmp/pushed");
    place.sh("git -C ~/remote log -2 --format=%s fix").prints("By the agent\nBy the user\n");
    place.sh("cofferdam audit show ~/log --event approval --result success | wc -l").prints("1\n");

    place.sh(&format!("cofferdam stop {name}")).expect(0);
    window.shows("l.ater or .d.iscard").enters("l").shows("cofferdam apply").shows("prompt> *$");
    window
        .enters(&format!("clear; {start} --resume -- {arguments}"))
        .shows("step-push")
        .shows(greeting);
    prompt("step-resumed");
    wait_inside("grep unfinished resumed");
    let remembers = |body: &str| STEPS.iter().all(|(prompt, _)| body.contains(prompt));
    assert!(model.requests().iter().any(|request| remembers(&request.body)));
    place.sh(&format!("cofferdam inspect {name}; cofferdam stop {name}")).expect(0).shows("pypi");
}

#[test]
fn a_day_with_claude_code_passes() {
    spend_a_day_with("claude", "--permission-mode default --allowedTools Bash", "for shortcuts");
}

#[test]
fn a_day_with_codex_passes() {
    spend_a_day_with("codex", "--ask-for-approval never", "for shortcuts");
}
