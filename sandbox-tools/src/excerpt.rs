//! Cuts output of any length down to its head and tail.

use encoding_rs::{Decoder, UTF_8};

/// Keeps at most `budget` bytes of text, and cuts only between characters.
pub(crate) struct Excerpt {
    budget: usize,
    head: String,
    tail: String,
    omitted: u64,
    decoder: Decoder,
}

impl Excerpt {
    pub(crate) fn new(budget: usize) -> Self {
        Self {
            budget,
            head: String::new(),
            tail: String::new(),
            omitted: 0,
            decoder: UTF_8.new_decoder_without_bom_handling(),
        }
    }

    pub(crate) fn of(text: &str, budget: usize) -> String {
        let mut excerpt = Self::new(budget);
        excerpt.push_text(text);
        excerpt.take()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.head.is_empty() && self.tail.is_empty()
    }

    pub(crate) fn push(&mut self, data: &[u8]) {
        self.decode(data, false);
    }

    /// Says that no more will come.
    pub(crate) fn close(&mut self) {
        self.decode(&[], true);
        self.decoder = UTF_8.new_decoder_without_bom_handling();
    }

    fn decode(&mut self, data: &[u8], is_last: bool) {
        let mut text = String::with_capacity(
            self.decoder.max_utf8_buffer_length(data.len()).unwrap_or_default(),
        );
        // The text has room for all of it, so the result says nothing new.
        let _ = self.decoder.decode_to_string(data, &mut text, is_last);
        self.push_text(&text);
    }

    /// Returns what has come since the last time.
    pub(crate) fn take(&mut self) -> String {
        self.trim();
        let head = std::mem::take(&mut self.head);
        let tail = std::mem::take(&mut self.tail);
        match std::mem::take(&mut self.omitted) {
            0 => head + &tail,
            omitted => format!("{head}\n[{omitted} bytes omitted]\n{tail}"),
        }
    }

    fn push_text(&mut self, text: &str) {
        let room = if self.tail.is_empty() { self.budget / 2 - self.head.len() } else { 0 };
        let first = start_of(text, room);
        self.head.push_str(first);
        self.tail.push_str(&text[first.len()..]);
        if self.tail.len() / 2 > self.budget {
            self.trim();
        }
    }

    fn trim(&mut self) {
        let excess = (self.head.len() + self.tail.len()).saturating_sub(self.budget);
        let cut = (excess..self.tail.len()).find(|&at| self.tail.is_char_boundary(at));
        let cut = cut.unwrap_or(self.tail.len());
        self.tail.drain(..cut);
        self.omitted += cut as u64;
    }
}

/// Returns as many whole characters as fit into this many bytes.
pub(crate) fn start_of(text: &str, most: usize) -> &str {
    (0..=most.min(text.len())).rev().find_map(|end| text.get(..end)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn in_pieces(bytes: &[u8], size: usize, budget: usize) -> String {
        let mut excerpt = Excerpt::new(budget);
        for piece in bytes.chunks(size) {
            excerpt.push(piece);
        }
        excerpt.close();
        excerpt.take()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_character_is_split_and_every_byte_is_counted(text in "[aé語🦀]{0,90}", size in 1usize..40, budget in 16usize..200) {
            let shown = in_pieces(text.as_bytes(), size, budget);
            if text.len() <= budget {
                prop_assert_eq!(shown, text);
            } else {
                let (head, rest) = shown.split_once("\n[").unwrap();
                let (omitted, tail) = rest.split_once(" bytes omitted]\n").unwrap();
                prop_assert!(text.starts_with(head) && text.ends_with(tail));
                prop_assert!((budget - 3..=budget).contains(&(head.len() + tail.len())));
                prop_assert_eq!(head.len() + omitted.parse::<usize>().unwrap() + tail.len(), text.len());
            }
        }

        #[test]
        fn broken_text_reads_the_same_in_any_pieces(bytes in vec(any::<u8>(), 0..60), size in 1usize..9) {
            prop_assert_eq!(in_pieces(&bytes, size, 1000), String::from_utf8_lossy(&bytes));
        }
    }
}
