//! A real Kubernetes API server, and its etcd.

use cofferdam::credentials::KubernetesBroker;
use cofferdam::{Approval, Command, Rules, approval};

use crate::servers::{Daemon, certified_directory, free_port, programs};
use crate::support::{assert_has, builder, fail, on_host, run};

fn etcd(program: &std::path::Path, directory: &std::path::Path) -> (Daemon, u16) {
    let port = free_port();
    let peer = free_port();
    let urls = format!(
        "--listen-client-urls http://127.0.0.1:{port} --advertise-client-urls http://127.0.0.1:{port} --listen-peer-urls http://127.0.0.1:{peer}"
    );
    (Daemon::start(program, &format!("--data-dir etcd {urls}"), directory, port), port)
}

#[tokio::test(flavor = "multi_thread")]
async fn grpc_calls_are_carried_and_decided_one_by_one() {
    let Some([server, client]) = programs(["etcd", "etcdctl"]) else { return };
    let directory = tempfile::TempDir::new().unwrap();
    let (_etcd, port) = etcd(&server, directory.path());
    let policy = format!(
        "[network]\nallow = ['etcd.test:{port}']\ndeny = ['etcd.test/*/DeleteRange']\nhosts.'etcd.test' = '127.0.0.1'"
    );
    let sandbox = builder()
        .policy(Rules::from_toml(&policy).unwrap())
        .readable(&client)
        .create()
        .await
        .unwrap();
    let etcdctl = format!(
        "{} --endpoints http://etcd.test:{port} --command-timeout 60s --dial-timeout 60s",
        client.display()
    );
    run(&*sandbox, &format!("{etcdctl} put key value")).await;
    assert_has(
        &fail(&*sandbox, &format!("{etcdctl} del key")).await,
        "rule: etcd.test/*/DeleteRange",
    );
    let watch =
        format!("{etcdctl} watch --rev 1 key > seen & until grep value seen; do sleep 0.1; done");
    assert_eq!(run(&*sandbox, &watch).await, "value\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn reading_pods_goes_through_and_a_delete_from_any_client_waits_for_approval() {
    let Some([store, server, _]) = programs(["etcd", "kube-apiserver", "kubectl"]) else { return };
    let directory = certified_directory(false);
    let port = free_port();
    let root = directory.path();
    let (_etcd, store) = etcd(&store, directory.path());
    on_host(
        root,
        "echo admin-token,admin,1,system:masters > tokens; openssl genrsa -out accounts.key 2048 2>/dev/null",
    );
    let arguments = format!(
        "--etcd-servers http://127.0.0.1:{store} --bind-address 127.0.0.1 --advertise-address 192.0.2.1 --endpoint-reconciler-type none
        --secure-port {port} --tls-cert-file cert.pem --tls-private-key-file key.pem --token-auth-file tokens --authorization-mode RBAC
        --service-account-issuer test --service-account-key-file accounts.key --service-account-signing-key-file accounts.key
        --service-cluster-ip-range 192.0.2.0/24 --disable-admission-plugins ServiceAccount"
    );
    let _server = Daemon::start(&server, &arguments, root, port);
    let admin = |script: &str| {
        let kubectl = format!(
            "kubectl --kubeconfig /dev/null --cache-dir cache -s https://127.0.0.1:{port} --certificate-authority cert.pem --token admin-token"
        );
        on_host(root, &format!("k() {{ {kubectl} \"$@\"; }}; {script}"))
    };
    admin(
        "for try in $(seq 200); do k get --raw /readyz && k get namespace default && break; sleep 0.3; done 2>/dev/null
        k create serviceaccount agent; k create clusterrolebinding agent --clusterrole cluster-admin --serviceaccount default:agent
        k run one --image none; k run two --image none; k create secret generic login --from-literal a=b",
    );

    // Only the rules on requests are in play, as for a client that no rule on commands knows.
    let policy = format!(
        "extends = ['kubernetes-readonly']\ncommands = {{ default = 'allow', allow = ['kubectl delete'] }}
        network = {{ services.kubernetes = 'https://127.0.0.1:{port}', ca = [{:?}] }}
        credentials.cluster = {{ source = 'kubernetes:default/agent', hosts = ['127.0.0.1:{port}'] }}",
        root.join("cert.pem")
    );
    let broker = KubernetesBroker::new(&format!("https://127.0.0.1:{port}"), "admin-token")
        .unwrap()
        .with_ca(root.join("cert.pem"));
    let (approver, mut requests) = approval::channel();
    let sandbox =
        builder().policy(Rules::from_toml(&policy).unwrap()).broker("kubernetes", broker.unwrap());
    let sandbox = sandbox
        .approver(approver)
        .env("API", format!("https://127.0.0.1:{port}/api/v1/namespaces/default"))
        .create()
        .await
        .unwrap();
    assert_eq!(run(&*sandbox, "kubectl get pods -o name").await, "pod/one\npod/two\n");
    assert_has(&run(&*sandbox, "kubectl auth whoami").await, "system:serviceaccount:default:agent");

    let python = "python3 -c 'import os, urllib.request as r; r.urlopen(r.Request(os.environ[\"API\"] + \"/pods/two\", method=\"DELETE\"))'";
    for (script, asked, is_approved, left) in [
        ("kubectl delete pod one", "DELETE", false, "pod/one\npod/two\n"),
        (python, "DELETE", false, "pod/one\npod/two\n"),
        ("curl -f $API/%73ecrets/login", "GET", false, "pod/one\npod/two\n"),
        ("curl -f $API/pods/one/exec?command=sh", "GET", false, "pod/one\npod/two\n"),
        ("kubectl delete pod one", "DELETE", true, "pod/two\n"),
        (python, "DELETE", true, ""),
    ] {
        let before = admin("k get pods -o name");
        let child = sandbox.spawn(Command::shell(script)).await.unwrap();
        let pending = requests.next().await.unwrap();
        assert!(
            pending.request().action.to_string().starts_with(asked)
                && admin("k get pods -o name") == before
        );
        pending.answer(if is_approved {
            Approval::once("operator")
        } else {
            Approval::refused("operator")
        });
        let output = child.wait_with_output().await.unwrap();
        assert_eq!(
            (output.success(), &*admin("k get pods -o name")),
            (is_approved, left),
            "{output:?}"
        );
    }

    // With no broker of the application's, the host's kubeconfig is used.
    admin(&format!(
        "export KUBECONFIG=own; kubectl config set-cluster c --server https://127.0.0.1:{port} --certificate-authority cert.pem
        kubectl config set-credentials u --token admin-token; kubectl config set-context x --cluster c --user u; kubectl config use-context x"
    ));
    std::fs::write(root.join("policy.toml"), policy).unwrap();
    let settings = [
        ("KUBECONFIG", root.join("own")),
        ("KUBECACHEDIR", root.join("cache")),
        ("POLICY", root.join("policy.toml")),
    ];
    crate::support::run_again(
        "network::cluster::the_hosts_kubeconfig_can_issue_the_token",
        &[],
        settings,
    );
}

#[tokio::test]
#[ignore = "the test above runs it, with its variables"]
async fn the_hosts_kubeconfig_can_issue_the_token() {
    let sandbox = builder()
        .policy(Rules::from_file(std::env::var("POLICY").unwrap()).unwrap())
        .create()
        .await
        .unwrap();
    assert_has(&run(&*sandbox, "kubectl auth whoami").await, "system:serviceaccount:default:agent");
}
