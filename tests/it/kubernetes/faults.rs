//! What can go wrong in a cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use cofferdam::{Backend, Command, Error, KubernetesBackend, PlatformProblem, SandboxBuilder};
use tokio::net::{TcpListener, TcpStream};

use super::cluster::{BUSYBOX, Namespace, state};
use crate::support::{assert_has, eventually, run};

#[track_caller]
fn assert_is(error: &Error, expected: PlatformProblem, words: &str) {
    assert!(matches!(error, Error::Platform { problem, .. } if *problem == expected), "{error}");
    assert_has(&error.to_string(), words);
}

async fn refusal(backend: KubernetesBackend) -> Error {
    SandboxBuilder::new(backend).create().await.unwrap_err()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/cluster/run"]
async fn a_pod_that_cannot_start_is_a_typed_error_and_is_removed() {
    let namespace = Namespace::new("start");
    let (unplaced, unpulled) = tokio::join!(
        refusal(
            namespace
                .backend(BUSYBOX)
                .node_selector("no", "such")
                .start_timeout(Duration::from_secs(6))
        ),
        refusal(namespace.backend("localhost:1/absent:1")),
    );
    assert_is(&unplaced, PlatformProblem::Unschedulable, "didn't match");
    assert_is(&unpulled, PlatformProblem::ImagePull, "absent:1");
    let builder = SandboxBuilder::new(namespace.backend(BUSYBOX));
    tokio::time::timeout(Duration::from_millis(300), builder.create()).await.unwrap_err();
    eventually("no pod is left", || namespace.sh("k get pods -o name").is_empty()).await;

    namespace.sh(r#"k patch quota cofferdam -p '{"spec": {"hard": {"pods": "0"}}}'; k wait quota/cofferdam --for 'jsonpath={.status.hard.pods}=0'"#);
    assert_is(&refusal(namespace.backend(BUSYBOX)).await, PlatformProblem::QuotaFull, "pods=0");
    assert_is(
        &refusal(namespace.backend(BUSYBOX).namespace("default")).await,
        PlatformProblem::Refused,
        "forbidden",
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/cluster/run"]
async fn an_eviction_and_a_lost_attachment_are_told_apart() {
    let namespace = Namespace::new("lost");
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    namespace.sh(&format!(
        "sed 's|https://127.0.0.1|&:{}|' lost.kubeconfig > proxied",
        proxy.local_addr().unwrap().port()
    ));
    let (cut, was_cut) = tokio::sync::watch::channel(());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = proxy.accept().await {
            let mut server = TcpStream::connect("127.0.0.1:443").await.unwrap();
            let mut was_cut = was_cut.clone();
            was_cut.mark_unchanged();
            tokio::spawn(async move {
                tokio::select!(_ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}, _ = was_cut.changed() => {})
            });
        }
    });
    let builder =
        SandboxBuilder::new(namespace.backend(BUSYBOX).kubeconfig(state().join("proxied")));
    let (evicted, lost) = tokio::try_join!(builder.create(), builder.create()).unwrap();
    let wait = || Command::new("sleep").arg("300");

    let mut child = evicted.spawn(wait()).await.unwrap();
    let name = format!("cofferdam-{}", evicted.id());
    let eviction = format!(
        r#"{{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {{"name": "{name}"}}}}"#
    );
    namespace.sh(&format!(
        "echo '{eviction}' | k create --raw /api/v1/namespaces/lost/pods/{name}/eviction -f -"
    ));
    assert_is(&child.wait().await.unwrap_err(), PlatformProblem::Evicted, "Eviction API");

    let mut child = lost.spawn(wait()).await.unwrap();
    cut.send(()).unwrap();
    assert_is(
        &child.wait().await.unwrap_err(),
        PlatformProblem::ConnectionLost,
        "create a new one",
    );
    lost.destroy().await.unwrap();
    assert_eq!(namespace.sh("k get pods -o name"), "");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/cluster/run"]
async fn a_dead_owners_pod_ends_by_itself_and_gc_removes_only_that() {
    let namespace = Namespace::new("orphans");
    let backend = namespace.backend(BUSYBOX);
    let program = std::env::current_exe().unwrap();
    let mut owner = std::process::Command::new(program);
    let mut owner = owner
        .args(["--ignored", "--exact", "kubernetes::faults::owner"])
        .env("IS_OWNER", "1")
        .stdout(std::process::Stdio::null())
        .spawn()
        .unwrap();
    let live = SandboxBuilder::new(backend.clone()).create().await.unwrap();
    eventually("the owner has its pod", || state().join("owned").exists()).await;
    owner.kill().and(owner.wait()).unwrap();
    eventually("the pod has ended", || namespace.sh("k get pods").contains("Error")).await;
    assert_eq!(
        backend
            .collect_garbage()
            .await
            .unwrap()
            .iter()
            .filter(|what| what.starts_with("pod "))
            .count(),
        1
    );
    run(&*live, "true").await;
    assert_eq!(namespace.sh("k get pods -o name"), format!("pod/cofferdam-{}\n", live.id()));
}

#[tokio::test]
#[ignore = "a part of the test above"]
async fn owner() {
    if std::env::var_os("IS_OWNER").is_some() {
        let _sandbox =
            SandboxBuilder::new(Namespace("orphans").backend(BUSYBOX)).create().await.unwrap();
        std::fs::write(state().join("owned"), "").unwrap();
        tokio::time::sleep(Duration::from_secs(120)).await;
    }
}

/// A mock, since a real server cannot be made to throttle one client on cue.
#[tokio::test]
async fn throttling_is_retried_a_bounded_number_of_times_and_a_missing_kubeconfig_is_named() {
    let directory = tempfile::tempdir().unwrap();
    let calls = Arc::new(AtomicU32::new(0));
    let file = directory.path().join("config");
    let counted = calls.clone();
    let backend = KubernetesBackend::new(BUSYBOX).kubeconfig(&file);
    assert_has(&refusal(backend.clone()).await.to_string(), "set KUBECONFIG");

    let url = crate::mock::serve(move |_| {
        std::future::ready(match counted.fetch_add(1, Relaxed) {
            1 => ("200 OK".into(), "{}".into()),
            _ => (
                "429 Too Many Requests".into(),
                "Too many requests, please try again later.".into(),
            ),
        })
    })
    .await;
    let config = format!(
        "{{ current-context: a, contexts: [{{ name: a, context: {{ cluster: a }} }}], clusters: [{{ name: a, cluster: {{ server: '{url}' }} }}] }}"
    );
    std::fs::write(file, config).unwrap();
    assert_is(&refusal(backend).await, PlatformProblem::Throttled, "Too many requests");
    assert_eq!(calls.load(Relaxed), 2 + 6);
}
