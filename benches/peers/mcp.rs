//! A round trip to `cofferdam mcp`.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::bare_spawn;
use crate::contenders::Bench;
use crate::measure::{Target, compare, medians, timed};

pub(crate) fn call(bench: &Bench) {
    let mut server = bench.cli_with(&bench.workspace("small", 2, 10), "mcp", &[]);
    let mut server = server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = server.stdin.take().unwrap();
    let mut replies = BufReader::new(server.stdout.take().unwrap()).lines();
    let mut id = 0;
    let mut send = |method: &str, params: Value| {
        let mut message = json!({ "jsonrpc": "2.0", "method": method, "params": params });
        let is_request = !method.starts_with("notifications/");
        if is_request {
            id += 1;
            message["id"] = id.into();
        }
        input.write_all(format!("{message}\n").as_bytes()).unwrap();
        is_request.then(|| replies.next().unwrap().unwrap())
    };
    let client = json!({ "name": "bench", "version": "1" });
    send(
        "initialize",
        json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client }),
    );
    send("notifications/initialized", json!({}));
    let mut call = || {
        let params = json!({ "name": "run_command", "arguments": { "command": "true" } });
        assert!(send("tools/call", params).unwrap().contains("[exit code 0]"));
    };
    let [ours, bare] = medians(1000, [&mut || timed(&mut call), &mut || timed(bare_spawn)]);
    compare("an MCP call that runs `true`", ours, ("bare spawn", bare), Target::AtMost(3.0), &[]);
    drop(input);
    assert!(server.wait().unwrap().success());
}
