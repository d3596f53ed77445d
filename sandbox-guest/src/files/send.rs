//! Sends files and listings, a frame at a time, as the window allows.

use std::ffi::CString;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Take};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use cofferdam_wire::{Entry, EntryKind, Lane, OsBytes, Walk, Window, encode};
use rustix::fs::{CWD, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::changed_at;
use super::changes::{Candidates, wait_for_a_tick_after};
use super::directory::{open_parent, open_path, split};
use super::layer::LayerReader;
use super::open_regular;
use super::rights::as_command;
use super::unlock::Unlocked;
use super::walk::{Found, Walker};
use crate::channel::Outbox;
use crate::error::{Context, Result, bad_frame};
use crate::sys::exempt;

enum Entries {
    None,
    Tree { walker: Box<Walker>, content: bool },
    Named { root: OwnedFd, paths: std::vec::IntoIter<OsBytes> },
    Changes(Box<Candidates>),
    Layer(Box<LayerReader>),
}

pub(crate) struct Sender {
    entries: Entries,
    file: Option<Take<File>>,
    pub(crate) window: Window,
    /// Whether to fail where a command would lack permission.
    obeys_modes: bool,
}

impl Sender {
    fn new(entries: Entries) -> Self {
        Self { entries, file: None, window: Window::default(), obeys_modes: false }
    }

    pub(crate) fn read(path: &Path, offset: u64, length: u64) -> Result<Self> {
        let mut file = as_command(|| open_regular(CWD, path, OFlags::RDONLY))?;
        file.seek(SeekFrom::Start(offset)).bare()?;
        Ok(Self { file: Some(file.take(length)), ..Self::new(Entries::None) })
    }

    pub(crate) fn walk(walk: &Walk) -> Result<Self> {
        let root = if walk.as_command {
            as_command(|| Self::find_root(walk))?
        } else {
            Self::find_root(walk)?
        };
        let mut walker = Walker::new(root, walk.depth);
        if walk.as_command {
            walker = walker.obeying_modes();
        }
        let entries = Entries::Tree { walker: Box::new(walker), content: walk.content };
        Ok(Self { obeys_modes: walk.as_command, ..Self::new(entries) })
    }

    fn find_root(walk: &Walk) -> Result<Found> {
        let path = walk.root.as_path();
        let root = match walk.follow_root.then(|| open_parent(path)) {
            Some(Ok(directory)) => Found::new(Rc::new(directory), c".".into(), Vec::new()),
            _ => {
                let (parent, name) = split(path);
                let name = CString::new(name.as_bytes()).bare()?;
                Found::new(Rc::new(open_parent(parent).bare()?), name, Vec::new())
            }
        };
        root.bare()
    }

    pub(crate) fn fetch(root: &Path, paths: Vec<OsBytes>) -> Result<Self> {
        Ok(Self::new(Entries::Named { root: open_path(root).bare()?, paths: paths.into_iter() }))
    }

    pub(crate) fn changes(candidates: Candidates) -> Self {
        Self::new(Entries::Changes(Box::new(candidates)))
    }

    pub(crate) fn layer(reader: LayerReader) -> Self {
        Self::new(Entries::Layer(Box::new(reader)))
    }

    /// Sends at most one frame. Returns whether there may be more.
    pub(crate) fn step(
        &mut self,
        stream: u32,
        outbox: &mut Outbox,
        buffer: &mut [u8],
    ) -> Result<bool> {
        let encoded;
        let (lane, data) = if let Some(file) = &mut self.file {
            let count = file.read(buffer).bare()?;
            if count == 0 {
                self.file = None;
                return Ok(true);
            }
            (Lane::Content, &buffer[..count])
        } else {
            let entry = if self.obeys_modes {
                as_command(|| self.next_entry())?
            } else {
                self.next_entry()?
            };
            let Some(entry) = entry else { return Ok(false) };
            encoded = encode(&entry).map_err(bad_frame)?;
            (Lane::Entry, &encoded[..])
        };
        self.window.spend(data.len()).map_err(bad_frame)?;
        outbox.data(stream, lane, data);
        Ok(true)
    }

    fn next_entry(&mut self) -> Result<Option<Entry>> {
        loop {
            let mut unlocked = Vec::new();
            let (found, content) = match &mut self.entries {
                Entries::None => return Ok(None),
                Entries::Changes(candidates) => return candidates.next(),
                Entries::Tree { walker, content } => (walker.next()?, *content),
                Entries::Layer(reader) => (reader.walker.next()?, true),
                Entries::Named { root, paths } => (next_named(root, paths, &mut unlocked)?, true),
            };
            let Some(found) = found else { return Ok(None) };
            let mut entry = found.entry()?;
            if let Entries::Layer(reader) = &mut self.entries {
                entry.kind = reader.refine(&found).unwrap_or(entry.kind);
            }
            if content && entry.kind == EntryKind::File {
                if entry.mode & 0o400 == 0 && !self.obeys_modes {
                    unlocked.extend(Unlocked::new(&found.parent, found.name.as_c_str()));
                }
                match open_regular(&found.parent, &found.name, OFlags::NOFOLLOW) {
                    // Send only as much as there is now, so that a growing file cannot keep us
                    // here.
                    Ok(file) => self.file = Some(file.take(entry.size)),
                    Err(error) if error.fault == cofferdam_wire::Fault::Errno(libc::ENOENT) => {
                        continue;
                    }
                    Err(mut error) => {
                        error.message = format!("{:?}: {}", entry.path, error.message);
                        return Err(error);
                    }
                }
            }
            return Ok(Some(entry));
        }
    }
}

/// The next of the paths that still exists.
fn next_named(
    root: &OwnedFd,
    paths: impl Iterator<Item = OsBytes>,
    unlocked: &mut Vec<Unlocked>,
) -> Result<Option<Found>> {
    for path in paths {
        let (parent, name) = split(path.as_path());
        let name = CString::new(name.as_bytes()).bare()?;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let find = || {
            exempt::open(root, Path::new(".").join(parent), OFlags::PATH, resolve)
                .and_then(|parent| Found::new(Rc::new(parent), name.clone(), path.0.clone()))
        };
        let mut found = find();
        if let Err(Errno::ACCESS) = found {
            let above: Vec<&Path> = parent.ancestors().collect();
            unlocked.extend(above.into_iter().rev().filter_map(|above| Unlocked::new(root, above)));
            found = find();
        }
        match found {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
            other => {
                let found = other.cannot(format_args!("read {path:?}"))?;
                // The host fetches a file again only if its change time moves, so the next write must move it.
                wait_for_a_tick_after(changed_at(&found.stat));
                // A write within that tick may have changed its size.
                return Ok(Some(find().unwrap_or(found)));
            }
        }
    }
    Ok(None)
}
