//! What one side shows, and what it may lose or must gain when the other side's work comes in.

use std::collections::BTreeSet;

/// Prints the files, and all that git has to say.
pub(super) const LOOK: &str = r"export LC_ALL=C
    grep -r '' . --exclude-dir=.git | sort -s -t: -k1,1 | sed 's/^/file /'
    find . -name .git -prune -o -type f -printf 'mode %p %m\n' | sort
    ls .git | grep -e MERGE_HEAD -e rebase- || :
    cat .git/HEAD; git ls-files --stage; git status --porcelain
    git for-each-ref --format='ref %(refname) %(objectname)'
    git log --all --format='history %s'; git stash list --format='stash %s'";

/// The output of [`LOOK`].
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Sight(pub(super) String);

pub(super) type Words = BTreeSet<String>;

pub(super) fn words_in(text: &str, endings: &[&str]) -> Words {
    let is_word = |word: &&str| endings.iter().any(|ending| word.ends_with(ending));
    text.split([' ', ':', '\n', '+']).filter(is_word).map(String::from).collect()
}

impl Sight {
    fn only(&self, is_kept: impl Fn(&str) -> bool) -> String {
        self.0.lines().filter(|line| is_kept(line)).collect::<Vec<_>>().join("\n")
    }

    /// Each line of each file, with the file's name.
    pub(super) fn lines(&self) -> Words {
        let is_line = |line: &&str| line.starts_with("file ") && line.ends_with("-line");
        self.0.lines().filter(is_line).map(String::from).collect()
    }

    /// The words of its lines, commits and stashes.
    pub(super) fn words(&self) -> Words {
        words_in(&self.0, &["-line", "-commit", "-stash"])
    }

    pub(super) fn is_unfinished(&self) -> bool {
        self.0.contains("MERGE_HEAD") || self.0.contains("rebase-")
    }

    /// All but the history, and the branches whose names have this in them.
    pub(super) fn without_branches(&self, part: &str) -> String {
        self.only(|line| {
            let is_such_a_branch = line.starts_with("ref ") && line.contains(part);
            !line.starts_with("history ") && !is_such_a_branch
        })
    }
}

/// One side, and every word that it has ever had.
#[derive(Default)]
pub(super) struct Side {
    pub(super) now: Sight,
    pub(super) ever: Words,
}

impl Side {
    pub(super) fn see(&mut self, sight: Sight) {
        self.ever.extend(sight.words());
        self.now = sight;
    }

    /// What it no longer has afterwards, though the other side has not had it and removed it.
    pub(super) fn lost(&self, after: &Sight, other: &Self) -> Words {
        let removed = &other.ever - &other.now.words();
        &(&self.now.words() - &after.words()) - &removed
    }

    /// What is new in the other side, and has not arrived.
    pub(super) fn missed(&self, after: &Sight, other: &Self) -> Words {
        &(&other.now.words() - &self.ever) - &after.words()
    }
}

/// The three-way merge of sets of lines.
pub(super) fn merged(base: &Words, ours: &Words, theirs: &Words) -> Words {
    &(ours - &(base - theirs)) | &(theirs - base)
}
