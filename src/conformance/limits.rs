//! Each limit allows what is within it, names itself when reached, and leaves the sandbox usable.
//! Every load here is bounded by itself, should the limit fail.

use std::io::ErrorKind;
use std::time::Duration;

use super::harness::{Harness, attempt, processes_with, run, unique_seconds, wait_for};
use crate::{ByteSize, Command, Error, Limit, Limits};

/// Holds this many MiB for a while: `tail` keeps a line that never ends.
fn hold(mebibytes: u32, seconds: u32) -> String {
    format!("{{ head -c {mebibytes}M /dev/zero; sleep {seconds}; }} | tail -n 1 >/dev/null")
}

pub(super) async fn the_memory_limit_is_named_and_the_next_command_runs(harness: &Harness) {
    let sandbox = harness.limited(Limits::new().with_memory(ByteSize::mib(64))).await;
    let output = attempt(&*sandbox, &hold(300, 5)).await;
    assert!(output.out_of_memory() && !output.success(), "{output:?}");
    let within = attempt(&*sandbox, &hold(20, 0)).await;
    assert!(within.success() && within.usage().peak_memory >= ByteSize::mib(20), "{within:?}");
}

pub(super) async fn the_process_that_takes_the_memory_is_killed_and_no_other(harness: &Harness) {
    let sandbox = harness.limited(Limits::new().with_memory(ByteSize::mib(160))).await;
    let holder = "{ head -c 100M /dev/zero; echo held >&3; read -r line; } | tail -n 1 | wc -c";
    let mut other =
        sandbox.spawn(Command::shell(format!("exec 3>&1; {holder}")).stdin_piped()).await.unwrap();
    wait_for(&mut other, "held").await;
    let growing = "for i in $(seq 30); do head -c 3M /dev/zero || break; sleep 0.02; done | tail -n 1 >/dev/null";
    let output = attempt(&*sandbox, &format!("{growing}; echo goes on")).await;
    assert!(output.out_of_memory() && output.stdout().bytes() == b"goes on\n", "{output:?}");
    other.handle().close_stdin();
    wait_for(&mut other, "104857600").await;
    assert!(other.wait().await.unwrap().success());
}

pub(super) async fn the_process_limit_is_named_and_the_next_command_runs(harness: &Harness) {
    let sandbox = harness.limited(Limits::new().with_processes(20)).await;
    for count in [40, 400] {
        let long = unique_seconds(20);
        // Under the kernel's own cap a shell gives up by itself, so another one stands above it. That then
        // ends the processes that were within the limit, and starts none meanwhile.
        let flood = format!("sh -c 'for i in $(seq {count}); do sleep {long} & done' 2>/dev/null");
        let script =
            format!("trap : TERM; {flood}; echo flooded; read -r line; kill 0; echo goes on");
        let mut child = sandbox.spawn(Command::shell(script).stdin_piped()).await.unwrap();
        wait_for(&mut child, "flooded").await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(sandbox.current_usage().await.unwrap().processes <= 20);
        child.handle().close_stdin();
        wait_for(&mut child, "goes on").await;
        assert_eq!(child.wait().await.unwrap().limit(), Some(Limit::Processes));
        assert_eq!(processes_with(&*sandbox, &long).await, 0);
    }
    run(&*sandbox, "for i in $(seq 15); do sleep 0.3 & done; wait").await;
}

pub(super) async fn threads_have_a_limit_of_their_own(harness: &Harness) {
    let Some(_) = harness.with_program("python3").await else { return };
    let sandbox = harness.limited(Limits::new().with_processes(20)).await;
    // With no cgroup, the guest learns of the limit by looking, which takes a while on an emulated host.
    let threads = |count| {
        let start = "threading.Thread(target=time.sleep, args=(60,), daemon=True).start()";
        format!(
            "python3 -c 'import threading, time\ntry: [{start} for _ in range({count})]\nfinally: time.sleep(2)'"
        )
    };
    run(&*sandbox, &threads(150)).await;
    let output = attempt(&*sandbox, &threads(300)).await;
    assert!(output.code() != Some(0) && output.limit() == Some(Limit::Processes), "{output:?}");
}

pub(super) async fn the_disk_limit_is_named_and_the_next_command_runs(harness: &Harness) {
    let sandbox = harness.limited(Limits::new().with_disk(ByteSize::mib(20))).await;
    for script in [
        "head -c 100M /dev/zero > big",
        "for i in $(seq 60); do head -c 1M /dev/zero > ${TMPDIR:-/tmp}/many-$i; done",
        "mkdir ~/d; for i in 1 2 3; do chmod 700 ~/d; head -c 9M /dev/zero > ~/d/$i; chmod 0 ~/d; done",
        "exec 3>a 4>b; rm a b; head -c 15M /dev/zero >&3; head -c 15M /dev/zero >&4; sleep 3",
    ] {
        let output = attempt(&*sandbox, script).await;
        assert_eq!(output.limit(), Some(Limit::Disk), "{script}: {output:?}");
        run(&*sandbox, "chmod -R u+rwx ~/d || :; rm -rf big ${TMPDIR:-/tmp}/many-* ~/d").await;
        run(&*sandbox, "head -c 15M /dev/zero > within; rm within").await;
    }
    assert!(matches!(
        sandbox.write("big", vec![1; 30 << 20]).await,
        Err(Error::LimitReached(Limit::Disk))
    ));
    assert_eq!(sandbox.stat("big").await.unwrap_err().io_kind(), Some(ErrorKind::NotFound));
    sandbox.write("within", vec![1; 15 << 20]).await.unwrap();
}

pub(super) async fn the_cpu_limit_holds_and_is_what_programs_see(harness: &Harness) {
    let sandbox = harness.limited(Limits::new().with_cpus(1.0)).await;
    assert_eq!(run(&*sandbox, "nproc; getconf _NPROCESSORS_ONLN").await, "1\n1\n");
    let spin = "for i in 1 2 3; do (taskset -pc 0-1023 $(exec sh -c 'echo $PPID'); while :; do :; done) & done; wait";
    let usage =
        *sandbox.exec(Command::shell(spin).timeout(Duration::from_secs(2))).await.unwrap().usage();
    assert!(!usage.cpu.is_zero() && usage.cpu < usage.duration.mul_f64(1.25), "{usage:?}");
    assert!(sandbox.report().await.unwrap().usage.cpu >= usage.cpu);
}

pub(super) async fn the_lifetime_ends_commands_and_the_sandbox(harness: &Harness) {
    let sandbox = harness.limited(Limits::new().with_lifetime(Duration::from_secs(2))).await;
    let output = attempt(&*sandbox, "echo so far; sleep 60").await;
    assert!(
        output.limit() == Some(Limit::Lifetime) && output.stdout().bytes() == b"so far\n",
        "{output:?}"
    );
    assert!(matches!(sandbox.exec(Command::new("true")).await, Err(Error::Expired)));
    assert!(sandbox.destroy().await.unwrap().usage.duration >= Duration::from_secs(2));
}

pub(super) async fn the_default_timeout_yields_to_a_commands_own(harness: &Harness) {
    let sandbox =
        harness.limited(Limits::new().with_command_timeout(Duration::from_millis(100))).await;
    assert!(attempt(&*sandbox, "sleep 60").await.timed_out());
    assert!(
        sandbox
            .exec(Command::shell("sleep 0.3").timeout(Duration::from_secs(60)))
            .await
            .unwrap()
            .success()
    );
}

pub(super) async fn a_zero_or_absurd_limit_is_refused_by_name(harness: &Harness) {
    let limits = Limits::new();
    for (limits, name) in [
        (limits.with_cpus(0.0), "CPU"),
        (limits.with_cpus(f64::NAN), "CPU"),
        (limits.with_memory(ByteSize::bytes(4)), "memory"),
        (limits.with_disk(ByteSize::bytes(u64::MAX)), "disk"),
        (limits.with_processes(0), "process"),
        (limits.with_lifetime(Duration::MAX), "lifetime"),
    ] {
        let error = harness.builder().limits(limits).create().await.unwrap_err();
        assert!(matches!(error, Error::Invalid { what, .. } if what.starts_with(name)), "{error}");
    }
}
