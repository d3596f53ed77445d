//! What the gateway costs, on loopback. The client is curl, and the server nginx.

use std::fs;
use std::path::Path;

use cofferdam::{Command, Rules, Sandbox, SandboxBuilder, Workspace};

use crate::contenders::{Bench, command, run};
use crate::measure::{Seconds, Target, compare, medians, timed, verdict};
use crate::servers::{Daemon, SECRET, Site, free_port, programs};
use crate::support::builder;
use crate::{crowd, footprint};

const REQUESTS: usize = 3000;

/// `www` is inspected and gets a credential. `files` is passed through.
const POLICY: &str = "network.allow = ['*.site.test:PORT']\ncredentials.site = { source = 'file:TOKEN', hosts = ['www.site.test'] }";

pub(crate) struct Stage {
    site: Site,
    proxy: (Daemon, u16),
}

impl Stage {
    pub(crate) fn set() -> Option<Self> {
        let site = Site::start()?;
        let [tinyproxy] = programs(["tinyproxy"])?;
        let port = free_port();
        let settings =
            format!(r"printf 'Port {port}\nListen 127.0.0.1\nLogLevel Error\n' > proxy.conf");
        site.prepare(&format!(
            "truncate -s 1000000000 www/large; echo {SECRET} > token; {settings}"
        ));
        Some(Self {
            proxy: (
                Daemon::start(&tinyproxy, "-d -c proxy.conf", site.directory.path(), port),
                port,
            ),
            site,
        })
    }

    fn policy(&self) -> String {
        POLICY.replace("TOKEN", self.site.directory.path().join("token").to_str().unwrap())
    }

    pub(crate) fn rules(&self) -> Rules {
        self.site.policy(&self.policy())
    }

    fn builder(&self) -> SandboxBuilder {
        builder().policy(self.rules())
    }

    fn arguments(&self, host: &str, path: &str) -> String {
        self.site.fill(&format!(
            "-fsS --http1.1 -o /dev/null --oauth2-bearer {SECRET} https://{host}:PORT{path}"
        ))
    }

    pub(crate) fn inside(
        &self,
        bench: &Bench,
        sandbox: &dyn Sandbox,
        name: &str,
        path: &str,
    ) -> Seconds {
        let arguments = self.arguments(&format!("{name}.site.test"), path).replace(SECRET, "none");
        timed(|| bench.exec(sandbox, Command::new("curl").args(arguments.split(' '))))
    }

    fn outside(&self, is_proxied: bool, path: &str) -> Seconds {
        let proxy =
            if is_proxied { format!("-x 127.0.0.1:{}", self.proxy.1) } else { String::new() };
        let arguments = format!("--cacert cert.pem {proxy} {}", self.arguments("127.0.0.1", path));
        timed(|| run(&mut command("curl".as_ref(), self.site.directory.path(), &arguments, &[])))
    }
}

pub(crate) fn download(bench: &Bench) {
    let Some(stage) = Stage::set() else { return };
    let sandbox = bench.runtime.block_on(stage.builder().create()).unwrap();
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let [passed, inspected, proxied, direct] = medians(
        5,
        [
            &mut || stage.inside(bench, &*sandbox, "files", "/large"),
            &mut || stage.inside(bench, &*sandbox, "www", "/large"),
            &mut || stage.outside(true, "/large"),
            &mut || stage.outside(false, "/large"),
        ],
    );
    compare(
        "1 GB download, passed through",
        passed,
        ("tinyproxy", proxied),
        Target::SpeedAtLeast(0.8),
        &[("direct", direct)],
    );
    compare(
        "1 GB download, inspected",
        inspected,
        ("direct", direct),
        Target::SpeedAtLeast(0.4),
        &[],
    );
    footprint::host_peak();
}

/// What one request takes is found from a run of many, less a run of one.
pub(crate) fn request(bench: &Bench) {
    let Some(stage) = Stage::set() else { return };
    let sandbox = bench.runtime.block_on(stage.builder().create()).unwrap();
    let each = |time: &dyn Fn(&str) -> Seconds| {
        Some((time(&format!("/api?[0-{REQUESTS}]"))? - time("/api")?) / REQUESTS as f64)
    };
    let [ours, proxied, direct] = medians(
        9,
        [
            &mut || each(&|path| stage.inside(bench, &*sandbox, "www", path)),
            &mut || each(&|path| stage.outside(true, path)),
            &mut || each(&|path| stage.outside(false, path)),
        ],
    );
    let added = |time: Seconds| Some(time? - direct?);
    let measure = "added to a kept-alive request, inspected, with a credential";
    compare(
        measure,
        added(ours),
        ("tinyproxy", added(proxied)),
        Target::AtMost(1.8),
        &[("a direct request", direct)],
    );
}

pub(crate) fn start(bench: &Bench) {
    let Some(stage) = Stage::set() else { return };
    let work = bench.workspace("small", 2, 10);
    let once = |builder: SandboxBuilder| {
        let builder = builder.workspace(Workspace::copy_on_write(&work));
        timed(|| {
            let sandbox = bench.runtime.block_on(builder.create()).unwrap();
            bench.exec(&*sandbox, Command::new("true"));
            bench.runtime.block_on(sandbox.destroy()).unwrap();
        })
    };
    let file = stage.site.directory.path().join("policy.toml");
    fs::write(&file, stage.site.fill(&stage.policy())).unwrap();
    let cli = |options: &str, policy: &Path| {
        timed(|| {
            run(&mut bench.cli_with(
                &work,
                &options.replace("FILE", policy.to_str().unwrap()),
                &["true"],
            ))
        })
    };
    let [with, without, cli_with, cli_without] = medians(
        200,
        [
            &mut || once(stage.builder()),
            &mut || once(builder()),
            &mut || cli("run --policy FILE --", &file),
            &mut || cli("run --", &file),
        ],
    );
    compare(
        "library: start with an allow-list and a credential",
        with,
        ("without", without),
        Target::AtMost(1.2),
        &[],
    );
    compare(
        "`cofferdam run`, likewise",
        cli_with,
        ("without", cli_without),
        Target::AtMost(1.2),
        &[],
    );
}

pub(crate) fn connections(bench: &Bench) {
    crowd::raise_descriptor_limit();
    let Some(site) = Site::start() else { return };
    let (worked, left) = bench.runtime.block_on(crowd::crowd(&site));
    let result = verdict((worked, left) == (1000, 0));
    println!(
        "| 1,000 connections at once | {worked} work, {left} descriptors left | | | all, and none: {result} | |"
    );
}
