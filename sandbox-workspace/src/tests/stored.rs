use super::*;
use crate::changes::changeset::Manifest;
use crate::changes::node::Node;
use crate::format::StoredPath;
use crate::saved::Summary;

/// Stores the scene's changes with a right checksum, after `forge` has had its way with them.
fn stored_and_read(
    scene: &Scene,
    forge: impl FnOnce(&mut Manifest),
) -> std::io::Result<ChangesHandle> {
    let mut changeset = scene.collector.collect(Detail::Content, &Job::default()).unwrap();
    forge(&mut changeset.manifest);
    scene.work.write_changes(&changeset, &Summary::default()).unwrap();
    Ok(ChangesHandle::of_live(scene.work.read_changes()?, &scene.collector))
}

fn committed() -> Scene {
    let scene = Scene::new("git init -q; git commit -q --allow-empty -m first");
    scene.sandbox("echo new > a; git add a; git commit -qm second");
    scene
}

#[test]
fn forged_changes_are_refused_with_their_cause() {
    type Forgery = fn(&mut Manifest);
    let forgeries: [(Forgery, &str); 7] = [
        (|manifest| manifest.differences[0].path = "../escaped".into(), "unsafe path"),
        (|manifest| manifest.differences[0].path = "/tmp/escaped".into(), "unsafe path"),
        (|manifest| manifest.differences[0].path = ".git/hooks/pre-commit".into(), "never applied"),
        (
            |manifest| manifest.differences[0].new = Some(Node::Directory { mode: 0o4755 }),
            "never applied",
        ),
        (|manifest| manifest.repositories[0].work_tree = "../other".into(), "unsafe way"),
        (|manifest| manifest.repositories[0].refs[0].name = "--stdin".into(), "unsafe way"),
        (|manifest| manifest.repositories[0].refs[0].after = Some("--help".into()), "unsafe way"),
    ];
    let scene = committed();
    assert!(stored_and_read(&scene, |_| {}).is_ok());
    for (forge, cause) in forgeries {
        let refusal = stored_and_read(&scene, forge).err().unwrap().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_forged_file_beneath_a_link_is_not_written() {
    let scene = committed();
    let outside = scene.root.path().join("outside");
    std::fs::create_dir(&outside).unwrap();
    let forged = stored_and_read(&scene, |manifest| {
        let mut beneath = manifest.differences[0].clone();
        beneath.path = "a/escaped".into();
        manifest.differences[0].new = Some(Node::Symlink(StoredPath(outside.clone())));
        manifest.differences.push(beneath);
    });
    assert!(
        forged.unwrap().apply_now(&scene.project(), &ApplyOptions::new(), &Job::default()).is_err()
    );
    assert_eq!(outside.read_dir().unwrap().count(), 0);
}

#[test]
fn damaged_content_is_refused_and_changes_nothing() {
    let scene = committed();
    let stored = stored_and_read(&scene, |_| {}).unwrap();
    sh(
        scene.work.path(),
        "printf X | dd of=content-1 conv=notrunc status=none bs=1 seek=$(($(stat -c %s content-1) - 1))",
    );
    let refusal =
        stored.apply_now(&scene.project(), &ApplyOptions::new(), &Job::default()).unwrap_err();
    assert!(refusal.to_string().contains("does not match its checksum"), "{refusal}");
    assert_eq!(scene.user("ls -A; git log --format=%s"), ".git\nfirst\n");
}
