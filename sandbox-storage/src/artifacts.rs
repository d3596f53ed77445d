//! Files that tasks have produced, with a manifest of their hashes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use cofferdam_runtime::{AuditRecord, Error, Outcome, Result, Sandbox};
use cofferdam_workspace::blocking::{Job, run_blocking};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::named_store::{NamedStore, VERSION};

const CONTENT: &str = "files";

/// A host directory that holds named sets of artifacts. A set is never changed or replaced.
#[derive(Debug, Clone)]
pub struct ArtifactStore(NamedStore);

/// Who made a set of artifacts, and what is in it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    version: u64,
    /// The agent.
    pub agent: String,
    /// The task.
    pub task: String,
    /// The sandbox.
    pub sandbox: String,
    /// When it was collected, in RFC 3339 and UTC.
    pub created: String,
    /// The files, sorted by path.
    pub files: Vec<Artifact>,
    /// The SHA-256 of the manifest's own file. Kept elsewhere, it vouches for the whole set.
    #[serde(skip)]
    pub sha256: String,
}

/// One file of a set.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Artifact {
    /// The path, relative to the workspace, and to the set's directory.
    pub path: PathBuf,
    /// The file's length in bytes.
    pub size: u64,
    /// The file's SHA-256, in hexadecimal.
    pub sha256: String,
}

impl ArtifactStore {
    /// Opens the directory, and makes it if need be.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        NamedStore::open(directory.as_ref(), "manifest.json").map(Self)
    }

    /// Keeps the workspace's files that match a glob, as a set of this name: all of them, or none.
    /// It is an error if nothing matches, if the name is taken, or if a path is not UTF-8.
    pub async fn collect(
        &self,
        name: &str,
        sandbox: &dyn Sandbox,
        patterns: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Manifest> {
        self.0.place(name)?;
        let draft = self.0.draft()?;
        let mut paths = sandbox.collect(patterns, draft.path().join(CONTENT)).await?.files;
        if paths.is_empty() {
            return Err(Error::invalid("pattern", "no file of the workspace matches it"));
        }
        paths.sort_unstable();
        let store = self.clone();
        let name = name.to_owned();
        let AuditRecord { agent, task_id: task, sandbox, timestamp: created, .. } =
            AuditRecord::new(sandbox.identity(), "artifacts", Outcome::Success);
        run_blocking(move || {
            let files = paths
                .into_iter()
                .map(|path| measure(&draft.path().join(CONTENT), path))
                .collect::<Result<_>>()?;
            let manifest = Manifest {
                version: VERSION,
                agent,
                task,
                sandbox,
                created,
                files,
                sha256: String::new(),
            };
            store.0.publish(draft, &name, &manifest).and_then(|()| store.manifest(&name))
        })
        .await
    }

    /// The names of all sets, sorted.
    pub fn list(&self) -> Result<Vec<String>> {
        self.0.names()
    }

    /// A set's manifest, unchecked.
    pub fn manifest(&self, name: &str) -> Result<Manifest> {
        let (manifest, bytes) = self.0.read(name)?;
        Ok(Manifest { sha256: hex::encode(Sha256::digest(bytes)), ..manifest })
    }

    /// The directory that has a set's files.
    pub fn directory(&self, name: &str) -> Result<PathBuf> {
        Ok(self.0.place(name)?.join(CONTENT))
    }

    /// A set's manifest, if its directory has exactly those files with exactly that content.
    pub async fn verify(&self, name: &str) -> Result<Manifest> {
        let store = self.clone();
        let name = name.to_owned();
        run_blocking(move || {
            let manifest = store.manifest(&name)?;
            let root = store.directory(&name)?;
            let mut present = files_in(&root).map_err(|error| Error::io("list", &root, error))?;
            let differs = |path: &Path| {
                Error::invalid(
                    "artifacts",
                    format!("{} is not as the manifest says", root.join(path).display()),
                )
            };
            for listed in &manifest.files {
                if present.remove(&listed.path) != Some(true)
                    || measure(&root, listed.path.clone())? != *listed
                {
                    return Err(differs(&listed.path));
                }
            }
            present.keys().next().map_or(Ok(manifest), |stray| Err(differs(stray)))
        })
        .await
    }

    /// Removes a set.
    pub fn remove(&self, name: &str) -> Result<()> {
        self.0.remove(name)
    }
}

/// Lists all but the directories, and says of each whether it is a regular file.
fn files_in(root: &Path) -> io::Result<BTreeMap<PathBuf, bool>> {
    let mut files = BTreeMap::new();
    for entry in walkdir::WalkDir::new(root).min_depth(1) {
        let entry = entry?;
        let path = entry.path().strip_prefix(root).map_err(io::Error::other)?;
        if !entry.file_type().is_dir() {
            files.insert(path.into(), entry.file_type().is_file());
        }
    }
    Ok(files)
}

fn measure(root: &Path, path: PathBuf) -> Result<Artifact> {
    let failed = |error| Error::io("read", root.join(&path), error);
    let file = File::open(root.join(&path)).map_err(failed)?;
    let size = file.metadata().map_err(failed)?.len();
    let digest = Job::default().hash(Sha256::new(), file).map_err(failed)?;
    Ok(Artifact { path, size, sha256: hex::encode(digest) })
}
