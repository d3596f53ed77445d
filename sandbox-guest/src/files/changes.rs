//! Finds what may have changed in the workspace. The host decides what really has.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use cofferdam_wire::{Entry, EntryKind, OsBytes};
use rustix::fs::{FileType, fgetxattr};
use rustix::time::{ClockId, clock_gettime};

use super::directory::{open_child, open_path};
use super::walk::{Found, Walker};
use super::{changed_at, kind};
use crate::error::{Context, Result};

pub(crate) enum Tracker {
    /// An overlay's upper layer, which holds all changes and nothing else.
    Layer(OwnedFd),
    Times(Rc<Mark>),
}

/// The moment from which writes count.
pub(crate) struct Mark {
    time: Duration,
    /// Inode and path of each directory then. Moving one changes no time stamp beneath it.
    directories: Option<BTreeSet<(u64, Vec<u8>)>>,
}

impl Tracker {
    pub(crate) fn since(time: Duration) -> Self {
        Self::after(Mark { time, directories: None })
    }

    /// Takes the workspace as it is now for the original.
    pub(crate) fn from_now(workspace: &Path) -> Result<Self> {
        let mut walker = Walker::whole(&open_path(workspace).bare()?)?;
        let mut directories = BTreeSet::new();
        while let Some(found) = walker.next()? {
            if kind(&found.stat).is_dir() {
                directories.insert((found.stat.st_ino, found.path));
            }
        }
        Ok(Self::after(Mark { time: now(ClockId::Realtime), directories: Some(directories) }))
    }

    fn after(mark: Mark) -> Self {
        wait_for_a_tick_after(mark.time);
        Self::Times(Rc::new(mark))
    }

    pub(crate) fn candidates(&self, workspace: &Path, skipped: Vec<OsBytes>) -> Result<Candidates> {
        let (walker, mark) = match self {
            Self::Layer(upper) => (Walker::whole(upper)?, None),
            Self::Times(mark) => {
                (Walker::whole(&open_path(workspace).bare()?)?, Some(mark.clone()))
            }
        };
        Ok(Candidates { walker: walker.skipping(skipped), mark, moved: None })
    }
}

/// Files are stamped by a clock that lags by up to a tick. Once it has caught up, a write shows.
pub(super) fn wait_for_a_tick_after(time: Duration) {
    while now(ClockId::RealtimeCoarse) <= time && time <= now(ClockId::Realtime) {
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn now(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}

pub(crate) struct Candidates {
    walker: Walker,
    mark: Option<Rc<Mark>>,
    /// The outermost directory on the current path that is not the original one, with a slash.
    moved: Option<Vec<u8>>,
}

impl Candidates {
    pub(crate) fn next(&mut self) -> Result<Option<Entry>> {
        let Some(found) = self.walker.next()? else { return Ok(None) };
        let mut entry = found.entry()?;
        let refined = match self.mark.clone() {
            None => in_layer(&found),
            Some(mark) => self.by_time(&found, &mark),
        };
        entry.kind = refined.unwrap_or(entry.kind);
        if kind(&found.stat).is_dir() && self.walker.skip_if_too_deep(&found) {
            entry.kind = EntryKind::TooDeep;
        } else if entry.kind == EntryKind::File {
            let allocated = found.stat.st_blocks as u64 * 512;
            let changed = (found.stat.st_ctime, found.stat.st_ctime_nsec as u32);
            entry.kind = EntryKind::WrittenFile { inode: found.stat.st_ino, changed, allocated };
        }
        Ok(Some(entry))
    }

    fn by_time(&mut self, found: &Found, mark: &Mark) -> Option<EntryKind> {
        self.moved.take_if(|moved| !found.path.starts_with(moved));
        if !kind(&found.stat).is_dir() {
            let untouched = self.moved.is_none() && changed_at(&found.stat) <= mark.time;
            return untouched.then_some(EntryKind::Untouched);
        }
        let key = (found.stat.st_ino, found.path.clone());
        if mark.directories.as_ref().is_some_and(|original| !original.contains(&key)) {
            self.moved.get_or_insert_with(|| [&found.path[..], b"/"].concat());
        }
        Some(EntryKind::WholeDirectory)
    }
}

/// Reads the marks by which an overlay hides what is beneath its upper layer.
pub(super) fn in_layer(found: &Found) -> Option<EntryKind> {
    match kind(&found.stat) {
        FileType::CharacterDevice => Some(EntryKind::Removed),
        FileType::Directory => {
            let directory = open_child(&found.parent, &found.name).ok()?;
            let mut value = [0];
            fgetxattr(directory, c"user.overlay.opaque", &mut value).ok()?;
            (value == *b"y").then_some(EntryKind::WholeDirectory)
        }
        _ => None,
    }
}
