//! The approvers. Slack is a mock, written from its documentation.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cofferdam::approval::{Router, SlackApprover, WebhookApprover, channel, from_fn};
use cofferdam::{Action, Approval, ApprovalRequest, ApprovalScope, Approver, Decision, Identity};
use futures_util::{SinkExt, StreamExt};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;

use crate::mock::{Request, serve};

const SECRET: &str = "sixteen bytes or more";

fn request(rule: &str, argument: &str) -> ApprovalRequest {
    let decision = Decision::ask(rule).because("it is production");
    ApprovalRequest::new(
        Identity::new("fixer", "task-1").unwrap(),
        Action::run("kubectl", [argument]),
        decision,
        Duration::from_secs(60),
    )
}

#[tokio::test]
async fn each_rule_goes_to_its_own_approver_and_absence_is_no() {
    let named = |name: &'static str| from_fn(move |_| async move { Ok(Approval::once(name)) });
    let router =
        Router::new().route("production", named("on-call")).route("staging", named("team"));
    assert_eq!(router.review(&request("production", "a")).await.unwrap().by, "on-call");
    assert_eq!(router.review(&request("staging", "a")).await.unwrap().by, "team");
    assert!(router.review(&request("other", "a")).await.is_err());
    let (unheard, _) = channel();
    assert!(router.otherwise(unheard).review(&request("other", "a")).await.is_err());
}

fn sign(secret: &str, text: &str) -> String {
    hex::encode(
        Hmac::<sha2::Sha256>::new_from_slice(secret.as_bytes())
            .unwrap()
            .chain_update(text)
            .finalize()
            .into_bytes(),
    )
}

#[tokio::test]
async fn a_webhooks_answer_counts_only_if_signed_for_that_request() {
    let polls = Arc::new(AtomicUsize::new(0));
    let url = serve(move |Request { path, headers, body }| {
        let (time, signature) =
            headers["cofferdam-signature"].strip_prefix("t=").unwrap().split_once(",v1=").unwrap();
        let question: Value = serde_json::from_str(&body).unwrap();
        let is_right = signature == sign(SECRET, &format!("request.{time}.{body}"))
            && question["action"] == "run kubectl delete"
            && question["agent"] == "fixer";
        let answer =
            json!({ "answer": if path == "/no" { "no" } else { "sandbox" }, "by": "on-call" })
                .to_string();
        let id = if path == "/replayed" { "another" } else { question["id"].as_str().unwrap() };
        let signature = sign(
            if path == "/forged" { "a guess" } else { SECRET },
            &format!("answer.{id}.{answer}"),
        );
        let status = match &*path {
            _ if !is_right => "400 Bad Request".into(),
            "/slow" if polls.fetch_add(1, SeqCst) < 2 => "202 Accepted\r\nretry-after: 0".into(),
            "/unsigned" => "200 OK".into(),
            _ => format!("200 OK\r\ncofferdam-signature: v1={signature}"),
        };
        async { (status, answer) }
    })
    .await;
    let ask = async |path, secret| {
        WebhookApprover::new(&format!("{url}/{path}"), secret)
            .unwrap()
            .review(&request("rule", "delete"))
            .await
    };
    assert_eq!(ask("slow", SECRET).await.unwrap(), Approval::for_sandbox("on-call"));
    assert_eq!(ask("no", SECRET).await.unwrap(), Approval::refused("on-call"));
    for path in ["replayed", "forged", "unsigned"] {
        assert!(ask(path, SECRET).await.unwrap_err().to_string().contains("signature"), "{path}");
    }
    assert!(ask("yes", "some other long secret").await.unwrap_err().to_string().contains("400"));
    assert!(WebhookApprover::new("http://approvals.example.test", SECRET).is_err());
}

struct Slack {
    approver: SlackApprover,
    sockets: TcpListener,
    calls: mpsc::UnboundedReceiver<(String, Value)>,
}

impl Slack {
    async fn start(bot_token: &str) -> Self {
        let sockets = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (sender, calls) = mpsc::unbounded_channel();
        let socket_url = format!("ws://{}/link?ticket=a", sockets.local_addr().unwrap());
        let is_limited = Mutex::new(true);
        let url = serve(move |Request { path, headers, body }| {
            let body: Value = serde_json::from_str(&body).unwrap();
            let blocks = body["blocks"].as_array().cloned().unwrap_or_default();
            let is_too_long = blocks.len() > 50
                || body["blocks"].to_string().len() > 11_000
                || blocks.iter().any(|block| {
                    block["text"]["text"].as_str().is_some_and(|text| text.chars().count() > 3000)
                });
            let (status, answer) = match (&*path, &*headers["authorization"]) {
                ("/apps.connections.open", "Bearer app") => {
                    ("200 OK", json!({ "ok": true, "url": socket_url }))
                }
                (_, token) if token != "Bearer bot" => {
                    ("200 OK", json!({ "ok": false, "error": "invalid_auth" }))
                }
                _ if std::mem::take(&mut *is_limited.lock().unwrap()) => {
                    ("429 Too Many Requests\r\nretry-after: 0", json!({}))
                }
                _ if is_too_long => ("200 OK", json!({ "ok": false, "error": "invalid_blocks" })),
                _ => {
                    sender.send((path, body)).unwrap();
                    ("200 OK", json!({ "ok": true, "channel": "C1", "ts": "1.2" }))
                }
            };
            async move { (status.into(), answer.to_string()) }
        })
        .await;
        Self {
            approver: SlackApprover::new(bot_token, "app", "#ops", ["UBOSS"])
                .unwrap()
                .with_api_url(&url)
                .unwrap(),
            sockets,
            calls,
        }
    }

    fn ask(
        &self,
        argument: &str,
    ) -> tokio::task::JoinHandle<Result<Approval, cofferdam::BoxError>> {
        let approver = self.approver.clone();
        let request = request("rule", argument);
        tokio::spawn(async move { approver.review(&request).await })
    }

    async fn accept(&self) -> WebSocketStream<TcpStream> {
        let mut socket =
            tokio_tungstenite::accept_async(self.sockets.accept().await.unwrap().0).await.unwrap();
        socket.send(json!({ "type": "hello" }).to_string().into()).await.unwrap();
        socket
    }

    async fn expect(&mut self, method: &str) -> Value {
        let (path, body) = self.calls.recv().await.unwrap();
        assert_eq!(&path[1..], method);
        body
    }
}

async fn click(socket: &mut WebSocketStream<TcpStream>, user: &str, button: &Value) {
    let payload = json!({ "type": "block_actions", "user": { "id": user, "username": "name" }, "actions": [button] });
    socket
        .send(
            json!({ "type": "interactive", "envelope_id": "e1", "payload": payload })
                .to_string()
                .into(),
        )
        .await
        .unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap().to_text().unwrap(), r#"{"envelope_id":"e1"}"#);
}

#[tokio::test]
async fn slack_takes_a_click_only_from_a_listed_person_on_that_very_request() {
    let mut slack = Slack::start("bot").await;
    let asking = slack.ask(&format!("<!channel> *b* {}", "&".repeat(1200)));
    let mut socket = slack.accept().await;
    let message = slack.expect("chat.postMessage").await;
    let (buttons, sections) = message["blocks"].as_array().unwrap().split_last().unwrap();
    assert!(sections.iter().all(|section| section["text"]["type"] == "plain_text"));
    assert!(
        message.to_string().contains("&lt;!channel&gt;") && !message.to_string().contains("<!")
    );

    click(&mut socket, "UBOSS", &json!({ "action_id": "sandbox", "value": "another request" }))
        .await;
    click(&mut socket, "UOTHER", &buttons["elements"][1]).await;
    assert_eq!(slack.expect("chat.postEphemeral").await["user"], "UOTHER");
    socket
        .send(json!({ "type": "disconnect", "reason": "refresh_requested" }).to_string().into())
        .await
        .unwrap();
    click(&mut slack.accept().await, "UBOSS", &buttons["elements"][0]).await;

    let approval = asking.await.unwrap().unwrap();
    assert_eq!((approval.scope, &*approval.by), (Some(ApprovalScope::Once), "name (Slack UBOSS)"));
    let update = slack.expect("chat.update").await;
    assert!(
        update["ts"] == "1.2"
            && update.to_string().contains("Allowed once")
            && !update.to_string().contains("button")
    );
}

#[tokio::test]
async fn slack_fails_closed() {
    let slack = Slack::start("wrong").await;
    assert!(
        slack.ask(&"a".repeat(12_000)).await.unwrap().unwrap_err().to_string().contains("too long")
    );
    let asking = slack.ask("a");
    let _socket = slack.accept().await;
    assert!(asking.await.unwrap().unwrap_err().to_string().contains("invalid_auth"));
    assert!(slack.approver.for_channel("#ops", ["@name"]).is_err());
}
