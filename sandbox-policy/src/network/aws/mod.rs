//! What a request to AWS does, by AWS's published service models.

use std::collections::HashMap;
use std::sync::LazyLock;

use cofferdam_core::network::HttpRequest;
use percent_encoding::percent_decode_str;

use super::kind::Kind;
use super::path::{READINGS, Readings};

const OPERATIONS: &str = include_str!("operations.txt");

/// The lines of each service, by the name that its requests are signed for.
static SERVICES: LazyLock<HashMap<&str, &str>> = LazyLock::new(|| {
    let sections = OPERATIONS.split("\n[").skip(1).filter_map(|section| section.split_once("]\n"));
    sections.flat_map(|(names, lines)| names.split(' ').map(move |name| (name, lines))).collect()
});

/// Each operation's kind, with its name or else its method and path.
fn entries(lines: &str) -> impl Iterator<Item = (Kind, &str)> {
    lines.lines().filter_map(|line| match line.split_once(' ')? {
        ("r", route) => Some((Kind::Read, route)),
        ("s", route) => Some((Kind::Secret, route)),
        (_, route) => Some((Kind::Write, route)),
    })
}

/// Where several operations fit, the one that can do the most counts.
pub(super) fn kind_of(request: &HttpRequest) -> Option<Kind> {
    if is_a_customers(&request.endpoint.host.to_string()) {
        return request.aws_service.as_ref().map(|_| Kind::Unknown);
    }
    let is_at_root = request.path == "/";
    let Some(service) = &request.aws_service else {
        return match &request.operation {
            None => Some(Kind::Unsigned),
            Some(name) => is_at_root.then(|| by_name(OPERATIONS, name).unwrap_or(Kind::Unknown)),
        };
    };
    let lines = SERVICES.get(service.as_str()).copied().unwrap_or_default();
    let found = match (request.operation.as_deref(), cbor_operation(&request.path)) {
        (Some(name), _) if is_at_root => by_name(lines, name),
        // A service that goes by the path ignores a name beside it.
        (Some(name), _) | (None, Some(name)) => {
            by_name(lines, name).max(by_route(lines, service, request))
        }
        (None, None) => by_route(lines, service, request),
    };
    Some(found.unwrap_or(Kind::Unknown))
}

/// Whether a customer of AWS, who can be anybody, decides what this host does with a request.
fn is_a_customers(host: &str) -> bool {
    const MACHINES: [&str; 6] =
        ["compute", "compute-1", "elb", "execute-api", "appsync-api", "appsync-realtime-api"];
    // These name their APIs with the region last, and their customers' servers with the service last.
    const SERVERS: [&str; 7] = ["aoss", "cache", "eks", "es", "rds", "redshift", "cloudsearch"];
    let Some(own_part) = host.strip_suffix(".amazonaws.com") else { return false };
    let labels: Vec<&str> = own_part.split('.').skip(1).collect();
    let is_machine = |label: &&str| MACHINES.contains(label) || label.starts_with("s3-website");
    labels.iter().rev().take(2).any(is_machine)
        || (labels.len() > 1 && labels.last().is_some_and(|last| SERVERS.contains(last)))
}

/// The CBOR protocol names the operation in the path.
fn cbor_operation(path: &str) -> Option<&str> {
    match path.split('/').collect::<Vec<_>>()[..] {
        ["", "service", _, "operation", name] => Some(name),
        _ => None,
    }
}

fn by_name(lines: &str, name: &str) -> Option<Kind> {
    entries(lines).filter(|(_, own)| *own == name).map(|(kind, _)| kind).max()
}

fn by_route(lines: &str, service: &str, request: &HttpRequest) -> Option<Kind> {
    let mut paths = vec![Readings::of(&request.path)];
    if service.starts_with("s3") {
        // The bucket may be in the host's name instead.
        paths.push(Readings::of(&format!("/bucket{}", request.path)));
    }
    let query = request.query.as_deref().unwrap_or_default();
    let query = percent_decode_str(query).decode_utf8_lossy().to_lowercase();
    let mut found = None;
    let mut is_known = false;
    for (kind, route) in entries(lines) {
        let Some((method, target)) = route.split_once(' ') else { continue };
        let (pattern, required) = target.split_once('?').unwrap_or((target, ""));
        let has_method = method == request.method || (method == "GET" && request.method == "HEAD");
        if !has_method || !has_parameters(&query, &required.to_lowercase()) {
            continue;
        }
        let pattern: Vec<_> = pattern.split('/').filter(|name| !name.is_empty()).collect();
        // An odd spelling can make a request look more dangerous, and never known or harmless.
        for reading in 0..READINGS {
            if paths.iter().any(|path| fits(&pattern, path.segments(reading))) {
                is_known |= reading == 0;
                found = found.max(Some(kind));
            }
        }
    }
    found.filter(|kind| is_known || *kind > Kind::Read)
}

fn has_parameters(query: &str, required: &str) -> bool {
    required.split('&').filter(|wanted| !wanted.is_empty()).all(|wanted| {
        let is_it = |given: &str| given == wanted || given.split('=').next() == Some(wanted);
        query.split(['&', ';']).any(is_it)
    })
}

/// In the models, `*` is one segment, and `**` is one or more.
fn fits(pattern: &[&str], segments: &[String]) -> bool {
    match (pattern, segments) {
        ([], []) => true,
        (["**", rest @ ..], [_, ..]) => (1..=segments.len()).any(|n| fits(rest, &segments[n..])),
        ([own, rest @ ..], [first, later @ ..]) => {
            (*own == "*" || own.eq_ignore_ascii_case(first)) && fits(rest, later)
        }
        _ => false,
    }
}
