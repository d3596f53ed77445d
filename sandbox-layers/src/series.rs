//! Many small snapshots, each on top of the one before.
//!
//! A layer for each would cost several directories, two descriptors and some waits for the disk. Here they share
//! one directory, with an index for each and all content under numbers. Nothing is synced, so a power cut may
//! cost the newest ones.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::delta::Delta;
use crate::format::{Durability, Format, damaged};
use crate::index::Index;
use crate::layer::{FILES, Place};
use crate::{Content, Directory, Draft, LayerStore, Node, RegularFile};

const ENTRY: Format = Format { name: "step", version: 1 };
/// The least room that a file takes.
const BLOCK: u64 = 4096;

/// Numbered snapshots of several trees side by side, each with a note. Number 0 is what it starts from.
#[derive(Debug)]
pub struct Series {
    directory: PathBuf,
    place: Arc<Place>,
    start: Vec<Directory>,
    newest: Vec<Directory>,
    entries: Vec<Entry>,
    /// The first number that no content has.
    free_number: u64,
    /// The entries that cannot be used, from the first that is damaged on, and why.
    lost: Option<(Vec<u64>, String)>,
}

#[derive(Debug)]
struct Entry {
    number: u64,
    cost: u64,
    deltas: Vec<Option<Delta>>,
}

#[derive(Serialize, Deserialize)]
struct StoredEntry {
    /// The number of the oldest entry that it stands for.
    first: u64,
    /// The room that merging it with all before it would free.
    cost: u64,
    deltas: Vec<Option<Index>>,
    note: String,
}

fn lay_over(trees: &mut [Directory], deltas: &[Option<Delta>]) {
    for (tree, delta) in trees.iter_mut().zip(deltas) {
        if let Some(delta) = delta {
            delta.apply_to(tree);
        }
    }
}

fn numbers_in(directory: &Path) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in fs::read_dir(directory)? {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

impl Series {
    /// Opens the series in a directory, which it makes if need be. Only one process may write it at a time.
    pub fn open(directory: &Path, start: Vec<Directory>) -> io::Result<Self> {
        cofferdam_leftovers::make_private(directory.join(FILES))?;
        let mut series =
            Self::within(Place::within(directory.into(), Place::lock(directory)?)?, start);
        let numbers = numbers_in(directory)?;
        for (position, number) in numbers.iter().enumerate() {
            match series.load(*number) {
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    series.lost = Some((numbers[position..].into(), error.to_string()));
                    break;
                }
                loaded => loaded?,
            }
        }
        series.free_number =
            numbers_in(&series.place.files_path)?.last().map_or(0, |last| last + 1);
        Ok(series)
    }

    /// A series that goes with the last tree that has any of its content.
    pub fn temporary(parent: &Path, start: Vec<Directory>) -> io::Result<Self> {
        Ok(Self::within(LayerStore::temporary(parent).new_place()?, start))
    }

    fn within(place: Place, start: Vec<Directory>) -> Self {
        Self {
            directory: crate::paths::parent_of(&place.files_path).into(),
            place: Arc::new(place),
            newest: start.clone(),
            start,
            entries: Vec::new(),
            free_number: 0,
            lost: None,
        }
    }

    fn load(&mut self, number: u64) -> io::Result<()> {
        // A merge removes its older entries last, so they may be gone by now, or still be there.
        let Some(stored) = self.read(number)? else { return Ok(()) };
        if stored.first == 1 {
            self.entries.clear();
            self.newest.clone_from(&self.start);
        } else if stored.first != self.last_number() + 1 {
            return Err(damaged(format_args!("the step before {number} is missing")));
        }
        let deltas =
            stored.deltas.into_iter().map(|index| index.map(|it| it.into_delta(&self.place)));
        let deltas = deltas.map(Option::transpose).collect::<io::Result<Vec<_>>>()?;
        lay_over(&mut self.newest, &deltas);
        self.entries.push(Entry { number, cost: stored.cost, deltas });
        Ok(())
    }

    fn read(&self, number: u64) -> io::Result<Option<StoredEntry>> {
        ENTRY.read_as(&self.directory, &number.to_string())
    }

    fn write(&self, first: u64, entry: &Entry, note: String) -> io::Result<()> {
        let deltas =
            entry.deltas.iter().map(|delta| Some(Index::of(delta.as_ref()?, false))).collect();
        let stored = StoredEntry { first, cost: entry.cost, deltas, note };
        ENTRY.write_as(&self.directory, &entry.number.to_string(), &stored, Durability::Unsynced)
    }

    /// The numbers of its entries, from the oldest.
    pub fn numbers(&self) -> Vec<u64> {
        self.entries.iter().map(|entry| entry.number).collect()
    }

    /// The number of the newest entry, or else 0.
    pub fn last_number(&self) -> u64 {
        self.entries.last().map_or(0, |entry| entry.number)
    }

    /// Why the entries after the newest could not be read, if there were any.
    pub fn damage(&self) -> Option<&str> {
        self.lost.as_ref().map(|(_, cause)| &**cause)
    }

    /// The note of an entry.
    pub fn note(&self, number: u64) -> io::Result<String> {
        Ok(self.read(number)?.ok_or(ErrorKind::NotFound)?.note)
    }

    /// The trees of the newest entry.
    pub fn newest(&self) -> &[Directory] {
        &self.newest
    }

    /// The trees of the newest entry whose number is at most this.
    pub fn trees_at(&self, number: u64) -> Vec<Directory> {
        let mut trees = self.start.clone();
        for entry in self.entries.iter().take_while(|entry| entry.number <= number) {
            lay_over(&mut trees, &entry.deltas);
        }
        trees
    }

    /// Takes content for the next entry. Give it to [`tidy`](Self::tidy) in the end.
    pub fn draft(&self) -> Draft {
        Draft::numbered(self.place.clone(), self.free_number)
    }

    /// Adds an entry. Content that is not in the draft is linked.
    pub fn append(&mut self, draft: &Draft, trees: &[Directory], note: String) -> io::Result<()> {
        let mut entry = Entry {
            number: self.last_number() + 1,
            cost: BLOCK + note.len() as u64,
            deltas: Vec::new(),
        };
        for (old, new) in self.newest.iter().zip(trees) {
            let mut delta = Delta::between(old, new);
            if let Some(delta) = &mut delta {
                delta.added = self.take_in(draft, Path::new(""), &delta.added)?;
                entry.cost = entry.cost.saturating_add(self.size_of_replaced(old, new));
            }
            entry.deltas.push(delta);
        }
        // They were made on top of an entry that is gone, and must not be taken to follow this one.
        for number in self.lost.iter_mut().flat_map(|(numbers, _)| numbers.drain(..)) {
            fs::remove_file(self.directory.join(number.to_string()))?;
        }
        self.write(entry.number, &entry, note)?;
        lay_over(&mut self.newest, &entry.deltas);
        self.entries.push(entry);
        Ok(())
    }

    fn number_of(&self, file: &RegularFile) -> Option<u64> {
        match &file.content {
            Content::Kept(kept) if Arc::ptr_eq(&kept.place, &self.place) => kept.number,
            _ => None,
        }
    }

    fn take_in(&self, draft: &Draft, path: &Path, added: &Directory) -> io::Result<Directory> {
        let mut children = Vec::new();
        for (name, node) in added.children() {
            let path = path.join(name);
            let node = match node {
                Node::Directory(directory) => {
                    Node::Directory(self.take_in(draft, &path, directory)?)
                }
                Node::File(file) if self.number_of(file).is_none_or(|it| it < self.free_number) => {
                    Node::File(draft.share(&path, file, &path)?)
                }
                other => other.clone(),
            };
            children.push((name.into(), node));
        }
        Ok(added.with_children(children))
    }

    fn size_of_replaced(&self, old: &Directory, new: &Directory) -> u64 {
        let replaced = old.compare(new).into_iter().filter_map(|found| found.old?.as_file());
        let own = replaced.filter(|file| self.number_of(file).is_some());
        own.map(|file| file.size.max(BLOCK)).fold(0, u64::saturating_add)
    }

    fn content_of(&self, entries: &[Entry]) -> HashSet<u64> {
        let mut numbers = HashSet::new();
        for delta in entries.iter().flat_map(|entry| &entry.deltas).flatten() {
            delta.added.walk(Path::new(""), &mut |_, node| {
                numbers.extend(node.as_file().and_then(|file| self.number_of(file)));
            });
        }
        numbers
    }

    fn remove_content(&self, numbers: impl Iterator<Item = u64>, needed: &HashSet<u64>) {
        for number in numbers.filter(|number| !needed.contains(number)) {
            // What stays only takes room, until the next merge.
            self.place.files.remove_file(number.to_string().as_ref()).ok();
        }
    }

    /// Removes the content of a draft that the newest entry has not taken.
    pub fn tidy(&mut self, draft: Draft) {
        let written = self.free_number..draft.next_number();
        self.free_number = written.end;
        if !written.is_empty() {
            let newest = &self.entries[self.entries.len().saturating_sub(1)..];
            self.remove_content(written, &self.content_of(newest));
        }
    }

    /// The number up to which to merge the entries, if there are too many or their old versions pass the budget.
    /// That makes room for a quarter more, so that merging is rare.
    pub fn overflow(&self, budget: u64, most_entries: usize) -> Option<u64> {
        let later = self.entries.get(1..)?;
        let mut cost = later.iter().map(|entry| entry.cost).fold(0, u64::saturating_add);
        if cost <= budget && later.len() < most_entries {
            return None;
        }
        let leaves_room = |(position, entry): &(usize, &Entry)| {
            cost = cost.saturating_sub(entry.cost);
            cost <= budget / 4 * 3 && later.len() - position <= most_entries / 4 * 3
        };
        later.iter().enumerate().find(leaves_room).map(|(_, entry)| entry.number)
    }

    /// Makes one entry of all up to this number, and removes the content that only they had.
    pub fn merge_up_to(&mut self, number: u64, note: String) -> io::Result<()> {
        let trees = self.trees_at(number);
        let deltas = self.start.iter().zip(&trees).map(|(old, new)| Delta::between(old, new));
        let merged = Entry { number, cost: 0, deltas: deltas.collect() };
        self.write(1, &merged, note)?;
        let count = self.entries.iter().take_while(|entry| entry.number <= number).count();
        self.entries.splice(..count, [merged]);
        // A file that is back at its first version has its content where the start has it.
        self.newest = self.trees_at(self.last_number());
        for older in numbers_in(&self.directory)?.into_iter().take_while(|older| *older < number) {
            fs::remove_file(self.directory.join(older.to_string()))?;
        }
        let content = numbers_in(&self.place.files_path)?;
        self.remove_content(content.into_iter(), &self.content_of(&self.entries));
        Ok(())
    }
}
