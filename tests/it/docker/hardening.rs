use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use cofferdam::docker::Progress;
use cofferdam::{
    ByteSize, DockerBackend, Error, Level, Limits, Restriction, SandboxBuilder, Workspace,
};
use serde_json::{Value, json};
use tempfile::tempdir;

use super::host::{busybox, container_of, debian, docker};
use super::{create, refusal};
use crate::support::{assert_has, on_host, run, runs_as, shell};

#[tokio::test(flavor = "multi_thread")]
async fn the_engine_itself_reports_every_hardening() {
    let Some(image) = busybox("", &[]) else { return };
    let limits = Limits::new().with_memory(ByteSize::mib(100)).with_cpus(0.5).with_processes(30);
    let sandbox =
        SandboxBuilder::new(DockerBackend::new(image)).limits(limits).create().await.unwrap();
    let found: Value =
        serde_json::from_str(&docker(&format!("inspect {}", container_of(&*sandbox)))).unwrap();
    let expected = json!({
        "Privileged": false, "CapDrop": ["ALL"], "CapAdd": null, "ReadonlyRootfs": true, "SecurityOpt": ["no-new-privileges"],
        "NetworkMode": "none", "IpcMode": "private", "PidMode": "", "UTSMode": "", "CgroupnsMode": "private", "AutoRemove": true,
        "Memory": 100 << 20, "MemorySwap": 100 << 20, "NanoCpus": 500_000_000, "PidsLimit": 300, "Binds": null,
    });
    for (key, value) in expected.as_object().unwrap().iter() {
        assert_eq!(&found[0]["HostConfig"][key], value, "{key}");
    }
    assert_eq!(
        (&found[0]["HostConfig"]["LogConfig"]["Type"], &found[0]["Config"]["User"]),
        (&json!("none"), &json!("1000:1000"))
    );
    assert!(found[0]["Mounts"].as_array().unwrap().iter().all(|mount| mount["Type"] == "volume"));
    use Restriction::*;
    for restriction in [Filesystem, Network, Isolation, Privileges, Syscalls, Cpu, Memory, Threads]
    {
        assert_eq!(sandbox.enforcement().level(restriction), Level::Kernel, "{restriction}");
    }
    assert_eq!(sandbox.backend(), "docker");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_guests_filter_holds_and_the_guest_is_out_of_reach() {
    let Some(image) = debian() else { return };
    let profile = tempfile::NamedTempFile::new().unwrap();
    let rule = json!({ "names": ["uname"], "action": "SCMP_ACT_ERRNO" });
    std::fs::write(
        &profile,
        json!({ "defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule] }).to_string(),
    )
    .unwrap();
    let usual = create(DockerBackend::new(image)).await;
    let custom = create(DockerBackend::new(image).seccomp_profile(&profile)).await;
    for (sandbox, has_uname) in [(usual, true), (custom, false)] {
        assert_eq!(shell(&*sandbox, "uname").await.success(), has_uname);
        for script in [
            "unshare -U true",
            "cat /proc/1/mem",
            "ls /proc/1/fd/",
            "echo >> /proc/1/fd/1",
            "echo >> /.cofferdam-guest",
        ] {
            assert!(!shell(&*sandbox, script).await.success(), "{script}");
        }
        assert!(
            sandbox.read("/proc/self/fd/0").await.is_err()
                && sandbox.read("/proc/self/mem").await.unwrap_or_default().is_empty()
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_that_would_undo_the_isolation_can_be_asked_for() {
    let Some(image) = busybox("", &[]) else { return };
    let backend = DockerBackend::new(image);
    for path in ["/", "/var", "/run", "/var/run/docker.sock", "/proc/1", "/dev"]
        .into_iter()
        .filter(|path| std::fs::exists(path).unwrap())
    {
        let error = SandboxBuilder::new(backend.clone()).readable(path).create().await.unwrap_err();
        assert!(matches!(error, Error::Invalid { what: "readable path", .. }), "{path}: {error}");
    }
    assert_has(
        &refusal(backend.clone().apparmor_profile("unconfined")).await,
        "would turn apparmor off",
    );
    assert_has(&refusal(backend.clone().selinux_type("spc_t")).await, "would turn selinux off");
    assert_has(
        &refusal(backend.clone().seccomp_profile("/dev/null")).await,
        "invalid seccomp profile",
    );
    // Whether or not the engine has AppArmor, a profile that is not loaded must not be passed over.
    assert_has(
        &refusal(backend.apparmor_profile("no-such-profile")).await.to_lowercase(),
        "apparmor",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn hidden_files_are_never_sent_and_what_is_applied_is_the_owners() {
    let Some(image) = busybox("", &[]) else { return };
    if !runs_as(true) {
        return;
    }
    let work = tempdir().unwrap();
    on_host(
        work.path(),
        "mkdir d; echo HUSH > d/.env; seq 2000 | (cd d; xargs touch); head -c 3000000 /dev/zero > big; chown -R 61234:61235 .",
    );
    let seen = Arc::new(Mutex::new(Vec::new()));
    let noted = seen.clone();
    let backend = DockerBackend::new(image)
        .on_progress(move |progress| noted.lock().unwrap().push(progress.clone()));
    for mode in [Workspace::read_only(&work), Workspace::copy_on_write(&work)] {
        let sandbox = SandboxBuilder::new(backend.clone()).workspace(mode).create().await.unwrap();
        assert!(
            matches!(seen.lock().unwrap().pop(), Some(Progress::Copying { files: 2001, size, .. }) if size.as_u64() == 3_000_000)
        );
        let listing = docker(&format!("cp {}:/workspace - | tar t", container_of(&*sandbox)));
        assert!(listing.contains("d/2000") && !listing.contains(".env"));
        if shell(
            &*sandbox,
            "mkdir new locked; echo a | tee new/a big locked/b; chmod 0 locked/b locked",
        )
        .await
        .success()
        {
            sandbox.changes().await.unwrap().apply_to(&work).await.unwrap();
        }
    }
    assert_eq!(
        on_host(work.path(), "cat new/a big locked/b; find . ! -uid 61234 -o ! -gid 61235"),
        "a\na\na\n"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_write_workspace_is_mounted_as_its_owner_and_mirrored_if_that_is_root() {
    let Some(image) = busybox("", &[]) else { return };
    if !runs_as(true) {
        return;
    }
    for owner in [61234, 0] {
        let work = tempdir().unwrap();
        on_host(
            work.path(),
            &format!(
                "mkdir -p .git/hooks .ssh; touch .git/config .git/HEAD; echo HUSH | tee .env .ssh/key; chown -R {owner}:{owner} ."
            ),
        );
        let sandbox = SandboxBuilder::new(DockerBackend::new(&image))
            .workspace(Workspace::read_write(&work))
            .create()
            .await
            .unwrap();
        assert_eq!(sandbox.notes().iter().any(|note| note.contains("belongs to root")), owner == 0);
        on_host(work.path(), "echo late > late; chmod 644 late");
        assert_eq!(
            shell(&*sandbox, "cat late .env .ssh/key; touch .git/hooks/x").await.stdout().bytes(),
            if owner == 0 { &b""[..] } else { b"late\n" }
        );

        run(&*sandbox, "echo one > a; echo one > b").await;
        run(&*sandbox, "echo two >> a; rm b").await;
        sandbox.write("c", "three\n").await.unwrap();
        assert_eq!(
            on_host(work.path(), "cat a c .env; ls . .git/hooks"),
            "one\ntwo\nthree\nHUSH\n.:\na\nc\nlate\n\n.git/hooks:\n"
        );
        assert_eq!(work.path().join("a").metadata().unwrap().uid(), owner);
        on_host(work.path(), "echo mine > a");
        for content in ["1", "2"] {
            sandbox.write("c", content).await.unwrap();
            assert_eq!(on_host(work.path(), "cat a c"), format!("mine\n{content}"));
        }
        if owner == 0 {
            assert_has(&sandbox.write("a", "theirs").await.unwrap_err().to_string(), "conflict");
            assert_eq!(on_host(work.path(), "cat a"), "mine\n");
        }
    }
}
