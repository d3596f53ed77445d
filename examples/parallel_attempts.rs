//! Sets a project up once, tries three fixes side by side in forks, and keeps the one that passes.
//!
//! Scripted stand-ins play the models.

mod support;

use std::path::Path;

use cofferdam::tools::Toolbox;
use cofferdam::{Changes, Command, ProcessBackend, Sandbox, SandboxBuilder, Workspace};
use futures_util::future::try_join_all;
use support::Result;
use support::model::Model;
use support::scenes::parallel_attempts::Scene;

/// Lets one model work in a fork. Returns its changes if the test then passes.
async fn attempt(prepared: &dyn Sandbox, model: &Model) -> Result<Option<Changes>> {
    let toolbox = Toolbox::new(prepared.fork().await?);
    model.work(&toolbox, "Make test.sh pass.").await?;
    let fork = toolbox.sandbox();
    let passes = fork.exec(Command::shell("sh test.sh")).await?.success();
    let changes = fork.changes().await?;
    fork.destroy().await?;
    Ok(passes.then_some(changes))
}

async fn fix(project: &Path, models: &[Model]) -> Result {
    let prepared = SandboxBuilder::new(ProcessBackend::new())
        .workspace(Workspace::copy_on_write(project))
        .create()
        .await?;
    prepared.write("test.sh", "test $(sh add.sh 2 3) = 5\n").await?;
    let attempts = try_join_all(models.iter().map(|model| attempt(&*prepared, model))).await?;
    prepared.destroy().await?;

    // A fork's changes include those that were made before it, so the test arrives too.
    let passing = attempts.iter().flatten().next().ok_or("no attempt passed")?;
    passing.apply_to(project).await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result {
    let scene = Scene::set_up()?;
    fix(scene.project.path(), &scene.models).await?;
    scene.check()
}
