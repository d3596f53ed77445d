//! Makes a report from billing data that can only be read, and collects it.
//!
//! A scripted stand-in plays the model.

mod support;

use std::path::Path;

use cofferdam::tools::{Reply, Toolbox};
use cofferdam::{ProcessBackend, SandboxBuilder};
use support::Result;
use support::model::Model;
use support::scenes::finops::Scene;

async fn make_report(billing: &Path, reports: &Path, model: &Model) -> Result<Vec<Reply>> {
    let sandbox = SandboxBuilder::new(ProcessBackend::new())
        .readable(billing)
        .env("BILLING", billing)
        .create()
        .await?;
    let toolbox = Toolbox::new(sandbox);
    let replies = model.work(&toolbox, "Sum $BILLING by service, into report.txt.").await?;
    toolbox.sandbox().collect(["*.txt"], reports).await?;
    toolbox.sandbox().destroy().await?;
    Ok(replies)
}

#[tokio::main]
async fn main() -> Result {
    let scene = Scene::set_up()?;
    let replies = make_report(&scene.billing, scene.reports.path(), &scene.model).await?;
    scene.check(&replies)
}
