//! The `--allow` language: which hosts and ports one rule stands for.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use anyhow::Result;

use crate::error::refusal;

const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

/// A name in lower case with no final dot, or an address with IPv4 never spelled as IPv6.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Host {
    Name(String),
    Address(IpAddr),
}

impl Host {
    /// Reads a host as a URL spells it, with IPv6 in brackets.
    pub fn parse(text: &str) -> Option<Self> {
        if let Some(inner) = text.strip_prefix('[') {
            let address: Ipv6Addr = inner.strip_suffix(']')?.parse().ok()?;
            return Some(Self::Address(address.to_canonical()));
        }
        if let Ok(address) = text.parse() {
            return Some(Self::Address(IpAddr::V4(address)));
        }
        let name = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            (1..=MAX_LABEL_BYTES).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        if name.len() > MAX_NAME_BYTES || !name.split('.').all(is_label) {
            return None;
        }
        let name = name.to_ascii_lowercase();
        // Resolvers read `127.1` and `0x7f000001` as addresses, so these are not names.
        let last = name.rsplit('.').next()?;
        let numeric = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
        (!numeric).then_some(Self::Name(name))
    }

    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name == "localhost" || name.ends_with(".localhost"),
            Self::Address(address) => address.is_loopback(),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => address.fmt(f),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

/// `host`, `*.host` or an address, each with an optional `:port`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostRule {
    host: Host,
    /// The rule is for the names beneath `host`, and not for `host` itself.
    subdomains: bool,
    port: Option<u16>,
}

impl HostRule {
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |hint: &str| {
            let shown: String = text.chars().take(MAX_NAME_BYTES).collect();
            refusal(format!("{shown:?} is not a host to allow"), hint)
        };
        let (pattern, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((pattern, port)) => (pattern, Some(port)),
            None => (text, None),
        };
        let beneath = pattern.strip_prefix("*.");
        let host = Host::parse(beneath.unwrap_or(pattern))
            .filter(|host| beneath.is_none() || matches!(host, Host::Name(_)))
            .ok_or_else(|| {
                invalid(
                    "write example.com, *.example.com, example.com:443, 192.0.2.1 or \
                     [2001:db8::1], in ASCII and with no scheme or path",
                )
            })?;
        let port = port.map(|port| parse_port(port).ok_or_else(|| invalid("ports are 1 to 65535")));
        let rule = Self { host, subdomains: beneath.is_some(), port: port.transpose()? };
        if rule.host.is_loopback() && rule.port.is_none() {
            return Err(invalid("name the port of the local service, as in localhost:11434"));
        }
        Ok(rule)
    }

    /// Whether the rule covers a host, spelled as in a URL, at a port.
    pub fn matches(&self, host: &str, port: u16) -> bool {
        let Some(host) = Host::parse(host) else { return false };
        let same_host = match (&self.host, &host) {
            (Host::Name(parent), Host::Name(name)) if self.subdomains => {
                name.strip_suffix(parent).is_some_and(|rest| rest.ends_with('.'))
            }
            (own, other) if own.is_loopback() && other.is_loopback() => {
                own == other || (is_plain_loopback(own) && is_plain_loopback(other))
            }
            (own, other) => own == other,
        };
        same_host && self.port.is_none_or(|own| own == port)
    }

    /// The port of the host's loopback that this rule opens, if it opens one.
    pub fn loopback_port(&self) -> Option<u16> {
        self.port.filter(|_| is_plain_loopback(&self.host))
    }
}

/// `localhost`, `127.0.0.1` and `[::1]` are one place to a user.
fn is_plain_loopback(host: &Host) -> bool {
    match host {
        Host::Name(_) => host.is_loopback(),
        Host::Address(IpAddr::V4(address)) => address.octets() == [127, 0, 0, 1],
        Host::Address(IpAddr::V6(address)) => address.is_loopback(),
    }
}

fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|&port| port != 0 && !text.starts_with('+'))
}

impl FromStr for HostRule {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text)
    }
}

impl fmt::Display for HostRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.subdomains { "*." } else { "" }, self.host)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const NAME: &str = "([a-z0-9_-]{1,8}\\.){0,3}[a-k]{1,6}";

    fn matches(rule: &str, host: &str, port: u16) -> bool {
        HostRule::parse(rule).unwrap().matches(host, port)
    }

    #[test]
    fn spellings_of_one_host_match() {
        assert!(matches("Example.COM.", "example.com", 22));
        assert!(matches("192.0.2.1", "[::ffff:192.0.2.1]", 80));
        assert!(matches("[2001:db8::1]:443", "[2001:DB8:0::1]", 443));
        assert!(matches("localhost:8080", "127.0.0.1", 8080));
        assert!(matches("127.0.0.1:8080", "[::1]", 8080));
        assert!(!matches("localhost:8080", "127.0.0.53", 8080));
        assert!(!matches("localhost:8080", "localhost", 8081));
    }

    #[test]
    fn what_is_not_a_rule_is_refused_with_advice() {
        let long = "a.".repeat(200) + "com";
        let bad = "|*|*.|a.*.b|*a.b|https://a.b|a.b/c|a b|a..b|a:|a:0|a:+1|a:65536|::1|[a]|\
                   *.192.0.2.1|127.1|0x7f000001|localhost|127.0.0.1|é.example|me@a.b";
        for text in bad.split('|').chain([long.as_str()]) {
            let error = HostRule::parse(text).expect_err(text);
            assert_eq!(crate::error::hints(&error).count(), 1, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_accepted_rule_reads_back_the_same(
            text in "(\\*\\.)?([a-cA-C0-2.:*é\\[\\]]{0,9}|\\[[0-9a-f]{0,2}::[0-9f]{0,4}\\])(:[0-9]{1,5})?",
        ) {
            if let Ok(rule) = HostRule::parse(&text) {
                prop_assert_eq!(HostRule::parse(&rule.to_string()).unwrap(), rule);
            }
        }

        #[test]
        fn a_name_matches_itself_alone(name in NAME, other in NAME, port in 1..u16::MAX) {
            prop_assert_eq!(matches(&name, &other, port), name == other);
            let with_port = format!("{name}:{port}");
            prop_assert!(matches(&with_port, &name.to_uppercase(), port));
            prop_assert!(!matches(&with_port, &name, port + 1));
        }

        #[test]
        fn a_wildcard_matches_only_whole_labels_beneath(name in NAME, label in "[m-z]{1,5}") {
            let covers = |host: String| matches(&format!("*.{name}"), &host, 443);
            let outside = [name.clone(), format!("{label}{name}"), format!("a.{name}.{label}")];
            let beneath = format!("{label}.{name}");
            prop_assert!(covers(beneath));
            prop_assert!(!outside.into_iter().any(covers));
        }
    }
}
