//! Builds a Dockerfile with no engine. Each `RUN` has a sandbox of its own, on the process backend. No other crate
//! uses this one, and no sandbox's isolation depends on it.
//!
//! ```no_run
//! use cofferdam_build::ImageBuild;
//! use cofferdam_image::store::ImageStore;
//! use cofferdam_process::ProcessBackend;
//! use cofferdam_runtime::SandboxBuilder;
//!
//! # async fn example() -> cofferdam_runtime::Result<()> {
//! let store = ImageStore::open_default()?;
//! let offline = SandboxBuilder::new(ProcessBackend::new());
//! let built = ImageBuild::new(".").run(&store, &offline, "tools:1").await?;
//! println!("{}", built.image.id());
//! # Ok(()) }
//! ```

#![cfg(target_os = "linux")]
#![forbid(unsafe_code)]

mod accounts;
mod devcontainer;
mod dockerfile;
mod files;
mod ignore;
mod layer;
mod run;
mod settings;
mod stages;
mod text;
mod words;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cofferdam_image::Pull;
use cofferdam_image::store::{Image, ImageStore, Steps};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Result, SandboxBuilder, leaves};
pub use devcontainer::{Devcontainer, DevcontainerImage};

/// Describes the build of a Dockerfile.
#[derive(Clone)]
#[must_use]
pub struct ImageBuild {
    context: PathBuf,
    file: PathBuf,
    target: Option<String>,
    arguments: BTreeMap<String, String>,
    uses_cache: bool,
    pull: Pull,
}

/// What a build has made.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Built {
    /// The image, as the store has it.
    pub image: Image,
    /// What was left out of it, one sentence each.
    pub notes: Vec<String>,
}

impl ImageBuild {
    /// A build of the `Dockerfile` in this directory, whose files `COPY` and `ADD` take.
    pub fn new(directory: impl AsRef<Path>) -> Self {
        let context = directory.as_ref().to_owned();
        Self {
            file: context.join("Dockerfile"),
            context,
            target: None,
            arguments: BTreeMap::new(),
            uses_cache: true,
            pull: Pull::Missing,
        }
    }

    /// Reads this Dockerfile, in place of the directory's.
    pub fn file(self, file: impl AsRef<Path>) -> Self {
        Self { file: file.as_ref().into(), ..self }
    }

    /// Builds the stage of this name, in place of the last.
    pub fn target(self, stage: impl Into<String>) -> Self {
        Self { target: Some(stage.into()), ..self }
    }

    /// Gives an `ARG` its value. Every `RUN` after it can read that, so it is no place for a secret.
    pub fn arg(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.arguments.insert(name.into(), value.into());
        self
    }

    /// Whether to take the result of a step from an earlier build, where nothing that led to it has changed.
    pub fn cache(self, uses_cache: bool) -> Self {
        Self { uses_cache, ..self }
    }

    /// When to pull the images that the Dockerfile names.
    pub fn pull(self, pull: Pull) -> Self {
        Self { pull, ..self }
    }

    /// Builds the image, and keeps it in the store under this name.
    ///
    /// The build has the network, the limits, the rules on images and the audit sink of `rules`, and hides what
    /// that hides in its workspace. It has root, and none of the builder's files and variables.
    pub async fn run(
        &self,
        store: &ImageStore,
        rules: &SandboxBuilder,
        name: &str,
    ) -> Result<Built> {
        let spec = leaves::spec_of(rules)?;
        let built = self.run_under(store, &spec, name).await;
        let flushed = leaves::flush_records(&spec).await;
        built.and_then(|built| flushed.map(|()| built))
    }

    /// Works like [`run`](Self::run), for the sandbox that is about to be made of the image. This is for backends.
    pub async fn run_under(&self, store: &ImageStore, spec: &Spec, name: &str) -> Result<Built> {
        // A mistake in the name must not show only when all is done.
        cofferdam_image::name::parse(name)?;
        let dockerfile = dockerfile::read(&self.file)?;
        let steps = Steps(store.clone());
        Box::pin(stages::build(self, &dockerfile, &steps, spec, name)).await
    }
}

cofferdam_runtime::debug_shows!(ImageBuild, context, file, target);
