//! swiftide's own agent, with a scripted model.

use std::borrow::Cow;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cofferdam::{ProcessBackend, SandboxBuilder, async_trait};
use cofferdam_swiftide::CofferdamExecutor;
use futures_util::TryStreamExt;
use swiftide_agents::{Agent, DefaultContext};
use swiftide_core::chat_completion::errors::{LanguageModelError, ToolError};
use swiftide_core::chat_completion::{
    ChatCompletionRequest, ChatCompletionResponse, ToolCall, ToolOutput, ToolSpec,
};
use swiftide_core::{AgentContext, ChatCompletion, Command, CommandError, Tool, ToolExecutor};

#[derive(Clone, Default)]
struct ScriptedModel(Arc<Mutex<Vec<String>>>);

#[async_trait]
impl ChatCompletion for ScriptedModel {
    async fn complete(
        &self,
        request: &ChatCompletionRequest,
    ) -> Result<ChatCompletionResponse, LanguageModelError> {
        let mut requests = self.0.lock().unwrap();
        requests.push(format!("{:?}", request.messages()));
        let mut response = ChatCompletionResponse::builder();
        if requests.len() == 1 {
            let arguments = r#"{"command": "echo $((617 * 2)) | tee out"}"#;
            let call = ToolCall::builder().id("1").name("shell").args(arguments).build().unwrap();
            response.tool_calls(vec![call]);
        } else {
            response.message("Done.");
        }
        Ok(response.build().unwrap())
    }
}

#[derive(Clone)]
struct Shell;

#[async_trait]
impl Tool for Shell {
    async fn invoke(
        &self,
        context: &dyn AgentContext,
        call: &ToolCall,
    ) -> Result<ToolOutput, ToolError> {
        let arguments: serde_json::Value = serde_json::from_str(call.args().unwrap())?;
        let command = Command::shell(arguments["command"].as_str().unwrap());
        Ok(context.executor().exec_cmd(&command).await?.output.into())
    }

    fn name(&self) -> Cow<'_, str> {
        "shell".into()
    }

    fn tool_spec(&self) -> ToolSpec {
        ToolSpec::builder().name("shell").description("Runs a command.").build().unwrap()
    }
}

async fn executor() -> CofferdamExecutor {
    CofferdamExecutor::new(SandboxBuilder::new(ProcessBackend::new()).create().await.unwrap())
}

#[tokio::test]
async fn an_agents_tool_runs_in_the_sandbox() {
    let executor = executor().await;
    let model = ScriptedModel::default();
    let context = DefaultContext::from_executor(executor.clone());
    let mut agent =
        Agent::builder().llm(&model).context(context).tools([Shell.boxed()]).build().unwrap();
    agent.query("Multiply.").await.unwrap();
    assert!(model.0.lock().unwrap()[1].contains("1234"));
    assert_eq!(executor.sandbox().read("out").await.unwrap(), b"1234\n");
}

#[tokio::test]
async fn each_kind_of_command_and_failure_is_the_frameworks_own() {
    let executor = executor().await;
    let run = async |command: Command| executor.exec_cmd(&command).await;
    for path in ["a.rs", "b.txt", ".hidden/c.rs"] {
        run(Command::write_file(path, "text").with_current_dir("d")).await.unwrap();
    }
    assert_eq!(run(Command::read_file("d/a.rs")).await.unwrap().output, "text");
    assert_eq!(
        run(Command::shell("#!/usr/bin/env python3\nprint(6 * 7)")).await.unwrap().output,
        "42"
    );

    let outside = tempfile::NamedTempFile::new().unwrap();
    for command in [Command::read_file(outside.path()), Command::shell("exit 1")] {
        assert!(matches!(run(command).await, Err(CommandError::NonZeroExit(_))));
    }
    let slow = Command::shell("sleep 60").with_timeout(Duration::from_millis(100));
    assert!(matches!(run(slow).await, Err(CommandError::TimedOut { .. })));

    let files = executor.stream_files(Path::new("d"), Some(vec!["rs".into()])).await.unwrap();
    let nodes: Vec<_> = files.try_collect().await.unwrap();
    assert!(
        matches!(&nodes[..], [node] if node.path == Path::new("d/a.rs") && node.chunk == "text")
    );
    executor.sandbox().destroy().await.unwrap();
    assert!(matches!(run(Command::shell("true")).await, Err(CommandError::ExecutorError(_))));
}
