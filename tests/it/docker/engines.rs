//! Engines that the tests start, as root, in namespaces where the machine's settings are read-only.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use cofferdam::{DockerBackend, Error, Level, Restriction, Rules, SandboxBuilder, Workspace};
use rustix::process::Signal;

use super::host::busybox_root;
use super::{create, refusal};
use crate::servers::{Daemon, free_port, programs};
use crate::support::{assert_has, eventually, on_host, run, run_again, runs_as};

/// Its cgroups are beneath our own, and all that it starts ends with it.
const APART: &str = r#"
    [ $$ = 1 ]
    mount -t tmpfs none /run; mount -t tmpfs none /dev/shm; mount -t tmpfs none /var/lib; mount --bind -o ro /proc/sys /proc/sys
    [ ! -d etc ] || mount -t overlay -o lowerdir=etc:/etc none /etc
    groups=$(grep -E '^\S+ /sys/fs/cgroup\S* cgroup2? ' /proc/self/mounts)
    echo "$groups" | while read -r _ place kind options _; do umount "$place"; mount -t "$kind" -o "$options" cgroup "$place"; done
    trap 'kill -9 -1; sleep 1; find /sys/fs/cgroup -depth -type d -path "*/$PARENT*" -delete; exit' TERM EXIT
    "$@" & wait
"#;

struct OwnEngine {
    daemon: Option<Daemon>,
    parent: String,
    socket: String,
}

impl OwnEngine {
    async fn start(directory: &Path, program: &Path, arguments: &str) -> Self {
        let parent = format!("cofferdam-test-{}", free_port());
        let socket = directory.join("socket");
        let arguments =
            arguments.replace("DIR", directory.to_str().unwrap()).replace("PARENT", &parent);
        let mut command = Command::new("unshare");
        // `unshare` passes no signal on, and the shell is PID 1, so it is told by the death of its parent.
        command
            .args([
                "--mount",
                "--cgroup",
                "--pid",
                "--mount-proc",
                "--kill-child=TERM",
                "sh",
                "-ec",
                APART,
                "sh",
            ])
            .arg(program);
        command
            .args(arguments.split_whitespace())
            .env("PARENT", &parent)
            .env("CONTAINERS_CONF", directory.join("containers.conf"));
        let daemon = Daemon::spawn(&mut command, directory, "engine").ending_by(Signal::KILL);
        eventually("the engine listens", || UnixStream::connect(&socket).is_ok()).await;
        let engine =
            Self { daemon: Some(daemon), parent, socket: format!("unix://{}", socket.display()) };
        on_host(
            directory,
            &format!("docker -H {} import root.tar localhost/small:1", engine.socket),
        );
        engine
    }

    fn backend(&self) -> DockerBackend {
        DockerBackend::new("localhost/small:1")
            .host(&self.socket)
            .cgroup_parent(format!("/{}", self.parent))
    }

    fn left(&self) -> String {
        on_host(
            "/".as_ref(),
            &format!("docker -H {0} ps -aq; docker -H {0} volume ls -q", self.socket),
        )
    }

    async fn stop(&mut self) {
        self.daemon = None;
        eventually("its cgroups are gone", || {
            on_host("/".as_ref(), &format!("find /sys/fs/cgroup -name {} || :", self.parent))
                .is_empty()
        })
        .await;
    }
}

/// Commands, files, changes and the gateway, in each mode that needs no mount of the host's.
async fn work_on(backend: DockerBackend, rules: Option<&str>) {
    let work = tempfile::tempdir().unwrap();
    on_host(work.path(), "echo a > a; echo HUSH > .env");
    let url = crate::mock::serve(|_| std::future::ready(("200 OK".into(), "reached".into()))).await;
    let port = url.rsplit(':').next().unwrap();
    let builder = SandboxBuilder::new(backend).waive(Restriction::Threads);
    let policy = rules.map(|rules| Rules::from_toml(&format!("{rules}\n[network]\nallow = ['a.test:{port}', 'localhost:{port}']\nhosts.'a.test' = '127.0.0.1'")));
    let builder =
        policy.into_iter().fold(builder, |builder, policy| builder.policy(policy.unwrap()));
    for (mode, changed) in
        [(Workspace::read_only(&work), ""), (Workspace::copy_on_write(&work), "M a")]
    {
        let sandbox = builder.clone().workspace(mode).create().await.unwrap();
        assert_eq!(
            run(&*sandbox, "cat a; ls -A; id -u; touch /tmp/a ~/a; (echo b > a) 2>/dev/null || :")
                .await,
            "a\na\n1000\n"
        );
        assert_eq!(
            sandbox.changes().await.unwrap().iter().map(ToString::to_string).collect::<String>(),
            changed
        );
        if rules.is_some() {
            assert_eq!(
                run(&*sandbox, &format!("wget -qO- http://a.test:{port} {url}; ! /bin/uname"))
                    .await,
                "reachedreached"
            );
        }
        sandbox.destroy().await.unwrap();
    }
}

const CERTIFICATES: &str = "exec 2>/dev/null; mkdir client stranger
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'; leaf='-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:false'
    $new -subj /CN=root -keyout ca.key -out ca.pem; cp ca.pem client; cp ca.pem stranger
    $new $leaf -subj /CN=engine -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem
    $new $leaf -subj /CN=client -addext extendedKeyUsage=clientAuth -keyout client/key.pem -out client/cert.pem";

#[tokio::test(flavor = "multi_thread")]
async fn a_docker_of_our_own_serves_tls_contexts_and_gvisor_and_may_stop() {
    if !runs_as(true) {
        return;
    }
    let Some([dockerd, runsc]) = programs(["dockerd", "runsc"]) else {
        return;
    };
    let Some(directory) = busybox_root("") else {
        return;
    };
    let root = directory.path();
    let port = free_port();
    let runtime = format!(
        r#"{{"runtimes": {{"runsc": {{"path": {runsc:?}, "runtimeArgs": ["--network=none"]}}}}}}"#
    );
    on_host(root, &format!("echo '{runtime}' > daemon.json; {CERTIFICATES}"));
    let arguments = format!(
        "--config-file daemon.json --data-root DIR/data --exec-root /run/engine --pidfile /run/pid --storage-driver vfs --cgroup-parent /PARENT
        --bridge none --iptables=false --ip-forward=false --ip-masq=false -H unix://DIR/socket
        -H tcp://127.0.0.1:{port} --tlsverify --tlscacert ca.pem --tlscert cert.pem --tlskey key.pem"
    );
    let mut engine = OwnEngine::start(root, &dockerd, &arguments).await;

    let remote = engine.backend().host(format!("tcp://127.0.0.1:{port}"));
    work_on(remote.clone().certificates(root.join("client")), Some("commands.deny = ['uname']"))
        .await;
    assert_has(&refusal(remote.clone()).await, "whether the engine wants TLS");
    assert_has(&refusal(remote.clone().certificates(root.join("stranger"))).await, "certificate");
    let error = SandboxBuilder::new(remote.certificates(root.join("client")))
        .readable("/usr/share")
        .create()
        .await
        .unwrap_err();
    assert_has(&error.to_string(), "is not on the engine's machine");

    let host = format!("tcp://127.0.0.1:{port}");
    let client = root.join("client").display().to_string();
    let config = root.join("config").display().to_string();
    on_host(
        root,
        &format!(
            "export DOCKER_CONFIG={config}; docker context create own --docker host={host},ca=ca.pem,cert=client/cert.pem,key=client/key.pem; docker context use own"
        ),
    );
    let by_variables =
        [("DOCKER_HOST", &*host), ("DOCKER_TLS_VERIFY", "1"), ("DOCKER_CERT_PATH", &client)];
    for variables in [&by_variables[..], &[("DOCKER_CONFIG", &config), ("DOCKER_HOST", "")]] {
        run_again("docker::engines::the_engine_is_found_by_itself", &[], variables.iter().copied());
    }

    // gVisor shows no cgroup, and has no user notification.
    let gvisor = engine.backend().runtime("runsc");
    let error = SandboxBuilder::new(gvisor.clone()).create().await.unwrap_err();
    assert!(
        matches!(error, Error::Unenforceable { restriction: Restriction::Threads, .. }),
        "{error}"
    );
    let waived = SandboxBuilder::new(gvisor.clone()).waive(Restriction::Threads);
    assert_has(
        &waived
            .clone()
            .policy(Rules::preset("coding").unwrap())
            .create()
            .await
            .unwrap_err()
            .to_string(),
        "cannot let the guest decide",
    );
    let sandbox = waived.create().await.unwrap();
    assert_eq!(
        [Restriction::Threads, Restriction::Memory].map(|it| sandbox.enforcement().level(it)),
        [Level::Absent, Level::Monitored]
    );
    assert_ne!(run(&*sandbox, "uname -r").await, on_host(root, "uname -r"));
    sandbox.destroy().await.unwrap();
    work_on(gvisor, None).await;
    eventually("nothing is left", || engine.left().is_empty()).await;

    let sandbox = create(engine.backend()).await;
    engine.stop().await;
    assert!(matches!(sandbox.exec(cofferdam::Command::new("true")).await, Err(Error::Ended(_))));
    assert_has(
        &sandbox.destroy().await.unwrap_err().to_string(),
        "cannot reach a container engine",
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "the test above runs it, with its variables"]
async fn the_engine_is_found_by_itself() {
    create(DockerBackend::new("localhost/small:1").pull(cofferdam::docker::Pull::Never))
        .await
        .destroy()
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn podman_works_through_its_socket() {
    if !runs_as(true) {
        return;
    }
    let Some([podman, conmon, _]) = programs(["podman", "conmon", "runc"]) else {
        return;
    };
    let Some(directory) = busybox_root("") else {
        return;
    };
    let root = directory.path();
    let settings = format!(
        "[containers]\ndefault_ulimits = []\n[engine]\nconmon_path = [{conmon:?}]\nruntime = 'runc'\ncgroup_manager = 'cgroupfs'\nevents_logger = 'file'\n"
    );
    std::fs::write(root.join("containers.conf"), settings).unwrap();
    on_host(
        root,
        r#"mkdir -p etc/containers; echo '{"default": [{"type": "insecureAcceptAnything"}]}' > etc/containers/policy.json"#,
    );
    let mut engine = OwnEngine::start(
        root,
        &podman,
        "--root DIR/data --storage-driver vfs system service --time 0 unix://DIR/socket",
    )
    .await;
    assert_has(&engine.backend().describe_engine().await.unwrap(), "Podman");
    work_on(engine.backend(), Some("commands.deny = ['uname']")).await;
    let sandbox = create(engine.backend().set_up("echo made > /note")).await;
    assert_eq!(
        (
            run(&*sandbox, "cat /note; ls /sys/devices/system/cpu").await.as_str(),
            sandbox.enforcement().level(Restriction::Memory)
        ),
        ("made\nonline\npossible\npresent\n", Level::Kernel)
    );
    drop(sandbox);
    eventually("nothing is left", || engine.left().is_empty()).await;
    engine.stop().await;
}
