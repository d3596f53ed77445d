//! Rig's own agent loop, with a scripted model.
#![allow(clippy::unwrap_used, reason = "these are tests")]

use cofferdam_process::ProcessBackend;
use cofferdam_runtime::{Action, Decision, SandboxBuilder};
use cofferdam_tools::{Toolbox, rig_0_44};
use rig_agent::AgentBuilder;
use rig_core::test_utils::{MockCompletionModel, MockTurn};
use serde_json::json;

#[tokio::test]
async fn an_agent_is_offered_the_tools_and_reads_each_reply() {
    let policy = |action: &Action| match action {
        Action::Tool(tool) if tool.name == "edit_file" => Decision::deny("no-edits"),
        _ => Decision::allow("default"),
    };
    let builder = SandboxBuilder::new(ProcessBackend::new()).policy(policy);
    let toolbox = Toolbox::new(builder.create().await.unwrap());
    let model = MockCompletionModel::from_turns([
        MockTurn::tool_call("1", "run_command", json!({ "cmd": "ls" })),
        MockTurn::tool_call(
            "2",
            "run_command",
            json!({ "command": "echo $((617 * 2)) | tee out" }),
        ),
        MockTurn::text("done"),
    ]);
    let agent = AgentBuilder::new(model.clone()).dynamic_tools(rig_0_44::tools(&toolbox)).build();
    agent.prompt("Multiply.").max_turns(4).run().await.unwrap();

    let requests: Vec<_> = model.requests().iter().map(|request| format!("{request:?}")).collect();
    assert!(requests[0].contains("write_file") && !requests[0].contains("edit_file"));
    assert!(requests[1].contains("unknown field `cmd`"), "{}", requests[1]);
    assert!(requests[2].contains(r"1234\n[exit code 0]"), "{}", requests[2]);
    assert_eq!(toolbox.sandbox().read("out").await.unwrap(), b"1234\n");
}
