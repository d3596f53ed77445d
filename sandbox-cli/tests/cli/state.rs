//! The flags for homes, volumes, ports, paths, variables and credentials.

use crate::Place;
use crate::http::{Server, free_port, of_type};

#[test]
fn a_home_and_a_volume_are_kept_until_they_are_removed() {
    let place = Place::new(
        "cofferdam run --home h --volume v:/data -- sh -c 'echo 1 > ~/a; echo 2 > /data/b'",
    );
    place.sh("cofferdam run --agent other --home h --volume v:/v:ro -- sh -c 'cat ~/a /v/b; touch /v/c'").expect(1).prints("1\n2\n");
    place.sh("cofferdam run -- sh -c 'cat ~/a'").expect(1);
    place.sh("cofferdam ls").prints("HOME\nh\n\nVOLUME\nv\n");
    place.sh("cofferdam run --home h --disk 5MiB -- sh -c 'for n in 1 2 3 4; do head -c 4M /dev/zero > ~/$n; sleep 0.5; done'").says("--disk raises it");
    place.sh("cofferdam rm --home h --volume v; cofferdam ls").expect(0).prints("");
    place.sh("cofferdam rm --home h").expect(125).says("nothing is kept");
    place.sh("cofferdam run --volume v:/v:ro -- true").expect(125).says("nothing is kept");
    place.sh("cofferdam run --volume /etc:/v -- true").expect(125).says("--read PATH");
}

#[test]
fn only_a_shared_volume_has_two_writers_at_once() {
    let place = Place::new("cofferdam create dev --volume one:/one --volume both:/both:shared");
    place.sh("cofferdam run --volume both:/c:shared -- sh -c 'echo 1 > /c/a'; cofferdam exec dev -- cat /both/a").prints("1\n");
    place.sh("cofferdam run --volume one:/c -- true").expect(125).says("another sandbox has it");
    place.sh("cofferdam run --volume one:/c:shared -- true").expect(125).says("one writer");
}

#[test]
fn a_start_keeps_a_homes_own_settings_and_follows_no_link_from_it_to_the_host() {
    // With Cargo on `PATH`, each start writes its mirrors into the home.
    let place = Place::new(
        r#"cd; mkdir -p .cargo/bin; mkdir -m 777 outside; cp /bin/true .cargo/bin/rustup
        printf '[source.a]\nregistry = "https://m.test"\n' > .cargo/config.toml"#,
    );
    let run = "PATH=~/.cargo/bin:$PATH cofferdam run --home h --allow m.test --";
    place.sh(&format!("{run} true; sed -i s/m.test/n.test/ ~/.cargo/config.toml")).expect(0);
    let edit = "sh -c 'cd; cat .cargo/config.toml; echo mine > .cargo/config.toml'";
    place.sh(&format!("{run} {edit}")).expect(0).shows("n.test");
    let plant = r#"sh -c 'cd; cat .cargo/config.toml; rm -r .cargo; ln -s $0 .cargo' ~/outside"#;
    place.sh(&format!("{run} {plant}")).prints("mine\n").says("has one of its own");
    place.sh(&format!("{run} echo started; ls -A ~/outside")).prints("started\n");
}

#[test]
fn a_published_port_reaches_a_server_inside() {
    let port = free_port();
    let place = Place::new("echo page > index.html");
    let mut server = place.started(&format!(
        "exec cofferdam run -p {port}:8000 -- sh -c 'python3 -m http.server & echo; cat'"
    ));
    place.wait_until(&format!("curl -fsS http://127.0.0.1:{port} | grep page"));
    drop(server.stdin.take());
    assert!(server.wait().unwrap().success());
    place.sh(&format!("curl http://127.0.0.1:{port}")).expect(7);
}

#[test]
fn the_workspaces_path_the_first_directory_and_variables_can_be_chosen() {
    let place = Place::new("mkdir sub");
    place.sh("cofferdam run --at /code --workdir sub -- pwd").prints("/code/sub\n");
    place.sh("test \"$(cofferdam run --at host -- pwd -P)\" = \"$(pwd -P)\"").expect(0);
    place.sh("WORD=mine cofferdam run -e WORD -- printenv WORD").prints("mine\n");
    place.sh("cofferdam run -e WORD -- true").expect(125).says("export it");
}

#[test]
fn timeout_none_lifts_the_policys_limit_and_not_the_ceilings() {
    let place = Place::new("echo 'limits.timeout = \"1s\"' > ../short.toml");
    place.sh("cofferdam run --policy ../short.toml -- sleep 3").expect(124);
    place.sh("cofferdam run --policy ../short.toml --timeout none -- sleep 2").expect(0);
    place
        .sh("cofferdam run --ceiling ../short.toml --timeout none -- sleep 30")
        .expect(124)
        .says("the ceiling");
}

#[test]
fn several_policies_all_hold_in_the_run_and_in_a_later_apply() {
    let place = Place::new(
        "echo 'commands.deny = [\"id\"]' > ../a.toml; echo 'apply.deny = [\"made\"]' > ../b.toml",
    );
    place
        .sh("cofferdam run --policy ../a.toml --policy ../b.toml -- sh -c 'touch made; id'")
        .expect(126);
    place.sh("cofferdam apply").expect(126);
}

#[test]
fn a_credential_from_a_flag_reaches_its_host_and_opens_none() {
    let server = Server::start(|_| of_type("text/plain", "ok"));
    let host = format!("localhost:{}", server.port);
    let place = Place::new("echo hush-hush > ~/token");
    let run = format!("cofferdam run --credential TOKEN=file:~/token@{host}");
    place.sh(&format!("{run} -- true")).expect(125).says("add --allow");
    place
        .sh(&format!("{run} --allow {host} -- sh -c 'echo $TOKEN | cut -c-10; curl -s {host}'"))
        .prints("cofferdam_\nok");
    assert!(server.requests()[0].head.contains("bearer hush-hush"));
    assert!(
        !place
            .sh("cofferdam run --credential TOKEN=hush@a.test -- true")
            .expect(125)
            .stderr
            .contains("hush")
    );
}
