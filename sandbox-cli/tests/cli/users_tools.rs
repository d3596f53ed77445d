//! The user's own settings and programs work inside as they do outside.

use crate::{Place, REPOSITORY, is_installed};

/// The script must print the same in both places.
#[track_caller]
fn is_as_outside(place: &Place, variables: &str, script: &str, expected: &str) {
    for start in ["cofferdam run --discard --", ""] {
        place
            .sh(&format!("export {variables}; {start} sh -ec '{script}'"))
            .expect(0)
            .prints(expected);
    }
}

#[test]
fn gits_ignore_rules_aliases_and_filters_hold() {
    let settings = "mkdir -p ~/.config/git; echo private > ~/.config/git/ignore; echo '*.nb filter=strip' > ~/.config/git/attributes
        git config --global filter.strip.clean 'sed /output/d'; git config --global alias.staged 'diff --cached --name-only'
        touch private .env; printf 'code\\noutput\\n' > a.nb";
    let place = Place::new(&format!("{REPOSITORY}; {settings}"));
    let script = "git add -A; git staged; git show :a.nb; git reset -q";
    for mode in ["cow", "rw"] {
        place
            .sh(&format!("cofferdam run --mode {mode} -- sh -ec '{script}'"))
            .prints("a.nb\ncode\n");
    }
}

#[test]
fn large_files_are_unchanged_in_a_read_only_workspace() {
    if is_installed("git-lfs") {
        let place = Place::new(
            "git init -q; git lfs install; git lfs track big; seq 999 > big; git add -A; git commit -qm a; touch -d yesterday big",
        );
        place.sh("cofferdam run --mode ro -- git status -s").expect(0).prints("");
    }
}

#[test]
fn the_time_zone_and_the_terminal_are_the_users() {
    let place =
        Place::new("printf 'own|own,\\n\\tcolors#77,\\n' > ../own; tic -o ~/.terminfo ../own");
    is_as_outside(&place, "TZ=ABC-5:30 TERM=own", "date +%z; tput -T own colors", "+0530\n77\n");
}

#[test]
fn fakeroot_and_lscpu_work() {
    let place = Place::new("touch file");
    place.sh("cofferdam run --cpus 1 -- lscpu | grep -cE '^CPU.s.: +1$'").prints("1\n");
    if is_installed("fakeroot") {
        is_as_outside(
            &place,
            "LC_ALL=C",
            "fakeroot sh -c \"chown 7:7 file && stat -c %u file\"",
            "7\n",
        );
    }
}

#[test]
fn npms_global_programs_run_and_new_ones_can_be_installed() {
    if !is_installed("npm") {
        return;
    }
    let pack = r#"for name in old new; do
        mkdir -p ../$name; echo '{"name": "'$name'", "version": "1.0.0", "bin": "cli.js"}' > ../$name/package.json
        printf '#!/usr/bin/env node\nconsole.log(require("./package.json").name)' > ../$name/cli.js; npm pack ../$name; done
        npm config set prefix ~/global; npm install -g --offline ./old-1.0.0.tgz"#;
    let script = "old; npm install -g --offline ./new-1.0.0.tgz >&2; new";
    is_as_outside(&Place::new(pack), "PATH=~/global/bin:$PATH", script, "old\nnew\n");
}

#[test]
fn an_environment_runs_on_an_interpreter_that_is_not_on_path() {
    let install = "top=~/pythons/3.1; mkdir -p $top/{bin,lib}; cp -L /usr/bin/python3 $top/bin/python3; ln -s 3.1 ~/pythons/3
        cp -rs $(/usr/bin/python3 -c 'import os; print(os.path.dirname(os.__file__))') $top/lib
        ~/pythons/3/bin/python3 -m venv --without-pip .venv";
    let script = ".venv/bin/python -c \"import sys; print(sys.base_prefix.split(chr(47))[-2])\"";
    is_as_outside(&Place::new(install), "LC_ALL=C", script, "pythons\n");
}

#[test]
fn a_client_that_cannot_reach_its_index_is_told_of_the_preset() {
    let place = Place::new("");
    let pip =
        "/usr/bin/python3 -m pip download --retries 0 --index-url https://pypi.test/simple any";
    place.sh(&format!("cofferdam run -- {pip}")).says("--policy pypi");
    place.sh(&format!("cofferdam run --allow other.test -- {pip}")).says("use the preset \"pypi\"");
}

#[test]
fn debians_throw_away_database_works() {
    if is_installed("pg_virtualenv") {
        Place::new("")
            .sh("cofferdam run -- pg_virtualenv psql -Atc 'select 6 * 7'")
            .expect(0)
            .shows("\n42\n");
    }
}
