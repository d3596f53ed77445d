//! Gives up the guest's right to read everything, for a request that must fail where a command would.

use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::error::{Context, Result};

/// Runs `work` with no more right to files than a command has.
pub(crate) fn as_command<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let own = capabilities(None).cannot("read the guest's capabilities")?;
    if !own.effective.contains(CapabilitySet::DAC_READ_SEARCH) {
        return work();
    }
    let effective = own.effective.difference(CapabilitySet::DAC_READ_SEARCH);
    set_capabilities(None, CapabilitySets { effective, ..own }).cannot("lower capabilities")?;
    let result = work();
    set_capabilities(None, own).cannot("raise capabilities")?;
    result
}
