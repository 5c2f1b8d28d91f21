//! The HTTP proxy that is a box's only way out. It resolves names itself, and dials only addresses
//! that it has checked.

mod client;
mod policy;
mod upstream;

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::{CONNECTION, CONTENT_TYPE, HOST, HeaderMap, PROXY_AUTHORIZATION};
use hyper::upgrade::Upgraded;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use indexmap::IndexSet;
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

pub use self::client::main as connect_main;
use self::policy::{Destination, Policy, Refusal};
use self::upstream::{Upstream, Upstreams};
use super::relay::{Connection, relay};
use crate::engine::HostRule;
use crate::engine::host_rule::Host;
use crate::environment::Environment;

/// Marks a reply as the proxy's own, and not the destination's.
const OWN_REPLY: &str = "x-agbox-proxy";
const CONNECT_PATIENCE: Duration = Duration::from_secs(30);
/// How long one address has before the next is tried alongside it.
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);
/// Behind another proxy, this machine may be unable to resolve outside names at all.
const OPTIONAL_LOOKUP_PATIENCE: Duration = Duration::from_secs(2);
const MAX_REFUSALS_KEPT: usize = 100;
/// Headers that concern one connection, and not the request.
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];

type Reply = Response<Either<Incoming, Full<Bytes>>>;

enum Failure {
    Refused(Refusal),
    Unreachable(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Unreachable(error.into())
    }
}

pub struct Proxy {
    policy: Policy,
    upstreams: Upstreams,
    refused: Mutex<IndexSet<String>>,
}

impl Proxy {
    pub fn new(rules: Vec<HostRule>, env: &Environment) -> Result<Self> {
        Ok(Self {
            policy: Policy { rules },
            upstreams: Upstreams::new(env)?,
            refused: Mutex::default(),
        })
    }

    pub fn refused_hosts(&self) -> Vec<String> {
        self.refused.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }

    /// Serves one connection from the box, which counts against the limit for as long as `slot` lives.
    pub async fn serve(self: Arc<Self>, client: TcpStream, slot: OwnedSemaphorePermit) {
        let slot = Arc::new(slot);
        let service = hyper::service::service_fn(|request| {
            self.answer(request, slot.clone()).map(Ok::<_, Infallible>)
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        server.preserve_header_case(true).auto_date_header(false).half_close(true);
        let _ = server.serve_connection(TokioIo::new(client), service).with_upgrades().await;
    }

    async fn answer(&self, request: Request<Incoming>, slot: Arc<OwnedSemaphorePermit>) -> Reply {
        let Some(destination) = destination(&request) else {
            let text = "this is agbox's proxy; it takes CONNECT host:port and http:// URLs. \
                        Other protocols need --network host";
            return own_reply(StatusCode::BAD_REQUEST, text);
        };
        let result = match *request.method() {
            Method::CONNECT => self.tunnel(request, &destination, slot).await,
            _ => self.forward(request, &destination).await,
        };
        result.unwrap_or_else(|failure| match failure {
            Failure::Refused(refusal) => self.refuse(&destination, refusal),
            Failure::Unreachable(error) => own_reply(
                StatusCode::BAD_GATEWAY,
                &format!("agbox cannot reach {destination}: {error:#}"),
            ),
        })
    }

    fn refuse(&self, destination: &Destination, Refusal { reason, rules }: Refusal) -> Reply {
        let flags: String = rules.iter().map(|rule| format!(" --allow {rule}")).collect();
        let mut refused = self.refused.lock().unwrap_or_else(PoisonError::into_inner);
        refused.extend(rules);
        refused.truncate(MAX_REFUSALS_KEPT);
        let text =
            format!("agbox refused {destination}: {reason}. To admit it, run agbox with{flags}");
        own_reply(StatusCode::FORBIDDEN, &text)
    }

    async fn tunnel(
        &self,
        request: Request<Incoming>,
        destination: &Destination,
        slot: Arc<OwnedSemaphorePermit>,
    ) -> Result<Reply, Failure> {
        let (stream, upstream) = self.connect(destination, true).await?;
        let server = match upstream {
            None => stream.into(),
            Some(upstream) => {
                let authority = destination.to_string();
                let tunnel = upstream::tunnel(stream, &authority, upstream.authorization());
                timeout(CONNECT_PATIENCE, tunnel).await??
            }
        };
        tokio::spawn(async move {
            if let Ok(Ok(client)) = hyper::upgrade::on(request).await.map(unwrap_tunnel) {
                relay(client, server).await;
            }
            drop(slot);
        });
        Ok(Response::new(Either::Right(Full::default())))
    }

    async fn forward(
        &self,
        mut request: Request<Incoming>,
        destination: &Destination,
    ) -> Result<Reply, Failure> {
        let (stream, upstream) = self.connect(destination, false).await?;
        remove_hop_by_hop(request.headers_mut());
        // The host that was checked is the one that a shared server is asked for.
        let host = if destination.port == 80 {
            destination.host.to_string()
        } else {
            destination.to_string()
        };
        request.headers_mut().insert(HOST, host.parse()?);
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let path = if path.starts_with('/') { path.to_owned() } else { format!("/{path}") };
        *request.uri_mut() = match upstream {
            Some(upstream) => {
                request
                    .headers_mut()
                    .extend(upstream.authorization().map(|value| (PROXY_AUTHORIZATION, value)));
                format!("http://{host}{path}").parse()?
            }
            None => path.parse()?,
        };
        let mut client = hyper::client::conn::http1::Builder::new();
        let (mut sender, connection) =
            client.preserve_header_case(true).handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let mut response = sender.send_request(request).await?;
        remove_hop_by_hop(response.headers_mut());
        Ok(response.map(Either::Left))
    }

    /// A connection to the destination, or to the returned HTTP proxy, which has yet to be asked for it.
    async fn connect(
        &self,
        destination: &Destination,
        is_tunnel: bool,
    ) -> Result<(TcpStream, Option<Upstream>), Failure> {
        self.policy.check_host(destination).map_err(Failure::Refused)?;
        let upstream = self.upstreams.find(destination, is_tunnel);
        let addresses = match upstream {
            None => resolve(destination).await.context("cannot resolve the name")?,
            Some(_) => {
                let resolved = timeout(OPTIONAL_LOOKUP_PATIENCE, resolve(destination)).await;
                resolved.ok().and_then(Result::ok).unwrap_or_default()
            }
        };
        let own = own_addresses()?;
        let admitted =
            self.policy.check_addresses(destination, &addresses, &own).map_err(Failure::Refused)?;
        // To another proxy, a local address would mean a different machine.
        let upstream =
            upstream.filter(|_| !addresses.iter().any(|&address| policy::is_local(address, &own)));
        let stream = match &upstream {
            Some(upstream) => timeout(CONNECT_PATIENCE, upstream.connect(destination)).await??,
            None => timeout(CONNECT_PATIENCE, dial(&admitted, destination.port)).await??,
        };
        stream.set_nodelay(true)?;
        Ok((stream, upstream.filter(Upstream::speaks_http)))
    }
}

fn destination(request: &Request<Incoming>) -> Option<Destination> {
    let uri = request.uri();
    let port = match (request.method(), uri.scheme_str()) {
        (&Method::CONNECT, _) => uri.port_u16()?,
        (_, Some("http")) => uri.port_u16().unwrap_or(80),
        _ => return None,
    };
    Some(Destination { host: Host::parse(uri.host()?).filter(|_| port != 0)?, port })
}

async fn resolve(destination: &Destination) -> std::io::Result<Vec<IpAddr>> {
    let found: Vec<SocketAddr> = match &destination.host {
        Host::Address(address) => return Ok(vec![*address]),
        host if host.is_loopback() => super::gateway::loopback(destination.port).into(),
        Host::Name(name) => {
            tokio::net::lookup_host((name.as_str(), destination.port)).await?.collect()
        }
    };
    Ok(found.iter().map(SocketAddr::ip).collect())
}

/// Read for each connection, since a VPN or a new network changes them.
fn own_addresses() -> Result<Vec<IpAddr>> {
    let interfaces = nix::ifaddrs::getifaddrs().context("cannot list this machine's addresses")?;
    let addresses = interfaces.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
        v4.or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    });
    Ok(addresses.collect())
}

/// The first address to answer, so that a broken IPv6 route costs only a moment.
async fn dial(addresses: &[IpAddr], port: u16) -> Result<TcpStream> {
    anyhow::ensure!(!addresses.is_empty(), "the name has no address");
    let attempts = addresses.iter().zip(0..).map(|(&address, turn)| {
        Box::pin(async move {
            if turn > 0 {
                tokio::time::sleep(NEXT_ADDRESS_DELAY * turn).await;
            }
            TcpStream::connect((address, port)).await
        })
    });
    Ok(futures_util::future::select_ok(attempts).await?.0)
}

/// Takes a connection back from hyper.
fn unwrap_tunnel(upgraded: Upgraded) -> Result<Connection> {
    let parts = upgraded.downcast::<TokioIo<TcpStream>>();
    let parts = parts.map_err(|_| anyhow!("the tunnel is not a TCP connection"))?;
    Ok(Connection { stream: parts.io.into_inner(), read_ahead: parts.read_buf })
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let listed = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<String> =
        listed.flat_map(|list| list.split(',')).map(|name| name.trim().to_owned()).collect();
    for name in listed.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

fn own_reply(status: StatusCode, text: &str) -> Reply {
    let mut reply = Response::builder()
        .status(status)
        .header(OWN_REPLY, "1")
        .header(CONTENT_TYPE, "text/plain");
    // Most clients show nothing but the status line of a failed CONNECT.
    if let Ok(phrase) = hyper::ext::ReasonPhrase::try_from(text.as_bytes()) {
        reply = reply.extension(phrase);
    }
    reply.body(Either::Right(format!("{text}\n").into())).expect("the headers are constants")
}

#[cfg(test)]
mod tests;
