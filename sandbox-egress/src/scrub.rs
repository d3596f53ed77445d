//! Takes secrets out of a stream, wherever its pieces happen to end. No I/O.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use memchr::memmem::Finder;
use parking_lot::Mutex;

/// Replacing a shorter one would mangle ordinary text, and so give the secret away.
const SHORTEST_SECRET: usize = 4;
/// A stream that pauses may be waiting for an answer, so a start of up to this length is let go.
const HARMLESS: usize = 7;

struct Needle {
    secret: Finder<'static>,
    replacement: Vec<u8>,
    /// The lease that it is a form of.
    lease: u64,
}

/// Every form of every secret that is out.
#[derive(Clone, Default)]
pub(crate) struct Secrets(Arc<Mutex<Arc<Vec<Arc<Needle>>>>>);

impl Secrets {
    pub(crate) fn add(&self, lease: u64, secret: &str, replacement: &str) {
        let mut needles = self.0.lock();
        let needles = Arc::make_mut(&mut needles);
        if secret.len() >= SHORTEST_SECRET
            && !needles
                .iter()
                .any(|it| it.lease == lease && it.secret.needle() == secret.as_bytes())
        {
            needles.push(Arc::new(Needle {
                secret: Finder::new(secret).into_owned(),
                replacement: replacement.into(),
                lease,
            }));
        }
    }

    pub(crate) fn forget(&self, lease: u64) {
        Arc::make_mut(&mut self.0.lock()).retain(|needle| needle.lease != lease);
    }

    pub(crate) fn scrubber(&self) -> Scrubber {
        Scrubber { secrets: self.clone(), held: Vec::new(), released: 0, keeps_length: false }
    }
}

/// Replaces secrets in one stream. It holds back only what may be the start of one.
#[derive(Clone)]
pub struct Scrubber {
    secrets: Secrets,
    held: Vec<u8>,
    /// How many of the held bytes have been let go already.
    released: usize,
    keeps_length: bool,
}

impl Scrubber {
    /// How long a stream may pause before [`release`](Self::release) is due.
    pub const PAUSE: Duration = Duration::from_millis(200);

    /// Has each replacement cut or padded to fit, for a format that counts its bytes.
    pub(crate) fn keeping_length(self, keeps_length: bool) -> Self {
        Self { keeps_length, ..self }
    }

    /// Takes the next piece, and returns what can be passed on.
    pub fn push(&mut self, piece: Bytes) -> Bytes {
        let needles = self.secrets.0.lock().clone();
        let text: Bytes =
            if self.held.is_empty() { piece } else { [&self.held, &piece[..]].concat().into() };
        let mut out = Vec::new();
        let mut copied = self.released;
        let mut searched = 0;
        let mut found: Vec<_> = needles.iter().map(|needle| needle.secret.find(&text)).collect();
        // The earliest, and of those the longest.
        let rank =
            |(at, needle): &(usize, &Arc<Needle>)| (*at, usize::MAX - needle.secret.needle().len());
        while let Some((at, needle)) = found
            .iter()
            .zip(&*needles)
            .filter_map(|(at, needle)| Some(((*at)?, needle)))
            .min_by_key(rank)
        {
            out.extend(&text[copied.min(at)..at]);
            searched = at + needle.secret.needle().len();
            let start = out.len();
            out.extend(&needle.replacement);
            if self.keeps_length {
                out.resize(start + searched.saturating_sub(copied.max(at)), b'*');
            }
            copied = copied.max(searched);
            for (at, needle) in
                found.iter_mut().zip(&*needles).filter(|(at, _)| at.is_some_and(|at| at < searched))
            {
                *at = needle.secret.find(&text[searched..]).map(|offset| searched + offset);
            }
        }
        let unfinished =
            needles.iter().map(|needle| unfinished(&text[searched..], needle.secret.needle()));
        let hold_from = text.len() - unfinished.max().unwrap_or(0);
        self.held = text[hold_from..].into();
        self.released = copied.saturating_sub(hold_from);
        let rest = text.slice(copied.min(hold_from)..hold_from);
        if out.is_empty() { rest } else { [&out, &rest[..]].concat().into() }
    }

    /// Whether [`release`](Self::release) would return anything.
    pub fn can_release(&self) -> bool {
        (self.released + 1..=HARMLESS).contains(&self.held.len())
    }

    /// Lets a few held bytes go. If they do turn out to start a secret, the rest is still replaced.
    pub fn release(&mut self) -> Bytes {
        let end = if self.can_release() { self.held.len() } else { self.released };
        Bytes::copy_from_slice(&self.held[std::mem::replace(&mut self.released, end)..end])
    }

    /// Returns what is held, at the end of the stream.
    pub fn finish(&mut self) -> Bytes {
        Bytes::from(std::mem::take(&mut self.held)).split_off(std::mem::take(&mut self.released))
    }

    pub(crate) fn whole(&mut self, text: Bytes) -> Bytes {
        match (self.push(text), self.finish()) {
            (all, rest) if rest.is_empty() => all,
            (most, rest) => [most, rest].concat().into(),
        }
    }
}

/// The length of the longest end of the text that starts the secret.
fn unfinished(text: &[u8], secret: &[u8]) -> usize {
    let tail = &text[text.len().saturating_sub(secret.len() - 1)..];
    let start = memchr::memchr_iter(secret[0], tail).find(|&at| secret.starts_with(&tail[at..]));
    start.map_or(0, |at| tail.len() - at)
}

cofferdam_runtime::debug_shows!(Scrubber);

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SECRET: &str = "ababcababcd";

    fn scrub(pieces: &[String], pauses: bool, keeps_length: bool) -> String {
        let secrets = Secrets::default();
        secrets.add(1, SECRET, "<>");
        let mut scrubber = secrets.scrubber().keeping_length(keeps_length);
        let mut out = Vec::new();
        for piece in pieces {
            out.extend(scrubber.push(piece.clone().into()));
            out.extend(if pauses { scrubber.release() } else { Bytes::new() });
        }
        out.extend(scrubber.finish());
        String::from_utf8(out).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 3000, ..ProptestConfig::default() })]

        #[test]
        fn where_a_stream_is_cut_makes_no_difference(pieces in vec("(ab|c|ababc|ababcd|x){0,4}", 0..8)) {
            let text = pieces.concat();
            prop_assert_eq!(scrub(&pieces, false, false), text.replace(SECRET, "<>"));
            let paused = scrub(&pieces, true, true);
            prop_assert!(!paused.contains(SECRET));
            prop_assert_eq!((paused.len(), paused == text), (text.len(), !text.contains(SECRET)));
        }
    }
}
