//! The review names all that an apply will do, and nothing in a sandbox can disguise it.

use crate::tmux::Tmux;
use crate::{Place, REPOSITORY};

#[test]
fn what_only_a_commit_or_the_index_holds_is_named_and_can_be_read() {
    let place = Place::new(REPOSITORY);
    let work = "echo surprise > deploy.sh; git add -A; git commit -qm typo; rm deploy.sh; echo x > staged; git add staged; rm staged";
    place
        .sh(&format!("cofferdam run -- sh -c '{work}'"))
        .says("only in commits: deploy.sh")
        .says("itself: staged");
    place.sh("cofferdam diff --stat").shows("only in commits: deploy.sh");
    place.sh("cofferdam diff --commits").shows("    typo").shows("+surprise");
    place.sh("cofferdam apply").expect(0).says("only in commits: deploy.sh").says("itself: staged");

    place
        .sh(&format!(
            "cofferdam create dev; cofferdam exec dev -- sh -c '{}'",
            work.replace("deploy", "other")
        ))
        .expect(0);
    place.sh("cofferdam diff dev --commits").shows("+++ b/other.sh");
}

#[test]
fn no_fold_hides_a_file_that_runs_by_itself_or_where_a_link_leads() {
    let work = "mkdir -p .claude/docs many; touch $(seq -f .claude/docs/%g.md 30) $(seq -f file%g 300) many/{1..30}
        touch .claude/settings.json lefthook.yml; ln -s ../../.gitconfig many/out; ln -s a.txt alias";
    let place = Place::new(REPOSITORY);
    for script in [format!("cofferdam run -- bash -c '{work}'"), "cofferdam apply".into()] {
        let ran = place
            .sh(&script)
            .says("A .claude/ (31 files)")
            .says("A .claude/settings.json")
            .says("A lefthook.yml");
        ran.says("A many/out -> ../../.gitconfig").says("A alias -> a.txt").never_says("file99");
    }
}

#[test]
fn whatever_the_hosts_git_would_run_is_withheld() {
    let hooks = "mkdir -p .husky/_ tools; git config core.hooksPath .husky/_; git config include.path ../shared.ini
        git config filter.f.clean 'python3 tools/clean.py'; touch tools/{clean.py,check.sh,other.sh}
        echo 'sh \"$TOP/tools/check.sh\"' > .husky/pre-push; git add -A; git commit -qm hooks";
    let place = Place::new(&format!("{REPOSITORY}; {hooks}"));
    let planted = ".husky/_/pre-commit .husky/pre-commit shared.ini tools/clean.py tools/check.sh bare/HEAD bare/config";
    let work =
        format!("mkdir -p bare/objects bare/refs; echo \\#new | tee {planted} tools/other.sh");
    let apply = |options| {
        format!(
            "cofferdam run {options} -- sh -c '{work}' > /dev/null; grep -rl new . --exclude-dir .git"
        )
    };
    place
        .sh(&apply("--apply"))
        .prints("./tools/other.sh\n")
        .says("shared.ini (it could make git run code");
    let direct =
        "cofferdam run --mode rw -- sh -c 'echo new | tee .husky/pre-push tools/check.sh a.txt'";
    place
        .sh(direct)
        .says(".husky/pre-push: Read-only")
        .says("tools/check.sh: Read-only")
        .never_says("a.txt: ");
    place.sh(&format!("{} | wc -l", apply("--apply --apply-git-control-files"))).prints("9\n");
}

#[test]
fn a_program_can_neither_write_the_clipboard_nor_scroll_the_review_away() {
    let place = Place::new(
        r"touch old; printf '\033]52;c;cGxhbnRlZA==\a\033[2J\033[2;3r\033[3;1H' > ../escapes; cp ../escapes .",
    );
    let tmux = Tmux::start(&place);
    let clipboard = "tmux -S ~/../tmux set -s set-clipboard on; tmux -S ~/../tmux show-buffer";
    place.sh(clipboard).expect(1);
    let window = tmux.open("one");
    window.enters("cofferdam run -- sh -c 'rm old; touch a b c; cat escapes'").shows("iscard\\?");
    window.shows("4 changes").shows("A a").shows("D old").enters("d").shows("discarded");
    place.sh(clipboard).expect(1);
    window.enters("cat escapes");
    place.wait_until(&format!("{clipboard} | grep planted"));
}

#[test]
fn a_program_that_suspends_itself_stops_the_job_until_fg() {
    let place = Place::new("cofferdam create dev");
    let tmux = Tmux::start(&place);
    let window = tmux.open("one");
    for (start, signal) in
        [("run --discard", "-TSTP $$"), ("run --discard", "-STOP 0"), ("exec dev", "-TSTP 0")]
    {
        window
            .enters(&format!("clear; cofferdam {start} -- sh -c 'kill {signal}; echo went \"on\"'"))
            .shows("Stopped");
        window.enters("fg").shows("went on").enters("echo status $?").shows("status 0");
    }
}

#[test]
fn a_relative_directory_on_path_never_makes_the_host_run_a_workspaces_git() {
    let plant = r"mkdir bin; printf '#!/bin/sh\ntouch $HOME/ran\n' > bin/git; chmod +x bin/git";
    let place = Place::new(&format!("{}; {plant}", crate::named::REPOSITORY));
    let commit = "echo new > other; /usr/bin/git commit -qam second";
    place.sh(&format!("PATH=bin:$PATH cofferdam run --apply -- sh -ec '{commit}'")).expect(0);
    place.sh("git log -1 --format=%s; test ! -e ~/ran").expect(0).prints("second\n");
    place.sh("PATH=bin:$PATH git status; test -e ~/ran").expect(0);
}
