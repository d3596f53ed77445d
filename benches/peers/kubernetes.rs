//! The Kubernetes backend beside `kubectl`, with the same pod. It needs `scripts/cluster/run`.

use std::process::{Command as Program, Stdio};

use cofferdam::{Command, SandboxBuilder};
use serde_json::json;

use crate::cluster::{BUSYBOX, Namespace};
use crate::contenders::{Bench, run};
use crate::measure::{Target, compare, medians, timed};

fn kubectl(arguments: &[&str]) {
    run(Program::new("kubectl")
        .args(["-n", "bench"])
        .args(arguments)
        .stdin(Stdio::null())
        .stderr(Stdio::null()));
}

pub(crate) fn start_and_live(bench: &Bench) {
    if std::env::var_os("COFFERDAM_TEST_CLUSTER").is_none() {
        return;
    }
    let namespace = Namespace::new("bench");
    let builder = SandboxBuilder::new(namespace.backend(BUSYBOX));
    let sandbox = bench.runtime.block_on(builder.create()).unwrap();
    let name = format!("cofferdam-{}", sandbox.id());
    let [ours, theirs] = medians(
        51,
        [&mut || timed(|| bench.exec(&*sandbox, Command::new("true"))), &mut || {
            timed(|| kubectl(&["exec", &name, "-c", "sandbox", "--", "true"]))
        }],
    );
    compare(
        "Kubernetes: `true` in a live pod",
        ours,
        ("`kubectl exec`", theirs),
        Target::SpeedAtLeast(10.0),
        &[],
    );

    let mut spec = namespace.pod(&*sandbox)["spec"].take();
    bench.runtime.block_on(sandbox.destroy()).unwrap();
    spec["nodeName"] = json!(null);
    spec["containers"][0]["command"] = json!(["true"]);
    spec["initContainers"][0]["stdin"] = json!(false);
    spec["containers"][0]["stdin"] = json!(false);
    let overrides = json!({ "spec": spec }).to_string();
    let mut count = 0;
    let once = || {
        let sandbox = bench.runtime.block_on(builder.create()).unwrap();
        bench.exec(&*sandbox, Command::new("true"));
        bench.runtime.block_on(sandbox.destroy()).unwrap();
    };
    let mut peer = || {
        count += 1;
        timed(|| {
            kubectl(&[
                "run",
                &format!("peer-{count}"),
                "--image",
                BUSYBOX,
                "--restart=Never",
                "--attach",
                "--rm",
                "--overrides",
                &overrides,
            ])
        })
    };
    let [ours, theirs] = medians(11, [&mut || timed(once), &mut peer]);
    compare(
        "Kubernetes: create, run `true`, destroy",
        ours,
        ("`kubectl run --rm`", theirs),
        Target::AtMost(1.2),
        &[],
    );
}
