//! A store on another file system than the project, on one that folds letter case, and on a full one.

use crate::Place;
use crate::hosts::is_root;
use crate::named::REPOSITORY;

/// A sandbox's whole life, with two names that differ only in case.
const LIFE: &str = r#"cofferdam create dev; x() { cofferdam exec dev -- sh -ec "$1"; }
    x 'echo upper > OTHER; sed -i s/^2$/sandbox/ text; git add -A; git commit -qm second; rm other'
    cofferdam stop dev; sed -i s/^28$/user/ text; cofferdam start dev
    x 'cat OTHER; test ! -e other; echo lower > other'
    cofferdam sync dev; x 'grep -c user text'; cofferdam stop dev; cofferdam apply dev
    cat OTHER other; grep '[a-z]' text; git log -1 --format=%s; git fsck --no-dangling; cofferdam rm dev"#;
const AFTER_LIFE: &str = "upper\n1\nupper\nlower\nsandbox\nuser\nsecond\n";

/// The mounts and the processes of the script end with it.
pub(crate) fn with_own_mounts(place: &Place, script: &str) -> crate::Ran {
    std::fs::write(place.path("script"), format!("mkdir -p ~/.local; {script}")).unwrap();
    place.sh("unshare --mount --pid --fork --mount-proc --kill-child bash -e ../../script")
}

#[test]
fn a_store_on_another_file_system_keeps_everything() {
    if !is_root() {
        return;
    }
    let script = format!("mount -t tmpfs none ~/.local; {LIFE}");
    with_own_mounts(&Place::new(REPOSITORY), &script).expect(0).prints(AFTER_LIFE);
}

#[test]
fn a_store_that_folds_letter_case_keeps_both_spellings() {
    if !is_root() {
        return;
    }
    let script = format!(
        "layers=~/.local/state/cofferdam/layers; mkdir -p -m 700 ../real $layers
        $COFFERDAM_TOOLS/conda/bin/rclone mount ../real $layers --vfs-case-insensitive --file-perms 600 \
            --vfs-cache-mode writes --vfs-write-back 0 --dir-cache-time 1h --attr-timeout 0 2> ../rclone.log &
        timeout 60 sh -c \"until mountpoint -q $layers; do sleep 0.1; done\" || cat ../rclone.log >&2
        {LIFE}"
    );
    with_own_mounts(&Place::new(REPOSITORY), &script)
        .expect(0)
        .prints(AFTER_LIFE)
        .says("cannot hold the layers");
}

#[test]
fn a_store_that_is_full_at_a_freeze_a_sync_or_a_stop_says_so_and_loses_nothing() {
    if !is_root() {
        return;
    }
    let script = r#"mount -t tmpfs -o size=600k none ~/.local; head -c 1M /dev/urandom > large
        said() { grep -c "$1" ../said || cat ../said; }
        cofferdam create dev 2> ../said || said 'No space'
        ls ~/.local/state/cofferdam/layers | wc -l

        mv large ..; cofferdam create dev; cofferdam exec dev -- sh -c 'echo new > other'; cp ../large .
        cofferdam sync dev 2> ../said || said 'No space'
        cofferdam exec dev -- sh -c 'ls; head -c 1M /dev/urandom > own'
        cofferdam stop dev 2> ../said || said 'No space.*the work is still in'
        cofferdam start dev 2> ../said || said 'No space.*the work is still in'

        mount -o remount,size=9M ~/.local; cofferdam start dev; cofferdam sync dev
        cofferdam exec dev -- sh -c 'cat other; cat large own | wc -c'; cofferdam rm dev"#;
    with_own_mounts(&Place::new(REPOSITORY), script)
        .prints("1\n0\n1\nother\ntext\n1\n1\nnew\n2097152\n");
}

#[test]
fn a_project_that_is_full_at_an_apply_keeps_nothing_of_it() {
    if !is_root() {
        return;
    }
    let script = format!(
        "mount -t tmpfs -o size=1M none .; cd $PWD; {REPOSITORY}; find . | sort > ../before
        cofferdam run -q -- sh -c 'head -c 2M /dev/urandom > large; git add -A; git commit -qm large'
        cofferdam apply || find . | sort | diff ../before -
        mount -o remount,size=9M .; cofferdam apply; git log -1 --format=%s"
    );
    with_own_mounts(&Place::new(""), &script).expect(0).prints("large\n").says("No space");
}

#[test]
fn a_kill_at_any_point_of_a_first_freeze_leaves_no_half_layer_in_use() {
    let place =
        Place::new("seq 3000 | while read n; do echo $n > $n; done; cat * | cksum > ../sum");
    let layers = place.path("home/.local/state/cofferdam/layers");
    for pause in [0, 10, 30, 60] {
        place.sh("rm -rf ~/.local").expect(0);
        let mut child = place.shell("exec cofferdam run -- sleep 60").spawn().unwrap();
        while layers.read_dir().map_or(true, |mut entries| entries.next().is_none()) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        std::thread::sleep(std::time::Duration::from_millis(pause));
        child.kill().unwrap();
        child.wait().unwrap();
        place.sh("cofferdam run -- sh -c 'cat * | cksum' | cmp - ../sum").expect(0);
        place.wait_until("DOCKER_HOST=unix:///none cofferdam gc; test $(ls ~/.local/state/cofferdam/layers | wc -l) -le 2");
    }
}

#[test]
fn a_revealed_secret_reaches_neither_the_store_nor_the_next_sandbox() {
    let place = Place::new("echo TOKEN=madeup > .env");
    place
        .sh("cofferdam run --reveal .env -- sh -c 'cat .env; touch made'")
        .prints("TOKEN=madeup\n");
    place.sh("cofferdam run -- cat .env").expect(1).prints("");
    place.sh("grep -rl madeup ~/.local $TMPDIR").prints("");
}
