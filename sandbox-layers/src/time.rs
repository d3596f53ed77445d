//! Times of files.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// A time as file systems keep it.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Timestamp {
    /// Since 1970.
    pub seconds: i64,
    /// Within that second.
    pub nanos: u32,
}

impl Timestamp {
    /// The true time.
    pub fn now() -> Self {
        let since = UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { seconds: since.as_secs() as i64, nanos: since.subsec_nanos() }
    }

    /// A time before 1970, or one too late to represent, becomes 1970.
    pub fn to_system_time(self) -> SystemTime {
        let seconds = Duration::from_secs(self.seconds.max(0) as u64);
        let since = seconds.saturating_add(Duration::from_nanos(self.nanos.into()));
        UNIX_EPOCH.checked_add(since).unwrap_or(UNIX_EPOCH)
    }
}
