//! The tools for rig 0.44. Rig's types change with each release, so each gets a module of its own.

use rig_core::completion::message::ToolName;
use rig_core::tool::{DynamicTool, ToolOutput};

use crate::{Definition, Toolbox};

/// What the policy offers now, for `AgentBuilder::dynamic_tools`.
pub fn tools(toolbox: &Toolbox) -> Vec<DynamicTool> {
    toolbox.definitions().iter().filter_map(|tool| adapt(toolbox.clone(), tool)).collect()
}

fn adapt(toolbox: Toolbox, tool: &Definition) -> Option<DynamicTool> {
    let name = tool.name().to_owned();
    let schema = tool.schema().clone();
    Some(DynamicTool::new(
        ToolName::new(&name).ok()?,
        tool.description(),
        schema,
        move |arguments| {
            let toolbox = toolbox.clone();
            let name = name.clone();
            // A failure is output too: the model must read all of it, and go on.
            Box::pin(async move { Ok(ToolOutput::text(toolbox.call(&name, arguments).await.text)) })
        },
    ))
}
