//! The calls on a sandbox's files, as an application makes them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::{FileAnswer, FileOperation, Sandbox};
use crate::{Error, FileReader, FileType, FileWriter, Metadata, Result, Transfer};

/// The most that `read` holds in memory.
const LARGEST_READ: u64 = 256 << 20;

impl dyn Sandbox + '_ {
    /// Reads a file of up to 256 MiB. Links are followed inside the sandbox, never on the host.
    pub async fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let path = path.as_ref();
        let content = self.read_range(path, 0, LARGEST_READ + 1).await?;
        if content.len() as u64 > LARGEST_READ {
            let cause = "it exceeds 256 MiB; copy it out, or read it in ranges";
            return Err(Error::io(
                "read",
                path,
                std::io::Error::new(ErrorKind::FileTooLarge, cause),
            ));
        }
        Ok(content)
    }

    /// Reads at most `length` bytes of a file, from `offset`.
    pub async fn read_range(
        &self,
        path: impl AsRef<Path>,
        offset: u64,
        length: u64,
    ) -> Result<Vec<u8>> {
        self.perform(path, FileOperation::Read { offset, length }).await?.into_content()
    }

    /// Creates or replaces a file, making its parent directories. If it fails or is dropped, the file
    /// keeps its old content.
    pub async fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        let content = Bytes::copy_from_slice(content.as_ref());
        self.perform(path, FileOperation::Write(content)).await.map(drop)
    }

    /// Adds to the end of a file, all at once. It creates the file and its parents if need be.
    pub async fn append(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        let content = Bytes::copy_from_slice(content.as_ref());
        self.perform(path, FileOperation::Append(content)).await.map(drop)
    }

    /// Opens a file of any size, as an `AsyncRead`.
    pub async fn reader(&self, path: impl AsRef<Path>) -> Result<FileReader> {
        match self.perform(path, FileOperation::OpenReader).await? {
            FileAnswer::Source(source) => FileReader::open(source).await,
            _ => Err(FileAnswer::unexpected()),
        }
    }

    /// Works like [`write`](#method.write) for a file of any size, as an `AsyncWrite`. The file changes
    /// when the writer is [finished](FileWriter::finish).
    pub async fn writer(&self, path: impl AsRef<Path>) -> Result<FileWriter> {
        match self.perform(path, FileOperation::OpenWriter).await? {
            FileAnswer::Sink(sink) => Ok(FileWriter::new(sink)),
            _ => Err(FileAnswer::unexpected()),
        }
    }

    /// Makes a directory and its parents. It is no error if the directory exists.
    pub async fn create_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.perform(path, FileOperation::CreateDirectory).await.map(drop)
    }

    /// Renames a file, a link or a directory, as [`std::fs::rename`] does: it replaces a file at `to`,
    /// and fails with `CrossesDevices` between file systems, such as the workspace and `/tmp`.
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.perform(from, FileOperation::Rename(self.locate(to)?)).await.map(drop)
    }

    /// Sets the permission bits, such as `0o755`, of what a path leads to. Set-id bits are refused.
    pub async fn set_mode(&self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        self.perform(path, FileOperation::SetMode(mode)).await.map(drop)
    }

    /// The absolute path with no link, `.` or `..` in it. Names that do not exist are kept.
    pub async fn real_path(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        self.perform(path, FileOperation::RealPath).await?.into_path()
    }

    /// Works like [`stat`](#method.stat), but describes what a final link leads to, under its real path.
    pub async fn stat_target(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        let metadata = self.stat(path).await?;
        if metadata.file_type != FileType::Symlink {
            return Ok(metadata);
        }
        self.stat(self.real_path(&metadata.path).await?).await
    }

    /// Describes a path, without following a final link.
    pub async fn stat(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        self.perform(path, FileOperation::Stat).await?.into_entry()
    }

    /// Describes the entries of a directory, sorted by name.
    pub async fn list(&self, path: impl AsRef<Path>) -> Result<Vec<Metadata>> {
        self.perform(path, FileOperation::List).await?.into_entries()
    }

    /// Removes a file, a link, or a directory with all that is in it.
    pub async fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        self.perform(path, FileOperation::Remove).await.map(drop)
    }

    /// Copies a host file or tree so that it stands at `path`. Nothing in it is hidden.
    pub async fn copy_in(
        &self,
        host: impl AsRef<Path>,
        path: impl AsRef<Path>,
    ) -> Result<Transfer> {
        self.perform(path, FileOperation::CopyIn(host.as_ref().into())).await?.into_transfer()
    }

    /// Copies a file or tree so that it stands at `host`. Set-id bits are dropped, and links that
    /// lead out of the tree are skipped.
    pub async fn copy_out(
        &self,
        path: impl AsRef<Path>,
        host: impl AsRef<Path>,
    ) -> Result<Transfer> {
        self.perform(path, FileOperation::CopyOut(host.as_ref().into())).await?.into_transfer()
    }

    /// Copies the workspace's files that match a glob, such as `reports/**/*.xml`, into a host
    /// directory, under their relative paths. Links are skipped.
    pub async fn collect(
        &self,
        patterns: impl IntoIterator<Item = impl Into<String>>,
        host: impl AsRef<Path>,
    ) -> Result<Transfer> {
        let patterns: Vec<_> = patterns.into_iter().map(Into::into).collect();
        let collect = FileOperation::Collect(patterns, host.as_ref().into());
        self.perform(self.workspace(), collect).await?.into_transfer()
    }

    async fn perform(
        &self,
        path: impl AsRef<Path>,
        operation: FileOperation,
    ) -> Result<FileAnswer> {
        self.file(&self.locate(path)?, operation).await
    }

    /// Keeps `..` and a final slash, whose meaning depends on the links inside.
    fn locate(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        crate::workspace::check_path(path.as_ref())?;
        Ok(self.workspace().join(path))
    }
}
