//! The cluster that `scripts/cluster/run` has started, and namespaces in it.

use std::path::PathBuf;
use std::sync::Once;

use cofferdam::kubernetes::{manifests, write_guest_image};
use cofferdam::{KubernetesBackend, Sandbox};

use crate::support::on_host;

pub(crate) const BUSYBOX: &str = "localhost/busybox:test";

/// Without it, `kubectl` would reach somebody's real cluster.
pub(crate) fn state() -> PathBuf {
    std::env::var_os("COFFERDAM_TEST_CLUSTER").expect("run this under scripts/cluster/run").into()
}

/// Made from the printed manifests.
pub(crate) struct Namespace(pub(crate) &'static str);

impl Namespace {
    pub(crate) fn new(name: &'static str) -> Self {
        static GUEST: Once = Once::new();
        GUEST.call_once(|| {
            write_guest_image(std::env::consts::ARCH, state().join("guest.tar")).unwrap();
            on_host(&state(), "ctr -n k8s.io images import guest.tar");
        });
        std::fs::write(state().join(format!("{name}.yaml")), manifests(name).unwrap()).unwrap();
        let namespace = Self(name);
        namespace.sh(&format!(
            r#"k apply -f {name}.yaml
            sed "s/admin-token/$(k create token cofferdam --duration 2h)/" kubeconfig > {name}.kubeconfig
            for try in $(seq 100); do
                k run early --image none --dry-run=server --overrides '{{"spec": {{"securityContext": {{"runAsNonRoot": true, "seccompProfile": {{"type": "RuntimeDefault"}}}},
                    "containers": [{{"name": "a", "image": "a", "securityContext": {{"allowPrivilegeEscalation": false, "capabilities": {{"drop": ["ALL"]}}}}}}]}}}}' 2>&1 |
                    grep -q ValidatingAdmissionPolicy && exit
                sleep 0.2
            done; exit 1"#
        ));
        namespace
    }

    /// `k` is `kubectl` in this namespace, as the administrator.
    pub(crate) fn sh(&self, script: &str) -> String {
        on_host(&state(), &format!("k() {{ kubectl -n {} \"$@\"; }}\n{script}", self.0))
    }

    /// With only the rights that the manifests grant.
    pub(crate) fn backend(&self, image: &str) -> KubernetesBackend {
        KubernetesBackend::new(image)
            .namespace(self.0)
            .kubeconfig(state().join(format!("{}.kubeconfig", self.0)))
    }

    pub(crate) fn pod(&self, sandbox: &dyn Sandbox) -> serde_json::Value {
        serde_json::from_str(&self.sh(&format!("k get pod -o json cofferdam-{}", sandbox.id())))
            .unwrap()
    }

    /// The calls that the API server has had from this namespace's account, as it has logged them.
    pub(crate) fn calls(&self) -> Vec<String> {
        let log = std::fs::read_to_string(state().join("calls")).unwrap();
        let records =
            log.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        let ours = records.filter(|record| {
            record["user"]["username"] == format!("system:serviceaccount:{}:cofferdam", self.0)
        });
        ours.map(|record| {
            format!("{} {}", record["verb"], record["objectRef"]["resource"]).replace('"', "")
        })
        .collect()
    }
}
