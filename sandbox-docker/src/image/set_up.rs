//! Runs the caller's script in an image, and keeps the result.

use cofferdam_core::backend::Spec;
use cofferdam_core::{Command, Error, Event, Outcome, Result, Sandbox};
use cofferdam_host::Launch;
use cofferdam_host::contained::helper_plan;
use cofferdam_host::wire::OsBytes;
use serde_json::json;

use super::store::{Image, commit};
use crate::Progress;
use crate::container::{self, ContainerPlan, Launched};
use crate::engine::Engine;
use crate::options::Options;

const OUTPUT_SHOWN: usize = 1500;

pub(super) async fn run(
    options: &Options,
    engine: &Engine,
    spec: &Spec,
    image: &Image,
    script: &str,
    tag: &str,
) -> Result<()> {
    spec.note("set-up", &options.image, Outcome::Started, json!({ "script": script })).await?;
    let mut guest = helper_plan(spec);
    guest.shared.push(OsBytes::new("/"));
    let launch = Launch::set_up()
        .contained(guest)
        .with_env(&image.env)
        .with_env([("HOME", "/root"), ("DEBIAN_FRONTEND", "noninteractive")]);
    let plan = ContainerPlan { is_set_up: true, ..image.container() };
    let made = async {
        let Launched { sandbox: builder, container_id: id } =
            container::launch(options, engine, spec, plan, launch).await?;
        let committed = async {
            execute(options, &*builder, script).await?;
            commit(engine, &id, tag, None).await.map(drop)
        };
        committed.await.and(builder.destroy().await.map(drop))
    };
    let made = made.await;
    let (outcome, error) = made
        .as_ref()
        .err()
        .map_or((Outcome::Success, None), |error| (Outcome::Failure, Some(error.to_string())));
    let recorded = spec.note("set-up", &options.image, outcome, json!({ "error": error })).await;
    made.and(recorded)
}

async fn execute(options: &Options, builder: &dyn Sandbox, script: &str) -> Result<()> {
    let mut child =
        builder.spawn(Command::new("/bin/sh").args(["-ec", script]).current_dir("/")).await?;
    let mut last = Vec::new();
    loop {
        match child.next_event().await? {
            Event::Stdout(data) | Event::Stderr(data) => {
                last.extend_from_slice(&data);
                last.drain(..last.len().saturating_sub(OUTPUT_SHOWN));
                options.report(Progress::SettingUp(data));
            }
            Event::Exit(exit) if exit.success() => return Ok(()),
            Event::Exit(exit) => {
                let said = String::from_utf8_lossy(last.trim_ascii());
                return Err(Error::invalid(
                    "set-up script",
                    format!(
                        "it ended with {exit}; it has only the policy's network, and said: {said}"
                    ),
                ));
            }
            _ => {}
        }
    }
}
