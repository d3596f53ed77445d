//! Changing a named sandbox while it runs.

use crate::backends::{IMAGE, with_docker};
use crate::http::{Server, free_port, of_type};
use crate::{Place, REPOSITORY, Ran};

fn server() -> (Server, String) {
    let server = Server::start(|_| of_type("text/plain", "hello\n"));
    let host = format!("localhost:{}", server.port);
    (server, host)
}

fn fetch(place: &Place, host: &str) -> Ran {
    let script = format!(
        "import urllib.request as r; print(r.urlopen('http://{host}/').read().decode(), end='')"
    );
    place.sh(&format!("cofferdam exec dev -- python3 -c \"{script}\""))
}

fn check_allow_and_deny(place: &Place, options: &str) {
    let (server, host) = server();
    place
        .sh(&format!("cofferdam create dev {options}; cofferdam exec dev -- sh -c 'touch ${{TMPDIR:-/tmp}}/same'"))
        .expect(0);
    fetch(place, &host).expect(1);
    fetch(place, "closed.example.test").says("cofferdam allow dev closed.example.test");
    place
        .sh(&format!("cofferdam allow dev {host}; cofferdam exec dev -- sh -c 'test -e ${{TMPDIR:-/tmp}}/same'"))
        .expect(0);
    fetch(place, &host).prints("hello\n");
    place.sh("cofferdam stop dev; cofferdam start dev").expect(0);
    fetch(place, &host).prints("hello\n");

    place.sh(&format!("cofferdam deny dev {host}")).expect(0);
    fetch(place, &host).expect(1);
    place.sh("cofferdam stop dev; cofferdam start dev").expect(0);
    fetch(place, &host).expect(1);
    assert_eq!(server.requests().len(), 2);

    place
        .sh(&format!("cofferdam stop dev; cofferdam allow dev {host}; cofferdam start dev"))
        .expect(0);
    fetch(place, &host).prints("hello\n");
}

#[test]
fn a_host_is_allowed_and_denied_at_once_and_for_good() {
    check_allow_and_deny(&Place::new(REPOSITORY), "");
}

#[test]
fn the_same_holds_on_the_landlock_tier() {
    check_allow_and_deny(&Place::new(REPOSITORY), "--tier landlock");
}

#[test]
fn the_same_holds_in_docker() {
    let Some(place) = with_docker(REPOSITORY) else { return };
    check_allow_and_deny(&place, &format!("--backend docker --image {IMAGE}"));
}

#[test]
fn a_denied_name_comes_with_the_command_that_allows_it_and_the_change_is_recorded() {
    let (server, _) = server();
    let host = format!("api.example.test:{}", server.port);
    let place = Place::new("echo 'network.hosts.\"api.example.test\" = \"127.0.0.1\"' > ../p.toml");
    place.sh("cofferdam create dev --policy ../p.toml --audit ../log").expect(0);
    fetch(&place, &host).expect(1).says("\"cofferdam allow dev api.example.test\" opens it");
    // An amendment must not bring in what the file has got since the start.
    place.sh("echo 'network.allow = [\"other.example.test\"]' >> ../p.toml").expect(0);
    place.sh(&format!("cofferdam allow dev 'GET {host}'")).expect(0);
    fetch(&place, &host).prints("hello\n");
    place.sh("cofferdam inspect dev | grep ^hosts").prints(&format!("hosts        {host}\n"));
    place.sh("cofferdam audit show ../log --event amend").shows(&format!("GET {host}  (allow)"));
}

#[test]
fn what_cannot_be_done_changes_nothing() {
    let place = Place::new(
        "echo 'network.allow = [\"GET a.example.test\", \"b.example.test\"]' > ../ceiling.toml
        echo 'network.deny = [\"b.example.test\"]' > ../p.toml
        cofferdam create dev --ceiling ../ceiling.toml --policy ../p.toml",
    );
    let before = place.sh("cofferdam inspect dev --json").expect(0).stdout;
    for (change, cause) in [
        ("allow dev c.example.test", "the ceiling does not allow"),
        ("allow dev '*.example.test'", "the ceiling does not allow"),
        ("allow dev 'POST a.example.test'", "the ceiling does not allow"),
        ("allow dev pypi", "the ceiling does not allow"),
        ("allow dev b.example.test", "take that out of the policy"),
        ("allow dev 'GETT a.example.test'", "did you mean GET"),
        ("allow dev coding", "more than a list of hosts"),
        ("allow dev pipy", "no preset is named"),
        ("deny dev 'a*b'", "no wildcard"),
        ("deny dev pypi", "deny the hosts of pypi by name"),
        ("revoke dev TOKEN", "it has none"),
        ("allow other a.example.test", "no sandbox is named"),
    ] {
        place.sh(&format!("cofferdam {change}")).expect(125).says(cause);
    }
    let (taken, _) = server();
    place.sh(&format!("cofferdam publish dev {}:80", taken.port)).expect(125).says("another port");
    place.sh("cofferdam inspect dev --json").prints(&before);
    place.sh("cofferdam allow dev 'GET a.example.test/docs/**'").expect(0);
}

#[test]
fn a_package_index_is_opened_and_closed_again() {
    let index = Server::start(|_| of_type("text/html", "listing\n"));
    let url = format!("http://127.0.0.1:{}/simple", index.port);
    let place = Place::new(&format!("PIP_INDEX_URL={url} cofferdam create dev"));
    let download = "cofferdam exec dev -- sh -c 'curl -fs ${PIP_INDEX_URL:?}/six/'";
    place.sh(&format!("cofferdam exec dev -- curl -fs {url}/six/")).prints("");
    place.sh(&format!("cofferdam allow dev pypi; {download}")).prints("listing\n");
    place.sh(&format!("cofferdam deny dev pypi; {download}")).expect(22);

    place
        .sh("cofferdam allow dev crates")
        .expect(125)
        .says("set packages.crates.index in the policy");
    place.sh("cofferdam inspect dev | grep ^allowed").prints("allowed      none\n");
}

#[test]
fn debians_mirror_is_opened_in_an_image() {
    let Some(place) = crate::images::with_image() else { return };
    let mirror = Server::start(|_| of_type("text/plain", "release\n"));
    let url = format!("http://localhost:{}/debian/", mirror.port);
    let apt = format!(
        "printf '#!/bin/sh\\necho {url}' > ~/root/bin/apt-get; chmod +x ~/root/bin/apt-get"
    );
    let create = "cofferdam image import ~/root apt; cofferdam create dev --image apt --root";
    place.sh(&format!("{apt}; {create}")).expect(0);
    let download = format!("cofferdam exec dev -- wget -qO- {url}dists/stable/InRelease");
    place.sh(&download).expect(1);
    place.sh(&format!("cofferdam allow dev debian; {download}")).prints("release\n");
}

#[test]
fn a_revoked_credential_stays_revoked() {
    let (server, host) = server();
    let place = Place::new("");
    let with_key = |script: &str| place.sh(&format!("export K=made-up-token; {script}"));
    with_key(&format!("cofferdam create dev --allow {host} --credential K=env:K@{host}")).expect(0);
    fetch(&place, &host).prints("hello\n");
    assert!(server.requests()[0].head.contains("made-up-token"));

    place.sh("cofferdam revoke dev k").expect(125).says("it has K");
    place.sh("cofferdam revoke dev K").expect(0);
    fetch(&place, &host).expect(1).says("revoked");
    with_key("cofferdam stop --all; cofferdam start dev").expect(0);
    fetch(&place, &host).expect(1).says("revoked");
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn a_port_is_published_later_and_after_each_start() {
    let place = Place::new("echo served > page; cofferdam create dev");
    let port = free_port();
    let serve = "cofferdam exec dev --detach -- python3 -m http.server 8000";
    place
        .sh(&format!("{serve}; cofferdam publish dev {port}:8000"))
        .expect(0)
        .says(&format!(":{port}"));
    place.wait_until(&format!("curl -fs 127.0.0.1:{port}/page | grep served"));
    place.sh(&format!("cofferdam stop dev; cofferdam start dev; {serve}")).expect(0);
    place.wait_until(&format!("curl -fs 127.0.0.1:{port}/page | grep served"));
    place.sh("cofferdam inspect dev --json").shows(&format!("\"{port}:8000\""));
}

#[test]
fn files_are_copied_as_cp_does() {
    let place =
        Place::new("mkdir -p ../from/sub ../to; echo one > ../from/sub/a; cofferdam create dev");
    place.sh("cofferdam cp ../from dev:; cofferdam cp ../from/sub/a dev:/tmp/b").expect(0);
    place.sh("cofferdam exec dev -e X=two -- sh -c 'cat from/sub/a /tmp/b; echo $X > c; ln -s /etc from/out'").prints("one\none\n");
    place
        .sh("cofferdam cp dev:c ../to; cofferdam cp dev:c ../to/d; cat ../to/c ../to/d; ls")
        .prints("two\ntwo\n");
    place.sh("cofferdam cp dev:from ../to").expect(125).says("were not copied: out");
    place.sh("cofferdam cp dev:missing ../to").expect(125).says("missing");
    place.sh("cofferdam cp a b").expect(125).says("NAME:PATH");
}

#[test]
fn a_log_is_followed_and_all_sandboxes_are_stopped() {
    let place = Place::new("cofferdam create dev --audit ../log; cofferdam create other");
    let script = "timeout 60 cofferdam audit show ../log --follow > ../seen & follower=$!
        until test -s ../seen; do sleep 0.05; done
        cofferdam exec dev -- echo later
        until grep -q 'echo later' ../seen; do kill -0 $follower; sleep 0.05; done; kill $follower";
    place.sh(script).expect(0);
    place.sh("cofferdam stop --all; cofferdam ls | grep -c ' stopped '").prints("2\n");
    place.sh("cofferdam stop --all").expect(0).says("no sandbox is running");
}
