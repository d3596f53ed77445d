//! Shows what has changed in the workspace.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cofferdam_runtime::text::{count, first_few};
use cofferdam_runtime::{ApplyOptions, Change, Changes, Error, Result, Sandbox};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use crate::excerpt::Excerpt;
use crate::files::inside;
use crate::reply::{Answer, Failure, fail};
use crate::tool::Tool;
use crate::toolbox::Context;

const LONGEST_LINE: u64 = 256 << 10;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ShowChanges {
    /// Whether to show a diff, and not just the names.
    #[serde(default)]
    diff: bool,
    /// Only this file or directory, even if git ignores it.
    path: Option<String>,
}

impl Tool for ShowChanges {
    const NAME: &'static str = "show_changes";
    const DESCRIPTION: &'static str =
        "Lists the workspace's files that were added (A), modified (M) or deleted (D) so far.";
    const IS_READ_ONLY: bool = true;

    async fn run(self, Context { sandbox, budget, .. }: Context<'_>) -> Answer {
        let within = &*within_workspace(sandbox, self.path.as_deref())?;
        let mut listed = sandbox.changed_files().await?;
        listed.retain(|change| change.path.starts_with(within));
        // A path that holds nothing but ignored files was named in order to see them.
        let shows_ignored =
            within != Path::new("") && listed.iter().all(|change| change.is_ignored);
        let (folded, listed): (Vec<_>, Vec<_>) =
            listed.into_iter().partition(|change| change.is_ignored && !shows_ignored);

        let mut shown = Excerpt::new(budget);
        if self.diff && !listed.is_empty() {
            let options = ApplyOptions::new().only([within]).include_ignored(shows_ignored);
            let collecting =
                if shows_ignored { sandbox.changes() } else { sandbox.changes_without_ignored() };
            read_patch(&collecting.await?, &options, &mut shown).await?;
        } else {
            for change in listed {
                let note = change.withheld.map(|why| format!(" (will not be kept: {why})"));
                shown.push(format!("{change}{}\n", note.unwrap_or_default()).as_bytes());
            }
        }
        if !folded.is_empty() {
            shown.push(summary_of_ignored(&folded).as_bytes());
        }
        Ok(if shown.is_empty() { "No changes.".into() } else { shown.take() })
    }
}

/// A path relative to the workspace. With none, it is the workspace itself.
pub(crate) fn within_workspace(
    sandbox: &dyn Sandbox,
    path: Option<&str>,
) -> Result<PathBuf, Failure> {
    let whole = sandbox.workspace().join(inside(sandbox, path.unwrap_or(".")));
    let within = whole.strip_prefix(sandbox.workspace());
    within.map(Path::to_owned).or_else(|_| fail("That path is outside the workspace."))
}

fn summary_of_ignored(ignored: &[Change]) -> String {
    let tops: BTreeSet<_> = ignored.iter().filter_map(|change| change.path.iter().next()).collect();
    let tops = first_few(&Vec::from_iter(tops));
    let files = count(ignored.len(), "file");
    format!("[{files} that git ignores, in {tops}; give a path to see them]\n")
}

/// The patch goes through a file, because the sandbox decides how large it is.
pub(crate) async fn read_patch(
    changes: &Changes,
    options: &ApplyOptions,
    shown: &mut Excerpt,
) -> Result<()> {
    let failed = |error| Error::io("keep the patch in", std::env::temp_dir(), error);
    let place = tempfile::NamedTempFile::with_prefix("patch-").map_err(failed)?;
    changes.select(options).save_patch(place.path()).await?;
    let mut file = BufReader::new(tokio::fs::File::open(place.path()).await.map_err(failed)?);
    let mut line = Vec::new();
    let mut is_in_binary = false;
    while (&mut file).take(LONGEST_LINE).read_until(b'\n', &mut line).await.map_err(failed)? > 0 {
        is_in_binary &= !line.starts_with(b"diff --git ");
        if line == b"GIT binary patch\n" {
            shown.push(b"[a binary file]\n");
            is_in_binary = true;
        } else if !is_in_binary {
            shown.push(&line);
        }
        line.clear();
    }
    Ok(())
}
