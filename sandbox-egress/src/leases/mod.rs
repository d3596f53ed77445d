//! The life of a sandbox's credentials: issued on first use, renewed, and revoked.

pub(crate) mod attach;
#[cfg(feature = "aws")]
mod sigv4;
mod slot;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cofferdam_runtime::backend::{Spec, Traffic};
use cofferdam_runtime::network::Endpoint;
use cofferdam_runtime::{
    Action, Attach, BoxError, Credential, CredentialBroker, Error, ExposeSecret, Lease, Outcome,
    Result, SecretString, Verdict,
};
use futures_util::future::join_all;
use serde_json::json;
use slot::IssuedLease;
pub(crate) use slot::Slot;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep_until, timeout};

use crate::scrub::Secrets;

/// How long one call to a broker may take.
const BROKER_TIMEOUT: Duration = Duration::from_secs(40);

/// Finds the broker that a source names.
pub type Brokers = fn(&Spec, &str) -> Result<Arc<dyn CredentialBroker>>;

pub(crate) struct Leases {
    slots: Vec<Arc<Slot>>,
    traffic: Traffic,
    pub(crate) secrets: Secrets,
    last_number: AtomicU64,
}

async fn with_timeout<T>(call: impl Future<Output = Result<T, BoxError>>) -> Result<T, BoxError> {
    timeout(BROKER_TIMEOUT, call)
        .await
        .unwrap_or_else(|_| Err("its broker did not answer in time".into()))
}

impl Leases {
    /// `logins` are those that came with the address of a package index.
    pub(crate) fn new(
        spec: &Spec,
        traffic: &Traffic,
        brokers: Brokers,
        logins: Vec<(Credential, Lease)>,
    ) -> Result<Arc<Self>> {
        let mut slots = Vec::new();
        for credential in &traffic.network().credentials {
            let name = credential.broker_and_target().0;
            slots.push(Slot::new(spec, credential.clone(), brokers(spec, name)?)?);
        }
        for (credential, lease) in logins {
            slots.push(Slot::of_index(spec, credential, lease)?);
        }
        let slots = slots.into_iter().map(Arc::new).collect();
        Ok(Arc::new(Self {
            slots,
            traffic: traffic.clone(),
            secrets: Secrets::default(),
            last_number: 0.into(),
        }))
    }

    pub(crate) fn placeholders(&self) -> impl Iterator<Item = (String, String)> {
        self.slots.iter().flat_map(|slot| slot.placeholder_variables())
    }

    pub(crate) fn placeholder_marks(&self) -> impl Iterator<Item = Vec<u8>> {
        self.slots.iter().map(|slot| slot.placeholder.clone().into())
    }

    /// An index's own login goes with downloads only.
    pub(crate) fn for_endpoint(
        &self,
        endpoint: &Endpoint,
        is_download: bool,
    ) -> impl Iterator<Item = &Arc<Slot>> {
        self.slots
            .iter()
            .filter(move |slot| slot.goes_to(endpoint) && (is_download || !slot.is_of_index))
    }

    pub(crate) fn go_to(&self, endpoint: &Endpoint) -> bool {
        self.for_endpoint(endpoint, true).next().is_some()
    }

    pub(crate) fn exposes(&self) -> bool {
        self.slots.iter().any(|slot| slot.credential.attach == Attach::Expose)
    }

    /// A credential that is revoked or no longer in the policy is left out, so that commands still
    /// run.
    pub(crate) async fn exposed(self: &Arc<Self>) -> Result<Vec<(String, SecretString)>> {
        let mut variables = Vec::new();
        for slot in self.slots.iter().filter(|slot| slot.credential.attach == Attach::Expose) {
            if !slot.revoked.is_cancelled() && self.verdict(slot) != Verdict::Deny {
                let lease = self.current(slot, || ()).await?;
                let credential = &slot.credential;
                variables.extend(credential.env.clone().map(|name| (name, lease.secret.clone())));
                variables
                    .extend(credential.user_env.clone().zip(slot.user(&lease).map(Into::into)));
            }
        }
        Ok(variables)
    }

    fn verdict(&self, slot: &Slot) -> Verdict {
        if slot.is_of_index {
            Verdict::Allow
        } else {
            self.traffic.gate().decide(&slot.action()).verdict()
        }
    }

    /// The lease to use now. What `wait` returns is held while a person may be deciding.
    pub(crate) async fn current<W>(
        self: &Arc<Self>,
        slot: &Arc<Slot>,
        wait: impl FnOnce() -> W,
    ) -> Result<Arc<Lease>> {
        let verdict = self.verdict(slot);
        let action = slot.action();
        if let Some(lease) = slot.usable().filter(|_| verdict != Verdict::Deny) {
            return Ok(lease);
        }
        let _wait = (verdict == Verdict::Ask).then(wait);
        let mut approved = slot.turn.clone().lock_owned().await;
        let permit = match slot.usable() {
            _ if slot.revoked.is_cancelled() => return Err(self.revoked(&action).await),
            Some(lease) if verdict != Verdict::Deny => return Ok(lease),
            _ if slot.is_of_index => None,
            _ => {
                let admitted = slot
                    .revoked
                    .run_until_cancelled(self.traffic.admit(&action, approved.as_ref()))
                    .await;
                let Some(admitted) = admitted else { return Err(self.revoked(&action).await) };
                let (permit, answer) = admitted?;
                *approved = answer;
                Some(permit)
            }
        };
        // The lease is issued in a task of its own, so that it is never lost with the request that
        // caused it.
        let lease = tokio::spawn(self.clone().first_issue(slot.clone(), approved, permit)).await;
        let lease = lease.map_err(Error::other)??;
        if slot.revoked.is_cancelled() { Err(self.revoked(&action).await) } else { Ok(lease) }
    }

    async fn revoked(&self, action: &Action) -> Error {
        self.traffic.refuse(action, "gateway.revoked", "it has been revoked").await
    }

    async fn first_issue<T>(
        self: Arc<Self>,
        slot: Arc<Slot>,
        _turn: OwnedMutexGuard<T>,
        permit: Option<cofferdam_runtime::Permit>,
    ) -> Result<Arc<Lease>> {
        let issued = match with_timeout(slot.broker.issue(&slot.request())).await {
            Ok(lease) => self.keep(&slot, lease, false).await,
            Err(error) => Err(error),
        };
        let (outcome, details) = Self::describe(&slot, &issued);
        match permit {
            Some(permit) => self.traffic.finish(permit, outcome, details).await?,
            None => {
                self.traffic.note("credential", &slot.credential.name, outcome, details).await?
            }
        }
        let failed = |error| {
            Error::Other(
                format!("cannot issue the credential {}: {error}", slot.credential.name).into(),
            )
        };
        let issued = issued.map_err(failed)?;
        if !slot.is_kept_fresh.swap(true, Relaxed) {
            tokio::spawn(self.keep_fresh(slot));
        }
        Ok(issued.lease)
    }

    fn describe(
        slot: &Slot,
        issued: &Result<IssuedLease, BoxError>,
    ) -> (Outcome, serde_json::Value) {
        let broker = slot.credential.broker_and_target().0;
        match issued {
            Ok(issued) => {
                let expires = std::time::SystemTime::now()
                    + issued.ends.saturating_duration_since(Instant::now());
                (
                    Outcome::Success,
                    json!({ "broker": broker, "expires": humantime::format_rfc3339_seconds(expires).to_string() }),
                )
            }
            Err(error) => {
                (Outcome::Failure, json!({ "broker": broker, "error": error.to_string() }))
            }
        }
    }

    /// Makes a lease the current one. The one before it stays, for what is still under way.
    async fn keep(
        &self,
        slot: &Slot,
        lease: Lease,
        is_renewal: bool,
    ) -> Result<IssuedLease, BoxError> {
        let number = self.last_number.fetch_add(1, Relaxed);
        for (secret, replacement) in attach::forms(slot, &lease) {
            self.secrets.add(number, secret.expose_secret(), &replacement);
            self.traffic.redact(&secret);
        }
        let issued = IssuedLease::new(number, lease, slot.credential.ttl);
        let (superseded, retired) = slot.replace(issued.clone(), is_renewal);
        if let Some(old) = superseded {
            self.secrets.forget(old.number);
        }
        if let Some(old) = retired {
            // A failure is recorded, and the old lease then ends when it expires.
            self.give_back(slot, &old).await.ok();
            // A server may still echo it, and its provider may be unable to revoke it.
            if let Some(oldest) = slot.retire(old.number) {
                self.secrets.forget(oldest);
            }
        }
        if issued.ends > Instant::now() {
            Ok(issued)
        } else {
            Err("its broker issued a lease that has expired".into())
        }
    }

    /// Renews at two thirds of a lease's life. After a failure, the next use issues a lease itself.
    async fn keep_fresh(self: Arc<Self>, slot: Arc<Slot>) {
        while let Some(issued) = slot.latest()
            && slot.revoked.run_until_cancelled(sleep_until(issued.is_due)).await.is_some()
        {
            let _turn = slot.turn.lock().await;
            let is_wanted = !slot.revoked.is_cancelled() && self.verdict(&slot) != Verdict::Deny;
            let is_replaced = slot.latest().is_some_and(|latest| latest.number != issued.number);
            if !is_wanted || !(is_replaced || self.renew(&slot, &issued).await) {
                return slot.is_kept_fresh.store(false, Relaxed);
            }
        }
    }

    async fn renew(&self, slot: &Slot, issued: &IssuedLease) -> bool {
        let renewed = match with_timeout(slot.broker.renew(&slot.request(), &issued.lease)).await {
            Ok(Some(lease)) => self.keep(slot, lease, true).await,
            _ => {
                async {
                    self.keep(slot, with_timeout(slot.broker.issue(&slot.request())).await?, false)
                        .await
                }
                .await
            }
        };
        let (outcome, details) = Self::describe(slot, &renewed);
        self.traffic.note("credential.renew", &slot.credential.name, outcome, details).await.is_ok()
            && renewed.is_ok()
    }

    async fn give_back(&self, slot: &Slot, issued: &IssuedLease) -> Result<()> {
        let revoked = if issued.lease.expires.is_some_and(|end| end.elapsed().is_ok()) {
            Ok(true)
        } else {
            with_timeout(slot.broker.revoke(&slot.request(), &issued.lease)).await
        };
        let name = &slot.credential.name;
        let error = revoked.as_ref().err().map(ToString::to_string);
        let outcome = if revoked.is_ok() { Outcome::Success } else { Outcome::Failure };
        let details =
            json!({ "at_provider": revoked.as_ref().is_ok_and(|it| *it), "error": error });
        let recorded = self.traffic.note("credential.revoke", name, outcome, details).await;
        revoked
            .map_err(|error| {
                Error::Other(format!("cannot revoke the credential {name}: {error}").into())
            })
            .and(recorded)
    }

    async fn revoke_slot(&self, slot: &Slot) -> Result<()> {
        slot.revoked.cancel();
        let _turn = slot.turn.lock().await;
        let mut result = Ok(());
        let issued_leases = slot.issued_leases.lock().clone();
        for issued in issued_leases {
            // A lease that could not be revoked stays, to be tried again at the end.
            match self.give_back(slot, &issued).await {
                Ok(()) => slot.issued_leases.lock().retain(|other| other.number != issued.number),
                failed => result = failed,
            }
        }
        result
    }

    pub(crate) async fn revoke(&self, name: &str) -> Result<()> {
        let slot = self.slots.iter().find(|slot| slot.credential.name == name);
        self.revoke_slot(slot.ok_or_else(|| {
            Error::invalid("credential", format!("the sandbox has none named \"{name}\""))
        })?)
        .await
    }

    pub(crate) async fn revoke_all(&self) -> Result<()> {
        let results = join_all(self.slots.iter().map(|slot| self.revoke_slot(slot))).await;
        for slot in &self.slots {
            slot.issued_leases.lock().clear();
        }
        results.into_iter().collect()
    }
}

/// Leases are left only if the runtime shut down first, as when `main` returns with a live sandbox.
impl Drop for Leases {
    fn drop(&mut self) {
        if self.slots.iter().all(|slot| slot.issued_leases.lock().is_empty()) {
            return;
        }
        let revoke = || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .map_err(Error::other)?;
            runtime.block_on(self.revoke_all())
        };
        if let Ok(Err(error)) = std::thread::scope(|scope| scope.spawn(revoke).join()) {
            tracing::warn!(%error, "a lease outlives its sandbox");
        }
    }
}
