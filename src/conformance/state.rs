//! Volumes, artifacts, and sandboxes that live long.

use std::io::ErrorKind;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::harness::{Harness, attempt, changed, noise, on_host, run, until, wait_for};
use crate::storage::{ArtifactStore, VolumeStore};
use crate::{Access, ByteSize, Command, Error, Limit, Limits, Rules};

pub(super) async fn a_volume_outlives_its_sandbox_and_needs_a_grant(harness: &Harness) {
    let store = VolumeStore::open(harness.directory("store", "")).unwrap();
    let volume = store.create("cache", "owner", ByteSize::mib(20)).unwrap();
    let with = async |agent: &str, access| {
        harness.builder().agent(agent).volume(volume.clone(), "/cache", access).create().await
    };
    let kind = async |agent, access| with(agent, access).await.unwrap_err().io_kind().unwrap();

    let first = with("owner", Access::Write).await.unwrap();
    run(&*first, "cd $COFFERDAM_VOLUMES/cache; mkdir .git; echo a | tee .env .git/config gone; chmod 600 .env; ln -s /etc link").await;
    assert_eq!(changed(&*first).await, [""; 0]);
    assert_eq!(kind("owner", Access::Write).await, ErrorKind::ResourceBusy);
    assert_eq!(store.remove("cache").unwrap_err().io_kind(), Some(ErrorKind::ResourceBusy));
    let fork = first.fork().await.unwrap();
    run(&*fork, "test -d $COFFERDAM_VOLUMES/cache").await;
    assert!(!attempt(&*fork, "touch $COFFERDAM_VOLUMES/cache/x").await.success());
    fork.destroy().await.unwrap();
    first.destroy().await.unwrap();

    assert_eq!(kind("other", Access::Read).await, ErrorKind::PermissionDenied);
    volume.grant("other", Access::Read).unwrap();
    assert_eq!(kind("other", Access::Write).await, ErrorKind::PermissionDenied);
    let reader = with("other", Access::Read).await.unwrap();
    assert_eq!(
        run(&*reader, "cat $COFFERDAM_VOLUMES/cache/.env $COFFERDAM_VOLUMES/cache/.git/config; readlink $COFFERDAM_VOLUMES/cache/link").await,
        "a\na\n/etc\n"
    );
    assert!(
        !attempt(
            &*reader,
            "rm $COFFERDAM_VOLUMES/cache/gone || chmod 777 $COFFERDAM_VOLUMES/cache/gone"
        )
        .await
        .success()
    );
    reader.destroy().await.unwrap();

    volume.grant("other", Access::Write).unwrap();
    let writer = with("other", Access::Write).await.unwrap();
    run(&*writer, "rm $COFFERDAM_VOLUMES/cache/gone; echo b >> $COFFERDAM_VOLUMES/cache/.env")
        .await;
    drop(writer);
    assert_eq!(on_host(&volume.directory(), "cat .env; ls"), "a\nb\nlink\n");
    volume.revoke("other").unwrap();
    assert_eq!(kind("other", Access::Read).await, ErrorKind::PermissionDenied);
    store.remove("cache").unwrap();
    assert_eq!(store.list().unwrap(), [""; 0]);
}

pub(super) async fn a_volume_has_a_size_limit_of_its_own(harness: &Harness) {
    let store = VolumeStore::open(harness.directory("store", "")).unwrap();
    let volume = store.create("cache", "unnamed", ByteSize::mib(8)).unwrap();
    let builder = harness.builder().volume(volume.clone(), "/cache", Access::Write);
    let first = builder.create().await.unwrap();
    run(&*first, "head -c 5M /dev/zero > $COFFERDAM_VOLUMES/cache/a; head -c 12M /dev/zero > own")
        .await;
    first.destroy().await.unwrap();

    let second = builder.create().await.unwrap();
    assert_eq!(
        attempt(&*second, "head -c 5M /dev/zero > $COFFERDAM_VOLUMES/cache/b").await.limit(),
        Some(Limit::Disk)
    );
    run(&*second, "rm $COFFERDAM_VOLUMES/cache/b").await;
    assert!(matches!(
        second.write("/cache/b", vec![1; 5 << 20]).await,
        Err(Error::LimitReached(Limit::Disk))
    ));
    second.destroy().await.unwrap();
    for path in ["/workspace/cache", "/", "/proc/cache", "cache"] {
        let refusal = harness.builder().volume(volume.clone(), path, Access::Read).create().await;
        assert!(matches!(refusal, Err(Error::Invalid { what: "volume path", .. })), "{path}");
    }
}

pub(super) async fn artifacts_are_kept_with_their_hashes(harness: &Harness) {
    let store = ArtifactStore::open(harness.directory("store", "")).unwrap();
    let sandbox = harness.empty().await;
    run(&*sandbox, "mkdir out; echo a | tee out/a out/b other; ln -s /etc/passwd out/link").await;
    let manifest = store.collect("build-1", &*sandbox, ["out/*"]).await.unwrap();
    let directory = store.directory("build-1").unwrap();
    let listed =
        manifest.files.iter().map(|file| format!("{}  {}\n", file.sha256, file.path.display()));
    assert_eq!(listed.collect::<String>(), on_host(&directory, "sha256sum out/*"));
    assert_eq!(store.verify("build-1").await.unwrap(), manifest);
    for (name, pattern) in [("build-1", "other"), ("../out", "other"), ("build-2", "absent")] {
        assert!(store.collect(name, &*sandbox, [pattern]).await.is_err(), "{name}");
    }
    assert_eq!(on_host(&directory, "ls -A ../.."), "build-1\n");
    for (damage, named) in
        [("touch z", "files/z"), ("rm out/b", "out/b"), ("echo b > out/a", "out/a")]
    {
        on_host(&directory, damage);
        assert!(store.verify("build-1").await.unwrap_err().to_string().contains(named), "{damage}");
    }
}

pub(super) async fn a_lifetime_can_be_extended_or_lifted_as_far_as_the_policy_lets(
    harness: &Harness,
) {
    let short = Limits::new().with_lifetime(Duration::from_secs(2));
    let sandbox = harness.limited(short).await;
    sandbox.extend_lifetime(Duration::from_secs(4)).await.unwrap();
    let output = attempt(&*sandbox, "sleep 4.2; echo alive; sleep 60").await;
    assert!(
        output.limit() == Some(Limit::Lifetime) && output.stdout().bytes() == b"alive\n",
        "{output:?}"
    );

    let unlimited = harness.builder().limits(Limits::new().without_lifetime());
    let sandbox = unlimited.create().await.unwrap();
    assert!(sandbox.limits().lifetime().is_none() && attempt(&*sandbox, "true").await.success());
    let policy = || Rules::from_toml("limits.timeout = '10m'").unwrap();
    assert_eq!(
        unlimited.policy(policy()).create().await.unwrap().limits().lifetime().unwrap().as_secs(),
        600
    );
    let capped = harness
        .builder()
        .limits(Limits::new().with_lifetime(Duration::from_secs(300)))
        .policy(policy());
    let sandbox = capped.create().await.unwrap();
    sandbox.extend_lifetime(Duration::from_secs(300)).await.unwrap();
    assert!(
        sandbox
            .extend_lifetime(Duration::from_secs(1))
            .await
            .unwrap_err()
            .to_string()
            .contains("policy")
    );
}

pub(super) async fn an_idle_sandbox_ends_and_a_busy_one_does_not(harness: &Harness) {
    let sandbox = harness.limited(Limits::new().with_idle_timeout(Duration::from_secs(1))).await;
    run(&*sandbox, "sleep 1.5").await;
    sandbox.spawn(Command::new("sleep").arg("600")).await.unwrap().detach();
    until(async || sandbox.report().await.is_err()).await;
    assert!(sandbox.write("a", "").await.unwrap_err().to_string().contains("idle for 1s"));
    assert_eq!(sandbox.destroy().await.unwrap().commands, 2);
}

pub(super) async fn a_forwarded_port_carries_connections_until_it_is_dropped(harness: &Harness) {
    let Some(sandbox) = harness.with_program("python3").await else { return };
    let port = sandbox.forward_port(8080, 0).await.unwrap();
    let address = port.address();
    let sent = noise(3 << 20);
    assert!(address.ip().is_loopback());
    let echo = async || {
        let mut client = TcpStream::connect(address).await?;
        let mut received = Vec::new();
        client.write_all(&sent).await?;
        client.shutdown().await?;
        client.read_to_end(&mut received).await.map(|_| received == sent)
    };
    assert!(echo().await.is_err());

    let program = "import socket
server = socket.create_server(('127.0.0.1', 8080)); print('ready', flush=True)
while client := server.accept()[0]: client.sendall(client.makefile('rb').read()); client.close()";
    let mut server = sandbox.spawn(Command::new("python3").args(["-c", program])).await.unwrap();
    wait_for(&mut server, "ready").await;
    assert_eq!(tokio::try_join!(echo(), echo()).unwrap(), (true, true));
    let taken = sandbox.forward_port(8080, address.port()).await;
    assert_eq!(taken.unwrap_err().io_kind(), Some(ErrorKind::AddrInUse));
    drop(port);
    until(async || echo().await.is_err()).await;
}

pub(super) async fn a_home_is_kept_and_a_shared_volume_has_two_writers(harness: &Harness) {
    let store = VolumeStore::open(harness.directory("store", "")).unwrap();
    let home = store.create("home", "unnamed", ByteSize::mib(20)).unwrap().share().unwrap();
    let builder = harness.builder().home(home);
    let first = builder.create().await.unwrap();
    let second = builder.create().await.unwrap();
    run(&*first, "mkdir -p ~/.cache; echo 1 > ~/.cache/first").await;
    run(&*second, "mkdir -p ~/.cache; echo 2 > ~/.cache/second").await;
    assert_eq!(first.current_usage().await.unwrap().processes, 0);
    first.destroy().await.unwrap();
    second.destroy().await.unwrap();
    assert_eq!(run(&*builder.create().await.unwrap(), "cat ~/.cache/*").await, "1\n2\n");
}
