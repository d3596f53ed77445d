//! Where a sandbox with no mounts has its directories, and what it may read and write.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use cofferdam_host::contained::check_volume_paths;
use cofferdam_host::wire::OsBytes;
use cofferdam_host::wire::namespaces::{Item, Node};
use cofferdam_image::etc::{Etc, GIT_SETTINGS, HOME, SETTINGS_DIRECTORY};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Access, Error, Result};
use cofferdam_workspace::LINKED_GIT;
use cofferdam_workspace::placement::{Method, Placement, Purpose, refuse_readable};

use crate::layout::Layout;
use crate::toolchains::OFFLINE_CARGO_HOME;

/// The sandbox reads these on the host, since it has no namespace in which to be given its own.
const HOST_SYSTEM_PATHS: [&str; 5] =
    ["/proc", "/sys/devices/system/cpu", "/etc/passwd", "/etc/group", "/etc/nsswitch.conf"];

/// The variable that names the directory beneath which each volume has its path.
const VOLUMES_VARIABLE: &str = "COFFERDAM_VOLUMES";

/// Gives each directory of the sandbox a path that it can have. A writable volume that is used
/// directly keeps its path on the host, and all else is in the scratch directory.
pub(super) fn move_into(spec: &Spec, scratch: &Path, uses_volumes_directly: bool) -> Result<Spec> {
    check_volume_paths(spec)?;
    let mut moved = Vec::new();
    for volume in spec.volumes() {
        let mut real = volume_place(scratch, &volume.path);
        if uses_volumes_directly && volume.access == Access::Write {
            let failed = |error| Error::io("show", &volume.directory, error);
            real = volume.directory.canonicalize().map_err(failed)?;
        }
        moved.push((volume.path.clone(), real));
    }
    // A volume at the home's path comes first, and so takes its place.
    for (usual, name) in [
        (HOME, "home"),
        (LINKED_GIT, "git"),
        (SETTINGS_DIRECTORY, "settings"),
        (OFFLINE_CARGO_HOME, "tmp/.cargo"),
    ] {
        moved.push((usual.into(), scratch.join(name)));
    }
    Ok(spec.with_directories_at(&scratch.join("workspace"), moved))
}

fn volume_place(scratch: &Path, path: &Path) -> PathBuf {
    scratch.join("volumes").join(path.strip_prefix("/").unwrap_or(path))
}

#[derive(Default)]
pub(super) struct Directories {
    /// What to create in the scratch directory.
    pub(super) content: Vec<Item>,
    pub(super) readable: Vec<OsBytes>,
    pub(super) writable: Vec<OsBytes>,
    /// The writable directories that are no volumes.
    pub(super) counted: Vec<OsBytes>,
    pub(super) notes: Vec<String>,
}

impl Directories {
    /// Turns a layout into directories and Landlock rules, and points its variables at the real paths.
    pub(super) fn plan(
        spec: &Spec,
        layout: &mut Layout,
        placement: &Placement,
        scratch: &Path,
    ) -> Result<Self> {
        let mut plan = Self::default();
        let gate = spec.gate();
        let temporary = scratch.join("tmp");
        plan.add_own(&temporary);
        plan.add_own(&gate.real_path(SETTINGS_DIRECTORY));
        if spec.volumes().iter().any(|volume| volume.path == Path::new(HOME)) {
            layout.vacate_home()?;
        } else {
            plan.add_own(&gate.real_path(HOME));
        }
        for placed in placement.iter() {
            match (placed.purpose, placed.method) {
                (Purpose::Readable, _) if placement.is_within_workspace(placed) => {
                    let cause = "cannot be shown within the workspace, since the Landlock tier has no mounts";
                    return Err(refuse_readable(&placed.source, cause));
                }
                (Purpose::Readable, _) => {}
                (_, Method::ReadOnlyCopy) => plan.add(&placed.target, Node::Directory),
                (Purpose::Volume, method) => {
                    if method != Method::Bind {
                        plan.add(&placed.target, Node::Directory);
                    }
                    plan.writable.push(OsBytes::new(&placed.target));
                }
                _ => plan.add_own(&placed.target),
            }
        }
        for volume in spec.volumes().iter().filter(|volume| volume.path != Path::new(HOME)) {
            let place = volume_place(scratch, &volume.path);
            let real = gate.real_path(&volume.path);
            if real != place {
                plan.add(&place, Node::Symlink(OsBytes::new(real)));
            }
            layout.set(VOLUMES_VARIABLE, scratch.join("volumes"));
            plan.notes.push(format!(
                "with no mounts, commands find the volume {} at ${VOLUMES_VARIABLE}{}",
                volume.name,
                volume.path.display()
            ));
        }

        let git_config = scratch.join("gitconfig");
        let generator = Etc { git_ignore: "/dev/null", ..Etc::default() };
        // git finds a relative path from the file that names it.
        let settings = gate.real_path(GIT_SETTINGS);
        let settings = settings.strip_prefix(scratch).unwrap_or(&settings).display();
        let content = format!("{}[include]\n\tpath = {settings}\n", generator.git_config());
        plan.add(&git_config, Node::File(content.into()));
        layout.set("GIT_CONFIG_SYSTEM", git_config);
        layout.set("TMPDIR", temporary);
        layout.set("HOME", gate.real_path(HOME));
        for name in ["CARGO_HOME", "npm_config_prefix", "PATH"] {
            if let Some(value) = layout.env.get_mut(OsStr::new(name)) {
                let real = std::env::split_paths(value).map(|path| gate.real_path(path));
                *value = std::env::join_paths(real).map_err(Error::other)?;
            }
        }
        plan.add_layout(spec, layout, scratch);
        Ok(plan)
    }

    fn add(&mut self, path: &Path, node: Node) {
        self.content.push(Item { path: OsBytes::new(path), node });
    }

    /// Adds a writable directory that counts towards the sandbox's own disk limit.
    fn add_own(&mut self, path: &Path) {
        self.add(path, Node::Directory);
        self.writable.push(OsBytes::new(path));
        self.counted.push(OsBytes::new(path));
    }

    fn add_layout(&mut self, spec: &Spec, layout: &mut Layout, scratch: &Path) {
        let mut shown = Vec::from(HOST_SYSTEM_PATHS.map(PathBuf::from));
        let mut covered = Vec::new();
        for Item { path, node } in layout.items() {
            let real = spec.gate().real_path(path.as_path());
            match node {
                Node::SystemDirectory(source) | Node::SystemFile(source) => {
                    shown.push(source.as_path().into());
                }
                Node::Tree(tree) => shown.push(tree.source.as_path().into()),
                Node::Mask | Node::Cover(_) => covered.push(PathBuf::from(path.as_path())),
                Node::File(_) | Node::Symlink(_) if real.starts_with(scratch) => {
                    self.add(&real, node)
                }
                _ => {}
            }
        }
        self.readable = allow_around(shown, &covered).iter().map(OsBytes::new).collect();
    }
}

/// Landlock can only allow, so a directory that holds something covered is replaced by its other entries.
/// A link among those is left out, since a rule on it would hold for its target.
fn allow_around(mut pending: Vec<PathBuf>, covered: &[PathBuf]) -> Vec<PathBuf> {
    let mut allowed = Vec::new();
    while let Some(path) = pending.pop() {
        if covered.iter().all(|covered| !covered.starts_with(&path)) {
            allowed.push(path);
        } else if !covered.contains(&path) {
            let entries = path.read_dir().into_iter().flatten().flatten();
            pending.extend(
                entries
                    .filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()))
                    .map(|entry| entry.path()),
            );
        }
    }
    allowed
}
