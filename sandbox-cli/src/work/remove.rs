//! `cofferdam rm`.

use cofferdam::Result;
use cofferdam::storage::SavedWork;

use super::lookup;
use super::store::open_store;
use crate::output::say;
use crate::status;

/// Work that cannot be removed does not keep the rest from being removed.
pub(crate) async fn remove(ids: &[String]) -> Result<u8> {
    let store = open_store()?;
    let mut exit_status = 0;
    for id in ids {
        let removed = async { SavedWork::remove(&lookup::by_id(&store, id).await?).await };
        if let Err(error) = removed.await {
            say(error);
            exit_status = status::FAILED;
        }
    }
    Ok(exit_status)
}
