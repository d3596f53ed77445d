//! `cofferdam gc`.

use cofferdam::Result;
use cofferdam::config::Config;
use cofferdam::storage::Store;

use crate::output::{print, say};
use crate::status;

pub(crate) async fn collect_garbage(config: &Config) -> Result<u8> {
    config.backend_kind()?;
    // Leases come first, because a live credential is the worst that can be left.
    let mut outcomes = cofferdam::credentials::revoke_abandoned(&[]).await;
    // Work comes next, because a scratch directory is not removed while it holds any.
    match Store::of_user() {
        Ok(store) => {
            outcomes.extend(store.work().collect_garbage().await);
            outcomes.extend(one_by_one(cofferdam::named::prune(&store).await));
        }
        Err(error) => outcomes.push(Err(error)),
    }
    outcomes.extend(one_by_one(config.collect_garbage().await));
    // With no cache directory, there are no images either.
    if let Ok(images) = cofferdam::images::ImageStore::open_default() {
        outcomes.extend(one_by_one(images.prune().await));
    }

    for outcome in &outcomes {
        match outcome {
            Ok(what) => print(format_args!("removed {what}\n"))?,
            Err(error) => say(error),
        }
    }
    Ok(if outcomes.iter().all(Result::is_ok) { 0 } else { status::FAILED })
}

fn one_by_one(removed: Result<Vec<String>>) -> Vec<Result<String>> {
    match removed {
        Ok(removed) => removed.into_iter().map(Ok).collect(),
        Err(error) => vec![Err(error)],
    }
}
