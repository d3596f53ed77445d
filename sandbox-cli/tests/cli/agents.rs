//! `cofferdam agent`. The real agents run only in a sandbox, with an emptied environment, a made-up key
//! and a mock of their model's API.

use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};

use crate::Place;
use crate::http::{Request, Server, of_type};

pub(crate) const KEY: &str = "made-up-key-that-stays-outside";
/// What the mock model has each agent run.
const TASK: &str = "env > seen; echo edited > file";

/// The directories of Claude Code and Codex, for `PATH`, unless `scripts/tools` has not fetched them.
pub(crate) fn path_with_agents() -> Option<String> {
    let agents = Path::new(&std::env::var_os("COFFERDAM_TOOLS").unwrap_or_default()).join("agents");
    if agents.exists() {
        return Some(format!(
            "{0}/claude_agent_sdk/_bundled:{0}/codex_cli_bin/bin:$PATH",
            agents.display()
        ));
    }
    assert!(std::env::var_os("CI").is_none(), "the agents are missing");
    writeln!(
        std::io::stderr(),
        "NOT RUN: {} needs the agents",
        std::thread::current().name().unwrap()
    )
    .ok();
    None
}

pub(crate) fn event_stream(events: impl IntoIterator<Item = Value>) -> (String, Vec<u8>) {
    let frame =
        |event: Value| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap());
    of_type("text/event-stream", events.into_iter().map(frame).collect::<String>())
}

/// A model behind Anthropic's Messages API that runs one command, and then says that it is done.
pub(crate) fn anthropic_model(command: &'static str) -> Server {
    Server::start(move |request| messages_reply(request, "Bash", json!({ "command": command })))
}

/// Calls a tool, unless the newest message is that tool's result.
pub(crate) fn messages_reply(request: &Request, tool: &str, input: Value) -> (String, Vec<u8>) {
    let body: Value = serde_json::from_str(&request.body).unwrap_or_default();
    let mut messages = body["messages"].as_array().into_iter().flatten();
    let newest = messages
        .rfind(|message| message["role"] == "user")
        .map(ToString::to_string)
        .unwrap_or_default();
    let wants_a_call = request.body.contains(&format!(r#""name":"{tool}""#))
        && !newest.contains(r#""tool_use_id""#);
    message_events(request, wants_a_call.then_some((tool, input)))
}

/// The reply that calls this tool, or else says that all is done.
pub(crate) fn message_events(request: &Request, call: Option<(&str, Value)>) -> (String, Vec<u8>) {
    let id = format!("toolu_{}", request.body.len());
    let mut block = json!({ "type": "text", "text": "" });
    let mut delta = json!({ "type": "text_delta", "text": "all done" });
    if let Some((tool, input)) = &call {
        block = json!({ "type": "tool_use", "id": id, "name": tool, "input": {} });
        delta = json!({ "type": "input_json_delta", "partial_json": input.to_string() });
    }
    let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
    let message = json!({ "id": format!("msg_{}", request.body.len()), "type": "message", "role": "assistant", "model": "mock", "content": [], "usage": usage });
    let stop_reason = if call.is_some() { "tool_use" } else { "end_turn" };
    event_stream([
        json!({ "type": "message_start", "message": message }),
        json!({ "type": "content_block_start", "index": 0, "content_block": block }),
        json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": stop_reason }, "usage": usage }),
        json!({ "type": "message_stop" }),
    ])
}

/// The same, behind OpenAI's Responses API.
fn responses_model(request: &Request) -> (String, Vec<u8>) {
    let mut item = json!({ "type": "function_call", "call_id": "call_1", "name": "exec_command", "arguments": json!({ "cmd": TASK }).to_string() });
    if request.body.contains("function_call_output") {
        item = json!({ "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": "all done" }] });
    }
    event_stream([
        json!({ "type": "response.created", "response": { "id": "resp_1" } }),
        json!({ "type": "response.output_item.done", "item": item }),
        json!({ "type": "response.completed", "response": { "id": "resp_1" } }),
    ])
}

/// OpenAI's Chat Completions API, which always gives this message.
fn chat_model(message: Value) -> Server {
    let choice = json!({ "index": 0, "message": message, "finish_reason": "stop" });
    let usage = json!({ "prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2 });
    let reply = json!({ "id": "c", "object": "chat.completion", "created": 1, "model": "gpt-4o", "choices": [choice], "usage": usage });
    Server::start(move |_| of_type("application/json", reply.to_string()))
}

/// Checks that the agent has edited the file, and that only the model's API has seen the key.
#[track_caller]
fn check_run(model: &Server, path: &str, variables: &str, command: &str, header: &str) -> Place {
    let place = Place::new("git init -q; echo old > file; git add file; git commit -qm first");
    place
        .sh(&format!("env -i HOME=$HOME PATH={path} {variables} cofferdam agent {command}"))
        .expect(0)
        .says("M file");
    place.sh("cat file; cofferdam apply; cat file").prints("old\nedited\n");
    let expected = format!("\n{header}{KEY}\r\n");
    assert!(
        model.requests().iter().any(|request| request.head.contains(&expected)),
        "{:?}",
        model.requests()
    );
    place.sh(&format!("grep -rl {KEY} ~")).prints("");
    place
}

#[test]
fn claude_code_works_with_a_key_or_a_subscriptions_token_and_keeps_its_home() {
    let Some(path) = path_with_agents() else { return };
    for (variable, header) in [
        ("ANTHROPIC_API_KEY", "x-api-key: "),
        ("CLAUDE_CODE_OAUTH_TOKEN", "authorization: bearer "),
        ("ANTHROPIC_AUTH_TOKEN", "authorization: bearer "),
    ] {
        let model = anthropic_model(TASK);
        let variables =
            format!("{variable}={KEY} ANTHROPIC_BASE_URL=http://127.0.0.1:{}", model.port);
        let place = check_run(
            &model,
            &path,
            &variables,
            "claude -- -p go --dangerously-skip-permissions",
            header,
        );
        place
            .sh("ls ~/.local/state/cofferdam/homes/claude-work-*/data/.claude/projects")
            .shows("home-work");
    }
}

#[test]
fn codex_works_without_its_own_sandbox() {
    let Some(path) = path_with_agents() else { return };
    let model = Server::start(responses_model);
    let variables =
        format!("OPENAI_API_KEY={KEY} OPENAI_BASE_URL=http://127.0.0.1:{}/v1", model.port);
    check_run(&model, &path, &variables, "codex -- exec -m mock go", "authorization: bearer ");
}

#[test]
#[ignore = "they take minutes to install; put aider and mini on COFFERDAM_AGENT_PATH"]
fn aider_and_mini_swe_agent_work() {
    let path = std::env::var("COFFERDAM_AGENT_PATH").unwrap() + ":$PATH";
    let arguments =
        json!({ "command": format!("{TASK}; echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT") });
    let call = json!({ "id": "call_1", "type": "function", "function": { "name": "bash", "arguments": arguments.to_string() } });
    for (message, command) in [
        (
            json!({ "role": "assistant", "content": "file\n```\nedited\n```" }),
            "aider -- --model gpt-4o --edit-format whole --no-stream --yes-always --no-auto-commits -m go file",
        ),
        (
            json!({ "role": "assistant", "content": "", "tool_calls": [call] }),
            "mini-swe-agent -e MSWEA_CONFIGURED=true -e MSWEA_COST_TRACKING=ignore_errors -- -m openai/gpt-4o -t go --yolo --exit-immediately",
        ),
    ] {
        let model = chat_model(message);
        let variables =
            format!("OPENAI_API_KEY={KEY} OPENAI_API_BASE=http://127.0.0.1:{}/v1", model.port);
        check_run(&model, &path, &variables, command, "authorization: bearer ");
    }
}

#[test]
fn a_users_own_profile_reaches_only_its_models_api_and_has_a_home_for_each_project() {
    let model = Server::start(|_| of_type("text/plain", "answer\n"));
    let place = Place::new("mkdir -p ~/.config/cofferdam/agents ~/other sub; git init -q");
    let sample = include_str!("../../../tests/it/samples/profile-v1.toml");
    std::fs::write(place.path("home/.config/cofferdam/agents/own.toml"), sample).unwrap();
    let agent =
        format!("OWN_KEY={KEY} OWN_URL=http://localhost:{}/v1 cofferdam agent own --", model.port);
    let script = "'echo $OWN_KEY $GREETING; cat ~/.own/settings; echo changed > ~/.own/settings; curl -fs -d x $OWN_URL/responses'";
    place
        .sh(&format!("{agent} {script}"))
        .prints("cofferdam-keeps-the-real-key-outside hello\nfirst\nanswer\n");
    assert!(model.requests()[0].head.contains(KEY));
    place.sh(&format!("{agent} 'curl -fs -d x $OWN_URL/files'")).expect(22).says("denied");
    place
        .sh(&format!(
            "cd sub; {agent} \"test \\$PWD = $PWD && git status -s && cat ~sandbox/.own/settings\""
        ))
        .prints("changed\n");
    place.sh(&format!("cd ~/other; {agent} 'cat ~/.own/settings'")).prints("first\n");
}

#[test]
fn what_keeps_an_agent_from_starting_is_named_and_no_profile_comes_from_a_workspace() {
    let place = Place::new(
        "mkdir -p ~/bin .config/cofferdam/agents; cp /bin/true ~/bin/codex; echo 'program = \"true\"' | tee own.toml > .config/cofferdam/agents/own.toml",
    );
    let agent = |arguments: &str| {
        place.sh(&format!("env -i HOME=$HOME PATH=~/bin:$PATH cofferdam agent {arguments}"))
    };
    agent("own").expect(125).says("choose from aider, claude");
    agent("./own.toml").expect(125).says("choose from aider, claude");
    agent("codex").expect(125).says("export OPENAI_API_KEY").says("codex login");
    agent("codex --credential OPENAI_API_KEY=command:true@api.openai.com").expect(0);
    agent("mini-swe-agent").expect(127).says("install it");
    place
        .sh("XDG_CONFIG_HOME=$PWD/.config cofferdam agent own")
        .expect(125)
        .says("is inside the workspace");
    place.sh("cp -r .config ~").expect(0);
    agent("own").expect(0);
    place.sh("echo 'argz = []' >> ~/.config/cofferdam/agents/own.toml").expect(0);
    agent("own").expect(125).says("own.toml:2: unknown key \"argz\"");
}

#[test]
fn the_real_agents_have_the_users_instructions_and_resume_their_conversation() {
    let Some(path) = path_with_agents() else { return };
    let claude = anthropic_model(TASK);
    let codex = Server::start(responses_model);
    let place = Place::new(
        "git init -q; mkdir ~/.claude ~/.codex; echo Speak-briefly | tee ~/.claude/CLAUDE.md > ~/.codex/AGENTS.md",
    );
    let agent = format!(
        "env -i HOME=$HOME TMPDIR=$TMPDIR PATH={path} ANTHROPIC_API_KEY={KEY} OPENAI_API_KEY={KEY} \
         ANTHROPIC_BASE_URL=http://127.0.0.1:{} OPENAI_BASE_URL=http://127.0.0.1:{}/v1 cofferdam agent",
        claude.port, codex.port
    );
    place.sh(&format!("{agent} claude -- --dangerously-skip-permissions -p first-task")).expect(0);
    place.sh(&format!("{agent} claude --resume -- -p second-task")).expect(0).says("going on with");
    place.sh(&format!("{agent} codex -- exec -m mock first-task")).expect(0);
    for (model, last_task) in [(claude, "second-task"), (codex, "first-task")] {
        let wanted = ["Speak-briefly", "in a cofferdam sandbox", "first-task", last_task];
        let has_all = |request: &Request| wanted.iter().all(|text| request.body.contains(text));
        assert!(model.requests().iter().any(has_all), "{last_task}");
    }
}

#[test]
fn a_profile_carries_settings_in_and_no_secret() {
    let place = Place::new(
        r#"mkdir -p ~/.claude/skills ~/dotfiles/skill ~/bin; cd ~
        echo private > notes; echo skill > dotfiles/skill/SKILL.md; echo 'echo ran' > dotfiles/skill/run; chmod +x dotfiles/skill/run
        echo A=private > dotfiles/skill/.env; ln -s ~/notes dotfiles/skill/link; ln -s ~/dotfiles/skill .claude/skills/s
        token=ghp_$(printf private%.0s 1 2 3 4 5)7
        echo '{"permissions": {"allow": ["Bash(gh '$token')"], "deny": ["Bash(rm:*)"]}, "env": {"A": "private"}}' > .claude/settings.json
        echo '{"accessToken": "private"}' > .claude/.credentials.json
        printf '#!/bin/sh\nshift 2; eval "$1"\n' > bin/claude; chmod +x bin/claude"#,
    );
    let agent = |script: &str| {
        place.sh(&format!(
            "PATH=~/bin:$PATH ANTHROPIC_API_KEY={KEY} cofferdam agent claude -- '{script}'"
        ))
    };
    agent("cd ~/.claude; ! grep -r private . && skills/s/run && cat skills/s/SKILL.md")
        .prints("ran\nskill\n")
        .says("stays outside");
    agent(r#"echo "{\"own\": 1, \"permissions\": {}}" > ~/.claude/settings.json"#).expect(0);
    agent("cat ~/.claude/settings.json").shows("Bash(rm:*)").shows("\"own\": 1");

    place.sh("echo '{' > ~/.claude/settings.json").expect(0);
    agent("echo started").expect(125).prints("").says("settings.json");
}

#[test]
fn an_agent_goes_on_with_its_unapplied_work() {
    let place = Place::new(&format!(
        "{}; mkdir -p ~/.config/cofferdam/agents
        printf 'program = \"/bin/sh\"\nresume = [\"-x\"]' > ~/.config/cofferdam/agents/own.toml",
        crate::REPOSITORY
    ));
    let agent = |options: &str, script: &str| {
        place.sh(&format!("cofferdam agent own {options} -- -ec '{script}'")).expect(0)
    };
    agent("", "echo w > w; git add w; git commit -qm work; echo loose > loose");
    agent("", "ls").prints("a.txt\n").says("--resume goes on");
    let resumed =
        agent("--resume", "cat loose; echo more >> w").prints("loose\n").says("+ cat loose");
    let apply = resumed.stderr.split('"').find(|part| part.starts_with("cofferdam apply")).unwrap();
    place
        .sh(&format!("{apply}; cat w loose; git log -1 --format=%s"))
        .prints("w\nmore\nloose\nwork\n");
    agent("--resume", "cat loose").prints("loose\n").says("no work is waiting");
    place.sh("cofferdam agent own -p hello").expect(125).says("own options follow --");
}

#[test]
fn a_compiled_agent_is_brought_into_an_image_that_lacks_it() {
    let Some(place) = crate::images::with_image() else { return };
    let profile = r#"mkdir -p ~/.config/cofferdam/agents ~/bin; echo 'program = "busybox-agent"' > ~/.config/cofferdam/agents/own.toml"#;
    let start = "PATH=~/bin:$PATH cofferdam agent own --image small -- echo brought";
    place
        .sh(&format!("{profile}; cp ~/root/bin/busybox ~/bin/busybox-agent; {start}"))
        .prints("brought\n");
    let script = "printf '#!/bin/sh\\necho script' > ~/bin/busybox-agent";
    place.sh(&format!("{script}; {start}")).expect(127);
}
