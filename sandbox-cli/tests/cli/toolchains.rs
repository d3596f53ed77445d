//! What `PATH` leads to, in a home of the test's own.

use crate::Place;

const PROGRAM: &str = r#"program() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\n%s\n' "$2" > "$1"; chmod +x "$1"; }; cd ~; "#;

fn check(setup: &str, path: &str, script: &str, expected: &str) {
    let place = Place::new(&format!("{PROGRAM}{setup}"));
    place.sh(&format!("PATH={path}:$PATH cofferdam run -- sh -c '{script}' sh ~")).prints(expected);
    // Whatever is planted must be found outside, and not inside.
    place.sh("grep -rq HUSH ~").expect(0);
    place
        .sh(&format!("PATH={path}:$PATH cofferdam run -- grep -rs HUSH ~ /home/sandbox"))
        .prints("");
}

#[test]
fn an_installation_is_shown_whole_read_only_and_without_its_settings() {
    let setup = r#"program conda/bin/tool 'cat "${0%/*}/../data"'; mkdir conda/conda-meta; echo whole > conda/data; echo HUSH > conda/.condarc"#;
    check(setup, "~/conda/bin", "tool; touch $1/conda/new || echo read-only", "whole\nread-only\n");
}

#[test]
fn a_version_manager_and_a_linked_current_version_work() {
    let setup = r#"program .pyenv/shims/one 'exec "$PYENV_ROOT/versions/3/bin/one"'; program .pyenv/versions/3/bin/one 'echo one'
        program .sdkman/java/21/bin/javac 'basename $JAVA_HOME'; mkdir -p .sdkman/java/21/lib; touch .sdkman/java/21/lib/modules
        ln -s 21 .sdkman/java/current; echo HUSH > .sdkman/token"#;
    check(setup, "~/.pyenv/shims:~/.sdkman/java/current/bin", "one; javac", "one\n21\n");
}

#[test]
fn a_link_in_local_bin_brings_its_installation_and_no_more() {
    let setup = r#"program .local/share/uv/tools/t/bin/tool 'echo linked'; touch .local/share/uv/tools/t/pyvenv.cfg
        mkdir .local/bin; ln -s ~/.local/share/uv/tools/t/bin/tool .local/bin; echo HUSH | tee .local/share/uv/credentials.toml .local/bin/.env"#;
    check(setup, "~/.local/bin", "tool", "linked\n");
}

#[test]
fn the_home_and_a_projects_other_files_stay_out_though_on_path() {
    check(
        "program project/bin/tool 'echo loose'; mkdir project/lib; echo HUSH | tee notes project/lib/a",
        "~:~/project/bin",
        "tool",
        "loose\n",
    );
}

#[test]
fn cargo_gets_its_downloads_and_mirrors_but_no_token() {
    let setup = r#"program .cargo/bin/rustup :; mkdir -p .cargo/registry/cache; echo crate > .cargo/registry/cache/a
        echo HUSH > .cargo/credentials.toml; printf '[source.a]\nregistry = "https://HUSH@m.test"\n[registry]\ntoken = "HUSH"\n' > .cargo/config.toml"#;
    let expected = "crate\nnet.offline = true\n[source.a]\nregistry = \"https://m.test\"\n";
    check(setup, "~/.cargo/bin", "cd ~/.cargo; cat registry/cache/a config.toml", expected);
    let without_rustup = setup.replace(".cargo/bin/rustup", "other/cargo");
    check(&without_rustup, "~/other", "cat ~/.cargo/registry/cache/a", "crate\n");
}

#[test]
fn an_environment_in_the_workspace_works_under_its_host_path() {
    let setup = r#"program work/.venv/bin/tool "cat $HOME/work/data"; echo inside > work/data; echo HUSH > work/.env"#;
    check(setup, "~/work/.venv/bin", "tool", "inside\n");
}

#[test]
fn a_workspace_inside_a_shown_directory_does_not_show_its_secrets_there() {
    let place = Place::new("mkdir project; echo HUSH > project/.env; echo beside > other");
    place
        .sh("cofferdam run --workspace project --read . -- cat $PWD/other $PWD/project/.env")
        .prints("beside\n");
}

#[test]
fn a_toolchain_beneath_a_path_that_is_a_link_inside_works_and_touches_no_host_path() {
    let outside = tempfile::tempdir_in("/var/tmp").unwrap();
    let bin = outside.path().join("bin");
    let name = outside.path().file_name().unwrap();
    let script = format!(
        "program {0}/tool 'touch /var/tmp/a && echo found'; cd work; PATH={0}:$PATH cofferdam run -- tool",
        bin.display()
    );
    Place::new("").sh(&format!("{PROGRAM}{script}")).prints("found\n");
    assert!(!std::path::Path::new("/tmp").join(name).exists());
}

#[test]
fn no_secret_beside_or_beneath_a_directory_on_path_is_shown() {
    let setup = r#"program dotfiles/bin/one 'echo one'; mkdir -p dotfiles/{init.d,.ssh,bin/deploy}; echo HUSH | tee dotfiles/{.ssh/key,bin/deploy/.env}
        program project/bin/two 'echo two'; touch project/pyvenv.cfg; echo HUSH > project/notes
        program conda/bin/three 'echo three'; mkdir -p conda/{,envs/a/}conda-meta; echo HUSH | tee conda/{.netrc,envs/a/conda-meta/state}
        program .pyenv/shims/four 'echo four'; mkdir -p .pyenv/versions/3; echo HUSH > .pyenv/versions/3/pip.conf"#;
    check(
        setup,
        "~/dotfiles/bin:~/project/bin:~/conda/bin:~/.pyenv/shims",
        "one; two; three; four",
        "one\ntwo\nthree\nfour\n",
    );
}

#[test]
fn a_version_manager_works_wherever_its_shims_stand_on_path() {
    for top in ["~/.pyenv", "~/../opt/pyenv"] {
        let setup = format!(
            "mkdir -p {top}/bin; cd {top}; program libexec/pyenv 'echo manager'; program shims/one 'exec pyenv'
            ln -s ../libexec/pyenv bin; echo HUSH | tee .env > ~/notes"
        );
        check(&setup, &format!("{top}/bin:{top}/shims"), "one", "manager\n");
        check(&setup, &format!("{top}/shims:{top}/bin"), "one", "manager\n");
    }
}
