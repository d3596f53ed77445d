use std::io::Write;

use crate::Place;

pub(crate) const IMAGE: &str = "cofferdam-test:debian-1";

/// Absent, after a note, if the image that `scripts/test` builds is not to be had.
pub(crate) fn with_docker(setup: &str) -> Option<Place> {
    let place = Place::new(setup);
    if place.sh(&format!("docker image inspect {IMAGE}")).code == 0 {
        return Some(place);
    }
    assert!(std::env::var_os("CI").is_none(), "there is no Docker engine with {IMAGE}");
    writeln!(
        std::io::stderr(),
        "NOT RUN: {} needs a Docker engine",
        std::thread::current().name().unwrap()
    )
    .ok();
    None
}

#[test]
fn the_main_job_runs_in_docker_and_doctor_checks_it() {
    let Some(place) = with_docker("echo a > a; echo HUSH > .env") else { return };
    let run = format!("cofferdam run --backend docker --image {IMAGE}");
    place
        .sh(&format!("echo b | {run} --apply -- sh -c 'cat >> a; ls -A; exit 3' || cat a"))
        .expect(0)
        .prints("a\na\nb\n")
        .says("M a");
    place.sh(&format!("{run} --policy code-review -- cc")).expect(126);
    place
        .sh("cofferdam run --backend docker --image cofferdam-test:absent --pull never -- true")
        .expect(125)
        .says("no image named");
    place
        .sh(&format!("cofferdam run --backend auto --image {IMAGE} -- true"))
        .expect(0)
        .says("the process backend was picked");
    let without_namespaces =
        "unshare -r sh -c 'echo 0 > /proc/sys/user/max_user_namespaces; exec \"$@\"' sh";
    place
        .sh(&format!("{without_namespaces} cofferdam run --backend auto --image {IMAGE} -- true"))
        .expect(0)
        .says("docker backend was picked, because process");
    let report =
        place.sh(&format!("cofferdam doctor --backend docker --image {IMAGE}")).expect(0).stdout;
    assert!(
        report.contains("container with a read-only root") && report.contains("note: Docker "),
        "{report}"
    );
}

#[test]
fn with_no_engine_doctor_says_so_and_the_rest_works() {
    let place = Place::new("");
    let with =
        |command: &str| place.sh(&format!("DOCKER_HOST=unix://$PWD/absent cofferdam {command}"));
    assert!(with("doctor").expect(0).stdout.contains("start Docker or Podman's socket"));
    with("doctor --backend docker --image any").expect(125);
    with("run --backend docker --image any -- true")
        .expect(125)
        .says("cannot reach a container engine");
    with("run --backend docker -- true").expect(125).says("needs --image");
    with("run --backend process --image any --pull never -- true").expect(125).says("no image");
}

/// `gc` would remove what other tests leave on purpose, so these owners have a PID namespace of their own.
fn apart(script: &str) -> String {
    format!("unshare --pid --fork --mount-proc --kill-child bash -ec '{script}'")
}

#[test]
fn a_killed_owners_container_removes_itself_and_gc_takes_only_what_the_dead_left_in_docker() {
    let Some(place) = with_docker("").filter(|_| crate::hosts::is_root()) else { return };
    let start = |name: &str| {
        format!(
            "cofferdam run -q --backend docker --image {IMAGE} -- sh -c \"echo up; sleep 200\" > ../{name} & until test -s ../{name}; do sleep 0.1; done"
        )
    };
    let script = format!(
        r#"{}; first=$!; {}
        owner=$(docker ps --format "{{{{.Label \"cofferdam.owner\"}}}}" | grep "\.$first\." | head -1); echo $owner > ../owner
        count() {{ (docker ps -aq --filter label=cofferdam.owner=$owner; docker volume ls -q --filter label=cofferdam.owner=$owner) | wc -l; }}
        docker create --label cofferdam.owner=$owner {IMAGE} true > /dev/null; docker volume create --label cofferdam.owner=$owner > /dev/null
        cofferdam gc; count
        kill -9 $first; wait $first || :; for try in $(seq 600); do test $(count) = 2 && break; sleep 0.1; done
        cofferdam gc | cut -d" " -f2; count; kill $!; wait $! || echo $?"#,
        start("first"),
        start("second"),
    );
    place.sh(&apart(&script)).expect(0).prints("7\ncontainer\nvolume\n0\n143\n");
    place.wait_until("! docker ps -a --format '{{.Labels}}' | grep $(cut -d. -f1 ../owner)");
}

#[test]
fn gc_removes_what_a_process_sandbox_left_when_its_supervisor_was_killed_too() {
    if !crate::hosts::is_root() {
        return;
    }
    let script = r#"export DOCKER_HOST=unix://$PWD/absent
        for name in dead live; do
            cofferdam run -q -- sh -c "echo up; sleep 200" > ../$name & until test -s ../$name; do sleep 0.1; done; first=${first:-$!}
        done
        kill -STOP $first; kill -9 $(cat /proc/$first/task/*/children) $first; wait $first || :; ls $TMPDIR | wc -l
        sleep 1; cofferdam gc | cut -d" " -f2 | sort -u | grep directory; ls $TMPDIR | wc -l
        find /sys/fs/cgroup -name "cofferdam-*-$(ls $TMPDIR | cut -d- -f3 | cut -d. -f1).$first.*" 2>/dev/null || :
        kill $!; wait $! || echo $?"#;
    let place = Place::new("");
    place.sh(&apart(script)).expect(0).prints("2\ndirectory\n1\n143\n");
    place.wait_until_clean();
}

#[test]
fn the_main_job_runs_in_a_default_docker_container() {
    let Some(place) = with_docker(
        "git init -q; echo a > README.md; git add -A; git -c user.name=a -c user.email=a@a.test commit -qm first",
    ) else {
        return;
    };
    let job = "cofferdam run --apply -- sh -c 'git log -1 --format=%s | tee latest.txt; rm README.md; id -u | grep -x 0 || cat /root/.profile'";
    let shown = "-v $(command -v cofferdam):/usr/bin/cofferdam:ro -v $PWD:/source:ro";
    std::fs::write(
        place.path("home/work/.git/job"),
        format!("cp -r /source /work; cd /work; {job}; ls"),
    )
    .unwrap();
    place
        .sh(&format!("docker run --rm --network none {shown} {IMAGE} sh /source/.git/job"))
        .prints("first\nlatest.txt\n")
        .says("weaker Landlock tier")
        .says("/root/.profile: Permission denied");
}
