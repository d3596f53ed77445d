//! Keeps from a terminal the sequences that reach beyond its screen. No I/O.

const ESCAPE: u8 = 0x1b;
const BELL: u8 = 0x07;
const SHIFT_OUT: u8 = 0x0e;
/// These two cancel a sequence.
const CANCELS: [u8; 2] = [0x18, 0x1a];
/// The longest string that can pass. Only a picture comes near it.
const LONGEST_STRING: usize = 4 << 20;

/// Takes out of a sandbox's output what would write the clipboard, read a file, change the colours, or go
/// through a multiplexer. Text, colours of text, moves of the cursor, titles, links and sixel pictures pass.
///
/// Use one filter for all that goes to one terminal.
#[derive(Debug, Default)]
pub struct TerminalFilter {
    state: State,
    last_passed: u8,
    has_passed_controls: bool,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Text,
    /// An escape is held back until it is known what it starts.
    Escape,
    /// A string is held back until it is whole. The byte that began it comes first.
    String(Vec<u8>),
}

impl TerminalFilter {
    /// Undoes what could disguise or scroll away the next message: a half-sent sequence, margins, attributes,
    /// character sets, modes, and text below the cursor.
    pub const RESET: &str =
        "\x18\x1b7\x1b[r\x1b[?69l\x1b8\x1b[0m\x1b(B\x0f\x1b[4l\x1b[?7h\x1b[?25h\x1b[?2026l\x1b[J";

    /// A filter that has seen nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the next piece of output, and returns what the terminal may have.
    pub fn pass(&mut self, output: &[u8]) -> Vec<u8> {
        let mut passed = Vec::with_capacity(output.len());
        for &byte in output {
            self.state = match (std::mem::take(&mut self.state), byte) {
                (State::String(string), BELL | ESCAPE) => {
                    self.end_string(&string, byte, &mut passed)
                }
                (State::Escape | State::String(_), _) if CANCELS.contains(&byte) => State::Text,
                (State::String(mut string), _) => {
                    if string.len() <= LONGEST_STRING {
                        string.push(byte);
                    }
                    State::String(string)
                }
                (_, ESCAPE) => State::Escape,
                (State::Escape, b']' | b'P' | b'X' | b'^' | b'_') => State::String(vec![byte]),
                // A string that has passed has had its end already.
                (State::Escape, b'\\') => State::Text,
                (State::Escape, b' '..=b'~') => {
                    self.send(&[ESCAPE, byte], &mut passed);
                    State::Text
                }
                // A terminal goes on waiting after such a byte, too.
                (State::Escape, _) => State::Escape,
                (State::Text, _) => {
                    let byte = if is_wide_control(&[self.last_passed, byte]) { 0xbf } else { byte };
                    self.send(&[byte], &mut passed);
                    State::Text
                }
            };
        }
        passed
    }

    /// Whether anything has passed that makes a [`RESET`](Self::RESET) due.
    pub fn needs_reset(&self) -> bool {
        self.has_passed_controls
    }

    fn end_string(&mut self, string: &[u8], end: u8, passed: &mut Vec<u8>) -> State {
        if is_harmless(string) {
            let end: &[u8] = if end == BELL && string[0] == b']' { &[BELL] } else { b"\x1b\\" };
            self.send(&[&[ESCAPE], string, end].concat(), passed);
        }
        if end == ESCAPE { State::Escape } else { State::Text }
    }

    fn send(&mut self, bytes: &[u8], passed: &mut Vec<u8>) {
        self.has_passed_controls |= matches!(bytes[0], ESCAPE | SHIFT_OUT);
        self.last_passed = bytes[bytes.len() - 1];
        passed.extend_from_slice(bytes);
    }
}

/// UTF-8 has a second spelling for each control that starts or ends a string.
fn is_wide_control(pair: &[u8]) -> bool {
    matches!(pair, [0xc2, 0x80..=0x9f])
}

fn is_harmless(string: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(&string[1..]) else { return false };
    if string.len() > LONGEST_STRING || string.windows(2).any(is_wide_control) {
        return false;
    }
    match string[0] {
        b']' => is_harmless_command(text),
        // These are a question about a setting or a capability, and a picture.
        b'P' => text
            .trim_start_matches(|it: char| it.is_ascii_digit() || ";$+".contains(it))
            .starts_with('q'),
        _ => false,
    }
}

fn is_harmless_command(text: &str) -> bool {
    let (number, rest) = text.split_once(';').unwrap_or((text, ""));
    match number {
        // Titles, links, marks of a prompt, notifications, and resets of colours.
        "0" | "1" | "2" | "8" | "133" | "99" | "104" | "110" | "111" | "112" => true,
        "777" => rest.starts_with("notify;"),
        // With a number, this is another command, of which only the one for progress is harmless.
        "9" => rest.starts_with("4;") || !rest.starts_with(|first: char| first.is_ascii_digit()),
        // A colour may be asked for, and not set.
        "4" => rest.split(';').skip(1).step_by(2).all(|colour| colour == "?"),
        "10" | "11" | "12" => rest == "?",
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn filtered(text: &str) -> String {
        String::from_utf8(TerminalFilter::new().pass(text.as_bytes())).unwrap()
    }

    #[test]
    fn what_stays_on_the_screen_passes_unchanged() {
        for text in [
            "é\r\n\x1b[1;31mred\x1b[0m\x1b7",
            "\x1b]0;title\x07",
            "\x1b]8;;http://a\x1b\\b",
            "\x1b]11;?\x07",
            "\x1bP0;0q#0~\x1b\\",
        ] {
            assert_eq!(filtered(text), text);
        }
    }

    #[test]
    fn what_reaches_further_is_taken_out() {
        for text in [
            "\x1b]52;c;eA==\x07",
            "\x1b]052;c;eA==\x1b\\",
            "\x1b\n]52;c;eA==\x07",
            "\x1b]10;#000\x07",
            "\x1bPtmux;\x1b\x1b]52;c;eA==\x07\x1b\\",
            "\x1b_Gt=f;eA==\x1b\\",
            "\x1b]0;a\u{9c}\u{9d}52;c;eA==\x07",
        ] {
            assert_eq!(filtered(&format!("a{text}b")), "ab", "{text:?}");
        }
        assert_eq!(filtered("\u{9d}52"), "¿52");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_mix_of_pieces_spells_a_write_to_the_clipboard(
            pieces in prop::collection::vec(prop::sample::select(&["\x1b", "]", "52;", "0;", "\x07", "\\", "\x18", "P", "\n"][..]), 0..30),
        ) {
            let mut filter = TerminalFilter::new();
            let passed: Vec<u8> = pieces.iter().flat_map(|piece| filter.pass(piece.as_bytes())).collect();
            prop_assert_eq!(&passed, &filtered(&pieces.concat()).into_bytes());
            prop_assert!(!passed.windows(4).any(|part| part == b"\x1b]52"));
        }
    }
}
