//! An agent's loop, and a scripted stand-in for its model.

use cofferdam::tools::{Reply, Toolbox};
use serde_json::{Value, json};

use super::{Result, mock};

const MOST_TURNS: usize = 50;

/// A model behind an API in the format of OpenAI's chat completions.
pub(crate) struct Model {
    name: String,
    url: String,
    key: String,
}

/// A call of `run_command`, for a script.
pub(crate) fn run(command: impl Into<String>) -> (&'static str, Value) {
    ("run_command", json!({ "command": command.into() }))
}

impl Model {
    /// The real one that `MODEL_URL`, `MODEL_NAME` and `MODEL_KEY` describe. The key stays outside.
    pub(crate) fn from_environment() -> Option<Self> {
        let variable = |name| std::env::var(name).unwrap_or_default();
        let url = std::env::var("MODEL_URL").ok()?;
        Some(Self { name: variable("MODEL_NAME"), url, key: variable("MODEL_KEY") })
    }

    /// No model at all: it makes these calls in order, whatever it is told.
    pub(crate) fn stand_in(script: Vec<(&'static str, Value)>) -> Result<Self> {
        let mut script = script.into_iter().enumerate();
        let server = mock::serve(move |_| {
            let calls: Vec<_> = script
                .next()
                .map(|(id, (name, arguments))| {
                    let function = json!({ "name": name, "arguments": arguments.to_string() });
                    json!({ "id": id.to_string(), "type": "function", "function": function })
                })
                .into_iter()
                .collect();
            mock::json(
                json!({ "choices": [{ "message": { "role": "assistant", "tool_calls": calls } }] }),
            )
        })?;
        let name = "scripted stand-in".into();
        let url = format!("http://{}", server.address);
        Ok(Self { name, url, key: String::new() })
    }

    /// Lets the model call tools until it stops. Returns what they replied.
    pub(crate) async fn work(&self, toolbox: &Toolbox, task: &str) -> Result<Vec<Reply>> {
        let tools: Vec<_> = toolbox.definitions().iter().map(|tool| {
            let function = json!({ "name": tool.name(), "description": tool.description(), "parameters": tool.schema() });
            json!({ "type": "function", "function": function })
        }).collect();
        let mut messages = vec![json!({ "role": "user", "content": task })];
        let mut replies = vec![];
        let client = reqwest::Client::new();
        for _ in 0..MOST_TURNS {
            let request =
                client.post(format!("{}/chat/completions", self.url)).bearer_auth(&self.key);
            let body =
                json!({ "model": self.name, "messages": messages, "tools": tools }).to_string();
            let response =
                request.header("content-type", "application/json").body(body).send().await?;
            let response: Value =
                serde_json::from_slice(&response.error_for_status()?.bytes().await?)?;
            let message = &response["choices"][0]["message"];
            messages.push(message.clone());
            let Some(calls) = message["tool_calls"].as_array().filter(|calls| !calls.is_empty())
            else {
                return Ok(replies);
            };
            for call in calls {
                let reply = self.call(toolbox, &call["function"]).await;
                messages.push(
                    json!({ "role": "tool", "tool_call_id": call["id"], "content": reply.text() }),
                );
                replies.push(reply);
            }
        }
        Err("the model did not finish".into())
    }

    async fn call(&self, toolbox: &Toolbox, function: &Value) -> Reply {
        let name = function["name"].as_str().unwrap_or_default();
        let arguments = &function["arguments"];
        let shown = cofferdam::text::printable;
        println!(
            "[{}] {}",
            self.name,
            shown(format!("{name} {}", arguments.as_str().unwrap_or_default()))
        );
        let reply = toolbox.call(name, arguments.clone()).await;
        for line in reply.text().lines() {
            println!("{}", shown(format!("    {line}")));
        }
        reply
    }
}
