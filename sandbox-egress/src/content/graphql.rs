//! Tells GraphQL's queries from its mutations, which use the same method and path.

use std::collections::BTreeSet;

use apollo_parser::Parser;
use apollo_parser::cst::{Definition, Selection};
use hyper::Method;
use hyper::http::request::Parts;

use super::json::Json;
use crate::body::Body;
use crate::refusal::Refusal;

/// With any other field, such as the id of a stored operation, a server may run what we have not seen.
const FIELDS: [&str; 3] = ["query", "variables", "operationName"];
const MOST_TOKENS: usize = 100_000;
const DEEPEST: usize = 100;

/// The names of a request's mutations, of which a query has none. Returns `None` if a server could take it
/// for anything else.
pub(crate) async fn mutations(
    head: &Parts,
    body: &mut Option<Body>,
) -> Result<Option<BTreeSet<String>>, Refusal> {
    Ok(match (&head.method, head.uri.query()) {
        (&Method::GET, Some(query))
            if !query.contains(';') && super::peek(body).await?.is_empty() =>
        {
            let fields = url::form_urlencoded::parse(query.as_bytes());
            let fields = fields.map(|(key, value)| (key.into(), Json::Text(value.into())));
            of_batch(&Json::Object(fields.collect()))
        }
        (&Method::POST, None) if super::is_plainly(head, "application/json") => {
            Json::parse(&super::peek(body).await?).ok().as_ref().and_then(of_batch)
        }
        _ => None,
    })
}

fn of_batch(batch: &Json) -> Option<BTreeSet<String>> {
    let is_sound = |request: &Json| {
        request.fields().iter().all(|(key, _)| FIELDS.contains(&&**key))
            && request.values("query").next().is_some()
    };
    if batch.items().is_empty() || !batch.items().iter().all(is_sound) {
        return None;
    }
    let mut names = BTreeSet::new();
    for document in batch.items().iter().flat_map(|request| request.values("query")) {
        names.extend(of_document(document.text()?)?);
    }
    Some(names)
}

fn of_document(document: &str) -> Option<Vec<String>> {
    // Parsers differ on whether a lone carriage return ends a comment.
    if document.replace("\r\n", "\n").contains('\r') {
        return None;
    }
    let tree = Parser::new(document).token_limit(MOST_TOKENS).recursion_limit(DEEPEST).parse();
    if tree.errors().next().is_some() {
        return None;
    }
    let mut names = Vec::new();
    for definition in tree.document().definitions() {
        let operation = match definition {
            Definition::OperationDefinition(operation) => operation,
            Definition::FragmentDefinition(_) => continue,
            _ => return None,
        };
        let Some(kind) = operation.operation_type().filter(|kind| kind.query_token().is_none())
        else {
            continue;
        };
        kind.mutation_token()?;
        for selection in operation.selection_set()?.selections() {
            // A fragment here could bring in any mutation.
            let Selection::Field(field) = selection else { return None };
            names.push(field.name()?.text().to_string());
        }
    }
    Some(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mutation_is_known_by_its_field_and_not_by_what_its_client_calls_it() {
        let names = |document| of_document(document).map(|names| names.join(" "));
        assert_eq!(
            names("mutation safe { safe: merge(a: 1) { b } other }").unwrap(),
            "merge other"
        );
        assert_eq!(names("mutation { ...F } fragment F on Mutation { merge }"), None);
        assert_eq!(names("mutation { ... { merge } }"), None);
    }

    #[test]
    fn a_request_is_a_query_only_if_it_can_be_read_in_no_other_way() {
        let judge =
            |body: &str| of_batch(&Json::parse(body.as_bytes()).unwrap()) == Some(BTreeSet::new());
        assert!(judge(r#"{"query": "{ a(b: \"mutation\") }", "variables": {"query": 1}}"#));
        assert!(judge(r#"[{"query": "query A { ...F } fragment F on T { mutation }"}]"#));
        for other in [
            r#"{"query": "mutation { a }"}"#,
            r#"{"query": "query A { a } mutation B { b }", "operationName": "A"}"#,
            r#"{"query": "{ a }", "query": "mutation { a }"}"#,
            r#"{"query": "{ a }", "extensions": {"persistedQuery": {}}}"#,
            r#"[{"query": "{ a }"}, {"query": "subscription { a }"}]"#,
            r#"{"query": "{ a } #\rmutation { a }"}"#,
            r#"{"query": "{ a"}"#,
            "[]",
        ] {
            assert!(!judge(other), "{other}");
        }
    }
}
