//! Follows the modes that a program sets on the terminal, so that we can undo and redo them.

use std::collections::BTreeSet;

use anstyle_parse::{Params, Parser, Perform};

/// The private modes for the alternate screen.
const SCREENS: [u16; 3] = [47, 1047, 1049];
/// The private modes that change what the terminal sends: for cursor keys, the mouse, focus and pastes.
const REPORTS: [u16; 9] = [1, 1000, 1002, 1003, 1004, 1005, 1006, 1015, 2004];
/// The private mode that is on while the cursor shows.
const CURSOR: u16 = 25;
/// Terminals keep only a few sets of keyboard flags.
const MOST_KEYBOARDS: usize = 16;

#[derive(Default)]
pub(super) struct ModeTracker {
    parser: Parser,
    modes: Modes,
}

#[derive(Default)]
struct Modes {
    private: BTreeSet<u16>,
    hides_cursor: bool,
    has_keypad: bool,
    /// The stack of flags of kitty's keyboard protocol.
    keyboards: Vec<u16>,
    /// The level of xterm's `modifyOtherKeys`.
    other_keys: u16,
}

/// Which modes to switch.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    All,
    /// The program's screen stays, so that a question can be asked on top of it.
    Input,
}

impl ModeTracker {
    pub(super) fn observe(&mut self, output: &[u8]) {
        for byte in output {
            self.parser.advance(&mut self.modes, *byte);
        }
    }

    /// What to write to put the terminal as it was before the program.
    pub(super) fn undo(&self, scope: Scope) -> String {
        let modes = &self.modes;
        let mut text = "\x1b[<u".repeat(modes.keyboards.len());
        text.extend(modes.private_in(scope).map(|mode| format!("\x1b[?{mode}l")));
        text.extend(modes.hides_cursor.then_some("\x1b[?25h"));
        text.extend(modes.has_keypad.then_some("\x1b>"));
        text.extend((modes.other_keys > 0).then_some("\x1b[>4;0m"));
        text
    }

    /// What to write to put the terminal as the program wants it.
    pub(super) fn redo(&self, scope: Scope) -> String {
        let modes = &self.modes;
        let mut text: String =
            modes.private_in(scope).map(|mode| format!("\x1b[?{mode}h")).collect();
        text.extend(modes.keyboards.iter().map(|flags| format!("\x1b[>{flags}u")));
        text.extend(modes.hides_cursor.then_some("\x1b[?25l"));
        text.extend(modes.has_keypad.then_some("\x1b="));
        text.extend((modes.other_keys > 0).then(|| format!("\x1b[>4;{}m", modes.other_keys)));
        text
    }
}

impl Modes {
    fn private_in(&self, scope: Scope) -> impl Iterator<Item = &u16> {
        self.private.iter().filter(move |mode| scope == Scope::All || !SCREENS.contains(mode))
    }

    fn set_private(&mut self, mode: u16, is_on: bool) {
        if mode == CURSOR {
            self.hides_cursor = !is_on;
        } else if !is_on {
            self.private.remove(&mode);
        } else if SCREENS.contains(&mode) || REPORTS.contains(&mode) {
            self.private.insert(mode);
        }
    }
}

impl Perform for Modes {
    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], _ignore: bool, action: u8) {
        let mut numbers = params.iter().filter_map(|parts| parts.first().copied());
        match (intermediates, action) {
            (b"?", b'h' | b'l') => {
                for mode in numbers {
                    self.set_private(mode, action == b'h');
                }
            }
            (b">", b'u') if self.keyboards.len() < MOST_KEYBOARDS => {
                self.keyboards.push(numbers.next().unwrap_or(0));
            }
            (b"<", b'u') => {
                let popped = usize::from(numbers.next().unwrap_or(1).max(1));
                self.keyboards.truncate(self.keyboards.len().saturating_sub(popped));
            }
            (b">", b'm') if numbers.next() == Some(4) => {
                self.other_keys = numbers.next().unwrap_or(0)
            }
            _ => {}
        }
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], _ignore: bool, byte: u8) {
        match (intermediates, byte) {
            (b"", b'=' | b'>') => self.has_keypad = byte == b'=',
            (b"", b'c') => *self = Self::default(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PIECES: &[&str] = &[
        "\x1b[?1049h",
        "\x1b[?1049l",
        "\x1b[?1000;1006h",
        "\x1b[?25l",
        "\x1b[?25h",
        "\x1b=",
        "\x1b[>1u",
        "\x1b[<u",
        "\x1b[>4;2m",
        "\x1b[31m",
        "text",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(14), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn undoing_leaves_no_mode_and_redoing_brings_all_back(pieces in vec(select(PIECES), 0..12)) {
            let mut tracker = ModeTracker::default();
            tracker.observe(pieces.concat().as_bytes());
            let undo = tracker.undo(Scope::All);
            let redo = tracker.redo(Scope::All);
            let is_on_other_screen = pieces.iter().rfind(|piece| piece.contains("1049")) == Some(&PIECES[0]);
            prop_assert_eq!(undo.contains("1049l"), is_on_other_screen);
            tracker.observe(undo.as_bytes());
            prop_assert_eq!(tracker.redo(Scope::All), "");
            tracker.observe(redo.as_bytes());
            prop_assert_eq!(tracker.undo(Scope::All), undo);
        }
    }
}
