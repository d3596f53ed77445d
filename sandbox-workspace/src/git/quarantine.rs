//! A private repository in which git reads what a sandbox wrote. It has our configuration alone, and
//! borrows the host's objects without being able to change them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use cofferdam_core::{Error, Result};
use cofferdam_leftovers::{OwnedDirectory, remove_tree};

use super::Git;
use super::repository::{RefFiles, Repository};
use crate::entry::{join, parent_of};
use crate::{Entry, EntryKind, EntrySink};

pub(crate) struct Quarantine<'a> {
    directory: OwnedDirectory,
    repository: &'a Repository,
}

impl<'a> Quarantine<'a> {
    pub(crate) fn new(
        parent: &Path,
        repository: &'a Repository,
        host_common: &Path,
    ) -> io::Result<Self> {
        let directory = OwnedDirectory::new(parent, "git").map_err(io::Error::other)?;
        let quarantine = Self { directory, repository };
        fs::create_dir(quarantine.path("empty"))?;
        fs::create_dir(quarantine.path("packs"))?;
        // Through a link, a line break in the host's path cannot confuse the list of alternates.
        symlink(host_common.join("objects"), quarantine.path("host-objects"))?;
        quarantine.make_object_directory()?;
        Ok(quarantine)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn make_object_directory(&self) -> io::Result<()> {
        fs::create_dir_all(self.path("objects/info"))?;
        fs::create_dir_all(self.path("objects/pack"))?;
        fs::write(self.path("objects/info/alternates"), "../host-objects\n")
    }

    /// Throws away every object but the host's.
    pub(super) fn forget_objects(&self) -> io::Result<()> {
        remove_tree(&self.path("objects"))?;
        self.make_object_directory()
    }

    /// Makes a git directory of these files, which are by path in the common directory.
    pub(crate) fn view(&self, name: &str, files: &RefFiles) -> io::Result<Git> {
        let common = self.path(name);
        let git_directory = join(&common, &self.repository.own);
        fs::create_dir_all(common.join("refs"))?;
        fs::create_dir_all(git_directory.join("refs"))?;
        if git_directory != common {
            fs::write(git_directory.join("commondir"), "../..\n")?;
        }
        let mut settings = "[core]\nrepositoryformatversion = 1\n[extensions]\n".to_owned();
        if self.repository.is_sha256 {
            settings += "objectformat = sha256\n";
        }
        if self.repository.has_reftable {
            settings += "refstorage = reftable\n";
        }
        fs::write(common.join("config"), settings)?;
        for (path, content) in files {
            fs::create_dir_all(common.join(parent_of(&path.0)))?;
            fs::write(common.join(&path.0), content)?;
        }
        let git = Git::isolated(&git_directory, &self.path("empty"));
        Ok(git.with("GIT_OBJECT_DIRECTORY", self.path("objects")))
    }

    pub(super) fn object_sink(&self) -> ObjectSink {
        ObjectSink { root: self.directory.path().into(), file: None }
    }

    /// Indexes each pack anew, so that git never relies on an index that the sandbox wrote.
    pub(super) fn index_packs(&self, git: &Git) -> io::Result<()> {
        for pack in fs::read_dir(self.path("packs"))? {
            git.bytes(&["index-pack", "--stdin"], File::open(pack?.path())?)?;
        }
        Ok(())
    }
}

/// Where in the quarantine a file belongs, if its path ends in that of a loose object or a pack.
pub(super) fn place_of_object(path: &Path) -> Option<PathBuf> {
    let is_hexadecimal = |name: &str| name.bytes().all(|byte| byte.is_ascii_hexdigit());
    let names: Vec<&str> = path.iter().rev().take(3).map_while(|name| name.to_str()).collect();
    match names[..] {
        [name, "pack", "objects"] if name.ends_with(".pack") => Some(Path::new("packs").join(name)),
        [name, fan, "objects"] if fan.len() == 2 && is_hexadecimal(fan) && is_hexadecimal(name) => {
            Some(Path::new("objects").join(fan).join(name))
        }
        _ => None,
    }
}

/// Writes a sandbox's objects into the quarantine.
pub(super) struct ObjectSink {
    root: PathBuf,
    file: Option<File>,
}

impl EntrySink for ObjectSink {
    fn entry(&mut self, entry: Entry) -> Result<()> {
        let place = place_of_object(&entry.path)
            .ok_or_else(|| Error::Protocol("an entry that was not asked for".into()))?;
        self.file = None;
        if entry.kind == EntryKind::File {
            let path = self.root.join(place);
            let created = fs::create_dir_all(parent_of(&path)).and_then(|()| File::create(&path));
            self.file = Some(created.map_err(|error| Error::io("write", path, error))?);
        }
        Ok(())
    }

    fn content(&mut self, data: &[u8]) -> Result<()> {
        let file =
            self.file.as_mut().ok_or_else(|| Error::Protocol("content with no file".into()))?;
        file.write_all(data).map_err(|error| Error::io("write to", &self.root, error))
    }
}
