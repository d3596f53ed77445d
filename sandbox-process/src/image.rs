//! A sandbox whose root is an image, and not the host's system directories.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_host::wire::namespaces::{Item, Node, Tree};
use cofferdam_host::wire::root::Ids;
use cofferdam_host::{Launch, SystemLayer};
use cofferdam_image::cache::Cache;
use cofferdam_image::etc::{self, ACCOUNT_FILES, Etc};
pub(crate) use cofferdam_image::store::ImageSource;
use cofferdam_image::store::UnpackedImage;
use cofferdam_image::{GUEST_PATH, Observer, Progress, Pull, SUDO_PATH, ids};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Access, Error, Result, Sandbox, WorkspaceSource};
use cofferdam_workspace::blocking::run_blocking;
use rustix::process::{getegid, geteuid};

use crate::etc::GIT_IGNORE;
use crate::layout::Layout;
use crate::{ProcessBackend, Tier};

const ETC: Etc<'static> = Etc { user: etc::User::SANDBOX, git_ignore: GIT_IGNORE };

impl ProcessBackend {
    /// Makes an image the sandbox's root, in place of the host's system directories and toolchains.
    ///
    /// It is a name such as `python:3`, which is pulled with no engine, or the path of an OCI archive
    /// or layout, of what `docker save` writes, or of a root directory. A path is read once for each
    /// backend. Commands get the image's variables.
    #[must_use]
    pub fn image(self, image: impl AsRef<Path>) -> Self {
        Self { image: self.image.with_image(image.as_ref()), ..self }
    }

    /// When to pull the image. The login comes from Docker's own configuration.
    #[must_use]
    pub fn pull(mut self, pull: Pull) -> Self {
        self.image.pull = pull;
        self
    }

    /// A shell script that adds to the image, such as `apt-get update && apt-get install -y jq`.
    ///
    /// It runs once for each image, as root inside, with the policy's network and without the
    /// workspace. The result is kept with the images.
    #[must_use]
    pub fn set_up(mut self, script: impl Into<String>) -> Self {
        self.image.set_up = Some(script.into());
        self
    }

    /// Where images are kept, in place of `~/.cache/cofferdam`.
    #[must_use]
    pub fn cache_dir(mut self, directory: impl AsRef<Path>) -> Self {
        self.image.cache = Some(directory.as_ref().into());
        self
    }

    /// Is told of pulls, unpacking and set-up as they go. It must not block.
    #[must_use]
    pub fn on_progress(mut self, observer: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        self.image.observer = Observer::new(observer);
        self
    }

    /// Creates a sandbox on an image that the policy has admitted already. It stands behind no gate.
    #[doc(hidden)]
    pub async fn create_on_image(
        &self,
        spec: &Spec,
        image: UnpackedImage,
    ) -> Result<Box<dyn Sandbox>> {
        let cache = self.image.cache.clone();
        let for_root = spec.clone();
        let root = run_blocking(move || ImageRoot::prepare(image, &for_root, cache.as_deref()));
        self.create_on(spec, Some(root.await?)).await
    }
}

/// Creates a sandbox on the backend's image, if it has one.
pub(crate) async fn create(backend: &ProcessBackend, spec: &Spec) -> Result<Box<dyn Sandbox>> {
    match (backend.image.is_set(), backend.tier) {
        (false, _) if backend.image.set_up.is_some() => {
            return Err(Error::invalid("set-up script", "it needs an image to add to"));
        }
        (false, _) => return backend.create_on(spec, None).await,
        (true, Tier::Landlock) => {
            return Err(Error::Unavailable {
                reason: "the Landlock tier cannot have an image as its root".into(),
                fix: "use the tier of namespaces".into(),
            });
        }
        (true, _) => {}
    }
    let create = |spec: Spec, image| async move { backend.create_on_image(&spec, image).await };
    create(spec.clone(), backend.image.prepare(spec, create).await?).await
}

/// An image, as one sandbox uses it.
#[derive(Clone)]
pub(crate) struct ImageRoot {
    image: UnpackedImage,
    /// The image's files, with the owners that suit `ids`.
    files: PathBuf,
    guest: PathBuf,
    ids: Option<Ids>,
}

impl ImageRoot {
    fn prepare(image: UnpackedImage, spec: &Spec, cache: Option<&Path>) -> Result<Self> {
        let ids = spec.allows_root().then(|| choose_ids(spec));
        let files = match &ids {
            Some(Ids::Range(range)) => image.root_with_owners(range)?,
            _ => image.root(),
        };
        Ok(Self { image, files, guest: Cache::open(cache)?.guest()?, ids })
    }

    /// How users are told apart, if there is root inside.
    pub(crate) fn ids(&self) -> Option<Ids> {
        self.ids.clone()
    }

    /// Whether the workspace can be at this path, and hide nothing that the image needs.
    pub(crate) fn has_room_at(&self, path: &Path) -> bool {
        let layout = Layout::on_image(self.image.root(), false);
        let in_image = self.image.root().join(path.strip_prefix("/").unwrap_or(path));
        let is_empty = in_image.read_dir().map_or(true, |mut entries| entries.next().is_none());
        is_empty && layout.check_fits_the_image("workspace path", path).is_ok()
    }

    /// The image, and what every sandbox has on top of it.
    pub(crate) fn layout(&self, spec: &Spec, maps_owners: bool) -> Result<Layout> {
        let mut layout = Layout::on_image(self.image.root(), maps_owners);
        let has_own_owners = matches!(self.ids, Some(Ids::Range(_)));
        if self.ids.is_some() && !has_own_owners && geteuid().is_root() && !maps_owners {
            return Err(Error::Unavailable {
                reason: "this kernel or file system cannot give root's image to the sandbox's user".into(),
                fix: "use Linux 5.19 or later with the cache on a local disk, or run as an ordinary user".into(),
            });
        }
        let image = Tree {
            owner: (maps_owners && !has_own_owners)
                .then(|| (geteuid().as_raw(), getegid().as_raw())),
            writable: self.ids.is_some(),
            overlay: Some(Vec::new()),
            ..Tree::read_only(&self.files)
        };
        layout.add("/", Node::Tree(image));
        // Many images have tools in root's home, which with real owners nobody else could enter.
        let has_roots_home = self.files.join("root").symlink_metadata().is_ok_and(|it| it.is_dir());
        if has_own_owners && has_roots_home && !spec.is_build() {
            layout.add("/root", Node::Directory);
        }
        layout.add(GUEST_PATH, Node::Tree(Tree::read_only(&self.guest)));
        layout.link(layout.through_links(SUDO_PATH.as_ref()), GUEST_PATH);

        let has_gateway = spec.traffic().is_some();
        let [users, groups, git] = ACCOUNT_FILES.map(|path| self.image.read_text(path));
        let mut files = Vec::new();
        if spec.is_build() {
            layout.leave_tmp_to_the_image();
        } else {
            files.extend(ETC.account_files([&users, &groups, &git]));
        }
        files.extend([
            etc::hostname(),
            etc::hosts(),
            etc::resolv_conf(),
            etc::roots_apt_settings(has_gateway),
        ]);
        for (path, content) in files {
            layout.file(layout.through_links(path.as_ref()), content);
        }
        layout.link(layout.through_links("/etc/mtab".as_ref()), "/proc/self/mounts");
        Ok(layout)
    }

    /// Tells the host of the image and the system layer. `items` are those of the finished layout.
    pub(crate) fn describe(&self, launch: &mut Launch, items: &[Item]) {
        let is_ours = |item: &&Item| {
            let path = item.path.as_path();
            let is_roots =
                path.parent().is_none() || ACCOUNT_FILES.iter().any(|file| path == Path::new(file));
            item.node != Node::Directory && !is_roots
        };
        let image = self.image.clone();
        let owners_in_image = move || {
            Ok(image.owners()?.into_iter().map(|it| (it.path.as_path().into(), it.owner)).collect())
        };
        launch.system = self.ids.as_ref().map(|ids| SystemLayer {
            etc: ETC,
            reserved: items.iter().filter(is_ours).map(|item| item.path.as_path().into()).collect(),
            owners_in_image: (*ids == Ids::Single).then(|| Arc::new(owners_in_image) as _),
            changes: None,
        });
        launch.set_image(self.image.id(), self.image.env());
        launch.held.push(Box::new(self.image.clone()));
    }
}

/// A directory of the host's must never get files of other owners, which its user could not remove.
fn choose_ids(spec: &Spec) -> Ids {
    let writes_to_the_host = matches!(spec.workspace().source(), WorkspaceSource::ReadWrite(_))
        || spec.volumes().iter().any(|volume| volume.access == Access::Write);
    match ids::available().filter(|_| !writes_to_the_host) {
        Some(range) => Ids::Range(range.clone()),
        None => Ids::Single,
    }
}
