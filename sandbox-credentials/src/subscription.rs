//! The login that Claude Code or Codex keeps on the host for a subscription.
//!
//! A refresh token works only once. So a renewal takes the locks that the program itself takes, and writes the
//! new tokens into the program's own file, where it looks before it renews them itself.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use cofferdam_core::{BoxError, CredentialBroker, Lease, LeaseRequest, async_trait, settings};
use cofferdam_leftovers::{Readers, write_whole};
use reqwest::Method;
use serde_json::{Value, json};

use crate::api::{Api, field, in_seconds, send_json, setting};

/// A token with less time left is renewed.
const MARGIN: Duration = Duration::from_secs(5 * 60);
/// Claude Code takes a lock that is older for a dead process's.
const STALE_LOCK: Duration = Duration::from_secs(60);
const LOCK_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
enum Program {
    Claude,
    Codex,
}

impl Program {
    fn named(name: &str) -> Option<Self> {
        match name {
            "claude" => Some(Self::Claude),
            "codex" => Some(Self::Codex),
            _ => None,
        }
    }

    fn directory(self) -> PathBuf {
        let (variable, usual) = match self {
            Self::Claude => ("CLAUDE_CONFIG_DIR", ".claude"),
            Self::Codex => ("CODEX_HOME", ".codex"),
        };
        setting(variable)
            .map_or_else(|| std::env::home_dir().unwrap_or_default().join(usual), Into::into)
    }

    fn file(self) -> PathBuf {
        self.directory().join(match self {
            Self::Claude => ".credentials.json",
            Self::Codex => "auth.json",
        })
    }

    /// Where its file has the access token and the refresh token.
    fn pointers(self) -> [&'static str; 2] {
        match self {
            Self::Claude => ["/claudeAiOauth/accessToken", "/claudeAiOauth/refreshToken"],
            Self::Codex => ["/tokens/access_token", "/tokens/refresh_token"],
        }
    }

    /// The address at which tokens are renewed, and the program's public id there.
    fn client(self) -> (&'static str, &'static str) {
        match self {
            Self::Claude => (
                "https://platform.claude.com/v1/oauth/token",
                "9d1c250a-e61b-44d9-88ed-5944d1962f5e",
            ),
            Self::Codex => ("https://auth.openai.com/oauth/token", "app_EMoamEEZ73f0CkXaXp7hrann"),
        }
    }

    /// Codex takes no lock, so its one keeps only our own processes apart.
    fn locks(self) -> Vec<PathBuf> {
        let directory = self.directory();
        let mut locks = vec![directory.join(".oauth_refresh.lock")];
        if let (Self::Claude, Ok(real)) = (self, directory.canonicalize()) {
            let mut beside = real.into_os_string();
            beside.push(".lock");
            locks.push(beside.into());
        }
        locks
    }

    fn read(self) -> Result<Value, BoxError> {
        let file = self.file();
        let login = serde_json::from_str(&settings::read("login", &file)?).unwrap_or(Value::Null);
        if field(&login, self.pointers()[0]).is_err() {
            return Err(format!(
                "{} holds no subscription; log in again with its own program",
                file.display()
            )
            .into());
        }
        Ok(login)
    }

    fn expiry(self, login: &Value) -> Option<SystemTime> {
        let since_epoch = match self {
            Self::Claude => Duration::from_millis(login["claudeAiOauth"]["expiresAt"].as_u64()?),
            Self::Codex => {
                let claims = field(login, self.pointers()[0]).ok()?.split('.').nth(1)?;
                let claims: Value =
                    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
                Duration::from_secs(claims["exp"].as_u64()?)
            }
        };
        UNIX_EPOCH.checked_add(since_epoch)
    }

    fn is_due(self, login: &Value) -> bool {
        self.expiry(login).is_some_and(|end| end < SystemTime::now() + MARGIN)
    }

    /// Puts the provider's answer where the program expects it, and leaves all else.
    fn take_in(self, login: &mut Value, answer: &Value) {
        match self {
            Self::Claude => {
                let tokens = &mut login["claudeAiOauth"];
                for (own, sent) in
                    [("accessToken", "access_token"), ("refreshToken", "refresh_token")]
                {
                    if answer[sent].is_string() {
                        tokens[own] = answer[sent].clone();
                    }
                }
                let end = in_seconds(answer["expires_in"].as_u64())
                    .and_then(|end| end.duration_since(UNIX_EPOCH).ok());
                tokens["expiresAt"] = json!(end.map(|end| end.as_millis() as u64));
            }
            Self::Codex => {
                for key in ["id_token", "access_token", "refresh_token"] {
                    if answer[key].is_string() {
                        login["tokens"][key] = answer[key].clone();
                    }
                }
                login["last_refresh"] =
                    humantime::format_rfc3339_seconds(SystemTime::now()).to_string().into();
            }
        }
    }

    async fn renew(self) -> Result<Value, BoxError> {
        let mut held = Vec::new();
        for path in self.locks() {
            held.push(DirectoryLock::take(path).await?);
        }
        // Whoever held the locks before may have renewed it.
        let mut login = self.read()?;
        if !self.is_due(&login) {
            return Ok(login);
        }
        let (url, client) = self.client();
        let token = field(&login, self.pointers()[1])?;
        let mut body =
            json!({ "grant_type": "refresh_token", "refresh_token": token, "client_id": client });
        if let Some(scopes) = login["claudeAiOauth"]["scopes"].as_array() {
            body["scope"] =
                Vec::from_iter(scopes.iter().filter_map(Value::as_str)).join(" ").into();
        }
        let answer =
            send_json("its provider", Api::new(url, None)?.request(Method::POST, ""), Some(body))
                .await;
        let answer =
            answer.map_err(|error| format!("{error}; log in again with the agent itself"))?;
        field(&answer, "/access_token")?;
        // The file holds other logins too, which may have changed meanwhile.
        login = self.read().unwrap_or(login);
        self.take_in(&mut login, &answer);
        let text = serde_json::to_vec_pretty(&login)?;
        write_whole(&self.file(), Readers::Owner, |mut file| file.write_all(&text))?;
        Ok(login)
    }
}

/// A lock that is held for as long as a directory exists.
struct DirectoryLock(PathBuf);

impl DirectoryLock {
    async fn take(path: PathBuf) -> Result<Self, BoxError> {
        loop {
            match std::fs::create_dir(&path) {
                Ok(()) => return Ok(Self(path)),
                Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                    return Err(format!("cannot make {}: {error}", path.display()).into());
                }
                Err(_) if is_stale(&path) && std::fs::remove_dir(&path).is_ok() => {}
                Err(_) => tokio::time::sleep(LOCK_PAUSE).await,
            }
        }
    }
}

fn is_stale(lock: &Path) -> bool {
    let touched = lock.metadata().and_then(|found| found.modified());
    touched.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > STALE_LOCK))
}

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        // One that stays is taken for stale in a minute.
        std::fs::remove_dir(&self.0).ok();
    }
}

/// Whether the user is logged in to a subscription with this program: `claude` or `codex`.
pub fn has_subscription(program: &str) -> bool {
    Program::named(program).is_some_and(|program| program.read().is_ok())
}

/// `subscription:claude`, `subscription:codex`, or `subscription:codex/account` for the id that goes with that.
pub(crate) struct Subscription;

#[async_trait]
impl CredentialBroker for Subscription {
    async fn issue(&self, request: &LeaseRequest) -> Result<Lease, BoxError> {
        if request.target == "codex/account" {
            return Ok(Lease::new(field(&Program::Codex.read()?, "/tokens/account_id")?));
        }
        let program = Program::named(&request.target)
            .ok_or("a subscription is that of claude or of codex")?;
        let mut login = program.read()?;
        if program.is_due(&login) {
            // Cut off between the answer and the writing, a renewal would log the user out.
            login = tokio::spawn(program.renew()).await??;
        }
        let mut lease = Lease::new(field(&login, program.pointers()[0])?);
        lease.expires = program.expiry(&login);
        Ok(lease)
    }
}
