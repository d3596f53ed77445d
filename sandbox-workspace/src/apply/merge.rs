//! Joins the user's edits and the sandbox's to one text, where they do not overlap.

use crate::patch::hunks::count_lines;

/// Larger files are not merged, since all three versions are held in memory.
pub(crate) const LARGEST_MERGED: u64 = 16 << 20;
/// The merge takes time in the square of this, and cannot be interrupted.
const MOST_CHANGED_LINES: u64 = 20_000;

/// The mode of a merged file. Returns `None` if both sides have set another.
pub(crate) fn merge_modes(base: u32, first: u32, second: u32) -> Option<u32> {
    match (first, second) {
        _ if first == base => Some(second),
        _ if second == base || second == first => Some(first),
        _ => None,
    }
}

/// Returns `None` if the edits overlap, or the file is not text.
pub(crate) fn merge(base: &[u8], host: &[u8], sandbox: &[u8]) -> Option<Vec<u8>> {
    if host == base || host == sandbox {
        return Some(sandbox.to_vec());
    }
    if sandbox == base {
        return Some(host.to_vec());
    }
    let is_binary = [base, host, sandbox].iter().any(|content| content.contains(&0));
    let is_too_different = |side: &[u8]| {
        let lines = count_lines(base, side);
        lines.added + lines.removed > MOST_CHANGED_LINES
    };
    if is_binary || is_too_different(host) || is_too_different(sandbox) {
        return None;
    }
    diffy::merge_bytes(base, host, sandbox).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn text(edited: &[(usize, &str)], ending: &str) -> Vec<u8> {
        let line = |number: usize| match edited.iter().find(|(at, _)| *at == number) {
            Some((_, word)) => format!("{word}{ending}"),
            None => format!("line {number}{ending}"),
        };
        (0..30).map(line).collect::<String>().into_bytes()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn edits_apart_are_both_kept_and_edits_of_one_line_conflict(
            host in 0..30usize,
            sandbox in 0..30usize,
            ending in "\r?\n",
        ) {
            let merged = merge(&text(&[], &ending), &text(&[(host, "host")], &ending), &text(&[(sandbox, "sandbox")], &ending));
            match host.abs_diff(sandbox) {
                0 => prop_assert_eq!(merged, None),
                1 => {}
                _ => prop_assert_eq!(merged, Some(text(&[(host, "host"), (sandbox, "sandbox")], &ending))),
            }
        }
    }
}
