//! Searches for a fix over forks: several models try side by side, each step of theirs is scored, and the next
//! round goes on from the best step, even if its model has spoiled it afterwards.
//!
//! Scripted stand-ins play the models.

mod support;

use std::path::Path;

use cofferdam::tools::Toolbox;
use cofferdam::{Command, ProcessBackend, Sandbox, SandboxBuilder, Workspace};
use futures_util::future::try_join_all;
use support::Result;
use support::model::Model;
use support::scenes::parallel_attempts::Scene;

const TESTS: [&str; 2] = ["test $(sh add.sh 2 3) = 5", "test $(sh double.sh 4) = 8"];

/// A sandbox, and how many tests pass in it.
struct Candidate {
    sandbox: Box<dyn Sandbox>,
    score: usize,
}

impl Candidate {
    async fn score(sandbox: Box<dyn Sandbox>) -> Result<Self> {
        let mut score = 0;
        for test in TESTS {
            score += usize::from(sandbox.exec(Command::shell(test)).await?.success());
        }
        Ok(Self { sandbox, score })
    }
}

/// Lets one model work in a fork, and returns a candidate for each step that it has made.
async fn attempt(start: &dyn Sandbox, model: &Model) -> Result<Vec<Candidate>> {
    let toolbox = Toolbox::new(start.fork().await?);
    let inherited = toolbox.sandbox().history().await?.steps.len();
    model.work(&toolbox, &format!("Make these pass: {TESTS:?}")).await?;
    let mut candidates = Vec::new();
    for step in &toolbox.sandbox().history().await?.steps[inherited..] {
        candidates
            .push(Candidate::score(toolbox.sandbox().fork().at_step(step.step).await?).await?);
    }
    Ok(candidates)
}

async fn fix(project: &Path, rounds: &[Vec<Model>]) -> Result {
    let builder =
        SandboxBuilder::new(ProcessBackend::new()).workspace(Workspace::copy_on_write(project));
    let mut best = Candidate::score(builder.create().await?).await?;
    for models in rounds {
        let attempts =
            try_join_all(models.iter().map(|model| attempt(&*best.sandbox, model))).await?;
        // Dropping a candidate ends its sandbox.
        for candidate in attempts.into_iter().flatten() {
            if candidate.score > best.score {
                best = candidate;
            }
        }
        if best.score == TESTS.len() {
            // A fork's changes include those that were made before it.
            return Ok(best.sandbox.changes().await?.apply_to(project).await?);
        }
    }
    Err("no attempt passed".into())
}

#[tokio::main]
async fn main() -> Result {
    let scene = Scene::set_up()?;
    fix(scene.project.path(), &scene.rounds).await?;
    scene.check()
}
