use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use cofferdam_runtime::Error;

use super::faults::{acting_at, killed_at, refuse_rename_flags};
use super::*;
use crate::apply::recovery::{journals_in, recover_all, recover_in};
use crate::apply::undo::Undo;

const BEFORE: &str = "mkdir gone to-file; for name in a b to-dir gone/c to-file/d; do echo old $name > $name; done; ln -s a link";
const WORK: &str = "echo new > a; rm -r b gone to-file to-dir; mkdir -p to-dir/deep; echo new | tee added to-file to-dir/deep/e
    ln -sf added link; chmod 750 to-dir";

fn worked_on() -> Scene {
    let scene = Scene::new(BEFORE);
    scene.sandbox(WORK);
    scene
}

/// Applies everything, and returns the work from which that can be undone.
fn apply_all(scene: &Scene) -> WorkDirectory {
    let applied = scene.apply(&ApplyOptions::new()).unwrap();
    WorkDirectory::new(scene.work.store(), &applied.saved_as.unwrap())
}

fn undo(scene: &Scene, work: &WorkDirectory, options: &ApplyOptions) -> Result<Applied> {
    Undo { work, target: &scene.project(), is_original: true, options, job: &Job::default() }.run()
}

fn journal_count(scene: &Scene) -> usize {
    journals_in(scene.work.store()).read_dir().map_or(0, Iterator::count)
}

#[test]
fn an_apply_that_is_killed_at_any_point_is_whole_or_absent_after_recovery() {
    for refuses_flags in [false, true] {
        refuse_rename_flags(refuses_flags);
        let mut outcomes = [0, 0];
        for point in 0.. {
            let scene = worked_on();
            let states = [scene.user(FINGERPRINT), scene.sandbox(FINGERPRINT)];
            if !killed_at(point, || drop(scene.apply(&ApplyOptions::new()))) {
                break;
            }
            // The recovery is cut off too, once.
            killed_at(point % 7, || drop(recover_in(&scene.project(), Some(scene.work.store()))));
            recover_in(&scene.project(), Some(scene.work.store())).unwrap();
            let now = scene.user(FINGERPRINT);
            let outcome = states.iter().position(|state| *state == now);
            outcomes[outcome.unwrap_or_else(|| {
                panic!("point {point}, flags refused: {refuses_flags}\n{now}")
            })] += 1;
            assert_eq!(journal_count(&scene), 0);
        }
        assert!(outcomes[0] > 10 && outcomes[1] > 0, "{outcomes:?}");
    }
}

#[test]
fn an_apply_that_waits_for_one_that_is_then_killed_stays_whole() {
    for point in 0.. {
        let scene = worked_on();
        let (start, started) = std::sync::mpsc::channel();
        let (changes, project) = (scene.changes(), scene.project());
        let second = std::thread::spawn(move || {
            started.recv().ok()?;
            Some(changes.apply_now(&project, &ApplyOptions::new(), &Job::default()))
        });
        let start_the_second_and_die = move || {
            start.send(()).unwrap();
            std::thread::sleep(Duration::from_millis(50));
            resume_unwind(Box::new("killed"))
        };
        let first = AssertUnwindSafe(|| drop(scene.apply(&ApplyOptions::new())));
        acting_at(point, start_the_second_and_die, || catch_unwind(first));
        let Some(result) = second.join().unwrap() else {
            return assert!(point > 10);
        };

        assert!(result.is_ok(), "point {point}: {result:?}");
        recover_in(&scene.project(), Some(scene.work.store())).unwrap();
        assert_eq!(scene.user(FINGERPRINT), scene.sandbox(FINGERPRINT), "point {point}");
    }
}

#[test]
fn a_file_that_the_user_saves_at_any_point_is_never_lost() {
    let saves = [
        "echo user > a",
        "echo user > new; mv new a",
        "echo user >> b",
        "echo user > added",
        "echo user > gone/own",
    ];
    for (refuses_flags, save) in
        [false, true].into_iter().flat_map(|refuses| saves.map(|save| (refuses, save)))
    {
        refuse_rename_flags(refuses_flags);
        let mut conflicts = 0;
        for point in 0.. {
            let scene = worked_on();
            let project = scene.project();
            // The directory may be gone by then, and the user would be told so.
            let act =
                move || drop(sh(&project, &format!("({save}) 2>/dev/null || touch ../failed")));
            let Some(result) = acting_at(point, act, || scene.apply(&ApplyOptions::new())) else {
                break;
            };
            if scene.root.path().join("failed").exists() {
                continue;
            }
            let context =
                format!("{save} at point {point}, flags refused: {refuses_flags}: {result:?}");
            assert_ne!(
                scene.user("grep -rl user . --exclude-dir='.cofferdam*' || :"),
                "",
                "{context}"
            );
            if result.is_err() {
                conflicts += 1;
                assert_eq!(
                    scene.user("cat to-dir to-file/d"),
                    "old to-dir\nold to-file/d\n",
                    "{context}"
                );
            }
        }
        assert_eq!(conflicts == 0, save.contains("gone"), "{save}");
    }
}

#[test]
fn an_undo_puts_everything_back_even_if_it_is_killed() {
    for point in 0.. {
        let scene = worked_on();
        let before = scene.user(FINGERPRINT);
        let work = apply_all(&scene);
        let was_killed =
            killed_at(point, || drop(undo(&scene, &work, &ApplyOptions::new()).unwrap()));
        if was_killed {
            undo(&scene, &work, &ApplyOptions::new()).unwrap();
        }
        assert_eq!(scene.user(FINGERPRINT), before, "point {point}");
        assert!(
            undo(&scene, &work, &ApplyOptions::new())
                .unwrap_err()
                .to_string()
                .contains("left to undo")
        );
        if !was_killed {
            assert_eq!(sh(work.path(), "cat undone-1/added"), "new\n");
            break;
        }
    }
}

#[test]
fn an_undo_changes_nothing_over_a_later_edit_and_takes_a_selection() {
    let scene = worked_on();
    let work = apply_all(&scene);
    let edited = scene.user(&format!("echo user >> a; {FINGERPRINT}"));
    let refusal = undo(&scene, &work, &ApplyOptions::new()).unwrap_err().to_string();
    assert!(refusal.ends_with("later changes to a"), "{refusal}");
    assert_eq!(scene.user(FINGERPRINT), edited);

    undo(&scene, &work, &ApplyOptions::new().only(["gone", "added"])).unwrap();
    assert_eq!(
        scene.user("cat a gone/c; ls"),
        "new\nuser\nold gone/c\na\ngone\nlink\nto-dir\nto-file\n"
    );
}

#[test]
fn a_project_that_was_moved_keeps_its_journal_until_it_is_found() {
    for (place, is_found_by_itself) in [("renamed", true), ("elsewhere/moved", false)] {
        let scene = worked_on();
        let before = scene.user(FINGERPRINT);
        assert!(killed_at(8, || drop(scene.apply(&ApplyOptions::new()))));
        sh(scene.root.path(), &format!("mkdir elsewhere; mv project {place}"));
        let moved = scene.root.path().join(place);
        assert_ne!(sh(&moved, FINGERPRINT), before);

        let outcomes = recover_all(&journals_in(scene.work.store()));
        assert_eq!((outcomes.len(), outcomes[0].is_ok()), (1, is_found_by_itself), "{outcomes:?}");
        assert_eq!(journal_count(&scene), usize::from(!is_found_by_itself));
        recover_in(&moved, Some(scene.work.store())).unwrap();
        assert_eq!((sh(&moved, FINGERPRINT), journal_count(&scene)), (before, 0));
    }
}

#[test]
fn a_cancelled_apply_undoes_itself() {
    let scene = worked_on();
    let before = scene.user(FINGERPRINT);
    let changes = scene.changes();
    let progress = WorkProgress::new();
    let job = Job::new(&progress);
    let result = acting_at(
        6,
        move || progress.cancel(),
        || changes.apply_now(&scene.project(), &ApplyOptions::new(), &job),
    );
    assert!(matches!(result, Some(Err(Error::Io { .. }))), "{result:?}");
    assert_eq!(scene.user(FINGERPRINT), before);
}
