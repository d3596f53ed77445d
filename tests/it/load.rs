//! Many sandboxes, and futures that are dropped. `COFFERDAM_LOAD` multiplies the counts.

use std::sync::Arc;
use std::time::Duration;

use cofferdam::{ByteSize, Command, Limits, Workspace};
use futures_util::{StreamExt, stream};

use crate::support::{builder, eventually, on_host, run, run_again};

fn scale() -> usize {
    std::env::var("COFFERDAM_LOAD").map_or(1, |scale| scale.parse().unwrap())
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn resident_kibibytes() -> u64 {
    on_host(
        "/".as_ref(),
        &format!("awk '/RssAnon/ {{ print $2 }}' /proc/{}/status", std::process::id()),
    )
    .trim()
    .parse()
    .unwrap()
}

#[test]
fn many_at_once_and_many_in_sequence_leave_memory_and_descriptors_flat() {
    run_again("load::alone", &["prlimit", "--nofile=4096:"], [("IS_ALONE", "1")]);
}

/// In a process of its own, since it counts the process's descriptors.
#[tokio::test]
#[ignore = "a part of the test above"]
async fn alone() {
    let once = async || {
        let sandbox = builder().create().await.unwrap();
        run(&*sandbox, "true").await;
        sandbox
    };
    once().await.destroy().await.unwrap();
    let baseline = descriptors();
    let live =
        stream::iter(0..10 * scale()).map(|_| once()).buffer_unordered(8).collect::<Vec<_>>().await;
    println!("{} live: {} descriptors, {} KiB", live.len(), descriptors(), resident_kibibytes());

    // The caller's runtime has one thread, and one sandbox is at its limits of output, CPU and processes.
    let greedy = builder()
        .limits(Limits::new().with_cpus(1.0).with_processes(10).with_memory(ByteSize::mib(64)))
        .create()
        .await
        .unwrap();
    let flood = greedy
        .spawn(
            Command::shell("for n in 1 2 3 4 5 6 7 8; do yes & done; wait")
                .timeout(Duration::from_secs(120)),
        )
        .await
        .unwrap()
        .detach();
    for sandbox in live {
        assert_eq!(run(&*sandbox, "echo alive").await, "alive\n");
        sandbox.destroy().await.unwrap();
    }
    flood.kill();
    drop((greedy.destroy().await.unwrap(), greedy, flood));

    let mut sizes = Vec::new();
    for _ in 0..5 {
        for _ in 0..40 * scale() {
            once().await.destroy().await.unwrap();
        }
        sizes.push(resident_kibibytes());
    }
    println!("{} in sequence: {sizes:?} KiB", 200 * scale());
    assert!(sizes[4] < sizes[1] + 2048, "{sizes:?}");
    eventually("the descriptors are back", || descriptors() <= baseline).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn any_future_can_be_dropped_at_any_moment() {
    let work = tempfile::tempdir().unwrap();
    let scratch = tempfile::tempdir_in("/var/tmp").unwrap();
    let sink = cofferdam::audit::MemorySink::new();
    on_host(scratch.path(), "chmod 755 .");
    let backend = Arc::new(cofferdam::ProcessBackend::new().scratch_dir(&scratch));
    let builder = cofferdam::SandboxBuilder::new(backend)
        .workspace(Workspace::copy_on_write(&work))
        .audit(sink);
    let life = async || -> cofferdam::Result<()> {
        let sandbox = builder.create().await?;
        sandbox.write("a", "new").await?;
        let snapshot = sandbox.snapshot().await?;
        sandbox.exec(Command::shell("sleep 600 & rm a")).await?;
        sandbox.restore(&snapshot).await?;
        let fork = sandbox.fork().await?;
        let _port = sandbox.forward_port(80, 0).await?;
        assert_eq!(
            (fork.read("a").await?, fork.changes().await?.iter().count()),
            (b"new".into(), 1)
        );
        fork.destroy().await.and(sandbox.destroy().await).map(drop)
    };
    // Dropped at its first await, then at its second, and so on, until it gets to its end.
    for _ in 0..scale() {
        for polls in 1.. {
            let mut future = Box::pin(life());
            let mut left = polls;
            let cut = std::future::poll_fn(|context| match future.as_mut().poll(context) {
                std::task::Poll::Pending if left == 1 => None.into(),
                polled => (left -= 1, polled.map(Some)).1,
            });
            if let Some(result) = cut.await {
                assert!(result.is_ok() && polls > 10, "{result:?} after {polls}");
                break;
            }
        }
    }
    eventually("nothing is left", || scratch.path().read_dir().unwrap().next().is_none()).await;
}

#[test]
fn commands_beside_a_background_process_leave_memory_flat() {
    run_again("load::governed_alone", &[], [("IS_ALONE", "1")]);
}

/// In a process of its own, since it measures the process's memory.
#[tokio::test]
#[ignore = "a part of the test above"]
async fn governed_alone() {
    let rules = cofferdam::Rules::builder().build().unwrap();
    let sandbox = builder().policy(rules).create().await.unwrap();
    run(
        &*sandbox,
        "mkfifo go; (read word < go; /bin/echo $word > late; sleep 600) > /dev/null 2>&1 &",
    )
    .await;
    let mut sizes = Vec::new();
    for _ in 0..4 {
        let began = std::time::Instant::now();
        for _ in 0..1000 * scale() {
            assert!(sandbox.exec(Command::new("true")).await.unwrap().success());
        }
        sizes.push(resident_kibibytes());
        println!("{:?} for {} commands", began.elapsed(), 1000 * scale());
    }
    assert!(sizes[3] < sizes[0] + 256, "{sizes:?} KiB");
    // The command that is still alive has not been forgotten with the others.
    assert_eq!(
        run(&*sandbox, "echo alive > go; until [ -s late ]; do sleep 0.01; done; cat late").await,
        "alive\n"
    );
}
