//! The engine: how to reach it, what it can do, and what its errors mean.

mod address;
mod podman;
mod transport;

use std::fmt;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

pub(crate) use address::Address;
use bollard::errors::Error as ApiError;
use bollard::models::SystemInfo;
use bollard::{API_DEFAULT_VERSION, ClientVersion, Docker};
use cofferdam_image::{ARCHITECTURE, Guest};
use cofferdam_runtime::text::printable;
use cofferdam_runtime::{Error, Result};
use transport::Transport;

const OLDEST_API: (usize, usize) = (1, 41);
/// How long to wait for the start of an answer. Committing a large image is the slowest call.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(600);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub(crate) struct Engine {
    pub(crate) api: Docker,
    pub(crate) address: Address,
    pub(crate) info: std::sync::Arc<SystemInfo>,
    pub(crate) is_podman: bool,
}

cofferdam_runtime::debug_shows!(Engine, address);

impl Engine {
    pub(crate) async fn connect(host: Option<&str>, certificates: Option<&Path>) -> Result<Self> {
        let address = Address::find(host, certificates)?;
        let transport = Transport::new(&address)?;
        let greeted = greet(&transport).await;
        let (api, info, is_podman) =
            greeted.map_err(|error| match explain(&address, "greet the engine", error) {
                error @ Error::Unavailable { .. } => error,
                other => Error::Unavailable {
                    reason: format!("{address}: {other}"),
                    fix: "check DOCKER_HOST, and whether the engine wants TLS".into(),
                },
            })?;
        let engine = Self { api: api.clone(), address, info: info.into(), is_podman };
        let version = api.client_version();
        let (lack, fix) = if (version.major_version, version.minor_version) < OLDEST_API {
            (format!("speaks API {version}"), "use Docker 20.10 or later".into())
        } else if engine.info.os_type.as_deref() != Some("linux") {
            ("does not run Linux containers".into(), "switch it to Linux containers".into())
        } else {
            engine.guest()?;
            return Ok(engine);
        };
        Err(Error::Unavailable { reason: format!("the engine at {} {lack}", engine.address), fix })
    }

    /// The guest for the engine's architecture, which need not be this host's.
    pub(crate) fn guest(&self) -> Result<&'static Guest> {
        Guest::for_architecture(self.info.architecture.as_deref().unwrap_or(ARCHITECTURE))
    }

    /// Whether it lists this among its security options, such as `apparmor` or `rootless`.
    pub(crate) fn has(&self, option: &str) -> bool {
        self.security_options().any(|name| name == option)
    }

    fn security_options(&self) -> impl Iterator<Item = &str> {
        self.info
            .security_options
            .iter()
            .flatten()
            .filter_map(|option| option.strip_prefix("name=")?.split(',').next())
    }

    /// Whether a path means the same to it as to us. Docker Desktop's socket leads to another machine.
    pub(crate) fn shares_our_files(&self) -> bool {
        let own = rustix::system::uname();
        let is_same = |theirs: &Option<String>, ours: &std::ffi::CStr| {
            theirs.as_deref() == ours.to_str().ok()
        };
        matches!(self.address, Address::Socket(_))
            && is_same(&self.info.name, own.nodename())
            && is_same(&self.info.kernel_version, own.release())
    }

    /// Returns a function for `map_err`. `action` completes the sentence "cannot ...".
    pub(crate) fn failed<'a>(&'a self, action: &'a str) -> impl Fn(ApiError) -> Error + 'a {
        move |error| explain(&self.address, action, error)
    }
}

/// Agrees on a version of the API, and asks what the engine offers. Also says whether it is Podman.
async fn greet(transport: &Transport) -> Result<(Docker, SystemInfo, bool), ApiError> {
    // Docker starts several programs to answer `/version`, and none to answer a ping.
    let pong = transport.get("/_ping").await?;
    let is_podman = pong.headers().contains_key("libpod-api-version");
    let newest = pong.headers().get("api-version").and_then(|it| parse_version(it.to_str().ok()?));
    let newest = newest.ok_or(ApiError::APIVersionParseError {})?;
    let version = if newest < *API_DEFAULT_VERSION { &newest } else { API_DEFAULT_VERSION };
    transport.version.get_or_init(|| version.to_string());

    let for_bollard = transport.clone();
    let api = Docker::connect_with_custom_transport(
        move |request| for_bollard.clone().send(request),
        Some("http://docker"),
        CONNECT_TIMEOUT.as_secs(),
        version,
    )?;
    let mut info = api.info().await?;
    if is_podman {
        podman::correct(&mut info, transport).await?;
    }
    Ok((api.with_timeout(RESPONSE_TIMEOUT), info, is_podman))
}

fn parse_version(text: &str) -> Option<ClientVersion> {
    let (major, minor) = text.split_once('.')?;
    Some(ClientVersion { major_version: major.parse().ok()?, minor_version: minor.parse().ok()? })
}

pub(crate) fn status(error: &ApiError) -> Option<u16> {
    match error {
        ApiError::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

fn explain(address: &Address, action: &str, error: ApiError) -> Error {
    let unavailable = |cause: &dyn fmt::Display, fix: &str| Error::Unavailable {
        reason: format!("cannot reach a container engine at {address}: {cause}"),
        fix: fix.into(),
    };
    match error {
        ApiError::IOError { err } if err.kind() == ErrorKind::PermissionDenied => unavailable(
            &err,
            "join the group that owns the socket (usually docker), or run a rootless engine",
        ),
        ApiError::IOError { err } if err.kind() == ErrorKind::InvalidData => {
            unavailable(&err, "check the certificates in DOCKER_CERT_PATH")
        }
        ApiError::IOError { err } => unavailable(
            &err,
            "start Docker or Podman's socket, or set DOCKER_HOST; --backend process runs an image with no engine",
        ),
        ApiError::RequestTimeoutError => unavailable(&"it does not answer", "restart it"),
        ApiError::HyperResponseError { err } => {
            unavailable(&err, "check that it is running, and that it accepts our certificate")
        }
        ApiError::DockerResponseServerError { message, .. }
        | ApiError::DockerStreamError { error: message } => {
            Error::Other(format!("cannot {action}: {}", printable(message.trim())).into())
        }
        other => Error::Other(format!("cannot {action}: {}", printable(other.to_string())).into()),
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut runtimes: Vec<_> =
            self.info.runtimes.iter().flatten().map(|(name, _)| name.as_str()).collect();
        runtimes.sort_unstable();
        formatter.write_str(&printable(format!(
            "{} {} at {}; API {}; cgroup v{}; security: {}; runtimes: {}",
            if self.is_podman { "Podman" } else { "Docker" },
            self.info.server_version.as_deref().unwrap_or_default(),
            self.address,
            self.api.client_version(),
            self.info.cgroup_version.map_or("?".into(), |version| version.to_string()),
            self.security_options().collect::<Vec<_>>().join(", "),
            runtimes.join(", "),
        )))
    }
}

pub(crate) fn from_json<T: serde::de::DeserializeOwned>(value: serde_json::Value) -> Result<T> {
    serde_json::from_value(value).map_err(Error::other)
}
