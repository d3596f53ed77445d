//! The leases of an application's own broker, after the application has gone without a word.

use std::sync::{Arc, Mutex};

use cofferdam::credentials::revoke_abandoned;
use cofferdam::{
    BoxError, CredentialBroker, ExposeSecret, Lease, LeaseRequest, Rules, async_trait,
};

use crate::support::{assert_has, builder, run, run_again};

#[derive(Default)]
struct Lender {
    place: &'static str,
    revoked: Mutex<Vec<String>>,
}

#[async_trait]
impl CredentialBroker for Lender {
    async fn issue(&self, _: &LeaseRequest) -> Result<Lease, BoxError> {
        Ok(Lease::new("HUSH-HUSH"))
    }

    async fn revoke(&self, request: &LeaseRequest, lease: &Lease) -> Result<bool, BoxError> {
        let task = request.identity.task();
        let secret = lease.secret.expose_secret();
        self.revoked.lock().unwrap().push(format!("{task} {} {secret}", request.target));
        Ok(true)
    }

    fn revocable_at(&self, _: &LeaseRequest, _: &Lease) -> Option<String> {
        Some(self.place.into())
    }
}

#[test]
fn an_abandoned_lease_is_revoked_once_and_only_by_its_own_provider() {
    let runtime = tempfile::tempdir_in("/dev/shm").unwrap();
    for step in ["network::receipts::abandon", "network::receipts::collect"] {
        run_again(step, &[], [("XDG_RUNTIME_DIR", runtime.path())]);
    }
    assert_eq!(runtime.path().read_dir().unwrap().count(), 0);
}

#[test]
#[ignore = "the test above runs it, as an owner of its own"]
fn abandon() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let policy = "credentials.db = { source = 'own:reader', attach = 'expose', env = 'KEY' }";
    let builder = builder().task("task-7").policy(Rules::from_toml(policy).unwrap());
    let sandbox = runtime.block_on(builder.broker("own", Lender::default()).create()).unwrap();
    runtime.block_on(run(&*sandbox, "test $KEY = HUSH-HUSH"));
    std::mem::forget((sandbox, runtime));
}

#[tokio::test]
#[ignore = "the test above runs it, once the owner has gone"]
async fn collect() {
    let [other, own] =
        ["elsewhere", ""].map(|place| Arc::new(Lender { place, ..Lender::default() }));
    assert_has(&format!("{:?}", revoke_abandoned(&[]).await), "the application's own broker");
    assert_has(
        &format!("{:?}", revoke_abandoned(&[("own", other.clone())]).await),
        "set the own broker up",
    );
    for _ in 0..2 {
        revoke_abandoned(&[("own", own.clone())]).await;
    }
    assert_eq!(*own.revoked.lock().unwrap(), ["task-7 reader HUSH-HUSH"]);
    assert!(other.revoked.lock().unwrap().is_empty());
}
