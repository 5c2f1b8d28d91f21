//! What each network mode can honour, and the proxy variables that go with it.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{BoxSpec, HostRule, Network, NetworkMode};
use crate::environment::Environment;
use crate::error::refusal;

/// The most `--publish` ports, and the most `--allow localhost:PORT` rules, of one box.
pub(super) const MAX_PORTS: usize = 64;

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];

impl Network {
    /// Refuses rules that are malformed or that the mode would have to ignore.
    pub fn check(&self) -> Result<()> {
        if !self.allow.is_empty() && self.mode != NetworkMode::Open {
            return Err(refusal(
                "--allow works only with --network open",
                "other modes do not go through agbox's proxy; drop one of the two settings",
            ));
        }
        if !self.publish.is_empty() && matches!(self.mode, NetworkMode::None | NetworkMode::Host) {
            return Err(refusal(
                "--publish works only with --network open or bridge",
                "`none` has no network and `host` needs no publishing; drop one of the two settings",
            ));
        }
        let local = self.host_loopback_ports()?;
        if self.publish.contains(&0) {
            return Err(refusal("cannot publish port 0", "ports are 1 to 65535"));
        }
        if self.publish.len().max(local.len()) > MAX_PORTS {
            return Err(refusal(
                format!("a box can publish, and can be allowed, at most {MAX_PORTS} local ports"),
                "name fewer, or use --network host",
            ));
        }
        match local.iter().find(|port| self.publish.contains(port)) {
            Some(port) => Err(refusal(
                format!("port {port} is both published and allowed on localhost"),
                "keep --publish for a server in the box, or --allow for one on the host",
            )),
            None => Ok(()),
        }
    }

    pub(super) fn rules(&self) -> Result<Vec<HostRule>> {
        self.allow.iter().map(|rule| HostRule::parse(rule)).collect()
    }

    /// The ports of the host's loopback that the rules open to the box.
    pub(super) fn host_loopback_ports(&self) -> Result<Vec<u16>> {
        Ok(distinct(self.rules()?.iter().filter_map(HostRule::loopback_port)))
    }

    pub(super) fn published_ports(&self) -> Vec<u16> {
        distinct(self.publish.iter().copied())
    }
}

fn distinct(ports: impl Iterator<Item = u16>) -> Vec<u16> {
    ports.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

/// The command's variables: the spec's, with agbox's proxy if it listens on a port of the box, or
/// else the user's own wherever the box has a network that could reach it.
pub(super) fn variables(
    spec: &BoxSpec,
    env: &Environment,
    proxy_port: Option<u16>,
) -> BTreeMap<String, String> {
    let mut variables = spec.env.clone();
    for name in PROXY_VARIABLES {
        for spelling in [name.to_owned(), name.to_uppercase()] {
            match (proxy_port, env.var(&spelling)) {
                (Some(_), _) if name == "all_proxy" => drop(variables.remove(&spelling)),
                (Some(_), _) if name == "no_proxy" => {
                    variables.insert(spelling, "localhost,127.0.0.1,0.0.0.0,::1".to_owned());
                }
                (Some(port), _) => {
                    variables.insert(spelling, format!("http://127.0.0.1:{port}"));
                }
                (None, Some(value)) if reachable(spec.network.mode, value, name) => {
                    variables.entry(spelling).or_insert_with(|| value.to_owned());
                }
                (None, _) => {}
            }
        }
    }
    if proxy_port.is_some() {
        variables.insert("NODE_USE_ENV_PROXY".to_owned(), "1".to_owned());
    }
    variables
}

/// Behind a bridge, a proxy on the host's loopback would be looked for in the box.
fn reachable(mode: NetworkMode, value: &str, name: &str) -> bool {
    let on_loopback = || {
        let uri = value.parse::<hyper::Uri>().ok();
        let host = uri.and_then(|uri| super::host_rule::Host::parse(uri.host()?));
        name != "no_proxy" && host.is_some_and(|host| host.is_loopback())
    };
    match mode {
        NetworkMode::None => false,
        NetworkMode::Host => true,
        NetworkMode::Open | NetworkMode::Bridge => !on_loopback(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn network(mode: NetworkMode, allow: &[&str], publish: &[u16]) -> Network {
        let allow = allow.iter().map(ToString::to_string).collect();
        Network { mode, allow, publish: publish.to_vec() }
    }

    #[test]
    fn a_mode_refuses_what_it_cannot_honour() {
        use NetworkMode::{Bridge, Host, None, Open};
        for (mode, allows, publishes) in
            [(Open, true, true), (Bridge, false, true), (Host, false, false), (None, false, false)]
        {
            assert_eq!(network(mode, &["example.com"], &[]).check().is_ok(), allows);
            assert_eq!(network(mode, &[], &[3000]).check().is_ok(), publishes);
        }
        assert!(network(Open, &["localhost:3000"], &[3000]).check().is_err());
    }

    #[test]
    fn the_users_proxy_reaches_only_a_box_that_can_use_it() {
        let mut env = Environment::for_test("/h".into(), "/w".into());
        env.vars.insert("HTTPS_PROXY".into(), "http://me:secret@localhost:3128".into());
        let https_proxy = |mode, port| {
            let spec = BoxSpec { network: network(mode, &[], &[]), ..BoxSpec::for_test() };
            variables(&spec, &env, port).remove("HTTPS_PROXY")
        };
        assert_eq!(https_proxy(NetworkMode::Host, None).as_deref(), env.var("HTTPS_PROXY"));
        assert_eq!(https_proxy(NetworkMode::Open, Some(9)).unwrap(), "http://127.0.0.1:9");
        assert_eq!(https_proxy(NetworkMode::Bridge, None), None);
        assert_eq!(https_proxy(NetworkMode::None, None), None);
    }
}
