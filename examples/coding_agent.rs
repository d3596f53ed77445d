//! From a bug report to a pull request. The agent never holds the token, and its push waits for approval.
//!
//! A scripted stand-in plays the model, unless `MODEL_URL`, `MODEL_NAME` and `MODEL_KEY` name a real one.

mod support;

use std::path::Path;

use cofferdam::tools::{Reply, Toolbox};
use cofferdam::{ProcessBackend, Rules, SandboxBuilder};
use support::model::Model;
use support::scenes::coding_agent::Scene;
use support::{Result, stand_in_approver};

/// The rules are on requests, so they hold whichever client sends one.
fn policy(forge: &str, token_file: &Path) -> cofferdam::Result<Rules> {
    let token_file = token_file.display();
    Rules::from_toml(&format!(
        r#"
        [network]
        allow = ["GET {forge}/**", "POST {forge}/app.git/git-upload-pack", "POST {forge}/pulls"]
        ask = ["POST {forge}/app.git/git-receive-pack"]

        [credentials.forge]
        source = "file:{token_file}"
        hosts = ["{forge}"]
        env = "FORGE_TOKEN"
        "#
    ))
}

async fn fix_bug(forge: &str, token_file: &Path, model: &Model) -> Result<Vec<Reply>> {
    let sandbox = SandboxBuilder::new(ProcessBackend::new())
        .agent("coder")
        .task("fix add.sh")
        .policy(policy(forge, token_file)?)
        .approver(stand_in_approver())
        .create()
        .await?;
    let toolbox = Toolbox::new(sandbox);
    let task = format!(
        "Fix the bug at http://{forge}/issues/1 in http://{forge}/app.git. Push a branch named fix, \
         then POST {{\"head\": \"fix\"}} to http://{forge}/pulls."
    );
    let replies = model.work(&toolbox, &task).await?;
    toolbox.sandbox().destroy().await?;
    Ok(replies)
}

#[tokio::main]
async fn main() -> Result {
    let scene = Scene::set_up()?;
    let replies = fix_bug(&scene.forge, &scene.token_file, &scene.model).await?;
    scene.check(&replies)
}
