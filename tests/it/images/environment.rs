//! Keeping what was installed: set-up, snapshots, forks and commits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use cofferdam::approval::from_fn;
use cofferdam::audit::MemorySink;
use cofferdam::images::ImageStore;
use cofferdam::storage::open_snapshot;
use cofferdam::{
    Approval, DockerBackend, ProcessBackend, Rules, Sandbox, SandboxBuilder, Workspace,
};

use super::fixtures::{fetched, package_repository};
use super::root::{as_root, has_real_ids};
use super::small::{Kind, Small};
use super::store::on;
use crate::docker::host::{busybox, docker};
use crate::support::{assert_has, builder, fail, on_host, run};

const INSTALL: &str = "echo tool > /bin/tool; ln /bin/tool /bin/same; ln -s tool /bin/alias; chown app /bin/tool; chmod 4755 /bin/tool
    rm /etc/gone; rm -r /opt/old; mkdir /opt/old; echo new > /opt/old/new; echo web:x:77:77::/:/bin/sh >> /etc/passwd";
const LOOK: &str = "cat /bin/same /bin/alias; find /opt -type f; id -u web; grep -c sandbox /etc/passwd; test ! -e /etc/gone";
const INSTALLED: &str = "tool\ntool\n/opt/old/new\n77\n1\n";

/// Each leaks in another way what the sandbox was lent.
const LEAK: &str = "mkdir /leaks; cd /leaks; echo $TOKEN > placeholder; echo $SHOWN > secret; ln secret again; cp $SSL_CERT_FILE roots
    cp /dev/shm/.cofferdam/ca.jks java; touch named-$SHOWN; echo harmless > kept";

fn with_secrets(small: &Small) -> SandboxBuilder {
    let source =
        small.host("secrets", "echo lent-but-never-shown > token; echo shown-for-a-while > shown");
    let policy = format!(
        "system.root = 'allow'\nnetwork.allow = ['a.test']
        credentials.token = {{ source = 'file:{0}/token', env = 'TOKEN', hosts = ['a.test'] }}
        credentials.shown = {{ source = 'file:{0}/shown', env = 'SHOWN', attach = 'expose' }}",
        source.display()
    );
    small.builder().policy(Rules::from_toml(&policy).unwrap())
}

async fn check_installed(sandbox: &dyn Sandbox) {
    assert_eq!(run(sandbox, LOOK).await, INSTALLED);
    assert_eq!(run(sandbox, "ls /leaks").await, "kept\n");
}

async fn an_environment_is_kept_on(kind: Kind) {
    let Some(small) = Small::new(kind).await else { return };
    let here = small.directory.path();
    let builder = with_secrets(&small);
    let sandbox = builder.create().await.unwrap();
    as_root(&*sandbox, &format!("{INSTALL}; {LEAK}")).await;
    run(
        &*sandbox,
        "echo work > file; mkdir ~/.config; echo setting > ~/.config/a; echo $TOKEN > ~/login",
    )
    .await;

    let snapshot = sandbox.snapshot().include_environment(true).await.unwrap();
    assert_eq!(snapshot.left_out().len(), 7, "{:?}", snapshot.left_out());
    snapshot.save(here.join("snapshot")).await.unwrap();
    let opened = Workspace::from_snapshot(&open_snapshot(here.join("snapshot")).await.unwrap());
    let restored = small.with_root().workspace(opened.clone()).create().await.unwrap();
    check_installed(&*restored).await;
    assert_eq!(
        run(&*restored, "cat file ~/.config/a; ls ~; stat -c %a /bin/tool").await,
        "work\nsetting\n4755\n"
    );
    if has_real_ids(&*restored) {
        assert_eq!(
            run(&*restored, "stat -c %u /bin/tool /opt/old ~/.config").await,
            "501\n0\n1000\n"
        );
    }
    restored.destroy().await.unwrap();
    if kind != Kind::Machine {
        assert_has(
            &small.builder().workspace(opened).create().await.unwrap_err().to_string(),
            "a policy that grants root",
        );
        let fork = sandbox.fork().include_environment(true).await.unwrap();
        check_installed(&*fork).await;
        assert_has(&fork.notes().concat(), "not taken along, such as /home/sandbox/login");
        let plain = sandbox.fork().await.unwrap();
        assert_eq!(run(&*plain, "cat file; ls ~; test ! -e /bin/tool").await, "work\n");
        fork.destroy().await.and(plain.destroy().await).unwrap();
    }

    sandbox.stop().await.unwrap();
    let (_, saved) = if kind == Kind::Docker {
        DockerBackend::new("").save_image(&small.image, here.join("base.tar")).await.unwrap();
        let base = small.store.import(here.join("base.tar"), "base").await.unwrap();
        small.store.commit_onto(&base, &*sandbox, "kept:1").await.unwrap()
    } else {
        small.store.commit(&*sandbox, "kept:1").await.unwrap()
    };
    sandbox.destroy().await.unwrap();
    assert!(saved.left_out.contains(&"/leaks/[redacted]".into()), "{saved:?}");
    let from_commit = on(&here.join("cache"), "kept:1").create().await.unwrap();
    check_installed(&*from_commit).await;
    from_commit.destroy().await.unwrap();

    small.store.export("kept:1", here.join("kept.tar")).await.unwrap();
    let traces = "mkdir out; tar -xf kept.tar -C out; for blob in out/blobs/*/*; do gzip -dc < $blob 2>/dev/null || :; done > top.tar
        tar -tf top.tar | grep -E 'cofferdam|sudo|workspace|sandbox|resolv' || :
        grep -aoE 'cofferdam_[0-9a-f]+|shown-for|never-shown|BEGIN CERT' top.tar snapshot || :; grep -ac -e sandbox -e cofferdam top.tar || :";
    assert_eq!(on_host(here, traces), "0\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_environment_is_kept_without_its_secrets() {
    an_environment_is_kept_on(Kind::Process).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_environment_is_kept_on_docker() {
    an_environment_is_kept_on(Kind::Docker).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_environment_is_kept_in_a_machine() {
    an_environment_is_kept_on(Kind::Machine).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn docker_loads_and_runs_a_commit() {
    let (Some(small), Some(_)) = (Small::new(Kind::Process).await, busybox("", &[])) else {
        return;
    };
    let sandbox = small.with_root().create().await.unwrap();
    as_root(&*sandbox, INSTALL).await;
    let name = format!("cofferdam-test:commit-{}", sandbox.id());
    let (image, _) = small.store.commit(&*sandbox, &name).await.unwrap();
    let file = small.directory.path().join("commit.tar");
    small.store.export(image.name(), &file).await.unwrap();
    docker(&format!("load -i {}", file.display()));
    let seen = docker(&format!(
        "run --rm --network none {name} sh -c '{LOOK}; stat -c %u:%a:%h /bin/tool'"
    ));
    docker(&format!("rmi {name}"));
    let owner = if has_real_ids(&*sandbox) { 501 } else { 0 };
    assert_eq!(seen, format!("tool\ntool\n/opt/old/new\n77\n0\n{owner}:4755:2"));
}

async fn set_up_runs_once_on(kind: Kind) {
    let Some(small) = Small::new(kind).await else { return };
    let url =
        crate::mock::serve(|_| std::future::ready(("200 OK".into(), "fetched\n".into()))).await;
    let port = url.rsplit(':').next().unwrap();
    let script = format!(
        "{INSTALL}; test -z \"$OF_THE_CALLER\"; test ! -e /workspace/a; wget -qO /fetched http://a.test:{port}"
    );
    let backend = small.backend("small", Some(&script));
    if kind == Kind::Process {
        assert_has(
            &SandboxBuilder::new(backend.clone()).create().await.unwrap_err().to_string(),
            "only the policy's network",
        );
    }
    let policy = format!(
        "commands.deny = ['wget']\n[network]\nallow = ['a.test:{port}']\nhosts.'a.test' = '127.0.0.1'"
    );
    let log = Arc::new(MemorySink::new());
    let first =
        SandboxBuilder::new(backend).policy(Rules::from_toml(&policy).unwrap()).audit(log.clone());
    let first = first
        .env("OF_THE_CALLER", "x")
        .workspace(Workspace::copy_on_write(small.host("work", "touch a")));
    // The second has no network, so it could not run the script again.
    for builder in [first, SandboxBuilder::new(small.backend("small", Some(&script)))] {
        let sandbox = builder.create().await.unwrap();
        assert_eq!(
            run(&*sandbox, &format!("cat /fetched; {LOOK}")).await,
            format!("fetched\n{INSTALLED}")
        );
        fail(&*sandbox, "sudo true || touch /bin/tool").await;
        sandbox.destroy().await.unwrap();
    }
    assert_eq!(log.records().iter().filter(|record| record.event == "set-up").count(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn set_up_runs_once_as_root_with_the_policys_network() {
    set_up_runs_once_on(Kind::Process).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn set_up_runs_once_in_a_machine() {
    set_up_runs_once_on(Kind::Machine).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_layer_from_elsewhere_reaches_no_mount() {
    let Some(small) = Small::new(Kind::Process).await else { return };
    let work = small.host("work", "echo kept > file");
    let sandbox = small
        .with_root()
        .workspace(Workspace::read_write(&work).at("/srv/work"))
        .create()
        .await
        .unwrap();
    let load = async |files: &[(&str, &[u8])]| {
        let file = small.directory.path().join("layer.tar");
        std::fs::write(&file, super::fixtures::layer(files)).unwrap();
        sandbox.load_system_layer(&file).await
    };
    load(&[
        ("srv/work/file", b"x"),
        (".wh.srv", b""),
        ("srv/.wh..wh..opq", b""),
        ("etc/added", b"x"),
    ])
    .await
    .unwrap();
    assert!(load(&[("way", b"->/srv/work"), ("way/file", b"x")]).await.is_err());
    assert!(load(&[("../up", b"x")]).await.is_err());
    assert_eq!(run(&*sandbox, "cat file /etc/added").await, "kept\nx");
}

#[tokio::test(flavor = "multi_thread")]
async fn version_2_of_a_snapshot_opens_with_its_home_and_system_layer() {
    let directory = tempfile::tempdir().unwrap();
    let here = directory.path();
    std::fs::write(here.join("store"), include_bytes!("../samples/images-v1.tar")).unwrap();
    std::fs::write(here.join("snapshot"), include_bytes!("../samples/snapshot-v2.tar")).unwrap();
    on_host(here, "tar -xf store");
    let workspace = Workspace::from_snapshot(&open_snapshot(here.join("snapshot")).await.unwrap());
    assert_has(
        &builder().workspace(workspace.clone()).create().await.unwrap_err().to_string(),
        "needs the image sha256:",
    );
    if cfg!(target_arch = "x86_64") {
        let builder = on(here, "sample:2").policy(Rules::from_toml("system.root = 'ask'").unwrap());
        let sandbox = builder.workspace(workspace).create().await.unwrap();
        for path in ["work", "/home/sandbox/home", "/etc/system"] {
            assert_eq!(sandbox.read(path).await.unwrap(), b"kept\n", "{path}");
        }
        assert!(sandbox.stat("/etc/base").await.is_err());
        sandbox.destroy().await.unwrap();
        ImageStore::open(here).unwrap().remove("sample:2").await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn postgresql_and_a_compiler_are_installed_after_one_approval_and_work_from_the_commit() {
    let directory = tempfile::tempdir_in("/var/tmp").unwrap();
    let (Some(root), Some((_server, url))) =
        (fetched("debian-small.tar"), package_repository(directory.path()))
    else {
        return;
    };
    let policy =
        format!("extends = ['debian']\nsystem.root = 'ask'\npackages.debian.index = '{url}'");
    let approvals = Arc::new(AtomicU32::new(0));
    let counted = approvals.clone();
    let approver = from_fn(move |_| {
        counted.fetch_add(1, Relaxed);
        async { Ok(Approval::once("a person")) }
    });
    let backend = ProcessBackend::new().cache_dir(directory.path().join("cache"));
    let builder =
        SandboxBuilder::new(backend.clone().image(root)).policy(Rules::from_toml(&policy).unwrap());
    let sandbox = builder.approver(approver).create().await.unwrap();
    let install = format!(
        "! command -v cc; sudo DEBIAN_FRONTEND=noninteractive sh -ec 'echo deb [trusted=yes] {url} / > /etc/apt/sources.list
        apt-get update; apt-get install -y postgresql gcc libc6-dev'"
    );
    run(&*sandbox, &install).await;
    assert_eq!(approvals.load(Relaxed), 1);
    assert_eq!(sandbox.changed_files().await.unwrap(), []);

    let work = r#"echo 'int main() { return __builtin_puts("built") < 0; }' > a.c; cc a.c; ./a.out
        PATH=$(echo /usr/lib/postgresql/*/bin):$PATH; initdb -N -D ~/data > /dev/null
        pg_ctl -s -D ~/data -l ~/log -o '-k /tmp' start; psql -h localhost -Atc 'select 6 * 7' postgres"#;
    assert_eq!(run(&*sandbox, work).await, "built\n42\n");
    let store = ImageStore::open(directory.path().join("cache")).unwrap();
    let (_, saved) = store.commit(&*sandbox, "tools:1").await.unwrap();
    assert_eq!(saved.left_out, Vec::<std::path::PathBuf>::new());
    sandbox.destroy().await.unwrap();

    let offline = SandboxBuilder::new(backend.image("tools:1")).create().await.unwrap();
    assert_eq!(run(&*offline, work).await, "built\n42\n");
    offline.destroy().await.unwrap();
    for image in store.list().await.unwrap() {
        store.remove(image.name()).await.unwrap();
    }
}
