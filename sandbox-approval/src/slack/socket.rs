//! One Socket Mode connection, open while any request waits.

use std::sync::{Arc, Weak};
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use cofferdam_core::BoxError;
use cofferdam_service::private_url;
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::sync::{Mutex, broadcast};
use tokio::task::AbortHandle;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::api::Api;

/// Slack pings far more often, so this much silence means a dead connection.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
const RECONNECT_RETRIES: usize = 5;

type Socket = WebSocketStream<reqwest::Upgraded>;

#[derive(Debug, Clone)]
pub(super) struct Click {
    request: String,
    pub(super) button: String,
    pub(super) user: String,
    pub(super) name: String,
}

#[derive(Debug, Default)]
pub(super) struct Clicks(Mutex<Weak<Connection>>);

#[derive(Debug)]
struct Connection {
    clicks: broadcast::Receiver<Click>,
    task: AbortHandle,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub(super) struct Listening {
    request: String,
    clicks: broadcast::Receiver<Click>,
    _connection: Arc<Connection>,
}

impl Clicks {
    pub(super) async fn listen(&self, api: &Api, request: &str) -> Result<Listening, BoxError> {
        let mut current = self.0.lock().await;
        let connection = match current.upgrade().filter(|connection| !connection.task.is_finished())
        {
            Some(connection) => connection,
            None => {
                let (sender, clicks) = broadcast::channel(256);
                let task =
                    tokio::spawn(relay(api.clone(), connect(api).await?, sender)).abort_handle();
                Arc::new(Connection { clicks, task })
            }
        };
        *current = Arc::downgrade(&connection);
        Ok(Listening {
            request: request.into(),
            clicks: connection.clicks.resubscribe(),
            _connection: connection,
        })
    }
}

impl Listening {
    pub(super) async fn next(&mut self) -> Result<Click, BoxError> {
        loop {
            match self.clicks.recv().await {
                Ok(click) if click.request == self.request => return Ok(click),
                Err(broadcast::error::RecvError::Closed) => {
                    return Err("the connection to Slack is lost".into());
                }
                _ => {}
            }
        }
    }
}

/// The HTTP client makes the connection, so that its TLS and proxy settings apply.
async fn connect(api: &Api) -> Result<Socket, BoxError> {
    let opened = api.call("apps.connections.open", json!({})).await?;
    let url =
        private_url("URL", &opened["url"].as_str().unwrap_or_default().replacen("ws", "http", 1))?;
    let upgrade = [
        ("connection", "upgrade"),
        ("upgrade", "websocket"),
        ("sec-websocket-version", "13"),
        ("sec-websocket-key", &generate_key()),
    ];
    let request = upgrade
        .into_iter()
        .fold(api.client.get(url), |request, (name, value)| request.header(name, value));
    let upgraded = async { request.send().await?.upgrade().await }
        .await
        .map_err(reqwest::Error::without_url)?;
    Ok(WebSocketStream::from_raw_socket(upgraded, Role::Client, None).await)
}

/// Slack asks for a new connection every few hours.
async fn relay(api: Api, mut socket: Socket, clicks: broadcast::Sender<Click>) {
    loop {
        read(&mut socket, &clicks).await;
        // Without this pause, a server that drops each connection at once would be called in a tight loop.
        tokio::time::sleep(RECONNECT_PAUSE).await;
        let backoff = ExponentialBuilder::new()
            .with_min_delay(2 * RECONNECT_PAUSE)
            .with_max_times(RECONNECT_RETRIES);
        let Ok(reconnected) = (|| connect(&api)).retry(backoff).await else { return };
        socket = reconnected;
    }
}

async fn read(socket: &mut Socket, clicks: &broadcast::Sender<Click>) -> Option<()> {
    loop {
        let Message::Text(text) =
            tokio::time::timeout(SILENCE_TIMEOUT, socket.next()).await.ok()??.ok()?
        else {
            continue;
        };
        let envelope: Value = serde_json::from_str(&text).unwrap_or_default();
        if let Some(id) = envelope.get("envelope_id") {
            socket.send(Message::text(json!({ "envelope_id": id }).to_string())).await.ok()?;
        }
        let payload = &envelope["payload"];
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        if envelope["type"] == "disconnect" {
            return None;
        } else if envelope["type"] == "interactive" && payload["type"] == "block_actions" {
            let action = &payload["actions"][0];
            let user = &payload["user"];
            // Sending fails only if no request is waiting.
            clicks
                .send(Click {
                    request: text(&action["value"]),
                    button: text(&action["action_id"]),
                    user: text(&user["id"]),
                    name: text(&user["username"]),
                })
                .ok();
        }
    }
}
