//! Named sandboxes.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Parser;
use cofferdam::config::Config;
use cofferdam::named::NamedSandbox;
use cofferdam::storage::Store;
use cofferdam::{Error, Result};
use pyo3::prelude::*;

use crate::call::{Call, uncancellable};
use crate::errors::raise;

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Flags {
    #[arg(long)]
    profile: Option<String>,
    #[command(flatten)]
    config: Config,
}

pub(crate) fn open(name: &str) -> Result<NamedSandbox> {
    NamedSandbox::open(&Store::of_user()?, name)
}

/// `program` is the command that holds the sandbox.
#[pyfunction]
pub(crate) fn create_named(name: String, flags: Vec<OsString>, program: PathBuf) -> Call {
    let create = async move {
        let Flags { profile, config } = Flags::try_parse_from(flags).map_err(Error::other)?;
        let named = NamedSandbox::create(&Store::of_user()?, &name, config, profile.as_deref())?;
        let started = named.start(&program, std::io::sink()).await;
        if started.is_err() {
            named.remove().await?;
        }
        started
    };
    Call::new(uncancellable(create))
}

#[pyfunction]
pub(crate) fn start_named(name: String, program: PathBuf) -> Call {
    Call::new(async move { open(&name)?.start(&program, std::io::sink()).await })
}

#[pyfunction]
pub(crate) fn stop_named(name: String) -> Call {
    Call::new(async move { open(&name)?.stop().await })
}

#[pyfunction]
pub(crate) fn remove_named(name: String) -> Call {
    Call::new(async move { open(&name)?.remove().await.map(drop) })
}

#[pyfunction]
pub(crate) fn amend_named(name: String, amendment: &str) -> PyResult<Call> {
    let amendment = serde_json::from_str(amendment).map_err(|error| raise(Error::other(error)))?;
    Ok(Call::new(async move { open(&name)?.amend(amendment).await }))
}
