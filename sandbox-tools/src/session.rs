//! A shell session made of separate commands.
//!
//! Each has its own time-out, approvals and record, and none can wedge the next. A shell leaves its
//! state in a file in the sandbox as it exits. The state never passes through the host, where a
//! secret in it would be redacted. Exposed credentials are no part of it: each command gets them anew.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cofferdam_runtime::{Child, Command, Error, Event, Exit, Result, Sandbox};
use parking_lot::Mutex;

/// What a shell writes to its original standard error once its state is saved.
const SAVED: &[u8] = b"\0";

struct Shell {
    program: &'static str,
    /// Clears what the session may have unset. `$__cofferdam` is a file to use.
    clear: &'static str,
    /// Writes the state to `$__cofferdam`.
    save: &'static str,
}

const BASH: Shell = Shell {
    program: "bash",
    clear: r#"shopt -s extglob; compgen -e -X "@(COFFERDAM_EXPOSED|${COFFERDAM_EXPOSED// /|})" >"$__cofferdam" && unset $(<"$__cofferdam"); shopt -u extglob"#,
    save: r#"shopt -s extglob; compgen -v -X "@(BASH*|_|__cofferdam|COMP_*|DIRSTACK|EPOCH*|?(E)UID|FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|?(S)RANDOM|SECONDS|SHELLOPTS|SHLVL)" >|"$__cofferdam" && set -- $(<"$__cofferdam") && { declare -p "$@"; declare -f; } >|"$__cofferdam""#,
};

const POSIX: Shell = Shell {
    program: "/bin/sh",
    clear: ":",
    save: r#"set -- "$__cofferdam"; unset __cofferdam RANDOM SHLVL LINENO; { set; export -p; } >|"$1""#,
};

/// A file for the state. It is free when only the session's list holds it.
pub(crate) type StateFile = Arc<String>;

pub(crate) struct Session {
    prefix: String,
    files: Mutex<Vec<StateFile>>,
    latest: Mutex<Option<StateFile>>,
    lacks_bash: AtomicBool,
}

/// A running shell, and the files that it reads and writes.
pub(crate) struct ShellRun {
    pub(crate) child: Child,
    written: StateFile,
    _read: Option<StateFile>,
}

impl ShellRun {
    /// Passes on the output until the shell ends. Also returns its state, if it saved one.
    pub(crate) async fn finish(
        mut self,
        mut on_output: impl FnMut(&[u8]),
    ) -> Result<(Exit, Option<StateFile>)> {
        let mut is_saved = false;
        loop {
            match self.child.next_event().await? {
                Event::Stderr(data) if data == SAVED => is_saved = true,
                Event::Stdout(data) | Event::Stderr(data) => on_output(&data),
                Event::Exit(exit) => return Ok((exit, is_saved.then_some(self.written))),
                _ => {}
            }
        }
    }
}

impl Session {
    pub(crate) fn new() -> Self {
        // The files are kept in memory, because rewriting one on disk is slow beside the rest of a
        // call.
        let prefix = format!("/dev/shm/.session-{:x}", RandomState::new().hash_one(0));
        Self { prefix, files: Mutex::default(), latest: Mutex::default(), lacks_bash: false.into() }
    }

    /// Starts a script from the latest state, with both of its outputs on standard output.
    pub(crate) async fn spawn(
        &self,
        sandbox: &dyn Sandbox,
        script: &str,
        adjust: impl Fn(Command) -> Command,
    ) -> Result<ShellRun> {
        let read = self.latest.lock().clone();
        let written = self.free_file();
        let spawn = |shell: &Shell| {
            let command = Command::new(shell.program)
                .args(["-c", &format!("eval \"$COFFERDAM_SESSION\"; {script}")])
                .env("COFFERDAM_SESSION", prelude(shell, read.as_deref(), &written));
            sandbox.spawn(adjust(command))
        };
        let child = if self.lacks_bash.load(Relaxed) {
            spawn(&POSIX).await?
        } else {
            match spawn(&BASH).await {
                Err(Error::ProgramNotFound { .. }) => {
                    self.lacks_bash.store(true, Relaxed);
                    spawn(&POSIX).await?
                }
                other => other?,
            }
        };
        Ok(ShellRun { child, written, _read: read })
    }

    /// Makes this the state that later scripts start from.
    pub(crate) fn adopt(&self, state: StateFile) {
        *self.latest.lock() = Some(state);
    }

    fn free_file(&self) -> StateFile {
        let mut files = self.files.lock();
        files.iter().find(|file| Arc::strong_count(file) == 1).cloned().unwrap_or_else(|| {
            let file = Arc::new(format!("{}-{}", self.prefix, files.len()));
            files.push(file.clone());
            file
        })
    }
}

fn prelude(Shell { clear, save, .. }: &Shell, read: Option<&String>, written: &str) -> String {
    let load = read.map(|read| {
        format!(
            r#"if [ -r {read} ]; then
    set -- "$PWD"; {{ {clear}; command . {read}; }} 2>/dev/null; set -- "$1" "$PWD" "$OLDPWD"
    if cd "$2" 2>/dev/null; then OLDPWD=$3; else echo "$2 is gone; back in $1"; cd "$1"; fi; set --
fi"#
        )
    });
    format!(
        r#"unset COFFERDAM_SESSION; __cofferdam={written}; exec 7>&2 2>&1
{}
trap '{{ set +euvx; unset IFS; unset $COFFERDAM_EXPOSED COFFERDAM_EXPOSED; {save} && printf "\0" >&7; }} 2>/dev/null' EXIT"#,
        load.unwrap_or_default()
    )
}
