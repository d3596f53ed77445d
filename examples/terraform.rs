//! An agent makes a plan, a person approves it, and exactly that plan is applied.
//!
//! A scripted stand-in plays the model. It needs `terraform` on `PATH`.

mod support;

use std::path::Path;

use cofferdam::text::printable;
use cofferdam::tools::{Reply, Toolbox};
use cofferdam::{Command, ProcessBackend, Rules, SandboxBuilder, Workspace};
use support::model::Model;
use support::scenes::terraform::Scene;
use support::{Result, stand_in_approver};

fn builder(project: &Path) -> Result<SandboxBuilder> {
    Ok(SandboxBuilder::new(ProcessBackend::new())
        .workspace(Workspace::copy_on_write(project))
        .env("TF_CLI_ARGS", "-no-color")
        .policy(Rules::preset("terraform-plan")?))
}

/// The agent's sandbox has no approver, so it cannot apply anything. Returns the plan's file.
async fn make_plan(project: &Path, model: &Model) -> Result<(Vec<u8>, Vec<Reply>)> {
    let toolbox = Toolbox::new(builder(project)?.agent("planner").create().await?);
    let replies = model.work(&toolbox, "Plan this configuration.").await?;
    let plan = toolbox.sandbox().read("plan").await?;
    toolbox.sandbox().destroy().await?;
    Ok((plan, replies))
}

/// In a second sandbox, out of the agent's reach, the plan cannot change between showing and applying.
/// Give the cloud's credentials to this one. Returns Terraform's state.
async fn apply_plan(project: &Path, plan: Vec<u8>) -> Result<String> {
    let sandbox = builder(project)?.agent("applier").approver(stand_in_approver()).create().await?;
    sandbox.write("plan", plan).await?;
    for script in ["terraform init >/dev/null && terraform show plan", "terraform apply plan"] {
        let output = sandbox.exec(Command::shell(script)).await?;
        if !output.success() {
            return Err(format!("{script}: {}", printable(output.stderr().to_string())).into());
        }
        for line in output.stdout().to_string().lines() {
            println!("{}", printable(line));
        }
    }
    let state = String::from_utf8(sandbox.read("terraform.tfstate").await?)?;
    sandbox.destroy().await?;
    Ok(state)
}

#[tokio::main]
async fn main() -> Result {
    let scene = Scene::set_up()?;
    let (plan, replies) = make_plan(scene.project.path(), &scene.model).await?;
    let state = apply_plan(scene.project.path(), plan).await?;
    scene.check(&replies, &state);
    Ok(())
}
