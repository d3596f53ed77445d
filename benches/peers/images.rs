//! The process backend on a Debian image, beside runc and Docker.

use std::fs;
use std::path::Path;

use cofferdam::images::ImageStore;
use cofferdam::{Command, ProcessBackend, Rules, SandboxBuilder};
use serde_json::{Value, json};

use crate::contenders::{Bench, command, run};
use crate::engine::docker;
use crate::fixtures::{Registry, build, fetched, gzip, package_repository};
use crate::measure::{Target, compare, medians, timed, verdict};
use crate::servers::programs;
use crate::support::on_host;

/// With what they need, these are 31 packages in Debian 12.
const PACKAGES: &str = "binutils man-db openssh-client redis-server sudo";

pub(crate) fn all(bench: &Bench) {
    let (Some(root), Some(registry)) = (fetched("debian-small.tar"), Registry::start(false)) else {
        return;
    };
    let mut plain = fs::read(&root).unwrap();
    // With padding of its own, the layer is not one that the engine has from an earlier run.
    plain.resize(plain.len() + 512 * (std::process::id() as usize % 2000), 0);
    let image = build(&[(&gzip(&plain), &plain)], &[]);
    let name = bench.runtime.block_on(registry.push("debian", "small", &image));
    let backend = ProcessBackend::new().image(&name).cache_dir(bench.path("cache/cofferdam"));

    pull(bench, &name);
    docker(&format!("pull -q {name}"));
    start(bench, &backend, &name, &root);
    disk(bench, &backend);
    install(bench, &backend, &name);
    docker(&format!("rmi {name}"));
}

fn docker_command(arguments: &str, argv: &[&str]) -> std::process::Command {
    command("docker".as_ref(), Path::new("/"), arguments, argv)
}

fn pull(bench: &Bench, name: &str) {
    let store = ImageStore::open(bench.path("pulled")).unwrap();
    // Neither pays for what the other has left unwritten.
    let settle = || on_host("/".as_ref(), "sync");
    let mut ours = || {
        settle();
        let took = timed(|| drop(bench.runtime.block_on(store.pull(name)).unwrap()));
        bench.runtime.block_on(store.remove(name)).map(|()| took).unwrap()
    };
    let mut theirs = || {
        settle();
        let took = timed(|| run(&mut docker_command("pull -q", &[name])));
        docker(&format!("rmi {name}"));
        took
    };
    let [ours, theirs] = medians(7, [&mut ours, &mut theirs]);
    compare("image: pull and unpack", ours, ("`docker pull`", theirs), Target::AtMost(1.0), &[]);
}

fn start(bench: &Bench, backend: &ProcessBackend, name: &str, root: &Path) {
    let Some([runc]) = programs(["runc"]) else { return };
    let bundle = bench.path("bundle");
    fs::create_dir_all(bundle.join("rootfs")).unwrap();
    on_host(&bundle, &format!("tar -xf {} -C rootfs; {} spec", root.display(), runc.display()));
    let mut config: Value =
        serde_json::from_slice(&fs::read(bundle.join("config.json")).unwrap()).unwrap();
    config["process"]["terminal"] = json!(false);
    config["process"]["args"] = json!(["true"]);
    fs::write(bundle.join("config.json"), config.to_string()).unwrap();

    let once = |builder: &SandboxBuilder| {
        let sandbox = bench.runtime.block_on(builder.create()).unwrap();
        bench.exec(&*sandbox, Command::new("true"));
        bench.runtime.block_on(sandbox.destroy()).unwrap();
    };
    let plain = SandboxBuilder::new(backend.clone());
    let with_root = plain.clone().policy(Rules::from_toml("system.root = 'allow'").unwrap());
    let work = bench.workspace("small", 2, 10);
    let mut cli =
        bench.cli_with(&work, &format!("run -q --backend process --image {name} --"), &["true"]);
    cli.env("XDG_CACHE_HOME", bench.path("cache"));
    let container = format!("cofferdam-bench-{}", std::process::id());
    let [ours, with_root, cli, runc, engine] = medians(
        41,
        [
            &mut || timed(|| once(&plain)),
            &mut || timed(|| once(&with_root)),
            &mut || timed(|| run(&mut cli)),
            &mut || timed(|| run(&mut command(&runc, &bundle, "--root state run", &[&container]))),
            &mut || timed(|| run(&mut docker_command("run --rm --network none", &[name, "true"]))),
        ],
    );
    let measure = "image: create, run `true`, destroy";
    let others = [("with root granted", with_root), ("`cofferdam run`", cli)];
    compare(measure, ours, ("`runc run`", runc), Target::AtMost(0.3), &others);
    compare(measure, ours, ("`docker run --rm`", engine), Target::SpeedAtLeast(20.0), &[]);
}

fn disk(bench: &Bench, backend: &ProcessBackend) {
    let scratch = bench.path("scratch");
    fs::create_dir(&scratch).unwrap();
    let used = || -> u64 {
        let total = on_host(&scratch, "du -csB1 . ../cache | tail -n 1 | cut -f 1");
        total.trim().parse().unwrap()
    };
    let builder = SandboxBuilder::new(backend.clone().scratch_dir(&scratch));
    let builder = builder.policy(Rules::from_toml("system.root = 'allow'").unwrap());
    let before = used();
    let sandboxes: Vec<_> =
        (0..100).map(|_| bench.runtime.block_on(builder.create()).unwrap()).collect();
    for sandbox in &sandboxes {
        bench.exec(&**sandbox, Command::new("true").user("root"));
    }
    let each = (used() - before) / 100;
    println!(
        "| image: disk for each of 100 live sandboxes | {} kB | | | under 1 MB: {} | |",
        each / 1000,
        verdict(each < 1_000_000)
    );
    for sandbox in sandboxes {
        bench.runtime.block_on(sandbox.destroy()).unwrap();
    }
}

fn install(bench: &Bench, backend: &ProcessBackend, name: &str) {
    let Some((_server, url)) = package_repository(&bench.path("")) else { return };
    let script = format!(
        "export DEBIAN_FRONTEND=noninteractive; echo deb [trusted=yes] {url} / > /etc/apt/sources.list
        before=$(dpkg-query -W | wc -l); apt-get update; apt-get install -y {PACKAGES}
        test $(($(dpkg-query -W | wc -l) - before)) -ge 30"
    );
    let policy =
        Rules::from_toml(&format!("system.root = 'allow'\npackages.debian.index = '{url}'"))
            .unwrap();
    let builder = SandboxBuilder::new(backend.clone()).policy(policy);
    let ours = || {
        let sandbox = bench.runtime.block_on(builder.create()).unwrap();
        bench.exec(&*sandbox, Command::new("sudo").args(["sh", "-ec", &script]));
        bench.runtime.block_on(sandbox.destroy()).unwrap();
    };
    let mut theirs = docker_command("run --rm --network host", &[name, "sh", "-ec", &script]);
    theirs.stderr(std::process::Stdio::null());
    let [ours, theirs] = medians(5, [&mut || timed(ours), &mut || timed(|| run(&mut theirs))]);
    compare(
        "image: `apt-get install` of 30 packages",
        ours,
        ("a plain container", theirs),
        Target::AtMost(1.2),
        &[],
    );
}

/// The first step installs packages, the second copies 500 files, and the last is a short command.
pub(crate) fn dockerfile(bench: &Bench) {
    let (Some(root), Some((_server, url))) =
        (fetched("debian-small.tar"), package_repository(&bench.path("")))
    else {
        return;
    };
    let context = bench.workspace("context", 50, 10);
    let policy = bench.path("build.toml");
    fs::write(&policy, format!("extends = ['debian']\npackages.debian.index = '{url}'")).unwrap();
    let name = format!("cofferdam-bench:{}", std::process::id());
    let ours = |options: &str| {
        let mut cli = bench.cli_with(&context, options, &[]);
        run(cli
            .env("XDG_CACHE_HOME", bench.path("build-cache"))
            .stderr(std::process::Stdio::null()));
    };
    ours(&format!("image import {} {name}-base", root.display()));
    docker(&format!("import {} {name}-base", root.display()));
    let text = format!(
        "FROM {name}-base\nLABEL {name}=1\nRUN echo deb [trusted=yes] {url} / > /etc/apt/sources.list && apt-get update \
         && apt-get install -y {PACKAGES}\nWORKDIR /app\nCOPY . .\nARG WORD\nRUN echo $WORD > word"
    );
    fs::write(context.join("Dockerfile"), text).unwrap();

    let built = std::cell::Cell::new(0);
    for (measure, step) in
        [("a build whose last step has changed", 1), ("a build with nothing changed", 0)]
    {
        let options = || format!("--build-arg WORD={}", built.replace(built.get() + step));
        let mut with_ours = || {
            timed(|| {
                ours(&format!("image build --policy {} {} . {name}", policy.display(), options()))
            })
        };
        let mut with_docker = || {
            let arguments =
                format!("build -q --network host {} -t {name} {}", options(), context.display());
            timed(|| run(docker_command(&arguments, &[]).stderr(std::process::Stdio::null())))
        };
        let [ours, theirs] = medians(9, [&mut with_ours, &mut with_docker]);
        compare(measure, ours, ("`docker build`", theirs), Target::AtMost(0.5), &[]);
    }
    on_host(
        "/".as_ref(),
        &format!(
            "docker rmi {name} $(docker images -qf dangling=true -f label={name}) {name}-base"
        ),
    );
    ours(&format!("image rm build-cache {name} {name}-base"));
}
