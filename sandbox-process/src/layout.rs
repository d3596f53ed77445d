//! The sandbox's file system and environment, as they are being planned.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cofferdam_host::wire::OsBytes;
use cofferdam_host::wire::namespaces::{Item, Node, Tree};
use cofferdam_image::etc::{HOME, USER_VARIABLES};
use cofferdam_runtime::{Error, Result};
use cofferdam_workspace::placement::overlaps;

const SYSTEM: [&str; 8] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store"];

/// Holds the directories of the user's home whose own paths the sandbox must be able to write.
const USERS_HOME: &str = "/run/users-home";

#[derive(Default)]
pub(crate) struct Layout {
    /// A mount comes before all that is beneath it.
    nodes: BTreeMap<PathBuf, Vec<Node>>,
    /// The host paths that appear under their own names.
    shown: Vec<PathBuf>,
    /// The user's home, if the sandbox's has that path.
    home: Option<PathBuf>,
    /// The host paths that appear beneath `USERS_HOME`.
    moved: Vec<PathBuf>,
    pub(crate) env: BTreeMap<OsString, OsString>,
    /// Whether root's rights can make other users' files the sandbox's.
    pub(crate) maps_owners: bool,
    /// Files for the guest to write once it is confined.
    pub(crate) later_files: Vec<(PathBuf, Vec<u8>)>,
    /// The host directory of the image that shows beneath all else, if there is one.
    image: Option<PathBuf>,
    has_images_tmp: bool,
}

impl Layout {
    /// A sandbox on the host's system directories.
    pub(crate) fn new(maps_owners: bool) -> Self {
        let mut layout = Self::with_own_directories(maps_owners);
        for path in SYSTEM.iter() {
            layout.mirror(path.as_ref());
        }
        layout.add("/run", Node::Directory);
        layout.set("LANG", "C.UTF-8");
        layout
    }

    #[cfg(feature = "images")]
    pub(crate) fn on_image(image: PathBuf, maps_owners: bool) -> Self {
        let mut layout = Self { image: Some(image), ..Self::with_own_directories(maps_owners) };
        if layout.link_on_the_way("/run/any".as_ref()).is_none() {
            layout.add("/run", Node::Directory);
        }
        layout
    }

    /// Makes `/tmp` and `/var/tmp` directories like any other, whose files are in the system layer.
    #[cfg(feature = "images")]
    pub(crate) fn leave_tmp_to_the_image(&mut self) {
        self.nodes.remove(Path::new("/tmp"));
        self.has_images_tmp = true;
    }

    /// Whether a sandbox on the host's system directories can have its workspace at this path.
    pub(crate) fn is_free_on_the_host(path: &Path) -> bool {
        !SYSTEM.iter().any(|system| overlaps(system.as_ref(), path))
    }

    fn with_own_directories(maps_owners: bool) -> Self {
        let mut layout = Self { maps_owners, ..Self::default() };
        layout.add("/tmp", Node::Scratch);
        layout.add(HOME, Node::Scratch);
        for (name, value) in USER_VARIABLES {
            layout.set(name, value);
        }
        layout
    }

    /// The first directory above this path that is a link in the image. Planning the path would hide
    /// that link, and with it all that is reached through it.
    fn link_on_the_way<'a>(&self, path: &'a Path) -> Option<(&'a Path, PathBuf)> {
        let image = self.image.as_ref()?;
        let above: Vec<_> = path.ancestors().skip(1).collect();
        let target = |above: &Path| image.join(above.strip_prefix("/").ok()?).read_link().ok();
        above.into_iter().rev().find_map(|above| Some((above, target(above)?)))
    }

    /// Where a path leads in the image, as far as the directories above it are links.
    #[cfg(feature = "images")]
    pub(crate) fn through_links(&self, path: &Path) -> PathBuf {
        let through = self.image.as_ref().zip(path.parent()).and_then(|(image, parent)| {
            Some(cofferdam_image::store::resolve_in(image, parent).ok()?.join(path.file_name()?))
        });
        through.unwrap_or_else(|| path.into())
    }

    /// Refuses a path of the caller's that would break the image.
    pub(crate) fn check_fits_the_image(&self, what: &'static str, path: &Path) -> Result<()> {
        let Some((link, target)) = self.link_on_the_way(path) else { return Ok(()) };
        let [path, link, target] = [path, link, &target].map(Path::display);
        Err(Error::invalid(
            what,
            format!("{path} is beneath {link}, which in the image is a link to {target}"),
        ))
    }

    /// Whether a link of ours at this path would hide something of the image's.
    fn is_taken_in_the_image(&self, path: &Path) -> bool {
        let exists = |image: &PathBuf| {
            image.join(path.strip_prefix("/").unwrap_or(path)).symlink_metadata().is_ok()
        };
        self.link_on_the_way(path).is_some() || self.image.as_ref().is_some_and(exists)
    }

    pub(crate) fn add(&mut self, path: impl AsRef<Path>, node: Node) {
        self.nodes.entry(path.as_ref().into()).or_default().push(node);
    }

    pub(crate) fn file(&mut self, path: impl AsRef<Path>, content: impl Into<Vec<u8>>) {
        self.add(path, Node::File(content.into()));
    }

    pub(crate) fn link(&mut self, path: impl AsRef<Path>, target: impl AsRef<OsStr>) {
        self.add(path, Node::Symlink(OsBytes::new(target)));
    }

    pub(crate) fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.env.insert(name.into(), value.as_ref().into());
    }

    /// Shows a system path as it is: a link stays a link. One that is missing is passed over.
    pub(crate) fn mirror(&mut self, path: &Path) {
        match path.symlink_metadata() {
            Ok(metadata) if metadata.is_symlink() => {
                if let Ok(target) = fs::read_link(path) {
                    self.link(path, target);
                }
            }
            Ok(metadata) if metadata.is_dir() => {
                self.show_as(path, Node::SystemDirectory(OsBytes::new(path)))
            }
            Ok(_) => self.show_as(path, Node::SystemFile(OsBytes::new(path))),
            Err(_) => {}
        }
    }

    /// Shows a path that only the caller may be able to reach, read-only. It must hold no link.
    pub(crate) fn show(&mut self, path: &Path, metadata: &Metadata) {
        if !self.shows(path) {
            self.show_as(path, Node::Tree(self.readable_tree(path, metadata)));
        }
    }

    /// Gives the home the path that the user's has, unless something is in the way. Returns whether it has.
    pub(crate) fn show_home_at(&mut self, path: &Path) -> bool {
        let is_free = self.obstacle(path).is_none() && !path.starts_with(HOME);
        if is_free {
            self.add(path, Node::Home(OsBytes::new(HOME)));
            self.set("HOME", path);
            self.home = Some(path.into());
        }
        is_free
    }

    /// Where a host path is shown if it must not cover a part of the sandbox's home.
    pub(crate) fn out_of_home(&self, path: &Path) -> PathBuf {
        let within = self.home.as_ref().and_then(|home| path.strip_prefix(home).ok());
        within.map_or_else(|| path.into(), |within| Path::new(USERS_HOME).join(within))
    }

    /// Shows a directory at the path that `out_of_home` gives.
    pub(crate) fn show_out_of_home(&mut self, path: &Path, metadata: &Metadata) {
        let target = self.out_of_home(path);
        if target == path {
            self.show(path, metadata);
        } else if !self.moved.iter().any(|moved| path.starts_with(moved)) {
            self.moved.push(path.into());
            self.add(target, Node::Tree(self.readable_tree(path, metadata)));
        }
    }

    pub(crate) fn readable_tree(&self, path: &Path, metadata: &Metadata) -> Tree {
        let is_public = metadata.mode() & 0o004 != 0;
        let owner = (self.maps_owners && !is_public).then(|| (metadata.uid(), metadata.gid()));
        Tree { owner, ..Tree::read_only(path) }
    }

    fn show_as(&mut self, path: &Path, node: Node) {
        // A directory brings all that is beneath it, so what was shown or linked there before would be in its way.
        for within in self.shown.extract_if(.., |shown| shown.starts_with(path)) {
            if let Some(nodes) = self.nodes.get_mut(&within) {
                nodes.retain(|node| *node == Node::Mask);
            }
        }
        for (_, nodes) in self.nodes.iter_mut().filter(|(planned, _)| planned.starts_with(path)) {
            nodes.retain(|node| !matches!(node, Node::Symlink(_)));
        }
        self.nodes.retain(|_, nodes| !nodes.is_empty());
        self.shown.push(path.into());
        self.add(path, node);
    }

    pub(crate) fn shows(&self, path: &Path) -> bool {
        self.shown.iter().any(|shown| path.starts_with(shown))
    }

    /// Covers a host path, if it would be in sight.
    pub(crate) fn mask(&mut self, path: &Path) {
        if self.shows(path) {
            self.add(path, Node::Mask);
        }
        if self.moved.iter().any(|moved| path.starts_with(moved)) {
            self.add(self.out_of_home(path), Node::Mask);
        }
    }

    /// Makes another name lead to a path, unless something is planned at or beneath that name.
    pub(crate) fn alias(&mut self, name: &Path, path: &Path) {
        let is_link = |nodes: &Vec<Node>| nodes.iter().any(|node| matches!(node, Node::Symlink(_)));
        let is_taken = self.nodes.iter().any(|(planned, nodes)| {
            planned.starts_with(name) || (name.starts_with(planned) && is_link(nodes))
        });
        if !is_taken && !self.shows(name) && !self.is_taken_in_the_image(name) {
            self.link(name, path);
        }
    }

    /// Makes room for a volume as the home directory. Earlier sandboxes have written that, so nothing
    /// may be created in it while a link there would still lead to the host.
    pub(crate) fn vacate_home(&mut self) -> Result<()> {
        self.nodes.remove(Path::new(HOME));
        let beneath: Vec<PathBuf> =
            self.nodes.keys().filter(|path| path.starts_with(HOME)).cloned().collect();
        for path in beneath {
            for node in self.nodes.remove(&path).unwrap_or_default() {
                let Node::File(content) = node else {
                    let reason = format!("{HOME} would overlap {}", path.display());
                    return Err(Error::invalid("volume path", reason));
                };
                self.later_files.push((path.clone(), content));
            }
        }
        Ok(())
    }

    /// Whether anything is planned at this path.
    pub(crate) fn has(&self, path: &Path) -> bool {
        self.nodes.contains_key(path)
    }

    /// Whether anything is planned beneath this path.
    pub(crate) fn has_beneath(&self, path: &Path) -> bool {
        let mut later = self.nodes.range(path.to_owned()..).map(|(planned, _)| planned);
        later.find(|planned| *planned != path).is_some_and(|planned| planned.starts_with(path))
    }

    /// What stands in the way of mounting something of ours at this path.
    pub(crate) fn obstacle(&self, path: &Path) -> Option<&Path> {
        let reserved = ["/dev", "/proc", "/sys", "/etc", "/run/git"].into_iter().map(Path::new);
        let is_open = |nodes: &[Node]| {
            nodes.iter().all(|node| matches!(node, Node::Scratch | Node::Directory | Node::Home(_)))
        };
        let planned = self
            .nodes
            .iter()
            .filter(|(planned, _)| planned.parent().is_some())
            .filter(|(planned, nodes)| planned.starts_with(path) || !is_open(nodes));
        reserved
            .chain(planned.map(|(planned, _)| planned.as_path()))
            .find(|other| path.starts_with(other) || other.starts_with(path))
    }

    pub(crate) fn items(&mut self) -> Vec<Item> {
        // A toolchain may live beneath one of these, and then it cannot be a link.
        for (name, target, instead) in
            [("/var/tmp", "/tmp", Node::Scratch), ("/var/run", "/run", Node::Directory)]
        {
            if self.has_images_tmp && instead == Node::Scratch {
                continue;
            }
            self.alias(name.as_ref(), target.as_ref());
            // An image's own `/var/run` will do, but its `/var/tmp` could not be written.
            let is_in_image =
                instead == Node::Directory && self.is_taken_in_the_image(name.as_ref());
            if !self.shows(name.as_ref())
                && !is_in_image
                && self.link_on_the_way(name.as_ref()).is_none()
            {
                self.nodes.entry(name.into()).or_insert_with(|| vec![instead]);
            }
        }
        let mut items = Vec::new();
        let mut masked = None;
        for (path, nodes) in std::mem::take(&mut self.nodes) {
            if masked.as_ref().is_some_and(|masked| path.starts_with(masked)) {
                continue;
            }
            masked = nodes.contains(&Node::Mask).then(|| path.clone());
            items.extend(nodes.into_iter().map(|node| Item { path: OsBytes::new(&path), node }));
        }
        items
    }
}
