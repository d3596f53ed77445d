//! Pulls an image, with the login that Docker's configuration has for its registry.

use std::collections::HashMap;
use std::time::Duration;

use bollard::auth::DockerCredentials;
use bollard::query_parameters::CreateImageOptionsBuilder;
use cofferdam_core::{ByteSize, Error, Result};
use cofferdam_image::ARCHITECTURE;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use encoding_rs::UTF_8;
use futures_util::StreamExt;

use crate::Progress;
use crate::engine::{Engine, config_directory};
use crate::options::Options;

const LONGEST_SILENCE: Duration = Duration::from_secs(300);

/// The registry that a name begins with, if any; its repository; and its tag or digest.
fn parts(name: &str) -> (Option<&str>, &str, &str) {
    let tagged = || name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    // With no tag, the engine would pull all of them.
    let (repository, tag) = name.split_once('@').or_else(tagged).unwrap_or((name, "latest"));
    let registry = name
        .split_once('/')
        .map(|(first, _)| first)
        .filter(|first| first.contains(['.', ':']) || *first == "localhost");
    (registry, repository, tag)
}

/// This may run a credential helper, so it blocks.
fn login(server: String) -> Result<Option<DockerCredentials>> {
    let Ok(config) = std::fs::read(config_directory().join("config.json")) else {
        return Ok(None);
    };
    let known =
        DockerCredentials { serveraddress: Some(server.clone()), ..DockerCredentials::default() };
    match docker_credential::get_credential_from_reader(UTF_8.decode(&config).0.as_bytes(), &server)
    {
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            Ok(Some(DockerCredentials { username: Some(user), password: Some(password), ..known }))
        }
        Ok(DockerCredential::IdentityToken(token)) => {
            Ok(Some(DockerCredentials { identitytoken: Some(token), ..known }))
        }
        Err(CredentialRetrievalError::CredentialDecodingError) => Err(Error::Unavailable {
            reason: format!("Docker's login for {server} is damaged"),
            fix: "run \"docker login\" again".into(),
        }),
        // A helper also fails when it has nothing for this registry, whose images may be public.
        Err(_) => Ok(None),
    }
}

pub(super) async fn pull(options: &Options, engine: &Engine, name: &str) -> Result<()> {
    let (registry, repository, tag) = parts(name);
    // The default registry's login is filed under the address that the engine knows it by.
    let default = engine.info.index_server_address.clone().unwrap_or_default();
    let is_default = |registry: &&str| {
        default
            .split('/')
            .nth(2)
            .is_some_and(|host| host == *registry || host.strip_prefix("index.") == Some(registry))
    };
    let server =
        registry.filter(|registry| !is_default(registry)).map_or(default.clone(), String::from);
    let credentials = tokio::task::spawn_blocking(|| login(server))
        .await
        .map_err(|error| Error::Other(error.into()))??;

    let request = CreateImageOptionsBuilder::new()
        .from_image(repository)
        .tag(tag)
        .platform(&format!("linux/{ARCHITECTURE}"))
        .build();
    let mut reports = std::pin::pin!(engine.api.create_image(Some(request), None, credentials));
    let mut layers = HashMap::new();
    let failed = |cause: String| Error::Unavailable {
        reason: format!("{cause} ({name})"),
        fix: "check the image's name, and \"docker login\"".into(),
    };
    options.report(Progress::Pulling { done: ByteSize::bytes(0), total: ByteSize::bytes(0) });
    while let Some(report) = tokio::time::timeout(LONGEST_SILENCE, reports.next())
        .await
        .map_err(|_| failed("the pull has stalled".into()))?
    {
        let report = report.map_err(|error| match engine.failed("pull the image")(error) {
            Error::Other(cause) => failed(cause.to_string()),
            other => other,
        })?;
        let sizes = report.progress_detail.and_then(|detail| detail.current.zip(detail.total));
        let Some((done, total)) =
            sizes.map(|(done, total)| (done.max(0) as u64, total.max(0) as u64))
        else {
            continue;
        };
        // What is being unpacked has all arrived.
        layers.insert(
            report.id,
            (if report.status.as_deref() == Some("Downloading") { done } else { total }, total),
        );
        let (done, total) = layers.values().fold((0u64, 0u64), |sum, layer| {
            (sum.0.saturating_add(layer.0), sum.1.saturating_add(layer.1))
        });
        options.report(Progress::Pulling {
            done: ByteSize::bytes(done),
            total: ByteSize::bytes(total),
        });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_port_is_no_tag_and_an_account_no_registry() {
        assert_eq!(super::parts("acme/web"), (None, "acme/web", "latest"));
        assert_eq!(
            super::parts("localhost:5000/web"),
            (Some("localhost:5000"), "localhost:5000/web", "latest")
        );
        assert_eq!(
            super::parts("r.test/web:1@sha256:ab"),
            (Some("r.test"), "r.test/web:1", "sha256:ab")
        );
    }
}
