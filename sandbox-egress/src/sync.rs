//! Locking.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic in one connection's task must not stop the others, so a poisoned lock is used as it is.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
