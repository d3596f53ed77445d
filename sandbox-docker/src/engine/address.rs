//! Finds the engine as the `docker` command does, and then as Podman's users would expect.

use std::fmt;
use std::path::{Path, PathBuf};

use cofferdam_image::login::config_directory;
use cofferdam_runtime::{Error, Result};
use encoding_rs::UTF_8;
use serde_json::Value;
use sha2::{Digest, Sha256};

const USUAL_SOCKET: &str = "/var/run/docker.sock";

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Address {
    Socket(PathBuf),
    /// The host and port, and the directory of the certificates if it is over TLS.
    Tcp(String, Option<PathBuf>),
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Null if there is no such file.
fn read_json(file: &Path) -> Result<Value> {
    match std::fs::read(file).map(|bytes| UTF_8.decode(&bytes).0.into_owned()) {
        Ok(text) if text.trim().is_empty() => Ok(Value::Null),
        Ok(text) => serde_json::from_str(&text).map_err(|error| {
            Error::invalid("Docker configuration", format!("{}: {error}", file.display()))
        }),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Value::Null),
        Err(error) => Err(Error::io("read", file, error)),
    }
}

impl Address {
    pub(crate) fn find(host: Option<&str>, certificates: Option<&Path>) -> Result<Self> {
        let config = config_directory();
        let certificates = certificates.map(PathBuf::from);
        if let Some(host) = host {
            return Self::parse(host, certificates);
        } else if let Some(host) = variable("DOCKER_HOST") {
            let wants_tls = variable("DOCKER_TLS_VERIFY").or(variable("DOCKER_TLS")).is_some()
                || host.starts_with("https://");
            let usual =
                wants_tls.then(|| variable("DOCKER_CERT_PATH").map_or(config, PathBuf::from));
            return Self::parse(&host, certificates.or(usual));
        }
        let current =
            read_json(&config.join("config.json"))?["currentContext"].as_str().map(String::from);
        match variable("DOCKER_CONTEXT")
            .or(current)
            .filter(|name| !["", "default"].contains(&&**name))
        {
            Some(name) => Self::of_context(&config.join("contexts"), &name),
            None => variable("CONTAINER_HOST").map_or_else(
                || Ok(Self::Socket(best_socket(&config))),
                |host| Self::parse(&host, None),
            ),
        }
    }

    fn of_context(contexts: &Path, name: &str) -> Result<Self> {
        let id = hex::encode(Sha256::digest(name));
        let meta = read_json(&contexts.join("meta").join(&id).join("meta.json"))?;
        let tls = contexts.join("tls").join(id).join("docker");
        let host =
            meta["Endpoints"]["docker"]["Host"].as_str().ok_or_else(|| Error::Unavailable {
                reason: format!("Docker has no context named \"{name}\""),
                fix: "choose one with \"docker context use\", or set DOCKER_HOST".into(),
            })?;
        Self::parse(host, tls.is_dir().then_some(tls))
    }

    fn parse(text: &str, certificates: Option<PathBuf>) -> Result<Self> {
        match text.trim().split_once("://").unwrap_or(if text.starts_with('/') {
            ("unix", text)
        } else {
            ("tcp", text)
        }) {
            ("unix", path) => Ok(Self::Socket(path.into())),
            ("https", _) if certificates.is_none() => {
                Err(Error::invalid("engine address", "an https:// one needs certificates"))
            }
            ("tcp" | "http" | "https", place) => {
                let place = place.trim_end_matches('/');
                let has_port =
                    place.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
                let usual = if certificates.is_some() { 2376 } else { 2375 };
                Ok(Self::Tcp(
                    if has_port { place.into() } else { format!("{place}:{usual}") },
                    certificates,
                ))
            }
            (scheme, _) => Err(Error::Unavailable {
                reason: format!("an engine cannot be reached by {scheme}://"),
                fix: "use unix:// or tcp://; for ssh, forward the socket with \"ssh -L\"".into(),
            }),
        }
    }
}

/// The first that we may use, or else the first that exists, so that the error is about that one.
fn best_socket(config: &Path) -> PathBuf {
    let runtime = variable("XDG_RUNTIME_DIR").map(PathBuf::from);
    let own = |name| runtime.as_ref().map(|directory| directory.join(name));
    let desktop = ["run/docker.sock", "desktop/docker.sock"].map(|name| Some(config.join(name)));
    let all = [Some(USUAL_SOCKET.into()), own("docker.sock")]
        .into_iter()
        .chain(desktop)
        .chain([own("podman/podman.sock"), Some("/run/podman/podman.sock".into())]);
    let present: Vec<PathBuf> = all.flatten().filter(|path| path.exists()).collect();
    let usable = present.iter().find(|path| std::os::unix::net::UnixStream::connect(path).is_ok());
    usable.or(present.first()).cloned().unwrap_or_else(|| USUAL_SOCKET.into())
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(path) => write!(formatter, "unix://{}", path.display()),
            Self::Tcp(place, _) => write!(formatter, "tcp://{place}"),
        }
    }
}
