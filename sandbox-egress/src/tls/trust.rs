//! The roots that the gateway trusts, and the stores that pass them on to the sandbox's clients.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, OnceLock};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cofferdam_runtime::{Error, Result};
use encoding_rs::UTF_8;
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::provider;
use super::verifier::Verifier;

const BEGIN: &[u8] = b"-----BEGIN CERTIFICATE-----";
const END: &[u8] = b"-----END CERTIFICATE-----";
const LARGEST_FILE: u64 = 8 << 20;
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

static SYSTEM: LazyLock<Roots> = LazyLock::new(|| {
    let chosen = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
    chosen
        .into_iter()
        .chain(SYSTEM_BUNDLES.map(PathBuf::from))
        .find_map(|file| Roots::read(&file).ok())
        .unwrap_or_default()
});

/// Certificates only, so that a key in the same file stays on the host.
#[derive(Default)]
struct Roots {
    certificates: Vec<CertificateDer<'static>>,
    pem: Vec<u8>,
}

impl Roots {
    fn read(file: &Path) -> Result<Self> {
        let failed = |error| Error::io("read the roots in", file, error);
        let opened = std::fs::File::open(file).map_err(failed)?;
        let mut text = Vec::with_capacity(
            opened.metadata().map_or(0, |it| it.len().min(LARGEST_FILE) as usize + 1),
        );
        opened.take(LARGEST_FILE + 1).read_to_end(&mut text).map_err(failed)?;
        let roots = Self::parse(&text)
            .filter(|roots| !roots.pem.is_empty() && text.len() as u64 <= LARGEST_FILE);
        roots.ok_or_else(|| {
            Error::invalid(
                "roots",
                format!("{} does not hold whole PEM certificates, in up to 8 MiB", file.display()),
            )
        })
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (text, ..) = UTF_8.decode(bytes);
        let mut roots = Self::default();
        roots.pem.reserve(text.len());
        for certificate in CertificateDer::pem_slice_iter(text.as_bytes()) {
            let certificate = certificate.ok()?;
            append_pem(&mut roots.pem, &certificate);
            roots.certificates.push(certificate);
        }
        Some(roots)
    }
}

fn append_pem(out: &mut Vec<u8>, certificate: &CertificateDer<'_>) {
    let encoded = STANDARD.encode(certificate);
    for line in [BEGIN].into_iter().chain(encoded.as_bytes().chunks(64)).chain([END]) {
        out.extend_from_slice(line);
        out.push(b'\n');
    }
}

pub(crate) struct Trust {
    of_policy: Vec<Roots>,
    config: OnceLock<Result<ClientConfig, rustls::Error>>,
}

impl Trust {
    pub(crate) fn load(files: &[PathBuf]) -> Result<Self> {
        Ok(Self {
            of_policy: files.iter().map(|file| Roots::read(file)).collect::<Result<_>>()?,
            config: OnceLock::new(),
        })
    }

    fn all(&self) -> impl Iterator<Item = &Roots> {
        self.of_policy.iter().chain([&*SYSTEM])
    }

    /// A host that is passed through shows its own certificate, so clients need the real roots too.
    pub(crate) fn bundle(&self, own: &CertificateDer<'_>) -> Vec<u8> {
        let mut bundle = Vec::new();
        append_pem(&mut bundle, own);
        for roots in self.all() {
            bundle.extend_from_slice(&roots.pem);
        }
        bundle
    }

    /// The roots in the JKS format. Java reads the checksum only when it is given a password, so
    /// there is none.
    pub(crate) fn java_store(&self, own: &CertificateDer<'static>) -> Vec<u8> {
        let certificates: Vec<_> =
            [own].into_iter().chain(self.all().flat_map(|roots| &roots.certificates)).collect();
        let mut store = [0xfeed_feed, 2, certificates.len() as u32].map(u32::to_be_bytes).concat();
        store.reserve(certificates.iter().map(|certificate| certificate.len() + 32).sum());
        for (number, certificate) in certificates.iter().enumerate() {
            // A trusted certificate, its alias, its date, its type and its length.
            let alias = format!("{number:06}");
            let length = (certificate.len() as u32).to_be_bytes();
            let fields: [&[u8]; 6] = [
                b"\0\0\0\x02\0\x06",
                alias.as_bytes(),
                &[0; 8],
                b"\0\x05X.509",
                &length,
                certificate,
            ];
            for field in fields.iter() {
                store.extend_from_slice(field);
            }
        }
        store
    }

    pub(crate) fn client_config(
        &self,
        protocols: Vec<Vec<u8>>,
    ) -> Result<Arc<ClientConfig>, rustls::Error> {
        let config = self.config.get_or_init(|| {
            let named =
                self.of_policy.iter().flat_map(|roots| roots.certificates.clone()).collect();
            let verifier = Verifier::new(&SYSTEM.certificates, named)?;
            let builder = ClientConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?;
            Ok(builder
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(verifier))
                .with_no_client_auth())
        });
        let mut config = config.clone()?;
        config.alpn_protocols = protocols;
        Ok(Arc::new(config))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_certificates_are_taken_from_a_file_however_it_was_saved() {
        let clean = "-----BEGIN CERTIFICATE-----\nAAECAwQF\n-----END CERTIFICATE-----\n";
        let saved = "\u{feff}note\r\n-----BEGIN CERTIFICATE-----\r\n  AAEC \r\nAwQF\r\n-----END CERTIFICATE-----\r\n\
                     -----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----";
        assert_eq!(Roots::parse(saved.as_bytes()).unwrap().pem, clean.as_bytes());
        assert!(Roots::parse(&clean.as_bytes()[..40]).is_none());
    }
}
