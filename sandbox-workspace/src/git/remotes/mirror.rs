//! A private, bare copy of one remote's branches and tags, made at its first use.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::{self, BufReader, Seek};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_leftovers::{OwnedDirectory, temporary_directory};
use cofferdam_runtime::{Error, Result};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::upstream::{NAME, Upstream};
use super::{Source, packets};
use crate::blocking::run_blocking;
use crate::git::Git;
use crate::git::spool::Spool;

const FETCH: [&str; 10] = [
    "fetch",
    "--quiet",
    "--prune",
    "--update-shallow",
    "--no-tags",
    "--no-write-fetch-head",
    "--no-recurse-submodules",
    NAME,
    "+refs/heads/*:refs/heads/*",
    "+refs/tags/*:refs/tags/*",
];

/// The ids of branches and tags, by their full names.
pub(super) type Refs = BTreeMap<String, String>;

pub(super) struct Mirror {
    source: Arc<Source>,
    pub(super) upstream: Upstream,
    directory: OnceCell<OwnedDirectory>,
    /// What the remote had when a push last asked. The lock is held while the mirror is filled.
    refs: tokio::sync::Mutex<Refs>,
    /// The ids that fetches have been told of. Nothing hidden is behind them.
    offered: Mutex<HashSet<String>>,
}

impl Mirror {
    pub(super) fn new(source: Arc<Source>, upstream: Upstream) -> Self {
        Self {
            source,
            upstream,
            directory: OnceCell::new(),
            refs: Default::default(),
            offered: Mutex::default(),
        }
    }

    pub(super) fn git(&self) -> Result<Git> {
        let unasked = || Error::invalid("request", "it must follow one for the remote's refs");
        let path = self.directory.get().ok_or_else(unasked)?.path();
        Ok(Git::isolated(path, path, self.source.repository.is_sha256))
    }

    /// Asks the remote for what it has now.
    pub(super) async fn fill(&self) -> Result<Refs> {
        let mut refs = self.refs.lock().await;
        let git = self.fetch().await?;
        let listing = run_blocking(move || {
            let listing = git.text(&["for-each-ref", "--format=%(refname) %(objectname)"]);
            listing.map_err(|error| Error::io("read", "the remote's mirror", error))
        });
        let listing = listing.await?;
        let pairs = listing.lines().filter_map(|line| line.split_once(' '));
        *refs = pairs.map(|(name, id)| (name.into(), id.into())).collect();
        Ok(refs.clone())
    }

    pub(super) async fn refs(&self) -> Refs {
        self.refs.lock().await.clone()
    }

    /// Fills the mirror, and lists it for a fetch, unless it has what the workspace hides.
    pub(super) async fn offer(self: &Arc<Self>) -> Result<Vec<u8>> {
        let _filling = self.refs.lock().await;
        let git = self.fetch().await?;
        let mirror = self.clone();
        run_blocking(move || {
            let failed = |error| Error::io("read", "the remote's mirror", error);
            let arguments = ["upload-pack", "--stateless-rpc", "--advertise-refs", "."];
            let listing = git.bytes(&arguments, io::empty()).map_err(failed)?;
            let lines = packets::read_list(&mut &listing[..]).map_err(failed)?;
            let ids = lines.iter().filter_map(|line| line.split(' ').next());
            let ids: HashSet<String> = ids.map(Into::into).collect();
            if !ids.is_subset(&mirror.offered.lock()) {
                mirror.source.check(&git)?;
                mirror.offered.lock().extend(ids);
            }
            Ok(listing)
        })
        .await
    }

    /// Answers a fetch's request. This call blocks.
    pub(super) fn upload(&self, mut request: Spool) -> Result<Spool> {
        let git = self.git()?;
        let mut answer = || {
            // git itself would hand out any file by its id, even one that only the user's repository has.
            let lines = packets::read_list(&mut BufReader::new(&request.file))?;
            let mut wanted =
                lines.iter().filter_map(|line| line.strip_prefix("want ")?.split(' ').next());
            if !wanted.all(|id| self.offered.lock().contains(id)) {
                return Err(io::Error::other("only branches and tags can be fetched"));
            }
            request.file.rewind()?;
            let mut pack = Spool::new()?;
            let arguments = ["upload-pack", "--stateless-rpc", "."];
            git.stream(&arguments, &request.file, |out| io::copy(out, &mut pack.file))?;
            pack.file.rewind()?;
            Ok(pack)
        };
        answer().map_err(|error| Error::io("answer", "the fetch", error))
    }

    async fn fetch(&self) -> Result<Git> {
        let create = || {
            let source = self.source.clone();
            run_blocking(move || {
                let directory = OwnedDirectory::new(&temporary_directory(), "mirror")?;
                let laid_out = lay_out(directory.path(), &source);
                laid_out.map_err(|error| Error::io("make a mirror in", directory.path(), error))?;
                Ok(directory)
            })
        };
        let path = self.directory.get_or_try_init(create).await?.path();
        let fetched = self.upstream.run(path, &path.join("objects"), &FETCH).await;
        fetched.map_err(|error| Error::io("reach", "the remote", error))?;
        self.git()
    }
}

fn lay_out(directory: &Path, source: &Source) -> io::Result<()> {
    fs::create_dir_all(directory.join("refs"))?;
    fs::write(directory.join("HEAD"), "ref: refs/cofferdam/none\n")?;
    let format = if source.repository.is_sha256 { "sha256" } else { "sha1" };
    let settings = format!(
        "[core]\nrepositoryformatversion = 1\nfsync = none\n[extensions]\nobjectformat = {format}\n"
    );
    fs::write(directory.join("config"), settings)?;
    make_object_directory(&directory.join("objects"), objects_to_borrow(source).as_deref())
}

/// Makes a directory of objects that also has those of another.
pub(super) fn make_object_directory(objects: &Path, borrowed: Option<&Path>) -> io::Result<()> {
    fs::create_dir_all(objects.join("info"))?;
    fs::create_dir_all(objects.join("pack"))?;
    let Some(borrowed) = borrowed else { return Ok(()) };
    // Through a link, a line break in a path cannot confuse the list of alternates.
    symlink(borrowed, objects.join("borrowed"))?;
    fs::write(objects.join("info/alternates"), "borrowed\n")
}

/// What the user has need not be fetched again, unless that repository lacks a part of its history.
fn objects_to_borrow(source: &Source) -> Option<PathBuf> {
    let common = source.origin.host_common(&source.repository)?;
    let mut packs = fs::read_dir(common.join("objects/pack")).into_iter().flatten().flatten();
    let is_partial = packs.any(|pack| pack.path().extension().is_some_and(|it| it == "promisor"));
    let is_whole = !is_partial && !common.join("shallow").exists();
    (is_whole && !source.is_direct).then(|| common.join("objects"))
}
