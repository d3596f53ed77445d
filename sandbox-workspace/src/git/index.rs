//! Just enough of git's index format (versions 2 to 4) to tell what is tracked and clean, to compare
//! two indexes, and to edit entries. Any other file is treated as plain bytes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cofferdam_layers::{RegularFile, Stamp, Timestamp};
use sha1::{Digest, Sha1};
use sha2::Sha256;

/// The most that is read of an index: some two million entries.
pub(crate) const LARGEST: u64 = 256 << 20;

const SHA1_LENGTH: usize = 20;
const SHA256_LENGTH: usize = 32;
// Offsets in an entry. The flags follow the object's id.
const CHANGED: usize = 0;
const MODIFIED: usize = 8;
const INODE: usize = 20;
const MODE: usize = 24;
const USER: usize = 28;
const GROUP: usize = 32;
const SIZE: usize = 36;
const OBJECT: usize = 40;
// Bits in the first byte of the flags.
const ASSUME_UNCHANGED: u8 = 0x80;
const EXTENDED: u8 = 0x40;
const STAGE: u8 = 0x30;
// A bit in the first byte of the extended flags.
const INTENT_TO_ADD: u8 = 0x20;

pub(crate) fn is_index(path: &Path) -> bool {
    path.ends_with("index") && super::control::within_git(path).is_some()
}

/// One tracked path.
pub(crate) struct IndexEntry<'a> {
    pub(crate) path: &'a Path,
    /// Where its flags are in the index.
    flags_at: usize,
    /// The entry's bytes before its path.
    fixed: &'a [u8],
    id_length: usize,
}

impl IndexEntry<'_> {
    fn number(&self, at: usize) -> u32 {
        number(self.fixed, at).unwrap_or_default()
    }

    fn time(&self, at: usize) -> Timestamp {
        Timestamp { seconds: self.number(at).into(), nanos: self.number(at + 4) }
    }

    fn flags(&self) -> u8 {
        self.fixed[OBJECT + self.id_length]
    }

    fn extended_flags(&self) -> u8 {
        self.fixed.get(OBJECT + self.id_length + 2).copied().unwrap_or_default()
    }

    /// Whether `git add --intent-to-add` made it.
    pub(crate) fn is_intended(&self) -> bool {
        self.extended_flags() & INTENT_TO_ADD != 0
    }

    pub(crate) fn object_id(&self) -> String {
        hex::encode(&self.fixed[OBJECT..OBJECT + self.id_length])
    }

    /// Whether git has noted just this version of the file.
    pub(crate) fn has_stamp(&self, stamp: Stamp) -> bool {
        self.time(CHANGED) == stamp.changed && self.number(INODE) == stamp.inode as u32
    }

    pub(crate) fn summary(&self) -> FileSummary {
        FileSummary {
            modified: self.time(MODIFIED),
            size: self.number(SIZE),
            is_executable: self.number(MODE) & 0o100 != 0,
            is_plain: self.flags() & (EXTENDED | STAGE) == 0,
        }
    }
}

/// What git noted of a file when it last saw that the file held the staged content.
#[derive(Clone, Copy)]
pub(crate) struct FileSummary {
    pub(crate) modified: Timestamp,
    pub(crate) size: u32,
    pub(crate) is_executable: bool,
    is_plain: bool,
}

impl FileSummary {
    /// Whether the file is still that one. One that was written just before the index could have been
    /// written again within the same tick, so it does not count.
    pub(crate) fn matches(&self, file: &RegularFile, index_written: Timestamp) -> bool {
        self.is_plain
            && self.modified.seconds == file.modified.seconds
            && u64::from(self.size) == file.size
            && self.is_executable == (file.mode & 0o100 != 0)
            && file.modified < index_written
    }
}

fn number(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Calls `visit` with each entry, and returns the length of the ids. Nothing if it is no index.
pub(crate) fn entries(index: &[u8], visit: impl FnMut(IndexEntry<'_>)) -> Option<usize> {
    // The index does not say which hash it uses, but the lengths of the names fit only one.
    let fits = |id_length: &usize| parse(index, *id_length, |_| {}).is_some();
    let id_length = [SHA1_LENGTH, SHA256_LENGTH].into_iter().find(fits)?;
    parse(index, id_length, visit).map(|()| id_length)
}

fn parse(index: &[u8], id_length: usize, mut visit: impl FnMut(IndexEntry<'_>)) -> Option<()> {
    let version = number(index, 4)?;
    if !index.starts_with(b"DIRC") || !(2..=4).contains(&version) {
        return None;
    }
    let mut start = 12;
    let mut path = Vec::new();
    for _ in 0..number(index, 8)? {
        let flags_at = start + OBJECT + id_length;
        let flags = index.get(flags_at..flags_at + 2)?;
        let flags_length = if flags[0] & EXTENDED == 0 { 2 } else { 4 };
        let fixed = index.get(start..flags_at + flags_length)?;
        let mut at = start + fixed.len();
        // Version 4 says how much to drop from the end of the previous path.
        let kept = if version == 4 { path.len().checked_sub(varint(index, &mut at)?)? } else { 0 };
        let length = index.get(at..)?.iter().position(|&byte| byte == 0)?;
        path.truncate(kept);
        path.extend(&index[at..at + length]);
        let stated_length = usize::from(u16::from_be_bytes([flags[0], flags[1]]) & 0xfff);
        if path.len().min(0xfff) != stated_length || path.len() > 1 << 16 {
            return None;
        }
        visit(IndexEntry { path: OsStr::from_bytes(&path).as_ref(), flags_at, fixed, id_length });
        start +=
            if version == 4 { at + length + 1 - start } else { (at + length + 8 - start) & !7 };
    }
    (start + id_length <= index.len()).then_some(())
}

fn varint(bytes: &[u8], at: &mut usize) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = *bytes.get(*at)?;
        *at += 1;
        value = value.checked_mul(128)?.checked_add(usize::from(byte & 0x7f))?;
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?;
    }
}

/// A digest of what an index stages. Every `git status` rewrites the cached file times, so those do not
/// count.
pub(crate) fn staged_digest(index: &[u8]) -> [u8; 32] {
    let mut hasher = Sha256::new();
    let parsed = entries(index, |entry| {
        hasher.update(&entry.fixed[MODE..MODE + 4]);
        hasher.update(&entry.fixed[OBJECT..OBJECT + entry.id_length]);
        hasher.update([entry.flags() & (STAGE | ASSUME_UNCHANGED), entry.extended_flags()]);
        hasher.update(entry.path.as_os_str().as_bytes());
        hasher.update(b"\0");
    });
    match parsed {
        Some(_) => hasher.finalize().into(),
        None => Sha256::digest(index).into(),
    }
}

/// Sets or clears the mark that keeps git from looking at a file. Nothing if that changes nothing.
pub(crate) fn assume_unchanged(
    mut index: Vec<u8>,
    mark: bool,
    is_chosen: impl Fn(&Path) -> bool,
) -> Option<Vec<u8>> {
    let mut to_flip = Vec::new();
    let id_length = entries(&index, |entry| {
        if (entry.flags() & ASSUME_UNCHANGED != 0) != mark && is_chosen(entry.path) {
            to_flip.push(entry.flags_at);
        }
    })?;
    if to_flip.is_empty() {
        return None;
    }
    for at in to_flip {
        index[at] ^= ASSUME_UNCHANGED;
    }
    Some(with_new_checksum(index, id_length))
}

/// Makes entries stand for other copies of their files, which belong to `owner`.
pub(crate) fn restamp(
    mut index: Vec<u8>,
    owner: u32,
    mut stamp_of_copy: impl FnMut(&IndexEntry<'_>) -> Option<Stamp>,
) -> Option<Vec<u8>> {
    let mut stamps = Vec::new();
    let id_length = entries(&index, |entry| {
        let start = entry.flags_at - entry.id_length - OBJECT;
        stamps.extend(stamp_of_copy(&entry).map(|stamp| (start, stamp)));
    })?;
    for (start, Stamp { inode, changed }) in stamps {
        let times = [(CHANGED, changed.seconds as u32), (CHANGED + 4, changed.nanos)];
        for (at, value) in
            times.into_iter().chain([(INODE, inode as u32), (USER, owner), (GROUP, owner)])
        {
            index[start + at..][..4].copy_from_slice(&value.to_be_bytes());
        }
    }
    Some(with_new_checksum(index, id_length))
}

fn with_new_checksum(mut index: Vec<u8>, id_length: usize) -> Vec<u8> {
    index.truncate(index.len() - id_length);
    let checksum = match id_length {
        SHA1_LENGTH => Sha1::digest(&index).to_vec(),
        _ => Sha256::digest(&index).to_vec(),
    };
    index.extend(checksum);
    index
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::{RngSeed, TestRunner};

    use super::*;

    const PATH: &str = ".git/index";

    fn git(directory: &Path, args: &[&str]) -> String {
        let output = Command::new("git").args(args).current_dir(directory).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn git_reads_our_marks_in_every_version_and_damage_is_survived() {
        for (version, hash) in [("2", "sha1"), ("3", "sha1"), ("4", "sha1"), ("2", "sha256")] {
            let repo = tempfile::tempdir().unwrap();
            git(repo.path(), &["init", "-q", "--object-format", hash]);
            for name in ["a", "a-long-name", "a-longer-name", "z"] {
                std::fs::write(repo.path().join(name), name).unwrap();
            }
            git(repo.path(), &["add", "a", "a-long-name", "a-longer-name"]);
            git(repo.path(), &["add", if version == "2" { "-v" } else { "--intent-to-add" }, "z"]);
            git(repo.path(), &["update-index", "--index-version", version]);
            let original = std::fs::read(repo.path().join(PATH)).unwrap();

            let marked =
                assume_unchanged(original.clone(), true, |path| path == "a-longer-name").unwrap();
            std::fs::write(repo.path().join(PATH), &marked).unwrap();
            assert_eq!(
                git(repo.path(), &["ls-files", "-v"]),
                "H a\nH a-long-name\nh a-longer-name\nH z\n"
            );
            git(repo.path(), &["fsck"]);
            assert_ne!(staged_digest(&original), staged_digest(&marked));
            let unmarked = assume_unchanged(marked, false, |_| true).unwrap();
            assert_eq!(unmarked[..original.len() - 32], original[..original.len() - 32]);
            git(repo.path(), &["rm", "-qf", "a"]);
            let fewer = std::fs::read(repo.path().join(PATH)).unwrap();
            assert_ne!(staged_digest(&original), staged_digest(&fewer));

            let config = ProptestConfig {
                rng_seed: RngSeed::Fixed(5),
                failure_persistence: None,
                ..ProptestConfig::default()
            };
            let damage = (0..original.len(), any::<u8>(), 0..original.len());
            let check = |(at, byte, cut): (usize, u8, usize)| {
                let mut damaged = original.clone();
                damaged[at] = byte;
                damaged.truncate(cut.max(at));
                let length = damaged.len();
                prop_assert!(
                    assume_unchanged(damaged, true, |_| true)
                        .is_none_or(|marked| marked.len() == length)
                );
                Ok(())
            };
            TestRunner::new(config).run(&damage, check).unwrap();
        }
    }
}
