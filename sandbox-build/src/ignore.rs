//! The patterns of `.dockerignore`, and the wildcards in the sources of a `COPY`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use cofferdam_runtime::{Error, Result, normalize};
use globset::{Glob, GlobBuilder, GlobSet};

use crate::text;

/// Unlike git's, these patterns all start at the top, and an exception holds within an ignored directory.
#[derive(Default)]
pub(crate) struct Ignored {
    patterns: GlobSet,
    is_exception: Vec<bool>,
}

impl Ignored {
    /// A Dockerfile may have a file of its own, which then replaces the directory's.
    pub(crate) fn read(context: &Path, dockerfile: &Path) -> Result<Self> {
        let mut own = dockerfile.as_os_str().to_owned();
        own.push(".dockerignore");
        for file in [own.into(), context.join(".dockerignore")] {
            let refuse =
                |reason| Error::invalid("pattern", format!("{}, {reason}", file.display()));
            match text::read(&file) {
                Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => {}
                text => return Self::parse(&text?).map_err(refuse),
            }
        }
        Ok(Self::default())
    }

    fn parse(text: &str) -> Result<Self, String> {
        let mut patterns = GlobSet::builder();
        let mut is_exception = Vec::new();
        for (index, line) in text.lines().enumerate() {
            if line.starts_with('#') || line.trim().is_empty() {
                continue;
            }
            let exception = line.trim().strip_prefix('!');
            let pattern = glob(&relative(exception.unwrap_or(line).trim()));
            patterns.add(pattern.map_err(|reason| format!("line {}: {reason}", index + 1))?);
            is_exception.push(exception.is_some());
        }
        Ok(Self { patterns: patterns.build().map_err(|error| error.to_string())?, is_exception })
    }

    /// The last pattern decides that matches the path, or a directory above it.
    pub(crate) fn has(&self, path: &Path) -> bool {
        let above = path.ancestors().take_while(|path| !path.as_os_str().is_empty());
        let last = above.flat_map(|path| self.patterns.matches(path)).max();
        last.is_some_and(|index| !self.is_exception[index])
    }
}

/// The path beneath the top that a text stands for. Nothing is above the top.
pub(crate) fn relative(text: &str) -> PathBuf {
    // Only a path that no file can have is refused, and as it stands that matches nothing.
    let absolute = normalize("/".as_ref(), text.as_ref()).unwrap_or_else(|_| text.into());
    absolute.strip_prefix("/").unwrap_or(&absolute).into()
}

pub(crate) fn glob(pattern: &Path) -> Result<Glob, String> {
    let mut parts = Vec::new();
    for part in pattern.iter() {
        // Braces are only text to Docker, and its `**` crosses directories at the start of a name too.
        let part = part.to_string_lossy().replace('{', "\\{").replace('}', "\\}");
        let is_joined = part.starts_with("**") && part != "**";
        parts.push(if is_joined { format!("**/*{}", part.trim_start_matches('*')) } else { part });
    }
    let built = GlobBuilder::new(&parts.join("/")).literal_separator(true).build();
    built.map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn patterns_mean_what_they_do_to_docker() {
        let text =
            "# c\n*.md\n!README.md\n /build/ \n!build/keep\n**/*.pyc\n**.o\n./a{b}\nt?[^a]\n";
        let ignored = Ignored::parse(text).unwrap();
        for path in ["a.md", "build", "build/x/y", "c.pyc", "d/c.pyc", "d/e.o", "a{b}", "tab"] {
            assert!(ignored.has(path.as_ref()), "{path}");
        }
        for path in ["d/a.md", "README.md", "build/keep/y", "d/build", "ab", "taa", "# c"] {
            assert!(!ignored.has(path.as_ref()), "{path}");
        }
        assert!(Ignored::parse("a\n[b").err().unwrap().starts_with("line 2: "));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_last_line_decides_for_all_beneath_it(
            earlier in r"(!?[ab*/]{1,5}\n){0,4}",
            directory in "[ab]{1,2}(/[ab]{1,2})?",
            file in "[ab]{1,2}",
        ) {
            let path = Path::new(&directory).join(file);
            let ignores = |last: &str| Ignored::parse(&format!("{earlier}{last}")).unwrap().has(&path);
            prop_assert!(ignores(&directory));
            let exception = format!("!{directory}");
            prop_assert!(!ignores(&exception));
        }
    }
}
