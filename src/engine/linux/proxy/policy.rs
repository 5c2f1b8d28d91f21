//! Which destinations a box may reach, as pure functions of the rules and of addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::engine::HostRule;
use crate::engine::host_rule::Host;

/// Cloud services that hand out the machine's credentials and are not link-local.
const METADATA_SERVICES: [IpAddr; 4] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

#[derive(Clone, Debug)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl std::fmt::Display for Destination {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl Destination {
    /// The `--allow` value that names this: the host alone for the web's ports.
    fn as_rule(&self) -> String {
        match matches!(self.port, 80 | 443) && !self.host.is_loopback() {
            true => self.host.to_string(),
            false => self.to_string(),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: &'static str,
    /// The `--allow` values that would admit the destination.
    pub rules: Vec<String>,
}

pub struct Policy {
    pub rules: Vec<HostRule>,
}

impl Policy {
    fn names(&self, destination: &Destination) -> bool {
        let host = destination.host.to_string();
        self.rules.iter().any(|rule| rule.matches(&host, destination.port))
    }

    /// Comes before any look-up, because a query for a name can itself carry data out.
    pub fn check_host(&self, destination: &Destination) -> Result<(), Refusal> {
        match self.rules.is_empty() || self.names(destination) {
            true => Ok(()),
            false => Err(Refusal {
                reason: "it is not an allowed host",
                rules: vec![destination.as_rule()],
            }),
        }
    }

    /// Those of the destination's addresses that may be dialled. A rule for a name does not admit
    /// a local address: whoever controls the name's records could point it anywhere.
    pub fn check_addresses(
        &self,
        destination: &Destination,
        addresses: &[IpAddr],
        own: &[IpAddr],
    ) -> Result<Vec<IpAddr>, Refusal> {
        let at = |address: IpAddr| Destination {
            host: Host::Address(address.to_canonical()),
            port: destination.port,
        };
        let admitted = |&address: &IpAddr| !is_local(address, own) || self.names(&at(address));
        let admitted: Vec<_> = addresses.iter().copied().filter(admitted).collect();
        let Some(&first) = addresses.first().filter(|_| admitted.is_empty()) else {
            return Ok(admitted);
        };
        let mut rules = Vec::new();
        if destination.host.is_loopback() {
            rules.push(destination.to_string());
        } else {
            rules.push(at(first).to_string());
            if matches!(destination.host, Host::Name(_)) && !self.names(destination) {
                rules.push(destination.as_rule());
            }
        }
        Err(Refusal { reason: "it is this machine or a link-local address", rules })
    }
}

/// Whether an address leads to this machine, whose interfaces have `own`, or no further than its link.
pub fn is_local(address: IpAddr, own: &[IpAddr]) -> bool {
    let special = match address {
        IpAddr::V4(v4) => v4.is_link_local() || v4.is_broadcast() || v4.octets()[0] == 0,
        IpAddr::V6(v6) => {
            v6.is_unicast_link_local()
                || embedded_ipv4(v6).is_some_and(|v4| is_local(v4.into(), own))
        }
    };
    special
        || address.is_loopback()
        || address.is_multicast()
        || METADATA_SERVICES.contains(&address)
        || own.contains(&address)
}

/// The IPv4 address in a mapped, compatible or NAT64 address.
fn embedded_ipv4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let is_nat64 = address.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0];
    address.to_ipv4().or(is_nat64.then(|| Ipv4Addr::from_bits(address.to_bits() as u32)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(list: &str) -> Vec<IpAddr> {
        list.split_whitespace().map(|address| address.parse().unwrap()).collect()
    }

    /// What may be dialled when `host` resolves to `resolved`, or else the rules that would help.
    fn decide(
        rules: &[String],
        host: &str,
        port: u16,
        resolved: &str,
    ) -> Result<Vec<IpAddr>, Vec<String>> {
        let policy = Policy { rules: rules.iter().map(|rule| rule.parse().unwrap()).collect() };
        let destination = Destination { host: Host::parse(host).unwrap(), port };
        let own = addresses("192.0.2.7");
        policy
            .check_host(&destination)
            .and_then(|()| policy.check_addresses(&destination, &addresses(resolved), &own))
            .map_err(|refusal| refusal.rules)
    }

    #[test]
    fn every_spelling_of_a_local_address_is_local() {
        let own = addresses("192.0.2.7 2001:db8::7");
        let local = "127.0.0.1 127.9.9.9 0.0.0.0 0.1.2.3 169.254.1.1 224.0.0.1 255.255.255.255 :: ::1 \
                     fe80::1 ff02::1 ::ffff:127.0.0.1 ::ffff:169.254.1.1 ::127.0.0.1 64:ff9b::7f00:1 \
                     192.0.2.7 ::ffff:192.0.2.7 2001:db8::7 fd00:ec2::254";
        for address in addresses(local) {
            assert!(is_local(address, &own), "{address}");
        }
        for address in
            addresses("192.0.2.8 10.1.2.3 2001:db8::8 ::ffff:192.0.2.8 64:ff9b::c000:208")
        {
            assert!(!is_local(address, &own), "{address}");
        }
    }

    #[test]
    fn an_allowed_name_cannot_be_pointed_at_this_machine() {
        let rules = ["*.example.com".to_owned()];
        assert_eq!(
            decide(&rules, "a.example.com", 443, "127.0.0.1"),
            Err(vec!["127.0.0.1:443".into()])
        );
        assert_eq!(
            decide(&rules, "a.example.com", 443, "::1 192.0.2.8"),
            Ok(addresses("192.0.2.8"))
        );
        assert_eq!(decide(&rules, "192.0.2.8", 443, "192.0.2.8"), Err(vec!["192.0.2.8".into()]));
    }

    #[test]
    fn the_suggested_rules_admit_what_was_refused() {
        for (rules, host, port, resolved) in [
            (vec![], "localhost", 80, "127.0.0.1 ::1"),
            (vec![], "[::ffff:127.0.0.2]", 8080, "127.0.0.2"),
            (vec![], "own.example", 443, "192.0.2.7"),
            (vec![], "[fe80::1]", 22, "fe80::1"),
            (vec!["a.example".to_owned()], "b.example", 443, "192.0.2.8"),
            (vec!["a.example:443".to_owned()], "a.example", 22, "192.0.2.8"),
        ] {
            let suggested = decide(&rules, host, port, resolved).unwrap_err();
            assert!(decide(&[rules, suggested].concat(), host, port, resolved).is_ok(), "{host}");
        }
    }
}
