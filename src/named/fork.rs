//! A new named sandbox that starts from a step of other work.

use std::time::SystemTime;

use super::{NamedSandbox, RECORD, Record};
use crate::config::Config;
use crate::storage::{SavedWork, Store};
use crate::{Access, Result};

impl NamedSandbox {
    /// Stores a new sandbox, which does not run yet. It has the files that some work had at a step, or else has
    /// now, beside the newest ignored ones.
    ///
    /// If the work is a named sandbox's, `config` goes on top of that sandbox's settings. The fork has a home of its
    /// own, none of that sandbox's ports, and its volumes only to read unless they are shared.
    pub async fn fork(
        store: &Store,
        name: &str,
        (work, step): (&SavedWork, Option<u64>),
        config: Config,
        profile: Option<&str>,
    ) -> Result<Self> {
        let named = Self::at(store, name)?;
        named.check_is_free()?;
        let owner = Self::owning(store, work)?;
        let mut record = match &owner {
            // An agent's sandbox has only a borrowed name, and no stored settings.
            Some(owner) if owner.directory.join(RECORD).exists() => {
                inherit(owner.record()?, config)?
            }
            _ => {
                let of_work = Config {
                    workspace: work.directory().map(Into::into),
                    hide: work.hidden_patterns()?,
                    ..Config::default()
                };
                Self::first_record(config.over(of_work).over_users_file()?, None)?
            }
        };
        record.profile = profile.map(Into::into).or(record.profile);
        let id = match owner.filter(Self::is_running) {
            Some(owner) => owner.connect().await?.save_fork(step).await?,
            None => work.fork(step).await?,
        };
        record.work = vec![id.clone()];
        let inserted = named.insert(&record);
        if inserted.is_err()
            && let Some(unused) = store.work().find(id).await?
        {
            unused.remove().await?;
        }
        inserted
    }
}

fn inherit(mut record: Record, config: Config) -> Result<Record> {
    config.check_can_be_stored()?;
    record.config.publish.clear();
    for volume in record.config.volume.iter_mut().filter(|volume| !volume.is_shared) {
        volume.access = Access::Read;
    }
    record.config = config.starting_from(&super::current_directory()?).over(record.config);
    record.created = SystemTime::now();
    record.problem = None;
    record.ports.clear();
    Ok(record)
}
