//! adk-rust's own runner and agent, with a scripted model.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use adk_agent::LlmAgentBuilder;
use adk_core::{Content, Llm, LlmRequest, LlmResponse, LlmResponseStream, Part};
use adk_runner::Runner;
use adk_runner::sandbox_runner::SandboxRunner;
use adk_sandbox::workspace::{
    Capability, Manifest, ManifestEntry, SandboxClient, SandboxConfig, SnapshotId,
};
use adk_sandbox::{ExecRequest, Language, SandboxBackend, SandboxError, SandboxTool};
use adk_session::InMemorySessionService;
use cofferdam::{ProcessBackend, SandboxBuilder, async_trait};
use cofferdam_adk::{CofferdamBackend, CofferdamClient};
use serde_json::{Value, json};

struct ScriptedModel {
    calls: Mutex<VecDeque<(&'static str, Value)>>,
    last_request: Mutex<String>,
}

#[async_trait]
impl Llm for ScriptedModel {
    fn name(&self) -> &str {
        "scripted"
    }

    async fn generate_content(
        &self,
        request: LlmRequest,
        _: bool,
    ) -> adk_core::Result<LlmResponseStream> {
        *self.last_request.lock().unwrap() = format!("{:?}", request.contents);
        let part = match self.calls.lock().unwrap().pop_front() {
            Some((name, args)) => {
                Part::FunctionCall { name: name.into(), args, id: None, thought_signature: None }
            }
            None => Part::Text { text: "Done.".into() },
        };
        let response = LlmResponse::new(Content { role: "model".into(), parts: vec![part] });
        Ok(Box::pin(futures_util::stream::iter([Ok(response)])))
    }
}

fn builder() -> SandboxBuilder {
    SandboxBuilder::new(ProcessBackend::new())
}

#[tokio::test]
async fn an_agent_works_in_a_workspace_that_another_client_resumes() {
    let calls = [
        ("exec_command", json!({ "command": "echo $(($(cat n) * 2)) | tee out" })),
        ("apply_patch", json!({ "patch": "--- n\n+++ n\n@@ -1 +1 @@\n-617\n+0\n" })),
        ("sandbox_exec", json!({ "language": "python", "code": "print(111 * 111)" })),
    ];
    let model =
        Arc::new(ScriptedModel { calls: Mutex::new(calls.into()), last_request: Mutex::default() });
    let snippets = SandboxTool::new(Arc::new(CofferdamBackend::new(builder()).await.unwrap()));
    let agent = LlmAgentBuilder::new("worker").model(model.clone()).tool(Arc::new(snippets));
    let runner = Runner::builder()
        .app_name("test")
        .agent(Arc::new(agent.build().unwrap()))
        .session_service(Arc::new(InMemorySessionService::new()));

    let snapshots = tempfile::tempdir().unwrap();
    let client = || CofferdamClient::new(builder()).snapshots_in(snapshots.path());
    let manifest =
        Manifest::new(vec![ManifestEntry::File { path: "n".into(), content: b"617\n".into() }]);
    let capabilities = [Capability::Shell, Capability::Filesystem].into();
    let config =
        SandboxConfig::new(Arc::new(client()), manifest, capabilities).with_snapshot_on_stop(true);
    let task = Content::new("user").with_text("Multiply.");
    let result = SandboxRunner::new(runner.build().unwrap())
        .run(&config, "user", "session", task)
        .await
        .unwrap();
    let seen = model.last_request.lock().unwrap().clone();
    assert!(seen.contains("1234") && seen.contains("12321"), "{seen}");

    let client = client();
    let handle = client.resume(&result.snapshot_id.unwrap()).await.unwrap();
    let session = client.start(&handle).await.unwrap();
    assert_eq!(session.exec_command("cat out n", None).await.unwrap().stdout, "1234\n0\n");
    assert_eq!(session.list_dir(".").await.unwrap().len(), 2);
    assert!(matches!(session.read_file("../x").await, Err(SandboxError::PathTraversal { .. })));
    let elsewhere = client.resume(&SnapshotId::new("/etc/passwd")).await;
    assert!(matches!(elsewhere, Err(SandboxError::SnapshotNotFound { .. })));
    client.stop(&handle).await.unwrap();
    assert!(matches!(client.stop(&handle).await, Err(SandboxError::SessionNotFound { .. })));
}

#[tokio::test]
async fn a_snippet_is_confined_and_its_limits_are_the_frameworks_errors() {
    let backend = CofferdamBackend::new(builder()).await.unwrap();
    assert!(backend.capabilities().enforced_limits.network_isolation);
    let request = |code: &str| ExecRequest {
        language: Language::Command,
        code: code.into(),
        stdin: Some("in".into()),
        timeout: Duration::from_secs(60),
        memory_limit_mb: Some(64),
        env: [("A".into(), "1".into())].into(),
    };
    let outside = tempfile::NamedTempFile::new().unwrap();
    let result =
        backend.execute(request(&format!("cat; echo $A; cat {:?}", outside.path()))).await.unwrap();
    assert_eq!((result.stdout.as_str(), result.exit_code), ("in1\n", 1));
    let slow = ExecRequest { timeout: Duration::from_millis(100), ..request("sleep 60") };
    assert!(matches!(backend.execute(slow).await, Err(SandboxError::Timeout { .. })));
    let large = backend.execute(request("head -c 500M /dev/zero | tail")).await;
    assert!(matches!(large, Err(SandboxError::MemoryExceeded { limit_mb: 64 })), "{large:?}");
    let unknown = ExecRequest { language: Language::Wasm, ..request("") };
    assert!(matches!(backend.execute(unknown).await, Err(SandboxError::InvalidRequest(_))));
}
