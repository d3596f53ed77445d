//! Saved work, and the end of a sandbox.

use std::sync::Arc;
use std::time::Duration;

use super::harness::{FINGERPRINT, Harness, attempt, changed, on_host, run, until, wait_for};
use crate::audit::MemorySink;
use crate::storage::{VolumeStore, WorkState, WorkStore};
use crate::{Access, ApplyOptions, ByteSize, Command, Ending, Limits, Outcome, Workspace};

const BEFORE: &str = "mkdir -p gone remade; echo old | tee edited gone/a remade/a same";
const WORK: &str = "echo new > edited; rm -r gone remade; mkdir -p remade closed; echo new | tee remade/b closed/c; touch same; chmod 500 closed";

pub(super) async fn work_is_saved_however_the_sandbox_ends(harness: &Harness) {
    let store = WorkStore::open(harness.directory("store", "")).unwrap();
    for ending in ["destroyed", "dropped", "expired"] {
        let work = harness.directory(ending, BEFORE);
        let limits = Limits::new().with_idle_timeout(Duration::from_secs(if ending == "expired" {
            2
        } else {
            600
        }));
        let builder = harness.builder().limits(limits).workspace(Workspace::copy_on_write(&work));
        let builder = builder.save_work_in(&store).work_label("ending", ending);
        let unchanged = builder.create().await.unwrap();
        run(&*unchanged, "touch same").await;
        unchanged.destroy().await.unwrap();
        assert!(!store.contains(unchanged.id()));

        let sandbox = builder.create().await.unwrap();
        let id = sandbox.id();
        let inside = run(&*sandbox, &format!("{{ {WORK}; }} > /dev/null; {FINGERPRINT}")).await;
        let state = async || store.find(id).await.unwrap().unwrap().state();
        assert_eq!(state().await, WorkState::Running);
        match ending {
            "destroyed" => drop(sandbox.destroy().await.unwrap()),
            "expired" => assert_eq!(sandbox.ended().await, Ending::Idle),
            _ => {}
        }
        drop(sandbox);
        until(async || state().await != WorkState::Running).await;

        let saved = store.find(id).await.unwrap().unwrap();
        assert_eq!((saved.state(), saved.label("ending")), (WorkState::Saved, Some(ending)));
        saved.changes().await.unwrap().apply_to(saved.directory().unwrap()).await.unwrap();
        assert_eq!(on_host(&work, &format!("{FINGERPRINT}; chmod 700 closed")), inside, "{ending}");
        assert_eq!(state().await, WorkState::Applied);
        saved.remove().await.unwrap();
    }
    store.prune(Duration::MAX, ByteSize::bytes(0)).await.unwrap();
    assert_eq!(on_host(store.path(), "find . ! -type d"), "");
}

pub(super) async fn saved_work_has_no_secret_and_no_sandbox_sees_the_store(harness: &Harness) {
    let state = harness.directory("state", "");
    let store = WorkStore::open(state.join("store")).unwrap();
    let work = harness.repository("work", "echo a > a; git config http.extraheader HUSH");
    on_host(&work, "echo HUSH > .env");
    let builder = harness.builder().save_work_in(&store);
    let sandbox =
        builder.clone().workspace(Workspace::copy_on_write(&work)).create().await.unwrap();
    run(&*sandbox, "echo visible | tee a .env; git config core.pager less").await;
    let secrets = "grep -rl HUSH . | wc -l";
    assert_eq!(on_host(store.path(), secrets), "0\n");
    sandbox.destroy().await.unwrap();
    assert_eq!(changed(&*sandbox).await, ["A .env", "M .git/config", "M a"]);
    assert_eq!(on_host(store.path(), &format!("{secrets}; grep -rq visible .")), "0\n");

    for exposing in
        [builder.clone().workspace(Workspace::read_only(&state)), builder.readable(&state)]
    {
        let refusal = exposing.create().await.unwrap_err().to_string();
        assert!(refusal.contains("saved work"), "{refusal}");
    }
}

pub(super) async fn an_apply_of_saved_work_can_be_undone_with_its_commits(harness: &Harness) {
    let store = WorkStore::open(harness.directory("store", "")).unwrap();
    let work = harness.repository("work", BEFORE);
    let look = "git status --short; git branch --show-current; git log --format=%s; cat edited; ls";
    let before = on_host(&work, &format!("echo dirty > edited; {look}"));
    let builder = harness.builder().workspace(Workspace::copy_on_write(&work)).save_work_in(&store);
    let sandbox = builder.create().await.unwrap();
    let script = format!(
        "echo new > edited; rm -r gone; git checkout -qb side; git commit -qam second; {look}"
    );
    let inside = run(&*sandbox, &script).await;
    sandbox.destroy().await.unwrap();

    let saved = store.find(sandbox.id()).await.unwrap().unwrap();
    for _ in 0..2 {
        saved.changes().await.unwrap().apply_to(&work).await.unwrap();
        assert_eq!(on_host(&work, look), inside);
        saved.undo(&work, &ApplyOptions::new()).await.unwrap();
        assert_eq!(on_host(&work, look), before);
    }
    sandbox.changes().await.unwrap().apply_to(&work).await.unwrap();
    let built_upon = on_host(&work, &format!("git commit -q --allow-empty -m user; {look}"));
    let refusal = saved.undo(&work, &ApplyOptions::new()).await.unwrap_err().to_string();
    assert!(refusal.contains("newer commits"), "{refusal}");
    assert_eq!(on_host(&work, look), built_upon);
}

pub(super) async fn an_ended_sandbox_can_be_read_and_the_trail_says_what_ended_it(
    harness: &Harness,
) {
    let lifetime = Duration::from_secs(4);
    for (limits, ending, outcome) in [
        (Limits::new().with_lifetime(lifetime), Ending::Lifetime, Outcome::Timeout),
        (Limits::new().with_idle_timeout(Duration::from_secs(1)), Ending::Idle, Outcome::Timeout),
        (Limits::new(), Ending::Stopped, Outcome::Success),
    ] {
        let log = Arc::new(MemorySink::new());
        let sandbox = harness.builder().limits(limits).audit(log.clone()).create().await.unwrap();
        assert!(sandbox.time_remaining().unwrap() <= limits.lifetime().unwrap());
        run(&*sandbox, "echo work > a; touch ticks; while sleep 0.05; do echo >> ticks; done > /dev/null 2>&1 &").await;
        assert!(sandbox.ending().is_none() && sandbox.time_remaining() > Some(Duration::ZERO));
        if ending == Ending::Stopped {
            sandbox.stop().await.unwrap();
        }
        assert_eq!(sandbox.ended().await, ending);
        assert_eq!(sandbox.time_remaining(), Some(Duration::ZERO));

        let ticks = sandbox.read("ticks").await.unwrap();
        tokio::time::sleep(Duration::from_millis(200)).await;
        assert_eq!(sandbox.read("ticks").await.unwrap(), ticks);
        assert_eq!(changed(&*sandbox).await, ["A a", "A ticks"]);
        assert!(
            sandbox.exec(Command::new("true")).await.is_err()
                && sandbox.write("b", "").await.is_err()
        );

        sandbox.destroy().await.unwrap();
        let records = log.records();
        let end = records.iter().rfind(|record| record.event == "sandbox").unwrap();
        assert_eq!(
            (end.result, end.details["ended_by"].as_str()),
            (outcome, Some(&*ending.to_string()))
        );
    }
}

pub(super) async fn shared_directories_keep_the_last_writes_and_their_times(harness: &Harness) {
    let volumes = VolumeStore::open(harness.directory("volumes", "")).unwrap();
    let volume = volumes.create("cache", "unnamed", ByteSize::mib(8)).unwrap();
    let work = harness.directory("work", "");
    let builder = harness.builder().limits(Limits::new().with_lifetime(Duration::from_secs(5)));
    let builder = builder.workspace(Workspace::read_write(&work)).volume(
        volume.clone(),
        "/cache",
        Access::Write,
    );
    let sandbox = builder.create().await.unwrap();
    run(&*sandbox, "echo a | tee a $COFFERDAM_VOLUMES/cache/a").await;
    run(&*sandbox, "touch -d @1000000000 a $COFFERDAM_VOLUMES/cache/a").await;
    assert!(
        attempt(&*sandbox, "echo last | tee last $COFFERDAM_VOLUMES/cache/last; sleep 60")
            .await
            .timed_out()
    );
    sandbox.destroy().await.unwrap();
    for directory in [work, volume.directory()] {
        assert_eq!(on_host(&directory, "cat last; stat -c %Y a"), "last\n1000000000\n");
    }
}

pub(super) async fn saved_work_is_resumed_and_still_merges_with_the_users_edits(harness: &Harness) {
    let store = WorkStore::open(harness.directory("store", "")).unwrap();
    let work =
        harness.repository("work", &format!("seq 30 > text; echo built > .gitignore; {BEFORE}"));
    let builder = harness.builder().workspace(Workspace::copy_on_write(&work)).save_work_in(&store);
    let first = builder.create().await.unwrap();
    let script =
        "git checkout -qb topic; rm -r gone; git commit -qam second; sed -i 's/^2$/sandbox/' text
        echo staged > edited; git add edited; echo ignored > built";
    run(&*first, script).await;
    let state = "git log --format=%s; git status -sb; cat built";
    let before = run(&*first, state).await;
    first.destroy().await.unwrap();

    // After the pause, the freeze knows the edited file by its inode.
    on_host(&work, "sed -i 's/^28$/user/' text; sleep 0.1");
    let saved = store.find(first.id()).await.unwrap().unwrap();
    let second = builder.create().await.unwrap();
    assert!(second.resume_work(&saved.changes().await.unwrap()).await.unwrap().is_empty());
    assert_eq!(run(&*second, state).await, before);

    let merging = ApplyOptions::new().merge(true);
    let applied = second.changes().await.unwrap().apply(&work, &merging).await.unwrap();
    assert_eq!(
        on_host(&work, "grep '[a-z]' text; git log -1 --format=%s topic"),
        "sandbox\nuser\nsecond\n"
    );
    let copy = store.find(applied.saved_as.unwrap()).await.unwrap().unwrap();
    copy.undo(&work, &merging).await.unwrap();
    assert_eq!(on_host(&work, "grep '[a-z]' text; cat gone/a"), "user\nold\n");
}

pub(super) async fn a_later_sandbox_goes_on_with_the_work_byte_for_byte(harness: &Harness) {
    let store = WorkStore::open(harness.directory("store", "")).unwrap();
    let work = harness.repository("work", &format!("seq 30 > text; {BEFORE}"));
    let builder = harness.builder().save_work_in(&store);
    let first = builder.clone().workspace(Workspace::copy_on_write(&work)).create().await.unwrap();
    let script = "echo one > same; git stash -q; echo two > same; git stash -q; git notes add -m note
        git update-ref refs/remotes/origin/main HEAD; git worktree add -q tree; git checkout -qb topic
        echo topic > text; git commit -qam topic; git checkout -q main; echo main > text; git commit -qam main
        git merge topic || :; git bisect start || :";
    run(&*first, &format!("{script}; {WORK}; echo shut > shut")).await;
    let look = format!(
        "{FINGERPRINT}; find . -name objects -prune -o -type f -printf '%p %T@\\n' | LC_ALL=C sort"
    );
    let before = run(&*first, &format!("{look}; chmod 0 shut")).await;
    first.destroy().await.unwrap();
    on_host(&work, "echo user > edited; git commit -qam user; rm -r gone");

    for _ in 0..2 {
        let saved = store.find(first.id()).await.unwrap().unwrap();
        let later = builder.clone().workspace(saved.workspace()).create().await.unwrap();
        assert_eq!(later.work_id(), Some(saved.id()));
        assert!(later.notes().concat().contains("has moved on"), "{:?}", later.notes());
        let script = format!("stat -c %a shut; chmod 644 shut; {look}; chmod 0 shut");
        assert_eq!(run(&*later, &script).await, format!("0\n{before}"));
        later.destroy().await.unwrap();
    }
    assert_eq!(store.list().await.unwrap().len(), 1);
}

pub(super) async fn a_stop_lets_processes_end_in_good_order_and_then_kills_them(harness: &Harness) {
    let sandbox = harness.empty().await;
    let waiting = |on_signal: &str| {
        Command::shell(format!("trap '{on_signal}' TERM; echo ready; while :; do sleep 0.05; done"))
    };
    let mut tidy = sandbox.spawn(waiting("sleep 0.2; touch clean; exit 3")).await.unwrap();
    let mut stubborn = sandbox.spawn(waiting("")).await.unwrap();
    wait_for(&mut tidy, "ready").await;
    wait_for(&mut stubborn, "ready").await;
    sandbox.stop().await.unwrap();
    assert_eq!(tidy.wait().await.unwrap().code(), Some(3));
    assert_eq!(stubborn.wait().await.unwrap().signal(), Some(9));
    assert_eq!(changed(&*sandbox).await, ["A clean"]);
}
