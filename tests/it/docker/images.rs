use std::sync::{Arc, Mutex};

use cofferdam::audit::MemorySink;
use cofferdam::docker::{Progress, Pull};
use cofferdam::{
    ByteSize, Command, DockerBackend, Error, Limit, Limits, SandboxBuilder, Workspace,
};

use super::host::{busybox, busybox_root, container_of, debian, docker, labelled};
use super::{create, refusal};
use crate::servers::{Daemon, Site, free_port, programs};
use crate::support::{assert_has, eventually, on_host, run, run_again, shell};

#[tokio::test(flavor = "multi_thread")]
async fn an_image_with_no_shell_or_libc_works() {
    let Some(image) = busybox("mv bin/busybox echo; rm -r bin", &[]) else { return };
    let sandbox = create(DockerBackend::new(image)).await;
    assert_eq!(
        sandbox.exec(Command::new("/echo").arg("hi")).await.unwrap().stdout().bytes(),
        b"hi\n"
    );
    assert!(matches!(sandbox.exec(Command::shell(":")).await, Err(Error::ProgramNotFound { .. })));
    sandbox.write("a", "b").await.unwrap();
    assert_eq!(sandbox.changes().await.unwrap().iter().count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_images_own_settings_are_kept_or_set_aside_as_they_must_be() {
    let root = "mkdir -p etc data workspace/old tmp; chmod 777 data; echo seed > data/seed; touch tmp/old; echo app:x:501:20::/: > etc/passwd";
    let instructions = [
        "ENTRYPOINT [\"false\"]",
        "CMD [\"x\"]",
        "USER app",
        "ENV PATH=/bin GREETING=hello",
        "WORKDIR /data",
        "VOLUME /data /workspace /tmp",
    ];
    let Some(image) = busybox(
        root,
        &[&instructions[..], &["HEALTHCHECK --interval=1s CMD touch /tmp/checked"]].concat(),
    ) else {
        return;
    };
    let builder = SandboxBuilder::new(DockerBackend::new(image))
        .limits(Limits::new().with_disk(ByteSize::mib(5)));
    let sandbox = builder.create().await.unwrap();
    let look = "sleep 1.5; echo $GREETING $PWD $(id -un) $(id -u):$(id -g) $(cat /data/seed) $(find /workspace /tmp -mindepth 1); touch a /tmp/a";
    assert_eq!(run(&*sandbox, look).await, "hello /workspace sandbox 501:20 seed\n");
    assert_eq!(
        docker(&format!("inspect -f '{{{{.State.Health}}}}' {}", container_of(&*sandbox))),
        "<nil>"
    );
    assert_eq!(
        shell(&*sandbox, "for n in 1 2 3; do head -c 3000000 /dev/zero > /data/$n; done")
            .await
            .limit(),
        Some(Limit::Disk)
    );

    let work = tempfile::tempdir().unwrap();
    let read_only =
        builder.workspace(Workspace::read_only(&work).at("/srv/code")).create().await.unwrap();
    assert_eq!(
        run(&*read_only, "pwd; touch /tmp/a ~/a; ! touch a 2>/dev/null").await,
        "/srv/code\n"
    );
    for sandbox in [sandbox, read_only] {
        let volumes = docker(&format!(
            "inspect -f '{{{{range .Mounts}}}}{{{{.Name}}}} {{{{end}}}}' {}",
            container_of(&*sandbox)
        ));
        let label = format!("cofferdam.sandbox={}", sandbox.id());
        assert!(
            volumes.split(' ').all(|volume| labelled(&label).contains(&volume.into())),
            "{volumes}"
        );
        sandbox.destroy().await.unwrap();
        eventually("all is gone", || labelled(&label).is_empty()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_or_foreign_image_is_named_with_its_fix() {
    let Some(_) = busybox("", &[]) else { return };
    let Some(root) = busybox_root("") else { return };
    assert_has(
        &refusal(DockerBackend::new("cofferdam-test:absent").pull(Pull::Never)).await,
        "no image named cofferdam-test:absent; pull or build it",
    );
    for name in ["", "a b", "../containers/json", "a?all=1"] {
        assert_has(&refusal(DockerBackend::new(name)).await, "is no name like");
    }
    let name = format!("cofferdam-test:foreign-{}", std::process::id());
    let pack = format!(
        r#"echo '{{"architecture": "s390x", "os": "linux", "rootfs": {{"type": "layers", "diff_ids": ["sha256:'$(sha256sum < root.tar | cut -c-64)'"]}}}}' > config.json
        echo '[{{"Config": "config.json", "RepoTags": ["{name}"], "Layers": ["root.tar"]}}]' > manifest.json
        tar c manifest.json config.json root.tar | docker load"#
    );
    on_host(root.path(), &pack);
    let error = refusal(DockerBackend::new(&name)).await;
    docker(&format!("rmi {name}"));
    assert_has(&error, "is for linux/s390x");
}

#[test]
fn an_image_is_pulled_with_dockers_own_login() {
    let Some(image) = busybox("echo pulled > note", &[]) else {
        return;
    };
    let Some([registry]) = programs(["docker-registry"]) else {
        return;
    };
    let directory = tempfile::tempdir().unwrap();
    let port = free_port();
    // The bcrypt of "word", as the registry wants it.
    let users =
        r#"perl -e 'print "me:", crypt("word", q($2b$04$abcdefghijklmnopqrstuu)), "\n"' > users"#;
    let config = format!(
        "{{version: 0.1, http: {{addr: '127.0.0.1:{port}'}}, storage: {{filesystem: {{rootdirectory: data}}}}, auth: {{htpasswd: {{realm: test, path: users}}}}}}"
    );
    on_host(directory.path(), &format!("{users}; echo \"{config}\" > registry.yml"));
    let _registry = Daemon::start(&registry, "serve registry.yml", directory.path(), port);
    let name = format!("127.0.0.1:{port}/web");
    let push = format!(
        "echo word | docker login -u me --password-stdin 127.0.0.1:{port}; docker tag {image} {name}; docker push {name}; docker rmi {name}"
    );
    on_host(directory.path(), &format!("export DOCKER_CONFIG=$PWD; {push}"));
    run_again(
        "docker::images::pulling",
        &[],
        [("DOCKER_CONFIG", directory.path().to_str().unwrap()), ("IMAGE", &name)],
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "the test above runs it, with its variables"]
async fn pulling() {
    let name = std::env::var("IMAGE").unwrap();
    let pulls = Arc::new(Mutex::new(0));
    let counted = pulls.clone();
    let backend = DockerBackend::new(&name).on_progress(move |progress| {
        *counted.lock().unwrap() += u32::from(matches!(progress, Progress::Pulling { .. }))
    });
    assert_has(&refusal(backend.clone().pull(Pull::Never)).await, "no image named");
    for (pull, is_pulled) in [(Pull::Missing, true), (Pull::Missing, false), (Pull::Always, true)] {
        assert_eq!(run(&*create(backend.clone().pull(pull)).await, "cat /note").await, "pulled\n");
        assert_eq!(std::mem::take(&mut *pulls.lock().unwrap()) > 0, is_pulled);
    }
    assert_has(
        &refusal(DockerBackend::new(format!("{name}:absent"))).await,
        "check the image's name",
    );
    docker(&format!("rmi {name}"));
    std::fs::write(std::env::var("DOCKER_CONFIG").unwrap() + "/config.json", "{}").unwrap();
    assert_has(&refusal(backend).await, "no basic auth credentials");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_set_up_step_runs_once_as_root_under_the_network_policy() {
    let Some(image) = debian() else { return };
    let Some(site) = Site::start() else { return };
    site.prepare(
        r#"umask 022; mkdir -p www/debian tree/DEBIAN tree/usr/bin; printf '#!/bin/sh\necho installed' > tree/usr/bin/tool; chmod +x tree/usr/bin/tool
        printf 'Package: tool\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n' | tee tree/DEBIAN/control > www/debian/Packages
        dpkg-deb --root-owner-group -b tree www/debian/tool_1_all.deb; cd www/debian
        printf 'Filename: tool_1_all.deb\nSize: %s\nSHA256: %s\n' $(wc -c < tool_1_all.deb) $(sha256sum < tool_1_all.deb | cut -c-64) >> Packages"#,
    );
    let script = format!(
        "rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] https://index.site.test:PORT/debian /' > /etc/apt/sources.list
        apt-get update; apt-get install -y tool; useradd other; su other -c 'test -z \"$SECRET\"'; touch /tmp/junk; cp $SSL_CERT_FILE /copied # {}",
        site.directory.path().display()
    );
    let log = Arc::new(MemorySink::new());
    let backend = DockerBackend::new(image).set_up(site.fill(&script));
    let error = refusal(backend.clone()).await;
    assert!(
        error.contains("set-up script: it ended with exit code 100") && site.log().is_empty(),
        "{error}"
    );

    let policy = site.policy("packages.debian.index = 'https://index.site.test:PORT/debian'\ncommands.deny = ['apt-get']");
    let first = SandboxBuilder::new(backend.clone())
        .policy(policy)
        .env("SECRET", "x")
        .audit(log.clone())
        .create()
        .await
        .unwrap();
    let requests = site.log();
    let second = create(backend).await;
    for sandbox in [&first, &second] {
        assert_eq!(
            run(
                &**sandbox,
                "tool; id -u; test ! -e /copied; ls /tmp; ! touch /usr/bin/tool 2>/dev/null"
            )
            .await,
            "installed\n1000\n"
        );
    }
    assert_eq!(site.log(), requests);
    for event in ["set-up", "request"] {
        assert!(log.records().iter().any(|record| record.event == event), "{event}");
    }
    let derived = docker(&format!("inspect -f '{{{{.Image}}}}' {}", container_of(&*second)));
    let parent = |image: &String| Some(docker(&format!("inspect -f '{{{{.Parent}}}}' {image}")));
    let derived =
        std::iter::successors(Some(derived), parent).take(3).collect::<Vec<_>>().join(" ");
    first.destroy().await.and(second.destroy().await).unwrap();
    docker(&format!("rmi {derived}"));
}
