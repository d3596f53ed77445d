//! Landlock, as the only guard of the host's files.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use cofferdam_wire::landlock_tier::LandlockPlan;
use cofferdam_wire::{Fault, OsBytes};
use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, RulesetStatus, path_beneath_rules,
};

use super::writable::Writable;
use crate::error::{Result, failure};

const TARGET: ABI = ABI::V5;
const DEVICES: [&str; 7] =
    ["/dev/ptmx", "/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

/// Each command gets a domain of its own within the guest's, so that it has only its own terminal.
#[derive(Clone)]
pub(crate) struct Rules {
    pub(crate) writable: Writable,
    readable: Vec<PathBuf>,
}

fn device() -> BitFlags<AccessFs> {
    AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev
}

fn refused(cause: impl std::fmt::Display) -> cofferdam_wire::Failure {
    failure(Fault::Other, format!("cannot apply Landlock: {cause}"))
}

/// Fails unless the kernel enforces a ruleset that was just applied.
pub(crate) fn check_enforced<E: std::fmt::Display>(
    applied: std::result::Result<landlock::RestrictionStatus, E>,
) -> Result<()> {
    match applied.map_err(refused)?.ruleset {
        RulesetStatus::NotEnforced => {
            Err(refused("add landlock to the kernel's lsm= boot parameter"))
        }
        _ => Ok(()),
    }
}

impl Rules {
    /// The guest may write all of the scratch directory at first, to fill what is read-only to commands.
    pub(super) fn restrict_the_guest(plan: &LandlockPlan) -> Result<Self> {
        let paths = |list: &[OsBytes]| list.iter().map(|path| path.as_path().into()).collect();
        let mut readable: Vec<PathBuf> = paths(&plan.readable);
        readable.push(plan.scratch.as_path().into());
        let rules = Self { writable: Writable(paths(&plan.writable).into()), readable };
        rules.restrict_self(&[plan.scratch.as_path()])?;
        Ok(rules)
    }

    /// From here on, the guest too can write only what commands can.
    pub(crate) fn seal(&self) -> Result<()> {
        self.restrict_self(&[])
    }

    fn restrict_self(&self, also_writable: &[&Path]) -> Result<()> {
        let restrict = || {
            self.shared()?
                .add_rules(path_beneath_rules(["/dev/pts"], device()))?
                // The guest writes the results of calls into the memory of their callers.
                .add_rules(path_beneath_rules(["/proc"], AccessFs::WriteFile))?
                .add_rules(path_beneath_rules(also_writable, AccessFs::from_all(TARGET)))?
                .restrict_self()
        };
        check_enforced(restrict())
    }

    pub(crate) fn for_a_command(&self, terminal: Option<BorrowedFd<'_>>) -> Result<OwnedFd> {
        let own =
            terminal.map(|terminal| Ok::<_, RulesetError>(PathBeneath::new(terminal, device())));
        Option::from(self.shared().and_then(|rules| rules.add_rules(own)).map_err(refused)?)
            .ok_or_else(|| refused("it is gone"))
    }

    fn shared(&self) -> std::result::Result<RulesetCreated, RulesetError> {
        let all = AccessFs::from_all(TARGET);
        Ruleset::default()
            .handle_access(all)?
            .create()?
            .add_rules(path_beneath_rules(&self.readable, AccessFs::from_read(TARGET)))?
            .add_rules(path_beneath_rules(DEVICES, device()))?
            .add_rules(path_beneath_rules(&*self.writable.0, all))
    }
}
