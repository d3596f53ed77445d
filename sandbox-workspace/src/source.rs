//! Works out what a sandbox's workspace starts with.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use cofferdam_layers::format::StoredPath;
use cofferdam_layers::{Directory, LayerStore, Node, Snapshot};
use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Error, Result, WorkspaceSource};

use crate::blocking::{Job, run_cancellable};
use crate::freeze::{self, Freezer, Frozen, Sharing};
use crate::git::clone::clone_workspace;
use crate::git::settings::{GitInquiry, GitSettings};
use crate::live::send::{self, Manner};
use crate::private::{self, Private, temporary_layers};
use crate::saved::{WorkDirectory, layers_in, work};
use crate::scan::{Depth, ScanRules, exposure};
use crate::snapshot::{self, Hiding, Source};
use crate::state::{Origin, Part, Parts, Stacks, State};
use crate::{Entry, EntryKind, HostWorkspace, LINKED_GIT, Outgoing, WorkStore, legacy, sync};

/// The host's side of a workspace. The default is an empty one.
#[derive(Debug, Default)]
pub struct WorkspaceFiles {
    pub(crate) state: State,
    /// The secrets that the caller has revealed.
    pub(crate) revealed: Private,
    /// Those, and git's pointers.
    pub(crate) private: Private,
    /// What the sandbox sees at first.
    pub(crate) mounted: Stacks,
    /// The user's directory itself, if the sandbox writes to that.
    pub(crate) live: Option<HostWorkspace>,
    /// Where its work is saved, if it is.
    pub(crate) work: Option<WorkDirectory>,
    /// Whether that work is there already.
    pub(crate) is_continued: bool,
    /// The store, even if the work is not saved there.
    pub(crate) store: Option<PathBuf>,
    pub(crate) copy_limit: cofferdam_runtime::ByteSize,
    root: Option<PathBuf>,
    notes: Vec<String>,
    flattened: Parts<OnceLock<Snapshot>>,
    git: GitInquiry,
}

impl WorkspaceFiles {
    /// Freezes the workspace's directory, clones its URL, or opens its snapshot.
    pub async fn open(spec: &Spec) -> Result<Arc<Self>> {
        let git = GitInquiry::begin(spec);
        let clone = clone_workspace(spec).await?;
        let owned = spec.clone();
        let open =
            move |job: &Job| Self::prepare(&owned, clone.as_ref().map(|clone| clone.path()), job);
        let files = run_cancellable(&spec.work().progress, open).await?;
        Ok(Arc::new(Self { git, ..files }))
    }

    /// What the host's git says for the user's directory, if the sandbox has a use for that.
    pub async fn git_settings(&self, spec: &Spec) -> GitSettings {
        self.git.answer(spec, self.root()).await
    }

    /// A directory that is copied in whole, and whose changes are carried back. This call blocks.
    pub fn of_volume(directory: &Path) -> Result<Self> {
        let scanned = HostWorkspace::open_whole(directory, Depth::Names)?;
        let mut stacks = Stacks::default();
        stacks[Part::Workspace] = Snapshot::unstacked(scanned.tree.clone());
        let state = State::fresh(scanned.origin(&ScanRules::default()), stacks.clone());
        Ok(Self { state, mounted: stacks, live: Some(scanned), ..Self::default() })
    }

    fn prepare(spec: &Spec, clone: Option<&Path>, job: &Job) -> Result<Self> {
        let failed = |error| Error::io("prepare", "the workspace", error);
        let workspace = spec.workspace();
        let store = work_store(spec)?;
        let saves_in = store.as_deref().filter(|_| spec.work().store.is_some());
        let layers = saves_in.map_or_else(|| Ok(temporary_layers()), layers_in).map_err(failed)?;
        let rules =
            ScanRules { patterns: workspace.patterns().into(), shown_live: shown_live(spec) };
        let freezer = Freezer {
            rules: &rules,
            store: store.as_deref(),
            copy_limit: workspace.most_copied(),
            job,
        };
        let scan = |directory, depth| exposure::scan(directory, &rules, depth, freezer.store);
        let inside = Parts::new(|part| match part {
            Part::Workspace => workspace.path().to_owned(),
            Part::LinkedGit => spec.gate().real_path(LINKED_GIT),
        });

        let mut files = match (snapshot::source_of(workspace)?, clone, workspace.source()) {
            (Some(Source::Taken { state, revealed }), ..) => {
                let state = state.hiding(&rules.patterns, Hiding::All, &layers)?;
                let state = state.taken_into(&layers).map_err(failed)?;
                Self {
                    revealed: revealed.clone().in_sight_of(&state.origin),
                    state,
                    ..Self::default()
                }
            }
            (Some(Source::Saved(work)), ..) => Self::of_saved(work, saves_in, &freezer, &layers)?,
            (None, Some(clone), _) => {
                let (scanned, rules) = scan(clone, Depth::Versions)?;
                Self::of(freeze::freeze_own(scanned, &rules, &layers, job)?)
            }
            (None, _, WorkspaceSource::ReadWrite(path)) => {
                let (scanned, rules) = scan(path, Depth::Names)?;
                Self::of_live(scanned, &Freezer { rules: &rules, ..freezer }, &inside)?
            }
            (None, _, WorkspaceSource::CopyOnWrite(path) | WorkspaceSource::ReadOnly(path)) => {
                let (scanned, rules) = scan(path, Depth::Versions)?;
                Self::of(Freezer { rules: &rules, ..freezer }.freeze(scanned)?)
            }
            (None, _, WorkspaceSource::Empty) => Self::default(),
            _ => return Err(Error::invalid("workspace", "the backend does not know this kind")),
        };
        if let Some(store) = saves_in.filter(|_| !files.is_continued) {
            files.work = Some(WorkDirectory::new(store, &spec.identity().sandbox().to_string()));
        }
        files.root = files.state.origin.directory.as_ref().map(|directory| directory.path());
        files.copy_limit = workspace.most_copied();
        files.store = store;
        files.lay_private_files(&inside).map_err(failed)?;
        Ok(files)
    }

    fn of(Frozen { origin, stacks, revealed, notes }: Frozen) -> Self {
        Self { state: State::fresh(origin, stacks), revealed, notes, ..Self::default() }
    }

    /// Of a directory that the sandbox writes, only what tells its changes from its start is kept.
    fn of_live(
        mut scanned: HostWorkspace,
        freezer: &Freezer<'_>,
        inside: &Parts<PathBuf>,
    ) -> Result<Self> {
        let (mut frozen, _) = freezer.freeze_parts(&mut scanned, &[Part::LinkedGit])?;
        for pointer in
            frozen.origin.pointers.extract_if(.., |pointer| pointer.part == Part::Workspace)
        {
            scanned.edits.insert(pointer.path.0.clone(), Some(pointer.content(inside)));
        }
        let mut tree = scanned.tree.clone();
        let repositories =
            scanned.repositories.iter().filter(|found| found.part == Part::Workspace);
        let state_files = repositories.flat_map(|found| found.state_files(&scanned.tree));
        let edited =
            scanned.edits.keys().filter_map(|path| Some((path.clone(), scanned.tree.file(path)?)));
        let draft = temporary_layers().draft();
        for (path, listed) in state_files.chain(edited) {
            match freeze::copy_file(&scanned, &path, listed, &draft, Sharing::Nothing) {
                Ok(copy) => tree.put(&path, Some(Node::File(copy))),
                // The user's git has packed or deleted this ref since the scan.
                Err(error) if cofferdam_layers::is_missing(&error) => tree.put(&path, None),
                Err(error) => return Err(Error::io("read", scanned.root().join(path), error)),
            }
        }
        frozen.stacks[Part::Workspace] = Snapshot::unstacked(tree);
        Ok(Self { live: Some(scanned), ..Self::of(frozen) })
    }

    fn of_saved(
        work: &WorkDirectory,
        saves_in: Option<&Path>,
        freezer: &Freezer<'_>,
        layers: &LayerStore,
    ) -> Result<Self> {
        let failed = |error| work::cannot_read(work, error);
        work::check_ended(work)?;
        work::settle(work, freezer.job)?;
        if legacy::holds(work) {
            legacy::migrate(work, freezer)?;
        }
        let stored = work.read_state().map_err(failed)?;
        let mut state = stored.hiding(&freezer.rules.patterns, Hiding::Unchanged, layers)?;
        // Work that has begun without git goes on without it.
        let lacks_git = stored.origin.rules == exposure::without_git(freezer.rules);
        let rules = if lacks_git { &stored.origin.rules } else { freezer.rules };
        let mut origin = Origin { rules: rules.clone(), ..Origin::clone(&state.origin) };
        let is_continued = saves_in == Some(work.store());
        let mut files =
            Self { is_continued, work: is_continued.then(|| work.clone()), ..Self::default() };
        if let Some(directory) = &mut origin.directory {
            directory.named.0 = directory.path();
        }
        if let Some(directory) =
            origin.directory.as_ref().map(|it| it.path()).filter(|it| it.is_dir())
        {
            let mut scanned =
                HostWorkspace::open(&directory, rules, Depth::Versions, freezer.store)?;
            for part in Part::ALL {
                let revealed = scanned.part_mut(part).map(private::take_revealed).transpose();
                files.revealed.add(part, revealed.map_err(failed)?.unwrap_or_default());
            }
            if sync::has_moved_on(&mut scanned, &state).map_err(failed)? {
                files.notes.push(sync::MOVED_ON.into());
            }
            origin.add_new_secrets(scanned.origin(rules), &state);
        }
        state.origin = Arc::new(origin);
        let state = if !is_continued {
            state.taken_into(layers)
        } else if state.origin == stored.origin {
            Ok(state)
        } else {
            work.update_state(|stored| {
                *stored = state;
                Ok(())
            })
        };
        Ok(Self { state: state.map_err(failed)?, ..files })
    }

    fn lay_private_files(&mut self, inside: &Parts<PathBuf>) -> io::Result<()> {
        self.private = self.revealed.with_pointers(&self.state.origin, inside)?;
        let current = &self.state.current;
        let seen = self.private.untouched_in(&self.state).laid_over(current.trees());
        self.mounted =
            Parts::try_new(|part| temporary_layers().publish(&current[part], &seen[part]))?;
        Ok(())
    }

    /// The user's directory behind the workspace, with links resolved.
    pub fn root(&self) -> Option<&Path> {
        self.root.as_deref()
    }

    /// The scan of that directory, if the sandbox writes to it.
    pub fn live(&self) -> Option<&HostWorkspace> {
        self.live.as_ref()
    }

    /// The store of saved work, with links resolved. The sandbox must not see it.
    pub fn store(&self) -> Option<&Path> {
        self.store.as_deref()
    }

    /// The id of the sandbox's work, if that is saved.
    pub fn work_id(&self) -> Option<&str> {
        self.work.as_ref().map(WorkDirectory::id)
    }

    /// The paths that are hidden, or that had a credential taken out.
    pub fn secrets(&self) -> Vec<PathBuf> {
        self.state.origin.secrets.iter().map(|path| path.0.clone()).collect()
    }

    /// What the user should know.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Whether the sandbox starts with anything in this part.
    pub fn has(&self, part: Part) -> bool {
        self.mounted[part].depth() > 0 || (part == Part::Workspace && self.live.is_some())
    }

    /// Whether an overlay can show its layers. It cannot where the store folds letter case.
    pub fn can_be_mounted(&self) -> bool {
        self.mounted.iter().all(|stack| stack.depth() == 0 || stack.lower_directories().is_some())
    }

    /// The lower directories of an overlay that shows this part, the topmost first.
    pub fn lower_directories(&self, part: Part) -> Vec<PathBuf> {
        self.mounted[part].lower_directories().unwrap_or_default()
    }

    /// One directory that has all of this part, for a backend with no overlay. It is made of hard links.
    pub(crate) fn flatten(&self, part: Part) -> io::Result<PathBuf> {
        let mut flat = self.mounted[part].clone();
        if flat.depth() > 1 || flat.lower_directories().is_none() {
            flat = temporary_layers().publish(&Snapshot::default(), flat.tree())?;
        }
        let directories = self.flattened[part].get_or_init(|| flat).lower_directories();
        let none = || io::Error::other("the temporary directory folds letter case");
        directories.and_then(|mut directories| directories.pop()).ok_or_else(none)
    }

    /// The paths of this part that an overlay shows open, with the modes that they must get.
    pub fn closed_paths(&self, part: Part) -> Vec<(PathBuf, u32)> {
        self.mounted[part].closed_paths()
    }

    /// The entries that make a copy of this part.
    pub fn entries<'a>(&self, part: Part) -> impl Iterator<Item = Result<Outgoing<'a>>> + use<'a> {
        let tree = self.mounted[part].tree();
        let root = Entry {
            path: PathBuf::new(),
            kind: EntryKind::Directory,
            mode: tree.mode,
            size: 0,
            time: tree.modified,
        };
        let root: Outgoing<'a> = (root, Box::new(io::empty()));
        std::iter::once(Ok(root)).chain(send::entries(&Directory::default(), tree, Manner::Exact))
    }

    /// About how many bytes such a copy takes.
    pub(crate) fn weight(&self, part: Part) -> u64 {
        self.mounted[part].tree().weight()
    }
}

/// The readable directories that lie within a workspace which is frozen, relative to it.
pub(crate) fn shown_live(spec: &Spec) -> Vec<StoredPath> {
    let is_frozen = !matches!(spec.workspace().source(), WorkspaceSource::ReadWrite(_));
    let root =
        spec.workspace().source().directory().filter(|_| is_frozen && !spec.readable().is_empty());
    let Some(root) = root.and_then(|root| root.canonicalize().ok()) else { return Vec::new() };
    let within = |named: &PathBuf| {
        let path = named.canonicalize().ok().filter(|path| path.is_dir() && *path != root)?;
        Some(StoredPath(path.strip_prefix(&root).ok()?.into()))
    };
    spec.readable().iter().filter_map(within).collect()
}

/// Opens the store that the caller asked for, and returns its path with links resolved. This call blocks.
///
/// A sandbox has its user's own id, so file modes would not keep it out of a store that it can see.
fn work_store(spec: &Spec) -> Result<Option<PathBuf>> {
    if let Some(own) = users_store() {
        check_apart(spec, &own)?;
    }
    let work = spec.work();
    let Some(named) = work.store.as_ref().or(work.other_store.as_ref()) else { return Ok(None) };
    let store = WorkStore::open(named)?.path().to_owned();
    check_apart(spec, &store)?;
    Ok(Some(store))
}

/// The user's own store, if there is one. No sandbox may see it, whatever store that saves its work in.
pub fn users_store() -> Option<PathBuf> {
    cofferdam_runtime::directories::store()?.canonicalize().ok()
}

fn check_apart(spec: &Spec, store: &Path) -> Result<()> {
    let mut shown: Vec<(&'static str, &Path)> = Vec::new();
    shown.extend(spec.workspace().source().directory().map(|path| ("workspace", path)));
    shown.extend(spec.readable().iter().map(|path| ("readable path", path.as_path())));
    shown.extend(spec.volumes().iter().map(|volume| ("volume", volume.directory.as_path())));
    let homes = crate::homes();
    for (what, named) in shown {
        // A path that does not exist, or that holds the home directory, is refused with a better reason.
        let Ok(path) = named.canonicalize() else { continue };
        let holds_home = homes.iter().any(|home| home.starts_with(&path)) && what != "volume";
        let is_private_part = ["work", "layers", "bases", "journals", "sandboxes"]
            .iter()
            .any(|part| path.starts_with(store.join(part)));
        if !holds_home && (store.starts_with(&path) || is_private_part) {
            let reason = format!(
                "{} would show the sandbox the saved work in {}; keep the two apart",
                named.display(),
                store.display()
            );
            return Err(Error::invalid(what, reason));
        }
    }
    Ok(())
}
