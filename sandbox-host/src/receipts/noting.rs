//! Wraps a broker, and keeps a receipt for as long as each of its leases is out.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use cofferdam_core::backend::Spec;
use cofferdam_core::{
    BoxError, CredentialBroker, ExposeSecret, Lease, LeaseRequest, Result, async_trait,
};

use super::{FILE, Receipt, has_expired};
use crate::leftovers::{LEASE, OwnedDirectory, remove_tree, runtime_directories};

/// The application's broker of this name, or else ours.
pub(crate) fn broker(spec: &Spec, name: &str) -> Result<Arc<dyn CredentialBroker>> {
    let inner = spec.broker(name).map_or_else(|| cofferdam_credentials::built_in(name), Ok)?;
    Ok(Arc::new(Noting { inner, name: name.into(), out: Mutex::default() }))
}

struct Noting {
    inner: Arc<dyn CredentialBroker>,
    name: String,
    /// One that could not be revoked keeps its receipt, even past the end of this process.
    out: Mutex<Vec<(Lease, PathBuf)>>,
}

fn is_same(one: &Lease, other: &Lease) -> bool {
    one.id == other.id && one.secret.expose_secret() == other.secret.expose_secret()
}

impl Noting {
    fn write(&self, request: &LeaseRequest, lease: &Lease) -> Result<Option<PathBuf>, BoxError> {
        let Some(provider) = self.inner.revocable_at(request, lease) else { return Ok(None) };
        let parent = runtime_directories().into_iter().next().ok_or("there is no place for it")?;
        let directory = OwnedDirectory::new(&parent, LEASE)?;
        let receipt = serde_json::to_vec(&Receipt::new(&self.name, provider, request, lease))?;
        std::fs::write(directory.path().join(FILE), receipt)?;
        Ok(Some(directory.keep()))
    }

    /// A lease that cannot be noted is given back at once.
    async fn note(
        &self,
        request: &LeaseRequest,
        lease: Lease,
        replaced: Option<&Lease>,
    ) -> Result<Lease, BoxError> {
        match self.write(request, &lease) {
            Ok(receipt) => {
                self.strike_out(replaced);
                let mut out = self.out.lock().unwrap_or_else(PoisonError::into_inner);
                out.extend(receipt.map(|receipt| (lease.clone(), receipt)));
                Ok(lease)
            }
            Err(error) => {
                self.inner.revoke(request, &lease).await.ok();
                let fix = "set XDG_RUNTIME_DIR to a writable directory on tmpfs";
                Err(format!("cannot keep a receipt for the lease: {error}; {fix}").into())
            }
        }
    }

    /// Removes the receipt of this lease, and of any that has expired.
    fn strike_out(&self, ended: Option<&Lease>) {
        self.out.lock().unwrap_or_else(PoisonError::into_inner).retain(|(lease, receipt)| {
            let is_over = has_expired(lease) || ended.is_some_and(|ended| is_same(ended, lease));
            !is_over || remove_tree(receipt).is_err()
        });
    }
}

#[async_trait]
impl CredentialBroker for Noting {
    async fn issue(&self, request: &LeaseRequest) -> Result<Lease, BoxError> {
        self.note(request, self.inner.issue(request).await?, None).await
    }

    async fn renew(
        &self,
        request: &LeaseRequest,
        lease: &Lease,
    ) -> Result<Option<Lease>, BoxError> {
        let Some(renewed) = self.inner.renew(request, lease).await? else { return Ok(None) };
        self.note(request, renewed, Some(lease)).await.map(Some)
    }

    async fn revoke(&self, request: &LeaseRequest, lease: &Lease) -> Result<bool, BoxError> {
        self.inner.revoke(request, lease).await.inspect(|_| self.strike_out(Some(lease)))
    }
}

impl Drop for Noting {
    fn drop(&mut self) {
        self.strike_out(None);
    }
}
