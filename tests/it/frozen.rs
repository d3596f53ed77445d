//! Freezing a directory: what is copied, what is shared, and what is left out.

use std::path::PathBuf;

use cofferdam::storage::WorkStore;
use cofferdam::{ApplyOptions, ByteSize, Sandbox, SandboxBuilder, SyncOptions, Workspace};
use tempfile::{TempDir, tempdir};

use crate::support::{assert_has, builder, fail, on_host, run};

const COMMIT: &str = "git -c user.name=test -c user.email=test@example.test commit -q";

struct Project(TempDir);

impl Project {
    fn new(setup: &str) -> Self {
        let project = Self(tempdir().unwrap());
        on_host(project.0.path(), &format!("mkdir work; cd work; {setup}"));
        project
    }

    fn directory(&self) -> PathBuf {
        self.0.path().join("work")
    }

    fn sh(&self, script: &str) -> String {
        on_host(&self.directory(), script)
    }

    fn builder(&self) -> SandboxBuilder {
        let store = WorkStore::open(self.0.path().join("store")).unwrap();
        builder().save_work_in(store).workspace(Workspace::copy_on_write(self.directory()))
    }

    async fn start(&self) -> Box<dyn Sandbox> {
        self.builder().create().await.unwrap()
    }
}

#[tokio::test]
async fn only_gits_objects_are_linked_and_a_later_start_or_a_fork_copies_nothing_again() {
    let project = Project::new(&format!(
        "head -c 2M /dev/urandom > large; git init -q; git add -A; {COMMIT} -m first; sleep 0.05"
    ));
    let first = project.start().await;
    assert_eq!(project.sh("find . -type f -links +1 | grep -vc .git/objects/ || :; find .git/objects -type f -links 1"), "0\n");

    project.sh("echo later > small");
    let second = project.start().await;
    run(&*second, "head -c 2M /dev/urandom > own").await;
    let forks = [second.fork().await.unwrap(), second.fork().await.unwrap()];
    run(&*forks[0], "echo more >> own; echo more >> large; cat small").await;
    assert_eq!(run(&*forks[1], "wc -c < own").await, "2097152\n");
    let copies = |name| {
        project.sh(&format!("find ../store/layers -name {name} -printf '%i\\n' | sort -u | wc -l"))
    };
    assert_eq!([copies("large"), copies("own")], ["1\n", "1\n"]);
    assert_eq!(run(&*first, "ls").await, "large\n");
}

#[tokio::test]
async fn many_starts_with_edits_between_keep_the_stack_shallow() {
    let project = Project::new("true");
    for round in 0..40 {
        project.sh(&format!("echo {round} > {round}; rm -f ./{}", round - 3));
        let sandbox = project.start().await;
        assert_eq!(run(&*sandbox, "cat *").await, project.sh("cat *"));
        sandbox.destroy().await.unwrap();
    }
    assert!(project.sh("ls ../store/layers | wc -l").trim().parse::<u32>().unwrap() <= 13);
}

#[tokio::test]
async fn a_directory_that_the_user_keeps_changing_is_frozen_with_a_sound_repository() {
    let project = Project::new(&format!(
        "seq 2000 | xargs touch; git init -q; git add -A; {COMMIT} -m first"
    ));
    let busy = format!(
        "for n in $(seq 400); do test -e ../enough && break; echo $n > a; git add a; {COMMIT} -m $n; test $((n % 5)) != 0 || git gc -q --prune=now; done"
    );
    let mut user = std::process::Command::new("sh")
        .args(["-c", &busy])
        .current_dir(project.directory())
        .spawn()
        .unwrap();
    for _ in 0..8 {
        let sandbox = project.start().await;
        run(&*sandbox, "git fsck --no-dangling; test -z \"$(find .git -name '*.lock')\"; git commit -q --allow-empty -m inside").await;
    }
    project.sh("touch ../enough");
    user.wait().unwrap();
}

#[tokio::test]
async fn a_readable_directory_in_the_workspace_is_shown_live_and_is_not_copied() {
    let project =
        Project::new("mkdir -p sets/data; head -c 3M /dev/urandom > sets/data/large; echo old > a");
    let limited = Workspace::copy_on_write(project.directory()).copy_limit(ByteSize::mib(1));
    let builder =
        project.builder().workspace(limited).readable(project.directory().join("sets/data"));
    let sandbox = builder.create().await.unwrap();
    project.sh("echo live > sets/data/later");
    assert_eq!(run(&*sandbox, "cat sets/data/later; echo new > a").await, "live\n");
    assert_has(&fail(&*sandbox, "touch sets/data/own").await, "Read-only");
    assert!(sandbox.sync(&SyncOptions::new()).await.unwrap().is_empty());
    sandbox.destroy().await.unwrap();
    sandbox.changes().await.unwrap().apply_to(project.directory()).await.unwrap();
    assert_eq!(project.sh("cat a; ls sets/data; find ../store -size +1M"), "new\nlarge\nlater\n");
}

#[tokio::test]
async fn a_large_build_cache_is_left_out_and_named_and_a_virtual_environment_is_not() {
    // Reserved blocks count as content, and take no time to write.
    let project = Project::new(
        "mkdir target small venv; touch target/CACHEDIR.TAG small/CACHEDIR.TAG venv/CACHEDIR.TAG venv/pyvenv.cfg
        fallocate -l 1100M target/large",
    );
    let sandbox = project.start().await;
    assert_has(&sandbox.notes().concat(), "target/ is left out");
    assert_eq!(run(&*sandbox, "ls; touch a").await, "small\nvenv\n");
    sandbox.changes().await.unwrap().apply_to(project.directory()).await.unwrap();

    project.sh("mv target/large venv");
    let limited = Workspace::copy_on_write(project.directory()).copy_limit(ByteSize::gib(1));
    let refusal = project.builder().workspace(limited).create().await.unwrap_err().to_string();
    assert_has(&refusal, "most of it in venv");
}

#[tokio::test]
async fn a_base_that_is_damaged_is_made_anew() {
    for damage in [
        "rm -r ../store/layers/*",
        "echo >> $(echo ../store/layers/*)/index",
        "echo >> $(echo ../store/bases/*)/base",
    ] {
        let project = Project::new("echo old > a; sleep 0.05");
        project.start().await.destroy().await.unwrap();
        project.sh(damage);
        assert_eq!(run(&*project.start().await, "cat a").await, "old\n", "{damage}");
    }
}

#[tokio::test]
async fn in_a_reftable_repository_the_commits_of_both_sides_survive() {
    let project = Project::new(&format!(
        "echo old | tee a b; git init -q -b main --ref-format=reftable; git add -A; {COMMIT} -m first"
    ));
    let sandbox = project.start().await;
    run(&*sandbox, "echo new > a; git commit -qam sandbox").await;
    project.sh(&format!("echo new > b; {COMMIT} -am user"));
    sandbox.sync(&SyncOptions::new()).await.unwrap();
    run(&*sandbox, "git rebase -q host/main").await;
    sandbox.changes().await.unwrap().apply_to(project.directory()).await.unwrap();
    assert_eq!(
        project.sh("git fsck --no-dangling; git status --short; git log --format=%s"),
        "sandbox\nuser\nfirst\n"
    );
}

#[tokio::test]
async fn the_state_of_jj_is_withheld_with_a_note() {
    let project = Project::new(&format!(
        "git init -q; mkdir .jj; echo '/*' > .jj/.gitignore; echo old > .jj/state; {COMMIT} --allow-empty -m first"
    ));
    let sandbox = project.start().await;
    run(&*sandbox, "echo new | tee .jj/state a").await;
    let changes = sandbox.changes().await.unwrap();
    assert_has(&changes.notes().concat(), ".jj is withheld");
    changes.apply(project.directory(), &ApplyOptions::new()).await.unwrap();
    assert_eq!(project.sh("cat .jj/state a"), "old\nnew\n");
}

#[tokio::test]
async fn git_inside_trusts_the_frozen_files_and_still_sees_one_renamed_over_its_like() {
    let setup = format!(
        "echo one > a; echo two > b; echo HUSH > .env; touch -d @1000000000 a b; git init -q; git add -A; {COMMIT} -m first
        git worktree add -q ../tree; touch -d @1000000000 ../tree/*; git -C ../tree status -s; sleep 0.05"
    );
    let project = Project::new(&setup);
    for directory in ["../tree", "."] {
        let workspace = Workspace::copy_on_write(project.directory().join(directory));
        let sandbox = project.builder().workspace(workspace).create().await.unwrap();
        // This command believes the index, and reads no file.
        assert_eq!(run(&*sandbox, "git diff-files --name-only").await, "", "{directory}");
        assert_eq!(run(&*sandbox, "mv b a; git status --short").await, " M a\n D b\n");
        let changes = sandbox.changes().await.unwrap();
        changes
            .apply(sandbox.host_directory().unwrap(), &ApplyOptions::new().branch("moved"))
            .await
            .unwrap();
        assert_eq!(project.sh("git show moved:a; git branch -qD moved"), "two\n");
    }
}
