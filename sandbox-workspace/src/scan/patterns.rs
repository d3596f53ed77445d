//! The patterns with which a caller hides and reveals files.

use cofferdam_runtime::{Error, Result};
use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

/// The caller's own patterns, which overrule our guesses either way.
#[derive(Default)]
pub(crate) struct Patterns(Option<Gitignore>);

impl Patterns {
    pub(crate) fn new(lines: &[String]) -> Result<Self> {
        if lines.is_empty() {
            return Ok(Self(None));
        }
        let bad = |error: ignore::Error| Error::invalid("pattern", error.to_string());
        let mut builder = GitignoreBuilder::new("");
        builder.allow_unclosed_class(false);
        for line in lines {
            builder.add_line(None, line).map_err(bad)?;
        }
        Ok(Self(Some(builder.build().map_err(bad)?)))
    }

    /// Whether they hide or reveal the path, if they speak of it.
    pub(crate) fn hides(
        &self,
        path: impl FnOnce() -> std::path::PathBuf,
        is_directory: bool,
    ) -> Option<bool> {
        match self.0.as_ref()?.matched_path_or_any_parents(path(), is_directory) {
            Match::None => None,
            found => Some(found.is_ignore()),
        }
    }
}
