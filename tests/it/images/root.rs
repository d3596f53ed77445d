//! Root inside: who gets it, what it can do, and what it cannot.

use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cofferdam::approval::from_fn;
use cofferdam::audit::MemorySink;
use cofferdam::{
    Action, Approval, ByteSize, Command, Decision, Error, Event, KubernetesBackend, Limit, Limits,
    Outcome, Restriction, Rules, Sandbox, SandboxBuilder, Signal, TerminalSize, Workspace,
};

use super::small::{Kind, Small};
use crate::support::{assert_has, builder, fail, on_host, run, shell};

fn rules(text: &str) -> Rules {
    Rules::from_toml(text).unwrap()
}

pub(super) async fn as_root(sandbox: &dyn Sandbox, script: &str) -> String {
    let output =
        sandbox.exec(Command::shell(format!("set -e\n{script}")).user("root")).await.unwrap();
    assert!(output.success(), "{script}: {output:?}");
    output.stdout().to_string()
}

pub(super) fn has_real_ids(sandbox: &dyn Sandbox) -> bool {
    !sandbox.enforcement().get(Restriction::Privileges).unwrap().mechanism.contains("a single id")
}

#[tokio::test(flavor = "multi_thread")]
async fn root_is_denied_unless_the_policy_and_its_ceiling_both_opt_in() {
    let Some(small) = Small::new(Kind::Process).await else { return };
    let allows_all = |_: &Action| Decision::allow("all");
    let log = Arc::new(MemorySink::new());
    for builder in [
        small.builder(),
        small.builder().audit(log.clone()),
        small.builder().policy(allows_all),
        small.builder().policy(rules("extends = ['coding']")),
        small.with_root().ceiling(rules("")),
        small.with_root().ceiling(allows_all),
        small.builder().ceiling(rules("system.root = 'allow'")).policy(rules("")),
    ] {
        let sandbox = builder.create().await.unwrap();
        assert!(!sandbox.has_root());
        for user in ["root", "0", "app"] {
            let error = sandbox.exec(Command::new("id").user(user)).await.unwrap_err();
            assert!(
                matches!(&error, Error::Denied(denial) if denial.rule == "system.root"),
                "{error}"
            );
        }
        assert_has(&fail(&*sandbox, "sudo id").await, "under [system]");
        assert!(sandbox.exec(Command::new("id").user("sandbox")).await.unwrap().success());
    }
    assert_eq!(
        log.records()
            .iter()
            .filter(|it| it.event == "root" && it.result == Outcome::Denied)
            .count(),
        4
    );

    let sandbox = small.with_root().ceiling(rules("system.root = 'allow'")).create().await.unwrap();
    assert_eq!(run(&*sandbox, "sudo id -u").await, "0\n");
    sandbox.gate().replace_policy(rules("")).await.unwrap();
    assert_has(&fail(&*sandbox, "sudo id").await, "rule: system.root");

    let without_image = builder().policy(rules("system.root = 'allow'")).create().await.unwrap();
    assert_has(&without_image.notes().concat(), "has no image");
    assert_has(
        &without_image.exec(Command::new("id").user("root")).await.unwrap_err().to_string(),
        "create it from an image",
    );
    let in_a_pod =
        SandboxBuilder::new(KubernetesBackend::new("debian")).policy(rules("system.root = 'ask'"));
    assert_has(
        &in_a_pod.create().await.unwrap_err().to_string(),
        "restricted Pod Security Standard",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn each_sudo_is_shown_whole_to_the_approver_and_is_recorded() {
    let Some(small) = Small::new(Kind::Process).await else { return };
    let asked = Arc::new(Mutex::new(Vec::new()));
    let record = asked.clone();
    let approver = from_fn(move |request| {
        let facts =
            request.facts().into_iter().filter(|(label, _)| ["action", "with"].contains(label));
        let facts = facts.map(|(_, value)| value).collect::<Vec<_>>().join(" with ");
        record.lock().unwrap().push(facts.clone());
        async move {
            if facts.contains("slowly") {
                tokio::time::sleep(Duration::from_secs(3)).await;
            }
            Ok(if facts.contains("refused") {
                Approval::refused("a person")
            } else {
                Approval::once("a person")
            })
        }
    });
    let log = Arc::new(MemorySink::new());
    let builder = small
        .builder()
        .policy(rules("system.root = 'ask'\ncommands.deny = ['uname']"))
        .approver(approver);
    let sandbox = builder.audit(log.clone()).redact("hush-hush").create().await.unwrap();

    let script = "export PLANTED=1 PATH=/tmp:$PATH TERM=xterm; sudo KEY=hush-hush sh -c 'echo $PLANTED $KEY $TERM; echo $PATH | grep -c /tmp; sudo id -u'";
    assert_eq!(run(&*sandbox, script).await, "hush-hush xterm\n0\n0\n");
    assert_has(&asked.lock().unwrap().concat(), "sudo id -u' as root with 'KEY=[redacted]'");
    assert_eq!(
        run(&*sandbox, "PLANTED=1 sudo --preserve-env=PLANTED sh -c 'echo $PLANTED'").await,
        "1\n"
    );
    assert_has(&asked.lock().unwrap()[1], "with PLANTED=1");
    assert_has(&fail(&*sandbox, "sudo touch /refused").await, "a person refused it");
    assert_has(&fail(&*sandbox, "sudo uname").await, "rule: uname");
    assert_has(&fail(&*sandbox, "sudo sh -c /bin/uname").await, "rule: uname");
    let waiting = Command::shell("sudo echo slowly").timeout(Duration::from_secs(2));
    assert_eq!(sandbox.exec(waiting).await.unwrap().stdout().bytes(), b"slowly\n");
    assert!(sandbox.stat("/refused").await.is_err());

    let records = log.records();
    let of_root: Vec<_> = records.iter().filter(|record| record.event == "root").collect();
    assert_eq!(of_root.len(), asked.lock().unwrap().len());
    assert_eq!(
        (of_root[0].resource.as_deref(), of_root[0].approver.as_deref()),
        (Some("root"), Some("a person"))
    );
    assert!(!format!("{records:?}").contains("hush-hush"));
}

/// What ordinary use of root needs.
async fn root_works(sandbox: &dyn Sandbox) {
    let install = "echo '#!/bin/sh' > /bin/tool; chown app:logs /bin/tool; chmod 2755 /bin/tool; rm /etc/gone
        mv /opt/old /opt/new; printf '#!/bin/sh\\necho private' > /root/only; chmod 700 /root/only; sh -c /root/only; echo $HOME $USER";
    assert_eq!(as_root(sandbox, install).await, "private\n/root root\n");
    assert_eq!(
        run(sandbox, "tool; stat -c %a /bin/tool; cat /opt/new/deep/file; test ! -e /etc/gone")
            .await,
        "2755\nold\n"
    );
    let places = "for place in / /etc /bin /dev . ~ /tmp; do touch $place/new 2>/dev/null && printf y || printf n; done";
    assert_eq!(run(sandbox, places).await, "nnnnyyy");
    fail(sandbox, "echo >> /etc/passwd || echo >> /.cofferdam-apt.conf || rm /usr/local/bin/sudo || echo >> /bin/tool").await;

    assert_eq!(
        run(
            sandbox,
            "echo piped | sudo -n tee /etc/piped; sudo -u app sh -c 'id -u; echo $HOME'; sudo -v"
        )
        .await,
        "piped\n501\n/srv\n"
    );
    assert_eq!(shell(sandbox, "sudo sh -c 'exit 7'").await.exit().code(), Some(7));
    assert_has(
        &fail(sandbox, "sudo absent || sudo -u nobody-here id || sudo -X").await,
        "not on PATH",
    );
    if has_real_ids(sandbox) {
        assert_eq!(
            run(
                sandbox,
                "stat -c %u:%g /bin/tool /etc/passwd; sudo -u app id -G; ! cat /root/only"
            )
            .await,
            "501:4\n0:0\n20 4\n"
        );
    }

    let on_terminal = Command::shell(
        "sudo sh -c 'echo ready > /dev/tty; read word; echo got $word; sleep 100'; echo ended $?",
    );
    let mut child = sandbox.spawn(on_terminal.terminal(TerminalSize::new(24, 80))).await.unwrap();
    let mut seen = String::new();
    for (awaited, typed) in [("ready", "it\r"), ("got it", "\x03")] {
        while !seen.contains(awaited) {
            let Event::Stdout(data) = child.next_event().await.unwrap() else { panic!("{seen}") };
            seen += &String::from_utf8_lossy(&data);
        }
        child.handle().write(typed).await.unwrap();
    }
    child.wait_with_output().await.unwrap();
    let mut child = sandbox
        .spawn(Command::new("sudo").args([
            "sh",
            "-c",
            "trap 'exit 9' TERM; echo; sleep 100 & wait",
        ]))
        .await
        .unwrap();
    child.next_event().await.unwrap();
    child.handle().signal(Signal::TERMINATE);
    assert_eq!(child.wait_with_output().await.unwrap().exit().code(), Some(9));
}

/// The confinement cases, and what else root might try.
async fn root_is_confined(sandbox: &dyn Sandbox, outside: &std::path::Path) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let outside = outside.display();
    let attempts = [
        &format!("cat {outside}/key"),
        &format!("cat /proc/1/root{outside}/key"),
        "grep HUSH .env",
        "umount .env",
        &format!("nc -w 1 127.0.0.1 {port} < /dev/null"),
        "mount -t tmpfs none /opt",
        "mount -o remount,rw /proc/sys",
        "unshare -m true",
        "unshare -U true",
        "nsenter -t 1 -m true",
        "chroot / true",
        "mknod /opt/disk b 254 0",
        "ls /dev/vda /dev/mem /dev/kmsg 2>/dev/null | grep .",
        "ip link set lo down",
        "ip address add 10.9.9.9/32 dev lo",
        "hostname other",
        ": >> /proc/sys/kernel/core_pattern",
        ": >> /proc/sys/kernel/shmmax",
        ": >> /proc/sysrq-trigger",
        "cat /proc/1/environ",
        "head -c 1 /proc/1/maps | grep .",
        "readlink /proc/1/fd/0",
        "ulimit -Hc 1",
        "ulimit -Hf unlimited",
    ];
    let script: String = attempts
        .iter()
        .map(|it| format!("if ({it}) > /dev/null 2>&1; then echo '{it}'; fi\n"))
        .collect();
    assert_eq!(as_root(sandbox, &script).await, "");
    assert_eq!(
        as_root(sandbox, "kill -9 1 || :; kill -STOP 1 || :; ls /proc/self/fd").await,
        "0\n1\n2\n3\n"
    );
    let status = "grep -E '^(Cap|NoNew|Seccomp:)' /proc/self/status | tr -d '0\\t\\n'";
    assert_eq!(
        as_root(sandbox, status).await,
        "CapInh:CapPrm:fbCapEff:fbCapBnd:fbCapAmb:NoNewPrivs:1Seccomp:2"
    );
    assert_eq!(
        run(sandbox, status).await,
        "CapInh:CapPrm:CapEff:CapBnd:CapAmb:NoNewPrivs:1Seccomp:2"
    );

    let pid = as_root(sandbox, "sleep 3007 > /dev/null 2>&1 & echo $!").await;
    let reach = format!("cat /proc/{0}/environ || touch /proc/{0}/root/planted", pid.trim());
    fail(sandbox, &reach).await;
    as_root(sandbox, &reach).await;

    let timed = Command::shell("sudo setsid sleep 3008 & sudo -u app sleep 3008")
        .timeout(Duration::from_secs(1));
    assert_eq!(sandbox.exec(timed).await.unwrap().limit(), Some(Limit::Time));
    assert_eq!(
        shell(sandbox, "cat /proc/[0-9]*/cmdline | grep -ac '300[8]'").await.stdout().bytes(),
        b"0\n"
    );
    let fill = "mkdir -m 700 /opt/full; for n in 1 2 3 4; do head -c 9000000 /dev/zero > /opt/full/$n; done";
    assert_eq!(
        sandbox.exec(Command::shell(fill).user("root")).await.unwrap().limit(),
        Some(Limit::Disk)
    );
    as_root(sandbox, "rm -r /opt/full").await;
}

async fn root_on(kind: Kind, writes_to_the_host: bool) -> Option<Box<dyn Sandbox>> {
    let small = Small::new(kind).await?;
    let outside = small.host("outside", "echo planted > key");
    let work = small.host("work", "echo HUSH > .env");
    let workspace = if writes_to_the_host {
        Workspace::read_write(&work)
    } else {
        Workspace::copy_on_write(&work)
    };
    let builder =
        small.with_root().workspace(workspace).limits(Limits::new().with_disk(ByteSize::mib(30)));
    let sandbox = builder.create().await.unwrap();
    root_works(&*sandbox).await;
    root_is_confined(&*sandbox, &outside).await;

    as_root(
        &*sandbox,
        "mkdir -m 700 closed; echo root > closed/file; touch lent; chmod 4755 lent || :",
    )
    .await;
    if !writes_to_the_host {
        let changes = sandbox.changes().await.unwrap();
        assert_eq!(
            changes.iter().map(ToString::to_string).collect::<Vec<_>>(),
            ["A closed/file", "A lent", "A new"]
        );
        changes.apply_to(&work).await.unwrap();
        let other = builder.create().await.unwrap();
        assert_eq!(as_root(&*other, "ls /opt; cat /etc/gone").await, "old\na\n");
        other.destroy().await.unwrap();
    }
    sandbox.destroy().await.unwrap();
    assert_eq!(
        on_host(&work, "cat closed/file .env; find . ! -user $(id -u) -o -perm /6000"),
        "root\nHUSH\n"
    );
    Some(sandbox)
}

#[tokio::test(flavor = "multi_thread")]
async fn root_works_and_is_confined_with_the_ids_that_the_caller_has() {
    let Some(sandbox) = root_on(Kind::Process, false).await else { return };
    let is_subordinate = on_host(
        "/".as_ref(),
        "grep -s \"^$(id -un 2>/dev/null):\" /etc/subuid && command -v newuidmap || :",
    )
    .contains("newuidmap");
    assert_eq!(has_real_ids(&*sandbox), rustix::process::geteuid().is_root() || is_subordinate);
}

#[tokio::test(flavor = "multi_thread")]
async fn root_works_and_is_confined_with_a_single_id_beside_a_host_directory() {
    let Some(sandbox) = root_on(Kind::Process, true).await else { return };
    assert!(!has_real_ids(&*sandbox));
}

#[tokio::test(flavor = "multi_thread")]
async fn root_works_and_is_confined_in_a_machine() {
    root_on(Kind::Machine, false).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn root_on_docker_needs_a_waiver_and_gets_no_writable_mount() {
    let Some(small) = Small::new(Kind::Docker).await else { return };
    let unwaived = SandboxBuilder::new(small.backend(&small.image, None))
        .policy(rules("system.root = 'allow'"));
    let error = unwaived.create().await.unwrap_err();
    assert!(
        matches!(error, Error::Unenforceable { restriction: Restriction::Privileges, .. }),
        "{error}"
    );
    let sandbox = root_on(Kind::Docker, true).await.unwrap();
    assert_has(&sandbox.notes().concat(), "root inside never gets a writable mount");
}

#[tokio::test(flavor = "multi_thread")]
async fn another_user_can_write_the_workspace_and_a_tool_in_roots_home_runs() {
    let Some(small) = Small::new(Kind::Process).await else { return };
    let work = small.host("work", "mkdir src; echo one > src/a");
    let sandbox =
        small.with_root().workspace(Workspace::copy_on_write(work)).create().await.unwrap();
    let output = sandbox
        .exec(Command::shell("echo two >> src/a && touch b && id -u").user("app"))
        .await
        .unwrap();
    assert_eq!(output.stdout().bytes(), b"501\n", "{output:?}");
    assert_eq!(run(&*sandbox, "/root/tool").await, "tool\n");
}
