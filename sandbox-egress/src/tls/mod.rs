//! Both sides of an inspected connection.

mod authority;
mod trust;
mod verifier;

use std::sync::{Arc, LazyLock};

pub(crate) use authority::Authority;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
pub(crate) use trust::Trust;

/// Our own, so that the application's choice of a default is neither needed nor touched.
pub(crate) fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> =
        LazyLock::new(|| aws_lc_rs::default_provider().into());
    PROVIDER.clone()
}
