//! Revokes the leases whose owners have died.

use std::path::Path;
use std::sync::Arc;

use cofferdam_core::text::printable;
use cofferdam_core::{BoxError, CredentialBroker, Error, Result};

use super::{Receipt, has_expired};
use crate::leftovers::{LEASE, abandoned_in, bears, is_own, remove_tree, runtime_directories};

type Own<'a> = [(&'a str, Arc<dyn CredentialBroker>)];

/// Revokes the leases that this user's dead processes left, and never a live one's.
///
/// `brokers` are those that the builder was given, by name. Others are set up from the environment,
/// as for a policy. Each lease gets a description or an error; one that fails stays, for another try.
pub async fn revoke_abandoned(
    brokers: &[(&str, Arc<dyn CredentialBroker>)],
) -> Vec<Result<String>> {
    let mut outcomes = Vec::new();
    let found = runtime_directories().into_iter().flat_map(|parent| abandoned_in(&parent));
    // Another user's receipt could have our logins sent anywhere.
    for directory in found.filter(|path| bears(path, LEASE) && is_own(path)) {
        let outcome = settle(&directory, brokers).await.map_err(|cause| {
            let message = format!("cannot revoke the lease in {}: {cause}", directory.display());
            Error::Other(printable(message).into())
        });
        outcomes.extend(outcome.transpose());
    }
    outcomes
}

async fn settle(directory: &Path, brokers: &Own<'_>) -> Result<Option<String>, BoxError> {
    let receipt = Receipt::read(directory)?.filter(|receipt| !has_expired(&receipt.lease()));
    if let Some(receipt) = &receipt {
        revoke(receipt, brokers).await?;
    }
    remove_tree(directory).ok();
    Ok(receipt.map(|it| printable(format!("lease of {}, for the task {}", it.name, it.task))))
}

async fn revoke(receipt: &Receipt, brokers: &Own<'_>) -> Result<(), BoxError> {
    let broker = match brokers.iter().find(|(name, _)| *name == receipt.broker) {
        Some((_, own)) => own.clone(),
        None => cofferdam_credentials::built_in(&receipt.broker).map_err(|error| match error {
            Error::Invalid { .. } => {
                format!("it needs the application's {} broker", receipt.broker)
            }
            other => other.to_string(),
        })?,
    };
    let (request, lease) = (receipt.request()?, receipt.lease());
    if broker.revocable_at(&request, &lease).as_ref() != Some(&receipt.provider) {
        let Receipt { provider, broker, .. } = receipt;
        return Err(format!("it is from {provider}; set the {broker} broker up for that").into());
    }
    match broker.revoke(&request, &lease).await? {
        true => Ok(()),
        false => Err("its broker cannot revoke it".into()),
    }
}
