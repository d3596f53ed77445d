//! `cofferdam rm`.

use clap::Args;
use cofferdam::named::NamedSandbox;
use cofferdam::storage::{Shelf, Store, WorkStore};
use cofferdam::{ByteSize, Result};

use super::lookup;
use crate::{named, status};

const LARGE_STORE: ByteSize = ByteSize::gib(10);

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
    let store = Store::of_user()?;
    let mut failures = status::Failures::default();
    for word in &command.work {
        failures.note(remove_work(&store, word).await);
    }
    for (shelf, names) in [(Shelf::Homes, &command.home), (Shelf::Volumes, &command.volume)] {
        names.iter().for_each(|name| failures.note(store.remove(shelf, name)));
    }
    Ok(failures.status)
}

async fn remove_work(store: &Store, word: &str) -> Result<()> {
    match NamedSandbox::find(store, word)? {
        Some(named) => named::remove(&named).await,
        None => lookup::by_id(store.work(), word).await?.remove().await,
    }
}

/// Work is never removed for its size, so the user is told when there is much of it.
pub(crate) async fn size_warning(store: &WorkStore) -> Result<Option<String>> {
    let gibibytes = store.size().await?.as_u64() >> 30;
    Ok((ByteSize::gib(gibibytes) >= LARGE_STORE).then(|| {
        format!("saved work takes about {gibibytes} GiB; \"cofferdam ls\" lists it, and \"cofferdam rm ID\" removes a piece")
    }))
}
