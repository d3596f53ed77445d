//! Lowers or raises the guest's rights to files, for as long as it acts for a command or for root.

use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::error::{Context, Result};
use crate::users::FILE_RIGHTS;

/// Runs `work` with no more right to files than a command has.
pub(crate) fn as_command<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    with_rights(|own| own - CapabilitySet::DAC_READ_SEARCH, work)
}

/// Runs `work` with root's rights to files. It fails in a sandbox that has no root.
pub(crate) fn as_root<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    with_rights(|own| own | FILE_RIGHTS, work)
}

fn with_rights<T>(
    choose: fn(CapabilitySet) -> CapabilitySet,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let own = capabilities(None).cannot("read the guest's capabilities")?;
    let effective = choose(own.effective);
    if effective == own.effective {
        return work();
    }
    set_capabilities(None, CapabilitySets { effective, ..own }).cannot("change capabilities")?;
    let result = work();
    set_capabilities(None, own).cannot("restore capabilities").and(result)
}
