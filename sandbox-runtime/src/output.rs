//! Captured output, in bounded memory.

use std::collections::VecDeque;
use std::fmt;
use std::ops::{Deref, Range};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{ByteSize, Exit};

/// A finished command with its output. All methods of [`Exit`] are available on it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Output {
    pub(crate) exit: Exit,
    pub(crate) stdout: Captured,
    pub(crate) stderr: Captured,
}

impl Output {
    /// How it ended.
    pub fn exit(&self) -> &Exit {
        &self.exit
    }

    /// Standard output.
    pub fn stdout(&self) -> &Captured {
        &self.stdout
    }

    /// Standard error.
    pub fn stderr(&self) -> &Captured {
        &self.stderr
    }

    /// Whether the middle of either output was dropped.
    pub fn truncated(&self) -> bool {
        self.stdout.omitted > 0 || self.stderr.omitted > 0
    }
}

impl Deref for Output {
    type Target = Exit;

    fn deref(&self) -> &Exit {
        &self.exit
    }
}

/// One output of a command: all of it, or its head and tail.
///
/// As text and as bytes, it has a line that marks any gap. It serializes as `head`, `omitted` and `tail`,
/// and with no gap all of it is in `head`. In JSON, a part that is not UTF-8 is an array of bytes.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "CapturedParts", into = "CapturedParts")]
pub struct Captured {
    bytes: Vec<u8>,
    /// Where the line is that marks the gap.
    gap: Range<usize>,
    omitted: u64,
}

#[derive(Serialize, Deserialize)]
struct CapturedParts {
    head: Content,
    omitted: u64,
    tail: Content,
}

/// Bytes that are most often text.
struct Content(Vec<u8>);

impl Serialize for Content {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match str::from_utf8(&self.0) {
            Ok(text) if out.is_human_readable() => out.serialize_str(text),
            _ => out.serialize_bytes(&self.0),
        }
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        // `Bytes` takes text, bytes and arrays alike.
        bytes::Bytes::deserialize(input).map(|bytes| Self(bytes.into()))
    }
}

impl From<Captured> for CapturedParts {
    fn from(Captured { mut bytes, gap, omitted }: Captured) -> Self {
        let tail = bytes.split_off(gap.end);
        bytes.truncate(gap.start);
        Self { head: Content(bytes), omitted, tail: Content(tail) }
    }
}

impl From<CapturedParts> for Captured {
    fn from(CapturedParts { head, omitted, tail }: CapturedParts) -> Self {
        Self::join(head.0, omitted, tail.0)
    }
}

impl Captured {
    fn join(mut bytes: Vec<u8>, omitted: u64, tail: impl IntoIterator<Item = u8>) -> Self {
        if omitted == 0 {
            bytes.extend(tail);
            return Self { gap: bytes.len()..bytes.len(), bytes, omitted };
        }
        let start = bytes.len();
        bytes.extend(format!("\n[{omitted} bytes omitted]\n").bytes());
        let gap = start..bytes.len();
        bytes.extend(tail);
        Self { bytes, gap, omitted }
    }

    /// All of it, or else the head, a line such as `[9000 bytes omitted]`, and the tail.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// How many bytes were dropped between head and tail.
    pub fn omitted(&self) -> u64 {
        self.omitted
    }
}

impl fmt::Display for Captured {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&String::from_utf8_lossy(&self.bytes))
    }
}

impl fmt::Debug for Captured {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_string().fmt(formatter)
    }
}

pub(crate) struct Capture {
    limit: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total: u64,
}

impl Capture {
    pub(crate) fn new(limit: ByteSize) -> Self {
        let limit = limit.as_u64().try_into().unwrap_or(usize::MAX);
        Self { limit, head: Vec::new(), tail: VecDeque::new(), total: 0 }
    }

    pub(crate) fn push(&mut self, data: &[u8]) {
        self.total += data.len() as u64;
        let tail_limit = self.limit / 2;
        let (first, rest) =
            data.split_at(data.len().min(self.limit - tail_limit - self.head.len()));
        self.head.extend_from_slice(first);
        let rest = &rest[rest.len().saturating_sub(tail_limit)..];
        self.tail.drain(..(self.tail.len() + rest.len()).saturating_sub(tail_limit));
        self.tail.extend(rest);
    }

    pub(crate) fn finish(self) -> Captured {
        let omitted = self.total - (self.head.len() + self.tail.len()) as u64;
        Captured::join(self.head, omitted, self.tail)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn head_and_tail_do_not_depend_on_the_chunks(chunks in vec(vec(any::<u8>(), 0..30), 0..9), limit in 0usize..80) {
            let mut capture = Capture::new(ByteSize::bytes(limit as u64));
            for chunk in chunks.iter() { capture.push(chunk); }
            let captured = capture.finish();
            let mut all = chunks.concat();
            let omitted = all.len().saturating_sub(limit);
            if omitted > 0 {
                let mark = format!("\n[{omitted} bytes omitted]\n").into_bytes();
                all.splice(limit.div_ceil(2)..limit.div_ceil(2) + omitted, mark);
            }
            prop_assert_eq!((captured.bytes(), captured.omitted()), (&all[..], omitted as u64));
            let json = serde_json::to_string(&captured).unwrap();
            prop_assert_eq!(serde_json::from_str::<Captured>(&json).unwrap(), captured);
        }
    }
}
