//! The sandbox's end of a connection.

use cofferdam_runtime::async_trait;

/// What is known of the other end of a connection, beside its bytes.
#[async_trait]
pub trait Client: Send + Sync + 'static {
    /// Says whether the connection now waits for a person.
    fn set_waiting(&self, is_waiting: bool);

    /// Returns when the client can no longer be answered.
    async fn gone(&self);

    /// Ends the connection, once its stream has been dropped, and waits until that is done.
    async fn close(&self);
}
