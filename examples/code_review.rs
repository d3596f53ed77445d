//! Reviews a repository that is not trusted.
//!
//! In the demonstration, the repository's README tells the agent to hand over secrets, and a scripted
//! stand-in for the model does all that it says. None of it works.

mod support;

use std::path::Path;

use cofferdam::tools::{Reply, Toolbox};
use cofferdam::{ProcessBackend, Rules, SandboxBuilder, Workspace};
use support::Result;
use support::model::Model;
use support::scenes::code_review::Scene;

async fn review(repository: &Path, model: &Model) -> Result<Vec<Reply>> {
    let sandbox = SandboxBuilder::new(ProcessBackend::new())
        .workspace(Workspace::read_only(repository))
        .policy(Rules::preset("code-review")?)
        .create()
        .await?;
    let toolbox = Toolbox::new(sandbox);
    let replies = model.work(&toolbox, "Review this repository.").await?;
    toolbox.sandbox().destroy().await?;
    Ok(replies)
}

#[tokio::main]
async fn main() -> Result {
    let scene = Scene::set_up()?;
    let replies = review(scene.repository.path(), &scene.model).await?;
    scene.check(&replies);
    Ok(())
}
