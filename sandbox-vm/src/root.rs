//! The machine's read-only disk. It blocks.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use cofferdam_core::{Error, Result};
use cofferdam_image::cache::Cache;
use cofferdam_image::oci::{self, Unpacked};
use cofferdam_leftovers::OwnedDirectory;
use cofferdam_workspace::homes;

use crate::ext4::Ext4;

#[derive(Debug)]
pub(crate) struct Root {
    pub(crate) disk: PathBuf,
    /// The image's variables.
    pub(crate) env: BTreeMap<OsString, OsString>,
}

impl Root {
    pub(crate) fn prepare(named: &Path, cache: &Cache, ext4: &Ext4) -> Result<Self> {
        let source = named.canonicalize().map_err(|error| Error::Unavailable {
            reason: format!("cannot read the root {} ({error})", named.display()),
            fix: "name a directory, or an image as \"docker save\" writes it".into(),
        })?;
        if homes().iter().chain([&PathBuf::from("/")]).any(|home| home.starts_with(&source)) {
            return Err(Error::invalid(
                "root",
                format!("{} is or holds your home directory", named.display()),
            ));
        }
        let fill = |entry: &Path| {
            let work = OwnedDirectory::new(entry, "image")?;
            let invalid = |error| Error::invalid("image", format!("{}: {error}", named.display()));
            let Unpacked { root, env } = if source.is_file() || source.join("oci-layout").is_file()
            {
                oci::unpack(&source, work.path()).map_err(invalid)?
            } else {
                Unpacked { root: source.clone(), env: Vec::new() }
            };
            ext4.pack(&root, &entry.join("disk"))?;
            fs::write(entry.join("env"), env.join("\0"))
                .map_err(|error| Error::io("write to", entry, error))
        };
        let entry = cache.entry("root", &[&source], fill)?;
        let env = fs::read_to_string(entry.join("env"))
            .map_err(|error| Error::io("read", &entry, error))?;
        let env = env
            .split('\0')
            .filter_map(|pair| pair.split_once('='))
            .map(|(name, value)| (name.into(), value.into()));
        Ok(Self { disk: entry.join("disk"), env: env.collect() })
    }
}
