//! One pass through all that a backend must carry, with nothing but BusyBox inside.

use std::sync::Arc;

use cofferdam::storage::{VolumeStore, open_snapshot};
use cofferdam::{
    Access, Backend, ByteSize, Level, Limit, Limits, Rules, SandboxBuilder, Workspace,
};

use crate::support::{assert_has, builder, fail, on_host, run, shell};

/// Defines the whole conformance suite as ignored tests, for `scripts/test-backends`.
macro_rules! on_request {
    ($backend:expr; $($subject:ident: $($case:ident),+;)+) => {$($(
        #[test]
        #[ignore = "run by scripts/test-backends or scripts/test-unprivileged"]
        fn $case() {
            cofferdam::conformance::__run($backend, stringify!($case));
        }
    )+)+};
}
pub(crate) use on_request;

pub(crate) async fn work_on(backend: impl Backend + 'static) {
    let host = tempfile::tempdir().unwrap();
    let backend = Arc::new(backend);
    on_host(host.path(), "mkdir work; echo a > work/a; echo HUSH > work/.env; echo shown > file");
    let work = host.path().join("work");
    let saved = host.path().join("saved");
    let first = builder().workspace(Workspace::copy_on_write(&work)).create().await.unwrap();
    run(&*first, "echo process >> a").await;
    first.snapshot().await.unwrap().save(&saved).await.unwrap();

    let url = crate::mock::serve(|_| std::future::ready(("200 OK".into(), "reached".into()))).await;
    let port = url.rsplit(':').next().unwrap();
    let policy = format!(
        "commands.deny = ['uname']\n[network]\nallow = ['a.test:{port}']\nhosts.'a.test' = '127.0.0.1'"
    );
    let volume = VolumeStore::open(host.path().join("store"))
        .unwrap()
        .create("v", "unnamed", ByteSize::mib(8))
        .unwrap();
    let sandbox = SandboxBuilder::new(backend)
        .workspace(Workspace::from_snapshot(&open_snapshot(&saved).await.unwrap()))
        .policy(Rules::from_toml(&policy).unwrap())
        .limits(Limits::new().with_disk(ByteSize::mib(20)).with_memory(ByteSize::mib(256)))
        .readable(host.path().join("file"))
        .volume(volume.clone(), "/cache", Access::Write);
    let sandbox = sandbox.create().await.unwrap();
    assert!(sandbox.enforcement().iter().all(|safeguard| safeguard.level > Level::Absent));

    let shown = host.path().join("file").display().to_string();
    let script = format!(
        "ls -A; cat {shown}; whoami; echo $FROM_IMAGE; wget -qO- http://a.test:{port} | tee -a a /cache/kept"
    );
    assert_eq!(run(&*sandbox, &script).await, "a\nshown\nsandbox\nbusybox\nreached");
    assert_has(&fail(&*sandbox, "/bin/uname").await, "rule: uname");
    fail(&*sandbox, &format!("wget -qO- http://b.test:{port} || touch {shown} || touch /bin/new"))
        .await;
    assert_eq!(
        shell(&*sandbox, "head -c 40000000 /dev/zero > big").await.limit(),
        Some(Limit::Disk)
    );
    sandbox.remove("big").await.unwrap();

    sandbox.changes().await.unwrap().apply_to(&work).await.unwrap();
    sandbox.destroy().await.unwrap();
    assert_eq!(on_host(&work, "cat a .env"), "a\nprocess\nreachedHUSH\n");
    assert_eq!(on_host(&volume.directory(), "cat kept"), "reached");
}
