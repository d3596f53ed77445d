//! Lets a test act between any two steps of an apply on its own thread.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

type Fault = (usize, Box<dyn FnOnce()>);

thread_local! {
    static REFUSES_RENAME_FLAGS: Cell<bool> = const { Cell::new(false) };
    /// How many points to pass, and what to do at the next.
    static FAULT: RefCell<Option<Fault>> = const { RefCell::new(None) };
}

pub(crate) fn refuses_rename_flags() -> bool {
    REFUSES_RENAME_FLAGS.get()
}

/// Makes renames behave as they do on NFS.
pub(super) fn refuse_rename_flags(refuse: bool) {
    REFUSES_RENAME_FLAGS.set(refuse);
}

pub(crate) fn reach_point() {
    match FAULT.take() {
        Some((0, act)) => act(),
        Some((left, act)) => FAULT.set(Some((left - 1, act))),
        None => {}
    }
}

/// Runs `work`, and calls `act` at its point of this number. Nothing if it has fewer points.
pub(super) fn acting_at<T>(
    point: usize,
    act: impl FnOnce() + 'static,
    work: impl FnOnce() -> T,
) -> Option<T> {
    FAULT.set(Some((point, Box::new(act))));
    let result = work();
    FAULT.take().is_none().then_some(result)
}

/// Cuts `work` off at a point. An apply clears nothing away as it unwinds, so this leaves what a kill
/// would. Returns false if it has fewer points.
pub(super) fn killed_at(point: usize, work: impl FnOnce()) -> bool {
    let kill = || resume_unwind(Box::new("killed"));
    acting_at(point, kill, || catch_unwind(AssertUnwindSafe(work))).is_some()
}
