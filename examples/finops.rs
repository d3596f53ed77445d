//! Makes a report and a chart from billing data that can only be read, and collects them.
//!
//! A scripted stand-in plays the model. The chart needs pandas and matplotlib: install them for your
//! `python3`, or name a directory that has them in `PYTHONPATH`.

mod support;

use std::path::Path;

use cofferdam::tools::{Reply, Toolbox};
use cofferdam::{ProcessBackend, SandboxBuilder};
use support::Result;
use support::model::Model;
use support::scenes::finops::Scene;

const TASK: &str = "Sum $BILLING by service into report.txt, and draw that as chart.png.";

async fn make_report(billing: &Path, reports: &Path, model: &Model) -> Result<Vec<Reply>> {
    let mut builder =
        SandboxBuilder::new(ProcessBackend::new()).readable(billing).env("BILLING", billing);
    if let Some(packages) = std::env::var_os("PYTHONPATH") {
        builder = builder.readable(&packages).env("PYTHONPATH", &packages);
    }
    let toolbox = Toolbox::new(builder.create().await?);
    let replies = model.work(&toolbox, TASK).await?;
    toolbox.sandbox().collect(["*.txt", "*.png"], reports).await?;
    toolbox.sandbox().destroy().await?;
    Ok(replies)
}

#[tokio::main]
async fn main() -> Result {
    let scene = Scene::set_up()?;
    let replies = make_report(&scene.billing, scene.reports.path(), &scene.model).await?;
    scene.check(&replies)
}
