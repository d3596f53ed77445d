use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::Place;

const HELLO: &str = r#"{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"test","version":"1"}}}
{"jsonrpc":"2.0","method":"notifications/initialized"}"#;

/// Absent, after a note, if the official client is missing. In CI that fails the test.
fn play(scenario: &str, setup: &str) -> Option<Place> {
    let tools = std::env::var_os("COFFERDAM_TOOLS").unwrap_or_default();
    let conda = Path::new(&tools).join("conda");
    if !conda.join("bin/mcp").exists() {
        assert!(std::env::var_os("CI").is_none(), "the Python MCP client is missing");
        writeln!(std::io::stderr(), "NOT RUN: mcp {scenario} needs the Python MCP client").ok();
        return None;
    }
    let place = Place::new(setup);
    std::fs::write(place.path("client.py"), include_str!("mcp_client.py")).unwrap();
    let python = conda.join("bin/python");
    place.sh(&format!("unset XDG_STATE_HOME; {python:?} ../../client.py {scenario}")).expect(0);
    // A named sandbox runs on, and still needs its scratch directory.
    if scenario != "named" {
        place.wait_until_clean();
    }
    Some(place)
}

#[test]
fn the_work_is_saved_when_the_client_leaves() {
    let Some(place) = play("work", "") else { return };
    place.sh("ls; cofferdam apply; cat new").prints("kept\n");
}

#[test]
fn a_long_call_reports_progress_and_cancelling_it_ends_the_command() {
    let Some(place) = play("cancel", "") else { return };
    place.sh("cofferdam ls").says("no work is saved");
}

#[test]
fn approvals_go_to_the_clients_user() {
    let policy =
        r#"printf 'version = 1\n[commands]\ndefault = "allow"\nask = ["uname"]' > ../ask.toml"#;
    let Some(place) = play("approve", policy) else { return };
    place.sh("cofferdam audit verify ../log; grep -q 'the user of mcp' ../log").expect(0);
}

#[test]
fn a_picture_from_python_reaches_the_client_as_an_image() {
    play("picture", "");
}

#[test]
fn run_wraps_another_server() {
    let server = r#"cat > server.py <<END
from mcp.server.fastmcp import FastMCP
server = FastMCP("files")
@server.tool()
def touch(path: str):
    open(path, "w").close()
server.run()
END"#;
    let Some(place) = play("wrap", server) else { return };
    place
        .sh("test ! -e ../outside -a ! -e made; git apply ../wrapped.patch; test -e made")
        .expect(0);
}

#[test]
fn the_work_is_saved_however_the_session_ends() {
    for (ending, code) in
        [("close", 0), ("signal", 0), ("flood", 125), ("lifetime", 124), ("kill", -1)]
    {
        let place = Place::new("");
        let lifetime = if ending == "lifetime" { "5s" } else { "1h" };
        let mut server =
            place.shell(&format!("exec cofferdam mcp -q --patch ../p --lifetime {lifetime}"));
        let mut server = server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut input = server.stdin.take().unwrap();
        let call = |id: u32, command: &str| {
            let params =
                serde_json::json!({ "name": "run_command", "arguments": { "command": command } });
            serde_json::json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params })
        };
        writeln!(input, "{HELLO}\nnot JSON\n{}\n{}", call(1, "sleep 600"), call(2, "echo 1 > a"))
            .unwrap();
        let mut replies = BufReader::new(server.stdout.take().unwrap()).lines();
        assert!(replies.any(|reply| reply.unwrap().contains("[exit code 0]")));
        match ending {
            "close" => drop(input),
            "signal" => kill_process(Pid::from_child(&server), Signal::TERM).unwrap(),
            "kill" => server.kill().unwrap(),
            "flood" => assert!(input.write_all(&vec![b' '; 40 << 20]).is_err()),
            _ => {}
        }
        assert_eq!(server.wait().unwrap().code().unwrap_or(-1), code, "{ending}");
        if ending != "kill" {
            place.sh("git apply ../p; cat a; rm a").prints("1\n").expect(0);
        }
        place.sh("cofferdam apply; cat a").prints("1\n").expect(0);
        place.wait_until_clean();
    }
}

#[test]
fn a_named_sandbox_is_served_and_outlives_the_client() {
    let setup = "echo 'commands.ask = [\"uname\"]' > ../ask.toml; cofferdam create dev --policy ../ask.toml";
    let Some(place) = play("named", setup) else { return };
    place.sh("cofferdam exec dev -- cat new").prints("kept\n");
}

/// Talks to a server line by line.
struct Client {
    server: std::process::Child,
    replies: std::io::Lines<BufReader<std::process::ChildStdout>>,
}

impl Client {
    fn start(place: &Place, options: &str) -> Self {
        let mut server = place.shell(&format!("exec cofferdam mcp -q {options}"));
        let mut server = server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let replies = BufReader::new(server.stdout.take().unwrap()).lines();
        Self { server, replies }
    }

    /// Returns the next line from the server.
    fn exchange(&mut self, lines: &str) -> String {
        writeln!(self.server.stdin.as_mut().unwrap(), "{lines}").unwrap();
        self.replies.next().unwrap().unwrap()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.server.wait().unwrap();
    }
}

#[test]
fn the_instructions_describe_the_sandbox_and_a_message_that_is_not_json_gets_an_error() {
    let place = Place::new("echo HUSH > .env");
    let mut client = Client::start(&place, "--allow docs.test");
    let greeting = client.exchange(HELLO);
    for part in ["until the user applies them", "docs.test", ".env"] {
        assert!(greeting.contains(part), "{greeting}");
    }
    assert!(client.exchange("not JSON").contains("-32700"));
    let reply = client
        .exchange(r#"{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":"\ud800"}}"#);
    assert!(reply.contains("-32700") && reply.contains(r#""id":7"#), "{reply}");
    assert!(client.exchange(r#"{"jsonrpc":"2.0","id":8,"method":"ping"}"#).contains("result"));
}

#[test]
fn a_question_is_withdrawn_when_its_call_is_cancelled_or_its_time_is_up() {
    let place = Place::new("echo 'commands.ask = [\"uname\"]' > ../ask.toml");
    let cancel = r#"{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}"#;
    for (timeout, next) in [("1h", cancel), ("1s", "")] {
        let mut client =
            Client::start(&place, &format!("--policy ../ask.toml --approval-timeout {timeout}"));
        client.exchange(
            &HELLO.replace(r#""capabilities":{}"#, r#""capabilities":{"elicitation":{}}"#),
        );
        let call = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"run_command","arguments":{"command":"uname"}}}"#;
        let question: serde_json::Value = serde_json::from_str(&client.exchange(call)).unwrap();
        let mut line = client.exchange(next);
        while !line.contains("notifications/cancelled") {
            line = client.exchange("");
        }
        assert!(line.contains(&format!(r#""requestId":{}"#, question["id"])), "{line}");
    }
}
