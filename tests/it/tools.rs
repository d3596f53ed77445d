//! The tools, as a model calls them.

use cofferdam::approval::from_fn;
use cofferdam::tools::{SchemaDialect, Toolbox};
use cofferdam::{Approval, ByteSize, Rules, SandboxBuilder, Verdict, Workspace};
use serde_json::{Value, json};

use crate::support::{assert_has, builder, on_host};

async fn toolbox(builder: SandboxBuilder) -> Toolbox {
    Toolbox::new(builder.create().await.unwrap()).with_budget(ByteSize::bytes(1024))
}

async fn works(toolbox: &Toolbox, name: &str, arguments: Value) -> String {
    let reply = toolbox.call(name, arguments).await;
    assert!(!reply.is_error(), "{reply:?}");
    reply.text().into()
}

async fn fails(toolbox: &Toolbox, name: &str, arguments: Value) -> String {
    let reply = toolbox.call(name, arguments).await;
    assert!(reply.is_error(), "{reply:?}");
    reply.text().into()
}

async fn run(toolbox: &Toolbox, command: &str) -> String {
    let text = works(toolbox, "run_command", json!({ "command": command })).await;
    text.strip_suffix("[exit code 0]").unwrap().into()
}

async fn check_session(tools: &Toolbox) {
    run(tools, "mkdir 'a b'; cd 'a b'; export A='1\n\"2'; B=\"it's\"; set -eu").await;
    let show = "echo \"${PWD##*/}|$B|$#\"; /bin/sh -c 'echo \"$A|$B\"'";
    let shown = "a b|it's|0\n1\n\"2|\n";
    assert_eq!(run(tools, show).await, shown);
    assert_eq!(run(tools, "echo 1; echo 2 >&2; echo 3").await, "1\n2\n3\n");
    for (command, says) in
        [("if", "yntax error"), ("exit 3", "[exit code 3]"), ("cd /; kill -9 $$", "signal 9")]
    {
        assert_has(&fails(tools, "run_command", json!({ "command": command })).await, says);
    }
    let slow = json!({ "command": "echo early; /bin/sleep 60", "timeout_seconds": 1 });
    let text = fails(tools, "run_command", slow).await;
    assert!(text.starts_with("early\n") && text.contains("timeout_seconds"), "{text}");
    run(tools, "exec /bin/true").await;
    let at_once = futures_util::future::join_all((0..12).map(|_| run(tools, show))).await;
    assert_eq!(at_once, [shown; 12]);
    run(tools, "/bin/rmdir \"$PWD\"").await;
    assert_has(&run(tools, "true").await, "a b is gone");
    assert_eq!(run(tools, "echo $B").await, "it's\n");
}

#[tokio::test]
async fn a_session_keeps_its_directory_and_variables_whatever_a_command_does() {
    let tools = toolbox(builder()).await;
    check_session(&tools).await;
    run(&tools, "greet() { echo hello $1; }; list=(x y); unset HOME").await;
    assert_eq!(run(&tools, "greet ${list[1]}${HOME-}").await, "hello y\n");
}

#[tokio::test]
async fn a_session_works_where_there_is_no_bash() {
    let tools = toolbox(builder().env("PATH", "/tmp/bin")).await;
    assert_eq!(run(&tools, "echo $0; PATH=/usr/bin:/bin").await, "/bin/sh\n");
    check_session(&tools).await;
}

#[tokio::test]
async fn a_session_never_keeps_an_exposed_credential() {
    let policy =
        "credentials.db = { source = 'command:echo s3cr3t', attach = 'expose', env = 'DB' }";
    for path in ["/usr/bin:/bin", "/no/bash"] {
        let tools =
            toolbox(builder().env("PATH", path).policy(Rules::from_toml(policy).unwrap())).await;
        run(&tools, "URL=db://$DB").await;
        assert_eq!(run(&tools, "echo ${#DB} ${#URL}").await, "6 11\n");
        tools.sandbox().revoke("db").await.unwrap();
        assert_eq!(run(&tools, "echo ${#DB}").await, "0\n");
    }
}

#[tokio::test]
async fn long_output_keeps_its_head_and_tail_in_whole_characters() {
    let text =
        run(&toolbox(builder()).await, "echo first; yes 語語語 | head -100000; echo last").await;
    assert!(text.starts_with("first\n") && text.ends_with("last\n") && text.len() < 1100, "{text}");
    assert!(text.contains(" bytes omitted]") && !text.contains('\u{fffd}'), "{text}");
}

#[tokio::test]
async fn a_background_process_is_polled_written_to_and_stopped() {
    let tools = toolbox(builder()).await;
    run(&tools, "WORD=got").await;
    let echo = json!({ "command": "while read line; do echo $WORD $line; done; exit 4" });
    assert_eq!(works(&tools, "start_process", echo).await, "Started process 1.");
    let poll = async |id: u32| {
        works(&tools, "poll_process", json!({ "id": id, "wait_seconds": 60 })).await
    };
    assert_eq!(works(&tools, "poll_process", json!({ "id": 1 })).await, "[still running]");
    works(&tools, "write_process", json!({ "id": 1, "input": "this\n" })).await;
    assert_eq!(poll(1).await, "got this\n[still running]");
    works(&tools, "write_process", json!({ "id": 1, "close": true })).await;
    assert_eq!(poll(1).await, "[exit code 4]");

    works(&tools, "start_process", json!({ "command": "trap '' TERM; echo up; sleep 600" })).await;
    assert_has(&fails(&tools, "stop_process", json!({ "id": 1 })).await, "There are: [2]");
    assert_eq!(poll(2).await, "up\n[still running]");
    assert_eq!(works(&tools, "stop_process", json!({ "id": 2 })).await, "[killed by signal 9]");

    for _ in 0..64 {
        works(&tools, "start_process", json!({ "command": "true" })).await;
    }
    assert_has(&fails(&tools, "start_process", json!({ "command": "true" })).await, "is the limit");
    poll(3).await;
    works(&tools, "start_process", json!({ "command": "true" })).await;
}

#[tokio::test]
async fn files_are_read_by_range() {
    let tools = toolbox(builder()).await;
    run(&tools, "seq 400000 > many; touch empty; printf 'a\\0' > binary; printf %5000s > wide")
        .await;
    let read = async |path: &str, start: u32, count: u32| {
        let arguments = json!({ "path": path, "start_line": start, "line_count": count });
        tools.call("read_file", arguments).await.text().to_owned()
    };
    assert_eq!(read("many", 2, 2).await, "2\t2\n3\t3\n[continue with start_line 4]");
    assert_eq!(read("many", 400_000, 9).await, "400000\t400000\n");
    assert_has(&read("many", 1, 9999).await, "154\t154\n155\t155\n[continue with start_line 156]");
    assert_eq!(read("many", 400_001, 1).await, "The file ends at line 400000.");
    assert_eq!(read("wide", 2, 1).await, "The file ends at line 1.");
    assert_has(&read("wide", 1, 1).await, "this line is cut");
    assert_eq!(read("empty", 1, 1).await, "The file is empty.");
    assert_has(&read("binary", 1, 1).await, "not UTF-8 text");
}

#[tokio::test]
async fn an_edit_is_exact_and_keeps_the_rest_of_the_file_as_it_was() {
    let tools = toolbox(builder()).await;
    run(&tools, r"printf '\357\273\277a\r\nb\r\nb\r\n\377' > f; chmod 755 f").await;
    let edit = |old: &str, new: &str, all| json!({ "path": "f", "old_text": old, "new_text": new, "replace_all": all });
    assert_has(&fails(&tools, "edit_file", edit("b", "c", false)).await, "occurs 2 times");
    assert_has(&fails(&tools, "edit_file", edit("z", "c", false)).await, "not in the file");
    works(&tools, "edit_file", edit("a\nb", "x\ny\nb", false)).await;
    tokio::join!(
        works(&tools, "edit_file", edit("b", "c", true)),
        works(&tools, "edit_file", edit("x", "w", false))
    );
    assert_eq!(tools.sandbox().read("f").await.unwrap(), b"\xef\xbb\xbfw\r\ny\r\nc\r\nc\r\n\xff");
    assert_eq!(run(&tools, "stat -c %a f").await, "755\n");
}

#[tokio::test]
async fn files_are_listed_and_searched_and_changes_shown() {
    let tools = toolbox(builder()).await;
    assert_eq!(works(&tools, "show_changes", Value::Null).await, "No changes.");
    for (path, content) in [
        (".gitignore", "out/\n"),
        ("out/a.rs", "Hay"),
        ("src/a.rs", "x\r\nHay\r\n"),
        ("src/b.py", "hay"),
    ] {
        works(&tools, "write_file", json!({ "path": path, "content": content })).await;
    }
    assert_eq!(works(&tools, "list_files", json!({})).await, ".gitignore (5 bytes)\nout/\nsrc/\n");
    assert_has(&works(&tools, "list_files", json!({ "depth": 2 })).await, "src/b.py (3 bytes)");
    let search = async |arguments| works(&tools, "search_files", arguments).await;
    assert_eq!(search(json!({ "pattern": "(?i)^hay$" })).await, "src/a.rs:2:Hay\nsrc/b.py:1:hay\n");
    assert_eq!(search(json!({ "pattern": "ay", "glob": "*.py" })).await, "src/b.py:1:hay\n");
    assert_eq!(search(json!({ "pattern": "ay", "path": "out/a.rs" })).await, "out/a.rs:1:Hay\n");
    assert_eq!(search(json!({ "pattern": "needle" })).await, "No matches.");
    run(&tools, "seq 9999 > /tmp/many").await;
    assert_has(&search(json!({ "pattern": "1", "path": "/tmp/many" })).await, "stopped early");
    run(&tools, "for n in $(seq 10 34); do mkdir -p /tmp/tree/$n; echo x | tee /tmp/tree/$n/a > /tmp/tree/$n/b; done").await;
    let in_order: String =
        (10..35).map(|n| format!("/tmp/tree/{n}/a:1:x\n/tmp/tree/{n}/b:1:x\n")).collect();
    assert_eq!(search(json!({ "pattern": "x", "path": "/tmp/tree" })).await, in_order);
    assert_has(&works(&tools, "show_changes", json!({})).await, "A src/b.py\n");
    assert_has(&works(&tools, "show_changes", json!({ "diff": true })).await, "\n+hay\n");
}

#[tokio::test]
async fn wrong_arguments_are_explained_and_the_sandbox_lives_on() {
    let tools = toolbox(builder()).await;
    for (name, arguments, says) in [
        ("bash", json!({}), "There are: run_command, "),
        ("run_command", json!({}), "missing field `command`"),
        ("run_command", json!({ "cmd": "ls" }), "expected `command` or `timeout_seconds`"),
        (
            "run_command",
            json!({ "command": "ls", "timeout_seconds": -1 }),
            "timeout_seconds: invalid",
        ),
        ("run_command", json!({ "command": "ls", "timeout_seconds": 0 }), "at least 1"),
        ("run_command", json!({ "command": "a\0" }), "NUL"),
        ("run_command", json!(["ls"]), "JSON object"),
        ("run_command", json!("{\"command\":"), "not JSON"),
        ("read_file", json!({ "path": "absent" }), "absent"),
        ("read_file", json!({ "path": "" }), "empty"),
        ("write_file", json!({ "path": "/usr/x", "content": "" }), "/usr/x"),
        ("search_files", json!({ "pattern": "(" }), "unclosed group"),
        ("search_files", json!({ "pattern": "a", "glob": "{" }), "glob: "),
    ] {
        assert_has(&fails(&tools, name, arguments).await, says);
    }
    works(&tools, "run_command", json!(r#"{"command": "true", "timeout_seconds": null}"#)).await;
}

#[tokio::test]
async fn the_policy_decides_what_is_offered_and_a_denial_is_advice() {
    let rules = Rules::builder()
        .tool(Verdict::Deny, "*_process")
        .tool(Verdict::Ask, "edit_file")
        .command(Verdict::Deny, "rm")
        .file(Verdict::Deny, "private/**");
    let approver =
        from_fn(|_| async { Ok(Approval::refused("the reviewer").with_comment("not yet")) });
    let tools = toolbox(builder().policy(rules.build().unwrap()).approver(approver)).await;
    let offered: Vec<_> = tools.definitions().iter().map(|tool| tool.name().to_owned()).collect();
    let expected = "run_command read_file write_file edit_file list_files search_files show_changes show_history rewind revert_step run_python";
    assert_eq!(offered.join(" "), expected);
    run(&tools, "mkdir private; echo word | tee private/a b; ln -s private/a link").await;
    for (name, arguments, says) in [
        ("start_process", json!({ "command": "true" }), "rule: *_process"),
        ("edit_file", json!({ "path": "b", "old_text": "w", "new_text": "" }), "not yet"),
        ("run_command", json!({ "command": "rm b 2>/dev/null" }), "rm b (rule: rm)"),
        ("read_file", json!({ "path": "private/a" }), "private/**"),
        ("read_file", json!({ "path": "link" }), "private/**"),
    ] {
        let text = fails(&tools, name, arguments).await;
        assert!(text.contains(says) && text.contains("Do not retry"), "{text}");
    }
    let found = works(&tools, "search_files", json!({ "pattern": "word" })).await;
    assert!(found.starts_with("b:1:word\n[1 not searched"), "{found}");
}

#[tokio::test]
async fn ignored_files_are_one_line_of_the_changes_until_their_path_is_named() {
    let directory = tempfile::tempdir().unwrap();
    on_host(directory.path(), "git init -q; echo .venv > .gitignore");
    let tools = toolbox(builder().workspace(Workspace::copy_on_write(directory.path()))).await;
    run(&tools, "mkdir .venv; touch .venv/{1..50}; echo a > text; cp /bin/true binary").await;
    let listed = works(&tools, "show_changes", json!({})).await;
    assert_eq!(
        listed,
        "A binary\nA text\n[50 files that git ignores, in .venv; give a path to see them]\n"
    );
    let diff = works(&tools, "show_changes", json!({ "diff": true })).await;
    assert!(
        diff.contains("[a binary file]") && diff.contains("+a\n") && !diff.contains(".venv/"),
        "{diff}"
    );
    assert_eq!(works(&tools, "show_changes", json!({ "path": ".venv/7" })).await, "A .venv/7\n");
}

#[tokio::test]
async fn a_host_path_and_a_quoted_number_are_understood_and_a_hidden_file_is_explained() {
    let directory = tempfile::tempdir().unwrap();
    on_host(directory.path(), "echo HUSH > .env; echo word > a");
    let tools = toolbox(builder().workspace(Workspace::copy_on_write(directory.path()))).await;
    assert_eq!(
        works(&tools, "read_file", json!({ "path": directory.path().join("a") })).await,
        "1\tword\n"
    );
    assert_has(&fails(&tools, "read_file", json!({ "path": ".env" })).await, "may hold secrets");
    assert_has(
        &fails(&tools, "run_command", json!({ "command": "sleep 60", "timeout_seconds": "1" }))
            .await,
        "timeout_seconds",
    );
    works(&tools, "run_command", json!({ "command": "true", "timeout_seconds": "10" })).await;
}

#[tokio::test]
async fn an_exposed_credential_is_redacted_from_a_file() {
    let policy =
        "credentials.db = { source = 'command:echo hush-hush', attach = 'expose', env = 'DB' }";
    let tools = toolbox(builder().policy(Rules::from_toml(policy).unwrap())).await;
    run(&tools, "echo password=$DB > a").await;
    assert_eq!(
        works(&tools, "read_file", json!({ "path": "a" })).await,
        "1\tpassword=[redacted]\n"
    );
    assert_has(&works(&tools, "search_files", json!({ "pattern": "pass" })).await, "[redacted]");
}

#[tokio::test]
async fn each_dialect_of_a_schema_has_only_what_its_api_takes_and_its_nulls_are_accepted() {
    let tools = toolbox(builder()).await;
    for tool in tools.definitions() {
        let gemini = tool.schema_for(SchemaDialect::Gemini).to_string();
        assert!(!gemini.contains("additionalProperties") && !gemini.contains("null"), "{gemini}");
        let strict = tool.schema_for(SchemaDialect::Strict);
        assert!(
            !strict.to_string().contains("minimum") && strict["additionalProperties"] == false,
            "{strict}"
        );
        assert_eq!(
            strict["required"].as_array().unwrap().len(),
            strict["properties"].as_object().unwrap().len()
        );
    }
    works(&tools, "list_files", json!({ "path": null, "depth": null })).await;
}

#[tokio::test]
async fn a_model_reads_its_history_and_goes_back_where_the_rules_allow() {
    let tools =
        toolbox(builder().policy(Rules::from_toml("tools.deny = ['rewind']").unwrap())).await;
    works(&tools, "write_file", json!({ "path": "a", "content": "one\n" })).await;
    run(&tools, "rm a").await;
    run(&tools, "touch b").await;
    let listed = works(&tools, "show_history", json!({ "path": "a" })).await;
    assert_eq!(listed, "1     write a\n        A a\n2     rm a  (exit 0)\n        D a\n");
    assert_has(&works(&tools, "show_history", json!({ "step": 2 })).await, "\n-one\n");
    assert_has(&works(&tools, "revert_step", json!({ "step": 2 })).await, "A a");
    assert_has(&fails(&tools, "rewind", json!({ "step": 0 })).await, "policy");
    assert_eq!(run(&tools, "cat a b").await, "one\n");

    let free = toolbox(builder()).await;
    run(&free, "touch b").await;
    assert_has(&works(&free, "rewind", json!({ "step": 0 })).await, "D b");
    let without = toolbox(builder().step_budget(ByteSize::bytes(0))).await;
    assert!(without.definitions().iter().all(|tool| tool.name() != "rewind"));
}
