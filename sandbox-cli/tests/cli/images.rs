//! `cofferdam image`, and root inside from the command line.

use crate::Place;

/// A place with the image `small`, made of the BusyBox that `scripts/tools` has fetched or found.
pub(crate) fn with_image() -> Option<Place> {
    let place = Place::new("");
    let found = place.sh("PATH=$COFFERDAM_TOOLS/debian/bin:$COFFERDAM_TOOLS/debian/usr/bin:$PATH; mkdir -p ~/root/bin; cp $(command -v busybox) ~/root/bin");
    if found.code != 0 {
        assert!(!crate::is_installed("busybox"));
        return None;
    }
    let fill = "cd ~/root/bin; for name in $(./busybox --list | grep -vx busybox); do ln -s busybox $name; done";
    place.sh(&format!("{fill}; cofferdam image import ~/root small")).expect(0);
    Some(place)
}

const RUN: &str = "cofferdam run --backend process --image small";

#[test]
fn root_needs_the_flag_and_goes_no_further_than_the_ceiling() {
    let Some(place) = with_image() else { return };
    assert_eq!(place.sh(&format!("{RUN} --root --user root -- id -u")).expect(0).stdout, "0\n");
    assert_eq!(
        place.sh(&format!("{RUN} --root -- sh -c 'id -u; sudo id -u'")).expect(0).stdout,
        "1000\n0\n"
    );
    assert!(place.sh(&format!("{RUN} --user root -- id")).expect(126).stderr.contains("--root"));
    assert!(place.sh(&format!("{RUN} -- sudo id")).expect(1).stderr.contains("--root"));
    assert!(place.sh("cofferdam run --root -- id").expect(125).stderr.contains("--image"));
    for policy in ["", "--policy coding"] {
        place.sh(&format!("{RUN} --root {policy} --ceiling coding --user root -- id")).expect(126);
        let ceiling = "echo 'system.root = \"allow\"' > ~/ceiling.toml";
        place
            .sh(&format!(
                "{ceiling}; {RUN} --root {policy} --ceiling ~/ceiling.toml --user root -- id"
            ))
            .expect(0);
    }
    let explain =
        "cofferdam policy explain --policy ~/ceiling.toml --ceiling coding --user root -- id";
    assert!(place.sh(explain).expect(0).stdout.starts_with("deny\nrule: system.root"));
    let suggest = format!(
        "{RUN} --root --audit ~/log -- sudo id; cofferdam policy suggest ~/log > ~/p.toml; {RUN} --policy ~/p.toml -- sudo id -u"
    );
    assert!(place.sh(&suggest).expect(0).stdout.ends_with("\n0\n"));
}

#[test]
fn a_named_sandbox_keeps_its_system_layer_and_is_committed() {
    let Some(place) = with_image() else { return };
    let script = "cofferdam create box --backend process --image small --root --at /workspace
        cofferdam exec box --user root -- sh -c 'echo installed > /tool'
        cofferdam stop box; cofferdam start box; cofferdam exec box -- cat /tool
        cofferdam image commit box tools:1 > /dev/null; cofferdam image export tools:1 ~/tools.tar
        cofferdam image rm tools:1; cofferdam run -q --backend process --image ~/tools.tar -- cat /tool
        cofferdam image ls | cut -d' ' -f1 | grep -v /; cofferdam image ls --json | grep -c origin";
    assert_eq!(place.sh(script).expect(0).stdout, "installed\ninstalled\nNAME\nsmall:latest\n2\n");

    let changed = "cofferdam stop box; touch ~/root/new; cofferdam image import ~/root small; cofferdam start box; ! cofferdam exec box -- cat /tool";
    assert!(place.sh(changed).expect(0).stderr.contains("because the image has changed"));
    let aged = "touch -d '15 days ago' ~/.cache/cofferdam/images/names/*; DOCKER_HOST=unix://$HOME/none cofferdam gc; cofferdam image ls";
    let ran = place.sh(aged).expect(0).stdout;
    assert!(ran.contains("removed image /") && ran.contains("small:latest"), "{ran}");
    assert!(
        place.sh("cofferdam image rm absent").expect(125).stderr.contains("no image named absent")
    );
}

#[test]
fn a_sandbox_on_docker_is_committed_and_gc_takes_a_derived_image_once_it_is_long_unused() {
    let Some(place) = crate::backends::with_docker("") else { return };
    let name = format!("cofferdam-test:own-{}", std::process::id());
    let script = format!(
        "PATH=$PATH:$COFFERDAM_TOOLS/debian/bin:$COFFERDAM_TOOLS/debian/usr/bin; mkdir -p ~/root/bin; cp $(command -v busybox) ~/root/bin/sh
        tar -C ~/root -c . | docker import - {name} > /dev/null
        cofferdam create box --backend docker --image {name} --root --waive privileges --at /workspace
        cofferdam exec box --user root -- sh -c 'echo installed > /tool'
        cofferdam image commit box tools:1 > /dev/null; cofferdam rm box > /dev/null
        cofferdam run -q --backend process --image tools:1 -- sh -c 'read word < /tool; echo $word'
        derived=localhost/cofferdam-cache:$(ls ~/.cache/cofferdam/docker)
        cofferdam gc > /dev/null; docker image inspect -f kept $derived
        touch -d '15 days ago' ~/.cache/cofferdam/docker/*; cofferdam gc | grep -c \"removed image $derived\"
        docker image inspect $derived > /dev/null 2>&1 || echo gone; docker rmi {name} > /dev/null"
    );
    assert_eq!(place.sh(&script).expect(0).stdout, "installed\nkept\n1\ngone\n");
}
