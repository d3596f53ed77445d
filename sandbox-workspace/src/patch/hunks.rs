//! The differing lines of two texts, in the unified format.

use std::io::{self, Write};
use std::ops::Range;

use cofferdam_runtime::LineCounts;
use imara_diff::{Algorithm, Diff, Hunk, InternedInput, Token};

const CONTEXT: u32 = 3;

/// The histogram algorithm reads better, but takes quadratic time when many lines have changed.
fn diff(input: &InternedInput<&[u8]>) -> Diff {
    const MOST_LINES_FOR_HISTOGRAM: usize = 5000;
    let is_short = input.before.len().max(input.after.len()) <= MOST_LINES_FOR_HISTOGRAM;
    Diff::compute(if is_short { Algorithm::Histogram } else { Algorithm::Myers }, input)
}

pub(crate) fn count_lines(old: &[u8], new: &[u8]) -> LineCounts {
    let diff = diff(&InternedInput::new(old, new));
    LineCounts::new(diff.count_additions().into(), diff.count_removals().into())
}

pub(super) fn write(out: &mut impl Write, old: &[u8], new: &[u8]) -> io::Result<()> {
    let input = InternedInput::new(old, new);
    let mut diff = diff(&input);
    diff.postprocess_lines(&input);
    let edits: Vec<Hunk> = diff.hunks().collect();
    let share_context =
        |first: &Hunk, second: &Hunk| second.before.start - first.before.end <= 2 * CONTEXT;
    edits.chunk_by(share_context).try_for_each(|group| write_hunk(out, &input, group))
}

fn write_hunk(
    out: &mut impl Write,
    input: &InternedInput<&[u8]>,
    edits: &[Hunk],
) -> io::Result<()> {
    let Some((first, last)) = edits.first().zip(edits.last()) else { return Ok(()) };
    let lead = first.before.start.min(CONTEXT);
    let trail = (input.before.len() as u32 - last.before.end).min(CONTEXT);
    let span = |start: u32, end: u32| {
        let count = (end + trail) - (start - lead);
        format!("{},{count}", start - lead + u32::from(count > 0))
    };
    let before = span(first.before.start, last.before.end);
    let after = span(first.after.start, last.after.end);
    writeln!(out, "@@ -{before} +{after} @@")?;

    let mut write_lines = |mark: &[u8], tokens: &[Token], range: Range<u32>| -> io::Result<()> {
        for &token in &tokens[range.start as usize..range.end as usize] {
            let line: &[u8] = input.interner[token];
            out.write_all(mark)?;
            out.write_all(line)?;
            if !line.ends_with(b"\n") {
                out.write_all(b"\n\\ No newline at end of file\n")?;
            }
        }
        Ok(())
    };
    let mut shown = first.before.start - lead;
    for edit in edits {
        write_lines(b" ", &input.before, shown..edit.before.start)?;
        write_lines(b"-", &input.before, edit.before.clone())?;
        write_lines(b"+", &input.after, edit.after.clone())?;
        shown = edit.before.end;
    }
    write_lines(b" ", &input.before, shown..shown + trail)
}
