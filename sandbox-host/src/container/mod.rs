//! What all backends share whose wall is a container or a machine, with an image as its root.

mod directories;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::{Arc, Mutex, PoisonError};

use cofferdam_core::backend::Spec;
use cofferdam_core::{Error, Result, WorkspaceSource};
use cofferdam_wire::Fault;
use cofferdam_wire::contained::Contained;
pub use directories::{Remote, check_paths, read_only, readable, size_of_tree, written_volumes};
use tempfile::TempDir;

use crate::leftovers::temporary_directory;
use crate::{
    HostWorkspace, Launch, LaunchError, blocking, clone_beneath, names_addresses, work_store,
};

/// The sandbox's home directory.
pub const HOME: &str = "/home/sandbox";

/// Where git looks for more to ignore.
pub const GIT_IGNORE: &str = "/dev/shm/.cofferdam/gitignore";

/// `PATH`, for an image that sets none.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The guest's architecture, as images name it.
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

const MOST_COMPLAINT: usize = 500;

/// Scans the workspace. For a git URL, it also returns the clone.
pub async fn open_origin(spec: &Spec) -> Result<(Option<Arc<HostWorkspace>>, Option<TempDir>)> {
    let clone = clone_beneath(spec, || Ok(temporary_directory())).await?;
    let directory = match (spec.workspace().source(), &clone) {
        (WorkspaceSource::Empty, _) => return Ok((None, None)),
        (_, Some(clone)) => clone.path().to_owned(),
        (
            WorkspaceSource::CopyOnWrite(path)
            | WorkspaceSource::ReadOnly(path)
            | WorkspaceSource::ReadWrite(path),
            _,
        ) => path.clone(),
        _ => return Err(Error::invalid("workspace", "the backend does not know this kind")),
    };
    let spec = spec.clone();
    let open = move || {
        HostWorkspace::open_with_store(&directory, spec.workspace(), work_store(&spec)?.as_deref())
    };
    let origin = blocking::run_blocking(open).await?;
    Ok((Some(Arc::new(origin)), clone))
}

/// What the guest is told, apart from its directories.
pub fn contained(spec: &Spec, watch_execs: bool) -> Contained {
    Contained {
        cpus: (spec.limits().cpus().ceil() as u32, spec.identity().sandbox().as_u64()),
        threads: spec.limits().threads(),
        watch_execs,
        watch_connects: names_addresses(spec),
        ..Contained::default()
    }
}

/// The start of a launch. `image_env` is empty if the guest will report it.
pub fn launch(
    image_env: BTreeMap<OsString, OsString>,
    origin: Option<Arc<HostWorkspace>>,
) -> Launch {
    let ours = [
        ("HOME", HOME),
        ("USER", "sandbox"),
        ("LOGNAME", "sandbox"),
        ("SHELL", "/bin/sh"),
        ("GIT_CONFIG_SYSTEM", "/etc/gitconfig"),
    ];
    let env = ours.map(|(name, value)| (name.into(), value.into())).into();
    let notes = Vec::from_iter(origin.iter().flat_map(|origin| origin.survey().notes.clone()));
    Launch { env, image_env, notes, origin, spool: temporary_directory(), ..Launch::default() }
}

/// Adds the image's variables beneath those that are set.
pub(crate) fn inherit(
    env: &mut BTreeMap<OsString, OsString>,
    of_image: impl Iterator<Item = (OsString, OsString)>,
) {
    // An image points these to its root, where nothing can be written.
    let usable = of_image.filter(|(name, _)| name != "CARGO_HOME" && name != "GOPATH");
    for (name, value) in
        usable.chain([("PATH".into(), USUAL_PATH.into()), ("LANG".into(), "C.UTF-8".into())])
    {
        env.entry(name).or_insert(value);
    }
}

/// The start of what a guest, its runtime or its kernel has written to standard error.
#[derive(Debug, Clone, Default)]
pub struct Complaint(Arc<Mutex<String>>);

impl Complaint {
    /// Keeps as much of it as there is room for.
    pub fn add(&self, bytes: &[u8]) {
        let mut text = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let room = MOST_COMPLAINT.saturating_sub(text.len());
        text.push_str(&String::from_utf8_lossy(&bytes[..bytes.len().min(room)]));
    }

    /// On one line.
    pub fn text(&self) -> String {
        Vec::from_iter(self.0.lock().unwrap_or_else(PoisonError::into_inner).split_whitespace())
            .join(" ")
    }
}

/// Names the fix for a guest that cannot work in its container.
pub fn explain(error: LaunchError) -> Error {
    match error {
        LaunchError::Other(error) => error,
        LaunchError::Wall(failure) if failure.fault == Fault::Watching => Error::Unavailable {
            reason: format!("this runtime cannot let the guest decide on programs ({})", failure.message),
            fix: "use one with seccomp user notification, such as runc, or neither a policy nor an audit log".into(),
        },
        LaunchError::Wall(failure) => Error::Unavailable {
            reason: format!("the guest cannot work in this container: {}", failure.message),
            fix: "check the runtime, and any custom seccomp or AppArmor profile".into(),
        },
    }
}
