//! The keys of a sandbox's certificates.
//!
//! rcgen can make keys itself, but it uses AWS-LC as soon as any crate in the application asks for that.
//! AWS-LC gathers entropy for tens of milliseconds before its first key, which a command line would pay
//! at every start. With this type, the `ring` feature decides.

#[cfg(not(feature = "ring"))]
use aws_lc_rs as crypto;
use cofferdam_core::BoxError;
use crypto::digest::{SHA256, digest};
use crypto::rand::SystemRandom;
use crypto::signature::{ECDSA_P256_SHA256_ASN1_SIGNING as P256, EcdsaKeyPair, KeyPair};
use rcgen::{PublicKeyData, SignatureAlgorithm, SigningKey};
#[cfg(feature = "ring")]
use ring as crypto;
use rustls::pki_types::PrivatePkcs8KeyDer;

/// A P-256 key pair.
pub(super) struct Key(EcdsaKeyPair);

impl Key {
    /// This also returns the private key, in the form that rustls takes.
    pub(super) fn generate() -> Result<(Self, PrivatePkcs8KeyDer<'static>), BoxError> {
        let random = SystemRandom::new();
        let encoded =
            EcdsaKeyPair::generate_pkcs8(&P256, &random).map_err(|_| "cannot make a key")?;
        let pair = EcdsaKeyPair::from_pkcs8(
            &P256,
            encoded.as_ref(),
            #[cfg(feature = "ring")]
            &random,
        );
        Ok((Self(pair.map_err(|_| "cannot read a new key")?), encoded.as_ref().to_vec().into()))
    }

    /// Sixteen bytes that tell this key from any other.
    pub(super) fn identifier(&self) -> Vec<u8> {
        digest(&SHA256, self.der_bytes()).as_ref()[..16].into()
    }
}

impl PublicKeyData for Key {
    fn der_bytes(&self) -> &[u8] {
        self.0.public_key().as_ref()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl SigningKey for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        let signature = self.0.sign(&SystemRandom::new(), message);
        Ok(signature.map_err(|_| rcgen::Error::RemoteKeyError)?.as_ref().into())
    }
}
