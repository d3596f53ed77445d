//! Secrets that the host already has. Nothing can revoke them.

use std::process::Stdio;

use cofferdam_core::{BoxError, CredentialBroker, Lease, LeaseRequest, SecretString, async_trait};
use encoding_rs::UTF_8;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;

const LARGEST_SECRET: u64 = 64 << 10;

pub(crate) enum Local {
    Env,
    File,
    Command,
}

#[async_trait]
impl CredentialBroker for Local {
    async fn issue(&self, request: &LeaseRequest) -> Result<Lease, BoxError> {
        let target = &request.target;
        let secret = match self {
            Self::Env => variable(target),
            Self::File => file(target).await,
            Self::Command => output(Command::new("sh").args(["-c", target])).await,
        };
        secret.map(Lease::new)
    }
}

pub(crate) fn variable(name: &str) -> Result<SecretString, BoxError> {
    let value = std::env::var_os(name)
        .ok_or_else(|| format!("the variable {name} is not set on the host"))?;
    clean(value.as_encoded_bytes()).map_err(|cause| format!("the variable {name} {cause}").into())
}

pub(crate) async fn file(path: &str) -> Result<SecretString, BoxError> {
    let bytes = async { read(tokio::fs::File::open(path).await?).await };
    let bytes = bytes.await.map_err(|error| format!("cannot read {path}: {error}"))?;
    clean(&bytes).map_err(|cause| format!("{path} {cause}").into())
}

/// The command runs in `/`, so that no file of a workspace can steer it. Its errors go to the
/// host's stderr.
pub(crate) async fn output(command: &mut Command) -> Result<SecretString, BoxError> {
    let command = command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::piped());
    let mut child = command
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| format!("cannot start its command: {error}"))?;
    let bytes = read(child.stdout.take().ok_or("its command has no output")?).await?;
    match child.wait().await? {
        status if status.success() || bytes.len() as u64 > LARGEST_SECRET => {
            clean(&bytes).map_err(|cause| format!("the output of its command {cause}").into())
        }
        status => Err(format!("its command failed ({status})").into()),
    }
}

async fn read(source: impl AsyncRead + Unpin) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(LARGEST_SECRET + 1).read_to_end(&mut bytes).await.map(|_| bytes)
}

/// What an editor adds is no part of the secret.
fn clean(bytes: &[u8]) -> Result<SecretString, &'static str> {
    let (text, is_malformed) = UTF_8.decode_with_bom_removal(bytes);
    match text.trim() {
        _ if bytes.len() as u64 > LARGEST_SECRET => Err("exceeds 64 KiB"),
        _ if is_malformed || text.contains('\0') => Err("is not text in UTF-8"),
        "" => Err("is empty"),
        secret => Ok(secret.into()),
    }
}

#[cfg(test)]
mod tests {
    use cofferdam_core::{Credential, ExposeSecret, Identity};

    use super::*;

    async fn issue(source: &str) -> Result<String, String> {
        let credential = Credential::new("test", source);
        let request = LeaseRequest::new(Identity::new("agent", "task").unwrap(), &credential);
        let lease =
            crate::built_in(credential.broker_and_target().0).unwrap().issue(&request).await;
        lease.map(|lease| lease.secret.expose_secret().into()).map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn a_secret_is_read_without_what_an_editor_adds() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for content in ["hush", "hush\n", "\u{feff}hush\r\n"] {
            std::fs::write(&file, content).unwrap();
            assert_eq!(issue(&format!("file:{}", file.path().display())).await.unwrap(), "hush");
        }
        assert_eq!(issue("command:echo hush").await.unwrap(), "hush");
        assert_eq!(issue("env:CARGO_PKG_NAME").await.unwrap(), "cofferdam-credentials");
    }

    #[tokio::test]
    async fn a_source_that_fails_says_why_and_shows_no_secret() {
        for (source, cause) in [
            ("env:COFFERDAM_UNSET", "is not set"),
            ("env:", "is not set"),
            ("file:/dev/null", "is empty"),
            ("file:/dev/zero", "exceeds 64 KiB"),
            ("file:/", "cannot read /"),
            ("command:echo hush; exit 3", "exit status: 3"),
            ("command:yes hush", "exceeds 64 KiB"),
            (r"command:printf '\377\376h\0'", "UTF-8"),
        ] {
            let error = issue(source).await.unwrap_err();
            assert!(error.contains(cause) && !error.contains("hush"), "{error}");
        }
    }
}
