//! Runs a command on a backend of your own. It needs bubblewrap, and an ordinary user.

mod backend;

use backend::Bubblewrap;
use cofferdam::{Command, SandboxBuilder};

#[tokio::main]
async fn main() -> cofferdam::Result<()> {
    let sandbox = SandboxBuilder::new(Bubblewrap::default()).create().await?;
    let output = sandbox.exec(Command::shell("whoami | tee user.txt")).await?;
    print!("{}", output.stdout());
    for change in sandbox.changes().await?.iter() {
        println!("{change}");
    }
    for safeguard in sandbox.enforcement().iter() {
        println!("{:<12} {}", safeguard.restriction, safeguard.level);
    }
    sandbox.destroy().await?;
    Ok(())
}
