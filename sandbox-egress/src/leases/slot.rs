//! One credential, and its leases that are out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use cofferdam_runtime::backend::{Approved, Spec};
use cofferdam_runtime::network::Endpoint;
use cofferdam_runtime::{
    Action, Attach, BoxError, Credential, CredentialBroker, Error, ExposeSecret, Gate, Lease,
    LeaseRequest, Result, async_trait,
};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub(super) const KEY_ID_PLACEHOLDER: &str = "AKIACOFFERDAMSANDBOX";
/// How many leases that were given back are still searched for in responses.
const MOST_RETIRED_LEASES: usize = 6;

pub(crate) struct Slot {
    pub(crate) credential: Credential,
    pub(crate) revoked: CancellationToken,
    pub(super) placeholder: String,
    pub(super) is_of_index: bool,
    pub(super) broker: Arc<dyn CredentialBroker>,
    gate: Gate,
    /// This lock is held while the broker is at work. It also remembers the approval of the first
    /// use.
    pub(super) turn: Arc<tokio::sync::Mutex<Option<Approved>>>,
    /// The last is the current one.
    pub(super) issued_leases: Mutex<Vec<IssuedLease>>,
    pub(super) is_kept_fresh: AtomicBool,
    retired: Mutex<VecDeque<u64>>,
}

#[derive(Clone)]
pub(super) struct IssuedLease {
    pub(super) number: u64,
    pub(super) lease: Arc<Lease>,
    pub(super) ends: Instant,
    pub(super) is_due: Instant,
}

impl IssuedLease {
    /// A lease is used for no longer than the policy says, whatever its provider allows.
    pub(super) fn new(number: u64, lease: Lease, ttl: Duration) -> Self {
        let left =
            lease.expires.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default());
        let life = left.unwrap_or(ttl).min(ttl);
        let now = Instant::now();
        Self {
            number,
            lease: Arc::new(lease),
            ends: now + life,
            is_due: now + (life * 2 / 3).max(Duration::from_millis(500)),
        }
    }
}

struct FixedLease(Lease);

#[async_trait]
impl CredentialBroker for FixedLease {
    async fn issue(&self, _request: &LeaseRequest) -> Result<Lease, BoxError> {
        Ok(self.0.clone())
    }
}

impl Slot {
    pub(super) fn new(
        spec: &Spec,
        mut credential: Credential,
        broker: Arc<dyn CredentialBroker>,
    ) -> Result<Self> {
        if credential.attach == Attach::Auto && credential.broker_and_target().0 == "aws" {
            credential.attach = Attach::SigV4;
        }
        if credential.attach == Attach::SigV4 && cfg!(not(feature = "aws")) {
            let reason = "this build cannot sign for AWS".into();
            let fix = "turn on cofferdam's \"aws\" feature".into();
            return Err(Error::Unavailable { reason, fix });
        }
        let mut random = [0; 15];
        getrandom::fill(&mut random).map_err(|error| Error::Other(error.to_string().into()))?;
        Ok(Self {
            placeholder: format!("cofferdam_{}", hex::encode(random)),
            gate: spec.gate().clone(),
            credential,
            broker,
            revoked: CancellationToken::new(),
            is_of_index: false,
            turn: Arc::default(),
            issued_leases: Mutex::default(),
            is_kept_fresh: false.into(),
            retired: Mutex::default(),
        })
    }

    pub(super) fn of_index(spec: &Spec, credential: Credential, login: Lease) -> Result<Self> {
        Ok(Self { is_of_index: true, ..Self::new(spec, credential, Arc::new(FixedLease(login)))? })
    }

    pub(super) fn request(&self) -> LeaseRequest {
        LeaseRequest::new(self.gate.identity().clone(), &self.credential)
    }

    pub(super) fn action(&self) -> Action {
        Action::Credential(self.credential.name.clone())
    }

    pub(crate) fn signs(&self) -> bool {
        self.credential.attach == Attach::SigV4
    }

    pub(super) fn goes_to(&self, endpoint: &Endpoint) -> bool {
        self.credential.attach != Attach::Expose
            && self
                .credential
                .hosts
                .iter()
                .any(|hosts| hosts.matches(&endpoint.host, endpoint.port))
    }

    pub(super) fn user<'a>(&'a self, lease: &'a Lease) -> Option<&'a str> {
        lease.user.as_deref().or(self.credential.user.as_deref())
    }

    pub(super) fn placeholder_variables(&self) -> Vec<(String, String)> {
        let own =
            self.credential.env.as_deref().filter(|_| self.credential.attach != Attach::Expose);
        let for_aws = [
            ("AWS_ACCESS_KEY_ID", KEY_ID_PLACEHOLDER),
            ("AWS_SECRET_ACCESS_KEY", &self.placeholder),
        ];
        let all = own
            .map(|name| (name, &*self.placeholder))
            .into_iter()
            .chain(for_aws.into_iter().filter(|_| self.signs()));
        all.map(|(name, value)| (name.into(), value.into())).collect()
    }

    pub(super) fn latest(&self) -> Option<IssuedLease> {
        self.issued_leases.lock().last().cloned()
    }

    pub(super) fn usable(&self) -> Option<Arc<Lease>> {
        self.latest()
            .filter(|issued| issued.ends > Instant::now() && !self.revoked.is_cancelled())
            .map(|issued| issued.lease)
    }

    /// Returns the lease that this one merely continues, and one that is now to be given back.
    pub(super) fn replace(
        &self,
        issued: IssuedLease,
        is_renewal: bool,
    ) -> (Option<IssuedLease>, Option<IssuedLease>) {
        let mut issued_leases = self.issued_leases.lock();
        let is_same = |old: &IssuedLease| {
            old.lease.secret.expose_secret() == issued.lease.secret.expose_secret()
        };
        let continued = issued_leases
            .pop_if(|last| is_renewal || (is_same(last) && last.lease.id == issued.lease.id))
            .filter(is_same);
        issued_leases.push(issued);
        (continued, (issued_leases.len() > 2).then(|| issued_leases.remove(0)))
    }

    /// Returns the number of a lease that is now too old to be searched for.
    pub(super) fn retire(&self, number: u64) -> Option<u64> {
        let mut retired = self.retired.lock();
        retired.push_back(number);
        (retired.len() > MOST_RETIRED_LEASES).then(|| retired.pop_front())?
    }
}
