//! Chooses what to kill when a limit is passed, so that the programs above the offender go on. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use cofferdam_wire::Limit;

/// If a limit stays passed for this long, killing single processes does not help.
const PATIENCE: Duration = Duration::from_secs(2);

/// A limit is exceeded.
#[derive(Debug, PartialEq)]
pub(crate) struct Breach {
    pub(crate) limit: Limit,
    /// The commands to tell. With none, all are told.
    pub(crate) tags: BTreeSet<u64>,
    pub(crate) targets: Vec<Target>,
}

/// What is to be killed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Target {
    Process(i32),
    Group(i32),
    /// All the processes with this tag.
    Command(u64),
    Everything,
}

/// One process, and its part in what is limited.
#[derive(Debug, Clone, Copy)]
pub(super) struct Share {
    pub(super) pid: i32,
    pub(super) group: i32,
    pub(super) tag: u64,
    /// When it started, in clock ticks.
    pub(super) started: u64,
    pub(super) amount: u64,
    /// How much of that it has taken since the last sample.
    pub(super) growth: u64,
}

/// Blames those that have just taken the most, and of those the newest, until the excess is made up.
/// `lasting` is for how long every sample has been past a limit.
pub(super) fn choose(
    limit: Limit,
    mut shares: Vec<Share>,
    excess: u64,
    lasting: Duration,
) -> Breach {
    shares.sort_by_key(|share| Reverse((share.growth, share.started, share.pid)));
    let mut breach = Breach { limit, tags: BTreeSet::new(), targets: Vec::new() };
    let mut freed = 0;
    for share in shares {
        if freed >= excess {
            break;
        }
        freed += share.amount;
        breach.tags.insert(share.tag);
        // A program that forks without end fills each gap at once.
        breach.targets.push(match lasting.as_secs() / PATIENCE.as_secs() {
            0 => Target::Process(share.pid),
            1 if share.group > 1 => Target::Group(share.group),
            _ => Target::Command(share.tag),
        });
    }
    breach.targets.sort_unstable();
    breach.targets.dedup();
    breach
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share(pid: i32, amount: u64, growth: u64) -> Share {
        Share { pid, group: 7, tag: pid as u64 / 10, started: pid as u64, amount, growth }
    }

    #[test]
    fn the_one_that_grew_is_blamed_and_not_the_largest() {
        let breach = choose(
            Limit::Memory,
            vec![share(10, 200, 1), share(20, 90, 60), share(30, 5, 0)],
            39,
            Duration::ZERO,
        );
        assert_eq!((breach.targets, breach.tags), (vec![Target::Process(20)], [2].into()));
    }

    #[test]
    fn the_newest_go_first_and_their_group_if_that_does_not_help() {
        let shares = Vec::from_iter((10..15).map(|pid| share(pid, 1, 0)));
        let targets = |lasting| choose(Limit::Processes, shares.clone(), 2, lasting).targets;
        assert_eq!(targets(Duration::ZERO), [Target::Process(13), Target::Process(14)]);
        assert_eq!(targets(PATIENCE), [Target::Group(7)]);
        assert_eq!(targets(2 * PATIENCE), [Target::Command(1)]);
    }
}
