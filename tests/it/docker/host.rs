//! The `docker` command, and images that are built here.

use std::io::Write;
use std::sync::Mutex;

use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::servers::programs;
use crate::support::on_host;

pub(crate) fn docker(arguments: &str) -> String {
    on_host("/".as_ref(), &format!("docker {arguments}")).trim().into()
}

fn works(arguments: &str) -> bool {
    std::process::Command::new("docker")
        .args(arguments.split(' '))
        .output()
        .is_ok_and(|output| output.status.success())
}

fn needs(what: &str, is_there: bool) -> Option<()> {
    if !is_there {
        assert!(std::env::var_os("CI").is_none(), "there is no {what}");
        writeln!(
            std::io::stderr(),
            "NOT RUN: {} needs {what}",
            std::thread::current().name().unwrap()
        )
        .ok();
    }
    is_there.then_some(())
}

/// The image that `scripts/tools` builds.
pub(crate) fn debian() -> Option<&'static str> {
    let name = "cofferdam-test:debian-1";
    needs(
        "Docker engine with the image that scripts/test builds as root",
        works(&format!("image inspect {name}")),
    )
    .map(|()| name)
}

/// A root with BusyBox, and then whatever the script does to it, as `root.tar`.
pub(crate) fn busybox_root(script: &str) -> Option<TempDir> {
    let directory = TempDir::new().unwrap();
    let [busybox] = programs(["busybox"])?;
    let fill = format!(
        "cp {} bin; for name in $(bin/busybox --list | grep -vx busybox); do ln -s busybox bin/$name; done",
        busybox.display()
    );
    on_host(
        directory.path(),
        &format!(
            "umask 022; mkdir -p root/bin; cd root; {fill}\n{script}\ntar --owner 0 --group 0 -cf ../root.tar ."
        ),
    );
    Some(directory)
}

/// The same as an image, with these Dockerfile instructions. It is kept for the next run.
pub(crate) fn busybox(script: &str, instructions: &[&str]) -> Option<String> {
    static TURN: Mutex<()> = Mutex::new(());
    needs("Docker engine", works("version"))?;
    let name = format!(
        "cofferdam-test:{}",
        hex::encode(&Sha256::digest(format!("{script}{instructions:?}"))[..8])
    );
    let _turn = TURN.lock();
    if !works(&format!("image inspect {name}")) {
        let changes: String =
            instructions.iter().map(|instruction| format!("-c '{instruction}' ")).collect();
        let root = busybox_root(script)?;
        docker(&format!("import {changes}{}/root.tar {name}", root.path().display()));
    }
    Some(name)
}

/// The containers and volumes that have this label.
pub(crate) fn labelled(label: &str) -> Vec<String> {
    let all =
        ["ps -aq", "volume ls -q"].map(|list| docker(&format!("{list} --filter label={label}")));
    all.iter().flat_map(|list| list.lines()).map(Into::into).collect()
}

pub(crate) fn container_of(sandbox: &dyn cofferdam::Sandbox) -> String {
    docker(&format!("ps -q --filter label=cofferdam.sandbox={}", sandbox.id()))
}
