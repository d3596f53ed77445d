//! A sandbox's system layer and home as OCI layers: saving them without what is ours or secret, and
//! laying them over another sandbox.

mod load;
mod save;
mod secrets;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_image::etc::{Etc, HOME, ROOTS_APT_SETTINGS};
use cofferdam_image::{GUEST_PATH, SUDO_PATH};
use cofferdam_leftovers::{Readers, write_whole};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Error, ExposeSecret, Result, SavedLayer, WorkProgress, async_trait};
use cofferdam_workspace::LINKED_GIT;
use cofferdam_workspace::blocking::run_cancellable;
use secrets::Secrets;

use crate::channel::Channel;
use crate::files::trees::block_on;

/// What every backend mounts or generates. None of it belongs in an image.
const RESERVED: [&str; 13] = [
    "/.dockerenv",
    "/dev",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/mtab",
    "/etc/resolv.conf",
    "/proc",
    "/sys",
    GUEST_PATH,
    HOME,
    LINKED_GIT,
    ROOTS_APT_SETTINGS,
    SUDO_PATH,
];

type Owners = BTreeMap<PathBuf, (u32, u32)>;

/// What the host must know of a sandbox's system layer.
#[derive(Clone, Default)]
pub struct SystemLayer {
    /// How the account files were extended.
    pub etc: Etc<'static>,
    /// What else the backend has mounted or generated.
    pub reserved: Vec<PathBuf>,
    /// With a single id, files have no owners of their own. This then gives those that the image has
    /// for the paths that are not root's. It may block.
    pub owners_in_image: Option<Arc<dyn Fn() -> Result<Owners> + Send + Sync>>,
    /// Who lists the changes, where the guest cannot see the layer.
    pub changes: Option<Arc<dyn SystemChanges>>,
}

cofferdam_runtime::debug_shows!(SystemLayer, reserved);

/// Knows what has changed in a root file system.
#[async_trait]
pub trait SystemChanges: Send + Sync {
    /// Every path that differs from the image, with the directories above it.
    async fn list(&self) -> Result<Vec<SystemChange>>;
}

/// One path that differs from the image.
#[derive(Debug)]
pub struct SystemChange {
    /// The absolute path.
    pub path: PathBuf,
    /// Whether it is gone.
    pub is_removed: bool,
}

/// Which of a sandbox's trees is meant.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Part {
    System,
    Home,
    Tmp,
}

impl Part {
    fn path(self) -> &'static str {
        match self {
            Self::System => "/",
            Self::Home => HOME,
            Self::Tmp => "/tmp",
        }
    }
}

/// What becomes of the files that hold a secret, a placeholder or the gateway's certificate.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SecretFiles {
    LeftOut,
    Kept,
}

#[derive(Clone)]
pub(crate) struct Layers {
    channel: Arc<Channel>,
    spec: Spec,
    system: Option<SystemLayer>,
    gateway_marks: Vec<Vec<u8>>,
}

impl Layers {
    pub(crate) fn new(
        channel: Arc<Channel>,
        spec: &Spec,
        mut system: Option<SystemLayer>,
        gateway_marks: Vec<Vec<u8>>,
    ) -> Self {
        if let Some(SystemLayer { reserved, .. }) = &mut system {
            reserved.extend(RESERVED.map(PathBuf::from));
            if !spec.is_build() {
                reserved.push("/tmp".into());
            }
            reserved.push(spec.workspace().path().into());
            reserved
                .extend(spec.needs_workspace_link().then(|| cofferdam_runtime::WORKSPACE.into()));
            reserved.extend(spec.volumes().iter().map(|volume| volume.path.clone()));
            reserved.extend(spec.readable().iter().cloned());
        }
        Self { channel, spec: spec.clone(), system, gateway_marks }
    }

    pub(crate) fn has_system(&self) -> bool {
        self.system.is_some()
    }

    fn system_for(&self, part: Part) -> Result<Option<SystemLayer>> {
        let none = || Error::Unavailable {
            reason: "this sandbox has no system layer".into(),
            fix: "create it from an image, with a policy that grants root".into(),
        };
        (part == Part::System).then(|| self.system.clone().ok_or_else(none)).transpose()
    }

    /// The file gets its name only when it is whole and durable.
    pub(crate) async fn save(
        &self,
        part: Part,
        file: &Path,
        secret_files: SecretFiles,
    ) -> Result<SavedLayer> {
        let system = self.system_for(part)?;
        let secrets = self.spec.secrets();
        let secrets = secrets.iter().map(|secret| secret.expose_secret().as_bytes());
        let secrets = secrets.chain(self.gateway_marks.iter().map(Vec::as_slice));
        let secrets = Secrets::new(secrets.filter(|_| secret_files == SecretFiles::LeftOut));
        let layers = self.clone();
        let path = std::path::absolute(file).map_err(|error| Error::io("write", file, error))?;
        run_cancellable(&WorkProgress::new(), move |job| {
            let mut saved = SavedLayer::default();
            let fill = |file: &File| {
                let mut out = BufWriter::with_capacity(256 << 10, file);
                saved = block_on(
                    job,
                    save::save(&layers, (part, system.as_ref()), &mut out, &path, &secrets),
                )?;
                out.flush()
            };
            let written = write_whole(&path, Readers::Owner, fill);
            written.map_err(|error| {
                error.downcast().unwrap_or_else(|error| Error::io("write", &path, error))
            })?;
            Ok(saved)
        })
        .await
    }

    pub(crate) async fn load(&self, part: Part, file: &Path) -> Result<()> {
        let system = self.system_for(part)?;
        let channel = self.channel.clone();
        let path = file.to_owned();
        let directory = self.spec.gate().real_path(part.path());
        run_cancellable(&WorkProgress::new(), move |job| {
            let file = File::open(&path).map_err(|error| Error::io("read", &path, error))?;
            block_on(
                job,
                load::load(&channel, system.as_ref(), &directory, BufReader::new(file), &path),
            )
        })
        .await
    }
}

impl SystemLayer {
    /// `path` is relative to the root.
    fn is_reserved(&self, path: &Path) -> bool {
        let path = Path::new("/").join(path);
        self.reserved.iter().any(|reserved| path.starts_with(reserved))
    }

    /// Whether something of the backend's is beneath this path, which must then stay a directory.
    fn is_above_reserved(&self, path: &Path) -> bool {
        let path = Path::new("/").join(path);
        self.reserved.iter().any(|reserved| reserved.starts_with(&path))
    }
}

/// The position of a path among the account files, if it is one of them.
fn account_file(path: &Path) -> Option<usize> {
    cofferdam_image::etc::ACCOUNT_FILES
        .iter()
        .position(|file| Path::new("/").join(path) == Path::new(file))
}
