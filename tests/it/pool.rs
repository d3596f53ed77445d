//! The pool, and the choice of a backend.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use cofferdam::audit::MemorySink;
use cofferdam::backend::Spec;
use cofferdam::{
    AutoBackend, Backend, Capacity, Error, Limits, Pool, ProcessBackend, Result, Rules, Sandbox,
    SandboxBuilder, Tier, Verdict, Workspace, async_trait,
};

use crate::support::{assert_has, builder, eventually, run};

/// The process backend, counted, and with a switch.
#[derive(Default)]
struct Fickle {
    is_down: AtomicBool,
    made: AtomicUsize,
}

#[async_trait]
impl Backend for Fickle {
    fn name(&self) -> &str {
        "fickle"
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        if self.is_down.load(Relaxed) {
            return Err(Error::Unavailable { reason: "it is down".into(), fix: "wait".into() });
        }
        self.made.fetch_add(1, Relaxed);
        ProcessBackend::new().create(spec).await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pool_is_bounded_refills_and_hands_each_sandbox_out_once() {
    let backend = Arc::new(Fickle::default());
    let log = Arc::new(MemorySink::new());
    let pool = Pool::new(SandboxBuilder::new(backend.clone()).audit(log.clone()), 3).unwrap();
    eventually("it is full", || pool.ready() == 3).await;
    let taken =
        futures_util::future::join_all((0..8).map(|number| pool.take(format!("task-{number}"))))
            .await;
    let mut ids = HashSet::new();
    for (number, sandbox) in taken.into_iter().map(Result::unwrap).enumerate() {
        assert_eq!(run(&*sandbox, "ls; touch used").await, "");
        let task = format!("task-{number}");
        assert!(ids.insert(sandbox.id()) && sandbox.identity().task() == task);
        assert!(log.records().iter().any(|it| it.event == "command"
            && it.task_id == task
            && it.sandbox == sandbox.id().to_string()));
        sandbox.destroy().await.unwrap();
    }
    eventually("it is full again", || pool.ready() == 3).await;
    assert!(pool.take("").await.is_err() && Pool::new(builder(), 0).is_err());
    pool.close().await.unwrap();
    let ended = log
        .records()
        .iter()
        .filter(|it| it.event == "sandbox" && it.result == cofferdam::Outcome::Success)
        .count();
    assert_eq!((backend.made.load(Relaxed), ended), (11, 11));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pool_shows_its_backends_error_and_recovers() {
    let backend = Arc::new(Fickle { is_down: true.into(), ..Fickle::default() });
    let pool = Pool::new(SandboxBuilder::new(backend.clone()), 1).unwrap();
    assert_has(&pool.take("task").await.unwrap_err().to_string(), "it is down");
    backend.is_down.store(false, Relaxed);
    eventually("it is full", || pool.ready() == 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn waiting_in_a_pool_takes_nothing_from_the_lifetime() {
    let backend = Arc::new(Fickle::default());
    let lifetime = Duration::from_secs(6);
    let pool = Pool::new(
        SandboxBuilder::new(backend.clone()).limits(Limits::new().with_lifetime(lifetime)),
        1,
    )
    .unwrap();
    eventually("the first is replaced", || backend.made.load(Relaxed) == 2 && pool.ready() == 1)
        .await;
    tokio::time::sleep(Duration::from_millis(2500)).await;
    let began = std::time::Instant::now();
    let sandbox = pool.take("task").await.unwrap();
    assert!(
        crate::support::shell(&*sandbox, "sleep 99").await.timed_out()
            && began.elapsed() >= lifetime
    );
}

#[tokio::test]
async fn auto_takes_the_first_backend_that_works_and_says_why() {
    let first = Arc::new(Fickle::default());
    let auto = SandboxBuilder::new(AutoBackend::new(first.clone()).or(ProcessBackend::new()));
    let sandbox = auto.create().await.unwrap();
    assert_eq!(
        (sandbox.backend(), &*sandbox.notes()[0]),
        ("fickle", "the fickle backend was picked, because it is the first choice")
    );
    assert!(matches!(
        auto.clone().workspace(Workspace::copy_on_write("/absent")).create().await,
        Err(Error::Workspace { .. })
    ));
    first.is_down.store(true, Relaxed);
    assert_has(
        &auto.create().await.unwrap().notes()[0],
        "process backend was picked, because fickle does not work here (it is down; wait)",
    );
    assert!(matches!(
        SandboxBuilder::new(AutoBackend::new(first)).create().await,
        Err(Error::Unavailable { .. })
    ));
}

#[tokio::test]
async fn a_pool_does_not_wait_for_the_room_that_its_own_sandbox_holds() {
    let pool = Pool::new(builder().capacity(Capacity::new(1)), 1).unwrap();
    for round in 0..4 {
        let taken = tokio::time::timeout(Duration::from_secs(60), pool.take("task")).await;
        let sandbox = taken.unwrap_or_else(|_| panic!("round {round} waits")).unwrap();
        run(&*sandbox, "true").await;
        sandbox.destroy().await.unwrap();
    }
}

/// Gets as far as the Landlock tier does before it finds that it cannot work.
struct FailsLate;

#[async_trait]
impl Backend for FailsLate {
    fn name(&self) -> &str {
        "late"
    }

    async fn create(&self, spec: &Spec) -> Result<Box<dyn Sandbox>> {
        ProcessBackend::new().tier(Tier::Landlock).create(spec).await?.destroy().await?;
        Err(Error::Unavailable { reason: "it is down".into(), fix: "wait".into() })
    }
}

#[tokio::test]
async fn a_backend_that_failed_leaves_no_trace_in_the_gate() {
    let rules = Rules::builder().file(Verdict::Deny, "read private").build().unwrap();
    let auto = AutoBackend::new(FailsLate).or(ProcessBackend::new());
    let sandbox = SandboxBuilder::new(auto).policy(rules).create().await.unwrap();
    run(&*sandbox, "touch private public; ln -s private a; ln -s public b").await;
    assert!(matches!(sandbox.read("a").await, Err(Error::Denied(_))));
    sandbox.read("b").await.unwrap();
}
