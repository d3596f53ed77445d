//! Talks to a registry, and tries again where that can help.

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use cofferdam_runtime::{Error, Result};
use futures_util::StreamExt;
use oci_client::client::{BlobResponse, ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use tokio::io::AsyncWriteExt;

use super::engine_settings;
use crate::login::{self, DockerCredential};

const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

/// Azure's registry, which is the one that hands out identity tokens, takes them as this user's password.
const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

pub(super) struct Registry {
    client: Client,
    login: RegistryAuth,
    pub(super) reference: Reference,
}

pub(super) enum Failure {
    Registry(OciDistributionError),
    /// The transfer broke off.
    CutOff(io::Error),
    /// The registry has sent what it must not.
    Refused(io::Error),
    /// What has arrived cannot be written.
    Disk(io::Error),
}

impl Failure {
    fn is_passing(&self) -> bool {
        match self {
            Self::Registry(OciDistributionError::RequestError(_)) | Self::CutOff(_) => true,
            Self::Registry(OciDistributionError::ServerError { code: 408 | 500.., .. }) => true,
            // The client does not tell a token server's status, so its words must say whether it has refused.
            Self::Registry(OciDistributionError::AuthenticationFailure(said)) => {
                !["auth", "denied", "forbidden", "incorrect", "invalid"]
                    .iter()
                    .any(|word| said.to_lowercase().contains(word))
            }
            _ => self.is_throttled(),
        }
    }

    fn is_throttled(&self) -> bool {
        match self {
            Self::Registry(OciDistributionError::ServerError { code, .. }) => *code == 429,
            Self::Registry(OciDistributionError::RegistryError { envelope, .. }) => {
                envelope.errors.iter().any(|error| error.code == OciErrorCode::Toomanyrequests)
            }
            _ => false,
        }
    }

    pub(super) fn into_error(self, name: &str) -> Error {
        let is_passing = self.is_passing();
        let fix = match is_passing {
            _ if self.is_throttled() => {
                "the registry limits how often you pull; wait, or raise that with \"docker login\""
            }
            true => "check the network and any proxy, and try again; what has arrived is kept",
            false => "check the image's name, and \"docker login\"",
        };
        let cause = match self {
            Self::Refused(error) => return Error::invalid("image", format!("{name}: {error}")),
            Self::Registry(OciDistributionError::DigestError(error)) => {
                return Error::invalid("image", format!("{name}: {error}"));
            }
            Self::Disk(error) => return Error::io("download", name, error),
            Self::Registry(OciDistributionError::AuthenticationFailure(said)) if is_passing => {
                format!("its token server has failed: {said}")
            }
            Self::Registry(error) => with_causes(&error),
            Self::CutOff(error) => with_causes(&error),
        };
        Error::Unavailable { reason: format!("cannot pull {name}: {cause:.500}"), fix: fix.into() }
    }
}

/// An HTTP client's own message says only that a request has failed.
fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    let mut messages: Vec<String> = chain.map(ToString::to_string).collect();
    messages.dedup();
    messages.join(": ")
}

async fn with_retries<T, F>(attempt: impl FnMut() -> F) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    let backoff =
        ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_max_times(5);
    attempt.retry(backoff).when(Failure::is_passing).await
}

impl Registry {
    /// Logs in. As with Docker, a registry on this machine is reached with no proxy, and may do without TLS.
    pub(super) async fn connect(
        reference: Reference,
        login: RegistryAuth,
    ) -> Result<Self, Failure> {
        let local = local_host(reference.resolve_registry());
        let attempt = async |protocol| {
            let config = ClientConfig {
                protocol,
                connect_timeout: Some(CONNECT_TIMEOUT),
                read_timeout: Some(LONGEST_SILENCE),
                // Naming any proxy turns off those of the environment.
                https_proxy: local.as_ref().map(|_| "http://unused.invalid".into()),
                no_proxy: local.clone(),
                extra_root_certificates: engine_settings::roots_of(reference.resolve_registry()),
                ..ClientConfig::default()
            };
            let client = Client::try_from(config).map_err(Failure::Registry)?;
            client
                .auth(&reference, &login, RegistryOperation::Pull)
                .await
                .map_err(Failure::Registry)?;
            Ok(client)
        };
        let client = with_retries(|| async {
            match attempt(ClientProtocol::Https).await {
                Err(failure) if local.is_some() && Failure::is_passing(&failure) => {
                    attempt(ClientProtocol::Http).await
                }
                other => other,
            }
        });
        Ok(Self { client: client.await?, login, reference })
    }

    /// With no digest, the manifest is the one that the image's name stands for.
    pub(super) async fn manifest(&self, digest: Option<&str>) -> Result<Vec<u8>, Failure> {
        let reference = digest.map_or(self.reference.clone(), |digest| {
            let mut named = self.reference.clone_with_digest(digest.into());
            // A copy forgets the mirror.
            if self.reference.namespace().is_some() {
                named.set_mirror_registry(self.reference.resolve_registry().into());
            }
            named
        });
        let fetch = || async {
            let fetched =
                self.client.pull_manifest_raw(&reference, &self.login, &MANIFEST_TYPES).await;
            fetched.map(|(bytes, _)| bytes.into()).map_err(Failure::Registry)
        };
        with_retries(fetch).await
    }

    /// Completes a file that has the start of a blob, or nothing yet. `on_length` is told as it grows.
    pub(super) async fn download(
        &self,
        (digest, size): (&str, u64),
        path: &Path,
        on_length: &(dyn Fn(u64) + Sync),
    ) -> Result<(), Failure> {
        with_retries(|| async {
            let opened = tokio::fs::File::options().create(true).append(true).open(path).await;
            let mut file =
                tokio::io::BufWriter::with_capacity(1 << 20, opened.map_err(Failure::Disk)?);
            let appended = self.append((digest, size), &mut file, on_length).await;
            file.flush().await.map_err(Failure::Disk).and(appended)
        })
        .await
    }

    async fn append(
        &self,
        (digest, size): (&str, u64),
        file: &mut tokio::io::BufWriter<tokio::fs::File>,
        on_length: &(dyn Fn(u64) + Sync),
    ) -> Result<(), Failure> {
        let mut length = file.get_ref().metadata().await.map_err(Failure::Disk)?.len();
        on_length(length);
        if length >= size {
            return Ok(());
        }
        let response =
            self.client.pull_blob_stream_partial(&self.reference, digest, length, None).await;
        let mut pieces = match response.map_err(Failure::Registry)? {
            BlobResponse::Partial(rest) => rest.stream,
            BlobResponse::Full(whole) => {
                length = 0;
                file.get_ref().set_len(0).await.map_err(Failure::Disk)?;
                whole.stream
            }
        };
        while length < size {
            let piece =
                pieces.next().await.unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()));
            let piece = piece.map_err(Failure::CutOff)?;
            file.write_all(&piece).await.map_err(Failure::Disk)?;
            length += piece.len() as u64;
            on_length(length.min(size));
        }
        Ok(())
    }
}

/// The host of a registry that is on this machine.
fn local_host(registry: &str) -> Option<String> {
    let host =
        registry.rsplit_once(':').map_or(registry, |(host, _)| host).trim_matches(['[', ']']);
    let is_local =
        host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    is_local.then(|| host.into())
}

/// Returns the login, and why there is none if that is known. This may run a credential helper, so it blocks.
pub(super) fn find_login(reference: &Reference) -> Result<(RegistryAuth, Option<String>)> {
    // Docker files the default registry's login under the address of its first API.
    let server = match reference.resolve_registry() {
        default if default.strip_prefix("index.") == Some(reference.registry()) => {
            format!("https://{default}/v1/")
        }
        other => other.to_owned(),
    };
    let login::Login { credential, trouble } = login::find(&server)?;
    let login = match credential {
        Some(DockerCredential::UsernamePassword(user, password)) => {
            RegistryAuth::Basic(user, password)
        }
        Some(DockerCredential::IdentityToken(token)) => {
            RegistryAuth::Basic(TOKEN_USER.into(), token)
        }
        None => RegistryAuth::Anonymous,
    };
    Ok((login, trouble))
}
