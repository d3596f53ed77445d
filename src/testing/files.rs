//! The files of a fake sandbox, in memory. There are no links, and modes restrict nothing.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::backend::{FileAnswer, FileOperation, FileSink, FileSource};
use crate::{Bytes, Error, FileType, Metadata, Result, async_trait};

pub(super) type Tree = BTreeMap<PathBuf, Node>;

#[derive(Clone)]
pub(super) struct Node {
    /// A directory has none.
    content: Option<Vec<u8>>,
    mode: u32,
}

impl Node {
    const DIRECTORY: Self = Self { content: None, mode: 0o755 };
    const EMPTY_FILE: Self = Self { content: Some(Vec::new()), mode: 0o644 };

    pub(super) fn content(&self) -> Option<&[u8]> {
        self.content.as_deref()
    }

    fn describe(&self, path: &Path) -> Metadata {
        let file_type = if self.content.is_some() { FileType::File } else { FileType::Directory };
        let mut metadata = Metadata::new(path, file_type);
        metadata.size = self.content().map_or(0, |content| content.len() as u64);
        metadata.mode = self.mode;
        metadata
    }
}

#[derive(Clone)]
pub(super) struct MemoryFiles(Arc<Mutex<Tree>>);

impl MemoryFiles {
    pub(super) fn new(workspace: &Path) -> Self {
        let directories = workspace.ancestors().map(|path| (path.into(), Node::DIRECTORY));
        Self(Arc::new(Mutex::new(directories.collect())))
    }

    pub(super) fn tree(&self) -> MutexGuard<'_, Tree> {
        self.0.lock()
    }

    pub(super) fn put(&self, path: &Path, content: &[u8]) -> Result<()> {
        self.edit(path, |file| *file = content.into())
    }

    /// Creates the file first, if need be.
    fn edit(&self, path: &Path, change: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        let mut tree = self.tree();
        make_parents(&mut tree, path)?;
        let file = tree.entry(path.into()).or_insert(Node::EMPTY_FILE).content.as_mut();
        change(file.ok_or_else(|| Error::io("write", path, ErrorKind::IsADirectory))?);
        Ok(())
    }

    fn find(&self, action: &'static str, path: &Path) -> Result<Node> {
        self.tree().get(path).cloned().ok_or_else(|| Error::io(action, path, ErrorKind::NotFound))
    }

    fn content_of(&self, path: &Path) -> Result<Vec<u8>> {
        let content = self.find("read", path)?.content;
        content.ok_or_else(|| Error::io("read", path, ErrorKind::IsADirectory))
    }
}

fn make_parents(tree: &mut Tree, path: &Path) -> Result<()> {
    let parents = || path.ancestors().skip(1);
    if parents().any(|parent| tree.get(parent).is_some_and(|node| node.content.is_some())) {
        return Err(Error::io("create", path, ErrorKind::NotADirectory));
    }
    for parent in parents() {
        tree.entry(parent.into()).or_insert(Node::DIRECTORY);
    }
    Ok(())
}

pub(super) fn unsupported(what: &str) -> Error {
    let reason = format!("a fake sandbox cannot {what}");
    Error::Unavailable { reason, fix: "test that with a real backend".into() }
}

impl MemoryFiles {
    pub(super) fn perform(&self, path: &Path, operation: FileOperation) -> Result<FileAnswer> {
        let done = |()| FileAnswer::Done;
        match operation {
            FileOperation::Read { offset, length } => {
                let content = self.content_of(path)?.into_iter();
                Ok(FileAnswer::Content(
                    content.skip(offset as usize).take(length as usize).collect(),
                ))
            }
            FileOperation::Write(content) => self.put(path, &content).map(done),
            FileOperation::Append(content) => {
                self.edit(path, |file| file.extend(content)).map(done)
            }
            FileOperation::Stat => {
                Ok(FileAnswer::Entries(vec![self.find("describe", path)?.describe(path)]))
            }
            FileOperation::List => self.list(path).map(FileAnswer::Entries),
            FileOperation::Remove => self.remove(path).map(done),
            FileOperation::CreateDirectory => self.create_dir(path).map(done),
            FileOperation::Rename(to) => self.rename(path, &to).map(done),
            FileOperation::SetMode(mode) => self.set_mode(path, mode).map(done),
            FileOperation::RealPath | FileOperation::ResolveDirectory => {
                Ok(FileAnswer::Paths(vec![cofferdam_runtime::normalize(Path::new(""), path)?]))
            }
            FileOperation::FindProgram(_) => Ok(FileAnswer::Paths(Vec::new())),
            FileOperation::CopyIn(_) | FileOperation::CopyOut(_) | FileOperation::Collect(..) => {
                Err(unsupported("copy from or to the host"))
            }
            FileOperation::OpenReader => {
                Ok(FileAnswer::Source(Box::new(WholeFile(Some(self.content_of(path)?.into())))))
            }
            FileOperation::OpenWriter => Ok(FileAnswer::Sink(Box::new(NewContent {
                files: self.clone(),
                path: path.into(),
                content: Vec::new(),
            }))),
        }
    }

    fn list(&self, path: &Path) -> Result<Vec<Metadata>> {
        if self.find("list", path)?.content.is_some() {
            return Err(Error::io("list", path, ErrorKind::NotADirectory));
        }
        let tree = self.tree();
        let children = tree.iter().filter(|(child, _)| child.parent() == Some(path));
        Ok(children.map(|(child, node)| node.describe(child)).collect())
    }

    fn remove(&self, path: &Path) -> Result<()> {
        self.find("remove", path)?;
        self.tree().retain(|other, _| !other.starts_with(path));
        Ok(())
    }

    fn create_dir(&self, path: &Path) -> Result<()> {
        let mut tree = self.tree();
        make_parents(&mut tree, path)?;
        match tree.entry(path.into()).or_insert(Node::DIRECTORY).content {
            Some(_) => Err(Error::io("create", path, ErrorKind::AlreadyExists)),
            None => Ok(()),
        }
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let is_file = self.find("rename", from)?.content.is_some();
        self.list(to.parent().unwrap_or(to))?;
        let refusal = match self.list(to).map_err(|error| error.io_kind()) {
            _ if from == to => return Ok(()),
            _ if to.starts_with(from) => Some(ErrorKind::InvalidInput),
            Ok(_) if is_file => Some(ErrorKind::IsADirectory),
            Ok(entries) if !entries.is_empty() => Some(ErrorKind::DirectoryNotEmpty),
            Err(Some(ErrorKind::NotADirectory)) if !is_file => Some(ErrorKind::NotADirectory),
            _ => None,
        };
        if let Some(kind) = refusal {
            return Err(Error::io("rename", from, kind));
        }
        let mut tree = self.tree();
        let moved: Vec<_> = tree.keys().filter(|path| path.starts_with(from)).cloned().collect();
        for path in moved {
            let new_path = to.iter().chain(path.iter().skip(from.iter().count())).collect();
            let node = tree.remove(&path);
            tree.extend(node.map(|node| (new_path, node)));
        }
        Ok(())
    }

    fn set_mode(&self, path: &Path, mode: u32) -> Result<()> {
        let node = self.find("set the mode of", path)?;
        self.tree().insert(path.into(), Node { mode, ..node });
        Ok(())
    }
}

struct WholeFile(Option<Bytes>);

#[async_trait]
impl FileSource for WholeFile {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        Ok(self.0.take())
    }
}

struct NewContent {
    files: MemoryFiles,
    path: PathBuf,
    content: Vec<u8>,
}

#[async_trait]
impl FileSink for NewContent {
    async fn write(&mut self, piece: Bytes) -> Result<()> {
        self.content.extend(piece);
        Ok(())
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        self.files.put(&self.path, &self.content)
    }
}
