//! Many agents under one cap.

use std::cell::Cell;
use std::sync::Mutex;
use std::time::Duration;

use cofferdam::{ByteSize, Capacity, Limits, Restriction, SandboxBuilder, Workspace};
use futures_util::FutureExt;
use futures_util::future::join_all;

use crate::support::assert_has;

/// Without a cgroup, a fraction of a CPU is counted but cannot be enforced.
fn builder() -> SandboxBuilder {
    crate::support::builder().waive(Restriction::Cpu)
}

#[tokio::test]
async fn each_cap_makes_a_create_wait_until_room_is_given_back() {
    let caps = [
        Capacity::new(2),
        Capacity::new(9).with_cpus(1.2),
        Capacity::new(9).with_memory(ByteSize::mib(600)),
    ];
    for capacity in caps {
        let limits = Limits::new().with_cpus(0.5).with_memory(ByteSize::mib(256));
        let builder = builder().limits(limits).capacity(capacity.clone());
        builder.clone().workspace(Workspace::copy_on_write("/absent")).create().await.unwrap_err();
        let first = builder.create().await.unwrap();
        let second = builder.create().await.unwrap();
        let mut third = Box::pin(builder.create());
        assert!((&mut third).now_or_never().is_none() && builder.create().now_or_never().is_none());
        assert_eq!(capacity.in_use(), 2);
        first.destroy().await.unwrap();
        assert_eq!(capacity.in_use(), 1);
        drop((third.await.unwrap(), second));
        assert_eq!(capacity.in_use(), 0);
    }
}

#[tokio::test]
async fn a_sandbox_that_can_never_fit_is_refused_at_once() {
    for (capacity, what) in [
        (Capacity::new(0), "sandboxes"),
        (Capacity::new(1).with_cpus(f64::NAN), "CPUs"),
        (Capacity::new(1).with_memory(ByteSize::mib(1)), "memory"),
    ] {
        assert_has(&builder().capacity(capacity).create().await.unwrap_err().to_string(), what);
    }
}

#[tokio::test]
async fn agents_take_turns_and_a_large_sandbox_is_not_overtaken() {
    let capacity = Capacity::new(9).with_cpus(2.0);
    let builder = builder().capacity(capacity.clone());
    let order = Mutex::new(vec![]);
    let started = Cell::new(0);
    let work = async |(agent, cpus): (&'static str, f64)| {
        let builder = builder.clone().agent(agent).limits(Limits::new().with_cpus(cpus));
        let sandbox = builder.create().await.unwrap();
        order.lock().unwrap().push(agent);
        started.update(|count| count + 1);
        // A slow start must not look like a late turn, so room is given back only once all that were let in have started.
        while started.get() < capacity.in_use() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        started.update(|count| count - 1);
        sandbox.destroy().await.unwrap();
    };
    let busy = ("busy", 1.5);
    join_all([busy, busy, busy, busy, ("large", 2.0), ("small", 0.5)].map(work)).await;
    let order = order.into_inner().unwrap();
    assert_eq!(order[..3], ["busy", "busy", "large"]);
    assert!(order[3..5].contains(&"small"), "{order:?}");
}
