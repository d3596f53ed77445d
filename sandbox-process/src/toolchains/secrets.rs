//! Hides the secrets in what is shown for a toolchain's sake.

use std::fs::{self, DirEntry};
use std::path::{Path, PathBuf};

use cofferdam_host::wire::namespaces::Node;
use cofferdam_runtime::secrets::holds_credential;
use cofferdam_workspace::is_likely_secret;

use crate::layout::Layout;

/// Settings inside an installation, which can hold a registry's login, each with a harmless content.
const SETTINGS: [(&str, &str); 7] = [
    (".condarc", ""),
    ("condarc", ""),
    ("pip.conf", ""),
    ("etc/npmrc", ""),
    ("conf/settings.xml", "<settings/>"),
    ("etc/gitconfig", ""),
    ("conda-meta/state", "{}"),
];

/// People set variables in these scripts.
const ACTIVATION: [&str; 2] = ["bin/activate", "bin/postactivate"];

/// Each entry of these is an installation of its own.
const COLLECTIONS: [&str; 2] = ["envs", "versions"];

/// In a directory of programs, what has not been searched after this many entries is hidden.
const MOST_ENTRIES: usize = 2000;

fn entries(directory: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

fn directories(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    entries(directory)
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

/// An installer has made most of it, so only the places that people write to are looked at.
pub(super) fn hide_in_installation(layout: &mut Layout, root: &Path) {
    let mut names = Vec::new();
    for entry in
        entries(root).filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()))
    {
        let name = entry.file_name();
        if !SETTINGS.iter().any(|(file, _)| name == *file) && is_likely_secret(&entry.path()) {
            layout.mask(&entry.path());
        }
        names.push(name);
    }
    let may_have = |path: &str| names.iter().any(|name| Path::new(path).starts_with(name));
    for (file, content) in SETTINGS.into_iter().filter(|(file, _)| may_have(file)) {
        cover(layout, &root.join(file), content);
    }
    let mut scripts = Vec::new();
    if may_have("pyvenv.cfg") {
        scripts.extend(ACTIVATION.map(|file| root.join(file)));
    }
    if may_have("conda-meta") {
        scripts.extend(entries(&root.join("etc/conda/activate.d")).map(|entry| entry.path()));
    }
    for script in
        scripts.iter().filter(|script| fs::read(script).is_ok_and(|text| holds_credential(&text)))
    {
        cover(layout, script, "");
    }
    let mut collections =
        Vec::from_iter(COLLECTIONS.into_iter().filter(|it| may_have(it)).map(|it| root.join(it)));
    if may_have("installs") {
        collections.extend(directories(&root.join("installs")));
    }
    for installation in collections.iter().flat_map(|collection| directories(collection)) {
        hide_in_installation(layout, &installation);
    }
}

fn cover(layout: &mut Layout, file: &Path, content: &str) {
    let is_plain = file.is_file() && file.canonicalize().is_ok_and(|real| real == file);
    if is_plain && layout.shows(file) && !layout.has(file) {
        layout.add(file, Node::Cover(content.into()));
    }
}

/// People keep anything in such a directory, so all of it is looked at.
pub(super) fn hide_among_programs(layout: &mut Layout, bin: &Path) {
    let mut pending = vec![bin.to_owned()];
    let mut seen = 0;
    while let Some(directory) = pending.pop() {
        if seen > MOST_ENTRIES {
            layout.mask(&directory);
            continue;
        }
        for entry in entries(&directory) {
            seen += 1;
            match entry.file_type() {
                Ok(kind)
                    if kind.is_dir() && !entry.file_name().as_encoded_bytes().starts_with(b".") =>
                {
                    pending.push(entry.path())
                }
                Ok(kind)
                    if kind.is_symlink()
                        || (kind.is_file() && !is_likely_secret(&entry.path())) => {}
                _ => layout.mask(&entry.path()),
            }
        }
    }
}
