//! Doctor, and hosts that offer less. Each is made in namespaces of the test's own.

use std::io::Write;

use serde_json::Value;

use crate::Place;

pub(crate) fn is_root() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        writeln!(
            std::io::stderr(),
            "NOT RUN: {} needs root",
            std::thread::current().name().unwrap()
        )
        .ok();
    }
    is_root
}

#[test]
fn doctor_reports_every_restriction() {
    let place = Place::new("");
    let report: Value =
        serde_json::from_str(&place.sh("cofferdam doctor --json").expect(0).stdout).unwrap();
    let safeguards = report["backends"][0]["enforcement"].as_array().unwrap();
    let table = place.sh("cofferdam doctor").stdout;
    assert_eq!(
        (&report["ready"], safeguards.len()),
        (&true.into(), cofferdam::Restriction::all().count())
    );
    for safeguard in safeguards {
        let words = ["restriction", "level"].map(|key| safeguard[key].as_str().unwrap());
        assert!(table.lines().any(|line| line.split_whitespace().take(2).eq(words)), "{table}");
    }
}

#[test]
fn a_sandbox_that_gets_no_network_namespace_never_runs_in_the_hosts() {
    let place = Place::new("");
    let with_limit = |most: u32| {
        let limit = format!("echo {most} > /proc/sys/user/max_net_namespaces");
        let run = "cofferdam run -q --tier namespaces -- cut -d: -sf1 /proc/net/dev";
        place.sh(&format!(
            "unshare --map-user=7 --map-group=7 --keep-caps --mount sh -c '{limit}; {run}'"
        ))
    };
    assert_eq!(with_limit(1).expect(0).stdout.trim(), "lo");
    with_limit(0).expect(125).prints("").says("cannot create a network namespace");
    place.wait_until_clean();
}

#[test]
fn without_user_namespaces_the_landlock_tier_runs_and_the_fix_is_named() {
    let place = Place::new("");
    // This limit belongs to the new namespace, and not to the machine. The tier shows no other process there.
    let forbid = "unshare --map-user=7 --map-group=7 --keep-caps --pid --fork --mount-proc sh -c 'echo 0 > /proc/sys/user/max_user_namespaces; exec \"$@\"' sh";
    place
        .sh(&format!("{forbid} cofferdam run --tier namespaces -- echo ran"))
        .expect(125)
        .prints("")
        .says("sysctl user.max_user_namespaces=");
    assert!(
        place
            .sh(&format!("{forbid} cofferdam doctor"))
            .expect(0)
            .stdout
            .contains("sysctl user.max_user_namespaces=")
    );
    place
        .sh(&format!("{forbid} cofferdam run -q -- echo ran"))
        .expect(0)
        .prints("ran\n")
        .says("weaker Landlock tier");
    place
        .sh(&format!("{forbid} cofferdam run --allow a.test -- getent hosts a.test"))
        .expect(0)
        .shows("127.128.0.1");
    place
        .sh("unshare --map-root-user cofferdam run -- echo ran")
        .expect(125)
        .prints("")
        .says("never runs as root");
    place.wait_until_clean();
}

/// The kernel is made to seem like Ubuntu's, in a mount namespace of the test's own.
#[test]
fn doctor_prints_the_apparmor_profile_where_that_is_the_fix() {
    let ubuntu = "echo 0 > /proc/sys/user/max_user_namespaces; mount -t tmpfs none /proc/sys; mkdir /proc/sys/kernel
                  echo 1 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns; cofferdam doctor";
    let report = Place::new("")
        .sh(&format!("unshare --map-user=7 --map-group=7 --keep-caps --pid --fork --mount-proc sh -ec '{ubuntu}'"))
        .expect(0)
        .stdout;
    assert!(report.contains("/cofferdam\" flags=(unconfined) {\n  userns,\n}"), "{report}");
    let install = "unshare --map-user=7 cofferdam doctor --install-apparmor-profile";
    Place::new("").sh(install).expect(125).says("only root can install");
}

/// A stand-in takes the parser's place, since the test must load nothing into the kernel.
#[test]
fn doctor_keeps_an_apparmor_profile_only_if_the_parser_has_taken_it() {
    let install = |status: u8| {
        let place = Place::new(&format!(
            "printf '#!/bin/sh\\ncat > loaded; exit {status}' > apparmor_parser; chmod +x apparmor_parser"
        ));
        let script = "mount -t tmpfs none /etc; mkdir /etc/apparmor.d; PATH=$PWD:$PATH cofferdam doctor --install-apparmor-profile
            grep -c userns loaded /etc/apparmor.d/cofferdam";
        place.sh(&format!("unshare --map-root-user --mount sh -c '{script}'"))
    };
    install(0).prints("loaded:1\n/etc/apparmor.d/cofferdam:1\n");
    install(1).prints("loaded:1\n").says("AppArmor refuses the profile");
}

#[test]
fn the_main_job_runs_with_a_noexec_tmp_and_a_read_only_home() {
    let strict = "mount -t tmpfs -o noexec none $TMPDIR; mount --bind -o ro $HOME $HOME; cd $PWD
                  cofferdam run -- sh -c \"cp /bin/echo /tmp; /tmp/echo ran; rm a\"";
    if is_root() {
        Place::new("touch a")
            .sh(&format!("unshare --mount sh -ec '{strict}'"))
            .expect(0)
            .prints("ran\n")
            .says("D a");
    }
}

#[test]
fn completions_know_the_options() {
    let script = "source <(cofferdam completions bash); COMP_WORDS=(cofferdam run --backe); COMP_CWORD=2; _cofferdam cofferdam --backe run; echo $COMPREPLY";
    Place::new("").sh(script).prints("--backend\n");
}

#[test]
fn each_subcommand_describes_itself_as_the_list_does() {
    let place = Place::new("");
    let help = place.sh("cofferdam --help").stdout;
    let list = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let subcommands: Vec<_> = list.map_while(|line| line.trim().split_once(' ')).collect();
    assert!(subcommands.len() > 20, "{help}");
    for (name, description) in subcommands {
        let own = place.sh(&format!("cofferdam help {name}")).stdout;
        assert_eq!(own.lines().next(), Some(description.trim()));
    }
}

#[test]
fn a_workspace_with_a_mount_inside_is_frozen_with_it() {
    if is_root() {
        let script = "mount -t tmpfs none inner; echo a > inner/a; cofferdam run -- sh -c \"cat inner/a; rm inner/a\"; ls inner";
        Place::new("mkdir inner")
            .sh(&format!("unshare --mount sh -c '{script}'"))
            .prints("a\na\n")
            .says("D inner/a");
    }
}

#[test]
fn root_without_the_right_to_mount_copies_and_refuses_read_write() {
    if is_root() {
        let place = Place::new("echo a > a; chmod 600 a");
        let weak = "setpriv --bounding-set -sys_admin cofferdam run";
        place
            .sh(&format!("{weak} --apply -- sh -c 'echo b >> a'; cat a"))
            .prints("a\nb\n")
            .says("CAP_SYS_ADMIN");
        place
            .sh(&format!("{weak} --mode rw -- echo ran"))
            .expect(125)
            .prints("")
            .says("use copy-on-write");
        place.wait_until_clean();
    }
}

#[test]
fn no_mount_reaches_a_host_that_shares_its_mounts() {
    if is_root() {
        let script = "mount --make-rshared /; before=$(cat /proc/self/mountinfo); cofferdam run --mode rw -- sh -c \"echo; sleep 0.3\" \
                      | { read line; test \"$before\" = \"$(cat /proc/self/mountinfo)\" && cat .env; }";
        Place::new("echo kept > .env")
            .sh(&format!("unshare --mount sh -c '{script}'"))
            .prints("kept\n");
    }
}
