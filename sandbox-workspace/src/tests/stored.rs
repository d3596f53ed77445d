use cofferdam_layers::format::StoredPath;

use super::*;
use crate::git::change::RepositoryChange;
use crate::state::Origin;

fn committed() -> Scene {
    let scene = Scene::new("git init -q; git commit -q --allow-empty -m first");
    scene.sandbox("echo new > a; git add a; git commit -qm second");
    scene
}

#[test]
fn a_forged_state_is_refused_with_its_cause() {
    let forgeries: [fn(&mut Origin); 4] = [
        |origin| origin.repositories[0].work_tree = "../other".into(),
        |origin| origin.repositories[0].common = "/tmp/escaped".into(),
        |origin| origin.repositories[0].own = "../../escaped".into(),
        |origin| _ = origin.hidden.insert(StoredPath("../escaped".into())),
    ];
    let scene = committed();
    let sound = scene.work.read_state().unwrap();
    for forge in forgeries {
        let mut forged = sound.clone();
        forge(Arc::make_mut(&mut forged.origin));
        scene.work.write_state(&forged, Durability::Unsynced).unwrap();
        let refusal = scene.work.read_state().unwrap_err().to_string();
        assert!(refusal.contains("unsafe path"), "{refusal}");
    }
}

#[test]
fn a_stored_change_with_a_name_that_git_would_misread_is_not_well_formed() {
    let forgeries: [fn(&mut RepositoryChange); 5] = [
        |change| change.work_tree = "../other".into(),
        |change| change.refs[0].name = "--stdin".into(),
        |change| change.refs[0].after = Some("--help".into()),
        |change| change.head_after.branch = Some("refs/heads/a\ndelete refs/heads/b".into()),
        |change| change.index[0].path = "../escaped".into(),
    ];
    let sound = committed().changes().changeset.repositories[0].change.clone();
    assert!(sound.is_well_formed());
    for forge in forgeries {
        let mut forged = sound.clone();
        forge(&mut forged);
        assert!(!forged.is_well_formed(), "{forged:?}");
    }
}

#[test]
fn a_file_beneath_a_link_is_not_written() {
    let scene = committed();
    let outside = scene.root.path().join("outside");
    std::fs::create_dir(&outside).unwrap();
    let mut forged = scene.changes();
    let differences = &mut Arc::get_mut(&mut forged.changeset).unwrap().differences;
    let mut beneath = differences[0].clone();
    beneath.path = "a/escaped".into();
    differences[0].new = Some(cofferdam_layers::Node::Symlink(outside.clone()));
    differences.push(beneath);
    assert!(forged.apply_now(&scene.project(), &ApplyOptions::new(), &Job::default()).is_err());
    assert_eq!(outside.read_dir().unwrap().count(), 0);
}

#[test]
fn damaged_content_is_refused_and_changes_nothing() {
    let scene = committed();
    let stored = scene.changes();
    sh(scene.work.store(), "printf X | dd of=$(echo layers/*/files/a) conv=notrunc status=none");
    let refusal =
        stored.apply_now(&scene.project(), &ApplyOptions::new(), &Job::default()).unwrap_err();
    assert!(refusal.to_string().contains("damaged"), "{refusal}");
    assert_eq!(scene.user("ls -A; git log --format=%s"), ".git\nfirst\n");
}
