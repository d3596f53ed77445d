//! Many calls over one byte stream.
//!
//! Each side first sends a line with its version. HTTP/2 then gives every call a stream of its own, with
//! flow control and cancellation. A stream carries messages in postcard's encoding, each after its length.

use std::future::poll_fn;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use cofferdam_runtime::{Error, Result};
use h2::{RecvStream, SendStream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Postcard goes by position, so this rises with any change to a message or to a type in one.
const VERSION: u32 = 11;
const GREETING: &str = "cofferdam remote ";
const LONGEST_GREETING: usize = 64;
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);

/// This leaves room for the largest file that `Sandbox::read` returns.
const LARGEST_MESSAGE: usize = 512 << 20;
const LENGTH_BYTES: usize = 4;

pub(crate) const MOST_CALLS: u32 = 4096;
/// How much of one call's data may be on its way. The connection's window holds that of every call,
/// so that calls whose reader has stalled cannot stall the others.
pub(crate) const CALL_WINDOW: u32 = 256 << 10;
pub(crate) const CONNECTION_WINDOW: u32 = MOST_CALLS * CALL_WINDOW;
pub(crate) const LARGEST_FRAME: u32 = 128 << 10;

/// The error for a connection that has ended.
pub(crate) fn lost(cause: impl std::fmt::Display) -> Error {
    Error::Ended(format!("the connection to the process that serves it is lost ({cause})"))
}

/// Exchanges versions.
pub(crate) async fn greet(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> Result<()> {
    let exchange = async {
        stream.write_all(format!("{GREETING}{VERSION}\n").as_bytes()).await?;
        stream.flush().await?;
        let mut line = Vec::new();
        while line.len() < LONGEST_GREETING && line.last() != Some(&b'\n') {
            line.push(stream.read_u8().await?);
        }
        std::io::Result::Ok(line)
    };
    let line = tokio::time::timeout(GREETING_TIMEOUT, exchange).await;
    let line = line.map_err(|_| lost("it has not answered for 30 seconds"))?.map_err(lost)?;
    let line = String::from_utf8_lossy(&line);
    match line.trim_end().strip_prefix(GREETING).map(str::parse) {
        Some(Ok(VERSION)) => Ok(()),
        Some(Ok(other)) => Err(Error::Unavailable {
            reason: format!("the other side speaks version {other} of the protocol, and this one {VERSION}"),
            fix: "use the same release of cofferdam on both, or stop the sandbox and start it again".into(),
        }),
        _ => Err(Error::Unavailable {
            reason: "the other side does not speak cofferdam's protocol".into(),
            fix: "check that the stream leads to a served sandbox, and that nothing else writes to it".into(),
        }),
    }
}

/// The sending half of a call.
pub(crate) struct Sender(pub(crate) SendStream<Bytes>);

impl Sender {
    /// Waits while the other side is slow to read. If the future is dropped, the call must be too.
    pub(crate) async fn send(&mut self, message: impl Serialize) -> Result<()> {
        let mut rest = encode(&message)?;
        drop(message);
        while !rest.is_empty() {
            self.0.reserve_capacity(rest.len());
            let room = match self.0.capacity() {
                0 => poll_fn(|context| self.0.poll_capacity(context)).await,
                room => Some(Ok(room)),
            };
            let room = room.ok_or_else(|| lost("the call has ended"))?.map_err(lost)?;
            self.0.send_data(rest.split_to(room.min(rest.len())), false).map_err(lost)?;
        }
        Ok(())
    }
}

/// The receiving half of a call.
pub(crate) struct Receiver {
    stream: RecvStream,
    buffer: BytesMut,
}

impl Receiver {
    pub(crate) fn new(stream: RecvStream) -> Self {
        Self { stream, buffer: BytesMut::new() }
    }

    /// Nothing is lost if the future is dropped.
    pub(crate) async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            if let Some(message) = decode(&mut self.buffer)? {
                return Ok(message);
            }
            let data = self
                .stream
                .data()
                .await
                .ok_or_else(|| lost("the call has ended"))?
                .map_err(lost)?;
            self.stream.flow_control().release_capacity(data.len()).map_err(lost)?;
            self.buffer.extend_from_slice(&data);
        }
    }

    /// Returns when the other side has dropped the call, or has gone.
    pub(crate) async fn closed(&mut self) {
        while let Some(Ok(_)) = self.stream.data().await {}
    }
}

fn too_large() -> Error {
    Error::invalid(
        "request",
        "a message exceeds 512 MiB; pass large content to a command in pieces",
    )
}

fn encode(message: &impl Serialize) -> Result<Bytes> {
    let encoded = postcard::to_extend(message, vec![0; LENGTH_BYTES]);
    let mut encoded = encoded.map_err(|error| Error::invalid("request", error.to_string()))?;
    let length = encoded.len() - LENGTH_BYTES;
    if length > LARGEST_MESSAGE {
        return Err(too_large());
    }
    encoded[..LENGTH_BYTES].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(encoded.into())
}

/// Takes a message off the buffer, if all of one is there.
pub(crate) fn decode<T: DeserializeOwned>(buffer: &mut BytesMut) -> Result<Option<T>> {
    let Some(length) = buffer.first_chunk().map(|bytes| u32::from_le_bytes(*bytes) as usize) else {
        return Ok(None);
    };
    if length > LARGEST_MESSAGE {
        return Err(too_large());
    }
    if buffer.len() < LENGTH_BYTES + length {
        return Ok(None);
    }
    buffer.advance(LENGTH_BYTES);
    let message = postcard::from_bytes(&buffer.split_to(length));
    message.map(Some).map_err(|error| Error::invalid("message", error.to_string()))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::protocol::Call;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(14), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn messages_come_back_however_the_bytes_are_cut(messages in vec(".*", 0..5), step in 1usize..9) {
            let bytes: Vec<u8> = messages.iter().flat_map(|message| encode(message).unwrap()).collect();
            let mut buffer = BytesMut::new();
            let mut decoded: Vec<String> = Vec::new();
            for piece in bytes.chunks(step) {
                buffer.extend_from_slice(piece);
                decoded.extend(std::iter::from_fn(|| decode(&mut buffer).unwrap()));
            }
            prop_assert_eq!(decoded, messages);
        }

        #[test]
        fn any_bytes_are_a_call_or_an_error(body in vec(0u8..40, 0..60)) {
            let mut buffer = BytesMut::from(&(body.len() as u32).to_le_bytes()[..]);
            buffer.extend_from_slice(&body);
            prop_assert!(!matches!(decode::<Call>(&mut buffer), Ok(None)));
            prop_assert!(buffer.is_empty());
        }
    }
}
