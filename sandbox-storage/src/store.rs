//! One directory for all that a user keeps: work, frozen directories, homes, volumes and named sandboxes.

use std::fs::DirBuilder;
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use cofferdam_runtime::backend::{Claim, VolumeSource};
use cofferdam_runtime::{Access, ByteSize, Error, Result, WorkProgress, directories};
use cofferdam_workspace::WorkStore;

use crate::{Volume, VolumeStore};

/// A store's volumes all belong to its user, whichever agent that user runs. Their files name this owner.
const OWNER: &str = "the command line";
/// The limit that counts is that of each sandbox, so that a later one can raise it.
const STORED_LIMIT: ByteSize = ByteSize::gib(1 << 20);

/// A private directory with saved work, homes, volumes and named sandboxes. Many processes can share it.
#[derive(Debug, Clone)]
pub struct Store {
    work: WorkStore,
}

/// A kind of directory that a [`Store`] keeps. Each kind has names of its own.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Shelf {
    /// Homes that sandboxes name.
    Homes,
    /// The home that each named sandbox has by itself.
    SandboxHomes,
    /// Volumes.
    Volumes,
}

impl Store {
    /// Opens a store, and creates it if it does not exist. Keep it outside every workspace.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        WorkStore::open(directory).map(|work| Self { work })
    }

    /// The user's own store, in `~/.local/state/cofferdam`. A user with no home that can be written, as in
    /// many containers, has it in `/var/tmp` or `/tmp`.
    pub fn of_user() -> Result<Self> {
        let no_home = || Error::invalid("usage", "there is no home directory to save work in");
        let usual = directories::store().ok_or_else(no_home).and_then(Self::open);
        usual.or_else(|error| {
            match ["/var/tmp", "/tmp"].into_iter().find_map(private_directory_in) {
                Some(directory) => Self::open(directory),
                None => Err(error),
            }
        })
    }

    /// Has the slow steps of its saved work report to this handle.
    #[must_use]
    pub fn with_progress(self, progress: WorkProgress) -> Self {
        Self { work: self.work.with_progress(progress) }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.work.path()
    }

    /// Its saved work.
    pub fn work(&self) -> &WorkStore {
        &self.work
    }

    /// The names of all that it has of one kind, sorted.
    pub fn names(&self, shelf: Shelf) -> Result<Vec<String>> {
        self.volumes(shelf)?.list()
    }

    /// Removes a home or a volume with its content, unless a sandbox uses it.
    pub fn remove(&self, shelf: Shelf, name: &str) -> Result<()> {
        match self.volumes(shelf)?.remove(name) {
            Err(error) if error.io_kind() != Some(ErrorKind::NotFound) => Err(error),
            // A named sandbox need not have a home of its own.
            Err(_) if shelf != Shelf::SandboxHomes => Err(no_such_name(name)),
            _ => Ok(()),
        }
    }

    /// A home or a volume for one sandbox, in which it may hold `limit`. One that is to be written is
    /// created if it is new. With `is_shared`, several sandboxes can write it at once.
    pub fn volume(
        &self,
        (shelf, name): (Shelf, &str),
        access: Access,
        is_shared: bool,
        limit: ByteSize,
    ) -> Result<impl VolumeSource + use<>> {
        let volumes = self.volumes(shelf)?;
        let volume = match volumes.get(name) {
            Err(error) if error.io_kind() != Some(ErrorKind::NotFound) => return Err(error),
            // A new volume that cannot be written is of no use, so the name is most likely mistyped.
            Err(_) if access == Access::Read => return Err(no_such_name(name)),
            Err(_) => match volumes.create_with(name, OWNER, STORED_LIMIT, is_shared) {
                Err(error) if error.io_kind() == Some(ErrorKind::AlreadyExists) => {
                    volumes.get(name)?
                }
                created => created?,
            },
            Ok(volume) => volume,
        };
        if is_shared && !volume.is_shared() {
            let reason =
                format!("{name} was made for one writer; use another name for a shared one");
            return Err(Error::invalid("volume", reason));
        }
        Ok(UserVolume { volume, limit })
    }

    fn volumes(&self, shelf: Shelf) -> Result<VolumeStore> {
        VolumeStore::open(self.path().join(match shelf {
            Shelf::Homes => "homes",
            Shelf::SandboxHomes => "sandbox-homes",
            Shelf::Volumes => "volumes",
        }))
    }
}

fn private_directory_in(parent: &str) -> Option<PathBuf> {
    let uid = rustix::process::geteuid().as_raw();
    let directory = PathBuf::from(format!("{parent}/cofferdam.state.{uid}"));
    // The directory exists already from the second time on. Either way, what is there is checked next.
    DirBuilder::new().mode(0o700).create(&directory).ok();
    let found = directory.symlink_metadata().ok()?;
    (found.is_dir() && found.uid() == uid && found.mode() & 0o077 == 0).then_some(directory)
}

fn no_such_name(name: &str) -> Error {
    Error::invalid("name", format!("nothing is kept as \"{name}\"; \"cofferdam ls\" lists what is"))
}

struct UserVolume {
    volume: Volume,
    limit: ByteSize,
}

impl VolumeSource for UserVolume {
    fn claim(&self, _agent: &str, access: Access) -> Result<Claim> {
        Ok(self.volume.claim(OWNER, access)?.with_size_limit(self.limit))
    }
}
