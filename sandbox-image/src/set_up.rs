//! Runs the caller's script in an image, for any backend.

use cofferdam_runtime::backend::Spec;
use cofferdam_runtime::{Command, Error, Event, Outcome, Result, Sandbox};
use serde_json::json;

use crate::{Observer, Progress};

const OUTPUT_SHOWN: usize = 1500;

/// Records the start and the end of `work`, which sets this image up with this script.
pub async fn recorded<T>(
    spec: &Spec,
    image: &str,
    script: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    spec.note("set-up", image, Outcome::Started, json!({ "script": script })).await?;
    let made = work.await;
    let error = made.as_ref().err().map(ToString::to_string);
    let outcome = if made.is_ok() { Outcome::Success } else { Outcome::Failure };
    let recorded = spec.note("set-up", image, outcome, json!({ "error": error })).await;
    made.and_then(|made| recorded.map(|()| made))
}

/// The command that runs a script.
pub fn command(script: &str) -> Command {
    Command::new("/bin/sh")
        .args(["-ec", script])
        .current_dir("/")
        .env("DEBIAN_FRONTEND", "noninteractive")
}

/// Runs that command to its end. An error has the last of what it printed.
pub async fn execute(builder: &dyn Sandbox, command: Command, observer: &Observer) -> Result<()> {
    let mut child = builder.spawn(command).await?;
    let mut last = Vec::new();
    loop {
        match child.next_event().await? {
            Event::Stdout(data) | Event::Stderr(data) => {
                last.extend_from_slice(&data);
                last.drain(..last.len().saturating_sub(OUTPUT_SHOWN));
                observer.report(Progress::SettingUp(data));
            }
            Event::Exit(exit) if exit.success() => return Ok(()),
            Event::Exit(exit) => {
                let said = String::from_utf8_lossy(last.trim_ascii());
                let reason = format!(
                    "it ended with {exit}; it has only the policy's network, and said: {said}"
                );
                return Err(Error::invalid("set-up script", reason));
            }
            _ => {}
        }
    }
}
