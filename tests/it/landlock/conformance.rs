//! The conformance suite. What cannot hold must fail, so that the list of it stays true.

use std::io::Write;
use std::panic::catch_unwind;

use super::backend;
use crate::support::run;

/// Each case that cannot hold with no namespace, and why. docs/platforms.md has the same list.
const IMPOSSIBLE: [(&str, &str); 7] = [
    ("a_program_can_open_a_terminal", "it opens its terminal by name, in the host's /dev/pts"),
    ("directory_and_environment_are_as_given", "the workspace cannot be put at a chosen path"),
    (
        "only_the_workspace_home_and_temporary_directories_are_writable",
        "/tmp and /dev/shm are the host's",
    ),
    ("python_multiprocessing_works", "its semaphores are in the host's /dev/shm"),
    ("sandboxes_do_not_see_each_other", "/proc is the host's"),
    ("the_cpu_limit_holds_and_is_what_programs_see", "/sys shows all of the host's processors"),
    ("the_user_has_a_name_and_a_home", "/etc/passwd is the host's"),
];

fn check(case: &'static str) {
    // Root's sandbox has another user, to whom a toolchain in root's home is closed.
    if case == "cargo_test_runs" && rustix::process::geteuid().is_root() {
        return not_run(case, "an ordinary user");
    }
    // Only root can empty the bounding set. With no_new_privs, that set grants nothing.
    let needs_root = case == "commands_have_no_privileges_and_inherit_nothing";
    if needs_root && !rustix::process::geteuid().is_root() {
        return not_run(case, "root");
    }
    let run_case = || cofferdam::conformance::__run(backend(), case);
    let Some((_, reason)) = IMPOSSIBLE.iter().find(|(name, _)| *name == case) else {
        return run_case();
    };
    let Err(panic) = catch_unwind(run_case) else { panic!("it holds, though {reason}") };
    let message = panic.downcast_ref::<String>().cloned().unwrap_or_default();
    assert!(!message.contains("the case hangs"), "it hangs, where it should fail");
}

/// The note is written directly, because the test runner swallows what a passing test prints.
fn not_run(case: &str, needed: &str) {
    writeln!(std::io::stderr(), "NOT RUN: {case} needs {needed}").ok();
}

// Changes, commits and snapshots go the way of any copied workspace.
cases_that_depend_on_it!($ check; commands, limits, confinement, software, files, file_edits, workspace, sync, work, state, governance, reach, streams);

#[tokio::test]
async fn what_can_hold_of_those_cases_does() {
    let limits = cofferdam::Limits::new().with_cpus(1.0);
    let builder = cofferdam::SandboxBuilder::new(backend()).limits(limits);
    let first = builder.clone().create().await.unwrap();
    let second = builder.create().await.unwrap();
    let writes = "for place in / /etc /usr /dev /tmp /dev/shm . ~ $TMPDIR; do touch $place/new 2>/dev/null && printf y || printf n; done";
    assert_eq!(run(&*first, writes).await, "nnnnnnyyy");
    assert_eq!(run(&*first, "nproc").await, "1\n");
    let empty_sets = r"grep -cE '^(Cap(Inh|Prm|Eff|Amb)|Sig(Blk|Ign)):\s0+$' /proc/self/status";
    let privileges = format!("{empty_sets}; grep NoNewPrivs /proc/self/status; ls /proc/self/fd");
    assert_eq!(run(&*first, &privileges).await, "6\nNoNewPrivs:\t1\n0\n1\n2\n3\n");
    let reads =
        run(&*first, "echo cat $PWD/new ~/new $TMPDIR/new 2\\>\\&1 \\| grep -c denied").await;
    assert_eq!(run(&*second, &reads).await, "3\n");
}
