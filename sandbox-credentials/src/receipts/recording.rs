//! Wraps a broker, and keeps a receipt for as long as each of its leases is in use.

use std::path::PathBuf;
use std::sync::Arc;

use cofferdam_core::{
    BoxError, CredentialBroker, ExposeSecret, Lease, LeaseRequest, Result, async_trait,
};
use cofferdam_leftovers::{LEASE, OwnedDirectory, remove_tree, runtime_directories};
use cofferdam_runtime::backend::Spec;
use parking_lot::Mutex;

use super::{FILE, Receipt, has_expired};

/// The application's broker of this name, or else the built-in one, wrapped so that it keeps receipts.
pub fn broker(spec: &Spec, name: &str) -> Result<Arc<dyn CredentialBroker>> {
    let inner = spec.broker(name).map_or_else(|| crate::built_in(name), Ok)?;
    Ok(Arc::new(RecordingBroker { inner, name: name.into(), outstanding: Mutex::default() }))
}

struct RecordingBroker {
    inner: Arc<dyn CredentialBroker>,
    name: String,
    /// A lease that could not be revoked keeps its receipt, even past the end of this process.
    outstanding: Mutex<Vec<(Lease, PathBuf)>>,
}

fn is_same(one: &Lease, other: &Lease) -> bool {
    one.id == other.id && one.secret.expose_secret() == other.secret.expose_secret()
}

impl RecordingBroker {
    fn write(&self, request: &LeaseRequest, lease: &Lease) -> Result<Option<PathBuf>, BoxError> {
        let Some(provider) = self.inner.revocable_at(request, lease) else { return Ok(None) };
        let parent = runtime_directories().into_iter().next().ok_or("there is no place for it")?;
        let directory = OwnedDirectory::new(&parent, LEASE)?;
        let receipt = serde_json::to_vec(&Receipt::new(&self.name, provider, request, lease))?;
        std::fs::write(directory.path().join(FILE), receipt)?;
        Ok(Some(directory.keep()))
    }

    /// A lease that cannot be recorded is given back at once.
    async fn record(
        &self,
        request: &LeaseRequest,
        lease: Lease,
        replaced: Option<&Lease>,
    ) -> Result<Lease, BoxError> {
        match self.write(request, &lease) {
            Ok(receipt) => {
                self.remove_receipts(replaced);
                let mut outstanding = self.outstanding.lock();
                outstanding.extend(receipt.map(|receipt| (lease.clone(), receipt)));
                Ok(lease)
            }
            Err(error) => {
                // If this fails too, the lease ends when it expires.
                self.inner.revoke(request, &lease).await.ok();
                let fix = "set XDG_RUNTIME_DIR to a writable directory on tmpfs";
                Err(format!("cannot keep a receipt for the lease: {error}; {fix}").into())
            }
        }
    }

    /// Removes the receipt of this lease, and of any that has expired.
    fn remove_receipts(&self, ended: Option<&Lease>) {
        self.outstanding.lock().retain(|(lease, receipt)| {
            let is_over = has_expired(lease) || ended.is_some_and(|ended| is_same(ended, lease));
            !is_over || remove_tree(receipt).is_err()
        });
    }
}

#[async_trait]
impl CredentialBroker for RecordingBroker {
    async fn issue(&self, request: &LeaseRequest) -> Result<Lease, BoxError> {
        self.record(request, self.inner.issue(request).await?, None).await
    }

    async fn renew(
        &self,
        request: &LeaseRequest,
        lease: &Lease,
    ) -> Result<Option<Lease>, BoxError> {
        let Some(renewed) = self.inner.renew(request, lease).await? else { return Ok(None) };
        self.record(request, renewed, Some(lease)).await.map(Some)
    }

    async fn revoke(&self, request: &LeaseRequest, lease: &Lease) -> Result<bool, BoxError> {
        self.inner.revoke(request, lease).await.inspect(|_| self.remove_receipts(Some(lease)))
    }
}

impl Drop for RecordingBroker {
    fn drop(&mut self) {
        self.remove_receipts(None);
    }
}
