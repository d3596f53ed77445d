//! Reads a record of version 1, which holds the arguments of `create` as they were typed. The defaults that
//! those relied on are written out, so that the sandbox stays as it was.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use clap::Parser;
use serde::Deserialize;

use super::record::{Record, VERSION};
use crate::config::{Agent, BackendKind, Config};
use crate::{ByteSize, Limits};

/// A project beneath one of these was at `/workspace`, and any other at its own path.
const TAKEN: [&str; 11] = [
    "/bin",
    "/dev",
    "/etc",
    "/home/sandbox",
    "/lib",
    "/lib64",
    "/proc",
    "/run",
    "/sbin",
    "/sys",
    "/usr",
];
const TAKEN_IN_AN_IMAGE: [&str; 2] = ["/root", "/tmp"];

#[derive(Deserialize)]
pub(super) struct FirstRecord {
    created: SystemTime,
    directory: PathBuf,
    arguments: Vec<String>,
    work: Option<String>,
    resumed: Option<String>,
    problem: Option<String>,
    defaults: LastStart,
}

#[derive(Deserialize)]
struct LastStart {
    workspace: PathBuf,
    workdir: Option<PathBuf>,
    agent: Option<(String, Vec<String>)>,
}

#[derive(Parser)]
struct Arguments {
    _name: String,
    #[arg(long)]
    profile: Option<String>,
    #[command(flatten)]
    config: Config,
}

pub(super) fn migrate(old: FirstRecord) -> io::Result<Record> {
    let words = ["create"].into_iter().chain(old.arguments.iter().map(String::as_str));
    let Arguments { profile, mut config, .. } =
        Arguments::try_parse_from(words).map_err(io::Error::other)?;
    let LastStart { workspace, workdir, agent } = old.defaults;
    if config.image.is_some() {
        config.backend.get_or_insert(BackendKind::Docker);
    }
    // A git URL is no absolute path, and a sandbox that has never started has no workspace here.
    if workspace.is_absolute() {
        let has_image = config.image.is_some() || config.backend == Some(BackendKind::Auto);
        config.at.get_or_insert(usual_path(&workspace, has_image).into());
        config.workspace = Some(workspace);
        config.workdir = workdir;
    }
    Ok(Record {
        version: VERSION,
        created: old.created,
        config: config.for_project_around(&old.directory),
        directory: old.directory,
        profile,
        default_limits: Limits::new()
            .with_cpus(2.0)
            .with_memory(ByteSize::gib(4))
            .with_processes(100)
            .without_lifetime(),
        work: old.work.into_iter().chain(old.resumed).collect(),
        problem: old.problem,
        agent: agent.map(|(program, command)| Agent::new(program, command)),
        amendments: Default::default(),
        ports: Vec::new(),
    })
}

fn usual_path(workspace: &Path, has_image: bool) -> &'static str {
    let is_beneath = |paths: &[&str]| paths.iter().any(|path| workspace.starts_with(path));
    if is_beneath(&TAKEN) || (has_image && is_beneath(&TAKEN_IN_AN_IMAGE)) {
        "/workspace"
    } else {
        "host"
    }
}
