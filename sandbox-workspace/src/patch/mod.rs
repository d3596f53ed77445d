//! Writes changes in git's patch format.

mod binary;
pub(crate) mod hunks;

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_layers::Node;
use cofferdam_leftovers::{Readers, write_whole};
use cofferdam_runtime::{ApplyOptions, LineCounts, WorkStage};
use sha1::{Digest, Sha1};
use sha2::Sha256;

use crate::blocking::Job;
use crate::changes::{BUFFER_SIZE, Changeset, Difference};
use crate::git::control::within_git;
use crate::git::{EXECUTABLE, REGULAR, SYMLINK};

/// Larger text is written whole, as binary, instead of being compared in memory.
const LARGEST_TEXT: u64 = 128 << 20;

/// Writes the patch to a file, which gets its name only when it is whole.
pub(crate) fn save(
    changeset: &Changeset,
    options: &ApplyOptions,
    file: &Path,
    job: &Job,
) -> io::Result<()> {
    write_whole(file, Readers::Any, |file| write(changeset, options, file, job))
}

pub(crate) fn write(
    changeset: &Changeset,
    options: &ApplyOptions,
    out: impl Write,
    job: &Job,
) -> io::Result<()> {
    job.begin(WorkStage::Patching);
    let out = BufWriter::with_capacity(BUFFER_SIZE, Cancellable { out, job });
    let mut patch = Patch { out, changeset, job };
    for difference in changeset.choose(options) {
        job.count_file()?;
        if difference.withheld.is_none() && within_git(&difference.path).is_none() {
            patch.add(difference)?;
        }
    }
    patch.out.flush()
}

/// The lines added and removed in each text file.
pub(crate) fn line_counts(
    changeset: &Changeset,
    options: &ApplyOptions,
    job: &Job,
) -> io::Result<BTreeMap<PathBuf, LineCounts>> {
    job.begin(WorkStage::Patching);
    let patch = Patch { out: io::sink(), changeset, job };
    let mut counts = BTreeMap::new();
    for Difference { path, old, new, .. } in changeset.choose(options) {
        job.count_file()?;
        let sides = [old, new].map(|node| Side::new(path, node));
        if sides.iter().any(Option::is_some)
            && let Some((old, new)) = patch.text(sides[0])?.zip(patch.text(sides[1])?)
        {
            counts.insert(path.clone(), hunks::count_lines(&old, &new));
        }
    }
    Ok(counts)
}

/// Fails once the job is cancelled, so that one huge file does not keep the patch going.
struct Cancellable<'a, W> {
    out: W,
    job: &'a Job,
}

impl<W: Write> Write for Cancellable<'_, W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.job.check()?;
        self.out.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// One side of a file, as git sees it.
#[derive(Clone, Copy)]
struct Side<'a> {
    path: &'a Path,
    node: &'a Node,
    mode: u32,
    length: u64,
}

impl<'a> Side<'a> {
    fn new(path: &'a Path, node: &'a Option<Node>) -> Option<Self> {
        let node = node.as_ref()?;
        let side = |mode, length| Some(Self { path, node, mode, length });
        match node {
            Node::File(file) if !file.is_kept() => side(REGULAR, 0),
            Node::File(file) if file.mode & 0o100 == 0 => side(REGULAR, file.size),
            Node::File(file) => side(EXECUTABLE, file.size),
            Node::Symlink(target) => side(SYMLINK, target.as_os_str().len() as u64),
            Node::Directory(_) | Node::Special => None,
        }
    }
}

struct Patch<'a, W> {
    out: W,
    changeset: &'a Changeset,
    job: &'a Job,
}

impl<'a, W: Write> Patch<'a, W> {
    fn add(&mut self, Difference { path, old, new, .. }: &'a Difference) -> io::Result<()> {
        match (Side::new(path, old), Side::new(path, new)) {
            (None, None) => Ok(()),
            // With no base, the patch adds the whole file. git then refuses it over the user's version,
            // where a diff from that version would undo the user's edit.
            (Some(old), Some(new)) if old.node.as_file().is_some_and(|file| !file.is_kept()) => {
                self.file(path, None, Some(new))
            }
            (Some(old), Some(new)) if (old.mode == SYMLINK) != (new.mode == SYMLINK) => {
                self.file(path, Some(old), None)?;
                self.file(path, None, Some(new))
            }
            (old, new) => self.file(path, old, new),
        }
    }

    fn file(
        &mut self,
        path: &Path,
        old: Option<Side<'a>>,
        new: Option<Side<'a>>,
    ) -> io::Result<()> {
        let old_text = self.text(old)?;
        let new_text = self.text(new)?;
        let old_id = self.object_id(old, old_text.as_deref())?;
        let new_id = self.object_id(new, new_text.as_deref())?;
        let mut unchanged_mode = String::new();
        let modes = match (old.map(|old| old.mode), new.map(|new| new.mode)) {
            (None, Some(mode)) => format!("new file mode {mode:o}\n"),
            (Some(mode), None) => format!("deleted file mode {mode:o}\n"),
            (Some(old), Some(new)) if old != new => format!("old mode {old:o}\nnew mode {new:o}\n"),
            (mode, _) => {
                unchanged_mode = format!(" {:o}", mode.unwrap_or_default());
                String::new()
            }
        };
        if old_id == new_id && modes.is_empty() {
            return Ok(());
        }
        let path = self.changeset.patch_prefix.join(path);
        let before = quote("a/", &path);
        let after = quote("b/", &path);
        write!(self.out, "diff --git {before} {after}\n{modes}")?;
        if old_id == new_id {
            return Ok(());
        }
        writeln!(self.out, "index {old_id}..{new_id}{unchanged_mode}")?;
        let Some((old_text, new_text)) = old_text.zip(new_text) else {
            writeln!(self.out, "GIT binary patch")?;
            for side in [new, old] {
                let content = self.reader(side)?;
                binary::literal(&mut self.out, side.map_or(0, |side| side.length), content)?;
            }
            return Ok(());
        };
        if old_text != new_text {
            writeln!(self.out, "--- {}\n+++ {}", label(before, old), label(after, new))?;
            hunks::write(&mut self.out, &old_text, &new_text)?;
        }
        Ok(())
    }

    fn reader(&self, side: Option<Side<'a>>) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match side {
            Some(Side { path, node: Node::File(file), .. }) if file.is_kept() => {
                Box::new(file.open(path)?)
            }
            Some(Side { node: Node::Symlink(target), .. }) => {
                Box::new(target.as_os_str().as_bytes())
            }
            _ => Box::new(io::empty()),
        })
    }

    /// Returns `None` if the file is binary or too large.
    fn text(&self, side: Option<Side<'a>>) -> io::Result<Option<Vec<u8>>> {
        let length = side.map_or(0, |side| side.length);
        if length > LARGEST_TEXT {
            return Ok(None);
        }
        let mut content = Vec::with_capacity(length as usize + 1);
        self.reader(side)?.read_to_end(&mut content)?;
        Ok((!content.contains(&0)).then_some(content))
    }

    fn object_id(&self, side: Option<Side<'a>>, text: Option<&[u8]>) -> io::Result<String> {
        let is_sha256 = self.changeset.is_sha256;
        let Some(Side { length, .. }) = side else {
            return Ok("0".repeat(if is_sha256 { 64 } else { 40 }));
        };
        let content: Box<dyn Read> = match text {
            Some(text) => Box::new(text),
            None => self.reader(side)?,
        };
        let heading = format!("blob {length}\0");
        if is_sha256 {
            self.job.hash(Sha256::new_with_prefix(heading), content).map(hex::encode)
        } else {
            self.job.hash(Sha1::new_with_prefix(heading), content).map(hex::encode)
        }
    }
}

/// The tab tells git where a name with spaces ends.
fn label(name: String, side: Option<Side<'_>>) -> String {
    match side {
        Some(_) if name.contains(' ') => name + "\t",
        Some(_) => name,
        None => "/dev/null".into(),
    }
}

fn quote(prefix: &str, path: &Path) -> String {
    let mut name = prefix.to_owned();
    for &byte in path.as_os_str().as_bytes() {
        match byte {
            b'"' | b'\\' => name.extend(['\\', byte.into()]),
            b' '..=b'~' => name.push(byte.into()),
            _ => name += &format!("\\{byte:03o}"),
        }
    }
    if name.contains('\\') { format!("\"{name}\"") } else { name }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::private::temporary_layers;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn git_turns_the_old_file_into_the_new(
            name in "[a \"\\\\\n\té]{0,3}b",
            common in "([a-c]\r?\n){0,12}",
            (old, new) in ("[ab\n\n\n]{0,9}\0?", "[ab\n\n\n]{0,9}"),
        ) {
            let old = format!("{old}{common}{old}");
            let new = format!("{new}{common}{new}");
            prop_assume!(old != new);
            let directory = tempfile::tempdir().unwrap();
            std::fs::write(directory.path().join(&name), &old).unwrap();
            let job = Job::default();
            let add = |text: &str| temporary_layers().draft().add(name.as_ref(), 0o644, text.as_bytes());
            let node = |text: &str| Some(Node::File(add(text).unwrap()));
            let differences = vec![Difference::new(name.clone().into(), node(&old), node(&new))];
            let changeset = Changeset { differences, ..Changeset::default() };
            save(&changeset, &ApplyOptions::new(), &directory.path().join("patch"), &job).unwrap();

            let git = Command::new("git").args(["apply", "patch"]).current_dir(&directory).output().unwrap();
            prop_assert!(git.status.success(), "{git:?}");
            prop_assert_eq!(std::fs::read_to_string(directory.path().join(&name)).unwrap(), new);
        }
    }
}
