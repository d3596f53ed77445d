//! The certificate authority of one sandbox. Its key never leaves this process's memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cofferdam_runtime::network::Host;
use cofferdam_runtime::{BoxError, Error, Result, SandboxId};
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use rustls::server::NoServerSessionStorage;

use super::provider;

const DAY: Duration = Duration::from_secs(86_400);
const MOST_CACHED: usize = 256;

pub(crate) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: CertificateDer<'static>,
    issued: Mutex<HashMap<Host, ServerConfig>>,
}

/// A certificate is valid for a little longer than a sandbox can live.
fn parameters(common_name: &str, names: Vec<String>) -> Result<CertificateParams, BoxError> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, format!("{common_name:.64}"));
    parameters.not_before = (SystemTime::now() - DAY).into();
    parameters.not_after = (SystemTime::now() + 370 * DAY).into();
    // Python's strict checks want it.
    parameters.use_authority_key_identifier_extension = true;
    Ok(parameters)
}

impl Authority {
    pub(crate) fn new(sandbox: SandboxId) -> Result<Self> {
        let create = || -> Result<Self, BoxError> {
            let key = KeyPair::generate()?;
            let mut own = parameters(&format!("cofferdam sandbox {sandbox}"), Vec::new())?;
            own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            own.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
            let certificate = own.self_signed(&key)?.into();
            Ok(Self { issuer: Issuer::new(own, key), certificate, issued: Mutex::default() })
        };
        create().map_err(Error::Other)
    }

    pub(crate) fn certificate(&self) -> &CertificateDer<'static> {
        &self.certificate
    }

    /// The configuration with which the gateway poses as a host, in one application protocol or
    /// none.
    pub(crate) fn server_config(
        &self,
        host: &Host,
        protocol: Option<&[u8]>,
    ) -> Result<Arc<ServerConfig>, BoxError> {
        let mut issued = self.issued.lock();
        if !issued.contains_key(host) {
            if issued.len() >= MOST_CACHED {
                issued.clear();
            }
            issued.insert(host.clone(), self.issue(host)?);
        }
        let mut config = issued[host].clone();
        config.alpn_protocols = protocol.map(Vec::from).into_iter().collect::<Vec<_>>();
        Ok(Arc::new(config))
    }

    fn issue(&self, host: &Host) -> Result<ServerConfig, BoxError> {
        let names = match host {
            Host::Name(name) => vec![name.clone()],
            Host::Address(address) if address.is_loopback() => {
                vec![address.to_string(), "localhost".into()]
            }
            Host::Address(address) => vec![address.to_string()],
        };
        let key = KeyPair::generate()?;
        let mut leaf = parameters(&host.to_string(), names)?;
        leaf.is_ca = IsCa::ExplicitNoCa;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![leaf.signed_by(&key, &self.issuer)?.into()];
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        let mut config = builder.with_no_client_auth().with_single_cert(chain, key.into())?;
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}
