//! Credential brokers, and the receipts of their leases. It may use the core, runtime, service and leftovers crates.
//!
//! A policy's `source` names one of these, set up from the usual variables of its provider. To set
//! one up in code instead, give it to `SandboxBuilder::broker`.
//!
//! ```
//! assert!(cofferdam_credentials::built_in("env").is_ok());
//! assert!(cofferdam_credentials::built_in("keychain").is_err());
//! ```
#![forbid(unsafe_code)]

#[cfg(feature = "providers")]
mod api;
#[cfg(feature = "aws")]
mod aws;
#[cfg(feature = "providers")]
mod github;
#[cfg(feature = "providers")]
mod kubernetes;
mod local;
#[cfg(feature = "providers")]
mod oauth2;
#[cfg(any(target_os = "linux", target_os = "macos"))]
#[doc(hidden)]
pub mod receipts;
#[cfg(feature = "providers")]
mod subscription;
#[cfg(feature = "providers")]
mod vault;

use std::sync::Arc;

#[cfg(feature = "aws")]
pub use aws::AwsBroker;
use cofferdam_core::{CredentialBroker, Error, Result};
use local::Local;
#[cfg(feature = "providers")]
pub use {
    github::GitHubAppBroker, kubernetes::KubernetesBroker, oauth2::OAuth2Broker,
    subscription::has_subscription, vault::VaultBroker,
};

const PROVIDERS: [&str; 6] = ["vault", "aws", "github-app", "kubernetes", "oauth2", "subscription"];

/// The broker that a source of this name means, unless the application has its own.
pub fn built_in(name: &str) -> Result<Arc<dyn CredentialBroker>> {
    Ok(match name {
        "env" => Arc::new(Local::Env),
        "file" => Arc::new(Local::File),
        "command" => Arc::new(Local::Command),
        #[cfg(feature = "providers")]
        "vault" => Arc::new(VaultBroker::from_env()?),
        #[cfg(feature = "aws")]
        "aws" => Arc::new(AwsBroker::from_env()?),
        #[cfg(feature = "providers")]
        "github-app" => Arc::new(GitHubAppBroker::from_env()?),
        #[cfg(feature = "providers")]
        "kubernetes" => kubernetes::from_env()?,
        #[cfg(feature = "providers")]
        "oauth2" => Arc::new(oauth2::FromScope),
        #[cfg(feature = "providers")]
        "subscription" => Arc::new(subscription::Subscription),
        _ if PROVIDERS.contains(&name) => {
            let feature = if name == "aws" { "aws" } else { "providers" };
            return Err(Error::Unavailable {
                reason: format!("this build has no {name} broker"),
                fix: format!("turn on cofferdam's \"{feature}\" feature"),
            });
        }
        // The name is not quoted: it may be a secret that was pasted in as the source.
        _ => {
            let known = PROVIDERS.join(", ");
            let reason = format!(
                "it must start with env, file, command, {known} or a broker of the application's, and a colon"
            );
            return Err(Error::invalid("source of a credential", reason));
        }
    })
}
