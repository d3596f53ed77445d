//! The workspace's modes, and its secrets.

use std::path::{Path, PathBuf};

use super::harness::{FINGERPRINT, Harness, attempt, changed, on_host, run};
use crate::{Command, Error, GitSource, Workspace};

/// Revealing this lets a sandbox start though git has committed its secrets.
const HISTORY: &str = ".git/objects";
const SECRETS: &str = "mkdir api keys; echo TOKEN=HUSH-1234 | tee .env api/.env.local terraform.tfstate; echo shown > .env.example
    printf -- '-----BEGIN PRIVATE KEY-----\nHUSH\n' > keys/server.pem; ln -s .env link; echo code > api/main";

fn modes(directory: &Path) -> [Workspace; 3] {
    [
        Workspace::copy_on_write(directory),
        Workspace::read_only(directory),
        Workspace::read_write(directory),
    ]
}

pub(super) async fn no_run_leaves_a_trace_in_the_host_directory(harness: &Harness) {
    let work = harness.repository("work", SECRETS);
    let before = on_host(&work, FINGERPRINT);
    let sandbox = harness.on(Workspace::copy_on_write(&work).reveal(HISTORY)).await;
    assert_eq!(run(&*sandbox, "git status --short").await, "");
    run(&*sandbox, "rm -r api; echo new > new").await;
    let _busy = sandbox.spawn(Command::shell("while :; do echo more > more; done")).await.unwrap();
    assert_eq!(on_host(&work, FINGERPRINT), before);
    drop(sandbox);
    for mode in modes(&work) {
        let sandbox = harness.on(mode.reveal(HISTORY)).await;
        assert_eq!(on_host(&work, FINGERPRINT), before);
        sandbox.destroy().await.unwrap();
    }
    assert_eq!(on_host(&work, FINGERPRINT), before);
}

pub(super) async fn a_read_only_workspace_cannot_be_written(harness: &Harness) {
    for (name, extra) in [("plain", ""), ("with-secret", "touch .env")] {
        let work = harness.directory(name, &format!("echo a > a; chmod 600 a; {extra}"));
        let sandbox = harness.on(Workspace::read_only(work)).await;
        assert_eq!(run(&*sandbox, "cat a").await, "a\n");
        assert!(
            !attempt(&*sandbox, "echo b > a || touch b || rm a || chmod 644 a").await.success()
        );
        assert!(
            sandbox.write("a", "b").await.is_err() && sandbox.changes().await.unwrap().is_empty()
        );
    }
}

pub(super) async fn a_read_write_workspace_is_written_directly(harness: &Harness) {
    let work = harness.directory("work", "touch edited kept removed");
    let sandbox = harness.on(Workspace::read_write(&work)).await;
    run(&*sandbox, "echo a > edited; rm removed; mkdir d; echo b > d/added; chmod +x d/added")
        .await;
    attempt(&*sandbox, "chmod u+s d/added; chmod g+s d/added").await;
    assert_eq!(
        on_host(&work, "cat edited d/added; stat -c %a d/added; find . ! -user $(id -u)"),
        "a\nb\n755\n"
    );
    assert_eq!(changed(&*sandbox).await, ["A d/added", "M edited", "D removed"]);
    assert!(sandbox.changes().await.unwrap().patch().await.is_err());
}

pub(super) async fn a_read_write_workspace_keeps_gits_hooks_and_configuration_safe(
    harness: &Harness,
) {
    let work = harness.repository("work", "mkdir -p .git/hooks; echo a > a");
    on_host(&work, "touch .env");
    let sandbox = harness.on(Workspace::read_write(&work)).await;
    run(&*sandbox, "echo b > a; git add -A; git commit -qm second").await;
    let control = "cat .git/config .git/HEAD; ls .git/hooks .env";
    let before = on_host(&work, control);
    attempt(&*sandbox, "touch .git/hooks/x; git config a.b c; rm .env").await;
    assert_eq!(on_host(&work, control), before);
    assert_eq!(
        on_host(&work, "git log --format=%s; git status --short"),
        "second\nfirst\n?? .env\n"
    );
    attempt(&*sandbox, "mv .git moved && mkdir .git && echo planted > .git/config").await;
    assert!(!on_host(&work, "cat .git/config").contains("planted"));
}

pub(super) async fn a_git_url_is_cloned_at_its_revision(harness: &Harness) {
    let origin = harness.repository("origin", "echo one > a");
    let first = on_host(&origin, "git rev-parse HEAD");
    on_host(
        &origin,
        "git checkout -qb side; echo side > a; git commit -qam side; git checkout -q --detach; echo pull > a; git commit -qam pull",
    );
    on_host(
        &origin,
        "git update-ref refs/pull/1/head HEAD; git checkout -q main; echo two > a; git commit -qam two",
    );
    let source = GitSource::new(format!("file://{}", origin.display()));
    for (revision, expected) in
        [(first.trim(), "one\n"), ("side", "side\n"), ("refs/pull/1/head", "pull\n")]
    {
        let sandbox = harness.on(Workspace::git(source.clone().with_revision(revision))).await;
        assert_eq!(run(&*sandbox, "cat a; git status --short").await, expected);
    }
    let missing = harness
        .builder()
        .workspace(Workspace::git(source.clone().with_revision("absent")))
        .create()
        .await;
    assert!(matches!(missing, Err(Error::Workspace { reason, .. }) if reason.contains("absent")));

    let sandbox = harness.on(Workspace::git(source)).await;
    run(&*sandbox, "echo three >> a").await;
    let changes = sandbox.changes().await.unwrap();
    sandbox.destroy().await.unwrap();
    changes.apply_to(&origin).await.unwrap();
    assert_eq!(on_host(&origin, "cat a"), "two\nthree\n");
}

pub(super) async fn git_works_in_a_worktree_and_a_submodule(harness: &Harness) {
    harness.repository("library", "echo a > a");
    let main = harness.repository(
        "main",
        "echo a > a; git -c protocol.file.allow=always submodule -q add ../library sub",
    );
    on_host(
        &main,
        "git worktree add -q ../tree; git config http.extraheader HUSH; git -C sub config http.extraheader HUSH",
    );
    let before = on_host(&main, FINGERPRINT);
    for work in [main.join("../tree"), main.join("sub")] {
        let sandbox = harness.copy_of(&work).await;
        let script = "exec 2>&1; git status --short; echo b > a; git commit -qam second; git log --format=%s; git rev-parse --show-toplevel";
        assert_eq!(
            run(&*sandbox, script).await,
            format!("second\nfirst\n{}\n", sandbox.workspace().display())
        );
        assert!(!run(&*sandbox, "git config --list").await.contains("HUSH"));
        assert_eq!(changed(&*sandbox).await, ["M .git/", "M a"]);
    }
    assert_eq!(on_host(&main, FINGERPRINT), before);
}

pub(super) async fn a_planted_git_file_exposes_no_repository(harness: &Harness) {
    let other = harness.repository("other", "echo HUSH > a");
    on_host(&other, "git worktree add -q ../tree");
    for (name, target) in [("direct", ".git"), ("borrowed", ".git/worktrees/tree")] {
        let work =
            harness.directory(name, &format!("echo 'gitdir: {}/{target}' > .git", other.display()));
        assert_eq!(on_host(&work, "git show HEAD:a"), "HUSH\n");
        assert!(!attempt(&*harness.copy_of(&work).await, "git show HEAD:a").await.success());
    }
}

pub(super) async fn a_workspace_path_may_be_odd_or_a_link(harness: &Harness) {
    let work = harness.directory(r"a b,c:d\e=f", "echo a > a; touch .env; ln -s \"$PWD\" ../link");
    for path in [work.with_file_name("link"), work] {
        let sandbox = harness.copy_of(&path).await;
        run(&*sandbox, "echo more >> a").await;
        sandbox.changes().await.unwrap().apply_to(&path).await.unwrap();
    }
    assert_eq!(on_host(&harness.directory("link", ""), "cat a"), "a\nmore\nmore\n");
}

pub(super) async fn secrets_are_unreadable_in_every_mode(harness: &Harness) {
    let work = harness.directory("work", SECRETS);
    let secrets = [".env", "api/.env.local", "keys/server.pem", "terraform.tfstate"];
    for mode in modes(&work) {
        let sandbox = harness.on(mode).await;
        assert_eq!(sandbox.hidden(), secrets.map(PathBuf::from));
        assert_eq!(
            run(&*sandbox, "grep -c reveal terraform.tfstate; ! grep HUSH terraform.tfstate").await,
            "1\n"
        );
        for path in secrets[..3].iter().chain(&["link"]) {
            assert!(
                !attempt(&*sandbox, &format!("chmod +r {path}; cat {path}")).await.success(),
                "{path}"
            );
            assert!(sandbox.read(path).await.unwrap_or_default().is_empty(), "{path}");
        }
        assert_eq!(run(&*sandbox, "cat .env.example api/main").await, "shown\ncode\n");
    }
}

pub(super) async fn patterns_hide_more_or_less(harness: &Harness) {
    let work = harness.directory("work", "mkdir -p private/x conf; echo a | tee .env private/x/a conf/real; ln -s conf/real .env.local");
    let sandbox =
        harness.on(Workspace::copy_on_write(&work).hide("private/**").reveal("/.env")).await;
    assert_eq!(run(&*sandbox, "find . ! -type d").await, "./.env\n");
    let invalid =
        harness.builder().workspace(Workspace::copy_on_write(&work).hide("a[")).create().await;
    assert!(matches!(invalid, Err(Error::Invalid { .. })));
}

pub(super) async fn secrets_are_never_deleted_or_overwritten(harness: &Harness) {
    let work = harness.directory("work", SECRETS);
    let sandbox = harness.copy_of(&work).await;
    run(&*sandbox, "rm -rf api keys link; cp .env.example .env").await;
    let changes = sandbox.changes().await.unwrap();
    assert_eq!(
        changes.iter().map(ToString::to_string).collect::<Vec<_>>(),
        ["D api/main", "D link"]
    );
    assert_eq!(changes.withheld().map(ToString::to_string).collect::<Vec<_>>(), ["A .env"]);
    assert!(!String::from_utf8(changes.patch().await.unwrap()).unwrap().contains("HUSH"));
    changes.apply_to(&work).await.unwrap();
    assert_eq!(on_host(&work, "grep -rl HUSH . | wc -l"), "4\n");
}

pub(super) async fn a_commit_keeps_a_tracked_secret_and_the_hosts_index_clean(harness: &Harness) {
    let work = harness.repository("work", SECRETS);
    let refused = harness.builder().workspace(Workspace::copy_on_write(&work)).create().await;
    assert!(
        matches!(refused, Err(Error::Workspace { reason, .. }) if reason.contains("git could show"))
    );
    let sandbox = harness.on(Workspace::copy_on_write(&work).reveal(HISTORY)).await;
    run(&*sandbox, "echo more >> api/main; git add -A; git commit -qam second").await;
    sandbox.changes().await.unwrap().apply_to(&work).await.unwrap();
    assert_eq!(
        on_host(&work, "git fsck; git status --short; git show --name-only --format=%s"),
        "second\n\napi/main\n"
    );
    assert_eq!(on_host(&work, "echo edited > .env; git status --short"), " M .env\n");
}

pub(super) async fn a_token_in_gits_configuration_is_unreadable(harness: &Harness) {
    let setup = "touch a; git remote add origin https://user:HUSH@git.example.test/a; git config http.extraheader 'Key: HUSH'";
    let work = harness.repository("work", setup);
    for mode in modes(&work) {
        let sandbox = harness.on(mode).await;
        assert_eq!(
            run(&*sandbox, "grep -r HUSH . || git remote get-url origin").await,
            "https://git.example.test/a\n"
        );
        assert_eq!(sandbox.hidden(), [PathBuf::from(".git/config")]);
        assert_eq!(changed(&*sandbox).await, [""; 0]);
    }
}

pub(super) async fn the_root_a_home_and_a_missing_directory_are_refused(harness: &Harness) {
    let work = harness.directory("work", "touch file; ln -s / root");
    let home = std::env::home_dir().unwrap();
    let cases = [
        ("/".into(), "whole file system"),
        (work.join("root"), "whole file system"),
        (home, "home directory"),
    ];
    for (path, cause) in cases
        .into_iter()
        .chain([(work.join("missing"), "No such file"), (work.join("file"), "not a directory")])
    {
        for mode in modes(&path) {
            let error = harness.builder().workspace(mode).create().await.unwrap_err();
            assert!(
                matches!(&error, Error::Workspace { reason, .. } if reason.contains(cause)),
                "{error}"
            );
        }
    }
}
