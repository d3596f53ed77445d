//! The program that a command runs as `sudo`.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;

use cofferdam_wire::sudo::{LARGEST_REQUEST, SudoReply, SudoRequest};
use cofferdam_wire::{Fault, OsBytes, Status, decode, encode};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{read, retry_on_intr};
use rustix::net::{self, SendFlags, SocketFlags};
use rustix::stdio::{stderr, stdin, stdout};

use super::arguments::{Arguments, USAGE};
use super::terminal::Terminal;
use crate::error::{Context, Result, bad_frame, failure};
use crate::sys::signals;
use crate::users::accounts::Account;

/// These describe the person's terminal and language, and are passed on unasked.
const USUAL_VARIABLES: [&str; 4] = ["TERM", "COLORTERM", "LANG", "LC_ALL"];

const RELAYED_SIGNALS: [i32; 7] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGWINCH,
];

/// Only a sandbox with neither a policy nor an audit log has nobody to ask.
const NO_POLICY: &str = "root inside is denied, because the sandbox has no policy that grants it; \
    one does with root = \"allow\" or \"ask\" under [system]";

/// Returns the exit code.
pub(crate) fn run() -> i32 {
    ask().unwrap_or_else(|failure| {
        eprintln!("sudo: {}", failure.message);
        1
    })
}

fn ask() -> Result<i32> {
    let arguments = Arguments::parse(std::env::args_os().skip(1))
        .map_err(|cause| failure(Fault::Other, format!("{cause}\n{USAGE}")))?;
    if arguments.argv.is_empty() && arguments.is_about_passwords {
        return Ok(0);
    }
    let mut request = describe(arguments)?;
    if request.user == "root" && rustix::process::geteuid().is_root() {
        return Err(run_in_place(&request));
    }
    let socket = super::socket(SocketFlags::empty()).bare()?;
    let connected = super::address().and_then(|address| net::connect(&socket, &address));
    connected.map_err(|_| failure(Fault::Other, NO_POLICY))?;

    signals::set_mask(RELAYED_SIGNALS.iter().fold(0, |mask, signal| mask | 1 << (signal - 1)));
    let (mut terminal, inside) = Terminal::open().cannot("open a terminal")?.unzip();
    request.has_terminal = terminal.is_some();
    let stand_in = |own: BorrowedFd<'static>| match &inside {
        Some(inside) if rustix::termios::isatty(own) => inside.as_fd(),
        _ => own,
    };
    send(&socket, &request, &[stdin(), stdout(), stderr()].map(stand_in))?;
    let reply = follow(&socket, terminal.as_mut());
    drop(terminal);
    match reply? {
        SudoReply::Refused(line) => {
            eprint!("{line}");
            Ok(1)
        }
        SudoReply::Exited(Status::Code(code)) => Ok(code.into()),
        SudoReply::Exited(Status::Signal(signal)) => Ok(128 + i32::from(signal)),
    }
}

fn describe(arguments: Arguments) -> Result<SudoRequest> {
    let user = arguments.user.unwrap_or_else(|| "root".into());
    let account = Account::find(&user)?;
    let mut argv = arguments.argv;
    if argv.is_empty() && (arguments.wants_login || arguments.wants_shell) {
        argv.push(account.shell.into());
        argv.extend(arguments.wants_login.then(|| "-l".into()));
    }
    if argv.is_empty() {
        return Err(failure(Fault::Other, format!("name a program\n{USAGE}")));
    }
    let is_kept = |name: &OsString| {
        arguments.keeps_all_variables
            || USUAL_VARIABLES.iter().any(|usual| name == usual)
            || arguments.kept_variables.iter().any(|kept| name == kept.as_str())
    };
    let kept = std::env::vars_os().filter(|(name, _)| is_kept(name));
    let kept = kept.map(|(name, value)| [name, value].join("=".as_ref()));
    let directory = match arguments.wants_login {
        true => account.home.into(),
        false => std::env::current_dir().cannot("find the working directory")?,
    };
    Ok(SudoRequest {
        user,
        argv: argv.iter().map(OsBytes::new).collect(),
        env: kept.chain(arguments.assignments).map(OsBytes::new).collect(),
        directory: OsBytes::new(directory),
        has_terminal: false,
    })
}

/// Root has nothing to ask for. This returns only if the program cannot be run.
fn run_in_place(request: &SudoRequest) -> cofferdam_wire::Failure {
    let mut argv = request.argv.iter().map(OsBytes::as_path);
    let program = argv.next().unwrap_or("".as_ref());
    let mut command = std::process::Command::new(program);
    command.args(argv).current_dir(request.directory.as_path());
    for pair in &request.env {
        let mut halves = pair.0.splitn(2, |byte| *byte == b'=').map(std::ffi::OsStr::from_bytes);
        command.envs(halves.next().zip(halves.next()));
    }
    failure(Fault::Other, format!("cannot run {}: {}", program.display(), command.exec()))
}

fn send(socket: &OwnedFd, request: &SudoRequest, stdio: &[BorrowedFd<'_>; 3]) -> Result<()> {
    let bytes = encode(request).map_err(bad_frame)?;
    if bytes.len() > LARGEST_REQUEST {
        return Err(failure(Fault::Other, "the arguments and variables exceed 192 KiB"));
    }
    crate::descriptors::send(socket, &bytes, stdio).cannot("reach the sandbox's guest")
}

/// Passes signals and the terminal's bytes on, until the guest says how it went.
fn follow(socket: &OwnedFd, mut terminal: Option<&mut Terminal>) -> Result<SudoReply> {
    let pending_signals = signals::watch(&RELAYED_SIGNALS).bare()?;
    let mut buffer = vec![0; 16 << 10];
    loop {
        let mut waiting =
            vec![PollFd::new(socket, PollFlags::IN), PollFd::new(&pending_signals, PollFlags::IN)];
        waiting.extend(terminal.iter().flat_map(|terminal| terminal.waits_on()));
        retry_on_intr(|| poll(&mut waiting, None)).bare()?;
        let has_reply = !waiting[0].revents().is_empty();
        drop(waiting);
        if let Some(terminal) = &mut terminal {
            terminal.pump(&mut buffer);
        }
        if has_reply {
            let count = read(socket, &mut buffer).bare()?;
            return decode(&buffer[..count]).map_err(|_| {
                failure(Fault::Other, "the sandbox's guest has turned the request away")
            });
        }
        // The kernel's record of a signal has 128 bytes, and starts with its number.
        if read(&pending_signals, &mut buffer[..128]).is_ok() {
            match &terminal {
                Some(terminal) if i32::from(buffer[0]) == libc::SIGWINCH => terminal.copy_size(),
                // If this fails, the reply is on its way.
                _ => drop(net::send(socket, &buffer[..1], SendFlags::NOSIGNAL)),
            }
        }
    }
}
