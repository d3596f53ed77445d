//! `cofferdam rm`, and the removal of old work.

use std::time::Duration;

use clap::Args;
use cofferdam::storage::WorkStore;
use cofferdam::{ByteSize, Result};

use super::lookup;
use super::store::open_store;
use crate::named::{self, Named};
use crate::output::say;
use crate::status;
use crate::volumes::Kind;

const KEPT_FOR: Duration = Duration::from_secs(14 * 24 * 60 * 60);
const STORE_SIZE: ByteSize = ByteSize::gib(5);

#[derive(Args)]
#[group(required = true, multiple = true)]
pub(crate) struct RemoveCommand {
    /// An id, the start of one, or the name of a sandbox
    work: Vec<String>,
    /// A home to remove
    #[arg(long, value_name = "NAME")]
    home: Vec<String>,
    /// A volume to remove
    #[arg(long, value_name = "NAME")]
    volume: Vec<String>,
}

/// What cannot be removed does not keep the rest from being removed.
pub(crate) async fn remove(command: &RemoveCommand) -> Result<u8> {
    let store = open_store()?;
    let mut outcomes = Vec::new();
    for word in &command.work {
        outcomes.push(remove_work(&store, word).await);
    }
    outcomes.extend(command.home.iter().map(|name| Kind::Home.remove(name)));
    outcomes.extend(command.volume.iter().map(|name| Kind::Volume.remove(name)));
    let mut exit_status = 0;
    for error in outcomes.into_iter().filter_map(Result::err) {
        say(error);
        exit_status = status::FAILED;
    }
    Ok(exit_status)
}

async fn remove_work(store: &WorkStore, word: &str) -> Result<()> {
    match Named::find(word)? {
        Some(named) => named::remove(&named, store).await,
        None => lookup::by_id(store, word).await?.remove().await,
    }
}

pub(crate) async fn prune(store: &WorkStore) -> Result<Vec<String>> {
    store.prune_except(KEPT_FOR, STORE_SIZE, named::all_work_ids()?).await
}
