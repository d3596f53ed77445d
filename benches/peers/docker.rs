//! The Docker backend beside the `docker` command, with the same hardening, volumes and image.

use std::path::Path;
use std::process::Command as Program;
use std::time::Duration;

use cofferdam::{Command, DockerBackend, Pool, SandboxBuilder};

use crate::contenders::{Bench, command, run};
use crate::engine::{busybox, docker};
use crate::measure::{Target, compare, medians, timed};

const HARDENED: &str = "--rm -u 1000:1000 --cap-drop ALL --security-opt no-new-privileges --read-only --network none --ipc private \
                        --cgroupns private --log-driver none --cpus 2 --memory 4g --memory-swap 4g --pids-limit 1000 \
                        -v /workspace -v /tmp -v /home/sandbox";

fn cli(arguments: &str) -> Program {
    command("docker".as_ref(), Path::new("/"), arguments, &[])
}

pub(crate) fn start(bench: &Bench) {
    let Some(image) = busybox("", &[]) else { return };
    let builder = SandboxBuilder::new(DockerBackend::new(&image));
    let pool = bench.runtime.block_on(async { Pool::new(builder.clone(), 1) }).unwrap();
    let work = bench.workspace("small", 2, 10);
    // Nobody else is timed while the pool refills.
    let refill = || {
        bench.runtime.block_on(async {
            while pool.ready() == 0 {
                tokio::time::sleep(Duration::from_millis(5)).await
            }
        })
    };
    refill();
    let once = || {
        let sandbox = bench.runtime.block_on(builder.create()).unwrap();
        bench.exec(&*sandbox, Command::new("true"));
        bench.runtime.block_on(sandbox.destroy()).unwrap();
    };
    let mut warm = || {
        let mut taken = None;
        let time = timed(|| {
            bench.exec(
                &**taken.insert(bench.runtime.block_on(pool.take("task")).unwrap()),
                Command::new("true"),
            )
        });
        bench.runtime.block_on(taken?.destroy()).unwrap();
        refill();
        time
    };
    let [library, own_cli, warm, peer] = medians(
        21,
        [
            &mut || timed(once),
            &mut || {
                timed(|| {
                    run(&mut bench.cli_with(
                        &work,
                        &format!("run -q --backend docker --image {image} --"),
                        &["true"],
                    ))
                })
            },
            &mut warm,
            &mut || timed(|| run(&mut cli(&format!("run {HARDENED} {image} true")))),
        ],
    );
    let peer = ("`docker run --rm`", peer);
    compare(
        "Docker: create, run `true`, destroy",
        library,
        peer,
        Target::AtMost(1.0),
        &[("`cofferdam run`", own_cli)],
    );
    compare("Docker: first command from a warm pool", warm, peer, Target::SpeedAtLeast(30.0), &[]);
    bench.runtime.block_on(pool.close()).unwrap();
}

pub(crate) fn live(bench: &Bench) {
    let Some(image) = busybox("", &[]) else { return };
    let sandbox =
        bench.runtime.block_on(SandboxBuilder::new(DockerBackend::new(&image)).create()).unwrap();
    let peer = docker(&format!("run -d {HARDENED} {image} sleep 600"));
    let [ours, theirs] = medians(
        101,
        [&mut || timed(|| bench.exec(&*sandbox, Command::new("true"))), &mut || {
            timed(|| run(&mut cli(&format!("exec {peer} true"))))
        }],
    );
    compare(
        "Docker: `true` in a live sandbox",
        ours,
        ("`docker exec`", theirs),
        Target::SpeedAtLeast(20.0),
        &[],
    );

    let tree = bench.workspace("copied", 200, 50);
    let number = std::cell::Cell::new(0);
    let target = || format!("/workspace/{}", number.replace(number.get() + 1));
    let [ours, theirs] = medians(
        7,
        [
            &mut || {
                timed(|| {
                    assert_eq!(
                        bench
                            .runtime
                            .block_on(sandbox.copy_in(&tree, target()))
                            .unwrap()
                            .files
                            .len(),
                        10_000
                    )
                })
            },
            &mut || {
                timed(|| run(&mut cli(&format!("cp -q {} {peer}:{}", tree.display(), target()))))
            },
        ],
    );
    compare(
        "Docker: copy in 10,000 files",
        ours,
        ("`docker cp`", theirs),
        Target::AtMost(1.0),
        &[],
    );
    docker(&format!("rm -fv {peer}"));
    bench.runtime.block_on(sandbox.destroy()).unwrap();
}
