//! What a box can reach, shown with listeners in a network of the test's own.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use crate::support::{Cmd, Listener, Network, World, eventually};

cases!(everywhere:
    by_default_the_outside_is_in_reach_and_the_host_is_not,
    only_allowed_hosts_are_reached,
    an_allowed_local_port_is_reached_and_no_other,
    a_large_download_arrives_whole,
    no_network_means_none,
    the_host_network_is_that_of_the_engine,
    git_over_ssh_reaches_the_outside,
    a_published_port_is_served_on_the_loopback_of_the_host,
);
cases!(native:
    hosts_can_be_allowed_in_the_config,
    the_proxy_of_the_user_is_used,
    the_loopback_has_large_packets_where_the_kernel_offers_them,
);

/// Ignores the proxy variables.
const DIRECT: &str = "--noproxy '*'";
/// Asks the proxy even for loopback.
const PROXIED: &str = "--noproxy ''";
/// Asks the proxy for a tunnel, as HTTPS does.
const TUNNELLED: &str = "--noproxy '' --proxytunnel";

/// Fetches each of `(curl's options, host, port)` in one box, printing a line for each.
fn fetch(world: &World, requests: &[(&str, &str, u16)]) -> Cmd {
    let line = |(options, host, port): &(&str, &str, u16)| {
        format!("curl -sf -m 20 {options} http://{host}:{port}/ || printf refused; echo\n")
    };
    world.shell(&requests.iter().map(line).collect::<String>())
}

fn by_default_the_outside_is_in_reach_and_the_host_is_not(world: &World) {
    Network::around(world, |Network { outside, host }| {
        let mut forbidden = Vec::new();
        for way in [DIRECT, PROXIED, TUNNELLED] {
            let names = ["127.0.0.1", "localhost", "loopback.test", "0.0.0.0", Network::HOST];
            forbidden.extend(names.map(|name| (way, name, host.port)));
            forbidden.push((way, "[::ffff:127.0.0.1]", host.port));
            forbidden.push((way, Network::LINK_LOCAL, outside.port));
        }
        let answers = fetch(world, &forbidden).succeeds().text();
        assert_eq!(answers, vec!["refused"; forbidden.len()].join("\n"));
        assert_eq!((host.heard(), outside.heard()), (vec![], vec![]));

        let open = [("", "other.test", outside.port), (TUNNELLED, Network::OTHER, outside.port)];
        assert_eq!(fetch(world, &open).succeeds().text(), "outside\noutside");

        let _service = UnixListener::bind_addr(&SocketAddr::from_abstract_name("service").unwrap());
        let connect = "import socket; socket.socket(socket.AF_UNIX).connect('\\0service')";
        let connect = format!("/usr/bin/python3 -c \"{connect}\"");
        world.sh(&connect);
        world.shell(&connect).exits(1).says("ConnectionRefusedError");
    });
}

fn only_allowed_hosts_are_reached(world: &World) {
    Network::around(world, |Network { outside, .. }| {
        let allow = ["--allow", "allowed.test", "--allow", "*.allowed.test"];
        let port = outside.port;
        let forbidden = [
            ("", "other.test", port),
            ("", "notallowed.test", port),
            (TUNNELLED, "other.test", port),
            ("", Network::OTHER, port),
            (DIRECT, Network::OTHER, port),
            (DIRECT, Network::ALLOWED, port),
        ];
        let refused = fetch(world, &forbidden).with(&allow).succeeds().says("--allow other.test");
        assert_eq!(refused.text(), vec!["refused"; forbidden.len()].join("\n"));
        assert!(outside.heard().is_empty());
        let allowed = [("", "allowed.test", port), (TUNNELLED, "api.allowed.test", port)];
        assert_eq!(fetch(world, &allowed).with(&allow).succeeds().text(), "outside\noutside");
    });
}

fn an_allowed_local_port_is_reached_and_no_other(world: &World) {
    let [model, database] =
        ["model", "database"].map(|name| Listener::start("127.0.0.1", |_| name.into()));
    let requests = [
        ("", "localhost", model.port),
        (DIRECT, "127.0.0.1", model.port),
        (PROXIED, "localhost", database.port),
        (DIRECT, "127.0.0.1", database.port),
    ];
    let run = fetch(world, &requests).with(&["--allow", &format!("localhost:{}", model.port)]);
    assert_eq!(run.succeeds().text(), "model\nmodel\nrefused\nrefused");
    assert!(database.heard().is_empty());
}

fn a_large_download_arrives_whole(world: &World) {
    const LINES: u32 = 3_000_000;
    let server = Listener::start("127.0.0.1", |_| (1..=LINES).map(|n| format!("{n}\n")).collect());
    let address = format!("127.0.0.1:{}", server.port);
    let compare = |way| format!("curl -sf {way} http://{address}/ | cmp - /tmp/sent || exit\n");
    let script =
        format!("seq {LINES} > /tmp/sent\n{}", [DIRECT, PROXIED, TUNNELLED].map(compare).concat());
    world.shell(&script).with(&["--allow", &address]).succeeds();
}

fn the_loopback_has_large_packets_where_the_kernel_offers_them(world: &World) {
    // Older versions of `ip` do not show `gso_ipv4_max_size`.
    let ask = "/usr/bin/python3 -c \"
import socket, struct
kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
kernel.send(struct.pack('IHH12xI8x', 32, 18, 1, 1))
value = kernel.recv(9999).partition(struct.pack('HH', 8, 63))[2]
print(struct.unpack_from('I', value)[0] >> 10 if value else 'unknown')\"";
    let expected = if world.sh(ask) == "unknown" { "unknown" } else { "511" };
    assert_eq!(world.shell(ask).succeeds().text(), expected);
}

fn no_network_means_none(world: &World) {
    Network::around(world, |Network { outside, host }| {
        let requests = [("", Network::OTHER, outside.port), ("", "127.0.0.1", host.port)];
        let run = fetch(world, &requests).with(&["--network", "none"]);
        assert_eq!(run.succeeds().text(), "refused\nrefused");
    });
}

fn the_host_network_is_that_of_the_engine(world: &World) {
    let engine = world.setup.engine.socket().map_or("thread-self".to_owned(), |socket| {
        let peer = rustix::net::sockopt::socket_peercred(UnixStream::connect(socket).unwrap());
        peer.unwrap().pid.as_raw_nonzero().to_string()
    });
    let namespace = std::fs::read_link(format!("/proc/{engine}/ns/net")).unwrap();
    let run = world.shell("readlink /proc/self/ns/net").with(&["--network", "host"]);
    assert_eq!(run.succeeds().text(), namespace.to_str().unwrap());
}

fn git_over_ssh_reaches_the_outside(world: &World) {
    Network::around(world, |Network { outside, .. }| {
        let run = world.shell(&format!("git ls-remote ssh://git@other.test:{}/x", outside.port));
        let run = run.finish();
        assert!(outside.heard().iter().any(|line| line.starts_with("SSH-2.0")), "{run}");
    });
}

fn a_published_port_is_served_on_the_loopback_of_the_host(world: &World) {
    Network::around(world, |_| {
        world.write("shop/index.html", "dev server");
        let serve = "exec /usr/bin/python3 -u -m http.server --bind 127.0.0.1 8000";
        let run = world.shell(serve).with(&["--publish", "8000"]).spawn().once_it_prints("Serving");
        let get = |host| world.command("curl").with(&["-sf", &format!("http://{host}:8000/")]);
        let page = || Some(get("127.0.0.1").finish()).filter(|page| page.code == 0);
        eventually(|| "the published port".to_owned(), page).prints("dev server");
        get(Network::HOST).exits(7);
        run.signal(nix::sys::signal::Signal::SIGTERM);
        run.finish();
    });
}

fn hosts_can_be_allowed_in_the_config(world: &World) {
    Network::around(world, |Network { outside, .. }| {
        world.configure("allow = [\"allowed.test\"]\n");
        let requests = [("", "allowed.test", outside.port), ("", "other.test", outside.port)];
        assert_eq!(fetch(world, &requests).succeeds().text(), "outside\nrefused");
    });
}

fn the_proxy_of_the_user_is_used(world: &World) {
    Network::around(world, |Network { host: proxy, outside }| {
        let address = format!("http://127.0.0.1:{}", proxy.port);
        let run = fetch(world, &[("", "other.test", outside.port)]);
        run.env("http_proxy", &address).env("https_proxy", &address).succeeds();
        assert!(
            proxy.heard().iter().any(|line| line.contains("other.test")),
            "{:?}",
            proxy.heard()
        );
        assert!(outside.heard().is_empty());
    });
}
