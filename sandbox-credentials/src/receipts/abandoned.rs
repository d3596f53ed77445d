//! Revokes the leases whose owners have died.

use std::path::Path;
use std::sync::Arc;

use cofferdam_core::text::printable;
use cofferdam_core::{BoxError, CredentialBroker, Error, Result};
use cofferdam_leftovers::{
    LEASE, abandoned_in, has_label, is_own, remove_tree, runtime_directories,
};

use super::{Receipt, has_expired};

type OwnBrokers<'a> = [(&'a str, Arc<dyn CredentialBroker>)];

/// Revokes the leases that this user's dead processes left, and describes the outcome for each.
pub async fn revoke_abandoned(
    brokers: &[(&str, Arc<dyn CredentialBroker>)],
) -> Vec<Result<String>> {
    let mut outcomes = Vec::new();
    let found = runtime_directories().into_iter().flat_map(|parent| abandoned_in(&parent));
    // Another user's receipt could have our logins sent anywhere.
    for directory in found.filter(|path| has_label(path, LEASE) && is_own(path)) {
        let outcome = revoke_and_remove(&directory, brokers).await.map_err(|cause| {
            let message = format!("cannot revoke the lease in {}: {cause}", directory.display());
            Error::Other(printable(message).into())
        });
        outcomes.extend(outcome.transpose());
    }
    outcomes
}

async fn revoke_and_remove(
    directory: &Path,
    brokers: &OwnBrokers<'_>,
) -> Result<Option<String>, BoxError> {
    let receipt = Receipt::read(directory)?.filter(|receipt| !has_expired(&receipt.lease()));
    if let Some(receipt) = &receipt {
        revoke(receipt, brokers).await?;
    }
    // A receipt that stays is tried again, which does no harm.
    remove_tree(directory).ok();
    Ok(receipt.map(|it| printable(format!("lease of {}, for the task {}", it.name, it.task))))
}

async fn revoke(receipt: &Receipt, brokers: &OwnBrokers<'_>) -> Result<(), BoxError> {
    let broker = match brokers.iter().find(|(name, _)| *name == receipt.broker) {
        Some((_, own)) => own.clone(),
        None => crate::built_in(&receipt.broker).map_err(|error| match error {
            Error::Invalid { .. } => {
                format!("it needs the application's {} broker", receipt.broker)
            }
            other => other.to_string(),
        })?,
    };
    let request = receipt.request()?;
    let lease = receipt.lease();
    if broker.revocable_at(&request, &lease).as_ref() != Some(&receipt.provider) {
        let Receipt { provider, broker, .. } = receipt;
        return Err(format!("it is from {provider}; set the {broker} broker up for that").into());
    }
    if broker.revoke(&request, &lease).await? {
        Ok(())
    } else {
        Err("its broker cannot revoke it".into())
    }
}
