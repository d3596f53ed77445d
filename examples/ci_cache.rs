//! Two CI jobs share a cache volume, and each leaves an artifact with a hashed manifest.
//!
//! A build of an outside contribution may read the cache, and cannot poison it.

mod support;

use std::path::Path;

use cofferdam::storage::{ArtifactStore, Volume, VolumeStore};
use cofferdam::{Access, ByteSize, Command, ProcessBackend, SandboxBuilder, Workspace};
use support::{Result, directory};

const BUILD: &str = "key=/cache/$(sha256sum < source.txt | cut -c-16)
if test -f $key; then echo hit; else echo miss; sort source.txt > $key; fi
cp $key sorted.txt
if touch /cache/written 2>/dev/null; then echo wrote; fi";

struct Ci {
    cache: Volume,
    artifacts: ArtifactStore,
}

impl Ci {
    fn open(state: &Path) -> Result<Self> {
        let volumes = VolumeStore::open(state.join("volumes"))?;
        // The agent "main" owns the cache.
        let cache = volumes.create("cache", "main", ByteSize::gib(1))?;
        cache.grant("contribution", Access::Read)?;
        Ok(Self { cache, artifacts: ArtifactStore::open(state.join("artifacts"))? })
    }

    /// Runs one job, stores its artifact under the job's name, and returns what it printed.
    async fn build(&self, job: &str, project: &Path, cache_access: Access) -> Result<String> {
        let sandbox = SandboxBuilder::new(ProcessBackend::new())
            .agent(job)
            .workspace(Workspace::copy_on_write(project))
            .volume(self.cache.clone(), "/cache", cache_access)
            .create()
            .await?;
        let output = sandbox.exec(Command::shell(BUILD)).await?;
        let manifest = self.artifacts.collect(job, &*sandbox, ["sorted.txt"]).await?;
        sandbox.destroy().await?;
        println!("{job}: manifest {}", manifest.sha256);
        Ok(output.stdout().to_string())
    }
}

#[tokio::main]
async fn main() -> Result {
    let project = directory(&[("source.txt", "b\na\n")])?;
    let state = directory(&[])?;
    let ci = Ci::open(state.path())?;

    assert_eq!(ci.build("main", project.path(), Access::Write).await?, "miss\nwrote\n");
    assert_eq!(ci.build("contribution", project.path(), Access::Read).await?, "hit\n");
    let of_main = ci.artifacts.verify("main").await?;
    assert_eq!(of_main.files, ci.artifacts.verify("contribution").await?.files);
    Ok(())
}
