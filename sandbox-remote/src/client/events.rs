//! The events of a served sandbox.

use cofferdam_runtime::{AuditRecord, Error, EventStream, Result};
use tokio::sync::mpsc;

use super::link::{Link, OpenCall};
use crate::protocol::Request;

pub(super) async fn subscribe(link: &Link) -> Result<EventStream> {
    let ((), mut call) = link.open(Request::Events).await?;
    // The server holds what has not been read, and says so when that is too much.
    let (sender, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        loop {
            let event = tokio::select! {
                event = next(&mut call) => event,
                () = sender.closed() => return,
            };
            let Some(event) = event.transpose() else { return };
            let is_last = event.is_err();
            if sender.send(event).await.is_err() || is_last {
                return;
            }
        }
    });
    Ok(EventStream::new(receiver))
}

async fn next(call: &mut OpenCall) -> Result<Option<AuditRecord>> {
    let json: Option<String> = call.next().await?;
    let record = json.as_deref().map(serde_json::from_str).transpose();
    record.map_err(Error::other)
}
