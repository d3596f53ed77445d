//! The history of the work, and going back in it.

use std::path::PathBuf;

use super::harness::{Harness, attempt, changed, on_host, run, until, wait_for};
use crate::audit::MemorySink;
use crate::storage::WorkStore;
use crate::{Command, Error, History, Level, Restriction, Sandbox, SyncOptions, Workspace};

const TREE: &str = "seq 20 > f; mkdir d; echo g > d/g; ln -s f link; echo build > .gitignore";
const LOOK: &str = "find . -name .git -prune -o -name build -prune -o -printf '%p %y %m %l\\n' | sort; cat f d/g 2>&1 || :; git log --format=%s 2>&1 || :";

fn project(harness: &Harness) -> PathBuf {
    harness.repository("work", TREE)
}

/// Each step as its causes and its files.
fn outline(history: &History) -> Vec<String> {
    assert_eq!(history.notes, [""; 0]);
    let line = |step: &crate::Step| {
        let causes: Vec<_> = step.causes.iter().map(|cause| cause.command.as_str()).collect();
        let files: Vec<_> = step.files.iter().map(ToString::to_string).collect();
        format!("{}: {}", causes.join(" | "), files.join(", "))
    };
    history.steps.iter().map(line).collect()
}

async fn steps_of(sandbox: &dyn Sandbox) -> Vec<String> {
    outline(&sandbox.history().await.unwrap())
}

pub(super) async fn each_command_that_changes_files_is_a_step(harness: &Harness) {
    let work = project(harness);
    on_host(&work, "echo TOKEN=HUSH-1234 > .env");
    let sandbox = harness.copy_of(&work).await;
    let unchanging = "cat f; touch f; git status; mkdir -p build/x; date > build/x/o; echo own > .env; date > /tmp/t";
    for script in ["echo 1 > n; exit 3", unchanging, "echo 2 > n", unchanging, "git add n; rm -r d"]
    {
        attempt(&*sandbox, script).await;
    }
    sandbox.write("written", "w").await.unwrap();
    let history = sandbox.history().await.unwrap();
    let expected = [
        "echo 1 > n; exit 3: A n",
        "echo 2 > n: M n",
        "git add n; rm -r d: D d/g, M .git/",
        "write written: A written",
    ];
    assert_eq!(outline(&history), expected);
    assert_eq!(history.steps[0].causes[0].exit, Some(3));

    let second = sandbox.changes_in(2).await.unwrap();
    assert!(second.patch().await.unwrap().ends_with(b"-1\n+2\n"));
    assert!(matches!(second.apply_to(&work).await, Err(Error::Invalid { .. })));
    let missing = sandbox.changes_in(5).await.unwrap_err().to_string();
    assert!(missing.contains("the newest is 4"), "{missing}");
}

pub(super) async fn each_shell_of_a_long_command_is_a_step(harness: &Harness) {
    let plain = harness.builder().workspace(Workspace::copy_on_write(project(harness)));
    // With a log, every program goes to the host, and not just the shells.
    let logged =
        plain.clone().audit(MemorySink::new()).waive(Restriction::Programs).create().await.unwrap();
    let sees_shells = logged.enforcement().level(Restriction::Programs) != Level::Absent;
    // As an agent does, it takes the output of its calls, and writes a file itself in between. Its last shell
    // waits for the step before it, which would otherwise name the agent too if that had ended by then.
    let nested = "sh -c 'touch b'; sh -c 'touch c'";
    let agent = format!(
        "out=$(sh -c 'touch a'); sh -c 'cat a'; sleep 1; : > own; out=$(sh -c \"{nested}\"); sh -c 'rm a'; sh -c :"
    );
    for sandbox in [logged, plain.create().await.unwrap()] {
        attempt(&*sandbox, &agent).await;
        let steps = steps_of(&*sandbox).await;
        if sees_shells {
            let own = format!("{agent}: A own");
            assert_eq!(steps, ["touch a: A a", &own, &format!("{nested}: A b, A c"), "rm a: D a"]);
        } else {
            assert_eq!(steps, [format!("{agent}: A b, A c, A own")]);
        }
    }
}

pub(super) async fn writers_side_by_side_are_all_named(harness: &Harness) {
    let sandbox = harness.copy_of(&project(harness)).await;
    let server = "echo ready; read line";
    let mut child = sandbox.spawn(Command::shell(server).stdin_piped()).await.unwrap();
    wait_for(&mut child, "ready").await;
    attempt(&*sandbox, "touch a").await;
    assert_eq!(steps_of(&*sandbox).await, [format!("touch a | {server}: A a")]);
}

pub(super) async fn a_rewind_brings_all_back_and_leaves_ignored_files_and_processes(
    harness: &Harness,
) {
    let sandbox = harness.copy_of(&project(harness)).await;
    let mut looks = vec![run(&*sandbox, LOOK).await];
    for script in [
        "echo 2 >> f; chmod 755 d/g; git commit -qam two; mkdir -p new/build; echo kept > new/build/o; touch new/n",
        "rm -rf d .git link; echo file > d; mkdir link; echo 3 > f",
    ] {
        run(&*sandbox, script).await;
        looks.push(run(&*sandbox, LOOK).await);
    }
    let ticking = "while sleep 0.02; do echo >> ~/ticks; done";
    let _process = sandbox.spawn(Command::shell(ticking)).await.unwrap();
    run(&*sandbox, "touch ~/before; sleep 0.02").await;
    for step in [1, 2, 1] {
        assert!(sandbox.rewind(step).await.unwrap().step.is_some());
        assert_eq!(run(&*sandbox, LOOK).await, looks[step as usize]);
    }
    assert_eq!(
        run(&*sandbox, "find f d/g -newer ~/before; git fsck --no-dangling").await,
        "f\nd/g\n"
    );
    assert_eq!(sandbox.rewind(1).await.unwrap().step, None);

    sandbox.rewind(0).await.unwrap();
    assert_eq!(run(&*sandbox, "cat new/build/o; rm -r new ~/ticks").await, "kept\n");
    assert_eq!(run(&*sandbox, LOOK).await, looks[0]);
    assert_eq!(changed(&*sandbox).await, [""; 0]);
    until(async || attempt(&*sandbox, "test -e ~/ticks").await.success()).await;
}

pub(super) async fn a_revert_takes_one_step_out_or_changes_nothing(harness: &Harness) {
    let sandbox = harness.copy_of(&project(harness)).await;
    for script in [
        "sed -i s/^2$/first/ f; touch early",
        "sed -i s/^10$/second/ f; rm -r d; git commit -qam second",
        "sed -i s/^18$/third/ f",
        "sed -i s/first/again/ f",
        "git tag only",
    ] {
        run(&*sandbox, script).await;
    }
    let reverted = sandbox.revert(2).await.unwrap();
    assert!(reverted.notes.concat().contains(".git stays"), "{reverted:?}");
    let look = "grep '[a-z]' f; cat d/g early; git log -1 --format=%s";
    assert_eq!(run(&*sandbox, look).await, "again\nthird\ng\nsecond\n");

    let conflict = sandbox.revert(1).await.unwrap_err();
    assert!(
        matches!(&conflict, Error::RevertConflict { paths } if *paths == [PathBuf::from("f")]),
        "{conflict}"
    );
    assert!(sandbox.revert(5).await.unwrap_err().to_string().contains("only git's own files"));
    assert_eq!(run(&*sandbox, look).await, "again\nthird\ng\nsecond\n");
    assert_eq!(steps_of(&*sandbox).await[5..], ["revert step 2: A d/g, M f"]);
}

pub(super) async fn a_fork_starts_from_any_step_with_the_newest_ignored_files(harness: &Harness) {
    let work = project(harness);
    let parent = harness.copy_of(&work).await;
    for number in 1..=3 {
        run(
            &*parent,
            &format!("echo {number} > n; touch {number}; mkdir -p build; echo {number} > build/o"),
        )
        .await;
    }
    let fork = parent.fork().at_step(2).await.unwrap();
    assert_eq!(run(&*fork, "cat n build/o; find n -newer build/o").await, "2\n3\nn\n");
    assert_eq!(run(&*parent, "cat n").await, "3\n");
    attempt(&*fork, "rm 1").await;
    assert_eq!(
        steps_of(&*fork).await,
        ["the work that the sandbox began with: A 1, A 2, A n", "rm 1: D 1"]
    );
    fork.changes().await.unwrap().apply_to(&work).await.unwrap();
    assert_eq!(on_host(&work, "git status --short"), "?? 2\n?? n\n");
    assert!(matches!(parent.fork().at_step(4).await, Err(Error::Invalid { .. })));
}

pub(super) async fn going_back_past_a_sync_takes_nothing_from_the_user(harness: &Harness) {
    let work = project(harness);
    let sandbox = harness.copy_of(&work).await;
    attempt(&*sandbox, "touch own").await;
    on_host(&work, "echo user > users; echo late >> .gitignore");
    sandbox.sync(&SyncOptions::new()).await.unwrap();
    attempt(&*sandbox, "touch late").await;
    assert_eq!(steps_of(&*sandbox).await, ["touch own: A own", "sync: M .gitignore, A users"]);
    assert!(sandbox.revert(2).await.unwrap_err().to_string().contains("the user's own work"));

    run(&*sandbox, "rm late").await;
    for step in [1, 2, 1] {
        sandbox.rewind(step).await.unwrap();
        assert_eq!(sandbox.stat("users").await.is_ok(), step == 2);
        assert_eq!(changed(&*sandbox).await, ["A own"]);
    }
    assert!(sandbox.revert(3).await.unwrap_err().to_string().contains("the user's own work"));
    sandbox.sync(&SyncOptions::new()).await.unwrap();
    assert_eq!(run(&*sandbox, "cat users").await, "user\n");
}

pub(super) async fn steps_outlive_their_sandbox(harness: &Harness) {
    let store = WorkStore::open(harness.directory("store", "")).unwrap();
    let builder = harness.builder().save_work_in(&store);
    let first = builder
        .clone()
        .workspace(Workspace::copy_on_write(project(harness)))
        .create()
        .await
        .unwrap();
    attempt(&*first, "echo 1 > n").await;
    attempt(&*first, "rm -r d").await;
    first.destroy().await.unwrap();
    let find = async || store.find(first.id()).await.unwrap().unwrap();

    let second = builder.workspace(find().await.workspace()).create().await.unwrap();
    attempt(&*second, "echo 2 > n").await;
    second.destroy().await.unwrap();
    let saved = find().await;
    assert_eq!(
        outline(&saved.history().await.unwrap()),
        ["echo 1 > n: A n", "rm -r d: D d/g", "echo 2 > n: M n"]
    );

    saved.revert(2).await.unwrap();
    assert_eq!(find().await.file_count(), 1);
    saved.rewind(0).await.unwrap();
    assert_eq!(find().await.file_count(), 0);
    let fork = store.find(saved.fork(Some(2)).await.unwrap()).await.unwrap().unwrap();
    let third = harness.on(fork.workspace()).await;
    assert_eq!(run(&*third, "cat n; test ! -e d").await, "1\n");
}
