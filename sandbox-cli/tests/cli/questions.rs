//! Questions about hosts that no rule names, and changes to the sandbox of a running agent.

use crate::http::{Server, of_type};
use crate::tmux::Tmux;
use crate::{Place, REPOSITORY, is_installed};

const SHELL_AS_AGENT: &str = r#"mkdir -p ~/.config/cofferdam/agents
    printf 'program = "/bin/sh"\nenv.PS1 = "inner>"' > ~/.config/cofferdam/agents/own.toml"#;

#[test]
fn a_person_is_asked_about_a_host_and_the_answer_lasts_as_long_as_it_says() {
    if !is_installed("tmux") {
        return;
    }
    let place = Place::new(&format!(
        "{REPOSITORY}; {SHELL_AS_AGENT}; echo '# My own note.' > ~/.config/cofferdam/config.toml"
    ));
    let names = ["once.test", "sandbox.test", "project.test", "no.test", "api.github.com"];
    let (_server, variables) = Server::hosted(&place, &names, |_| of_type("text/plain", "hello"));
    let get = |host: &str| format!("curl -sk https://{host}/ | grep -c hello");
    place.sh(&format!("{variables} cofferdam create dev")).expect(0);
    place
        .sh(&format!("cofferdam exec dev -- sh -c '{}'", get("once.test")))
        .prints("0\n")
        .says("denied");

    let tmux = Tmux::start(&place);
    let window = tmux.open("one");
    window.enters("cofferdam exec dev -- env PS1=inner: sh").shows("^inner:");
    let mut round = 0;
    let mut fetch = |host: &str, question: Option<(&str, &str)>, count: u32| {
        round += 1;
        window.enters(&format!("clear; echo {round} got $({})", get(host)));
        if let Some((offer, answer)) = question {
            window.shows(&format!("llow {offer} in this sandbox")).enters(answer);
        }
        window.shows(&format!("^{round} got {count}"));
    };
    fetch("once.test", Some(("once.test", "y")), 1);
    fetch("once.test", Some(("once.test", "y")), 1);
    fetch("once.test:8443", Some(("once.test:8443", "y")), 1);
    fetch("sandbox.test", Some(("sandbox.test", "a")), 1);
    fetch("sandbox.test", None, 1);
    fetch("no.test", Some(("no.test", "n")), 0);
    fetch("no.test", None, 0);
    fetch("project.test", Some(("project.test", "p")), 1);
    fetch("api.github.com", Some(("github-read", "a")), 1);

    place.sh("cofferdam inspect dev").shows("sandbox.test, project.test, github-read");
    place.sh("cat ~/.config/cofferdam/config.toml").shows("# My own note.");
    let later =
        |host: &str| place.sh(&format!("{variables} cofferdam agent own -- -c '{}'", get(host)));
    later("project.test").prints("1\n");
    later("sandbox.test").prints("0\n");
}

#[test]
fn a_question_waits_for_a_pause_in_the_typing() {
    if !is_installed("tmux") {
        return;
    }
    let place = Place::new(SHELL_AS_AGENT);
    let tmux = Tmux::start(&place);
    let window = tmux.open("one");
    window.enters("RES_OPTIONS=attempts:0 cofferdam agent own").shows("^inner>");
    window.enters("(until test -e /tmp/go; do sleep 0.02; done; curl -s http://late.test) &");
    // One process does all of the typing, so that a busy machine makes no pause in it.
    let keys = "s() { tmux -S ~/../tmux send-keys -t one \"$@\"; }; s -l 'echo '
        cofferdam exec own-work -- touch /tmp/go & for n in $(seq 20); do s y; sleep 0.1; done; s Enter; wait";
    place.sh(keys).expect(0);
    window.shows("Allow it").enters("n").shows("^y{20}$");
}

#[test]
fn a_running_agents_sandbox_can_be_changed_and_keeps_that_when_it_resumes() {
    let server = Server::start(|_| of_type("text/plain", "hello\n"));
    let host = format!("localhost:{}", server.port);
    let place = Place::new(&format!("{REPOSITORY}; {SHELL_AS_AGENT}"));
    let script = format!("echo; read line; curl -s {host}; cat b.txt; touch made");
    let mut agent = place.started(&format!("exec cofferdam agent own -- -c '{script}'"));
    place
        .sh(&format!(
            "cofferdam allow own-work {host}; echo synced > b.txt; cofferdam sync own-work"
        ))
        .expect(0);
    place.sh("cofferdam ls").shows("own-work");
    place.sh("cofferdam agent own -- -c 'echo $COFFERDAM_NAME'").prints("own-work-2\n");
    drop(agent.stdin.take());
    crate::Ran::from(agent.wait_with_output().unwrap()).prints("hello\nsynced\n");

    place.sh(&format!("cofferdam allow own-work {host}")).expect(125).says("no sandbox is named");
    place
        .sh(&format!("cofferdam agent own --resume -- -c 'curl -s {host}; ls made'"))
        .prints("hello\nmade\n");
    place.sh(&format!("cofferdam agent own -- -c 'curl -s {host}'")).expect(7);

    let mut agent =
        place.started("exec cofferdam agent own -- -c 'touch unsaved; echo; sleep 600'");
    place.sh("cofferdam stop --all").expect(0).says("--resume");
    agent.wait().unwrap();
    place.sh("cofferdam diff --stat").shows("A unsaved");
}

#[test]
fn a_program_that_runs_already_finds_the_indexes_that_are_allowed_later() {
    if !is_installed("npm") {
        return;
    }
    let index = Server::start(|_| of_type("text/html", ""));
    let address = format!("http://localhost:{}", index.port);
    let place = Place::new(SHELL_AS_AGENT);
    let script = "echo; read line; python3 -m pip download -q wanted; npm config get registry";
    let mut agent = place.started(&format!(
        "PIP_INDEX_URL={address}/simple npm_config_registry={address}/npm/ exec cofferdam agent own -- -c '{script}'"
    ));
    place.sh("cofferdam allow own-work pypi; cofferdam allow own-work npm").expect(0);
    drop(agent.stdin.take());
    crate::Ran::from(agent.wait_with_output().unwrap()).prints(&format!("{address}/npm/\n"));
    assert!(index.requests().iter().any(|request| request.head.starts_with("get /simple/wanted")));
}

#[test]
fn cargo_goes_online_when_crates_are_allowed() {
    let place = Place::new(
        r#"mkdir -p ~/.cargo/registry/{cache,index/mirror.test-1} ~/.cargo/bin; touch ~/.cargo/bin/cargo
        printf '[source.crates-io]\nreplace-with = "m"\n[source.m]\nregistry = "sparse+https://mirror.test/"' > ~/.cargo/config.toml
        PATH=~/.cargo/bin:$PATH cofferdam create dev"#,
    );
    let look = "cofferdam exec dev -- sh -c 'cd $CARGO_HOME; cat config.toml; mkdir -p registry/index/new'";
    place.sh(look).expect(1).shows("offline = true");
    let online = place
        .sh(&format!("cofferdam allow dev crates; {look}"))
        .expect(0)
        .shows("sparse+https://mirror.test/");
    assert!(!online.stdout.contains("offline"));
    place.sh("ls ~/.cargo/registry/index").prints("mirror.test-1\n");
}
