//! Copies chosen paths of a workspace into a spool.

use std::collections::BTreeMap;
use std::path::PathBuf;

use cofferdam_core::{Error, Result};
use cofferdam_wire::{Entry, EntryKind};

use super::Collector;
use super::spool::{Blob, Spool};
use crate::files::Receiver;

/// What the sandbox has at one path. A file's content is in the spool.
pub(crate) type Item = Option<(Entry, Blob)>;

impl Collector {
    /// A command that is still running may have removed a path since it was listed.
    pub(crate) async fn fetch(
        &self,
        paths: &[PathBuf],
        spool: &mut Spool,
    ) -> Result<BTreeMap<PathBuf, Item>> {
        let awaited = paths.iter().map(|path| (path.clone(), None)).collect();
        let mut fetched = Fetched { awaited, spool, current: None };
        self.files.fetch(&self.workspace, paths, &mut fetched).await?;
        Ok(fetched.awaited)
    }
}

struct Fetched<'a> {
    awaited: BTreeMap<PathBuf, Item>,
    spool: &'a mut Spool,
    current: Option<PathBuf>,
}

impl Receiver for Fetched<'_> {
    fn entry(&mut self, entry: Entry) -> Result<()> {
        let is_plain = matches!(
            entry.kind,
            EntryKind::File | EntryKind::Directory | EntryKind::Symlink(_) | EntryKind::Special
        );
        let Some(slot @ None) = self.awaited.get_mut(entry.path.as_path()).filter(|_| is_plain)
        else {
            return Err(Error::Protocol("an entry that was not asked for".into()));
        };
        self.current = (entry.kind == EntryKind::File).then(|| entry.path.as_path().into());
        *slot = Some((entry, self.spool.begin()));
        Ok(())
    }

    fn content(&mut self, data: &[u8]) -> Result<()> {
        match self.current.as_ref().and_then(|path| self.awaited.get_mut(path)?.as_mut()) {
            Some((entry, content)) => self
                .spool
                .extend(content, data)
                .map_err(|error| Error::io("keep a copy of", entry.path.as_path(), error)),
            None => Err(Error::Protocol("content with no file".into())),
        }
    }
}
