use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{Directory, LayerStore, Node, Snapshot, read_in_place};

fn describe(tree: &Directory) -> BTreeMap<PathBuf, String> {
    let mut described = BTreeMap::new();
    tree.walk(Path::new(""), &mut |path, node| {
        let text = match node {
            Node::File(file) => format!("file {:?}", file.read(path).unwrap()),
            Node::Symlink(target) => format!("link {target:?}"),
            _ => "directory".into(),
        };
        described.insert(path.into(), text);
    });
    described
}

fn with_file(store: &LayerStore, beneath: &Snapshot, path: &str, content: &[u8]) -> Snapshot {
    let draft = store.draft();
    let mut tree = beneath.tree().clone();
    tree.put(path.as_ref(), Some(Node::File(draft.add(path.as_ref(), 0o644, content).unwrap())));
    draft.publish(beneath, &tree).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(11), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_stack_shows_what_was_published_by_its_index_and_by_its_directories(
        edits in prop::collection::vec(("[ab](/[ab]){0,2}", 0..4u8), 1..20),
    ) {
        let directory = tempfile::tempdir().unwrap();
        let store = LayerStore::open(directory.path()).unwrap();
        let mut snapshot = Snapshot::default();
        let mut wanted = Directory::default();
        let draft_of_model = LayerStore::temporary(directory.path());
        for (step, (path, kind)) in edits.iter().enumerate() {
            let path = Path::new(path);
            let node = match kind {
                0 => None,
                1 => Some(Node::Directory(Directory::default())),
                2 => Some(Node::Symlink(step.to_string().into())),
                _ => Some(Node::File(draft_of_model.draft().add(path, 0o644, &[step as u8][..]).unwrap())),
            };
            wanted.put(path, node);
            snapshot = store.compact(store.publish(&snapshot, &wanted).unwrap(), 0).unwrap();
        }
        prop_assert!(snapshot.depth() <= 12);
        let names = snapshot.names();
        let lower = snapshot.lower_directories().unwrap_or_default();
        drop(snapshot);
        prop_assert_eq!(describe(store.load(&names).unwrap().tree()), describe(&wanted));

        let lay = |beneath: Directory, layer: &PathBuf| read_in_place(layer, &beneath).unwrap();
        if !lower.is_empty() {
            let as_an_overlay_shows_it = lower.iter().rev().fold(Directory::default(), lay);
            prop_assert_eq!(describe(&as_an_overlay_shows_it), describe(&wanted));
        }
    }
}

#[test]
fn a_collection_takes_only_layers_that_are_neither_named_nor_open() {
    let directory = tempfile::tempdir().unwrap();
    let store = LayerStore::open(directory.path()).unwrap();
    let [named, open, unneeded] =
        [0; 3].map(|_| with_file(&store, &Snapshot::default(), "a", b"a"));
    let names = named.names();
    let gone = unneeded.names();
    drop((named, unneeded));
    let writing = store.draft();
    writing.add("a".as_ref(), 0o644, &b"a"[..]).unwrap();
    fs::create_dir_all(directory.path().join("killed/files")).unwrap();

    assert_eq!(store.collect(|| Ok(HashSet::from_iter(names.clone()))).unwrap(), 2);
    assert_eq!(directory.path().read_dir().unwrap().count(), 3);
    assert!(store.load(&names).is_ok() && store.load(&open.names()).is_ok());
    assert!(store.load(&gone).unwrap_err().to_string().contains("it is missing"));
}

#[test]
fn a_damaged_layer_is_refused_with_its_cause() {
    type Damage = fn(&Path) -> std::io::Result<()>;
    let damages: [(Damage, &str); 4] = [
        (|layer| fs::write(layer.join("index"), "cofferdam index 1\nother"), "checksum"),
        (|layer| fs::write(layer.join("index"), "cofferdam index 2\n"), "version 2"),
        (|layer| fs::remove_file(layer.join("files/a")), "has lost it"),
        (|layer| fs::write(layer.join("files/a"), "b"), "has been changed"),
    ];
    for (damage, cause) in damages {
        let directory = tempfile::tempdir().unwrap();
        let store = LayerStore::open(directory.path()).unwrap();
        let names = with_file(&store, &Snapshot::default(), "a", b"a").names();
        let read = || store.load(&names)?.tree().read("a".as_ref());
        assert_eq!(read().unwrap().unwrap(), b"a");
        damage(&directory.path().join(&names[0])).unwrap();
        let refusal = read().unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn old_versions_of_a_file_do_not_pile_up() {
    let directory = tempfile::tempdir().unwrap();
    let store = LayerStore::temporary(directory.path());
    let mut snapshot = Snapshot::default();
    for _ in 0..11 {
        snapshot = store.compact(with_file(&store, &snapshot, "a", &vec![0; 20 << 20]), 0).unwrap();
        assert!(directory.path().read_dir().unwrap().count() <= 5);
    }
    drop(snapshot);
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn an_adoption_that_was_cut_off_is_finished_by_the_next() {
    let directory = tempfile::tempdir().unwrap();
    let store = LayerStore::open(&directory.path().join("layers")).unwrap();
    let upper = directory.path().join("upper");
    fs::create_dir(&upper).unwrap();
    fs::write(upper.join("b"), "b").unwrap();
    let beneath = with_file(&store, &Snapshot::default(), "a", b"a");

    let whole = describe(store.adopt(&upper, "adopted", &beneath).unwrap().tree());
    assert_eq!(whole.len(), 2);
    fs::remove_file(directory.path().join("layers/adopted/index")).unwrap();
    assert_eq!(describe(store.adopt(&upper, "adopted", &beneath).unwrap().tree()), whole);
}
