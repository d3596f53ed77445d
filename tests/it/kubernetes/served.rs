//! `cofferdam serve` on the cluster, through E2B's SDK.

use cofferdam::kubernetes::server_manifests;

use super::cluster::{BUSYBOX, Namespace, state};

const SERVE: &str = r#"
export HOME=$PWD/served E2B_API_KEY=made-up-key-of-the-test E2B_API_URL=http://127.0.0.1:8700 E2B_SANDBOX_URL=http://127.0.0.1:8700
mkdir -p $HOME; echo $E2B_API_KEY > $HOME/keys
until_true() { for _ in $(seq 900); do eval "$1" && return; sleep 0.1; done; echo "never: $1"; cat $HOME/log; exit 1; }
serve() {
    KUBECONFIG=served.kubeconfig "$COFFERDAM" serve --api-key-file $HOME/keys --backend kubernetes --namespace served \
        --image $IMAGE "$@" >> $HOME/log 2>&1 &
    server=$!
    until_true 'curl -sf --noproxy "*" $E2B_API_URL/health > /dev/null'
}
sdk() { env -u HTTP_PROXY -u http_proxy "$COFFERDAM_TOOLS/workloads/bin/python" -c "from e2b import Sandbox; sh = ['/bin/sh', '-c']; $1"; }
pods() { k get pods -o name | wc -l; }
"#;

#[test]
#[ignore = "needs scripts/cluster/run"]
fn a_server_that_is_killed_loses_nothing_that_it_kept_and_leaves_no_pod() {
    let namespace = Namespace::new("served");
    let binary = std::env::current_exe().unwrap().parent().unwrap().with_file_name("cofferdam");
    let script = r#"
        serve --warm 1
        until_true 'curl -s --noproxy "*" -H "X-API-Key: $E2B_API_KEY" $E2B_API_URL/metrics | grep -q "warm.} 1"'
        warm=$(k get pods -o name)
        sdk "s = Sandbox.create(); s.files.write('a', 'kept '); s.commands.run('echo too > /tmp/b', shell=sh)
s.create_snapshot('ready'); s.pause(); Sandbox.create()"
        until_true "! k get pods -o name | grep -qx $warm"
        old=$(k get pods -o name)
        kill -KILL $server
        until_true '! k get pods --no-headers | grep -q Running'

        serve
        until_true '[ $(pods) = 0 ]'
        sdk "[paused] = Sandbox.list().next_items()
for s in Sandbox.connect(paused.sandbox_id), Sandbox.create('ready'): print(s.commands.run('cat a /tmp/b', shell=sh).stdout, end='')"
        kill $server; wait $server
        test -n "$old"; until_true '[ $(pods) = 0 ]'
    "#;
    let whole = format!("COFFERDAM={binary:?} IMAGE={BUSYBOX}\n{SERVE}\n{script}");
    assert_eq!(namespace.sh(&whole), "kept too\nkept too\n");
}

#[test]
#[ignore = "needs scripts/cluster/run"]
fn the_servers_manifests_are_admitted_and_give_it_only_the_sandboxes_namespace() {
    let namespace = Namespace::new("hosted");
    let options = ["--image", "a\": $(HOME) $IMAGE"].map(String::from);
    let text = server_manifests("hosted", "localhost/server:1", &options).unwrap();
    std::fs::write(state().join("server.yaml"), text).unwrap();
    let script = r#"kubectl apply --warnings-as-errors -f server.yaml > /dev/null
        kubectl -n hosted-server get deployment cofferdam -o jsonpath='{.spec.template.spec.containers[0].args[1]}'; echo
        for place in hosted hosted-server; do
            kubectl -n $place auth can-i create pods --as system:serviceaccount:hosted-server:cofferdam || :
        done
        kubectl -n hosted-server delete deployment cofferdam > /dev/null"#;
    assert_eq!(namespace.sh(script), "a\": $$(HOME) $$IMAGE\nyes\nno\n");
}
