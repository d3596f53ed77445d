//! The workspace and the home have the paths that they have outside.

use super::Place;

#[test]
fn the_usual_paths_lead_to_them_and_the_home_is_private() {
    let place = Place::new(
        "touch file; echo private > ~/diary; mkdir ~/sibling; echo shown > ~/sibling/file",
    );
    let look = "pwd; echo $HOME; getent passwd sandbox | cut -d: -f6; ls /workspace/; touch ~/mark; ls /home/sandbox/mark; cat ../sibling/file; ls ~";
    let home = place.path("home").display().to_string();
    let expected = format!(
        "{home}/work\n{home}\n{home}\nfile\n/home/sandbox/mark\nshown\nmark\nsibling\nwork\n"
    );
    place.sh(&format!("cofferdam run --read ../sibling -- sh -c '{look}'")).prints(&expected);
}

#[test]
fn a_link_that_was_planted_in_a_kept_home_is_moved_aside_and_not_followed() {
    let place = Place::new("mkdir -p ~/src/app ~/victim; echo mine > ~/src/app/file");
    place.sh("cofferdam run --home kept -- ln -s ~/victim ~/src").expect(0);
    let look = "cat file; readlink ~/src.moved-1; mv ~/src ~/away 2>/dev/null || echo pinned; touch ~/a; python3 -c \"import os; os.rename('../../a', '../a')\"";
    let ran = place
        .sh(&format!(
            "cd ~/src/app; cofferdam run --home kept -- sh -ec \"$(cat <<'END'\n{look}\nEND\n)\""
        ))
        .expect(0);
    ran.prints(&format!("mine\n{}\npinned\n", place.path("home/victim").display()));
    place.sh("ls -A ~/victim").prints("");
}

#[test]
fn programs_in_the_users_home_run_and_leave_their_directory_free_for_installs() {
    let place = Place::new(
        "mkdir -p ~/.local/bin; printf '#!/bin/sh\necho tool' > ~/.local/bin/tool; chmod +x ~/.local/bin/tool",
    );
    let script = "tool; mkdir -p ~/.local/bin; touch ~/.local/bin/new; ls ~/.local/bin";
    place
        .sh(&format!("PATH=~/.local/bin:$PATH cofferdam run -- sh -ec '{script}'"))
        .prints("tool\nnew\n");
}

#[test]
fn a_volume_in_the_home_is_at_both_of_its_paths() {
    let script = "echo kept > ~/.cache/x/file; cat /home/sandbox/.cache/x/file";
    Place::new("")
        .sh(&format!("cofferdam run --volume x:/home/sandbox/.cache/x -- sh -c '{script}'"))
        .prints("kept\n");
}

#[test]
fn in_docker_the_workspace_has_its_own_path_too() {
    let Some(place) = super::backends::with_docker("") else { return };
    // A container has `/tmp` for itself.
    let project = tempfile::tempdir_in("/var/tmp").unwrap();
    let project = project.path().display();
    let options =
        format!("--workspace {project} --backend docker --image {}", super::backends::IMAGE);
    let script = format!(
        "cofferdam run {options} --apply -- sh -c 'pwd; echo both > /workspace/file'; cat {project}/file"
    );
    place.sh(&script).prints(&format!("{project}\nboth\n"));
}
