//! Searches the text of files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cofferdam_runtime::{Error, FileType, Metadata, Result, Sandbox};
use encoding_rs::UTF_8;
use futures_util::future::join_all;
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
/// One read at a time would mostly wait for the sandbox.
const AT_ONCE: usize = 24;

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

enum Item {
    Unvisited(Metadata, Ignores),
    /// A line of the answer, which waits for the files before its own.
    Match(String),
}

struct Search<'a> {
    sandbox: &'a dyn Sandbox,
    pattern: Regex,
    wanted: Gitignore,
    root: PathBuf,
    budget: usize,
}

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
        let search = Search { sandbox, pattern, wanted, root: root.path.clone(), budget };
        // The last item is the next to be shown.
        let mut pending = vec![Item::Unvisited(root, Ignores::new())];
        let mut shown = String::new();
        let mut unread = 0;
        let mut seen = 0;
        while !pending.is_empty() {
            let next = pending.split_off(pending.len().saturating_sub(AT_ONCE));
            for visited in join_all(next.into_iter().map(|item| search.visit(item))).await {
                let Some(items) = visited? else {
                    unread += 1;
                    continue;
                };
                seen += items.iter().filter(|item| matches!(item, Item::Unvisited(..))).count();
                pending.extend(items.into_iter().rev());
            }
            let is_next = |item: &mut Item| matches!(item, Item::Match(_));
            while shown.len() <= budget
                && let Some(Item::Match(line)) = pending.pop_if(is_next)
            {
                shown += &line;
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

impl Search<'_> {
    /// Returns what takes the item's place, or `None` if it cannot be read.
    async fn visit(&self, item: Item) -> Result<Option<Vec<Item>>> {
        let Item::Unvisited(entry, ignores) = item else { return Ok(Some(vec![item])) };
        let is_directory = entry.file_type == FileType::Directory;
        let is_root = entry.path == self.root;
        let is_wanted = entry.file_type == FileType::File
            && (self.wanted.is_empty() || self.wanted.matched(&entry.path, false).is_ignore());
        if !(is_root || is_directory || is_wanted) {
            return Ok(Some(Vec::new()));
        }
        if !is_root && !is_freely_read(self.sandbox, &entry.path).await {
            return Ok(None);
        }
        let items = if is_directory {
            enter(self.sandbox, &entry.path, ignores).await
        } else {
            self.find(&entry).await
        };
        match items {
            Err(Error::Io { .. } | Error::Denied(_)) if !is_root => Ok(None),
            other => other.map(Some),
        }
    }

    /// The file's matches, as far as they could be shown.
    async fn find(&self, file: &Metadata) -> Result<Vec<Item>> {
        if file.size > LARGEST_FILE {
            return Err(Error::io("search", &file.path, std::io::ErrorKind::FileTooLarge));
        }
        let content = self.sandbox.read_range(&file.path, 0, LARGEST_FILE).await?;
        let mut matches = Vec::new();
        if is_binary(&content) {
            return Ok(matches);
        }
        let mut length = 0;
        let (text, _) = UTF_8.decode_with_bom_removal(&content);
        for (index, line) in text.split_inclusive('\n').enumerate() {
            let line = line.strip_suffix('\n').unwrap_or(line);
            let line = line.strip_suffix('\r').unwrap_or(line);
            if length <= self.budget && self.pattern.is_match(line.as_bytes()) {
                let text = Excerpt::of(line, LONGEST_LINE).replace('\n', " ");
                let shown = format!("{}:{}:{text}\n", show(self.sandbox, &file.path), index + 1);
                length += shown.len();
                matches.push(Item::Match(shown));
            }
        }
        Ok(matches)
    }
}

async fn enter(sandbox: &dyn Sandbox, directory: &Path, mut ignores: Ignores) -> Result<Vec<Item>> {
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
    Ok(kept.map(|entry| Item::Unvisited(entry, ignores.clone())).collect())
}
