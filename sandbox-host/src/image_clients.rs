//! Asks an image's own package clients where they download from.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_runtime::backend::{Lineage, Spec};
use cofferdam_runtime::{Child, Command, Result};
use cofferdam_workspace::blocking::run_blocking;

use crate::channel::Channel;
use crate::channel::egress::Gateway;
use crate::command;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Call this before anything that a sandbox has written is laid over the image.
#[cfg_attr(not(feature = "egress"), allow(unused_variables, reason = "there is no gateway"))]
pub(crate) async fn ask(
    spec: &Spec,
    channel: &Arc<Channel>,
    gateway: &Gateway,
    env: &BTreeMap<OsString, OsString>,
) -> Result<()> {
    if !gateway.needs_to_ask_image() {
        return Ok(());
    }
    let gate = spec.gate().clone();
    let channel = channel.clone();
    let gateway = gateway.clone();
    let env = env.clone();
    let run = async move |line: &str| {
        let (program, arguments) = line.split_once(' ')?;
        // Neither the workspace nor a kept home may grant the sandbox a host.
        let command = Command::new(program)
            .args(arguments.split(' '))
            .current_dir("/")
            .env("HOME", "/nonexistent");
        let command = Lineage::exempt(command.env("COLUMNS", "1000").timeout(TIMEOUT), &gate);
        let request = command::describe(&command, &env, "/".as_ref());
        let (events, control) = command::spawn(&channel, &command, request).await.ok()?;
        let output = Child::new(events, control).wait_with_output().await.ok()?;
        output.success().then(|| String::from_utf8_lossy(output.stdout().bytes()).into())
    };
    let runtime = tokio::runtime::Handle::current();
    run_blocking(move || gateway.ask_image(|line| runtime.block_on(run(line)))).await
}
