//! Rules on what a request's body makes a server do.

use crate::Place;
use crate::http::{Server, of_type};

/// Posts each body, and returns the statuses.
fn post(options: &str, address: &str, bodies: &[&str]) -> crate::Ran {
    let place = Place::new("");
    for (number, body) in bodies.iter().enumerate() {
        std::fs::write(place.path(&format!("home/work/{number}")), body).unwrap();
    }
    let curl = format!("curl -s -o /dev/stderr -w '%{{http_code}} ' --json @$body {address}");
    place.sh(&format!(
        "cofferdam run {options} -- sh -c \"for body in *; do {}; done\"",
        curl.replace('$', "\\$")
    ))
}

#[test]
fn a_graphql_query_passes_where_a_mutation_does_not() {
    let server = Server::start(|_| of_type("application/json", "{}"));
    let address = format!("localhost:{}/api", server.port);
    let bodies = [r#"{"query": "{ viewer { name } }"}"#, r#"{"query": "mutation { remove }"}"#];
    post(&format!("--allow 'POST {address} :graphql-query'"), &address, &bodies).prints("200 403 ");
    assert_eq!(server.requests().len(), 1);
    post(&format!("--allow 'POST {address} :graphql-mutation'"), &address, &bodies)
        .prints("403 200 ");
}

#[test]
fn a_host_that_a_models_provider_would_call_must_be_allowed_too() {
    let server = Server::start(|_| of_type("application/json", "{}"));
    let address = format!("localhost:{}/v1/messages", server.port);
    let bodies = [
        r#"{"messages": [{"content": "see https://other.test"}]}"#,
        r#"{"mcp_servers": [{"url": "https://tools.test/mcp"}]}"#,
        r#"{"tools": [{"type": "web_fetch_20250910"}]}"#,
    ];
    let options = format!("--allow 'POST {address}'");
    post(&options, &address, &bodies)
        .prints("200 403 403 ")
        .says("would make the provider call tools.test");
    assert_eq!(server.requests().len(), 1);
    post(&format!("{options} --allow tools.test"), &address, &bodies)
        .prints("200 200 403 ")
        .says("call any host");
    post(&format!("{options} --allow '*'"), &address, &bodies).prints("200 200 200 ");
}

#[test]
fn a_token_does_not_come_back_in_any_usual_spelling() {
    let spellings =
        "HUSH%2Ba/b%3D HUSH%2ba%2fb%3d HUSH+a/b\\u003d HUSH\\u002Ba/b= HUSH+a&#x2F;b&#x3D;";
    let server = Server::start(move |_| of_type("text/plain", spellings));
    let host = format!("localhost:{}", server.port);
    let run = format!(
        "K=HUSH+a/b= cofferdam run --allow {host} --credential K=env:K@{host} -- sh -c 'curl -s {host} | sed s/$K/K/g'"
    );
    Place::new("").sh(&run).prints("K K K K K");
}

#[test]
fn a_policy_file_that_says_nothing_is_an_error() {
    let place = Place::new("touch ../empty; mkfifo ../pipe");
    for file in ["empty", "pipe"] {
        place
            .sh(&format!("timeout 20 cofferdam run --policy ../{file} -- true"))
            .expect(125)
            .says("is empty");
    }
    place
        .sh("cofferdam run --policy <(sleep 0.2; echo 'commands.deny = [\"id\"]') -- id")
        .expect(126);
}
