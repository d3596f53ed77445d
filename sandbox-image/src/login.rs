//! The logins that Docker's and Podman's configuration have for registries.

use std::path::PathBuf;

use cofferdam_runtime::{Error, Result};
use docker_credential::CredentialRetrievalError;
pub use docker_credential::DockerCredential;
use encoding_rs::UTF_8;
use serde_json::Value;

/// The directory of Docker's configuration.
pub fn config_directory() -> PathBuf {
    let named = std::env::var_os("DOCKER_CONFIG").filter(|value| !value.is_empty());
    named.map_or_else(|| std::env::home_dir().unwrap_or_default().join(".docker"), PathBuf::from)
}

/// What is known of the login for a registry.
#[derive(Debug, Default)]
pub struct Login {
    /// The login, if there is one.
    pub credential: Option<DockerCredential>,
    /// Why there is none. That matters only if the image turns out not to be public.
    pub trouble: Option<String>,
}

fn files() -> Vec<PathBuf> {
    let named =
        |variable| std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
    let settings = cofferdam_runtime::directories::all_configuration();
    let of_podman = [named("XDG_RUNTIME_DIR"), settings]
        .into_iter()
        .flatten()
        .map(|it| it.join("containers/auth.json"));
    [config_directory().join("config.json")]
        .into_iter()
        .chain(named("REGISTRY_AUTH_FILE"))
        .chain(of_podman)
        .collect()
}

/// The login for a registry. This may run a credential helper, so it blocks.
pub fn find(server: &str) -> Result<Login> {
    // Podman files the default registry under its short name.
    let short_name = server.strip_prefix("https://index.").and_then(|rest| rest.split('/').next());
    let mut login = Login::default();
    for file in files() {
        let Ok(content) = std::fs::read(&file) else { continue };
        for name in [server].into_iter().chain(short_name) {
            let cause = match look_up(&content, name) {
                Ok(credential) => return Ok(Login { credential: Some(credential), trouble: None }),
                Err(CredentialRetrievalError::NoCredentialConfigured) => continue,
                Err(CredentialRetrievalError::CredentialDecodingError) => {
                    return Err(Error::Unavailable {
                        reason: format!("Docker's login for {server} is damaged"),
                        fix: "run \"docker login\" again".into(),
                    });
                }
                Err(CredentialRetrievalError::HelperFailure { helper, stdout, stderr }) => {
                    if stdout.contains("credentials not found") {
                        continue;
                    }
                    format!("{helper} has failed: {:.200}", (stdout + &stderr).trim())
                }
                Err(CredentialRetrievalError::HelperCommunicationError) => {
                    format!("the credential helper that {} names cannot be started", file.display())
                }
                Err(error) => format!("{}: {error}", file.display()),
            };
            login.trouble.get_or_insert(cause);
        }
    }
    Ok(login)
}

fn look_up(content: &[u8], server: &str) -> Result<DockerCredential, CredentialRetrievalError> {
    let parsed = serde_json::from_str(&UTF_8.decode(content).0);
    let mut settings: Value = parsed.map_err(|_| CredentialRetrievalError::ConfigReadError)?;
    // Docker leaves empty fields where a helper has the login.
    let entries = settings
        .get_mut("auths")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flat_map(|all| all.values_mut());
    for entry in entries.filter_map(Value::as_object_mut) {
        entry.retain(|_, value| value != "");
    }
    docker_credential::get_credential_from_reader(settings.to_string().as_bytes(), server)
}

/// Adds to the failure of a pull that it was made without a login, and why.
pub fn explain(error: Error, trouble: Option<&str>) -> Error {
    match (error, trouble) {
        (Error::Unavailable { reason, fix }, Some(trouble)) => Error::Unavailable {
            reason: format!("{reason}, and there was no login, because {trouble}"),
            fix,
        },
        (other, _) => other,
    }
}
