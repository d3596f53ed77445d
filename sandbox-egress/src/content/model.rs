//! The addresses that a request to a model makes its provider call. They are a way out like any other.

use hyper::http::request::Parts;
use hyper::{Method, StatusCode, header};
use percent_encoding::percent_decode_str;
use url::Url;

use super::json::Json;
use crate::body::Body;
use crate::refusal::Refusal;

/// Stands for a tool that can call whatever the model likes. Only a rule on every host allows it.
const ANY_HOST: &str = "https://any-host.invalid/";

const PATH_ENDINGS: [&str; 7] = [
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/messages/batches",
    "/responses",
    "/responses/compact",
    "/chat/completions",
    "generatecontent",
];

/// The provider fetches what these name.
const FILE_KEYS: [&str; 5] = ["image_url", "file_url", "file_data", "file_uri", "fileuri"];

/// These hold a schema, or what the client's own tools were given and have returned.
const DATA_KEYS: [&str; 8] = [
    "args",
    "input_schema",
    "parameters",
    "parametersjsonschema",
    "schema",
    "metadata",
    "functionresponse",
    "function_response",
];

const MOST_CALLS: usize = 256;

/// A request that the provider would make.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Call {
    pub(crate) method: &'static str,
    pub(crate) url: Url,
}

impl Call {
    /// An address that cannot be read could be any.
    fn new(method: &'static str, address: &str) -> Option<Self> {
        let url = Url::parse(address)
            .ok()
            .filter(|url| url.has_host() && url.port_or_known_default().is_some());
        Some(Self { method, url: url.or_else(|| ANY_HOST.parse().ok())? })
    }

    pub(crate) fn to_any_host() -> Option<Self> {
        Self::new("GET", ANY_HOST)
    }

    pub(crate) fn is_to_any_host(&self) -> bool {
        self.url.as_str() == ANY_HOST
    }
}

/// Whether the path is one at which providers take a conversation.
pub(crate) fn is_conversation(head: &Parts) -> bool {
    let path = percent_decode_str(head.uri.path()).decode_utf8_lossy().to_lowercase();
    let names: Vec<&str> = path
        .split(['/', '\\'])
        .filter_map(|name| name.split(';').next())
        .filter(|name| !["", "."].contains(name))
        .collect();
    let path = format!("/{}", names.join("/"));
    PATH_ENDINGS.iter().any(|ending| path.ends_with(ending))
}

pub(crate) async fn calls(head: &Parts, body: &mut Option<Body>) -> Result<Vec<Call>, Refusal> {
    if head.method != Method::POST || !is_conversation(head) {
        return Ok(Vec::new());
    }
    if head.headers.contains_key(header::CONTENT_ENCODING) {
        return Err(Refusal::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "a request to a model must not be compressed",
        ));
    }
    let content = super::peek(body).await?;
    let mut found = Vec::new();
    match Json::parse(&content) {
        Ok(request) => search(&request, &mut found),
        // Another API may have such a path, and take a form.
        Err(_) if !content.contains(&b'{') => {}
        Err(error) => {
            return Err(Refusal::new(
                StatusCode::BAD_REQUEST,
                format_args!("the request to a model is no JSON: {error}"),
            ));
        }
    }
    found.sort();
    found.dedup();
    if found.len() > MOST_CALLS {
        return Err(Refusal::new(
            StatusCode::BAD_REQUEST,
            format_args!("it names over {MOST_CALLS} addresses"),
        ));
    }
    Ok(found)
}

fn texts<'a>(value: &'a Json, key: &'a str) -> impl Iterator<Item = &'a str> {
    value.values(key).flat_map(Json::items).filter_map(Json::text)
}

fn search(value: &Json, found: &mut Vec<Call>) {
    if let Json::List(items) = value {
        return items.iter().for_each(|item| search(item, found));
    }
    if texts(value, "type").any(|kind| kind.starts_with("web_fetch_2")) {
        let domains: Vec<_> =
            texts(value, "allowed_domains").map(|domain| format!("https://{domain}")).collect();
        found.extend(domains.iter().filter_map(|address| Call::new("GET", address)));
        found.extend(domains.is_empty().then(Call::to_any_host).flatten());
    }
    let is_use_of_a_tool = texts(value, "type").next().is_some()
        && texts(value, "type").all(|kind| kind.ends_with("tool_use"));
    for (key, inner) in value.fields() {
        let key = key.to_lowercase();
        let addresses = || {
            inner.items().iter().flat_map(|item| item.text().into_iter().chain(texts(item, "url")))
        };
        match &*key {
            "mcp_servers" | "server_url" => {
                found.extend(addresses().filter_map(|address| Call::new("POST", address)))
            }
            "url_context" | "urlcontext" | "connector_id" => found.extend(Call::to_any_host()),
            "network_policy" => {
                let domains =
                    texts(inner, "allowed_domains").map(|domain| format!("https://{domain}"));
                found.extend(domains.filter_map(|address| Call::new("POST", &address)));
            }
            "source" => {
                found.extend(texts(inner, "url").filter_map(|address| Call::new("GET", address)))
            }
            _ if FILE_KEYS.contains(&&*key) => {
                let is_inline =
                    |address: &&str| address.starts_with("data:") || !address.contains(':');
                found.extend(
                    addresses()
                        .filter(|address| !is_inline(address))
                        .filter_map(|address| Call::new("GET", address)),
                );
            }
            _ => {}
        }
        if !(DATA_KEYS.contains(&&*key) || (key == "input" && is_use_of_a_tool)) {
            search(inner, found);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn called(body: &str) -> Vec<String> {
        let mut found = Vec::new();
        search(&Json::parse(body.as_bytes()).unwrap(), &mut found);
        found
            .iter()
            .map(|call| format!("{} {}", call.method, call.url.host_str().unwrap()))
            .collect()
    }

    #[test]
    fn each_way_to_have_a_provider_call_a_host_is_seen() {
        for (body, call) in [
            (r#"{"mcp_servers": [{"type": "url", "url": "https://a.test/mcp"}]}"#, "POST a.test"),
            (
                r#"{"tools": [{"type": "mcp", "server_url": "https://a.test"}], "tools": []}"#,
                "POST a.test",
            ),
            (
                r#"{"tools": [{"type": "web_fetch_20250910", "allowed_domains": ["a.test"]}]}"#,
                "GET a.test",
            ),
            (r#"{"tools": [{"type": "web_fetch_20250910"}]}"#, "GET any-host.invalid"),
            (r#"{"tools": [{"urlContext": {}}]}"#, "GET any-host.invalid"),
            (
                r#"{"messages": [{"content": [{"source": {"type": "url", "url": "https://a.test/x"}}]}]}"#,
                "GET a.test",
            ),
            (
                r#"{"input": [{"content": [{"image_url": {"url": "https://a.test/x"}}]}]}"#,
                "GET a.test",
            ),
        ] {
            assert_eq!(called(body), [call], "{body}");
        }
    }

    #[test]
    fn the_clients_own_tools_and_inline_files_call_nothing() {
        let body = r#"{"tools": [{"input_schema": {"server_url": "x"}}], "messages": [{"content": [
            {"type": "tool_use", "input": {"image_url": "https://a.test"}}, {"image_url": "data:image/png;base64,AA"},
            {"type": "text", "text": "see https://a.test"}]}]}"#;
        assert_eq!(called(body), [""; 0]);
    }
}
