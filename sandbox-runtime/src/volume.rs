//! Directories that outlive a sandbox.

use std::any::Any;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::workspace::normalize;
use crate::{Access, ByteSize, Error, Result};

const MOST_VOLUMES: usize = 32;

/// Where the content of a volume is kept, and who may use it. `cofferdam::storage::Volume` is one.
pub trait VolumeSource: Send + Sync {
    /// Lets an agent have the volume for one sandbox, or says why not. It may block.
    fn claim(&self, agent: &str, access: Access) -> Result<Claim>;
}

/// One sandbox's use of a volume.
pub struct Claim {
    name: String,
    directory: PathBuf,
    size_limit: ByteSize,
    held: Box<dyn Any + Send + Sync>,
}

impl Claim {
    /// The volume's name, its host directory and its limit. `held` is dropped when the use ends.
    pub fn new(
        name: impl Into<String>,
        directory: impl Into<PathBuf>,
        size_limit: ByteSize,
        held: impl Any + Send + Sync,
    ) -> Self {
        Self { name: name.into(), directory: directory.into(), size_limit, held: Box::new(held) }
    }

    /// Lowers the limit for this use of the volume.
    #[must_use]
    pub fn with_size_limit(self, limit: ByteSize) -> Self {
        Self { size_limit: self.size_limit.min(limit), ..self }
    }
}

cofferdam_core::debug_shows!(Claim, name);

/// A volume, as a backend must show it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Mount {
    /// The volume's name.
    pub name: String,
    /// The host directory with the volume's content.
    pub directory: PathBuf,
    /// Where it appears inside.
    pub path: PathBuf,
    /// Whether it can be written.
    pub access: Access,
    /// The most that it may hold.
    pub size_limit: ByteSize,
}

/// What the builder was asked for.
#[derive(Clone)]
pub(crate) struct VolumeRequest {
    pub(crate) source: Arc<dyn VolumeSource>,
    pub(crate) path: PathBuf,
    pub(crate) access: Access,
}

/// Claims the volumes, and also returns what must be held for as long as they are in use.
pub(crate) async fn claim(
    wanted: &[VolumeRequest],
    agent: &str,
    workspace: &Path,
) -> Result<(Vec<Mount>, Vec<Box<dyn Any + Send + Sync>>)> {
    if wanted.len() > MOST_VOLUMES {
        return Err(Error::invalid("volumes", format!("a sandbox may have {MOST_VOLUMES}")));
    }
    let mut mounts = Vec::<Mount>::new();
    let mut holds = Vec::new();
    for VolumeRequest { source, path, access } in wanted.iter().cloned() {
        let path = normalize(Path::new(""), &path)?;
        let overlap = mounts
            .iter()
            .map(|mount| mount.path.as_path())
            .chain([workspace])
            .find(|other| other.starts_with(&path) || path.starts_with(other));
        let problem = overlap.map(|other| format!("would overlap {}", other.display()));
        if let Some(problem) = problem.or((!path.has_root()).then(|| "is not absolute".into())) {
            return Err(Error::invalid("volume path", format!("{} {problem}", path.display())));
        }
        let agent = agent.to_owned();
        let claimed = tokio::task::spawn_blocking(move || source.claim(&agent, access)).await;
        let Claim { name, directory, size_limit, held } = claimed.map_err(Error::other)??;
        mounts.push(Mount { name, directory, path, access, size_limit });
        holds.push(held);
    }
    Ok((mounts, holds))
}
