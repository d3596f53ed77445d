//! `cofferdam image`.

use std::path::PathBuf;

use clap::Subcommand;
use cofferdam::images::{Image, ImageStore};
use cofferdam::text::{first_few, printable};
use cofferdam::{Result, Sandbox, SavedLayer};
use serde_json::json;

use crate::named;
use crate::output::{print, say};
use crate::progress::{clear_progress, reporter};
use crate::status::Failures;
use crate::work::{age, table, timestamp};

#[derive(Subcommand)]
pub(crate) enum ImageCommand {
    /// Fetch an image from its registry, with Docker's login
    Pull {
        #[arg(value_name = "REF")]
        name: String,
    },
    /// Keep an OCI archive or layout, the output of "docker save", or a root file system under a name
    Import {
        #[arg(value_name = "FILE")]
        file: PathBuf,
        name: String,
    },
    /// Build a Dockerfile, with no engine
    #[cfg(all(feature = "build", target_os = "linux"))]
    Build(Box<crate::build::BuildCommand>),
    /// List the images
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove images
    Rm {
        #[arg(required = true, value_name = "REF")]
        names: Vec<String>,
    },
    /// Make an image of a running named sandbox's own, with all that root has changed in it
    Commit { sandbox: String, name: String },
    /// Write an image as an OCI archive, which "docker load" takes too
    Export {
        #[arg(value_name = "REF")]
        name: String,
        #[arg(value_name = "FILE")]
        file: PathBuf,
    },
}

pub(crate) async fn run(command: &ImageCommand) -> Result<u8> {
    let store = ImageStore::open_default()?.on_progress(reporter());
    match command {
        ImageCommand::Pull { name } => announce(&store.pull(name).await?)?,
        ImageCommand::Import { file, name } => announce(&store.import(file, name).await?)?,
        #[cfg(all(feature = "build", target_os = "linux"))]
        ImageCommand::Build(command) => announce(&crate::build::run(command).await?)?,
        ImageCommand::Ls { json } => list(&store.list().await?, *json)?,
        ImageCommand::Rm { names } => {
            let mut failures = Failures::default();
            for name in names {
                let removed = store.remove(name).await;
                failures.note(
                    removed.map(|()| say(format_args!("removed the image {}", printable(name)))),
                );
            }
            return Ok(failures.status);
        }
        ImageCommand::Commit { sandbox, name } => {
            let (image, saved) = commit(&store, &*named::connect(sandbox).await?, name).await?;
            announce(&image)?;
            if !saved.left_out.is_empty() {
                let paths = first_few(&saved.left_out);
                say(format_args!(
                    "left out, for holding a secret, a placeholder or the gateway's certificate: {paths}"
                ));
            }
        }
        ImageCommand::Export { name, file } => store.export(name, file).await?,
    }
    Ok(0)
}

fn announce(image: &Image) -> Result<()> {
    clear_progress();
    let digest = printable(image.digest().unwrap_or(image.id()));
    print(format_args!("{} {digest}\n", printable(image.name())))
}

async fn commit(
    store: &ImageStore,
    sandbox: &dyn Sandbox,
    name: &str,
) -> Result<(Image, SavedLayer)> {
    #[cfg(feature = "docker")]
    if sandbox.backend() == "docker"
        && sandbox.has_root()
        && let Some(image) = sandbox.image()
    {
        return commit_from_engine(store, sandbox, image, name).await;
    }
    store.commit(sandbox, name).await
}

/// The engine has the image beneath the sandbox, so that is brought over first.
#[cfg(feature = "docker")]
async fn commit_from_engine(
    store: &ImageStore,
    sandbox: &dyn Sandbox,
    image: &cofferdam::ImageId,
    name: &str,
) -> Result<(Image, SavedLayer)> {
    let place = cofferdam::storage::Store::of_user()?.path().to_owned();
    let file = tempfile::NamedTempFile::new_in(&place)
        .map_err(|error| cofferdam::Error::io("write to", place, error))?;
    cofferdam::DockerBackend::new(image.name()).save_image(image.digest(), file.path()).await?;
    let base =
        store.import(file.path(), &format!("localhost/cofferdam-base:{}", sandbox.id())).await?;
    let committed = store.commit_onto(&base, sandbox, name).await;
    let removed = store.remove(base.name()).await;
    committed.and_then(|committed| removed.map(|()| committed))
}

fn list(images: &[Image], as_json: bool) -> Result<()> {
    if as_json {
        let describe = |image: &Image| {
            json!({
                "name": image.name(),
                "id": image.id(),
                "digest": image.digest(),
                "origin": image.origin(),
                "size": image.size().as_u64(),
                "last_used": timestamp(image.last_used()),
            })
        };
        let images: Vec<_> = images.iter().map(describe).collect();
        return print(format_args!("{:#}\n", json!({ "version": 1, "images": images })));
    }
    if images.is_empty() {
        say("there are no images; \"cofferdam image pull debian:12\" fetches one");
        return Ok(());
    }
    let row = |image: &Image| {
        let id = image.id().trim_start_matches("sha256:");
        let size = format!("{} MiB", image.size().as_u64().div_ceil(1 << 20));
        [
            printable(image.name()),
            format!("{:.12}", printable(id)),
            image.origin().to_string(),
            size,
            age(image.last_used()),
        ]
    };
    print(
        table(["NAME", "ID", "ORIGIN", "SIZE", "USED"], images.iter().map(row)).unwrap_or_default(),
    )
}
