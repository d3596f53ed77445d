//! The framing of git's protocol: each line follows its length, in four hexadecimal digits.

use std::io::{self, Read};

/// It ends a list of lines.
pub(super) const FLUSH: &str = "0000";
const HEADING: usize = 4;
/// A line may have 65,520 bytes, and a character four.
const MOST_CHARACTERS: usize = 16_000;
/// No repository has more refs, or wants more at once.
const MOST_LINES: usize = 1_000_000;
const LARGEST_LIST: usize = 128 << 20;

/// What does not fit into a line is left off.
pub(super) fn line(text: &str) -> String {
    let text: String = text.chars().take(MOST_CHARACTERS).collect();
    format!("{:04x}{text}\n", HEADING + text.len() + 1)
}

/// Reads the lines before the next flush, each without its line break, and no byte more.
pub(super) fn read_list(input: &mut impl Read) -> io::Result<Vec<String>> {
    let malformed = || io::Error::other("it is not in git's protocol");
    let mut lines = Vec::new();
    let mut size = 0;
    while lines.len() < MOST_LINES && size < LARGEST_LIST {
        let mut heading = [0; HEADING];
        input.read_exact(&mut heading)?;
        let mut length = [0; 2];
        hex::decode_to_slice(heading, &mut length).map_err(|_| malformed())?;
        let length = match u16::from_be_bytes(length) {
            0 => return Ok(lines),
            length => usize::from(length).checked_sub(HEADING).ok_or_else(malformed)?,
        };
        let mut line = vec![0; length];
        input.read_exact(&mut line)?;
        size += length;
        lines.push(String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(&line)).into());
    }
    Err(io::Error::other("it has over a million lines or 128 MiB"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_list_is_read_whole_or_not_at_all(lines in prop::collection::vec(".*", 0..5), cut in 1..5usize) {
            let list = lines.iter().map(|text| line(text)).collect::<String>() + FLUSH;
            let followed = format!("{list}PACK");
            let mut input = followed.as_bytes();
            prop_assert_eq!(read_list(&mut input).unwrap(), lines);
            prop_assert_eq!(input, b"PACK");
            prop_assert!(read_list(&mut &list.as_bytes()[..list.len() - cut]).is_err());
        }
    }
}
