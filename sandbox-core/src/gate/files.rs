//! File operations, on their way through the gate.

use std::future::Future;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use serde_json::{Value, json};
use tracing::Instrument;

use super::file_streams::Recorded;
use super::paths::{resolve, resolve_existing, resolve_removed, resolve_renamed, resolve_written};
use super::sandbox::Governed;
use super::{InUse, Permit};
use crate::backend::{FileSink, FileSource, Files};
use crate::sandbox::normalize;
use crate::text::printable;
use crate::{Access, Metadata, Result, Transfer};

impl Governed {
    /// `details` must name the operation.
    async fn admit_path(
        &self,
        (details, access): (Value, Access),
        (named, resolved): (&Path, &Result<PathBuf>),
    ) -> Result<(Permit, Option<InUse>)> {
        let gate = self.inner().gate();
        let in_use = match access {
            Access::Read => self.in_use_for_reading(),
            Access::Write => Some(gate.in_use()?),
        };
        // A path that leads nowhere is still decided and recorded, as far as its text tells.
        let path = match resolved {
            Ok(path) => path.clone(),
            Err(_) => normalize(self.inner().workspace(), named)?,
        };
        Ok((gate.admit_with(gate.file_action(access, &path), details).await?, in_use))
    }

    async fn with_file<T, F: Future<Output = Result<T>>>(
        &self,
        (operation, access): (&str, Access),
        (named, resolved): (&Path, Result<PathBuf>),
        perform: impl FnOnce(PathBuf) -> F,
        details: impl FnOnce(&T) -> Value,
    ) -> Result<T> {
        let sandbox = self.inner().id();
        let span = tracing::debug_span!("file", %sandbox, operation, path = ?named);
        let work = async {
            let request = (json!({ "operation": operation }), access);
            let (permit, _in_use) = self.admit_path(request, (named, &resolved)).await?;
            let performed = async { perform(resolved?).await };
            permit.conclude(performed.await, details).await
        };
        work.instrument(span).await
    }

    /// Works like `with_file`, for a stream whose record ends when the stream does.
    async fn with_stream<T, F: Future<Output = Result<T>>>(
        &self,
        (operation, access): (&str, Access),
        (named, resolved): (&Path, Result<PathBuf>),
        open: impl FnOnce(PathBuf) -> F,
    ) -> Result<Recorded<T>> {
        let request = (json!({ "operation": operation }), access);
        let (permit, in_use) = self.admit_path(request, (named, &resolved)).await?;
        match async { open(resolved?).await }.await {
            Ok(stream) => Ok(Recorded::new(stream, permit, in_use)),
            Err(error) => permit.conclude(Err(error), |_| Value::Null).await,
        }
    }
}

fn moved(host: &Path) -> impl FnOnce(&Transfer) -> Value {
    move |transfer| json!({ "host": printable(host), "files": transfer.files.len(), "bytes": transfer.size.as_u64() })
}

#[async_trait]
impl Files for Governed {
    async fn read(&self, path: &Path, offset: u64, length: u64) -> Result<Vec<u8>> {
        let path = (path, resolve_existing(self.inner(), path).await);
        let read = async |path: PathBuf| self.inner().files().read(&path, offset, length).await;
        self.with_file(
            ("read", Access::Read),
            path,
            read,
            |content| json!({ "bytes": content.len() }),
        )
        .await
    }

    async fn write(&self, path: &Path, content: &[u8]) -> Result<()> {
        let path = (path, resolve_written(self.inner(), path).await);
        let write = async |path: PathBuf| self.inner().files().write(&path, content).await;
        self.with_file(
            ("write", Access::Write),
            path,
            write,
            |()| json!({ "bytes": content.len() }),
        )
        .await
    }

    async fn stat(&self, path: &Path) -> Result<Metadata> {
        let path = (path, resolve_existing(self.inner(), path).await);
        let stat = async |path: PathBuf| self.inner().files().stat(&path).await;
        self.with_file(("stat", Access::Read), path, stat, |_| Value::Null).await
    }

    async fn list(&self, path: &Path) -> Result<Vec<Metadata>> {
        let path = (path, resolve_existing(self.inner(), path).await);
        let list = async |path: PathBuf| self.inner().files().list(&path).await;
        self.with_file(("list", Access::Read), path, list, |_| Value::Null).await
    }

    async fn remove(&self, path: &Path) -> Result<()> {
        let path = (path, resolve_removed(self.inner(), "remove", path).await);
        let remove = async |path: PathBuf| self.inner().files().remove(&path).await;
        self.with_file(("remove", Access::Write), path, remove, |()| Value::Null).await
    }

    async fn copy_in(&self, host: &Path, path: &Path) -> Result<Transfer> {
        let path = (path, resolve(self.inner(), path).await);
        let copy = async |path: PathBuf| self.inner().files().copy_in(host, &path).await;
        self.with_file(("copy_in", Access::Write), path, copy, moved(host)).await
    }

    async fn copy_out(&self, path: &Path, host: &Path) -> Result<Transfer> {
        let path = (path, resolve_existing(self.inner(), path).await);
        let copy = async |path: PathBuf| self.inner().files().copy_out(&path, host).await;
        self.with_file(("copy_out", Access::Read), path, copy, moved(host)).await
    }

    async fn collect(&self, root: &Path, patterns: &[String], host: &Path) -> Result<Transfer> {
        let root = (root, resolve(self.inner(), root).await);
        let collect =
            async |root: PathBuf| self.inner().files().collect(&root, patterns, host).await;
        self.with_file(("collect", Access::Read), root, collect, moved(host)).await
    }

    async fn append(&self, path: &Path, content: &[u8]) -> Result<()> {
        let path = (path, resolve_written(self.inner(), path).await);
        let append = async |path: PathBuf| self.inner().files().append(&path, content).await;
        let details = |(): &()| json!({ "bytes": content.len() });
        self.with_file(("append", Access::Write), path, append, details).await
    }

    async fn create_dir(&self, path: &Path) -> Result<()> {
        let path = (path, resolve(self.inner(), path).await);
        let create = async |path: PathBuf| self.inner().files().create_dir(&path).await;
        self.with_file(("create_dir", Access::Write), path, create, |()| Value::Null).await
    }

    async fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let gate = self.inner().gate();
        let from = (from, resolve_removed(self.inner(), "rename", from).await);
        let rename = async |from: PathBuf| {
            let to = resolve_renamed(self.inner(), &from, to).await?;
            gate.admit_file(Access::Write, &to).await?;
            self.inner().files().rename(&from, &to).await.map(|()| to)
        };
        let details = |to: &PathBuf| json!({ "to": printable(to) });
        self.with_file(("rename", Access::Write), from, rename, details).await.map(drop)
    }

    async fn set_mode(&self, path: &Path, mode: u32) -> Result<()> {
        let path = (path, resolve_existing(self.inner(), path).await);
        let set = async |path: PathBuf| self.inner().files().set_mode(&path, mode).await;
        let details = |(): &()| json!({ "mode": format!("{mode:o}") });
        self.with_file(("set_mode", Access::Write), path, set, details).await
    }

    async fn real_path(&self, path: &Path) -> Result<PathBuf> {
        // The backend gets the path with its `..`, and puts where that leads to the policy too.
        let given = self.inner().gate().real_path(self.inner().workspace().join(path));
        let path = (path, normalize(Path::new(""), &given));
        let find = async |_| self.inner().files().real_path(&given).await;
        self.with_file(("real_path", Access::Read), path, find, |_| Value::Null).await
    }

    async fn source(&self, path: &Path) -> Result<Box<dyn FileSource>> {
        let path = (path, resolve_existing(self.inner(), path).await);
        let open = async |path: PathBuf| self.inner().files().source(&path).await;
        Ok(Box::new(self.with_stream(("read", Access::Read), path, open).await?))
    }

    async fn sink(&self, path: &Path) -> Result<Box<dyn FileSink>> {
        let path = (path, resolve_written(self.inner(), path).await);
        let open = async |path: PathBuf| self.inner().files().sink(&path).await;
        Ok(Box::new(self.with_stream(("write", Access::Write), path, open).await?))
    }
}
