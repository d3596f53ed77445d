//! The tier that has only Landlock and seccomp.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_core::Level::{Absent, Kernel, Monitored};
use cofferdam_core::backend::Spec;
use cofferdam_core::{
    Enforcement, Error, Restriction, Result, Safeguard, Sandbox, WorkspaceSource, async_trait,
};
use cofferdam_host::wire::fence::{ARGUMENT, Fence};
use cofferdam_host::wire::wall::{Item, Node};
use cofferdam_host::wire::{self, Failure, OsBytes};
use cofferdam_host::{
    Launch, LaunchError, LayerKind, LayerPlan, Supply, Wall, blocking, clone_beneath, connect,
    leftovers,
};
use tempfile::TempDir;

use crate::keeper::{Keeper, KeptWall};
use crate::layout::HOME;
use crate::plan::{Draft, choose_cpus};
use crate::survey::Survey;
use crate::{ProcessBackend, kept, kernel, scratch};

/// Before it, no file can be moved to another directory.
const OLDEST_LANDLOCK: i64 = 2;
/// The host's own, in place of what a namespace would be given.
const OF_THE_HOST: [&str; 5] =
    ["/proc", "/sys/devices/system/cpu", "/etc/passwd", "/etc/group", "/etc/nsswitch.conf"];

/// `refusal` is why the host has refused namespaces, if they were tried.
pub(crate) async fn create(
    backend: &ProcessBackend,
    spec: &Spec,
    store: Option<PathBuf>,
    refusal: Option<Failure>,
) -> Result<Box<dyn Sandbox>> {
    let version = kernel::landlock_version().filter(|version| *version >= OLDEST_LANDLOCK);
    let lack = match spec.workspace().source() {
        _ if version.is_none() => Some("needs Linux 5.19 with Landlock enabled"),
        _ if spec.traffic().is_some() => Some("has no network"),
        _ if !spec.volumes().is_empty() => Some("has no volumes"),
        WorkspaceSource::ReadOnly(_) => Some("has no read-only workspace"),
        _ => None,
    };
    if let Some(lack) = lack {
        let why = refusal.map(|refusal| format!("{}, and ", refusal.message)).unwrap_or_default();
        return Err(Error::Unavailable {
            reason: format!("{why}the Landlock tier {lack}"),
            fix: kernel::way_to_namespaces().into(),
        });
    }
    let mut clone =
        clone_beneath(spec, || Ok(scratch::choose(backend.scratch_dir.as_deref(), None)?.path))
            .await?;
    let draft = Draft {
        backend: backend.clone(),
        spec: spec.clone(),
        clone: clone.as_ref().map(|clone| clone.path().into()),
        refusal: None,
        store,
    };
    let (spec, keeper, fence, mut launch) =
        blocking::run_blocking(move || plan(draft, version.unwrap_or_default())).await?;
    if refusal.is_some() {
        launch.notes.insert(0, "this host refuses user namespaces, so the wall is the weaker Landlock tier; \"cofferdam doctor\" has the fix".into());
    }
    let (channel, wall) = keeper.send_last(wire::encode(&fence)).await?;
    // Saved work still needs the clone as its base, and removes it itself.
    let saved_clone = clone.take_if(|_| spec.saves_work());
    match connect(&spec, launch, channel.into_split(), Fenced { wall, clone }).await {
        Ok(sandbox) => {
            drop(saved_clone.map(TempDir::keep));
            Ok(sandbox)
        }
        Err(LaunchError::Wall(failure)) => Err(kernel::explain(failure)),
        Err(LaunchError::Other(error)) => Err(error),
    }
}

fn plan(mut draft: Draft, version: i64) -> Result<(Spec, Keeper, Fence, Launch)> {
    let root = draft.directory()?.and_then(|directory| directory.canonicalize().ok());
    let parent = scratch::choose(draft.backend.scratch_dir.as_deref(), root.as_deref())?.path;
    let scratch = parent.join(leftovers::name(draft.spec.identity().sandbox()));
    let [workspace, home, temporary, git] =
        ["workspace", "home", "tmp", "gitconfig"].map(|name| scratch.join(name));
    draft.spec = draft.spec.with_workspace_at(&workspace);
    let (spec, Survey { mut layout, origin }) = (draft.spec.clone(), Survey::take(&draft)?);
    if origin.as_ref().is_some_and(|origin| origin.linked_git().is_some()) {
        let reason =
            "the Landlock tier cannot show the repository behind a worktree or a submodule".into();
        return Err(Error::Unavailable { reason, fix: kernel::way_to_namespaces().into() });
    }
    layout.mask(&parent);

    let at = |path: &Path, node| Item { path: OsBytes::new(path), node };
    let mut content =
        Vec::from([&workspace, &home, &temporary].map(|path| at(path, Node::Directory)));
    content.push(at(&git, Node::File(cofferdam_host::git_config("/dev/null").into())));
    let (mut shown, mut covered) = (Vec::from(OF_THE_HOST.map(PathBuf::from)), Vec::new());
    for Item { path, node } in layout.items() {
        match (node, path.as_path().strip_prefix(HOME)) {
            (Node::SystemDirectory(source) | Node::SystemFile(source), _) => {
                shown.push(source.as_path().into())
            }
            (Node::Tree(tree), _) => shown.push(tree.source.as_path().into()),
            (Node::Mask | Node::Cover(_), _) => covered.push(PathBuf::from(path.as_path())),
            (node @ (Node::File(_) | Node::Symlink(_)), Ok(rest)) => {
                content.push(at(&home.join(rest), node))
            }
            _ => {}
        }
    }
    layout.set("HOME", &home);
    layout.set("TMPDIR", &temporary);
    layout.set("GIT_CONFIG_SYSTEM", &git);

    let (cpus, mut keeper) = (choose_cpus(&spec), Keeper::start(Some(ARGUMENT))?);
    keeper.answer_for(scratch.clone());
    let (host_id, mut launch) = (kernel::host_id(keeper.pid())?, Launch::default());
    launch.enforcement = enforcement(version, host_id, cpus.len() as f64 <= spec.limits().cpus());
    spec.accepts(&launch.enforcement)?;
    launch.supply = if matches!(spec.workspace().source(), WorkspaceSource::ReadWrite(_)) {
        Supply::Mirrored
    } else {
        Supply::Copied
    };
    launch.notes.extend(origin.iter().flat_map(|origin| origin.survey().notes.clone()));
    (launch.env, launch.origin, launch.spool) = (layout.env, origin.map(Arc::new), parent);
    let mut keep = None;
    if let Some(store) = draft.saves_in() {
        let layer =
            LayerPlan { source: workspace.clone(), kind: LayerKind::Copy, is_linked_git: false };
        keep = Some((OsBytes::new(&workspace), kept::keep(&spec, store, &layer)));
        launch.layers.push(layer);
    }
    let fence = Fence {
        keep,
        sandbox: spec.identity().sandbox().as_u64(),
        host_id,
        scratch: OsBytes::new(scratch),
        content,
        readable: around(shown, &covered).iter().map(OsBytes::new).collect(),
        cpus,
        threads: spec.limits().threads(),
        watch_execs: spec.gate().is_watching(),
    };
    Ok((spec, keeper, fence, launch))
}

/// Landlock can only allow, so a directory that holds something covered is replaced by its other entries.
/// A link among those is left out, since a rule on it would hold for its target.
fn around(mut pending: Vec<PathBuf>, covered: &[PathBuf]) -> Vec<PathBuf> {
    let mut allowed = Vec::new();
    while let Some(path) = pending.pop() {
        if covered.iter().all(|covered| !covered.starts_with(&path)) {
            allowed.push(path);
        } else if !covered.contains(&path) {
            let entries = path.read_dir().into_iter().flatten().flatten();
            pending.extend(
                entries
                    .filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()))
                    .map(|entry| entry.path()),
            );
        }
    }
    allowed
}

fn enforcement(version: i64, host_id: Option<u32>, is_pinned: bool) -> Enforcement {
    let uid = host_id.unwrap_or_else(|| rustix::process::geteuid().as_raw());
    let weaker = |restriction, level, mechanism: &str| {
        Safeguard::new(restriction, level, mechanism).with_fix(kernel::way_to_namespaces())
    };
    [
        Safeguard::new(Restriction::Filesystem, Kernel, format!("Landlock ABI {version} alone: whether a known path exists, and its size, can be seen")),
        Safeguard::new(Restriction::Network, Kernel, "seccomp allows no socket, not even on loopback"),
        weaker(Restriction::Isolation, Monitored, "the guest checks each signal; the host's processes and their arguments can be seen"),
        Safeguard::new(Restriction::Privileges, Kernel, format!("host uid {uid}, no capabilities, no_new_privs")),
        Safeguard::new(Restriction::Syscalls, Kernel, "seccomp filter"),
        match is_pinned {
            true => Safeguard::new(Restriction::Cpu, Monitored, "processor affinity"),
            false => Safeguard::new(Restriction::Cpu, Absent, "affinity cannot limit to a fraction of a CPU").with_fix("ask for a whole number"),
        },
        Safeguard::new(Restriction::Memory, Monitored, "sampled from /proc"),
        Safeguard::new(Restriction::Processes, Monitored, "counted in /proc"),
        Safeguard::new(Restriction::Threads, Monitored, "counted in /proc"),
        Safeguard::new(Restriction::Disk, Monitored, "measured as free space falls; RLIMIT_FSIZE caps each file"),
        Safeguard::new(Restriction::Time, Monitored, "timers in the guest, and on the host for the lifetime"),
    ]
    .into_iter()
    .collect()
}

/// Root's keeper has given up its rights, so it cannot remove a clone.
struct Fenced {
    wall: KeptWall,
    clone: Option<TempDir>,
}

#[async_trait]
impl Wall for Fenced {
    async fn tear_down(&mut self) -> Result<()> {
        let (ended, clone) = (self.wall.tear_down().await, self.clone.take());
        blocking::run_blocking(|| Ok(clone.map(drop))).await.and(ended)
    }
}
