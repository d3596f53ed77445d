//! The file that lists a layer. It is the truth about the layer, which exists from the moment that
//! this file has its name.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::delta::Delta;
use crate::format::{Durability, Format, StoredPath, damaged};
use crate::layer::Place;
use crate::paths::{MAX_DEPTH, is_safe_path};
use crate::{Content, Directory, Kept, Node, RegularFile, Stamp, Timestamp};

pub(crate) const INDEX: Format = Format { name: "index", version: 1 };

#[derive(Serialize, Deserialize)]
pub(crate) struct Index {
    is_mountable: bool,
    removed: Vec<StoredPath>,
    /// The root comes first, and each directory is followed by its children.
    rows: Vec<(StoredPath, Row)>,
}

#[derive(Serialize, Deserialize)]
enum Row {
    File { mode: u32, modified: Timestamp, size: u64, stamp: Option<Stamp>, content: Where },
    Directory { mode: u32, modified: Timestamp, is_cut_off: bool, children: u64 },
    Symlink(StoredPath),
    Special,
}

#[derive(Serialize, Deserialize)]
enum Where {
    AtItsPath,
    Numbered(u64),
    Unread,
    TooLarge,
}

pub(crate) fn write(directory: &Path, delta: &Delta, is_mountable: bool) -> io::Result<()> {
    INDEX.write(directory, &Index::of(delta, is_mountable), Durability::Synced)
}

/// Also returns whether an overlay can mount the layer.
pub(crate) fn read(directory: &Path, place: &Arc<Place>) -> io::Result<(Delta, bool)> {
    let index: Index = INDEX.read(directory)?.ok_or_else(|| damaged("its index is missing"))?;
    let is_mountable = index.is_mountable;
    Ok((index.into_delta(place)?, is_mountable))
}

impl Index {
    pub(crate) fn of(delta: &Delta, is_mountable: bool) -> Self {
        let mut rows = Vec::new();
        add_rows(PathBuf::new(), &Node::Directory(delta.added.clone()), &mut rows);
        let removed = delta.removed.iter().cloned().map(StoredPath).collect();
        Self { is_mountable, removed, rows }
    }

    /// A stored index could name any path.
    pub(crate) fn into_delta(self, place: &Arc<Place>) -> io::Result<Delta> {
        let removed: Vec<PathBuf> = self.removed.into_iter().map(|path| path.0).collect();
        let mut rows = self.rows.into_iter();
        let root = rows.next().and_then(|(_, row)| to_node(row, &mut rows, place, 0));
        match root {
            Some(Node::Directory(added)) if removed.iter().all(|path| is_safe_path(path)) => {
                Ok(Delta { removed, added })
            }
            _ => Err(damaged("its index has an unsafe path, or is no tree")),
        }
    }
}

fn add_rows(name: PathBuf, node: &Node, rows: &mut Vec<(StoredPath, Row)>) {
    let row = match node {
        &Node::File(RegularFile { mode, modified, size, stamp, ref content }) => {
            let content = match content {
                Content::Kept(kept) => kept.number.map_or(Where::AtItsPath, Where::Numbered),
                Content::Unread => Where::Unread,
                Content::TooLarge => Where::TooLarge,
            };
            Row::File { mode, modified, size, stamp, content }
        }
        Node::Directory(directory) => Row::Directory {
            mode: directory.mode,
            modified: directory.modified,
            is_cut_off: directory.is_cut_off,
            children: directory.children().count() as u64,
        },
        Node::Symlink(target) => Row::Symlink(StoredPath(target.clone())),
        Node::Special => Row::Special,
    };
    rows.push((StoredPath(name), row));
    for (name, child) in node.as_directory().into_iter().flat_map(Directory::children) {
        add_rows(name.into(), child, rows);
    }
}

fn to_node(
    row: Row,
    rest: &mut impl Iterator<Item = (StoredPath, Row)>,
    place: &Arc<Place>,
    depth: usize,
) -> Option<Node> {
    let kept = |number| Content::Kept(Kept { place: place.clone(), number });
    Some(match row {
        _ if depth > MAX_DEPTH => return None,
        Row::File { mode, modified, size, stamp, content } => {
            let content = match content {
                Where::AtItsPath => kept(None),
                Where::Numbered(number) => kept(Some(number)),
                Where::Unread => Content::Unread,
                Where::TooLarge => Content::TooLarge,
            };
            Node::File(RegularFile { mode: mode & 0o777, modified, size, stamp, content })
        }
        Row::Directory { mode, modified, is_cut_off, children: count } => {
            let mut children = Vec::new();
            for _ in 0..count {
                let (StoredPath(name), row) = rest.next()?;
                let name = name.into_os_string();
                if !is_plain_name(name.as_encoded_bytes()) {
                    return None;
                }
                children.push((name, to_node(row, rest, place, depth + 1)?));
            }
            let mut directory = Directory::new(mode, modified).with_children(children);
            directory.is_cut_off = is_cut_off;
            Node::Directory(directory)
        }
        Row::Symlink(target) => Node::Symlink(target.0),
        Row::Special => Node::Special,
    })
}

fn is_plain_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.iter().any(|byte| matches!(byte, b'/' | 0))
}
