//! Finds a program and starts it.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Instant;

use cofferdam_wire::{Failure, Fault, Limit, OsBytes, Spawn};
use rustix::fs::{Access, AtFlags, accessat, statat};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, chdir, getrlimit, setrlimit};

use super::stdio::{self, Stdio};
use crate::error::{Context, Result, failure};
use crate::files::directory::open_path;
use crate::files::kind;
use crate::landlock_tier::rules::Rules;
use crate::seccomp::exec::link_targets;
use crate::sys::seccomp::{Call, Listener};
use crate::sys::spawn::{Launch, spawn, spawn_watched};
use crate::users::Users;
use crate::users::accounts::Account;

/// The listener, if `execve` waits for it, with a place for calls that arrive during a launch.
pub(crate) type Watch<'a> = Option<(&'a Listener, &'a mut Vec<Call>)>;

pub(super) struct Launched {
    pub(super) pid: i32,
    pub(super) tag: u64,
    pub(super) started: Instant,
    pub(super) stdio: Stdio,
    pub(super) is_suspendable: bool,
}

pub(crate) struct Launcher {
    /// Our own score, raised while a child inherits it, so that the kernel kills commands first.
    oom_score: Option<File>,
    own_oom_score: Vec<u8>,
    /// The caller's limit on descriptors, which commands get back.
    descriptors: Rlimit,
    /// Tags count down from here, so that a program that does look at the limit finds it ample.
    top_tag: u64,
    rules: Option<Rules>,
    /// This is set if there is root inside.
    users: Option<Users>,
}

impl Launcher {
    pub(crate) fn new(
        oom_score: Option<File>,
        rules: Option<Rules>,
        users: Option<Users>,
    ) -> Result<Self> {
        let descriptors = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors })
            .bare()?;
        let mut own_oom_score = vec![0; 8];
        let count = oom_score.as_ref().map_or(Ok(0), |file| file.read_at(&mut own_oom_score, 0));
        own_oom_score.truncate(count.bare()?);
        Ok(Self {
            oom_score,
            own_oom_score,
            descriptors,
            rules,
            users,
            top_tag: getrlimit(*crate::sys::exempt::TAG).maximum.unwrap_or(1 << 62),
        })
    }

    pub(super) fn launch(
        &mut self,
        stream: u32,
        request: Spawn,
        largest_file: u64,
        watch: Watch<'_>,
    ) -> Result<Launched> {
        let (stdio, inside) = stdio::open(request.terminal, request.has_input)
            .cannot("open the command's input and output")?;
        let started = Instant::now();
        let is_suspendable = request.is_suspendable;
        let (pid, tag) = self.start((stream, true), request, &inside, largest_file, watch)?;
        Ok(Launched { pid, tag, started, stdio, is_suspendable })
    }

    /// Starts a process of the command on this stream: its first, or one for `sudo`. Returns its id and its tag.
    pub(super) fn start(
        &mut self,
        (stream, is_first): (u32, bool),
        mut request: Spawn,
        inside: &[OwnedFd; 3],
        largest_file: u64,
        watch: Watch<'_>,
    ) -> Result<(i32, u64)> {
        let directory = open_path(request.directory.as_path())
            .cannot(format_args!("enter {}", request.directory.as_path().display()))?;
        let program = find(&request, &directory)?;
        let account = self.account_for(&mut request)?;
        let take_identity = || {
            let Some(users) = &self.users else { return Ok(()) };
            users.assume(account.as_ref(), is_first)?;
            // Another user may have other mounts, in which the directory must be found anew.
            account.as_ref().map_or(Ok(()), |_| chdir(request.directory.as_path()))
        };
        let tag = self
            .top_tag
            .checked_sub(stream.into())
            .ok_or(Errno::RANGE)
            .cannot("tag a command; raise the limit on file locks (ulimit -x)")?;
        let size =
            getrlimit(Resource::Fsize).maximum.map_or(largest_file, |hard| hard.min(largest_file));
        let size = Rlimit { current: Some(size), maximum: Some(size) };
        let terminal = request.terminal.map(|_| inside[0].as_fd());
        let ruleset = self.rules.as_ref().map(|rules| rules.for_a_command(terminal)).transpose()?;
        let launch = Launch {
            ruleset: ruleset.as_ref().map(AsFd::as_fd),
            program: &program,
            argv: &strings(request.argv)?,
            env: &strings(request.env)?,
            directory: directory.as_fd(),
            stdio: inside.each_ref().map(AsFd::as_fd),
            on_terminal: request.terminal.is_some(),
            tag,
            limits: &[(Resource::Nofile, self.descriptors), (Resource::Fsize, size)],
            take_identity: &take_identity,
        };
        self.set_oom_score(b"1000");
        let spawned = watch.map_or_else(
            || spawn(&launch),
            |(listener, aside)| spawn_watched(&launch, listener, aside),
        );
        self.set_oom_score(&self.own_oom_score);
        Ok((spawned.map_err(explain)?, tag))
    }

    /// Finds the user that a command asks for, and adds that user's variables unless they are set.
    fn account_for(&mut self, request: &mut Spawn) -> Result<Option<Account>> {
        let account = request.user.as_deref().map(Account::find).transpose()?;
        match &mut self.users {
            Some(users) => users.prepare(account.as_ref())?,
            None if account.is_some() => {
                return Err(failure(Fault::Other, "there is no root inside"));
            }
            None => {}
        }
        if let Some(Account { name, home, shell, .. }) = &account {
            for (key, value) in
                [("HOME=", home), ("USER=", name), ("LOGNAME=", name), ("SHELL=", shell)]
            {
                if !request.env.iter().any(|pair| pair.0.starts_with(key.as_bytes())) {
                    request.env.push(OsBytes::new(format!("{key}{value}")));
                }
            }
        }
        Ok(account)
    }

    pub(super) fn stream_of(&self, tag: u64) -> Option<u32> {
        self.top_tag.checked_sub(tag)?.try_into().ok()
    }

    fn set_oom_score(&self, score: &[u8]) {
        // If this write fails, the limit still holds. The guest is only a likelier victim.
        self.oom_score.as_ref().map(|file| file.write_at(score, 0));
    }
}

/// The list is empty if the program is no link, or cannot be found.
pub(crate) fn aliases(request: &Spawn) -> Vec<OsBytes> {
    let directory = request.directory.as_path();
    let program = open_path(directory).bare().and_then(|opened| find(request, &opened));
    program.map_or(Vec::new(), |program| {
        link_targets(&directory.join(OsStr::from_bytes(program.as_bytes())))
    })
}

fn strings(list: Vec<OsBytes>) -> Result<Vec<CString>> {
    list.into_iter().map(|text| CString::new(text.0).bare()).collect()
}

fn find(request: &Spawn, directory: &OwnedFd) -> Result<CString> {
    let name = request.argv.first().cloned().unwrap_or_default();
    let has_slash = name.0.contains(&b'/');
    let search = request.env.iter().find_map(|pair| pair.0.strip_prefix(b"PATH="));
    let mut error =
        failure(Fault::ProgramNotFound, if has_slash { "no such file" } else { "not on PATH" });
    for place in search.filter(|_| !has_slash).unwrap_or(b"").split(|&byte| byte == b':') {
        let path = Path::new(OsStr::from_bytes(place)).join(name.as_path());
        let Ok(stat) = statat(directory, &path, AtFlags::empty()) else { continue };
        let may_run = match request.user {
            Some(_) => stat.st_mode & 0o111 != 0,
            None => accessat(directory, &path, Access::EXEC_OK, AtFlags::empty()).is_ok(),
        };
        if kind(&stat).is_file() && may_run {
            return CString::new(path.as_os_str().as_bytes()).bare();
        } else if has_slash || kind(&stat).is_file() {
            error = failure(Fault::NotExecutable, "it is not an executable file");
        }
    }
    Err(error)
}

fn explain(error: Errno) -> Failure {
    let (fault, cause) = match error {
        Errno::NOENT => (Fault::ProgramNotFound, "its interpreter is missing".into()),
        Errno::NOEXEC => (Fault::NotExecutable, "it is no program and has no #! line".into()),
        Errno::AGAIN => (Fault::Limit(Limit::Processes), "the thread limit is reached".into()),
        Errno::NOMEM => (Fault::Limit(Limit::Memory), "the memory limit is reached".into()),
        other => (Fault::NotExecutable, std::io::Error::from(other).to_string()),
    };
    Failure { fault, message: cause }
}
