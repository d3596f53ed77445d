//! A private store of objects in which git reads what a sandbox wrote. It borrows the objects that came
//! from the host, without being able to change them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use cofferdam_layers::paths::parent_of;
use cofferdam_layers::{Directory, Node, RegularFile, Status};
use cofferdam_leftovers::{OwnedDirectory, remove_tree, temporary_directory};

use super::Git;
use super::control::is_object;
use super::repository::Repository;
use super::spool::Spool;

pub(crate) struct Quarantine {
    directory: OwnedDirectory,
    pub(crate) repository: Repository,
    /// The names of the links to the directories that it borrows from.
    borrowed: Vec<String>,
    /// Keeps the layers that it borrows from.
    _trusted: Vec<Directory>,
}

impl Quarantine {
    /// `trusted` are trees that hold the git directory, and that have only objects of the host's.
    /// `host_common` is that directory as the host has it now.
    pub(crate) fn new(
        repository: &Repository,
        trusted: &[&Directory],
        host_common: Option<&Path>,
    ) -> io::Result<Self> {
        let directory =
            OwnedDirectory::new(&temporary_directory(), "git").map_err(io::Error::other)?;
        let mut quarantine = Self {
            directory,
            repository: repository.clone(),
            borrowed: Vec::new(),
            _trusted: trusted.iter().copied().cloned().collect(),
        };
        let objects = repository.common.join("objects");
        let mut directories = BTreeSet::from_iter(host_common.map(|common| common.join("objects")));
        let mut roots = BTreeSet::new();
        for (path, file) in trusted.iter().flat_map(|tree| tree.files_beneath(&objects)) {
            match file.plain_root() {
                Some(root) => drop(roots.insert(root)),
                None if file.is_kept() => {
                    quarantine.link("numbered", &path, file)?;
                    directories.insert(quarantine.path("numbered"));
                }
                None => {}
            }
        }
        directories.extend(roots.into_iter().map(|root| root.join(&objects)));
        for (number, directory) in directories.iter().enumerate() {
            // Through a link, a line break in a path cannot confuse the list of alternates.
            let name = format!("borrowed-{number}");
            symlink(directory, quarantine.path(&name))?;
            quarantine.borrowed.push(name);
        }
        quarantine.make_object_directory()?;
        Ok(quarantine)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Makes a directory that nothing else has the name of.
    pub(crate) fn new_directory(&self) -> io::Result<PathBuf> {
        Ok(tempfile::tempdir_in(self.directory.path())?.keep())
    }

    fn make_object_directory(&self) -> io::Result<()> {
        fs::create_dir_all(self.path("objects/info"))?;
        fs::create_dir_all(self.path("objects/pack"))?;
        let alternates: String = self.borrowed.iter().map(|name| format!("../{name}\n")).collect();
        fs::write(self.path("objects/info/alternates"), alternates)
    }

    /// Makes a file beneath a tree's `objects` appear in one of our directories.
    fn link(&self, directory: &str, path: &Path, file: &RegularFile) -> io::Result<()> {
        let relative = path.strip_prefix(self.repository.common.join("objects"));
        let Some((relative, location)) = relative.ok().zip(file.location(path)) else {
            return Ok(());
        };
        let link = self.path(directory).join(relative);
        fs::create_dir_all(parent_of(&link))?;
        match symlink(location, link) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            other => other,
        }
    }

    /// Lets git see the objects that a sandbox has and the trusted tree has not. Each pack is indexed
    /// anew, so that git never relies on an index that the sandbox wrote.
    pub(crate) fn admit(
        &self,
        git: &Git,
        sandbox: &Directory,
        trusted: &Directory,
        budget: u64,
    ) -> io::Result<()> {
        let objects = self.repository.common.join("objects");
        let empty = Directory::default();
        let [trusted, sandbox] =
            [trusted, sandbox].map(|it| it.directory(&objects).unwrap_or(&empty));
        let mut left = budget;
        for found in trusted.compare(sandbox).into_iter().filter(|found| found.old.is_none()) {
            let path = objects.join(found.path);
            let Some(Node::File(file)) = found.new.filter(|_| is_object(&path)) else { continue };
            let too_large = || io::Error::other("its objects are far larger than the disk limit");
            left = left.checked_sub(file.size).ok_or_else(too_large)?;
            match path.extension() {
                _ if !file.is_kept() => {}
                None => self.link("objects", &path, file)?,
                Some(extension) if extension == "pack" => {
                    git.bytes(&["index-pack", "--stdin"], file.open(&path)?)?;
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Leaves only verified copies of the objects that these revisions need. Otherwise a forged object
    /// could make the commits look other than they will on the host.
    pub(crate) fn verify(&self, git: &Git, revisions: &str) -> io::Result<()> {
        let pack = pack_objects(git, revisions)?;
        remove_tree(&self.path("objects"))?;
        self.make_object_directory()?;
        if let Some(pack) = pack {
            git.bytes(&["index-pack", "--stdin", "--fsck-objects"], pack)?;
        }
        git.bytes(&["rev-list", "--objects", "--quiet", "--stdin"], revisions.as_bytes()).map(drop)
    }

    /// Gives a tree the verified objects.
    pub(crate) fn add_packs_to(&self, holder: &mut Directory) -> io::Result<()> {
        let draft = crate::private::temporary_layers().draft();
        for entry in fs::read_dir(self.path("objects/pack"))? {
            let entry = entry?;
            let path = self.repository.common.join("objects/pack").join(entry.file_name());
            if holder.get(&path).is_none() {
                let pack = File::open(entry.path())?;
                let copy = draft.copy(&path, &pack, &Status::of_file(&pack)?)?;
                holder.put(&path, Some(Node::File(copy)));
            }
        }
        Ok(())
    }
}

/// Returns `None` if the revisions need no object.
pub(super) fn pack_objects(git: &Git, revisions: &str) -> io::Result<Option<Spool>> {
    /// A pack with no object has only its heading and its checksum.
    const HEADING_LENGTH: usize = 12;
    let mut pack = Spool::new()?;
    let arguments = ["pack-objects", "--revs", "--stdout", "--quiet"];
    let length =
        git.stream(&arguments, revisions.as_bytes(), |out| io::copy(out, &mut pack.file))?;
    pack.file.rewind()?;
    Ok((length > (HEADING_LENGTH + git.null_id().len() / 2) as u64).then_some(pack))
}

/// The lines that tell git to take these ids and all that they lead to, but to stop at the known ones.
/// A known id that the repository lacks is left out.
pub(crate) fn revisions<'a>(
    git: &Git,
    wanted: impl IntoIterator<Item = &'a str>,
    known: impl IntoIterator<Item = &'a str>,
) -> io::Result<String> {
    let known = BTreeSet::from_iter(known).into_iter();
    let found = git.answers(&["cat-file", "--batch-check=%(objectname)"], known)?;
    let exclusions = found.iter().filter(|line| !line.contains(' ')).map(|id| format!("^{id}\n"));
    Ok(wanted.into_iter().map(|id| format!("{id}\n")).chain(exclusions).collect())
}
