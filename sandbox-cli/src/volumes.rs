//! The homes and volumes that the command line keeps from one sandbox to the next.

use std::io::ErrorKind;

use cofferdam::backend::{Claim, VolumeSource};
use cofferdam::storage::{Volume, VolumeStore};
use cofferdam::{Access, ByteSize, Error, Result};

use crate::flags::{VolumeFlag, VolumeUse};
use crate::work::open_store;

/// They all belong to the user, whichever agent that user runs.
const OWNER: &str = "the command line";
/// The limit that counts is that of each sandbox, so that `--disk` can raise it later.
const STORED_LIMIT: ByteSize = ByteSize::gib(1 << 20);

/// Each kind has names of its own.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Home,
    /// The home of the named sandbox of the same name.
    SandboxHome,
    Volume,
}

/// A volume for one sandbox.
pub(crate) struct UserVolume {
    volume: Volume,
    limit: ByteSize,
}

impl VolumeSource for UserVolume {
    fn claim(&self, _agent: &str, access: Access) -> Result<Claim> {
        Ok(self.volume.claim(OWNER, access)?.with_size_limit(self.limit))
    }
}

impl Kind {
    fn store(self) -> Result<VolumeStore> {
        let directory = match self {
            Self::Home => "homes",
            Self::SandboxHome => "sandbox-homes",
            Self::Volume => "volumes",
        };
        VolumeStore::open(open_store()?.path().join(directory))
    }

    pub(crate) fn names(self) -> Result<Vec<String>> {
        self.store()?.list()
    }

    pub(crate) fn remove(self, name: &str) -> Result<()> {
        match self.store()?.remove(name) {
            Err(error) if error.io_kind() != Some(ErrorKind::NotFound) => Err(error),
            Err(_) if self != Self::SandboxHome => Err(no_such_name(name)),
            _ => Ok(()),
        }
    }

    fn get_or_create(self, name: &str, is_shared: bool) -> Result<Volume> {
        let store = self.store()?;
        match store.get(name) {
            Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => {}
            found => return found,
        }
        let create = if is_shared { VolumeStore::create_shared } else { VolumeStore::create };
        match create(&store, name, OWNER, STORED_LIMIT) {
            Err(error) if error.io_kind() == Some(ErrorKind::AlreadyExists) => store.get(name),
            created => created,
        }
    }
}

fn no_such_name(name: &str) -> Error {
    Error::invalid("name", format!("nothing is kept as \"{name}\"; \"cofferdam ls\" lists what is"))
}

/// Several sandboxes can use one home at once, as several shells use the user's own.
pub(crate) fn home(kind: Kind, name: &str, limit: ByteSize) -> Result<UserVolume> {
    Ok(UserVolume { volume: kind.get_or_create(name, true)?, limit })
}

pub(crate) fn volume(flag: &VolumeFlag, limit: ByteSize) -> Result<(UserVolume, Access)> {
    let VolumeFlag { name, usage, .. } = flag;
    if *usage == VolumeUse::ReadOnly {
        // A new volume that cannot be written is of no use, so the name is most likely mistyped.
        let volume = Kind::Volume.store()?.get(name).map_err(|error| match error.io_kind() {
            Some(ErrorKind::NotFound) => no_such_name(name),
            _ => error,
        })?;
        return Ok((UserVolume { volume, limit }, Access::Read));
    }
    let volume = Kind::Volume.get_or_create(name, *usage == VolumeUse::Shared)?;
    if *usage == VolumeUse::Shared && !volume.is_shared() {
        let reason = format!("{name} was made for one writer; use another name for a shared one");
        return Err(Error::invalid("volume", reason));
    }
    Ok((UserVolume { volume, limit }, Access::Write))
}
