//! Hosts in one spelling, and patterns of them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A name or an address. Parse it, so that one host has one spelling.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Host {
    /// A name, in lower-case ASCII and with no final dot.
    Name(String),
    /// An address, which is never in its IPv4-mapped form. `localhost` is 127.0.0.1.
    Address(IpAddr),
}

impl FromStr for Host {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let address = text.parse().map(url::Host::Ipv6);
        match address.or_else(|_| url::Host::parse(text.strip_suffix('.').unwrap_or(text))) {
            Ok(url::Host::Ipv4(address)) => Ok(Self::Address(address.into())),
            Ok(url::Host::Ipv6(address)) => Ok(Self::Address(address.to_canonical())),
            Ok(url::Host::Domain(name)) if name == "localhost" => {
                Ok(Self::Address(Ipv4Addr::LOCALHOST.into()))
            }
            Ok(url::Host::Domain(name)) if name.len() <= 253 && name.split('.').all(is_label) => {
                Ok(Self::Name(name))
            }
            _ => {
                Err(Error::invalid("host", format!("\"{text}\" is neither a name nor an address")))
            }
        }
    }
}

/// Shows the host as a URL has it.
impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => formatter.write_str(&crate::text::printable(name)),
            Self::Address(IpAddr::V6(address)) => write!(formatter, "[{address}]"),
            Self::Address(address) => address.fmt(formatter),
        }
    }
}

/// Hosts, and perhaps a port: `example.com`, `*.example.com:8443`, `*`, `10.0.0.0/8:5432` or
/// `[fd00::/8]:443`. A wildcard stands for names only, and not for `example.com` itself.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct HostPattern {
    hosts: Hosts,
    port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Hosts {
    Name(String),
    /// Any name with this ending, which is empty or starts with a dot.
    EndingIn(String),
    Range(IpNet),
}

impl HostPattern {
    /// The pattern's port, if it names one.
    pub fn port(&self) -> Option<u16> {
        self.port
    }

    /// The same hosts, on this port.
    #[must_use]
    pub fn with_port(self, port: u16) -> Self {
        Self { port: Some(port), ..self }
    }

    /// The host, if it stands for just one.
    pub fn exact(&self) -> Option<Host> {
        match &self.hosts {
            Hosts::Name(name) => Some(Host::Name(name.clone())),
            Hosts::Range(range) if range.prefix_len() == range.max_prefix_len() => {
                Some(Host::Address(range.addr()))
            }
            _ => None,
        }
    }

    /// One of the hosts that it stands for.
    pub fn example(&self) -> Host {
        match &self.hosts {
            Hosts::Name(name) => Host::Name(name.clone()),
            Hosts::EndingIn(ending) => Host::Name(format!("any{ending}")),
            Hosts::Range(range) => Host::Address(range.addr()),
        }
    }

    /// The first and the last of its addresses, if it stands for addresses.
    pub fn addresses(&self) -> Option<std::ops::RangeInclusive<IpAddr>> {
        let Hosts::Range(range) = &self.hosts else { return None };
        Some(range.network()..=range.broadcast())
    }

    /// Whether it covers a host, on whatever port.
    pub fn matches_host(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::Name(own), Host::Name(name)) => own == name,
            (Hosts::EndingIn(ending), Host::Name(name)) => name.ends_with(ending),
            (Hosts::Range(range), Host::Address(address)) => range.contains(address),
            _ => false,
        }
    }

    /// Whether it covers a host and a port. Without a port of its own, it covers all.
    pub fn matches(&self, host: &Host, port: u16) -> bool {
        self.port.is_none_or(|own| own == port) && self.matches_host(host)
    }

    /// Of two patterns that cover one host, the narrower has the larger number.
    pub fn specificity(&self) -> usize {
        match &self.hosts {
            Hosts::Name(_) => usize::MAX,
            Hosts::EndingIn(ending) => ending.len(),
            Hosts::Range(range) => usize::from(range.prefix_len()) + 1,
        }
    }
}

impl FromStr for HostPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = |cause: &str| Error::invalid("host", format!("\"{text}\" {cause}"));
        let is_bare_ipv6 = !text.starts_with('[') && text.matches(':').count() > 1;
        let (hosts, port) = match text.rsplit_once(':') {
            Some((hosts, port)) if !is_bare_ipv6 && !text.ends_with(']') => {
                let port = port.parse().ok().filter(|port| *port > 0);
                (hosts, Some(port.ok_or_else(|| invalid("needs one port, from 1 to 65535"))?))
            }
            _ => (text, None),
        };
        let hosts = if hosts == "*" {
            Hosts::EndingIn(String::new())
        } else if let Some(Ok(Host::Name(parent))) = hosts.strip_prefix("*.").map(str::parse) {
            Hosts::EndingIn(format!(".{parent}"))
        } else if hosts.contains('*') || hosts.starts_with('.') {
            return Err(invalid("is no wildcard; write one like *.example.com"));
        } else if hosts.contains('/') {
            let range = hosts.replace(['[', ']'], "").parse::<IpNet>();
            Hosts::Range(unmapped(range.map_err(|_| invalid("is no range like 10.0.0.0/8"))?))
        } else {
            match hosts.parse()? {
                Host::Name(name) => Hosts::Name(name),
                Host::Address(address) => Hosts::Range(address.into()),
            }
        };
        Ok(Self { hosts, port })
    }
}

fn unmapped(range: IpNet) -> IpNet {
    let narrow = match (range.addr().to_canonical(), range.prefix_len().checked_sub(96)) {
        (IpAddr::V4(address), Some(length)) => Ipv4Net::new(address, length).ok(),
        _ => None,
    };
    narrow.map_or(range, IpNet::V4).trunc()
}

impl fmt::Display for HostPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.hosts, self.exact()) {
            (_, Some(host)) => host.fmt(formatter),
            (Hosts::Range(IpNet::V6(range)), _) => write!(formatter, "[{range}]"),
            (Hosts::Range(range), _) => range.fmt(formatter),
            (Hosts::EndingIn(name) | Hosts::Name(name), _) => write!(formatter, "*{name}"),
        }?;
        self.port.map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_pattern_covers_every_spelling_of_its_hosts_and_no_lookalike() {
        for (pattern, covered, not_covered) in [
            (
                "*.example.test",
                &["a.example.test", "A.B.Example.Test."][..],
                &["example.test", "badexample.test", "a.example.test.evil.test"][..],
            ),
            ("Bücher.test", &["xn--bcher-kva.test"], &["bucher.test"]),
            ("*", &["any.test"], &["192.0.2.1", "localhost"]),
            ("10.0.0.0/8:5432", &["10.1.2.3", "::ffff:10.1.2.3", "0xa.1"], &["11.0.0.0"]),
            ("[::ffff:10.0.0.0/104]", &["10.1.2.3"], &["11.0.0.0"]),
            ("[fd00::/8]:443", &["[fd12::1]"], &["fe00::1"]),
            ("localhost", &["127.0.0.1"], &["127.0.0.2"]),
        ] {
            let pattern: HostPattern = pattern.parse().unwrap();
            let covers = |host: &&str| pattern.matches_host(&host.parse().unwrap());
            assert!(covered.iter().all(covers) && !not_covered.iter().any(covers), "{pattern}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 4000, ..ProptestConfig::default() })]

        #[test]
        fn what_is_read_is_written_back_the_same(text in r"(\*\.|\[)?(A|ü|10|fd00|::|\.|\.|/8|\*){0,7}\]?(:[0-9]{1,5})?") {
            if let Ok(pattern) = text.parse::<HostPattern>() {
                prop_assert_eq!(pattern.to_string().parse::<HostPattern>().unwrap(), pattern);
            }
        }
    }
}
