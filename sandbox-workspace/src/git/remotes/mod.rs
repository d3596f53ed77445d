//! Lends a sandbox its repository's remotes. Inside, each leads to a private mirror on the host, which the
//! user's own git fills and pushes from. So no key or login enters, and the rules hold for any client.

mod addresses;
mod mirror;
mod packets;
mod push;
mod upstream;

use std::collections::BTreeMap;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

pub use addresses::remotes_of;
use cofferdam_runtime::backend::{GitClient, GitRemotes, GitService, GitStream, Spec, Traffic};
use cofferdam_runtime::network::{GIT_HOST, HOST_REMOTE};
use cofferdam_runtime::{
    Action, ByteSize, Error, Outcome, Permit, Result, Verdict, WorkspaceSource, async_trait,
};
use mirror::Mirror;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::sync::Semaphore;
use upstream::Upstream;

use super::repository::Repository;
use super::spool::Spool;
use crate::blocking::run_blocking;
use crate::scan::{Depth, exposure};
use crate::state::{Origin, Part};
use crate::{GitSettings, HostWorkspace, LINKED_GIT, WorkspaceFiles};

/// Each request runs git on the host, outside the sandbox's limits.
const MOST_AT_ONCE: usize = 4;
const LARGEST_REQUEST: ByteSize = ByteSize::gib(2);

/// The remotes of the repository at the top of one sandbox's workspace.
pub struct Remotes {
    source: Arc<Source>,
    mirrors: BTreeMap<String, Arc<Mirror>>,
    traffic: Traffic,
    largest_request: ByteSize,
    turns: Semaphore,
    /// Where the sandbox has the repository's objects and refs.
    common_inside: PathBuf,
}

/// The user's side of the workspace.
struct Source {
    origin: Arc<Origin>,
    repository: Repository,
    store: Option<PathBuf>,
    /// Whether the sandbox writes the user's repository, in which nothing can then be trusted.
    is_direct: bool,
}

impl Remotes {
    /// Returns `None` if the sandbox gets no remote. One that the rules open and the repository lacks is
    /// named in `notes`. This call blocks.
    pub fn open(
        spec: &Spec,
        files: &WorkspaceFiles,
        settings: &GitSettings,
        notes: &mut Vec<String>,
    ) -> Result<Option<Self>> {
        let Some(traffic) = spec.traffic() else { return Ok(None) };
        let mut wanted = traffic.network().remotes.clone();
        wanted.remove(HOST_REMOTE);
        let origin = files.state.origin.clone();
        let top = origin.repositories.iter().find(|it| it.work_tree.as_os_str().is_empty());
        let (Some(repository), Some(root)) = (top.cloned(), files.root()) else {
            let lacking = wanted.iter().map(|name| {
                format!("there is no remote {name}, as the workspace is no repository of yours")
            });
            notes.extend(lacking);
            return Ok(None);
        };

        let mut upstreams = BTreeMap::new();
        for name in wanted {
            match Upstream::of_remote(&name, &settings.on_host, root) {
                Some(upstream) => drop(upstreams.insert(name, upstream)),
                None => notes.push(format!("the repository has no remote {name}")),
            }
        }
        if let Some(work) = files.work.as_ref().filter(|work| work.exists()) {
            notes.extend(addresses::keep_those_recorded(work.path(), &mut upstreams)?);
        }
        let is_direct = matches!(spec.workspace().source(), WorkspaceSource::ReadWrite(_));
        let is_taken =
            settings.on_host.values(&format!("remote.{HOST_REMOTE}.url")).next().is_some();
        let is_denied =
            spec.gate().decide(&Action::Fetch(HOST_REMOTE.into())).verdict() == Verdict::Deny;
        if !is_direct
            && !is_taken
            && !is_denied
            && let Some(common) = origin.host_common(&repository)
        {
            upstreams
                .insert(HOST_REMOTE.into(), Upstream::of_directory(&common.join(&repository.own)));
        }
        if upstreams.is_empty() {
            return Ok(None);
        }

        let holder = match repository.part {
            Part::Workspace => spec.workspace().path().to_owned(),
            Part::LinkedGit => spec.gate().real_path(LINKED_GIT),
        };
        let common_inside = cofferdam_layers::paths::join(&holder, &repository.common);
        let source = Arc::new(Source { origin, repository, store: files.store.clone(), is_direct });
        let mirror = |(name, upstream)| (name, Arc::new(Mirror::new(source.clone(), upstream)));
        Ok(Some(Self {
            mirrors: upstreams.into_iter().map(mirror).collect(),
            source,
            traffic,
            largest_request: spec.limits().disk().min(LARGEST_REQUEST),
            turns: Semaphore::new(MOST_AT_ONCE),
            common_inside,
        }))
    }

    /// Leads the git inside here, for this repository alone. Returns the content of `file`, which the
    /// settings then include.
    ///
    /// A remote keeps its address, by which tools such as `gh` know the project. git asks a helper in its
    /// place, and takes an alias for one.
    pub fn configure(&self, settings: &mut GitSettings, file: &Path) -> String {
        let common = self.common_inside.to_string_lossy();
        let literal =
            common.replace('\\', r"\\").replace('*', r"\*").replace('?', r"\?").replace('[', r"\[");
        for directory in [literal.clone(), format!("{literal}/worktrees/")] {
            settings.add(&format!("includeIf.gitdir:{directory}.path"), &file.to_string_lossy());
        }
        let mut own = GitSettings::default();
        let helper = format!("!f() {{ exec git remote-http \"$1\" \"http://{GIT_HOST}/$1\"; }}; f");
        own.add("alias.remote-cofferdam", &helper);
        for name in self.mirrors.keys().filter(|name| *name != HOST_REMOTE) {
            own.add(&format!("remote.{name}.vcs"), "cofferdam");
        }
        if self.mirrors.contains_key(HOST_REMOTE) {
            let section = format!("remote.{HOST_REMOTE}");
            own.add(&format!("{section}.url"), &format!("http://{GIT_HOST}/{HOST_REMOTE}"));
            own.add(
                &format!("{section}.fetch"),
                &format!("+refs/heads/*:refs/remotes/{HOST_REMOTE}/*"),
            );
        }
        own.file
    }

    fn mirror(&self, remote: &str, service: GitService) -> Result<&Arc<Mirror>> {
        if remote == HOST_REMOTE && service == GitService::ReceivePack {
            let reason = "work reaches the user's repository by an apply, and not by a push";
            return Err(Error::invalid("remote", reason));
        }
        let none = || Error::invalid("remote", format!("the sandbox has none named \"{remote}\""));
        self.mirrors.get(remote).ok_or_else(none)
    }

    /// Takes in the whole of a request, so that nothing is done for one that is cut off.
    async fn receive(&self, request: GitStream) -> io::Result<Spool> {
        let mut spool = Spool::new()?;
        let mut file = tokio::fs::File::from_std(spool.file.try_clone()?);
        let limit = self.largest_request.as_u64();
        let mut request = tokio::io::BufReader::with_capacity(256 << 10, request.take(limit));
        if tokio::io::copy_buf(&mut request, &mut file).await? == limit {
            return Err(io::Error::other(format!("it exceeds {}", self.largest_request)));
        }
        file.flush().await?;
        spool.file.rewind()?;
        Ok(spool)
    }
}

#[async_trait]
impl GitRemotes for Remotes {
    async fn list(
        &self,
        remote: &str,
        service: GitService,
        client: &dyn GitClient,
    ) -> Result<Vec<u8>> {
        let mirror = self.mirror(remote, service)?;
        let _turn = self.turns.acquire().await.map_err(Error::other)?;
        if service == GitService::ReceivePack {
            return Ok(push::listing(&mirror.fill().await?, self.source.repository.is_sha256));
        }
        let permit = client.admit(&Action::Fetch(remote.into())).await?;
        let listing = mirror.offer().await;
        record_end(&self.traffic, permit, listing.as_ref().err()).await.and(listing)
    }

    async fn answer(
        &self,
        remote: &str,
        service: GitService,
        request: GitStream,
        client: &dyn GitClient,
    ) -> Result<GitStream> {
        let mirror = self.mirror(remote, service)?.clone();
        let _turn = self.turns.acquire().await.map_err(Error::other)?;
        let request = self.receive(request).await;
        let request = request.map_err(|error| Error::io("take", "git's request", error))?;
        if service == GitService::ReceivePack {
            return Ok(Box::new(io::Cursor::new(
                self.push(remote, mirror, request, client).await?,
            )));
        }
        let pack = run_blocking(move || mirror.upload(request)).await?;
        let file = tokio::fs::File::from_std(pack.file.try_clone().map_err(Error::other)?);
        Ok(Box::new(Answer { file, _spool: pack }))
    }
}

cofferdam_runtime::debug_shows!(Remotes);

async fn record_end(traffic: &Traffic, permit: Permit, error: Option<&Error>) -> Result<()> {
    let outcome = if error.is_none() { Outcome::Success } else { Outcome::Failure };
    traffic.finish(permit, outcome, json!({ "error": error.map(ToString::to_string) })).await
}

impl Source {
    /// Fails if a mirror has what the workspace hides by now.
    fn check(&self, mirror: &super::Git) -> Result<()> {
        let Some(directory) = &self.origin.directory else { return Ok(()) };
        let rules = &self.origin.rules;
        let store = self.store.as_deref();
        let scanned =
            HostWorkspace::scan_workspace(&directory.path(), rules, Depth::Versions, store)?;
        exposure::check_mirror(&scanned, rules, store, &self.repository, mirror)
    }
}

/// Keeps a spool for as long as it is read.
struct Answer {
    file: tokio::fs::File,
    _spool: Spool,
}

impl AsyncRead for Answer {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.file).poll_read(context, buffer)
    }
}
