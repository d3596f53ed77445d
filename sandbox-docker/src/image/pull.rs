//! Pulls an image, with the login that Docker's configuration has for its registry.

use cofferdam_workspace::blocking::run_blocking;
use std::collections::HashMap;
use std::time::Duration;

use bollard::auth::DockerCredentials;
use bollard::query_parameters::CreateImageOptionsBuilder;
use cofferdam_image::login::{self, DockerCredential};
use cofferdam_runtime::{Error, Result};
use futures_util::StreamExt;

use crate::engine::Engine;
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

fn for_the_engine(found: Option<DockerCredential>, server: String) -> Option<DockerCredentials> {
    let known = DockerCredentials { serveraddress: Some(server), ..DockerCredentials::default() };
    found.map(|found| match found {
        DockerCredential::UsernamePassword(user, password) => {
            DockerCredentials { username: Some(user), password: Some(password), ..known }
        }
        DockerCredential::IdentityToken(token) => {
            DockerCredentials { identitytoken: Some(token), ..known }
        }
    })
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
    let wanted = server.clone();
    let login::Login { credential, trouble } = run_blocking(move || login::find(&wanted)).await?;
    let credentials = for_the_engine(credential, server);

    let request = CreateImageOptionsBuilder::new()
        .from_image(repository)
        .tag(tag)
        .platform(&format!("linux/{}", engine.guest()?.architecture()))
        .build();
    let mut reports = std::pin::pin!(engine.api.create_image(Some(request), None, credentials));
    let mut layers = HashMap::new();
    let failed = |cause: String| {
        let fix = "check the image's name, and \"docker login\"".into();
        login::explain(
            Error::Unavailable { reason: format!("{cause} ({name})"), fix },
            trouble.as_deref(),
        )
    };
    options.observer.pulling(0, 0);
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
        options.observer.pulling(done, total);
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
