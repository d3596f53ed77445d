//! Three agents with different permissions, in room for two sandboxes at a time.
//!
//! Scripted stand-ins play the models. Each tries to write a file and to run a command.

mod support;

use cofferdam::tools::{Reply, Toolbox};
use cofferdam::{Capacity, ProcessBackend, Rules, SandboxBuilder};
use support::Result;
use support::scenes::many_agents::{check, model};

const CODER: &str = "extends = ['coding']";
const WRITER: &str = "tools = { default = 'deny', allow = ['*_file', '*_files'] }";
const TESTER: &str = "tools.deny = ['write_file', 'edit_file']";

async fn run_agent(builder: &SandboxBuilder, name: &str, policy: &str) -> Result<Vec<Reply>> {
    // Clones of a builder share its capacity, so this waits while two other sandboxes exist.
    let sandbox = builder.clone().agent(name).policy(Rules::from_toml(policy)?).create().await?;
    let toolbox = Toolbox::new(sandbox);
    let replies = model()?.work(&toolbox, "Take notes.").await?;
    toolbox.sandbox().destroy().await?;
    Ok(replies)
}

#[tokio::main]
async fn main() -> Result {
    let capacity = Capacity::new(2).with_cpus(4.0);
    let builder = SandboxBuilder::new(ProcessBackend::new()).capacity(capacity);
    let (coder, writer, tester) = tokio::try_join!(
        run_agent(&builder, "coder", CODER),
        run_agent(&builder, "writer", WRITER),
        run_agent(&builder, "tester", TESTER),
    )?;
    check([coder, writer, tester]);
    Ok(())
}
