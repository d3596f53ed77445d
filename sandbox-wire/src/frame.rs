//! Framing: payload length (u32), stream (u32), kind (u8), payload. Little-endian.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The largest message. Linux accepts about 2 MiB of arguments and environment.
pub const MAX_MESSAGE: usize = 4 << 20;

/// The largest payload of a data frame.
pub const MAX_DATA: usize = 128 << 10;

const HEADER: usize = 9;
const MESSAGE: u8 = 0;
const SMALLEST_READ: usize = 4096;

/// What the bytes of a data frame are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// Standard input or output, or part of the file named by the last entry.
    Content = 1,
    /// Standard error.
    Stderr = 2,
    /// One encoded [`Entry`](crate::Entry).
    Entry = 3,
}

/// A frame, borrowed from its [`Decoder`].
#[derive(Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// The stream that it belongs to.
    pub stream: u32,
    /// What it carries.
    pub payload: Payload<'a>,
}

/// The body of a frame.
#[derive(Debug, PartialEq, Eq)]
pub enum Payload<'a> {
    /// An encoded request or event.
    Message(&'a [u8]),
    /// Bulk bytes, under flow control.
    Data(Lane, &'a [u8]),
}

/// A breach of the protocol.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    /// A frame is larger than its kind allows.
    #[error("a frame of {size} bytes is over the limit of {limit}")]
    Oversized {
        /// The payload's length.
        size: usize,
        /// The most that this kind of frame may hold.
        limit: usize,
    },
    /// The kind byte means nothing.
    #[error("a frame has the unknown kind {0}")]
    UnknownKind(u8),
    /// A message cannot be decoded.
    #[error("a message is malformed: {0}")]
    Malformed(String),
    /// The peer sent more than it was granted, or granted more than it received.
    #[error("a stream overran its flow-control window")]
    WindowOverrun,
}

/// Encodes a value without a frame around it.
pub fn encode(value: &impl Serialize) -> Result<Vec<u8>, WireError> {
    postcard::to_allocvec(value).map_err(|error| WireError::Malformed(error.to_string()))
}

/// Decodes a value that fills `bytes` exactly.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, WireError> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        Ok((_, rest)) => Err(WireError::Malformed(format!("{} bytes follow its end", rest.len()))),
        Err(error) => Err(WireError::Malformed(error.to_string())),
    }
}

/// Appends a message frame to `out`.
pub fn encode_message(
    out: &mut Vec<u8>,
    stream: u32,
    message: &impl Serialize,
) -> Result<(), WireError> {
    append(out, stream, MESSAGE, &encode(message)?)
}

/// Appends a data frame to `out`.
pub fn encode_data(
    out: &mut Vec<u8>,
    stream: u32,
    lane: Lane,
    data: &[u8],
) -> Result<(), WireError> {
    append(out, stream, lane as u8, data)
}

/// What precedes a data frame's payload, for sending that without a copy.
pub fn data_header(stream: u32, lane: Lane, length: usize) -> Result<[u8; HEADER], WireError> {
    header(stream, lane as u8, length)
}

fn header(stream: u32, kind: u8, length: usize) -> Result<[u8; HEADER], WireError> {
    check_size(kind, length)?;
    let [l0, l1, l2, l3] = (length as u32).to_le_bytes();
    let [s0, s1, s2, s3] = stream.to_le_bytes();
    Ok([l0, l1, l2, l3, s0, s1, s2, s3, kind])
}

fn append(out: &mut Vec<u8>, stream: u32, kind: u8, payload: &[u8]) -> Result<(), WireError> {
    let header = header(stream, kind, payload.len())?;
    out.reserve(HEADER + payload.len());
    out.extend_from_slice(&header);
    out.extend_from_slice(payload);
    Ok(())
}

fn check_size(kind: u8, size: usize) -> Result<(), WireError> {
    let limit = if kind == MESSAGE { MAX_MESSAGE } else { MAX_DATA };
    if size > limit { Err(WireError::Oversized { size, limit }) } else { Ok(()) }
}

/// Cuts a byte stream into frames. Its buffer starts small and grows only with the traffic.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// Bytes read so far.
    traffic: usize,
}

impl Decoder {
    /// An empty decoder.
    pub fn new() -> Self {
        Self::default()
    }

    /// Room to read into. Take every whole frame with [`next_frame`](Self::next_frame) first.
    pub fn space(&mut self) -> &mut [u8] {
        let was_full = self.end == self.buffer.len();
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        // New pages cost more than a few more reads, so a short burst gets none.
        let busy = was_full && self.buffer.len() < (4 * MAX_DATA).min(self.traffic / 16);
        if busy || self.end == self.buffer.len() {
            self.buffer.resize((self.buffer.len() * 2).max(SMALLEST_READ), 0);
        }
        &mut self.buffer[self.end..]
    }

    /// Records that `count` bytes were written to the start of [`space`](Self::space).
    pub fn filled(&mut self, count: usize) {
        self.end = (self.end + count).min(self.buffer.len());
        self.traffic = self.traffic.saturating_add(count);
    }

    /// The next whole frame. A bad header is refused before its payload is waited for.
    pub fn next_frame(&mut self) -> Result<Option<Frame<'_>>, WireError> {
        let pending = &self.buffer[self.start..self.end];
        let Some((&[l0, l1, l2, l3, s0, s1, s2, s3, kind], rest)) = pending.split_first_chunk()
        else {
            return Ok(None);
        };
        let lane = match kind {
            MESSAGE => None,
            1 => Some(Lane::Content),
            2 => Some(Lane::Stderr),
            3 => Some(Lane::Entry),
            other => return Err(WireError::UnknownKind(other)),
        };
        let size = u32::from_le_bytes([l0, l1, l2, l3]) as usize;
        check_size(kind, size)?;
        let Some(body) = rest.get(..size) else { return Ok(None) };
        self.start += HEADER + size;
        Ok(Some(Frame {
            stream: u32::from_le_bytes([s0, s1, s2, s3]),
            payload: lane.map_or(Payload::Message(body), |lane| Payload::Data(lane, body)),
        }))
    }
}

/// Encodes a plan as it precedes the frames: its length as a little-endian `u32`, and then its bytes.
/// A plan that cannot be encoded is sent as too long, which the guest refuses.
pub fn encode_plan(plan: &impl Serialize) -> Vec<u8> {
    let too_long = || u32::MAX.to_le_bytes().to_vec();
    let Ok(bytes) = encode(plan) else { return too_long() };
    let Ok(length) = u32::try_from(bytes.len()) else { return too_long() };
    [&length.to_le_bytes()[..], &bytes].concat()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{Entry, Event, Request};

    fn feed(bytes: &[u8], step: usize) -> Result<Vec<(u32, Vec<u8>)>, WireError> {
        let mut decoder = Decoder::new();
        let mut frames = Vec::new();
        let mut rest = bytes;
        while !rest.is_empty() {
            let space = decoder.space();
            let count = space.len().min(step).min(rest.len());
            space[..count].copy_from_slice(&rest[..count]);
            decoder.filled(count);
            rest = &rest[count..];
            while let Some(frame) = decoder.next_frame()? {
                let (Payload::Message(body) | Payload::Data(_, body)) = frame.payload;
                frames.push((frame.stream, body.to_vec()));
            }
        }
        Ok(frames)
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header_alone() {
        let header = [0xff, 0xff, 0xff, 0xff, 1, 0, 0, 0, MESSAGE];
        let expected = WireError::Oversized { size: u32::MAX as usize, limit: MAX_MESSAGE };
        assert_eq!(feed(&header, 9), Err(expected));
    }

    #[test]
    fn data_fits_up_to_its_limit_and_no_further() {
        let mut out = Vec::new();
        encode_data(&mut out, 1, Lane::Content, &vec![7; MAX_DATA]).unwrap();
        assert_eq!(feed(&out, usize::MAX).unwrap(), [(1, vec![7; MAX_DATA])]);
        assert!(encode_data(&mut out, 1, Lane::Content, &vec![7; MAX_DATA + 1]).is_err());
    }

    #[test]
    fn an_unknown_kind_and_trailing_bytes_are_refused() {
        assert_eq!(feed(&[0, 0, 0, 0, 1, 0, 0, 0, 9], 9), Err(WireError::UnknownKind(9)));
        let mut bytes = encode(&Event::Done).unwrap();
        bytes.push(0);
        assert!(matches!(decode::<Event>(&bytes), Err(WireError::Malformed(_))));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn frames_survive_any_split(
            frames in vec((any::<u32>(), vec(any::<u8>(), 0..6000)), 0..6),
            step in 1usize..9000,
        ) {
            let mut bytes = Vec::new();
            for (stream, body) in &frames {
                encode_data(&mut bytes, *stream, Lane::Content, body).unwrap();
            }
            prop_assert_eq!(feed(&bytes, step).unwrap(), frames);
        }

        #[test]
        fn noise_is_refused_or_decodes_to_something_stable(bytes in vec(0u8..12, 0..40)) {
            prop_assert_eq!(feed(&bytes, 1), feed(&bytes, usize::MAX));
            if let Ok(event) = decode::<Event>(&bytes) {
                prop_assert_eq!(decode(&encode(&event).unwrap()), Ok(event));
            }
            if let Ok(request) = decode::<Request>(&bytes) {
                prop_assert_eq!(decode(&encode(&request).unwrap()), Ok(request));
            }
            if let Ok(entry) = decode::<Entry>(&bytes) {
                prop_assert_eq!(decode(&encode(&entry).unwrap()), Ok(entry));
            }
        }
    }
}
