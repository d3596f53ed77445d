//! Searches the text of files.

use std::path::Path;
use std::sync::Arc;

use cofferdam_runtime::{Error, FileType, Metadata, Result, Sandbox};
use encoding_rs::UTF_8;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use regex::bytes::Regex;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{inside, is_binary, is_freely_read, show, workspace};
use crate::excerpt::Excerpt;
use crate::reply::{Answer, Failure, with_status};
use crate::tool::Tool;
use crate::toolbox::Context;

const LARGEST_FILE: u64 = 4 << 20;
const LARGEST_IGNORE_FILE: u64 = 64 << 10;
const MOST_ENTRIES: usize = 200_000;
const LONGEST_LINE: usize = 300;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SearchFiles {
    /// A regular expression, matched against each line. Start it with (?i) to ignore case.
    pattern: String,
    /// A directory or file: absolute, or relative to the workspace.
    #[serde(default = "workspace")]
    path: String,
    /// Only files that match this, such as *.rs or src/**/*.py.
    #[serde(default)]
    glob: String,
}

/// The `.gitignore` files above an entry, the nearest last.
type Ignores = Vec<Arc<Gitignore>>;

impl Tool for SearchFiles {
    const NAME: &'static str = "search_files";
    const DESCRIPTION: &'static str = "Finds lines in text files, as path:line:text. It passes over \
        links, .git, and what .gitignore files beneath the path exclude.";
    const IS_READ_ONLY: bool = true;

    async fn run(self, Context { sandbox, budget, .. }: Context<'_>) -> Answer {
        let pattern =
            Regex::new(&self.pattern).map_err(|error| Failure(format!("pattern: {error}")))?;
        let mut wanted = GitignoreBuilder::new(sandbox.workspace());
        let wanted = wanted.add_line(None, &self.glob).and_then(|builder| builder.build());
        let wanted = wanted.map_err(|error| Failure(format!("glob: {error}")))?;
        let root = sandbox.stat(inside(sandbox, &self.path)).await?;
        let root_path = root.path.clone();
        let mut pending = vec![(root, Ignores::new())];
        let mut shown = String::new();
        let mut unread = 0;
        let mut seen = 0;
        while let Some((entry, ignores)) = pending.pop() {
            let is_directory = entry.file_type == FileType::Directory;
            let is_root = entry.path == root_path;
            let is_wanted = entry.file_type == FileType::File
                && (wanted.is_empty() || wanted.matched(&entry.path, false).is_ignore());
            if !(is_root || is_directory || is_wanted) {
                continue;
            } else if !is_root && !is_freely_read(sandbox, &entry.path).await {
                unread += 1;
                continue;
            }
            let outcome = if is_directory {
                enter(sandbox, &entry.path, ignores).await.map(|entries| {
                    seen += entries.len();
                    pending.extend(entries.into_iter().rev());
                })
            } else {
                find(sandbox, &entry, &pattern, (&mut shown, budget)).await
            };
            match outcome {
                Err(Error::Io { .. } | Error::Denied(_)) if !is_root => unread += 1,
                other => other?,
            }
            if shown.len() > budget || seen > MOST_ENTRIES {
                return Ok(with_status(&shown, "stopped early; narrow the pattern, path or glob"));
            }
        }
        let shown = if shown.is_empty() { "No matches.".into() } else { shown };
        let status = format!("{unread} not searched: forbidden, unreadable or beyond 4 MiB");
        Ok(if unread == 0 { shown } else { with_status(&shown, &status) })
    }
}

async fn enter(
    sandbox: &dyn Sandbox,
    directory: &Path,
    mut ignores: Ignores,
) -> Result<Vec<(Metadata, Ignores)>> {
    let entries = sandbox.list(directory).await?;
    let rules = entries.iter().find(|entry| entry.path.ends_with(".gitignore"));
    if let Some(rules) = rules
        && is_freely_read(sandbox, &rules.path).await
        && let Ok(content) = sandbox.read_range(&rules.path, 0, LARGEST_IGNORE_FILE).await
    {
        let mut builder = GitignoreBuilder::new(directory);
        for line in UTF_8.decode_with_bom_removal(&content).0.lines() {
            // Like git, pass over a line that makes no sense.
            builder.add_line(None, line).ok();
        }
        ignores.extend(builder.build().map(Arc::new));
    }
    let is_ignored = |entry: &Metadata| {
        let is_directory = entry.file_type == FileType::Directory;
        let mut matches =
            ignores.iter().rev().map(|rules| rules.matched(&entry.path, is_directory));
        entry.path.ends_with(".git")
            || matches.find(|found| !found.is_none()).is_some_and(|found| found.is_ignore())
    };
    let kept = entries.into_iter().filter(|entry| !is_ignored(entry));
    Ok(kept.map(|entry| (entry, ignores.clone())).collect())
}

/// Adds the file's matches, until the budget is passed.
async fn find(
    sandbox: &dyn Sandbox,
    file: &Metadata,
    pattern: &Regex,
    (shown, budget): (&mut String, usize),
) -> Result<()> {
    if file.size > LARGEST_FILE {
        return Err(Error::io("search", &file.path, std::io::ErrorKind::FileTooLarge));
    }
    let content = sandbox.read_range(&file.path, 0, LARGEST_FILE).await?;
    if is_binary(&content) {
        return Ok(());
    }
    let (text, _) = UTF_8.decode_with_bom_removal(&content);
    for (index, line) in text.as_bytes().split_inclusive(|&byte| byte == b'\n').enumerate() {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        if shown.len() <= budget && pattern.is_match(line) {
            let text = Excerpt::of(&String::from_utf8_lossy(line), LONGEST_LINE).replace('\n', " ");
            shown.push_str(&format!("{}:{}:{text}\n", show(sandbox, &file.path), index + 1));
        }
    }
    Ok(())
}
