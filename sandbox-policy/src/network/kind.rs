//! The kinds of request that a rule's third word can name, in place of one operation.

use cofferdam_core::network::HttpRequest;

use super::aws;
use crate::syntax::hint;

/// The first three are in the order of how much a request of that kind can do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Read,
    Secret,
    Write,
    /// It is signed for AWS, and is no operation that we know.
    Unknown,
    Unsigned,
    LfsDownload,
    GraphqlQuery,
    /// Whatever is not surely a query could be one of these.
    GraphqlMutation,
}

const NAMES: [(&str, Kind); 8] = [
    (":aws-read", Kind::Read),
    (":aws-secret", Kind::Secret),
    (":aws-write", Kind::Write),
    (":aws-unknown", Kind::Unknown),
    (":aws-unsigned", Kind::Unsigned),
    (":lfs-download", Kind::LfsDownload),
    (":graphql-query", Kind::GraphqlQuery),
    (":graphql-mutation", Kind::GraphqlMutation),
];

/// The name in a word such as `:graphql-mutation:createPullRequest`.
pub(super) fn mutation_in(word: &str) -> Option<&str> {
    word.strip_prefix(":graphql-mutation:").filter(|name| !name.is_empty())
}

impl Kind {
    /// Returns `None` for the name of an operation, which never starts with a colon.
    pub(super) fn parse(word: &str) -> Result<Option<Self>, String> {
        if !word.starts_with(':') {
            return Ok(None);
        }
        if mutation_in(word).is_some() {
            return Ok(Some(Self::GraphqlMutation));
        }
        if let Some((_, kind)) = NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)) {
            return Ok(Some(*kind));
        }
        let hint = hint(word, NAMES.into_iter().map(|(name, _)| name));
        Err(format!("\"{word}\" is no kind of request{hint}"))
    }

    pub(super) fn is_graphql(self) -> bool {
        matches!(self, Self::GraphqlQuery | Self::GraphqlMutation)
    }

    pub(super) fn of(request: &HttpRequest) -> Option<Self> {
        if request.is_lfs_download { Some(Self::LfsDownload) } else { aws::kind_of(request) }
    }
}
