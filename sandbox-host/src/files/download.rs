//! Writes what the guest sends beneath one host path, and nowhere else.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use cofferdam_runtime::{ByteSize, Error, Result, Transfer};
use cofferdam_workspace::{Entry, EntryKind, EntrySink, HostDir};

pub(super) struct Download {
    destination: PathBuf,
    /// Opened by the first entry, which tells whether the destination is a file or a directory.
    directory: Option<HostDir>,
    /// If set, the only paths that may still come.
    expected: Option<BTreeSet<PathBuf>>,
    /// The file being written. It gets its name when it is whole.
    file: Option<Partial>,
    transfer: Transfer,
}

struct Partial {
    file: File,
    temporary: PathBuf,
    path: PathBuf,
    entry: Entry,
}

impl Download {
    pub(super) fn new(destination: &Path) -> Self {
        Self {
            destination: destination.into(),
            directory: None,
            expected: None,
            file: None,
            transfer: Transfer::default(),
        }
    }

    /// Accepts only these files, into a directory.
    pub(super) fn only(destination: &Path, paths: &[PathBuf]) -> Result<Self> {
        let mut download = Self::new(destination);
        download.expected = Some(paths.iter().cloned().collect());
        download.directory =
            Some(make(destination).map_err(|error| Error::io("create", destination, error))?);
        Ok(download)
    }

    pub(super) fn finish(mut self) -> Result<Transfer> {
        self.close_file().map_err(|error| Error::io("write to", &self.destination, error))?;
        Ok(std::mem::take(&mut self.transfer))
    }

    fn close_file(&mut self) -> io::Result<()> {
        let Some(partial) = &self.file else { return Ok(()) };
        let Some(directory) = &self.directory else { return Ok(()) };
        partial.file.set_modified(partial.entry.time.to_system_time())?;
        partial.file.set_permissions(Permissions::from_mode(partial.entry.mode & 0o777))?;
        directory.rename(&partial.temporary, &partial.path)?;
        self.file = None;
        Ok(())
    }

    fn create(&mut self, entry: Entry) -> io::Result<()> {
        self.close_file()?;
        let relative = entry.path.clone();
        let is_skipped = match &entry.kind {
            EntryKind::File | EntryKind::Directory => false,
            EntryKind::Symlink(target) => !stays_inside(&relative, target.as_path()),
            _ => true,
        };
        if is_skipped {
            self.transfer.skipped.push(relative);
            return Ok(());
        }
        let mut path = relative.clone();
        let directory = match &mut self.directory {
            Some(directory) => directory,
            none if entry.kind == EntryKind::Directory => none.insert(make(&self.destination)?),
            none => {
                let absolute = std::path::absolute(&self.destination)?;
                let (parent, name) = absolute
                    .parent()
                    .zip(absolute.file_name())
                    .ok_or(io::ErrorKind::IsADirectory)?;
                // The parent is not the guest's to write in, so nothing may follow this file.
                path = name.into();
                self.expected = Some(BTreeSet::new());
                none.insert(make(parent)?)
            }
        };
        if entry.kind == EntryKind::Directory {
            return directory.make_directories(&path, entry.mode & 0o777 | 0o700);
        }
        directory.make_directories(path.parent().unwrap_or(&path), 0o777)?;
        let temporary =
            path.with_file_name(format!(".cofferdam-{}-{:p}", std::process::id(), directory));
        if let EntryKind::Symlink(target) = &entry.kind {
            directory.make_link(&temporary, target.as_path())?;
            directory
                .rename(&temporary, &path)
                .inspect_err(|_| drop(directory.remove_file(&temporary)))?;
        } else {
            self.file =
                Some(Partial { file: directory.create_new(&temporary)?, temporary, path, entry });
        }
        self.transfer.files.push(relative);
        Ok(())
    }
}

impl EntrySink for Download {
    fn entry(&mut self, entry: Entry) -> Result<()> {
        let path = entry.path.clone();
        let is_expected = match &mut self.expected {
            Some(expected) => expected.remove(&path) && entry.kind != EntryKind::Directory,
            None => self.directory.is_none() == path.as_os_str().is_empty(),
        };
        if !is_expected {
            return Err(Error::Protocol("an entry that was not asked for".into()));
        }
        self.create(entry).map_err(|error| {
            Error::io("write", PathBuf::from_iter(self.destination.join(path).components()), error)
        })
    }

    fn content(&mut self, data: &[u8]) -> Result<()> {
        let Some(partial) = &mut self.file else {
            return Err(Error::Protocol("content with no file".into()));
        };
        self.transfer.size = ByteSize::bytes(self.transfer.size.as_u64() + data.len() as u64);
        partial
            .file
            .write_all(data)
            .map_err(|error| Error::io("write to", &self.destination, error))
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if let Some((partial, directory)) = self.file.take().zip(self.directory.take()) {
            // The download has failed already, and its error is the one to report.
            directory.remove_file(&partial.temporary).ok();
        }
    }
}

fn make(directory: &Path) -> io::Result<HostDir> {
    fs::create_dir_all(directory).and_then(|()| HostDir::open(directory))
}

/// A `..` after a name is refused, because that name could be another link.
fn stays_inside(link: &Path, target: &Path) -> bool {
    let parts = || target.components().filter(|part| *part != Component::CurDir);
    let ups = parts().take_while(|part| *part == Component::ParentDir).count();
    ups < link.components().count()
        && parts().skip(ups).all(|part| matches!(part, Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_stays_inside_only_if_no_chain_of_links_can_lead_out() {
        for (link, target) in [("a", "b"), ("a", "."), ("a/b", "../c"), ("a/b/c", "./../../d/e")] {
            assert!(stays_inside(link.as_ref(), target.as_ref()), "{link} -> {target}");
        }
        for (link, target) in
            [("a", ".."), ("a", "/etc"), ("a/b", "../../c"), ("a", "b/.."), ("", "b")]
        {
            assert!(!stays_inside(link.as_ref(), target.as_ref()), "{link} -> {target}");
        }
    }
}
