//! What to mount over a directory that is shown as it is, with no layer to edit.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_wire::wall::Node;

use crate::HostWorkspace;

/// The mounts that keep secrets out of sight, and git's hooks and configuration from being written.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Covers {
    /// Masks, covers and pins, by relative path.
    pub nodes: Vec<(PathBuf, Node)>,
    /// A hidden file then exists, unreadable, so git must be told to ignore it.
    pub git_ignore: Vec<u8>,
}

impl Covers {
    /// The covers for a plain mount.
    pub fn of(workspace: &HostWorkspace, writable: bool) -> Self {
        let exists = |relative: &Path| {
            workspace
                .root()
                .join(relative)
                .symlink_metadata()
                .is_ok_and(|metadata| !metadata.is_symlink())
        };
        let mut covers = Self::default();
        let edits = workspace.edits().iter().filter(|(relative, _)| exists(relative));
        for (relative, content) in
            edits.chain(workspace.survey().endpoints.iter().map(|endpoint| (endpoint, &None)))
        {
            match content {
                // git must be able to replace its index.
                Some(_) if writable && relative.ends_with("index") => {}
                Some(content) => {
                    covers.nodes.push((relative.clone(), Node::Cover(content.clone())))
                }
                None => {
                    covers.nodes.push((relative.clone(), Node::Mask));
                    covers.git_ignore.extend(ignore_line(relative));
                }
            }
        }
        for git in workspace.survey().git_directories.iter().filter(|_| writable) {
            covers.nodes.push((git.clone(), Node::Pin { read_only: false }));
            let controls = ["config", "hooks"].map(|name| git.join(name)).into_iter();
            let uncovered = controls
                .filter(|control| exists(control) && !workspace.edits().contains_key(control));
            covers.nodes.extend(uncovered.map(|control| (control, Node::Pin { read_only: true })));
        }
        covers
    }
}

fn ignore_line(path: &Path) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b'\n' | b'\r' => vec![b'?'],
        b'*' | b'?' | b'[' | b'\\' | b' ' => vec![b'\\', byte],
        _ => vec![byte],
    };
    [b'/']
        .into_iter()
        .chain(path.as_os_str().as_bytes().iter().flat_map(escape))
        .chain([b'\n'])
        .collect()
}
