use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use cofferdam::{Command, DockerBackend, Error, SandboxBuilder, Workspace};
use futures_util::StreamExt;

use super::host::{busybox, container_of, docker, labelled};
use super::{create, refusal};
use crate::support::{assert_has, eventually, on_host, run, run_again, runs_as};

#[tokio::test]
async fn an_engine_that_is_missing_or_is_none_is_named_with_its_fix() {
    let directory = tempfile::tempdir().unwrap();
    let at = |name: &str| {
        DockerBackend::new("any").host(format!("unix://{}/{name}", directory.path().display()))
    };
    let error = SandboxBuilder::new(at("absent")).create().await.unwrap_err();
    assert!(
        matches!(&error, Error::Unavailable { fix, .. } if fix.contains("start Docker")),
        "{error}"
    );
    drop(UnixListener::bind(directory.path().join("stale")).unwrap());
    assert_has(&refusal(at("stale")).await, "Connection refused");
    assert_has(&refusal(DockerBackend::new("any").host("ssh://host")).await, "ssh -L");

    for (head, body, cause) in [
        ("200 OK\r\napi-version: 1.40", "{}", "speaks API 1.40; use Docker 20.10"),
        ("200 OK", "<html>", "check DOCKER_HOST"),
    ] {
        let url = crate::mock::serve(move |_| std::future::ready((head.into(), body.into()))).await;
        assert_has(&refusal(DockerBackend::new("any").host(url)).await, cause);
    }
}

#[tokio::test]
async fn a_socket_that_is_not_ours_is_named_with_its_fix() {
    if runs_as(false) {
        let directory = tempfile::tempdir().unwrap();
        let _listener = UnixListener::bind(directory.path().join("socket")).unwrap();
        let socket = directory.path().join("socket");
        std::fs::set_permissions(&socket, std::fs::Permissions::from_mode(0o000)).unwrap();
        assert_has(
            &refusal(DockerBackend::new("any").host(socket.to_str().unwrap())).await,
            "join the group",
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_container_that_is_killed_or_removed_from_outside_is_a_typed_error() {
    let Some(image) = busybox("", &[]) else { return };
    for way in ["kill", "stop", "rm -f"] {
        let sandbox = create(DockerBackend::new(&image)).await;
        let mut child = sandbox.spawn(Command::shell("sleep 200")).await.unwrap();
        docker(&format!("{way} {} || :", container_of(&*sandbox)));
        for error in [child.wait().await.unwrap_err(), sandbox.read("a").await.unwrap_err()] {
            assert!(
                matches!(&error, Error::Ended(cause) if cause.contains("from outside")),
                "{error}"
            );
        }
        sandbox.destroy().await.unwrap();
        eventually("all is gone", || {
            labelled(&format!("cofferdam.sandbox={}", sandbox.id())).is_empty()
        })
        .await;
    }
    assert_has(&refusal(DockerBackend::new(image).runtime("absent")).await, "cofferdam doctor");
}

#[tokio::test(flavor = "multi_thread")]
async fn with_removal_deferred_no_process_outlives_destroy_and_the_engine_removes_the_rest() {
    let Some(image) = busybox("", &[]) else { return };
    let work = tempfile::tempdir().unwrap();
    let backend = DockerBackend::new(image).defer_removal(true);
    for workspace in [Workspace::copy_on_write(&work), Workspace::read_only(&work)] {
        let builder = SandboxBuilder::new(backend.clone()).workspace(workspace);
        let sandbox = builder.create().await.unwrap();
        let _sleeper = sandbox.spawn(Command::shell("sleep 200")).await.unwrap();
        let init = docker(&format!("inspect -f '{{{{.State.Pid}}}}' {}", container_of(&*sandbox)));
        let init = std::path::Path::new("/proc").join(init);
        let label = format!("cofferdam.sandbox={}", sandbox.id());
        assert!(init.exists());
        assert!(labelled(&label).len() > 1);

        sandbox.destroy().await.unwrap();
        assert!(!init.exists());
        eventually("the container and its volumes are gone", || labelled(&label).is_empty()).await;
    }
}

#[test]
fn two_hundred_cycles_with_a_third_cancelled_leave_nothing() {
    if let Some(image) = busybox("", &[]) {
        run_again("docker::faults::cycles", &[], [("IMAGE", image)]);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "the test above runs it, as an owner of its own"]
async fn cycles() {
    let backend = DockerBackend::new(std::env::var("IMAGE").unwrap());
    let work = tempfile::tempdir().unwrap();
    on_host(work.path(), "seq 20 | xargs touch");
    let cycle = async |number: u64| {
        let workspace = if number % 10 == 9 {
            Workspace::read_only(&work)
        } else {
            Workspace::copy_on_write(&work)
        };
        let sandbox =
            SandboxBuilder::new(backend.clone()).workspace(workspace).create().await.unwrap();
        run(&*sandbox, "test -e 20").await;
        sandbox.destroy().await.unwrap();
    };
    cycle(0).await;
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let before = descriptors();
    let usual = std::sync::Mutex::new(Duration::from_millis(500));
    let is_cut_off = async |number: u64| {
        let began = Instant::now();
        let moment = usual.lock().unwrap().mul_f64((number * 2_654_435_761 % 1000) as f64 / 1000.0);
        if number.is_multiple_of(3) {
            return tokio::time::timeout(moment, cycle(number)).await.is_err();
        }
        cycle(number).await;
        *usual.lock().unwrap() = began.elapsed();
        false
    };
    let cut_off: Vec<_> =
        futures_util::stream::iter(1..=200).map(is_cut_off).buffer_unordered(4).collect().await;
    assert!(cut_off.iter().filter(|it| **it).count() > 40);
    let own = format!("cofferdam.owner={}", cofferdam_leftovers::owner());
    eventually("no container, volume or descriptor is left", || {
        labelled(&own).is_empty() && descriptors() <= before
    })
    .await;
    let _last = create(backend).await;
    assert_eq!(labelled(&own).len(), 5);
}
