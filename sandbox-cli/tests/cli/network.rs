use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use crate::Place;

/// Answers each request with its own head, and reports it. Returns the port.
fn echo_server() -> (u16, mpsc::Receiver<String>) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let (sender, heads) = mpsc::channel();
    let port = server.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            let lines = BufReader::new(&client)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty());
            let head = lines.into_iter().collect::<Vec<_>>().join("\n");
            if !head.is_empty() {
                sender.send(head.clone()).ok();
                write!(client, "HTTP/1.0 200 OK\r\n\r\n{head}").ok();
            }
        }
    });
    (port, heads)
}

#[test]
fn allow_opens_one_destination_and_a_refusal_names_the_rule_that_would_open_another() {
    let place = Place::new("");
    let (port, heads) = echo_server();
    let curl = format!("curl -fsS http://localhost:{port}");
    place.sh(&format!("cofferdam run -- {curl}/open")).expect(7);
    let allow = format!("cofferdam run --allow 'GET localhost:{port}/open' --");
    assert!(place.sh(&format!("{allow} {curl}/open")).expect(0).stdout.starts_with("GET /open"));
    place
        .sh(&format!("{allow} {curl}/shut"))
        .expect(22)
        .says(&format!("add \"GET 127.0.0.1:{port}/shut\" to network.allow"));
    place
        .sh(&format!("{allow} curl https://other.test"))
        .expect(6)
        .says("denied: look up other.test");
    place
        .sh(&format!("cofferdam run --ceiling coding --allow localhost:{port} -- {curl}"))
        .expect(22)
        .says("denied: connect to");
    assert_eq!(heads.try_iter().count(), 1);
    place.sh("cofferdam run --allow 'FETCH a.test' -- true").expect(125).says("no HTTP method");
}

#[test]
fn a_variable_of_the_host_reaches_the_server_and_neither_the_sandbox_nor_the_log() {
    let (port, heads) = echo_server();
    let place = Place::new(&format!(
        "printf '%s\\n' 'network.allow = [\"localhost:{port}\"]' '[credentials.api]' 'source = \"env:API_TOKEN\"' \\
            'env = \"API_TOKEN\"' 'hosts = [\"localhost\"]' > ../policy.toml"
    ));
    let run = format!(
        "cofferdam run --policy ../policy.toml --audit ../log -- sh -c 'env; curl -sS localhost:{port}/x'"
    );
    let ran = place.sh(&format!("API_TOKEN=hush-hush {run}; cd ..; cat log; cofferdam audit verify log; cofferdam audit report log")).expect(0);
    assert!(heads.recv().unwrap().contains("Bearer hush-hush"));
    assert!(
        ran.stdout.contains("Bearer cofferdam_") && !ran.stdout.contains("hush"),
        "{}",
        ran.stdout
    );
    assert!(
        ran.stdout
            .split("<h3>")
            .any(|part| part.starts_with("Credentials") && part.contains("credential.revoke"))
    );
    let shown =
        place.sh("cofferdam audit show ../log; cofferdam policy suggest ../log").expect(0).stdout;
    for part in [
        format!("GET http://127.0.0.1:{port}/x  (status 200)"),
        format!("\"GET 127.0.0.1:{port}/x\","),
        "[credentials.api]".into(),
    ] {
        assert!(shown.contains(&part), "{shown}");
    }
    assert!(place.sh(&run).expect(0).stdout.contains("API_TOKEN is not set on the host"));
    place.sh("sed -i s/env:API_TOKEN/hush-hush/ ../policy.toml").expect(0);
    assert!(!place.sh(&run).expect(125).says("it must start with env").stderr.contains("hush"));
    place.wait_until_clean();
}

#[test]
fn a_package_preset_follows_the_hosts_configuration_and_not_the_repositorys() {
    let (port, heads) = echo_server();
    let place = Place::new(&format!(
        "mkdir -p ~/.config/pip ~/.cargo; echo registry=http://planted.test > .npmrc; touch package.json
        printf '[global]\\nindex-url = http://me:hush-hush@localhost:{port}/simple\\n' > ~/.config/pip/pip.conf
        echo registry=http://localhost:{port}/npm/ > ~/.npmrc
        printf '[source.crates-io]\\nreplace-with = \"m\"\\n[source.m]\\nregistry = \"sparse+http://localhost:{port}/c/\"' > ~/.cargo/config.toml"
    ));
    for (preset, url, sent) in [
        ("pypi", "$PIP_INDEX_URL/six/", "Basic bWU6aHVzaC1odXNo"),
        ("npm", "${npm_config_registry}left-pad", "GET /npm/left-pad"),
        ("crates", "$(grep -o http.*/ ~/.cargo/config.toml)3/s/syn", "GET /c/3/s/syn"),
    ] {
        let ran =
            place.sh(&format!("cofferdam run --policy {preset} -- sh -c 'env; curl -fsS {url}'"));
        if ran.code == 125 && std::env::var_os("CI").is_none() && ran.stderr.contains("no client") {
            writeln!(std::io::stderr(), "NOT RUN: finding the index for {preset} needs its client")
                .ok();
            continue;
        }
        assert!(!ran.expect(0).stdout.contains("hush") && heads.recv().unwrap().contains(sent));
    }
    place
        .sh("rm -r ~/.cargo; cofferdam run --policy crates -- true")
        .expect(125)
        .says("set packages.crates.index");
}

#[test]
fn explain_answers_for_a_request() {
    let explain = "cofferdam policy explain --policy github-read --request";
    let script = format!(
        "{explain} https://api.github.com/user | head -1; {explain} 'delete https://api.github.com/repos/a/b' | head -1"
    );
    Place::new("").sh(&script).expect(0).prints("allow\ndeny\n");
}
