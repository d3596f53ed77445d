use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sha2::{Digest, Sha256};

use super::*;

/// An archive with a right checksum. Each member is a type, a name, and a link's target or a content.
fn archive(version: u64, members: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let manifest = format!("{{\"version\":{version}}}");
    let mut bytes = Vec::new();
    let digest = "0".repeat(64);
    let first = (EntryType::Regular, MANIFEST, &*manifest);
    let last = (EntryType::Regular, CHECKSUM, &*digest);
    for (kind, name, text) in [&[first], members, &[last]].concat() {
        let mut header = tar::Header::new_gnu();
        let mut content = String::new();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        match kind {
            EntryType::Symlink | EntryType::Link => header.set_link_name_literal(text).unwrap(),
            _ => content = text.into(),
        }
        header.set_size(content.len() as u64);
        header.set_mode(0o6755);
        header.set_mtime(1);
        header.set_cksum();
        bytes.extend(header.as_bytes());
        if name == CHECKSUM {
            content = hex::encode(Sha256::digest(&bytes));
        }
        bytes.extend(content.as_bytes());
        bytes.resize(bytes.len().next_multiple_of(512), 0);
    }
    bytes
}

fn refusal(bytes: &[u8]) -> String {
    unpack(bytes, "test".as_ref()).unwrap_err().to_string()
}

const ROOT: (EntryType, &str, &str) = (EntryType::Directory, "base", "");

#[test]
fn a_sound_one_opens_without_its_set_id_bits() {
    let snapshot =
        unpack(&archive(1, &[ROOT, (EntryType::Regular, "base/a", "x")])[..], "test".as_ref())
            .unwrap();
    let workspace = Workspace::from_snapshot(&snapshot);
    let Some(Source::Taken { state, .. }) = crate::snapshot::source_of(&workspace).unwrap() else {
        unreachable!()
    };
    let root = state.current[Part::Workspace].lower_directories().unwrap().remove(0);
    assert_eq!(root.join("a").metadata().unwrap().permissions().mode() & 0o7777, 0o755);
    drop((snapshot, workspace));
    assert!(!root.exists());
}

#[test]
fn a_hostile_one_is_refused_and_writes_nothing_outside() {
    use EntryType::{Char, Fifo, GNULongName, GNUSparse, Link, Regular, Symlink};
    let outside = tempfile::tempdir().unwrap();
    let place = outside.path().to_str().unwrap();
    let long = "a".repeat(100_000);
    let absolute = format!("{place}/x");
    let climbing = format!("base/../../../..{place}/x");
    for (members, cause) in [
        (vec![(Regular, &*absolute, "x")], "no such part"),
        (vec![(Regular, &*climbing, "x")], "plain relative"),
        (vec![(Symlink, "base/out", place), (Regular, "base/out/x", "x")], "base/out/x"),
        (vec![(Symlink, "base/x", &*absolute), (Regular, "base/x", "x")], "base/x"),
        (vec![(Symlink, "layer/out", place), (Regular, "layer/out/x", "x")], "in no directory"),
        (vec![(Symlink, "base", place)], "no path"),
        (vec![(Link, "base/x", "/etc/passwd")], "no file"),
        (vec![(Char, "base/x", "")], "no file"),
        (vec![(Fifo, "layer/x", "")], "no file"),
        (vec![(GNUSparse, "base/x", "")], "test"),
        (vec![(GNULongName, "././@LongLink", &*long), (Regular, "base/x", "")], "64 KiB"),
    ] {
        let said = refusal(&archive(1, &[vec![ROOT], members].concat()));
        assert!(said.contains(cause), "{said}");
        assert_eq!(outside.path().read_dir().unwrap().count(), 0);
    }
    assert!(refusal(&archive(3, &[])).contains("version 3"));
    assert!(refusal(b"").contains("no cofferdam snapshot"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_damage_up_to_the_checksums_end_is_noticed(at in any::<prop::sample::Index>(), flip in 1u8..) {
        let mut bytes = archive(1, &[ROOT, (EntryType::Regular, "base/a", "x"), (EntryType::Regular, "layer/b", "y")]);
        let at = at.index(bytes.len() - 448);
        prop_assert!(refusal(&bytes[..at]).starts_with("invalid snapshot"));
        bytes[at] ^= flip;
        prop_assert!(refusal(&bytes).starts_with("invalid snapshot"));
    }
}
