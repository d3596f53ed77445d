//! Tells GraphQL's queries from its mutations, which use the same method and path.

use apollo_parser::Parser;
use apollo_parser::cst::Definition;
use hyper::Method;
use hyper::http::request::Parts;

use super::json::Json;
use crate::body::Body;
use crate::refusal::Refusal;

/// With any other field, such as the id of a stored operation, a server may run what we have not seen.
const FIELDS: [&str; 3] = ["query", "variables", "operationName"];
const MOST_TOKENS: usize = 100_000;
const DEEPEST: usize = 100;

/// Whether no server could take the request for anything but queries.
pub(crate) async fn is_query(head: &Parts, body: &mut Option<Body>) -> Result<bool, Refusal> {
    Ok(match (&head.method, head.uri.query()) {
        (&Method::GET, Some(query)) if !query.contains(';') => {
            let fields = url::form_urlencoded::parse(query.as_bytes());
            let fields = fields.map(|(key, value)| (key.into(), Json::Text(value.into())));
            only_queries(&Json::Object(fields.collect())) && super::peek(body).await?.is_empty()
        }
        (&Method::POST, None) if super::is_plainly(head, "application/json") => {
            Json::parse(&super::peek(body).await?).is_ok_and(|batch| only_queries(&batch))
        }
        _ => false,
    })
}

fn only_queries(batch: &Json) -> bool {
    let is_sound = |request: &Json| {
        request.fields().iter().all(|(key, _)| FIELDS.contains(&&**key))
            && request.values("query").next().is_some()
            && request.values("query").all(|document| document.text().is_some_and(has_only_queries))
    };
    !batch.items().is_empty() && batch.items().iter().all(is_sound)
}

fn has_only_queries(document: &str) -> bool {
    // Parsers differ on whether a lone carriage return ends a comment.
    if document.replace("\r\n", "\n").contains('\r') {
        return false;
    }
    let tree = Parser::new(document).token_limit(MOST_TOKENS).recursion_limit(DEEPEST).parse();
    let only_reads = |definition| match definition {
        Definition::OperationDefinition(operation) => {
            operation.operation_type().is_none_or(|kind| kind.query_token().is_some())
        }
        Definition::FragmentDefinition(_) => true,
        _ => false,
    };
    tree.errors().next().is_none() && tree.document().definitions().all(only_reads)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_a_query_only_if_it_can_be_read_in_no_other_way() {
        let judge = |body: &str| only_queries(&Json::parse(body.as_bytes()).unwrap());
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
