//! Commits, branches and tags on their way home.

use std::path::Path;

use super::harness::{Harness, on_host, run};
use crate::{Applied, ApplyOptions, Error, Rules, Sandbox, Verdict, Withheld, Workspace};

const LOOK: &str = "git fsck --no-dangling 2>&1; git status --short; git log --format=%s";

async fn apply(sandbox: &dyn Sandbox, work: &Path) -> Applied {
    sandbox.changes().await.unwrap().apply(work, &ApplyOptions::new()).await.unwrap()
}

pub(super) async fn commits_come_home_from_a_repository_a_worktree_and_a_submodule(
    harness: &Harness,
) {
    for is_direct in [false, true] {
        harness.repository(&format!("{is_direct}/library"), "echo a > a");
        let setup = "echo a > a; for name in sub inner; do git -c protocol.file.allow=always submodule -q add ../library $name; done";
        let main = harness.repository(&format!("{is_direct}/main"), setup);
        on_host(&main, "git worktree add -q ../tree; git -C sub checkout -q --detach");
        let plain = harness.repository(&format!("{is_direct}/plain"), "echo a > a");
        for (work, inside) in
            [(plain, "."), (main.join("../tree"), "."), (main.join("sub"), "."), (main, "inner")]
        {
            let mode = if is_direct { Workspace::read_write } else { Workspace::copy_on_write };
            let sandbox = harness.on(mode(&work)).await;
            for subject in ["second", "third"] {
                run(
                    &*sandbox,
                    &format!("cd {inside}; echo {subject} > a; git commit -qam {subject}"),
                )
                .await;
                let changes = sandbox.changes().await.unwrap();
                assert_eq!(changes.refs()[0].commits[0].subject, subject, "{work:?}");
                if !is_direct {
                    changes.apply_to(&work).await.unwrap();
                }
                assert!(on_host(&work.join(inside), LOOK).starts_with(subject), "{work:?}");
            }
            sandbox.destroy().await.unwrap();
            assert_eq!(on_host(&work.join(inside), LOOK), "third\nsecond\nfirst\n", "{work:?}");
        }
    }
}

pub(super) async fn the_users_own_use_of_git_costs_neither_side_a_commit(harness: &Harness) {
    for (name, users_part, expected) in [
        ("add", "echo user > b; git add b", "M  b\nsandbox\nfirst\n"),
        ("commit", "echo user > b; git commit -qam user", "user\nfirst\n"),
        ("checkout", "git checkout -qb own", "first\n"),
        ("gc", "git gc -q --prune=now", "sandbox\nfirst\n"),
    ] {
        let work = harness.repository(name, "echo start | tee a b");
        let sandbox = harness.copy_of(&work).await;
        run(&*sandbox, "echo sandbox > a; git commit -qam sandbox").await;
        on_host(&work, users_part);
        let applied = apply(&*sandbox, &work).await;
        assert_eq!(on_host(&work, LOOK), expected, "{name}");
        let side = format!("cofferdam/{}/main", sandbox.id());
        let branch = if name == "commit" { &side } else { "main" };
        assert_eq!(
            on_host(&work, &format!("git log --format=%s {branch}")),
            "sandbox\nfirst\n",
            "{name}"
        );
        assert_eq!(applied.notes.concat().contains(&side), name == "commit", "{applied:?}");
        let is_diverted = ["commit", "checkout"].contains(&name);
        assert_eq!(applied.on_a_branch == [Path::new("a")], is_diverted, "{name}");
        if is_diverted {
            let step = applied.notes.last().unwrap().split('"').nth(1).unwrap();
            assert_eq!(
                on_host(&work, &format!("{step} > /dev/null; git status --short; cat a")),
                "sandbox\n"
            );
        }
    }
}

pub(super) async fn both_halves_of_a_move_go_to_the_side_branch(harness: &Harness) {
    for (name, script) in [("from", "mv a moved"), ("onto", "mv b a")] {
        let work = harness.repository(name, "for name in a b c; do echo $name > $name; done");
        let sandbox = harness.copy_of(&work).await;
        run(&*sandbox, &format!("echo sandbox >> a; git commit -qam sandbox; {script}")).await;
        on_host(&work, "echo user > c; git commit -qam user");
        apply(&*sandbox, &work).await;
        assert_eq!(on_host(&work, "git status --short"), "", "{name}");
        let on_side_branch = format!("git ls-tree --name-only cofferdam/{}/main", sandbox.id());
        assert_eq!(on_host(&work, &on_side_branch), run(&*sandbox, "ls").await, "{name}");
    }
}

pub(super) async fn a_branch_that_is_not_checked_out_a_tag_and_the_stash_come_home(
    harness: &Harness,
) {
    let work = harness.repository("work", "echo a > a");
    let sandbox = harness.copy_of(&work).await;
    let script =
        "git checkout -qb side; echo b > b; git add b; git commit -qm aside; git tag -am note v1
        git checkout -q main; echo stashed > a; git stash -q";
    run(&*sandbox, script).await;
    let changes = sandbox.changes().await.unwrap();
    assert!(!changes.is_empty() && changes.patch().await.unwrap().is_empty());
    changes.apply_to(&work).await.unwrap();
    let look =
        format!("{LOOK}; git show side:b cofferdam/{}/stash:a; git describe side", sandbox.id());
    assert_eq!(on_host(&work, &look), "first\nb\nstashed\nv1\n");

    run(&*sandbox, "git checkout -q side").await;
    apply(&*sandbox, &work).await;
    assert_eq!(
        on_host(&work, &format!("{LOOK}; git branch --show-current")),
        "aside\nfirst\nside\n"
    );
}

pub(super) async fn the_checked_out_branch_moves_only_with_all_of_its_files(harness: &Harness) {
    let work = harness.repository("work", "echo old | tee a b");
    let sandbox = harness.copy_of(&work).await;
    run(&*sandbox, "echo new | tee a b; git commit -qam second").await;
    let changes = sandbox.changes().await.unwrap();
    let look = format!("{LOOK}; git branch | wc -l");
    changes.apply(&work, &ApplyOptions::new().only(["a"])).await.unwrap();
    assert_eq!(on_host(&work, &look), " M a\nfirst\n2\n");
    changes.apply_to(&work).await.unwrap();
    assert_eq!(on_host(&work, &look), "second\nfirst\n1\n");
}

pub(super) async fn a_rewritten_or_removed_history_destroys_no_commit_of_the_users(
    harness: &Harness,
) {
    for (name, script, now, said) in [
        (
            "amend",
            "git commit -q --amend -m amended; git branch -qD old",
            "amended\n",
            "main was rewritten",
        ),
        ("remove", "rm -rf .git", "first\n", "no commits are taken from .git"),
        ("damage", "echo junk > .git/refs/heads/old", "first\n", "no commits are taken from .git"),
        (
            "replace",
            "rm -rf .git; git init -q -b main; git add -A; git commit -qm fresh",
            "fresh\n",
            "main was rewritten",
        ),
    ] {
        let work = harness.repository(name, "echo a > a");
        on_host(&work, "git branch old $(git commit-tree -m aside HEAD^{tree})");
        let sandbox = harness.copy_of(&work).await;
        run(&*sandbox, script).await;
        let changes = sandbox.changes().await.unwrap();
        let applied = changes.apply(&work, &ApplyOptions::new()).await.unwrap();
        let notes = [changes.notes(), &applied.notes].concat().join("\n");
        assert!(notes.contains(said), "{name}: {notes}");
        assert_eq!(on_host(&work, LOOK), now, "{name}");
        assert_eq!(
            on_host(&work, "git log --all --format=%s | grep -c 'first\\|aside'"),
            "2\n",
            "{name}"
        );
    }
}

pub(super) async fn rules_and_hidden_files_cover_the_paths_that_commits_touch(harness: &Harness) {
    let work = harness.repository("work", "echo .env > .gitignore; echo HUSH > .env; echo a > a");
    // Neither file is left in the work tree, so only the commits show it.
    let aside = |file: &str| {
        format!(
            "git checkout -qb side; echo x > {file}; git add -f {file}; git commit -qm aside; git checkout -q main; echo b > a"
        )
    };
    let rules = Rules::builder().change(Verdict::Deny, "Makefile").build().unwrap();
    let builder = harness.builder().policy(rules).workspace(Workspace::copy_on_write(&work));

    let denied = builder.create().await.unwrap();
    run(&*denied, &aside("Makefile")).await;
    let changes = denied.changes().await.unwrap();
    assert!(matches!(changes.apply_to(&work).await, Err(Error::Denied(_))));
    changes.apply(&work, &ApplyOptions::new().only(["a"])).await.unwrap();
    assert_eq!(on_host(&work, "git log --all --format=%s; cat a; git checkout -q a"), "first\nb\n");

    let hiding = builder.create().await.unwrap();
    run(&*hiding, &aside(".env")).await;
    assert_eq!(hiding.changes().await.unwrap().refs()[0].withheld, Some(Withheld::HiddenOnHost));
    apply(&*hiding, &work).await;
    assert_eq!(on_host(&work, "git branch; cat .env a"), "* main\nHUSH\nb\n");
}

pub(super) async fn the_hosts_git_runs_nothing_that_the_sandbox_wrote(harness: &Harness) {
    let work = harness.repository("work", "echo a > a");
    let marks = harness.directory("marks", "");
    let mark = format!("touch {}/ran", marks.display());
    on_host(&work, "git config core.hooksPath hooks");
    let sandbox = harness.copy_of(&work).await;
    let script = format!(
        "echo b > a; git commit -qam second; mkdir hooks
        for hook in reference-transaction post-index-change; do echo '{mark}' > hooks/$hook; done; chmod +x hooks/*
        git config core.fsmonitor '{mark}'; git config filter.x.clean '{mark}'; echo '* filter=x' > .gitattributes"
    );
    run(&*sandbox, &script).await;
    let with_hooks =
        ApplyOptions::new().only(["a", "hooks", ".gitattributes"]).include_git_control_files(true);
    sandbox.changes().await.unwrap().apply(&work, &with_hooks).await.unwrap();
    assert_eq!(on_host(&marks, "ls"), "");
    assert_eq!(
        on_host(&work, &format!("git log -1 --format=%s; git branch probe; ls {marks:?}")),
        "second\nran\n"
    );
}

pub(super) async fn an_unfinished_merge_or_rebase_is_respected_on_either_side(harness: &Harness) {
    const DIVERGED: &str = "git checkout -qb other; echo other > a; git commit -qam other
        git checkout -q main; echo main > a; git commit -qam main";
    for operation in ["merge", "rebase"] {
        let work = harness.repository(operation, "echo start | tee a b");
        on_host(&work, DIVERGED);
        let look = "cat a b .git/HEAD; git status --short; git rev-parse main";
        let before = on_host(&work, look);
        let sandbox = harness.copy_of(&work).await;
        run(&*sandbox, &format!("! git {operation} other")).await;
        let refusal = sandbox.changes().await.unwrap().apply_to(&work).await.unwrap_err();
        assert!(matches!(&refusal, Error::Unfinished(why) if why.contains(operation)), "{refusal}");
        assert_eq!(on_host(&work, look), before);

        run(
            &*sandbox,
            &format!("git {operation} --abort; echo sandbox > b; git commit -qam sandbox"),
        )
        .await;
        let before =
            on_host(&work, &format!("git {operation} other > /dev/null 2>&1 || :; {look}"));
        apply(&*sandbox, &work).await;
        assert_eq!(on_host(&work, look), before, "{operation}");
        assert_eq!(
            on_host(&work, &format!("git show cofferdam/{}/main:b", sandbox.id())),
            "sandbox\n"
        );
    }
}

pub(super) async fn every_stash_the_notes_and_the_flags_of_the_index_come_home(harness: &Harness) {
    let work = harness.repository("work", "echo start | tee a skipped assumed");
    let sandbox = harness.copy_of(&work).await;
    let script =
        "for word in one two; do echo $word > a; git stash -q; done; git notes add -m noted
        git update-index --skip-worktree skipped; git update-index --assume-unchanged assumed
        echo new > intended; git add -N intended";
    let look = "git ls-files -v; git status --short; git notes show";
    let inside = run(&*sandbox, &format!("{script}; {look}")).await;
    apply(&*sandbox, &work).await;
    assert_eq!(on_host(&work, look), inside);
    let stashed =
        "for name in $(git branch --list 'cofferdam/*'); do git show $name:a; done | sort";
    assert_eq!(on_host(&work, stashed), "one\ntwo\n");
}

pub(super) async fn several_sandboxes_each_get_a_branch_and_touch_no_checkout(harness: &Harness) {
    let work = harness.repository("work", "echo start | tee a gone; echo built > .gitignore");
    let sandboxes =
        [("first", harness.copy_of(&work).await), ("second", harness.copy_of(&work).await)];
    let look = format!("{LOOK}; cat a; git branch --show-current");
    let before =
        on_host(&work, &format!("echo user > a; git commit -qam user; echo dirty > a; {look}"));
    for (name, sandbox) in &sandboxes {
        let to = async |branch: &str| {
            let options = ApplyOptions::new().include_ignored(false).branch(branch);
            sandbox.changes().await.unwrap().apply(&work, &options).await
        };
        run(
            &**sandbox,
            &format!("echo {name} > a; git commit -qam {name}; rm gone; echo x | tee loose built"),
        )
        .await;
        to(name).await.unwrap();
        run(&**sandbox, "echo later > loose").await;
        to(name).await.unwrap();
        let on_branch = format!(
            "git ls-tree --name-only {name}; git show {name}:a {name}:loose; git log -1 --format=%s {name}~"
        );
        assert_eq!(
            on_host(&work, &on_branch),
            format!(".gitignore\na\nloose\n{name}\nlater\n{name}\n")
        );
        for (branch, cause) in
            [("main", "checked out"), ("-x", "not a name"), ("a..b", "not a name")]
        {
            let refusal = to(branch).await.unwrap_err().to_string();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
    let taken = ApplyOptions::new().branch("first");
    let refusal = sandboxes[1].1.changes().await.unwrap().apply(&work, &taken).await.unwrap_err();
    assert!(refusal.to_string().contains("commits that the work lacks"), "{refusal}");
    assert_eq!(on_host(&work, &look), before);
}
