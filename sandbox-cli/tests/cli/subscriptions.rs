//! The real agents with their default models, against mocks under their providers' real names.

use std::sync::Mutex;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use crate::agents::{KEY, event_stream, messages_reply, path_with_agents};
use crate::http::{Request, Server, of_type, with_status};
use crate::{Place, REPOSITORY, Ran};

pub(crate) const HOSTS: [&str; 9] = [
    "api.anthropic.com",
    "platform.claude.com",
    "api.openai.com",
    "auth.openai.com",
    "chatgpt.com",
    "raw.githubusercontent.com",
    "bedrock.eu-west-1.amazonaws.com",
    "bedrock-runtime.eu-west-1.amazonaws.com",
    "docs.example.test",
];

/// Lays both agents out as their installers do: each is a link in `~/.local/bin`. The test's home borrows
/// their large files.
pub(crate) const INSTALL: &str = "mkdir -p ~/.local/bin; agents=$COFFERDAM_TOOLS/agents
    ln -s $agents/claude_agent_sdk/_bundled/claude $agents/codex_cli_bin/bin/codex ~/.local/bin";

const TASK: &str =
    "env > seen; cat ~/.codex/auth.json ~/.claude/.credentials.json >> seen; echo edited > a.txt";

/// Runs a command through Codex's second program, as its default model does, unless the newest item is the result.
pub(crate) fn responses_reply(request: &Request, command: &str) -> (String, Vec<u8>) {
    let body: Value = serde_json::from_str(&request.body).unwrap_or_default();
    let newest =
        body["input"].as_array().and_then(|input| input.last()).cloned().unwrap_or_default();
    let call = json!({ "cmd": command, "yield_time_ms": 30_000 });
    let code = format!(
        "// @exec: {{\"yield_time_ms\": 120000}}\ntext((await tools.exec_command({call})).output)"
    );
    let mut item = json!({ "type": "custom_tool_call", "call_id": format!("call_{}", request.body.len()), "name": "exec", "input": code });
    if newest["type"] == "custom_tool_call_output" {
        item = json!({ "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": "all done" }] });
    }
    event_stream([
        json!({ "type": "response.created", "response": { "id": "resp_1" } }),
        json!({ "type": "response.output_item.done", "item": item }),
        json!({ "type": "response.completed", "response": { "id": "resp_1" } }),
    ])
}

fn token_until(expiry: u64) -> String {
    format!("made-up.{}.signature", URL_SAFE_NO_PAD.encode(json!({ "exp": expiry }).to_string()))
}

/// A provider whose refresh tokens work once, as both providers' do.
fn provider(place: &Place) -> (Server, String) {
    let refresh_token = Mutex::new("refresh-1");
    Server::hosted(place, &HOSTS, move |request| {
        let line = request.head.lines().next().unwrap();
        if line.contains("/oauth/token") {
            let body: Value = serde_json::from_str(&request.body).unwrap();
            if body["refresh_token"]
                != std::mem::replace(&mut *refresh_token.lock().unwrap(), "refresh-2")
            {
                return with_status("400 Bad Request");
            }
            let tokens = json!({ "access_token": token_until(u32::MAX.into()), "refresh_token": "refresh-2", "expires_in": 28_800 });
            of_type("application/json", tokens.to_string())
        } else if line.contains("/v1/messages") {
            messages_reply(request, "Bash", json!({ "command": TASK }))
        } else if line.contains("/responses") {
            responses_reply(request, TASK)
        } else {
            with_status("404 Not Found")
        }
    })
}

fn agent(place: &Place, variables: &str, arguments: &str) -> Ran {
    place.sh(&format!("env -i HOME=$HOME TMPDIR=$TMPDIR PATH=~/.local/bin:$PATH {variables} cofferdam agent {arguments}"))
}

fn has(server: &Server, parts: &[&str]) -> bool {
    server
        .requests()
        .iter()
        .any(|request| parts.iter().all(|part| request.head.contains(&part.to_lowercase())))
}

#[test]
fn a_subscription_is_renewed_once_on_the_host_and_the_users_own_login_stays_valid() {
    if path_with_agents().is_none() {
        return;
    }
    let claude = json!({ "claudeAiOauth": { "accessToken": "expired", "refreshToken": "refresh-1", "expiresAt": 1, "scopes": ["user:inference"] }, "other": "kept" });
    let codex = json!({ "tokens": { "access_token": token_until(1), "refresh_token": "refresh-1", "account_id": "account-7" }, "other": "kept" });
    for (file, login, arguments, wanted) in [
        (
            ".claude/.credentials.json",
            claude,
            "claude -- -p go --dangerously-skip-permissions",
            "host: api.anthropic.com",
        ),
        (".codex/auth.json", codex, "codex -- exec go", "chatgpt-account-id: account-7"),
    ] {
        let place = Place::new(&format!(
            "{REPOSITORY}; {INSTALL}; mkdir -p $(dirname ~/{file}); umask 077; echo '{login}' > ~/{file}"
        ));
        let (server, variables) = provider(&place);
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    agent(&place, &variables, arguments)
                        .expect(0)
                        .says("M a.txt")
                        .never_says("denied")
                });
            }
        });
        let renewals =
            server.requests().into_iter().filter(|request| request.head.contains("/oauth/token"));
        assert_eq!(renewals.count(), 1);
        assert!(has(&server, &[wanted, &format!("bearer {}", token_until(u32::MAX.into()))]));
        place
            .sh(&format!("cat ~/{file}; stat -c %a ~/{file}; ls -d ~/.*.lock ~/.*/.*.lock"))
            .shows("refresh-2")
            .shows("kept")
            .shows("}600\n");
        place.sh("grep -rlE 'refresh-[12]|made-up\\.' ~/.local/state").prints("");
    }
}

#[test]
fn a_login_that_cannot_be_renewed_is_named_and_left_as_it_is() {
    let login = json!({ "claudeAiOauth": { "accessToken": "expired", "refreshToken": "revoked", "expiresAt": 1 } });
    let place =
        Place::new(&format!("mkdir ~/.claude; echo '{login}' > ~/.claude/.credentials.json"));
    let (_server, variables) = provider(&place);
    let options = "--policy anthropic --credential TOKEN=subscription:claude@api.anthropic.com";
    place
        .sh(&format!(
            "{variables} cofferdam run {options} -- curl -s https://api.anthropic.com/v1/models"
        ))
        .shows("log in again");
    place
        .sh("ls -A ~/.claude; cat ~/.claude/.credentials.json")
        .prints(&format!(".credentials.json\n{login}\n"));
}

#[test]
fn claude_code_loads_its_organisations_settings_and_fetches_from_an_allowed_host() {
    if path_with_agents().is_none() {
        return;
    }
    let place = Place::new(&format!("{REPOSITORY}; {INSTALL}"));
    let (server, variables) = Server::hosted(&place, &HOSTS, |request| {
        if request.head.contains("/v1/messages") {
            messages_reply(
                request,
                "WebFetch",
                json!({ "url": "https://docs.example.test/page", "prompt": "read" }),
            )
        } else if request.head.contains("/page") {
            of_type("text/plain", "the text of the page")
        } else {
            with_status("404 Not Found")
        }
    });
    let arguments = "claude --allow docs.example.test -e ENABLE_TOOL_SEARCH=false -- -p go --dangerously-skip-permissions";
    agent(&place, &format!("{variables} ANTHROPIC_API_KEY={KEY}"), arguments)
        .expect(0)
        .never_says("denied");
    assert!(
        has(&server, &["/api/claude_code/settings", KEY])
            && has(&server, &["/api/claude_code/policy_limits", KEY])
    );
    assert!(server.requests().iter().any(|request| request.body.contains("the text of the page")));
}

#[test]
fn claude_code_reaches_bedrock_with_its_key_outside() {
    if path_with_agents().is_none() {
        return;
    }
    let place = Place::new(&format!("{REPOSITORY}; {INSTALL}"));
    let (server, variables) = Server::hosted(&place, &HOSTS, |request| {
        let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
        let message = json!({ "id": "m", "type": "message", "role": "assistant", "model": "mock", "usage": usage,
            "content": [{ "type": "text", "text": "all done" }], "stop_reason": "end_turn" });
        // Where a stream is not found, it asks for the whole answer.
        if request.head.contains("/invoke ") {
            of_type("application/json", message.to_string())
        } else {
            with_status("404 Not Found")
        }
    });
    let variables = format!(
        "{variables} CLAUDE_CODE_USE_BEDROCK=1 AWS_REGION=eu-west-1 AWS_BEARER_TOKEN_BEDROCK={KEY}"
    );
    agent(&place, &variables, "claude -- -p go").expect(0).shows("all done").never_says("denied");
    assert!(has(&server, &["host: bedrock-runtime.eu-west-1", &format!("bearer {KEY}")]));
}

#[test]
fn a_key_in_the_query_is_replaced_too() {
    let place = Place::new(
        r#"mkdir -p ~/.local/bin; cd ~/.local/bin
        printf '#!/bin/sh\ncurl -sd {} "https://generativelanguage.googleapis.com/v1beta/models/m:generateContent?key=$GEMINI_API_KEY"' > aider; chmod +x aider"#,
    );
    let (server, variables) =
        Server::hosted(&place, &["generativelanguage.googleapis.com"], |_| {
            of_type("text/plain", "answer")
        });
    agent(&place, &format!("{variables} GEMINI_API_KEY={KEY}"), "aider").prints("answer");
    assert!(has(&server, &[&format!("?key={KEY} ")]) && !has(&server, &["keeps-the-real-key"]));
}
