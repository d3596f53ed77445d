//! Makes a live workspace equal to a snapshot. It blocks, so it runs on a thread of its own.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, Read};
use std::path::Path;
use std::sync::{Arc, PoisonError};

use cofferdam_core::{Error, Result};
use cofferdam_wire::{Entry, EntryKind, Lane, MAX_DATA, OsBytes, Request};

use super::Frozen;
use crate::changes::Collector;
use crate::channel::Purpose;
use crate::files::upload::{content_of, describe};
use crate::workspace::Origin;

type Wanted<'a> = Option<(Entry, Box<dyn Read + Send + 'a>)>;

pub(super) async fn replay(collector: Collector, frozen: Arc<Frozen>) -> Result<()> {
    let (origin, workspace) = (collector.origin.as_deref(), &collector.workspace);
    if let Some(origin) = origin {
        origin
            .contested
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .extend(frozen.contested.clone());
    }
    let current = collector.candidates().await?;
    let paths: BTreeSet<_> = current.keys().chain(frozen.layer.keys()).collect();
    let original = origin.map(|it| it.listing.among(paths.iter().map(|path| path.as_path())));
    let original = original.unwrap_or_default();
    let mut stream = collector
        .files
        .channel
        .open(&Request::Unpack(OsBytes::new(workspace)), Purpose("restore", workspace.clone()))?;
    let (mut directories, mut buffer) = (HashSet::from([Path::new("")]), vec![0; MAX_DATA]);
    for path in paths {
        if !path.parent().is_some_and(|parent| directories.contains(parent)) {
            continue;
        }
        let failed = |error| Error::io("restore", path, error);
        let wanted =
            wanted(&frozen, origin, path, original.contains(path.as_path())).map_err(failed)?;
        if let Some((entry, _)) =
            wanted.as_ref().filter(|(entry, _)| entry.kind == EntryKind::Directory)
        {
            stream.send_entry(&Entry { kind: EntryKind::WholeDirectory, ..entry.clone() }).await?;
            directories.insert(path);
            continue;
        }
        let removal = Entry {
            path: OsBytes::new(path),
            kind: EntryKind::Removed,
            mode: 0,
            size: 0,
            modified: (0, 0),
        };
        stream.send_entry(&removal).await?;
        let Some((entry, mut content)) = wanted else { continue };
        stream.send_entry(&entry).await?;
        while let count @ 1.. = content.read(&mut buffer).map_err(failed)? {
            stream.send(Lane::Content, &buffer[..count]).await?;
        }
    }
    stream.finish().await
}

fn wanted<'a>(
    frozen: &'a Frozen,
    origin: Option<&'a Origin>,
    path: &Path,
    is_original: bool,
) -> io::Result<Wanted<'a>> {
    let is_hidden = origin.is_some_and(|origin| origin.hides(path));
    // A stricter policy hides an edited copy of a file as well as the file.
    let was_hidden = frozen.base.as_ref().is_some_and(|base| base.origin.hides(path));
    if let Some(item) = frozen.layer.get(path).filter(|_| was_hidden || !is_hidden) {
        return Ok(item
            .clone()
            .map(|(entry, content)| (entry, Box::new(frozen.spool.reader(content)) as _)));
    }
    let Some(origin) = origin.filter(|_| !is_hidden && is_original) else {
        return Ok(None);
    };
    match describe(&origin.directory, path, path)?.filter(|entry| entry.kind != EntryKind::Special)
    {
        None => Ok(None),
        Some(entry) => content_of(&origin.directory, path, &entry, origin.edits())
            .map(|content| Some((entry, content))),
    }
}
