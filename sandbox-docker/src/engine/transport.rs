//! Carries bollard's requests, one connection each.
//!
//! Its own transports hide why a connection failed, and panic if the application has not settled
//! on a default provider for rustls.

use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use bollard::BollardRequest;
use bollard::errors::Error as ApiError;
use bytes::Bytes;
use cofferdam_runtime::{BoxError, Error, Result};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Response, header};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use super::{Address, CONNECT_TIMEOUT};

#[derive(Clone)]
pub(super) struct Transport {
    address: Address,
    tls: Option<TlsConnector>,
    /// bollard leaves the API's version out of its requests.
    pub(super) version: Arc<OnceLock<String>>,
}

impl Transport {
    pub(super) fn new(address: &Address) -> Result<Self> {
        let tls = match address {
            Address::Tcp(_, Some(directory)) => Some(connector(directory).map_err(|error| Error::Unavailable {
                reason: format!("cannot use the certificates in {}: {error}", directory.display()),
                fix: "it needs ca.pem, cert.pem and key.pem; DOCKER_CERT_PATH names another directory".into(),
            })?),
            _ => None,
        };
        Ok(Self { address: address.clone(), tls, version: Arc::default() })
    }

    /// Asks for something that bollard cannot, or whose headers it would not show.
    pub(super) async fn get(&self, path: &str) -> Result<Response<Bytes>, ApiError> {
        let request = hyper::Request::get(path).body(bollard::body_full(Bytes::new()))?;
        let answer = async {
            let (head, body) = self.clone().send(request).await?.into_parts();
            Ok::<_, ApiError>(Response::from_parts(head, body.collect().await?.to_bytes()))
        };
        let answer = tokio::time::timeout(CONNECT_TIMEOUT, answer).await;
        let response = answer.map_err(|_| ApiError::RequestTimeoutError)??;
        if response.status().is_success() {
            return Ok(response);
        }
        Err(ApiError::DockerResponseServerError {
            status_code: response.status().as_u16(),
            message: String::from_utf8_lossy(response.body()).into(),
        })
    }

    pub(super) async fn send(
        self,
        mut request: BollardRequest,
    ) -> Result<Response<Incoming>, ApiError> {
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        let prefix = self
            .version
            .get()
            .filter(|_| !target.starts_with("/v1."))
            .map(|version| format!("/v{version}"));
        *request.uri_mut() = (prefix.unwrap_or_default() + target).parse()?;
        request.headers_mut().insert(header::HOST, header::HeaderValue::from_static("docker"));
        let place = match &self.address {
            Address::Socket(path) => {
                return exchange(UnixStream::connect(path).await?, request).await;
            }
            Address::Tcp(place, _) => place,
        };
        let socket = TcpStream::connect(place).await?;
        socket.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return exchange(socket, request).await };
        let host =
            place.rsplit_once(':').map_or(&**place, |(host, _)| host).trim_matches(['[', ']']);
        exchange(
            tls.connect(ServerName::try_from(host.to_owned()).map_err(io::Error::other)?, socket)
                .await?,
            request,
        )
        .await
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: BollardRequest,
) -> Result<Response<Incoming>, ApiError> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender.send_request(request).await?)
}

fn connector(directory: &Path) -> Result<TlsConnector, BoxError> {
    let certificates =
        |name| CertificateDer::pem_file_iter(directory.join(name))?.collect::<Result<Vec<_>, _>>();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates("ca.pem")?);
    let builder =
        ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots);
    let config = if directory.join("cert.pem").exists() {
        builder.with_client_auth_cert(
            certificates("cert.pem")?,
            PrivateKeyDer::from_pem_file(directory.join("key.pem"))?,
        )?
    } else {
        builder.with_no_client_auth()
    };
    Ok(Arc::new(config).into())
}
