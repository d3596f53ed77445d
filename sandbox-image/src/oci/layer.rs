//! Unpacks one layer into a directory, and writes nowhere else. It blocks.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use flate2::bufread::MultiGzDecoder;
use tar::{Archive, Entry, EntryType};

/// The most that all layers of an image may unpack to.
pub(super) const LARGEST_UNPACKED: u64 = 100 << 30;
const MOST_LINKS: usize = 40;

fn components_reversed(path: &Path) -> Vec<PathBuf> {
    path.components().rev().map(|part| part.as_os_str().into()).collect()
}

/// Follows links as if `root` were the root.
pub(super) fn resolve(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    let mut remaining = components_reversed(path);
    let mut links_followed = 0;
    while let Some(part) = remaining.pop() {
        match part.components().next() {
            Some(Component::RootDir) => resolved.clear(),
            Some(Component::ParentDir) => {
                resolved.pop();
            }
            Some(Component::Normal(name)) => match root.join(&resolved).join(name).read_link() {
                Ok(_) if links_followed == MOST_LINKS => {
                    return Err(io::Error::other("its links form a loop"));
                }
                Ok(target) => {
                    links_followed += 1;
                    remaining.extend(components_reversed(&target));
                }
                Err(_) => resolved.push(name),
            },
            _ => {}
        }
    }
    Ok(root.join(resolved))
}

/// Works like [`resolve`], but the last name stands for itself. Returns `None` if there is no such
/// name.
fn locate(root: &Path, path: &Path) -> io::Result<Option<PathBuf>> {
    path.parent()
        .zip(path.file_name())
        .map(|(parent, name)| Ok(resolve(root, parent)?.join(name)))
        .transpose()
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

/// Removes what earlier layers have put in a directory.
fn clear(directory: &Path, written: &HashSet<PathBuf>) -> io::Result<()> {
    for entry in directory.read_dir()? {
        match entry.and_then(|entry| Ok((entry.path(), entry.file_type()?)))? {
            (path, _) if !written.contains(&path) => remove(&path)?,
            (path, kind) if kind.is_dir() => clear(&path, written)?,
            _ => {}
        }
    }
    Ok(())
}

fn decompress(file: &Path) -> io::Result<Box<dyn Read>> {
    let mut source = BufReader::new(File::open(file)?);
    match source.fill_buf()? {
        [0x1f, 0x8b, ..] => Ok(Box::new(MultiGzDecoder::new(source))),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            Err(io::Error::other("it is compressed with zstd; save it with gzip, or uncompressed"))
        }
        _ => Ok(Box::new(source)),
    }
}

/// Applies a layer to `root`. Its size is taken from `room`.
pub(super) fn apply(file: &Path, root: &Path, room: &mut u64) -> io::Result<()> {
    let mut archive = Archive::new(decompress(file)?);
    let mut written = HashSet::new();
    fs::create_dir_all(root)?;
    for member in archive.entries().map_err(|_| io::Error::other("it is no tar archive"))? {
        let mut member =
            member.map_err(|_| io::Error::other("it is no tar archive, or is cut off"))?;
        *room = room
            .checked_sub(member.size().max(4096))
            .ok_or_else(|| io::Error::other("it unpacks to more than 100 GiB"))?;
        let Some(path) = locate(root, &member.path()?)? else { continue };
        let parent = path.parent().unwrap_or(root);
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        fs::create_dir_all(parent)?;
        match name.strip_prefix(".wh.") {
            Some(".wh..opq") => clear(parent, &written)?,
            Some("" | "." | "..") => {
                return Err(io::Error::other("it has a whiteout with no name"));
            }
            Some(hidden) => remove(&parent.join(hidden))?,
            None => write_member(&mut member, root, &path)?,
        }
        written.extend(path.ancestors().take_while(|above| *above != root).map(PathBuf::from));
    }
    Ok(())
}

/// Owners, set-id bits and devices are left out, because a sandbox could use none of them.
fn write_member(member: &mut Entry<'_, impl Read>, root: &Path, path: &Path) -> io::Result<()> {
    let kind = member.header().entry_type();
    let mode = member.header().mode()? & 0o777;
    let is_directory_already = path.symlink_metadata().is_ok_and(|found| found.is_dir());
    if !(kind.is_dir() && is_directory_already) {
        remove(path)?;
    }
    match (kind, member.link_name()?.map(PathBuf::from)) {
        (EntryType::Directory, _) => {
            fs::create_dir_all(path)?;
            fs::set_permissions(path, Permissions::from_mode(mode | 0o700))
        }
        (EntryType::Symlink, Some(target)) => std::os::unix::fs::symlink(target, path),
        (EntryType::Link, Some(target)) => {
            fs::hard_link(locate(root, &target)?.unwrap_or_default(), path)
        }
        (EntryType::Regular | EntryType::GNUSparse, _) => {
            let mut file = File::create_new(path)?;
            if io::copy(member, &mut file)? != member.size() {
                return Err(io::Error::other("it is cut off"));
            }
            file.set_permissions(Permissions::from_mode(mode | 0o400))?;
            let seconds = member.header().mtime()?.min(1 << 40);
            file.set_modified(UNIX_EPOCH + Duration::from_secs(seconds))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn apply_all(root: &Path, members: &[(EntryType, &str, &str)]) -> io::Result<()> {
        let mut archive = tar::Builder::new(Vec::new());
        let file = root.with_extension("tar");
        for (kind, name, target) in members {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target)?;
            header.set_entry_type(*kind);
            header.set_size(0);
            header.set_mode(0o4755);
            header.set_mtime(1);
            header.set_cksum();
            archive.append(&header, io::empty())?;
        }
        fs::write(&file, archive.into_inner()?)?;
        apply(&file, root, &mut { LARGEST_UNPACKED })
    }

    #[test]
    fn layers_hide_what_they_say_and_reach_nothing_outside() {
        use EntryType::{Link, Regular, Symlink};
        let outside = tempfile::tempdir().unwrap();
        let work = tempfile::tempdir().unwrap();
        let place = outside.path().to_str().unwrap();
        let root = work.path().join("root");
        fs::write(outside.path().join("kept"), "").unwrap();
        let files = |names: &[&'static str]| {
            names.iter().map(|name| (Regular, *name, "")).collect::<Vec<_>>()
        };
        apply_all(
            &root,
            &[files(&["a/old", "b/gone", "b/stays", "../../up"]), vec![(Symlink, "out", place)]]
                .concat(),
        )
        .unwrap();
        apply_all(
            &root,
            &files(&["a/new", "a/.wh..wh..opq", "b/.wh.gone", "out/planted", "out/.wh.kept"]),
        )
        .unwrap();
        let exists =
            ["a/old", "a/new", "b/gone", "b/stays", "up"].map(|path| root.join(path).exists());
        assert_eq!(exists, [false, true, false, true, true]);
        assert_eq!(root.join("up").metadata().unwrap().permissions().mode() & 0o7777, 0o755);
        assert!(root.join(&place[1..]).join("planted").exists());

        assert!(apply_all(&root, &[(Link, "stolen", "out/kept")]).is_err());
        assert!(apply_all(&root, &files(&[".wh..."])).is_err());
        assert!(apply_all(&root, &[(Symlink, "loop", "loop"), (Regular, "loop/a", "")]).is_err());
        assert_eq!(
            outside
                .path()
                .read_dir()
                .unwrap()
                .map(|entry| entry.unwrap().file_name())
                .collect::<Vec<_>>(),
            ["kept"]
        );
    }
}
