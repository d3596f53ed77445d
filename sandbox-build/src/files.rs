//! The files that a `COPY` can take: those of the build's directory, or of an image. It blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use cofferdam_image::store::{UnpackedImage, resolve_in};
use cofferdam_runtime::{Error, FileType, Result};
use cofferdam_workspace::{Edits, HostDir, HostWorkspace, Stamp};
use sha2::{Digest, Sha256};

use crate::accounts::Owner;
use crate::ignore::{self, Ignored};

pub(crate) struct Files {
    root: PathBuf,
    /// Everything is opened through this, so that a link which is swapped in meanwhile leads nowhere.
    directory: HostDir,
    /// All that may be taken. The empty path is the top.
    paths: BTreeSet<PathBuf>,
    /// The paths that are hidden, and the content of those that have had a credential taken out.
    edits: Edits,
    /// The owner and the mode of each path for which the image has others than the store.
    owners: BTreeMap<PathBuf, (Owner, Option<u32>)>,
}

/// One thing that goes into a layer.
pub(crate) struct Item {
    /// Its path beneath the destination. A single file has its name.
    pub(crate) name: PathBuf,
    pub(crate) content: Content,
    pub(crate) mode: u32,
    pub(crate) owner: Owner,
    pub(crate) modified: u64,
}

pub(crate) enum Content {
    Directory,
    Link(PathBuf),
    File { path: PathBuf, size: u64, stamp: Stamp },
    Bytes(Vec<u8>),
}

/// What one source of a `COPY` stands for.
pub(crate) enum Taken {
    File(Item),
    /// All that is in a directory, and not the directory itself.
    Tree(Vec<Item>),
}

impl Files {
    /// `patterns` are those of a workspace.
    pub(crate) fn of_context(
        context: &Path,
        dockerfile: &Path,
        patterns: &[String],
    ) -> Result<Self> {
        let ignored = Ignored::read(context, dockerfile)?;
        let scanned = HostWorkspace::for_copying(context, patterns)?;
        let mut paths = BTreeSet::from([PathBuf::new()]);
        for path in scanned.paths().iter().filter(|path| !ignored.has(path)) {
            // An exception brings the ignored directories above it along.
            for above in path.ancestors() {
                if !paths.insert(above.into()) {
                    break;
                }
            }
        }
        let mut edits = scanned.edits().clone();
        edits.retain(|path, _| !ignored.has(path));
        let root = scanned.root().to_owned();
        let directory = HostDir::open(&root).map_err(|error| Error::io("read", &root, error))?;
        Ok(Self { root, directory, paths, edits, owners: BTreeMap::new() })
    }

    pub(crate) fn of_image(image: &UnpackedImage) -> Result<Self> {
        let root = image.root();
        let failed = |error: io::Error| Error::io("read", image.root(), error);
        let mut paths = BTreeSet::new();
        for entry in walkdir::WalkDir::new(&root) {
            let path = entry.map_err(|error| failed(error.into()))?.into_path();
            paths.insert(path.strip_prefix(&root).unwrap_or(&path).into());
        }
        let owners = image.owners()?.into_iter();
        let owners = owners.map(|it| (it.path.as_path().into(), (it.owner, it.mode))).collect();
        let directory = HostDir::open(&root).map_err(failed)?;
        Ok(Self { root, directory, paths, edits: Edits::new(), owners })
    }

    /// All that a source stands for. It adds the hidden files that it would have taken to `hidden`.
    pub(crate) fn take(
        &self,
        source: &str,
        hidden: &mut BTreeSet<PathBuf>,
    ) -> io::Result<Vec<Taken>> {
        let named = ignore::relative(source);
        let mut matches = vec![named.clone()];
        if source.contains(['*', '?', '[']) && !self.paths.contains(&named) {
            let pattern = ignore::glob(&named).map_err(io::Error::other)?.compile_matcher();
            let is_match = |path: &&PathBuf| path.file_name().is_some() && pattern.is_match(path);
            matches = self.paths.iter().filter(is_match).cloned().collect();
            hidden.extend(self.hidden().filter(is_match).cloned());
        }
        matches.iter().map(|path| self.take_one(path, hidden)).collect()
    }

    fn hidden(&self) -> impl Iterator<Item = &PathBuf> {
        self.edits.iter().filter(|(_, shown)| shown.is_none()).map(|(path, _)| path)
    }

    fn take_one(&self, named: &Path, hidden: &mut BTreeSet<PathBuf>) -> io::Result<Taken> {
        let real = resolve_in(&self.root, named)?;
        let real = real.strip_prefix("/").unwrap_or(&real);
        if self.hidden().any(|path| real.starts_with(path) || named.starts_with(path)) {
            return Err(io::Error::other("it is hidden; --reveal lets it into the image"));
        }
        let missing =
            || io::Error::new(ErrorKind::NotFound, "it is missing, or .dockerignore has it");
        if !self.paths.contains(real) {
            return Err(missing());
        }
        let name = named.file_name().unwrap_or_default();
        let top = self.item(real, name.as_ref())?.ok_or_else(missing)?;
        if !matches!(top.content, Content::Directory) {
            return Ok(Taken::File(top));
        }
        hidden.extend(self.hidden().filter(|path| path.starts_with(real)).cloned());
        let mut items = Vec::new();
        for path in self.paths.range(real.to_owned()..).skip(1) {
            let Ok(name) = path.strip_prefix(real) else { break };
            items.extend(self.item(path, name)?);
        }
        Ok(Taken::Tree(items))
    }

    /// Returns `None` for a socket, a pipe or a device, and for what has gone since it was listed.
    fn item(&self, path: &Path, name: &Path) -> io::Result<Option<Item>> {
        let Some(status) = self.directory.status(path)? else { return Ok(None) };
        let content = match (status.file_type, self.edits.get(path)) {
            (FileType::Directory, _) => Content::Directory,
            (FileType::Symlink, _) => Content::Link(self.directory.read_link(path)?),
            (FileType::File, Some(Some(edited))) => Content::Bytes(edited.clone()),
            (FileType::File, _) => {
                Content::File { path: path.into(), size: status.size, stamp: status.stamp() }
            }
            _ => return Ok(None),
        };
        let (owner, mode) = self.owners.get(path).copied().unwrap_or_default();
        let mode = mode.unwrap_or(status.mode);
        let modified = status.modified.seconds.max(0) as u64;
        Ok(Some(Item { name: name.into(), content, mode, owner, modified }))
    }

    /// Lends a file to `read`. One that has changed since it was listed is an error, because the key of its step
    /// would not stand for it.
    pub(crate) fn with_file<T>(
        &self,
        (path, stamp): (&Path, Stamp),
        read: impl FnOnce(std::fs::File) -> io::Result<T>,
    ) -> io::Result<T> {
        let named =
            |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
        let result = read(self.directory.open_file(path).map_err(named)?).map_err(named)?;
        if self.directory.status(path)?.map(|status| status.stamp()) != Some(stamp) {
            return Err(named(io::Error::other("it has changed meanwhile; build again")));
        }
        Ok(result)
    }

    /// A digest of all that these bring into an image, but for their times.
    pub(crate) fn fingerprint(&self, taken: &[Taken]) -> io::Result<String> {
        let mut hasher = Sha256::new();
        let mut buffer = vec![0; 256 << 10];
        for taken in taken {
            let (kind, items) = match taken {
                Taken::File(item) => ("file", std::slice::from_ref(item)),
                Taken::Tree(items) => ("tree", &items[..]),
            };
            hasher.update(format!("{kind} {}\n", items.len()));
            for Item { name, content, mode, owner, .. } in items {
                hasher.update(format!("{name:?} {mode} {owner:?} "));
                match content {
                    Content::Directory => hasher.update("directory\n"),
                    Content::Link(target) => hasher.update(format!("link {target:?}\n")),
                    Content::Bytes(bytes) => {
                        hasher.update(format!("bytes {}\n", bytes.len()));
                        hasher.update(bytes);
                    }
                    Content::File { path, size, stamp } => {
                        hasher.update(format!("bytes {size}\n"));
                        self.with_file((path, *stamp), |mut file| {
                            loop {
                                match file.read(&mut buffer)? {
                                    0 => return Ok(()),
                                    count => hasher.update(&buffer[..count]),
                                }
                            }
                        })?;
                    }
                }
            }
        }
        Ok(hex::encode(hasher.finalize()))
    }
}
