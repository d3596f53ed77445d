//! Asks systemd for a transient scope, which goes away with its last process.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::dbus::{self, Writer};

const SYSTEMD_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn is_running() -> bool {
    Path::new("/run/systemd/system").exists()
}

/// Puts a process in a new, delegated scope, and waits until `has_arrived` finds it there.
pub(super) fn start_scope<T>(
    unit: &str,
    pid: u32,
    has_arrived: impl Fn() -> Option<T>,
) -> io::Result<T> {
    let mut body = Writer::default();
    body.string(unit).string("fail").array(8, |properties| {
        properties.align(8).string("PIDs").signature("au").array(4, |pids| _ = pids.number(pid));
        properties.align(8).string("Delegate").signature("b").number(1);
        properties.align(8).string("CollectMode").signature("s").string("inactive-or-failed");
    });
    body.array(8, |_auxiliary_units| {});
    let call = dbus::Call {
        destination: "org.freedesktop.systemd1",
        path: "/org/freedesktop/systemd1",
        interface: "org.freedesktop.systemd1.Manager",
        member: "StartTransientUnit",
        signature: "ssa(sv)a(sa(sv))",
    };
    let socket = manager_socket();
    dbus::call(&socket, &call, &body, SYSTEMD_TIMEOUT)
        .map_err(|error| io::Error::other(format!("{}: {error}", socket.display())))?;

    let began = Instant::now();
    while began.elapsed() < SYSTEMD_TIMEOUT {
        if let Some(arrived) = has_arrived() {
            return Ok(arrived);
        }
        std::thread::sleep(Duration::from_micros(500));
    }
    Err(io::ErrorKind::TimedOut.into())
}

/// The manager's own socket, which works where no message bus is installed.
fn manager_socket() -> PathBuf {
    match rustix::process::geteuid().as_raw() {
        0 => "/run/systemd/private".into(),
        uid => {
            let runtime = std::env::var_os("XDG_RUNTIME_DIR")
                .map_or_else(|| format!("/run/user/{uid}").into(), PathBuf::from);
            runtime.join("systemd/private")
        }
    }
}
