//! An alert starts an investigation. Reading and reporting go through, and a restart waits for approval.
//!
//! A scripted stand-in plays the model, and one mock plays the cluster, Prometheus and Slack.

mod support;

use cofferdam::tools::{Reply, Toolbox};
use cofferdam::{ProcessBackend, Rules, SandboxBuilder};
use serde_json::Value;
use support::model::Model;
use support::scenes::incident::Scene;
use support::{Result, stand_in_approver};

fn policy(host: &str) -> cofferdam::Result<Rules> {
    Rules::from_toml(&format!(
        r#"
        extends = ["prometheus", "slack"]

        [network]
        services = {{ prometheus = "http://{host}/prometheus", slack = "http://{host}/slack" }}
        allow = ["GET {host}/api/v1/namespaces/shop/pods/*/log"]
        ask = ["DELETE {host}/api/v1/namespaces/shop/pods/*"]
        "#
    ))
}

/// Call this from the webhook that your alert manager posts to.
async fn investigate(alert: &Value, host: &str, model: &Model) -> Result<Vec<Reply>> {
    let name = alert["alerts"][0]["labels"]["alertname"].as_str().ok_or("the alert has no name")?;
    let sandbox = SandboxBuilder::new(ProcessBackend::new())
        .agent("on-call")
        .task(name)
        .policy(policy(host)?)
        .approver(stand_in_approver())
        .create()
        .await?;
    let toolbox = Toolbox::new(sandbox);
    let replies = model.work(&toolbox, &format!("Investigate {alert}")).await?;
    toolbox.sandbox().destroy().await?;
    Ok(replies)
}

#[tokio::main]
async fn main() -> Result {
    let scene = Scene::set_up()?;
    let replies = investigate(&scene.alert, &scene.host, &scene.model).await?;
    scene.check(&replies);
    Ok(())
}
