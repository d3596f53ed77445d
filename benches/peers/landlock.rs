//! What the Landlock tier costs, where the guest makes each connection for the command.

use cofferdam::{Command, ProcessBackend, SandboxBuilder, Tier, Workspace};

use crate::contenders::{Bench, command, run};
use crate::egress::Stage;
use crate::governed::{BUILD, c_project};
use crate::measure::{Target, compare, medians, timed};

fn builder(tier: Tier) -> SandboxBuilder {
    SandboxBuilder::new(ProcessBackend::new().tier(tier))
}

pub(crate) fn download(bench: &Bench) {
    let Some(stage) = Stage::set() else { return };
    let [landlock, namespaces] = [Tier::Landlock, Tier::Namespaces]
        .map(|tier| bench.runtime.block_on(builder(tier).policy(stage.rules()).create()).unwrap());
    for (name, how) in [("files", "passed through"), ("www", "inspected")] {
        let [ours, theirs] = medians(
            5,
            [&mut || stage.inside(bench, &*landlock, name, "/large"), &mut || {
                stage.inside(bench, &*namespaces, name, "/large")
            }],
        );
        let measure = format!("Landlock tier: 1 GB download, {how}");
        compare(&measure, ours, ("the namespace tier", theirs), Target::SpeedAtLeast(0.8), &[]);
    }
}

pub(crate) fn build(bench: &Bench) {
    let Some(work) = c_project(bench) else { return };
    let builder = builder(Tier::Landlock).workspace(Workspace::copy_on_write(&work));
    let inside = || {
        let sandbox = bench.runtime.block_on(builder.clone().create()).unwrap();
        bench.exec(&*sandbox, Command::shell(BUILD));
        bench.runtime.block_on(sandbox.destroy()).unwrap();
    };
    let bare = || {
        run(command("/bin/sh".as_ref(), &work, "-c", &[BUILD]).env_clear().env("PATH", "/usr/bin"))
    };
    let [ours, bare] = medians(5, [&mut || timed(inside), &mut || timed(bare)]);
    compare("Landlock tier: a C build", ours, ("bare", bare), Target::AtMost(1.1), &[]);
}
