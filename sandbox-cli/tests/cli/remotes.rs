//! git remotes through the host.

use crate::tmux::Tmux;
use crate::{Place, REPOSITORY, Ran, is_installed};

const RULES: &str = r#"apply.deny = ["Makefile"]
[git]
allow = ["fetch origin", "push origin agent/*"]
deny = ["push origin main"]"#;

fn with_origin(setup: &str) -> Place {
    Place::new(&format!(
        "{REPOSITORY}; git clone -q --bare . ../remote; git remote add origin ../remote; echo '{RULES}' > ../policy.toml
        git config --global user.name test; git config --global user.email test@example.test; {setup}"
    ))
}

fn inside(place: &Place, script: &str) -> Ran {
    place
        .shell("cofferdam exec dev -- sh -ec \"$SCRIPT\"")
        .env("SCRIPT", script)
        .output()
        .unwrap()
        .into()
}

fn remotes_refs(place: &Place) -> String {
    place.sh("git -C ~/remote for-each-ref --format='%(refname:short) %(subject)'").stdout
}

#[test]
fn the_rules_on_pushes_hold_and_a_refused_push_moves_nothing() {
    let place = with_origin(
        "echo TOKEN=ghp_$(printf a1B2c3%.0s 1 2 3 4 5 6) > .env; cofferdam create dev --policy ../policy.toml --audit ../log",
    );
    inside(
        &place,
        "git commit -q --allow-empty -m work; git push -q origin HEAD:refs/heads/agent/fix",
    )
    .expect(0);
    let pushed = "agent/fix work\nmain first\n";
    assert_eq!(remotes_refs(&place), pushed);

    for (script, cause) in [
        ("git push origin HEAD:main", "rule: push origin main"),
        ("git push origin HEAD:refs/heads/agent/other HEAD:main", "rule: push origin main"),
        ("git push origin HEAD:refs/heads/other", "add \"push origin other\""),
        ("git push -f origin HEAD~:agent/fix", "add \"force-push origin agent/fix\""),
        ("git push origin :agent/fix", "add \"delete origin agent/fix\""),
        ("git push origin HEAD:refs/tags/agent/1", "add \"tag origin agent/1\""),
        ("git push origin HEAD:refs/notes/agent/1", "only branches and tags"),
        ("git push origin HEAD:a.txt:refs/tags/agent/file", "only commits"),
        ("git push host HEAD:refs/heads/agent/fix", "by an apply"),
        (
            "git switch -qd main; touch Makefile; git add Makefile; git commit -qm a; git revert --no-edit HEAD; git push origin HEAD:agent/fix",
            "rule: Makefile",
        ),
        (
            "git switch -qd main; echo > .env; git add -f .env; git commit -qm a; git push origin HEAD:agent/fix",
            "what is hidden: .env",
        ),
    ] {
        assert_ne!(inside(&place, script).says(cause).code, 0, "{script}");
        assert_eq!(remotes_refs(&place), pushed, "{script}");
    }
    place.sh("cofferdam audit show ../log --event git.push --result success | wc -l").prints("1\n");
    place.sh("cofferdam policy suggest ../log").shows("push origin agent/fix");
}

#[test]
fn a_push_that_is_cut_off_malformed_or_refused_by_the_remote_moves_nothing() {
    let place = with_origin("cofferdam create dev --policy ../policy.toml");
    let send = r#"git commit -q --allow-empty -m work; git push -qn origin HEAD:refs/heads/agent/a
        line="$(printf %040d 0) $(git rev-parse HEAD) refs/heads/agent/a"
        { printf %04x%s0000 $((${#line} + 4)) "$line"; printf 'HEAD\n^HEAD~\n' | git pack-objects -q --revs --stdout; } > /tmp/push"#;
    inside(&place, send).expect(0);
    let post = |source: &str| {
        inside(
            &place,
            &format!(
                "{source} | curl -s --data-binary @- http://git.cofferdam.internal/origin/git-receive-pack"
            ),
        )
    };
    post("head -c -5 /tmp/push").shows("ng refs/heads/agent/a");
    post("head -c 109 /tmp/push").shows("ng refs/heads/agent/a");
    post("echo nonsense").shows("not in git's protocol");
    place.sh("printf '#!/bin/sh\\necho protected >&2; exit 1' > ~/remote/hooks/update; chmod +x ~/remote/hooks/update").expect(0);
    post("cat /tmp/push").shows("protected");
    assert_eq!(remotes_refs(&place), "main first\n");

    place.sh("rm ~/remote/hooks/update").expect(0);
    post("cat /tmp/push").shows("ok refs/heads/agent/a");
    let large = "head -c 5M /dev/urandom > large; git add large; git commit -qm large; git push -q origin HEAD:agent/a";
    inside(&place, large).expect(0);
    assert_eq!(remotes_refs(&place), "agent/a large\nmain first\n");
}

#[test]
fn a_fetch_brings_newer_commits_and_nothing_that_is_hidden() {
    let place = with_origin(
        "echo TOKEN=ghp_$(printf a1B2c3%.0s 1 2 3 4 5 6) > .env; cofferdam create dev --remote origin",
    );
    place.sh("git commit -q --allow-empty -m shared; git push -q origin main; git commit -q --allow-empty -m own").expect(0);
    let fetch = "git fetch -q --all; git log --no-walk=unsorted --format=%s origin/main host/main; git remote get-url origin";
    inside(&place, fetch).prints("shared\nown\n../remote\n");
    inside(&place, "git worktree add -q /tmp/other; cd /tmp/other; git fetch -q origin; git init -q /tmp/new; git -C /tmp/new remote").expect(0).prints("");

    let id = place.sh("git hash-object -w .env").stdout;
    let request = format!(
        "printf '0032want {id}00000009done\\n' | curl -s --data-binary @- http://git.cofferdam.internal/host/git-upload-pack"
    );
    inside(&place, &request).shows("only branches and tags");
    place.sh("git add -f .env; git commit -qm oops; git push -q origin main").expect(0);
    for remote in ["host", "origin"] {
        inside(&place, &format!("git fetch {remote}")).expect(128).says("the secrets in .env");
    }
}

#[test]
fn a_remote_is_closed_unless_the_rules_and_the_ceiling_open_it() {
    let place = with_origin(
        "echo 'git.deny = [\"fetch host\"]' > ../closed.toml; git worktree add -q ../linked",
    );
    let fetch = |options: &str, remote: &str| {
        place.sh(&format!("cofferdam run {options} -- git fetch -q {remote}"))
    };
    fetch("--remote origin", "--multiple origin host").expect(0);
    fetch("--remote origin --mode rw", "origin").expect(0);
    fetch("--remote host --workspace ../linked", "host").expect(0);
    fetch("--remote host", "origin").expect(128);
    fetch("--remote origin --ceiling coding", "origin").expect(128);
    fetch("--remote origin --policy ../closed.toml", "host").expect(128);
    fetch("--remote orign", "host").says("has no remote orign");

    place.sh("cofferdam create dev --remote origin; cofferdam stop dev; cp -r ../remote ../other; git remote set-url origin ../other").expect(0);
    place.sh("cofferdam start dev").says("the remote origin is closed");
    inside(&place, "git fetch origin").expect(128);
}

#[test]
fn one_question_shows_the_branch_the_commits_and_the_force() {
    if !is_installed("tmux") {
        return;
    }
    let place = with_origin("cofferdam create dev --remote origin --policy coding");
    let tmux = Tmux::start(&place);
    let window = tmux.open("one");
    window.enters("cofferdam exec dev -- sh -c 'git commit -q --amend -m rewritten; git push -f origin main; echo ended $?'");
    window
        .shows("force-push 1 commit to the branch main of origin")
        .shows("commit +[0-9a-f]{8} rewritten")
        .shows("Allow it");
    window.enters("n").shows("ended 1");
    assert_eq!(remotes_refs(&place), "main first\n");
    window
        .enters("clear; cofferdam exec dev -- git push -f origin main; echo ended $?")
        .shows("Allow it")
        .enters("y")
        .shows("ended 0");
    assert_eq!(remotes_refs(&place), "main rewritten\n");
}
