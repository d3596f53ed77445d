//! Named sandboxes that a release has stored start whole. The samples must never change.
//!
//! Each sample has a project and a store, which were at `/mnt`. The sandbox `stopped` has a commit, a
//! branch, a staged file, a loose and an ignored one, and a file in its home. `killed` did the same, was
//! stopped and started, did more, and lost its supervisor. `rooted` has a system layer.

use crate::hosts::is_root;
use crate::images::with_image;
use crate::stores::with_own_mounts;

/// A system layer is named after its image, which the sample cannot hold, so it gets the name of ours.
const SCRIPT: &str = r#"export XDG_CACHE_HOME=$HOME/.cache
    cofferdam create probe --backend process --image small --root --at /workspace; cofferdam stop probe
    layer=$(basename ~/.local/state/cofferdam/sandboxes/probe/system-*)
    cd ../..; tar --xattrs -xf sample -C stored; mount --bind stored /mnt; export HOME=/mnt/home; cd /mnt/project
    (cd ~/.local/state/cofferdam/sandboxes/rooted; mv system-* layer; mv layer $layer)
    sed -i s/^28$/user/ text

    cofferdam start rooted; cofferdam exec rooted -- sh -c 'for file in /tool made; do read word < $file; echo $word; done'
    for name in stopped killed; do
        cofferdam start $name; cofferdam stop $name; cofferdam start $name
        cofferdam exec $name -- sh -c 'git fsck --no-dangling; git log --format=%s | xargs; git branch | xargs; git status -s; cat built ~/kept'
    done
    cofferdam apply killed; grep '[a-z]' text; git log --format=%s | xargs; ls | xargs
    cofferdam stop rooted stopped killed"#;

const EXPECTED: &str = "installed\nmade\n\
    second first\n* main topic\nM  other\n?? loose\nignored\nhome\n\
    third second first\n* main topic\n?? last\n?? loose\nignored\nhome\n\
    sandbox\nuser\nthird second first\nlast loose other text\n";

fn check(sample: &[u8]) {
    let Some(place) = with_image().filter(|_| is_root()) else { return };
    std::fs::create_dir(place.path("stored")).unwrap();
    std::fs::write(place.path("sample"), sample).unwrap();
    with_own_mounts(&place, SCRIPT).expect(0).prints(EXPECTED);
}

#[test]
fn sandboxes_with_version_1_of_saved_work_go_on_with_their_commits_and_their_system_layer() {
    check(include_bytes!("../../../tests/it/samples/named-v1.tar"));
}

#[test]
fn sandboxes_with_version_2_of_saved_work_go_on_with_their_commits_and_their_system_layer() {
    check(include_bytes!("../../../tests/it/samples/named-v2.tar"));
}
