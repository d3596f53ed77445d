//! The Kubernetes backend. The ignored tests need the cluster that `scripts/test` starts for them.

pub(crate) mod cluster;
mod faults;
mod served;

use std::sync::LazyLock;

use cluster::{BUSYBOX, Namespace};
use cofferdam::{Access, Command, Error, Level, Pool, Restriction, SandboxBuilder};

use crate::support::{assert_has, fail, run};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/cluster/run"]
async fn a_pod_does_the_whole_job_with_the_printed_rights_and_no_polling() {
    let namespace = Namespace::new("whole");
    crate::end_to_end::work_on(namespace.backend(BUSYBOX)).await;
    let calls = [
        "list networkpolicies",
        "create pods",
        "watch pods",
        "get pods",
        "get pods",
        "delete pods",
    ];
    assert_eq!(
        (namespace.calls(), namespace.sh("k get pods -o name")),
        (calls.map(String::from).into(), String::new())
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/cluster/run"]
async fn the_guest_is_chosen_by_the_architecture_of_the_nodes() {
    let namespace = Namespace::new("architectures");
    let on = |architecture| {
        let backend = namespace.backend(BUSYBOX).node_selector("kubernetes.io/arch", architecture);
        SandboxBuilder::new(backend)
    };
    let sandbox = on("amd64").create().await.unwrap();
    assert_eq!(namespace.pod(&*sandbox)["spec"]["nodeSelector"]["kubernetes.io/arch"], "amd64");
    sandbox.destroy().await.unwrap();
    assert_has(
        &on("s390x").create().await.unwrap_err().to_string(),
        "s390x, for which there is no guest",
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/cluster/run"]
async fn our_pod_is_admitted_a_privileged_one_is_not_and_the_log_shows_nothing() {
    let namespace = Namespace::new("guards");
    let pool = Pool::new(SandboxBuilder::new(namespace.backend(BUSYBOX)), 1).unwrap();
    while pool.ready() == 0 {
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    let sandbox = pool.take("task").await.unwrap();
    assert_eq!(
        run(
            &*sandbox,
            "yes plain | head -n 9000; env | grep KUBERNETES || ls /var/run/secrets || :"
        )
        .await,
        "plain\n".repeat(9000)
    );
    let pod = namespace.pod(&*sandbox);
    assert_eq!(pod["spec"]["activeDeadlineSeconds"], 5400);
    let logged = namespace.sh(&format!(
        "k logs cofferdam-{} -c sandbox > logged; wc -c < logged; grep -ac plain logged || :",
        sandbox.id()
    ));
    assert!(
        matches!(logged.lines().collect::<Vec<_>>()[..], [size, "0"] if size.len() > 4),
        "{logged}"
    );
    assert_has(
        &sandbox
            .extend_lifetime(std::time::Duration::from_secs(5400))
            .await
            .unwrap_err()
            .to_string(),
        "headroom",
    );

    for (pointer, value, words) in [
        ("/restartPolicy", "\"Never\"", "created"),
        ("/containers/0/securityContext", r#"{"privileged": true}"#, "violates PodSecurity"),
        ("/automountServiceAccountToken", "true", "no service-account token"),
        (
            "/containers/0/env/0/valueFrom",
            r#"{"secretKeyRef": {"name": "a", "key": "a"}}"#,
            "no variable from a secret",
        ),
    ] {
        let mut spec = pod["spec"].clone();
        *spec.pointer_mut(pointer).unwrap() = serde_json::from_str(value).unwrap();
        let other = serde_json::json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "other" }, "spec": spec });
        std::fs::write(cluster::state().join("other.json"), other.to_string()).unwrap();
        assert_has(&namespace.sh("k create --dry-run=server -f other.json 2>&1 || :"), words);
    }
    sandbox.destroy().await.and(pool.close().await).unwrap();

    let failing = async || {
        namespace
            .backend("")
            .check()
            .await
            .unwrap()
            .into_iter()
            .filter(|check| check.problem.is_some())
            .map(|check| check.name)
            .collect::<Vec<_>>()
    };
    assert_eq!(failing().await, [""; 0]);
    namespace.sh(r#"k delete networkpolicy/deny-all quota/cofferdam limits/cofferdam validatingadmissionpolicybinding/cofferdam-guards
        k label namespace guards pod-security.kubernetes.io/enforce-; k patch role cofferdam --type json -p '[{"op": "remove", "path": "/rules/1"}]'"#);
    while failing().await.len() < 6 {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/cluster/run"]
async fn a_network_policy_that_is_ignored_or_has_a_hole_fails_closed() {
    let ignored = Namespace::new("wide-open");
    let holed = Namespace::new("holed");
    holed.sh(r#"k patch networkpolicy deny-all --type merge -p '{"spec": {"egress": [{"ports": [{"port": 443}]}]}}'"#);
    let refusal = async |namespace: &Namespace, words| {
        let error = SandboxBuilder::new(namespace.backend(BUSYBOX)).create().await.unwrap_err();
        assert!(
            matches!(error, Error::Unenforceable { restriction: Restriction::Network, .. }),
            "{error}"
        );
        assert_has(&error.to_string(), words);
    };
    let waived = SandboxBuilder::new(ignored.backend(BUSYBOX)).waive(Restriction::Network);
    let (_, _, waived) = tokio::join!(
        refusal(&ignored, "the pod has reached"),
        refusal(&holed, "allows some egress"),
        waived.create()
    );
    let waived = waived.unwrap();
    assert_eq!(waived.enforcement().level(Restriction::Network), Level::Absent);
    waived.destroy().await.unwrap();
    assert_eq!(ignored.sh("k get pods -o name") + &holed.sh("k get pods -o name"), "");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/cluster/run"]
async fn a_plugin_that_lets_a_pod_reach_its_node_works_and_commands_still_cannot() {
    let namespace = Namespace::new("own-node");
    crate::end_to_end::work_on(namespace.backend(BUSYBOX)).await;

    let node = namespace.sh("k get node node -o 'jsonpath={.status.addresses[0].address}'");
    let dial = format!("nc -w 5 {node} 10250 < /dev/null");
    let sandbox = SandboxBuilder::new(namespace.backend(BUSYBOX)).create().await.unwrap();
    let network = sandbox.enforcement().get(Restriction::Network).unwrap();
    assert_has(&network.mechanism, "the guest keeps commands from the node");
    assert_has(&fail(&*sandbox, &dial).await, "unreachable");
    let serve = "echo own > index.html; httpd -p 8080; wget -qO- http://localhost:8080";
    assert_eq!(run(&*sandbox, serve).await, "own\n");
    // The same command gets through where it is not the guest's child.
    namespace.sh(&format!("k exec cofferdam-{} -c sandbox -- sh -c '{dial}'", sandbox.id()));
    sandbox.destroy().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/cluster/run"]
async fn placement_resources_and_claims_reach_the_cluster() {
    let namespace = Namespace::new("options");
    namespace.sh(r#"mkdir -m 777 claimed; k label node node pool=special
        k patch node node --subresource status --type merge -p '{"status": {"capacity": {"example.test/device": "1"}, "allocatable": {"example.test/device": "1"}}}'
        size='"accessModes": ["ReadWriteOnce"], "storageClassName": ""'
        k apply -f - <<END
        {"apiVersion": "v1", "kind": "List", "items": [
          {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "plain"}, "handler": "runc"},
          {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "data"}, "spec": {$size, "capacity": {"storage": "1Gi"}, "hostPath": {"path": "$PWD/claimed"}}},
          {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": {$size, "volumeName": "data", "resources": {"requests": {"storage": "1Gi"}}}}]}
END"#);
    let backend = namespace
        .backend(BUSYBOX)
        .runtime_class("plain")
        .node_selector("pool", "special")
        .tolerate("gpu", None)
        .pull_secret("login");
    let backend = backend.resource("example.test/device", 1).claim("data", "/data", Access::Write);
    let sandbox = SandboxBuilder::new(backend).create().await.unwrap();
    assert!(sandbox.exec(Command::shell("echo kept > /data/a")).await.unwrap().success());
    let spec = &namespace.pod(&*sandbox)["spec"];
    let asked = [
        &spec["runtimeClassName"],
        &spec["nodeSelector"]["pool"],
        &spec["tolerations"][0]["key"],
        &spec["imagePullSecrets"][0]["name"],
        &spec["containers"][0]["resources"]["limits"]["example.test/device"],
    ];
    assert_eq!(asked, ["plain", "special", "gpu", "login", "1"]);
    sandbox.destroy().await.unwrap();
    assert_eq!(namespace.sh("cat claimed/a"), "kept\n");
}

mod conformance {
    use super::*;

    // This is how a conforming plugin behaves, and it leaves the most to the guest.
    static NAMESPACE: LazyLock<Namespace> = LazyLock::new(|| Namespace::new("conformance-node"));

    cofferdam::__conformance_cases!(
        crate::end_to_end::on_request,
        NAMESPACE.backend("localhost/debian:test").requests(0.01, cofferdam::ByteSize::mib(8))
    );
}
