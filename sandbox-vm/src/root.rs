//! The machine's read-only disk.

use std::path::{Path, PathBuf};

use cofferdam_image::store::UnpackedImage;
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Error, Result};
use cofferdam_workspace::blocking::run_blocking;
use cofferdam_workspace::homes;

use crate::VmBackend;
use crate::create::MachineParts;

pub(crate) struct Root {
    pub(crate) disk: PathBuf,
    /// The image, unless the disk was made straight from a directory.
    pub(crate) image: Option<UnpackedImage>,
}

impl Root {
    /// Whether the disk can be made straight from a directory, which spares two copies of it.
    pub(crate) fn is_plain_directory(backend: &VmBackend, spec: &Spec) -> bool {
        let is_layout =
            ["oci-layout", "index.json"].iter().any(|name| backend.root.join(name).is_file());
        backend.root.is_dir() && !is_layout && !spec.allows_root() && backend.image.set_up.is_none()
    }

    pub(crate) async fn of_directory(
        backend: &VmBackend,
        parts: &MachineParts,
        spec: &Spec,
    ) -> Result<Self> {
        let named = &backend.root;
        let source = named.canonicalize().map_err(|error| Error::io("read", named, error))?;
        if homes().iter().chain([&PathBuf::from("/")]).any(|home| home.starts_with(&source)) {
            return Err(Error::invalid(
                "root",
                format!("{} is or holds your home directory", named.display()),
            ));
        }
        let shown = source.to_string_lossy().into_owned();
        spec.admit_image(&shown, vec![shown.clone()]).await?;
        let (cache, ext4) = (parts.cache.clone(), parts.ext4.clone());
        let make = move || {
            let fill = |entry: &Path| ext4.pack(&source, &entry.join("disk"));
            Ok(cache.entry("root", &[&source], fill)?.join("disk"))
        };
        let disk = backend.directory_disk.get_or_try_init(|| run_blocking(make)).await?;
        Ok(Self { disk: disk.clone(), image: None })
    }

    /// With root inside, the files must have their real owners, or ordinary commands could write them.
    pub(crate) async fn of_image(
        image: UnpackedImage,
        parts: &MachineParts,
        has_root: bool,
    ) -> Result<Self> {
        let (cache, ext4) = (parts.cache.clone(), parts.ext4.clone());
        run_blocking(move || {
            let fill = |entry: &Path| {
                let disk = entry.join("disk");
                ext4.pack(&image.root(), &disk)?;
                if has_root {
                    ext4.set_owners(&disk, &image.root(), &image.owners()?)
                } else {
                    Ok(())
                }
            };
            let entry =
                cache.entry(&format!("image {} {has_root}", image.files_key()), &[], fill)?;
            Ok(Self { disk: entry.join("disk"), image: Some(image) })
        })
        .await
    }
}
