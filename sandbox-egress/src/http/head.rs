//! Checks the head of a request, and takes out what was meant for one hop only.

use cofferdam_runtime::network::{Host, HttpRequest};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::{Method, StatusCode};

use crate::link::Link;
use crate::refusal::Refusal;

pub(super) const LARGEST_HEAD: usize = 64 << 10;
const HOP_BY_HOP_HEADERS: [&str; 6] = [
    "connection",
    "expect",
    "http2-settings",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
];
/// Some servers take these for the method.
const OVERRIDES: [&str; 3] = ["x-http-method", "x-http-method-override", "x-method-override"];

/// Why no server may be shown a request, whatever the policy says.
pub(super) fn flaw(head: &Parts) -> Option<Refusal> {
    let values = |name| head.headers.get_all(name).iter();
    let headers: usize =
        head.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    let cause = if headers + head.uri.path().len() > LARGEST_HEAD {
        return Some(Refusal::new(
            StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            "its headers exceed 64 KiB",
        ));
    } else if head.method == Method::CONNECT || !head.uri.path().starts_with('/') {
        "the gateway is no proxy, so it needs a path"
    } else if values(header::HOST).count() > 1 {
        "it has several Host headers"
    } else if values(header::TRANSFER_ENCODING).count() + values(header::CONTENT_LENGTH).count() > 1
    {
        "its lengths conflict"
    } else if values(header::TRANSFER_ENCODING)
        .any(|coding| !coding.as_bytes().eq_ignore_ascii_case(b"chunked"))
    {
        "its transfer coding is not plain chunked"
    } else {
        return None;
    };
    Some(Refusal::new(StatusCode::BAD_REQUEST, cause))
}

/// A host that the request names, and that is not the connection's.
pub(super) fn foreign_host(head: &Parts, own: &Host) -> Option<String> {
    let in_header = head
        .headers
        .get(header::HOST)
        .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
    let is_own = |text: &String| {
        let authority = text.parse::<Authority>().ok().filter(|_| !text.contains('@'));
        authority.and_then(|authority| authority.host().parse().ok()).as_ref() == Some(own)
    };
    head.uri
        .authority()
        .map(ToString::to_string)
        .into_iter()
        .chain(in_header)
        .find(|text| !is_own(text))
}

pub(super) fn describe(head: &Parts, link: &Link, is_secure: bool) -> HttpRequest {
    let target = head.uri.path_and_query().map_or("", |target| target.as_str());
    let mut request = HttpRequest::new(head.method.as_str(), link.endpoint.clone(), target);
    request.is_secure = is_secure;
    request.endpoint.registry = None;
    request
}

/// The other methods that a server might take the request to have.
pub(super) fn other_methods(head: &Parts) -> Vec<String> {
    let in_headers = OVERRIDES
        .iter()
        .flat_map(|name| head.headers.get_all(*name))
        .map(|value| String::from_utf8_lossy(value.as_bytes()));
    let query = url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let in_query = query.filter(|(key, _)| key == "_method").map(|(_, value)| value);
    in_headers.chain(in_query).map(|method| method.trim().to_ascii_uppercase()).collect()
}

/// Returns the protocol that is asked for, if it is one that carries no further requests.
pub(super) fn strip_hop_headers(headers: &mut HeaderMap) -> Option<HeaderValue> {
    let is_stream = |protocol: &HeaderValue| {
        [&b"websocket"[..], b"spdy/3.1"]
            .iter()
            .any(|it| protocol.as_bytes().eq_ignore_ascii_case(it))
    };
    let upgrade = headers.remove(header::UPGRADE).filter(is_stream);
    let listed = headers
        .get_all(header::CONNECTION)
        .iter()
        .flat_map(|value| value.to_str().unwrap_or_default().split(','));
    let listed: Vec<HeaderName> = listed.filter_map(|name| name.trim().parse().ok()).collect();
    let kept = [
        header::HOST,
        header::CONTENT_LENGTH,
        header::TRANSFER_ENCODING,
        header::CONTENT_ENCODING,
        header::TE,
    ];
    for name in listed.iter().filter(|name| !kept.contains(name)) {
        headers.remove(name);
    }
    for name in HOP_BY_HOP_HEADERS.iter() {
        headers.remove(*name);
    }
    upgrade
}

pub(super) fn ask_for_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, protocol);
}

/// Leaves the request with a `Host` header, and a path for its target.
pub(super) fn settle_host(head: &mut Parts, link: &Link) -> Result<(), hyper::http::Error> {
    if let Some(authority) = head.uri.authority() {
        head.headers.insert(header::HOST, authority.as_str().parse()?);
        head.uri = head.uri.path_and_query().map_or("/", |target| target.as_str()).parse()?;
    } else if !head.headers.contains_key(header::HOST) {
        head.headers.insert(header::HOST, link.endpoint.to_string().parse()?);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn head(method: &str, target: &str, headers: &[(&str, &str)]) -> Parts {
        let mut request = hyper::Request::builder().method(method).uri(target);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        request.body(()).unwrap().into_parts().0
    }

    #[test]
    fn a_request_that_servers_could_read_in_two_ways_has_a_flaw() {
        let large = "a".repeat(LARGEST_HEAD);
        let chunked = ("transfer-encoding", "Chunked");
        for (request, cause) in [
            (head("POST", "/a", &[("host", "a.test"), chunked]), None),
            (head("CONNECT", "a.test:443", &[]), Some("no proxy")),
            (head("OPTIONS", "*", &[]), Some("needs a path")),
            (head("GET", "/", &[("host", "a.test"), ("host", "b.test")]), Some("several Host")),
            (head("POST", "/", &[chunked, ("content-length", "0")]), Some("lengths conflict")),
            (
                head("POST", "/", &[("transfer-encoding", "gzip, chunked")]),
                Some("not plain chunked"),
            ),
            (head("GET", "/", &[("x", &large)]), Some("exceed 64 KiB")),
        ] {
            match (flaw(&request), cause) {
                (Some(flaw), Some(cause)) => assert!(flaw.message.contains(cause), "{flaw:?}"),
                (found, _) => {
                    assert!(found.is_none() && cause.is_none(), "{found:?}, not {cause:?}")
                }
            }
        }
    }

    #[test]
    fn another_host_is_found_in_the_header_and_in_the_target() {
        let own: Host = "a.test".parse().unwrap();
        let foreign = |target, host| foreign_host(&head("GET", target, &[("host", host)]), &own);
        assert_eq!(foreign("/", "A.test:8443"), None);
        assert_eq!(foreign("/", "b.test").unwrap(), "b.test");
        assert_eq!(foreign("/", "b.test@a.test").unwrap(), "b.test@a.test");
        assert_eq!(foreign("http://b.test/", "a.test").unwrap(), "b.test");
    }

    #[test]
    fn every_method_that_a_server_could_take_is_listed() {
        let request = head("POST", "/?a=1&%5Fmethod=put", &[("x-http-method-override", " delete")]);
        assert_eq!(other_methods(&request), ["DELETE", "PUT"]);
    }

    #[test]
    fn a_hop_cannot_take_away_the_host_or_a_length_or_upgrade_to_more_requests() {
        for (protocol, is_kept) in [("WebSocket", true), ("h2c", false)] {
            let listed = ("connection", "upgrade, x-hop, host, content-length");
            let others = [
                ("x-hop", "1"),
                ("host", "a.test"),
                ("content-length", "1"),
                ("proxy-authorization", "a"),
            ];
            let mut request =
                head("GET", "/", &[&[listed, ("upgrade", protocol)], &others[..]].concat());
            assert_eq!(strip_hop_headers(&mut request.headers).is_some(), is_kept);
            let mut left: Vec<_> = request.headers.keys().map(HeaderName::as_str).collect();
            left.sort_unstable();
            assert_eq!(left, ["content-length", "host"]);
        }
    }
}
