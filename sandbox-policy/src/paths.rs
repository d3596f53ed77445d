//! Rules on paths, in the style of `.gitignore`: a pattern also covers all that is beneath it.

use std::path::Path;

use cofferdam_core::{Access, Decision};
use globset::{Glob, GlobBuilder, GlobSet, GlobSetBuilder};

use crate::rule::{RuleOutcome, Table, Written, winner};

#[derive(Debug, Clone, Default)]
pub(crate) struct PathRules {
    /// Two globs for each rule.
    globs: GlobSet,
    rules: Vec<PathRule>,
}

#[derive(Debug, Clone)]
pub(crate) struct PathRule {
    globs: [Glob; 2],
    access: Option<Access>,
    is_absolute: bool,
    ruling: RuleOutcome,
}

impl PathRule {
    pub(crate) fn parse(written: &Written) -> Result<Self, String> {
        let (access, pattern) =
            match written.text.split_once(' ').filter(|_| written.table == Table::Files) {
                Some((word, rest)) if word.eq_ignore_ascii_case("read") => {
                    (Some(Access::Read), rest.trim())
                }
                Some((word, rest)) if word.eq_ignore_ascii_case("write") => {
                    (Some(Access::Write), rest.trim())
                }
                _ => (None, written.text.as_str()),
            };
        let is_absolute = pattern.starts_with('/') && written.table == Table::Files;
        let pattern = pattern.trim_end_matches('/');
        let anchored = match pattern.contains('/') || is_absolute {
            true if is_absolute => pattern.to_owned(),
            true => pattern.trim_start_matches("./").trim_start_matches('/').to_owned(),
            false => format!("**/{pattern}"),
        };
        if pattern.starts_with(['!', '~']) || pattern.split('/').any(|name| name == "..") {
            return Err("a path rule cannot start with ! or ~, or hold ..".into());
        }
        let glob = |text: String| {
            GlobBuilder::new(&text)
                .literal_separator(true)
                .build()
                .map_err(|error| error.kind().to_string())
        };
        let literal = pattern.chars().filter(|character| !"*?/".contains(*character)).count();
        let ruling = written.ruling(2 * literal + usize::from(access.is_some()));
        Ok(Self {
            globs: [glob(format!("{anchored}/**"))?, glob(anchored)?],
            access,
            is_absolute,
            ruling,
        })
    }
}

impl PathRules {
    pub(crate) fn new(rules: Vec<PathRule>) -> Result<Self, String> {
        let mut globs = GlobSetBuilder::new();
        for glob in rules.iter().flat_map(|rule| rule.globs.clone()) {
            globs.add(glob);
        }
        Ok(Self { globs: globs.build().map_err(|error| error.to_string())?, rules })
    }

    /// Relative rules speak of the workspace only.
    pub(crate) fn decide<'a>(
        &self,
        access: Access,
        absolute: impl IntoIterator<Item = &'a Path>,
        in_workspace: Option<&'a Path>,
    ) -> Option<&Decision> {
        let absolute = absolute.into_iter().map(|path| (path, true));
        let forms = absolute.chain(in_workspace.map(|path| (path, false)));
        let matching = forms.flat_map(|(path, is_absolute)| {
            self.globs
                .matches(path)
                .into_iter()
                .map(|index| &self.rules[index / 2])
                .filter(move |rule| rule.is_absolute == is_absolute)
        });
        winner(
            matching
                .filter(|rule| rule.access.is_none_or(|own| own == access))
                .map(|rule| &rule.ruling),
        )
    }
}
