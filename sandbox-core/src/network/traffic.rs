//! Connections and requests, as a policy sees them.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::Host;
use crate::text::printable;

/// The other end of a connection.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Endpoint {
    /// The host, as the client named it.
    pub host: Host,
    /// The port.
    pub port: u16,
    /// An address that the name resolves to. The gateway asks again for each of them, with this
    /// set.
    pub address: Option<IpAddr>,
    /// The ecosystem whose index is at this endpoint, or has pointed to a download there.
    pub registry: Option<Ecosystem>,
}

impl Endpoint {
    /// A port of a host.
    pub fn new(host: Host, port: u16) -> Self {
        Self { host, port, address: None, registry: None }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

/// An HTTP request. Its headers and its body are no part of the action.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HttpRequest {
    /// Where it goes. Its registry is set only if this request is a download from that registry.
    pub endpoint: Endpoint,
    /// Whether it goes over TLS.
    pub is_secure: bool,
    /// The method, in upper case.
    pub method: String,
    /// The path, as it was sent.
    pub path: String,
    /// What follows the question mark.
    pub query: Option<String>,
    /// The operation that a request to AWS names, such as `DescribeInstances`.
    pub operation: Option<String>,
    /// The package that a download is of.
    pub package: Option<Package>,
    /// The AWS service that the request is signed for, such as `s3`.
    pub aws_service: Option<String>,
    /// Whether its body asks a Git LFS server for downloads. Uploads use the same method and path.
    pub is_lfs_download: bool,
    /// Whether it has GraphQL queries and nothing else. That is looked at only on a route that has GraphQL.
    #[serde(default)]
    pub is_graphql_query: bool,
    /// One of the mutations that it has, if all of those can be told. Each is decided on by itself.
    #[serde(default)]
    pub graphql_mutation: Option<String>,
}

impl HttpRequest {
    /// A request over TLS for a path, which may have a query.
    pub fn new(method: &str, endpoint: Endpoint, target: &str) -> Self {
        let (path, query) =
            target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query)));
        Self {
            endpoint,
            is_secure: true,
            method: method.to_ascii_uppercase(),
            path: path.into(),
            query: query.map(Into::into),
            operation: None,
            package: None,
            aws_service: None,
            is_lfs_download: false,
            is_graphql_query: false,
            graphql_mutation: None,
        }
    }

    /// The request's URL without the query, which may hold a signature.
    pub fn location(&self) -> String {
        let (scheme, usual) = if self.is_secure { ("https", 443) } else { ("http", 80) };
        let Endpoint { host, port, .. } = &self.endpoint;
        let port = if *port == usual { String::new() } else { format!(":{port}") };
        format!("{scheme}://{host}{port}{}", printable(&self.path))
    }
}

impl fmt::Display for HttpRequest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", printable(&self.method), self.location())?;
        if let Some(query) = &self.query {
            write!(formatter, "?{}", printable(query))?;
        }
        let mut names = self.operation.iter().chain(&self.graphql_mutation);
        names.try_for_each(|name| write!(formatter, " {}", printable(name)))
    }
}

/// A family of packages, with one kind of index.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Ecosystem {
    /// Python's simple index.
    Pypi,
    /// An npm registry.
    Npm,
    /// Cargo's sparse index.
    Crates,
    /// A Go module proxy, and its checksum database.
    Go,
    /// An APT repository.
    Debian,
}

impl Ecosystem {
    /// Every ecosystem that this version knows.
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::Pypi, Self::Npm, Self::Crates, Self::Go, Self::Debian].into_iter()
    }
}

crate::display_as_stored!(Ecosystem);

/// A package's name, in one spelling.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Package(String);

impl Package {
    /// Folds letter case, and the punctuation that the ecosystem takes for the same.
    pub fn new(ecosystem: Ecosystem, name: &str) -> Self {
        let same: &[char] = match ecosystem {
            Ecosystem::Pypi => &['-', '_', '.'],
            Ecosystem::Crates => &['-', '_'],
            _ => &[],
        };
        let name = name.to_lowercase();
        Self(name.split(same).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("-"))
    }

    /// The name.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}
