//! Named volumes.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use cofferdam_leftovers::Lock;
use cofferdam_runtime::backend::{Claim, VolumeSource};
use cofferdam_runtime::{Access, ByteSize, Error, Identity, Limits, Result};
use serde::{Deserialize, Serialize};

use crate::named_store::{NamedStore, VERSION};

const CONTENT: &str = "data";
/// A volume with a file of this name can have several writers.
const SHARED_MARK: &str = "shared";

/// A host directory that holds named volumes. Many processes can share it. Its methods block briefly.
#[derive(Debug, Clone)]
pub struct VolumeStore(NamedStore);

/// A directory that outlives sandboxes. Give it to [`SandboxBuilder::volume`](cofferdam_runtime::SandboxBuilder::volume).
///
/// Its owner may read and write it, and other agents as far as they are granted. One sandbox at a time
/// can write it, unless it is [shared](Self::share), and any number can read.
#[derive(Debug, Clone)]
pub struct Volume {
    store: NamedStore,
    name: String,
    place: PathBuf,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Description {
    version: u64,
    owner: String,
    size_limit: u64,
    grants: BTreeMap<String, Grant>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Grant {
    ReadOnly,
    ReadWrite,
}

impl VolumeStore {
    /// Opens the directory, and makes it if need be.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        NamedStore::open(directory.as_ref(), "volume.json").map(Self)
    }

    /// Makes an empty volume for the agent of this name, with a limit from 1 MiB to 1 PiB.
    /// If the name is taken, the error's `io_kind` is `AlreadyExists`.
    pub fn create(&self, name: &str, owner: &str, size_limit: ByteSize) -> Result<Volume> {
        self.create_with(name, owner, size_limit, false)
    }

    pub(crate) fn create_with(
        &self,
        name: &str,
        owner: &str,
        size_limit: ByteSize,
        is_shared: bool,
    ) -> Result<Volume> {
        Limits::new().with_disk(size_limit).validate().and(Identity::new(owner, "check"))?;
        let draft = self.0.draft()?;
        let failed = |error| Error::io("write to", draft.path(), error);
        std::fs::create_dir(draft.path().join(CONTENT)).map_err(failed)?;
        if is_shared {
            File::create(draft.path().join(SHARED_MARK)).map_err(failed)?;
        }
        let description = Description {
            version: VERSION,
            owner: owner.into(),
            size_limit: size_limit.as_u64(),
            grants: BTreeMap::new(),
        };
        self.0.publish(draft, name, &description).and_then(|()| self.get(name))
    }

    /// The volume of this name. If there is none, the error's `io_kind` is `NotFound`.
    pub fn get(&self, name: &str) -> Result<Volume> {
        let volume =
            Volume { store: self.0.clone(), name: name.into(), place: self.0.place(name)? };
        volume.describe().map(|_| volume)
    }

    /// The names of all volumes, sorted.
    pub fn list(&self) -> Result<Vec<String>> {
        self.0.names()
    }

    /// Removes a volume with its content, unless a sandbox uses it.
    pub fn remove(&self, name: &str) -> Result<()> {
        let _alone = self.get(name)?.lock("users", File::try_lock)?;
        self.0.remove(name)
    }
}

impl Volume {
    /// The volume's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The host directory with the volume's content. Sandboxes wrote it, so follow no link in it,
    /// and run nothing from it.
    pub fn directory(&self) -> PathBuf {
        self.place.join(CONTENT)
    }

    /// Lets several sandboxes write it at once from now on. Use it for caches, whose programs expect other
    /// writers. Nothing keeps two from changing one file.
    pub fn share(self) -> Result<Self> {
        let mark = self.place.join(SHARED_MARK);
        File::create(&mark).map_err(|error| Error::io("write", mark, error))?;
        Ok(self)
    }

    /// Whether several sandboxes can write it at once.
    pub fn is_shared(&self) -> bool {
        self.place.join(SHARED_MARK).exists()
    }

    /// The agent that owns it.
    pub fn owner(&self) -> Result<String> {
        Ok(self.describe()?.owner)
    }

    /// The most that it may hold.
    pub fn size_limit(&self) -> Result<ByteSize> {
        Ok(ByteSize::bytes(self.describe()?.size_limit))
    }

    /// The most that an agent may do with it.
    pub fn access(&self, agent: &str) -> Result<Option<Access>> {
        let description = self.describe()?;
        Ok(match description.grants.get(agent) {
            _ if description.owner == agent => Some(Access::Write),
            Some(Grant::ReadWrite) => Some(Access::Write),
            Some(Grant::ReadOnly) => Some(Access::Read),
            None => None,
        })
    }

    /// Lets another agent read it, or read and write it.
    pub fn grant(&self, agent: &str, access: Access) -> Result<()> {
        Identity::new(agent, "check")?;
        let grant = if access == Access::Write { Grant::ReadWrite } else { Grant::ReadOnly };
        self.edit(|grants| _ = grants.insert(agent.into(), grant))
    }

    /// Takes a grant away. A sandbox that has the volume already keeps it.
    pub fn revoke(&self, agent: &str) -> Result<()> {
        self.edit(|grants| _ = grants.remove(agent))
    }

    fn describe(&self) -> Result<Description> {
        Ok(self.store.read(&self.name)?.0)
    }

    fn edit(&self, change: impl FnOnce(&mut BTreeMap<String, Grant>)) -> Result<()> {
        let _turn = self.lock("grants", |file| file.lock().map_err(TryLockError::Error))?;
        let mut description = self.describe()?;
        change(&mut description.grants);
        self.store.write(&self.place, &description)
    }

    fn lock(&self, role: &str, take: fn(&File) -> Result<(), TryLockError>) -> Result<Lock> {
        let path = self.place.join(format!("{role}.lock"));
        let file = File::create(&path).map_err(|error| Error::io("lock", &path, error))?;
        match take(&file) {
            Ok(()) => Ok(Lock(file)),
            Err(TryLockError::Error(error)) => Err(Error::io("lock", path, error)),
            Err(TryLockError::WouldBlock) => {
                let cause = "another sandbox has it; destroy that first";
                Err(Error::io(
                    "take the volume",
                    &self.name,
                    std::io::Error::new(std::io::ErrorKind::ResourceBusy, cause),
                ))
            }
        }
    }
}

impl VolumeSource for Volume {
    fn claim(&self, agent: &str, access: Access) -> Result<Claim> {
        let users = self.lock("users", File::try_lock_shared)?;
        if !self.access(agent)?.is_some_and(|most| most == Access::Write || access == most) {
            let cause =
                format!("the agent {agent} does not own it, and has no grant to {access} it");
            return Err(Error::io(
                "take the volume",
                &self.name,
                std::io::Error::new(std::io::ErrorKind::PermissionDenied, cause),
            ));
        }
        let take = if self.is_shared() { File::try_lock_shared } else { File::try_lock };
        let writer = (access == Access::Write).then(|| self.lock("writer", take)).transpose()?;
        Ok(Claim::new(&self.name, self.directory(), self.size_limit()?, (users, writer)))
    }
}
