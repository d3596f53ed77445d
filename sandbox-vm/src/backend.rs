//! The backend, and what can be chosen about it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_image::store::ImageSource;
use cofferdam_image::{Observer, Progress, Pull, cache};
use cofferdam_leftovers::temporary_directory;
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Backend, Result, Sandbox, async_trait};
use cofferdam_workspace::{blocking, sweep};
use tokio::sync::OnceCell;

use crate::create::{self, MachineParts};

/// Sandboxes in QEMU's microvm machine, on x86-64, with no network device and a read-only root.
///
/// The host needs QEMU, `mkfs.ext4`, a kernel with its modules, and Landlock, which confines QEMU.
#[derive(Debug, Clone)]
#[must_use]
pub struct VmBackend {
    pub(crate) root: PathBuf,
    pub(crate) image: ImageSource,
    pub(crate) kernel: Option<PathBuf>,
    pub(crate) modules: Option<PathBuf>,
    pub(crate) qemu: Option<PathBuf>,
    pub(crate) accelerator: Accelerator,
    parts: Arc<OnceCell<MachineParts>>,
    /// The disk of a root that is a plain directory.
    pub(crate) directory_disk: Arc<OnceCell<PathBuf>>,
}

/// What runs the machine's processors.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Accelerator {
    /// KVM. Without it, creation fails.
    #[default]
    Kvm,
    /// QEMU's emulation, which is many times slower, and which QEMU does not hold to be a security boundary.
    Emulation,
}

impl VmBackend {
    /// A backend whose root is this directory, or this image: a name such as `debian:12`, an OCI archive
    /// or layout, or what `docker save` writes. A path is read once for each backend, and the disk that
    /// is made from a root is cached.
    pub fn new(root: impl AsRef<Path>) -> Self {
        let root = root.as_ref();
        // Whatever exists is a path, even if it is a bare word.
        let root =
            std::path::absolute(root).ok().filter(|path| path.exists()).unwrap_or(root.into());
        Self {
            image: ImageSource::default().with_image(&root),
            root,
            directory_disk: Arc::default(),
            kernel: None,
            modules: None,
            qemu: None,
            accelerator: Accelerator::default(),
            parts: Arc::default(),
        }
    }

    /// The kernel, of Linux 5.14 or later. By default, the newest in `/boot`, and a cloud one first.
    pub fn kernel(self, file: impl AsRef<Path>) -> Self {
        Self { kernel: Some(file.as_ref().into()), parts: Arc::default(), ..self }
    }

    /// The kernel's modules. By default, `../lib/modules/VERSION` from a kernel named `vmlinuz-VERSION`.
    pub fn modules(self, directory: impl AsRef<Path>) -> Self {
        Self { modules: Some(directory.as_ref().into()), parts: Arc::default(), ..self }
    }

    /// The program, in place of `qemu-system-x86_64` on `PATH`.
    pub fn qemu(self, program: impl AsRef<Path>) -> Self {
        Self { qemu: Some(program.as_ref().into()), parts: Arc::default(), ..self }
    }

    /// Where images and disks are kept, in place of `~/.cache/cofferdam`.
    pub fn cache_dir(mut self, directory: impl AsRef<Path>) -> Self {
        self.image.cache = Some(directory.as_ref().into());
        Self { parts: Arc::default(), directory_disk: Arc::default(), ..self }
    }

    /// When to pull the image. The login comes from Docker's own configuration.
    pub fn pull(mut self, pull: Pull) -> Self {
        self.image.pull = pull;
        self
    }

    /// A shell script that adds to the image. It runs once for each image, as root in a machine of its
    /// own, with the policy's network and without the workspace. The result is kept with the images.
    pub fn set_up(mut self, script: impl Into<String>) -> Self {
        self.image.set_up = Some(script.into());
        self
    }

    /// Is told of pulls, unpacking and set-up as they go. It must not block.
    pub fn on_progress(mut self, observer: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        self.image.observer = Observer::new(observer);
        self
    }

    /// What runs the processors.
    pub fn accelerator(self, accelerator: Accelerator) -> Self {
        Self { accelerator, ..self }
    }

    pub(crate) async fn parts(&self) -> Result<&MachineParts> {
        let backend = self.clone();
        self.parts
            .get_or_try_init(|| blocking::run_blocking(move || MachineParts::gather(&backend)))
            .await
    }
}

#[async_trait]
impl Backend for VmBackend {
    fn name(&self) -> &str {
        "vm"
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        create::create(self, spec).await
    }

    /// A machine ends with its owner, and its scratch disk has no name. Only half-made disks can be left.
    async fn collect_garbage(&self) -> Result<Vec<String>> {
        let places: Vec<_> = cache::location(self.image.cache.as_deref())
            .into_iter()
            .chain([temporary_directory()])
            .collect();
        blocking::run_blocking(|| sweep(places)).await
    }
}
