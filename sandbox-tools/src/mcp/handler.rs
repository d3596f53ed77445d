//! Answers a client's requests.

use std::borrow::Cow;
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, ProtocolVersion,
    ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::Value;

use super::Client;
use crate::{Definition, Toolbox};

/// The last version in which a server can ask while a command waits.
const NEWEST: ProtocolVersion = ProtocolVersion::V_2025_11_25;

pub(super) struct Handler {
    pub(super) toolbox: Toolbox,
    pub(super) client: Client,
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("cofferdam", env!("CARGO_PKG_VERSION")))
            .with_protocol_version(NEWEST)
            .with_instructions(self.toolbox.instructions())
    }

    fn supported_protocol_versions(&self) -> Cow<'static, [ProtocolVersion]> {
        ProtocolVersion::known_up_to(&NEWEST).into()
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.toolbox.definitions().iter().map(tool).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        self.client.get_or_init(|| context.peer.clone());
        let arguments = request.arguments.map_or(Value::Null, Value::Object);
        let reply = tokio::select! {
            reply = self.toolbox.call(&request.name, arguments) => Some(reply),
            () = context.ct.cancelled() => None,
            () = report_progress(&context) => None,
        };
        let reply = reply.ok_or_else(|| ErrorData::internal_error("cancelled", None))?;
        let mut content = vec![ContentBlock::text(reply.text)];
        for image in reply.images {
            content.push(ContentBlock::image(image.base64(), image.mime_type));
        }
        let result = if reply.is_error { CallToolResult::error } else { CallToolResult::success };
        Ok(result(content).into())
    }
}

fn tool(definition: &Definition) -> Tool {
    let schema = definition.schema().as_object().cloned().unwrap_or_default();
    Tool::new(definition.name().to_owned(), definition.description().to_owned(), schema)
        .with_annotations(ToolAnnotations::new().read_only(definition.is_read_only()))
}

/// Reports progress, and never returns. A client that hears of progress does not give up on a long
/// call.
async fn report_progress(context: &RequestContext<RoleServer>) {
    let Some(token) = context.meta.get_progress_token() else {
        return std::future::pending().await;
    };
    for seconds in 1u32.. {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let progress = ProgressNotificationParam::new(token.clone(), seconds.into())
            .with_message(format!("running for {seconds} s"));
        // A client that misses a notice still gets the result.
        context.peer.notify_progress(progress).await.ok();
    }
}
