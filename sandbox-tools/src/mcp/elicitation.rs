//! Puts an approval to the client's user.

use cofferdam_runtime::{Approval, ApprovalRequest, Approver, BoxError, async_trait};
use rmcp::model::{
    CancelledNotificationParam, ClientResult, ElicitRequest, ElicitRequestParams, ElicitResult,
    ElicitationAction, RequestId, ServerRequest,
};
use rmcp::service::PeerRequestOptions;
use rmcp::{Peer, RoleServer};
use serde_json::json;

use super::Client;

pub(super) struct Elicitation(pub(super) Client);

#[async_trait]
impl Approver for Elicitation {
    async fn review(&self, request: &ApprovalRequest) -> Result<Approval, BoxError> {
        let client = self.0.get().ok_or("no MCP client has called a tool yet")?;
        let info = client.peer_info().filter(|info| info.capabilities.elicitation.is_some());
        let info = info.ok_or("the MCP client does not support elicitation")?;
        let by = format!("the user of {}", info.client_info.name);
        // Indented as a code block, in case the client renders Markdown.
        let facts =
            request.facts().into_iter().map(|(label, value)| format!("    {label}: {value}\n"));
        // With no default, a client that accepts an empty form approves nothing.
        let requested_schema = serde_json::from_value(json!({
            "type": "object",
            "properties": {
                "allow": { "type": "string", "title": "Allow it?", "enum": ["no", "once", "always in this sandbox"] },
            },
            "required": ["allow"],
        }))?;
        let message = format!("Approval needed\n\n{}", facts.collect::<String>());
        let form =
            ElicitRequestParams::FormElicitationParams { meta: None, message, requested_schema };
        let answer = ask(client, form).await?;
        let content = answer.content.filter(|_| answer.action == ElicitationAction::Accept);
        Ok(match content.as_ref().and_then(|content| content["allow"].as_str()) {
            Some("once") => Approval::once(by),
            Some("always in this sandbox") => Approval::for_sandbox(by),
            _ => Approval::refused(by),
        })
    }
}

async fn ask(
    client: &Peer<RoleServer>,
    form: ElicitRequestParams,
) -> Result<ElicitResult, BoxError> {
    let request = ServerRequest::ElicitRequest(ElicitRequest::new(form));
    let sent = client.send_cancellable_request(request, PeerRequestOptions::no_options()).await?;
    let unanswered = scopeguard::guard(sent.id.clone(), |id| withdraw(client.clone(), id));
    let response = sent.await_response().await;
    scopeguard::ScopeGuard::into_inner(unanswered);
    match response? {
        ClientResult::ElicitResult(answer) => Ok(answer),
        _ => Err("the MCP client sent something other than an answer".into()),
    }
}

/// Takes the question off the user's screen when nobody waits for its answer any more.
fn withdraw(client: Peer<RoleServer>, id: RequestId) {
    let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
    let reason = "the action no longer waits for approval".into();
    let notice = CancelledNotificationParam::new(Some(id), Some(reason));
    runtime.spawn(async move { client.notify_cancelled(notice).await });
}
