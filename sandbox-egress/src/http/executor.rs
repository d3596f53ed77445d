//! Ties hyper's tasks to a connection, so that they end with it.

use std::sync::Arc;

use crate::link::Link;

/// Runs hyper's own tasks as the connection's.
#[derive(Clone)]
pub(super) struct Executor(pub(super) Arc<Link>);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, task: F) {
        self.0.spawn(task);
    }
}
