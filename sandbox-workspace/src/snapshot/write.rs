//! Saves a snapshot as a tar archive.

use std::collections::HashSet;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use cofferdam_layers::{Directory, Node};
use tar::{Builder, EntryType, Header};

use super::Environment;
use super::format::{
    BASE, CHECKSUM, CONTESTED, ENVIRONMENT, HIDDEN, LAYER, MANIFEST, Meter, Metered, PLAIN_VERSION,
    REMOVED, VERSION,
};
use crate::state::{Part, State};

pub(super) fn write(
    state: &State,
    environment: Option<&Environment>,
    out: impl Write,
) -> io::Result<()> {
    let meter = Meter::default();
    let mut archive = Builder::new(Metered(&meter, BufWriter::new(out)));
    let manifest = match environment {
        None => serde_json::json!({ "version": PLAIN_VERSION }),
        Some(it) => {
            serde_json::json!({ "version": VERSION, "image": it.system().map(|(image, _)| image) })
        }
    };
    let manifest = manifest.to_string();
    archive.append_data(&mut plain(manifest.len()), MANIFEST, manifest.as_bytes())?;

    let base = state.merge_base[Part::Workspace].tree();
    let mut unknown = Vec::new();
    if state.merge_base[Part::Workspace].depth() > 0 {
        add(&mut archive, BASE, Path::new(""), &Node::Directory(base.clone()))?;
        let mut nodes = Vec::new();
        base.walk(Path::new(""), &mut |path, node| nodes.push((path.to_owned(), node)));
        for (path, node) in nodes {
            match node {
                Node::File(file) if !file.is_kept() => unknown.push(path),
                _ => add(&mut archive, BASE, &path, node)?,
            }
        }
    }
    for path in &state.origin.hidden {
        add_name(&mut archive, HIDDEN, &path.0)?;
    }
    add_layer(&mut archive, base, state.current[Part::Workspace].tree())?;
    for path in &unknown {
        add_name(&mut archive, CONTESTED, path)?;
    }
    for (name, file) in environment.iter().flat_map(|environment| environment.files()) {
        let file = std::fs::File::open(file)?;
        let mut header = plain(0);
        header.set_size(file.metadata()?.len());
        archive.append_data(&mut header, Path::new(ENVIRONMENT).join(name), file)?;
    }

    // The digest covers its own header too.
    let mut last = plain(64);
    last.set_path(CHECKSUM)?;
    last.set_cksum();
    archive.get_mut().write_all(last.as_bytes())?;
    archive.get_mut().write_all(format!("{:\0<512}", meter.digest()).as_bytes())?;
    archive.into_inner()?.flush()
}

/// Each directory above a path comes before it, and nothing comes beneath a path that is no directory.
fn add_layer(
    archive: &mut Builder<impl Write>,
    base: &Directory,
    current: &Directory,
) -> io::Result<()> {
    let mut written: HashSet<PathBuf> = HashSet::from([PathBuf::new()]);
    for found in base.compare(current) {
        let above: Vec<&Path> = found.path.ancestors().skip(1).collect();
        if above.first().is_some_and(|parent| current.directory(parent).is_none()) {
            continue;
        }
        for directory in above.into_iter().rev().filter(|it| written.insert(it.into())) {
            current.get(directory).map_or(Ok(()), |node| add(archive, LAYER, directory, node))?;
        }
        match found.new {
            None | Some(Node::Special) => add_name(archive, REMOVED, &found.path)?,
            Some(node) => add(archive, LAYER, &found.path, node)?,
        }
        written.insert(found.path);
    }
    Ok(())
}

fn plain(size: usize) -> Header {
    crate::tar_header(EntryType::Regular, 0o644, (0, 0), size as u64)
}

fn add_name(archive: &mut Builder<impl Write>, top: &str, path: &Path) -> io::Result<()> {
    archive.append_data(&mut plain(0), Path::new(top).join(path), io::empty())
}

fn add(archive: &mut Builder<impl Write>, top: &str, path: &Path, node: &Node) -> io::Result<()> {
    let mut header = plain(0);
    let mut content: Box<dyn Read> = Box::new(io::empty());
    let mut long_target = None;
    let (mode, modified) = match node {
        Node::File(file) => {
            header.set_size(file.size);
            content = Box::new(file.open(path)?);
            (file.mode, file.modified)
        }
        Node::Directory(directory) => {
            header.set_entry_type(EntryType::Directory);
            (directory.mode, directory.modified)
        }
        Node::Symlink(target) => {
            header.set_entry_type(EntryType::Symlink);
            // Byte for byte, where the header's own setter would tidy it.
            let target = target.as_os_str().as_encoded_bytes();
            long_target =
                header.set_link_name_literal(target).is_err().then_some(("linkpath", target));
            (0o777, Default::default())
        }
        Node::Special => return Ok(()),
    };
    let seconds = modified.seconds.max(0);
    header.set_mode(mode);
    header.set_mtime(seconds as u64);
    let time = format!("{seconds}.{:09}", modified.nanos.min(999_999_999));
    archive.append_pax_extensions([("mtime", time.as_bytes())].into_iter().chain(long_target))?;
    archive.append_data(&mut header, Path::new(top).join(path), content)
}
