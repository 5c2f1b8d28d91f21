//! The user's own proxy, through which agbox's has to go, and the client side of `CONNECT`.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Request, Uri};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_socks::tcp::Socks5Stream;

use super::policy::Destination;
use crate::engine::linux::relay::Connection;
use crate::environment::Environment;
use crate::error::refusal;

const MAX_COMPLAINT_BYTES: usize = 4096;

pub struct Upstreams(Matcher);

impl Upstreams {
    /// Fails on a proxy that it cannot use, rather than go around it.
    pub fn new(env: &Environment) -> Result<Self> {
        let either =
            |name: &str| env.var(name).or(env.var(&name.to_uppercase())).unwrap_or_default();
        let usable = |name: &str| {
            let value = either(name);
            let alone = Matcher::builder().all(value).build_lossy();
            let found = alone.intercept(&Uri::from_static("http://example.com"));
            let scheme = found.as_ref().and_then(|proxy| proxy.uri().scheme_str());
            // The value is not repeated: it can hold a password.
            match value.is_empty() || matches!(scheme, Some("http" | "socks5" | "socks5h")) {
                true => Ok(value),
                false => Err(refusal(
                    format!("{} is not an http:// or socks5:// proxy", name.to_uppercase()),
                    "correct or unset it, or let the box use it directly with --network host",
                )),
            }
        };
        let (http, https) = (usable("http_proxy")?, usable("https_proxy")?);
        let all = if http.is_empty() || https.is_empty() { usable("all_proxy")? } else { "" };
        Ok(Self(
            Matcher::builder()
                .http(http)
                .https(https)
                .all(all)
                .no(either("no_proxy"))
                .build_lossy(),
        ))
    }

    pub fn find(&self, destination: &Destination, is_tunnel: bool) -> Option<Upstream> {
        let scheme = if is_tunnel { "https" } else { "http" };
        self.0.intercept(&format!("{scheme}://{destination}").parse().ok()?).map(Upstream)
    }
}

pub struct Upstream(Intercept);

impl Upstream {
    pub fn speaks_http(&self) -> bool {
        self.0.uri().scheme_str() == Some("http")
    }

    pub fn authorization(&self) -> Option<HeaderValue> {
        self.0.basic_auth().cloned()
    }

    /// A connection to the proxy if it speaks HTTP, and otherwise one through it.
    pub async fn connect(&self, destination: &Destination) -> Result<TcpStream> {
        let uri = self.0.uri();
        let port = uri.port_u16().unwrap_or(if self.speaks_http() { 80 } else { 1080 });
        let address = format!("{}:{port}", uri.host().unwrap_or_default());
        let stream = TcpStream::connect(address).await.context("cannot reach your own proxy")?;
        let target = destination.to_string();
        let socks = match self.0.raw_auth() {
            _ if self.speaks_http() => return Ok(stream),
            Some((user, password)) => {
                Socks5Stream::connect_with_password_and_socket(stream, target, user, password).await
            }
            None => Socks5Stream::connect_with_socket(stream, target).await,
        };
        Ok(socks.context("your own proxy refused")?.into_inner())
    }
}

/// Asks the HTTP proxy at the other end of `stream` for a tunnel to `authority`.
pub async fn tunnel(
    stream: TcpStream,
    authority: &str,
    authorization: Option<HeaderValue>,
) -> Result<Connection> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    let mut request =
        Request::connect(authority).header(HOST, authority).body(Empty::<Bytes>::new())?;
    request.headers_mut().extend(authorization.map(|value| (PROXY_AUTHORIZATION, value)));
    let response = sender.send_request(request).await?;
    let status = response.status();
    if status.is_success() {
        return super::unwrap_tunnel(hyper::upgrade::on(response).await?);
    }
    ensure!(response.headers().contains_key(super::OWN_REPLY), "the proxy answered {status}");
    let complaint = Limited::new(response.into_body(), MAX_COMPLAINT_BYTES).collect().await;
    let complaint = complaint.map_err(anyhow::Error::from_boxed)?.to_bytes();
    bail!("{}", String::from_utf8_lossy(&complaint).trim())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::host_rule::Host;

    fn upstreams(variables: &[(&str, &str)]) -> Result<Upstreams> {
        let mut env = Environment::for_test("/h".into(), "/w".into());
        env.vars.extend(variables.iter().map(|&(name, value)| (name.into(), value.into())));
        Upstreams::new(&env)
    }

    #[test]
    fn the_users_exceptions_go_direct() {
        let variables =
            [("HTTPS_PROXY", "http://me:pw@proxy.example:3128"), ("no_proxy", ".corp.example")];
        let upstreams = upstreams(&variables).unwrap();
        let find = |host, is_tunnel| {
            upstreams.find(&Destination { host: Host::parse(host).unwrap(), port: 443 }, is_tunnel)
        };
        assert_eq!(find("a.example", true).unwrap().authorization().unwrap(), "Basic bWU6cHc=");
        assert!(find("git.corp.example", true).is_none());
        assert!(find("a.example", false).is_none());
    }

    #[test]
    fn a_proxy_that_cannot_be_chained_is_an_error_that_keeps_its_password() {
        for value in ["https://me:secret@proxy.example", "secret secret"] {
            let error = upstreams(&[("https_proxy", value)]).err().unwrap();
            assert!(!format!("{error:#}").contains("secret"));
        }
    }
}
