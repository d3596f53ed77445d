//! The library's integration tests.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used, reason = "these are tests")]

#[macro_use]
mod variant;

mod approvers;
mod audit;
mod bubblewrap;
mod capacity;
mod docker;
mod embedding;
mod end_to_end;
mod frozen;
mod gate;
mod hostile_guest;
mod images;
mod interpreter;
mod kit;
mod kubernetes;
mod landlock;
mod load;
mod mock;
mod network;
mod pool;
mod process;
mod remote;
mod reused_ids;
mod servers;
mod spare;
mod stored;
mod support;
mod tools;
mod vm;
mod work;

mod conformance {
    use cofferdam::{ProcessBackend, conformance_tests};

    conformance_tests!(ProcessBackend::new());

    /// As on a host that has neither cgroups nor overlays to offer.
    mod fallbacks {
        fn run(case: &'static str) {
            let backend = cofferdam::ProcessBackend::new().cgroups(false).copy_workspace(true);
            cofferdam::conformance::__run(backend, case);
        }

        cases_that_depend_on_it!($ run; limits, workspace, frozen, changes, work, snapshots);
    }
}
