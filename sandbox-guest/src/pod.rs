//! The way in for a guest in a Kubernetes pod.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::str::FromStr;
use std::time::{Duration, Instant};

use cofferdam_wire::contained::Findings;
use cofferdam_wire::pod::{COPY, DIRECTORY, FILE, LINK, NODE_ADDRESS, SERVE};
use cofferdam_wire::{Fault, OsBytes};

use crate::error::{Context, Result, failure};
use crate::{channel, contained};

const KUBELET_PORT: u16 = 10250;
/// This is far longer than a round trip within a cluster.
const PROBE_TIMEOUT: Duration = Duration::from_millis(150);
/// Some networks apply their policy only after the pod has started.
const TIME_TO_APPLY: Duration = Duration::from_secs(5);

pub(crate) fn run() -> Result<()> {
    channel::set_open(false);
    let mut words = std::env::args_os().skip(2);
    while let Some(step) = words.next() {
        let mut next = || words.next().unwrap_or_default();
        match step.to_str() {
            Some(DIRECTORY) => make_directory(next()),
            Some(FILE) => fs::write(next(), next().as_encoded_bytes()),
            Some(LINK) => std::os::unix::fs::symlink(next(), next()),
            Some(COPY) => fs::copy("/proc/self/exe", next()).map(drop),
            Some(SERVE) => return serve(),
            _ => return Err(failure(Fault::Other, "the guest's image is from another release")),
        }
        .cannot("prepare the pod")?;
    }
    Ok(())
}

/// The mode is set outright, since a volume's group would pass a set-id bit on.
fn make_directory(path: OsString) -> std::io::Result<()> {
    fs::create_dir_all(&path)
        .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o755)))
}

fn serve() -> Result<()> {
    let is_the_images = |name: &OsString| {
        !name.as_encoded_bytes().starts_with(b"KUBERNETES_")
            && name != NODE_ADDRESS
            && name != "HOSTNAME"
    };
    let env = std::env::vars_os().filter(|(name, _)| is_the_images(name));
    let known = Findings {
        env: env.map(|(name, value)| (OsBytes::new(name), OsBytes::new(value))).collect(),
        probe: probe_api_server(),
        reaches_node: reaches_node(),
        ..Findings::default()
    };
    channel::wait_for_input(contained::GREETING_TIMEOUT)?;
    channel::encrypt_output()?;
    channel::set_open(true);
    contained::run(known, None, None)
}

/// Dials a server that is certain to listen, and sends it nothing.
fn probe_api_server() -> Option<(SocketAddr, bool)> {
    let address =
        SocketAddr::new(variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    let began = Instant::now();
    loop {
        let has_answered = TcpStream::connect_timeout(&address, PROBE_TIMEOUT).is_ok();
        if !has_answered || began.elapsed() > TIME_TO_APPLY {
            return Some((address, has_answered));
        }
        std::thread::sleep(PROBE_TIMEOUT);
    }
}

/// A refusal counts too, since other ports of the node may then be open.
fn reaches_node() -> bool {
    let Some(node) = variable(NODE_ADDRESS) else { return false };
    let dialled = TcpStream::connect_timeout(&SocketAddr::new(node, KUBELET_PORT), PROBE_TIMEOUT);
    dialled.err().is_none_or(|error| error.kind() == ErrorKind::ConnectionRefused)
}

fn variable<T: FromStr>(name: &str) -> Option<T> {
    std::env::var(name).ok()?.parse().ok()
}
