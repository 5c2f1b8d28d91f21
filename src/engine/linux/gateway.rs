//! Every way through the wall of a box's network: the proxy, allowed ports of the host's loopback,
//! and published ports. The init opens sockets in the box's network and agbox serves them from outside.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::proxy::Proxy;
use super::relay::relay;
use crate::engine::{Network, NetworkMode};
use crate::environment::Environment;
use crate::error::Hint;

/// Above the range from which the kernel picks ports, and far from those that servers use.
const PREFERRED_PROXY_PORT: u16 = 63128;
/// Each takes two descriptors, of the usual 1024. Further ones wait their turn.
const MAX_CONNECTIONS: usize = 400;

/// Where to send a fresh pair of the box's sockets.
pub type SocketRequest = oneshot::Sender<Vec<OwnedFd>>;

pub struct Gateway {
    proxy: Option<(u16, Arc<Proxy>)>,
    host_ports: Vec<u16>,
    published: Vec<std::net::TcpListener>,
}

impl Gateway {
    pub fn new(network: &Network, env: &Environment) -> Result<Self> {
        let host_ports = network.host_loopback_ports()?;
        let is_free = |port: &u16| !host_ports.contains(port) && !network.publish.contains(port);
        let proxy = match (PREFERRED_PROXY_PORT..).find(is_free) {
            Some(port) if network.mode == NetworkMode::Open => {
                Some((port, Arc::new(Proxy::new(network.rules()?, env)?)))
            }
            _ => None,
        };
        let published = network.published_ports().into_iter().map(|port| {
            std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port))
                .with_context(|| format!("cannot publish port {port}"))
                .hint("stop whatever is using that port, or choose another above 1023")
        });
        Ok(Self { proxy, host_ports, published: published.collect::<Result<_>>()? })
    }

    pub fn proxy_port(&self) -> Option<u16> {
        self.proxy.as_ref().map(|(port, _)| *port)
    }

    /// The ports of the box's loopback that agbox answers.
    pub fn box_ports(&self) -> Vec<u16> {
        self.host_ports.iter().copied().chain(self.proxy_port()).collect()
    }

    pub fn refused_hosts(&self) -> Vec<String> {
        self.proxy.as_ref().map(|(_, proxy)| proxy.refused_hosts()).unwrap_or_default()
    }

    /// Serves until the runtime ends. The caller has the init answer the returned requests.
    pub fn serve(
        &mut self,
        box_listeners: impl Iterator<Item = OwnedFd>,
    ) -> Result<mpsc::Receiver<SocketRequest>> {
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        for listener in box_listeners.map(std::net::TcpListener::from) {
            let port = listener.local_addr()?.port();
            match self.proxy.clone().filter(|(proxy_port, _)| *proxy_port == port) {
                Some((_, proxy)) => {
                    accept(listener, &slots, move |client, slot| proxy.clone().serve(client, slot))
                }
                None => accept(listener, &slots, move |client, slot| async move {
                    if let Ok(server) = TcpStream::connect(&loopback(port)[..]).await {
                        join(client, server, slot).await;
                    }
                }),
            }?;
        }
        let (requests, receiver) = mpsc::channel(1);
        for listener in self.published.drain(..) {
            let (port, requests) = (listener.local_addr()?.port(), requests.clone());
            accept(listener, &slots, move |client, slot| {
                let server = connect_in_box(requests.clone(), port);
                async move {
                    if let Some(server) = server.await {
                        join(client, server, slot).await;
                    }
                }
            })?;
        }
        Ok(receiver)
    }
}

/// Servers that ask for `localhost` get one or the other.
pub fn loopback(port: u16) -> [SocketAddr; 2] {
    [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
}

fn accept<Served: Future<Output = ()> + Send + 'static>(
    listener: std::net::TcpListener,
    slots: &Arc<Semaphore>,
    serve: impl Fn(TcpStream, OwnedSemaphorePermit) -> Served + Send + 'static,
) -> Result<()> {
    listener.set_nonblocking(true)?;
    // Loopback has no bottleneck to pace for, and BBR's timers for that halve its speed.
    // Any user may choose Reno, and accepted connections inherit it.
    let _ = rustix::net::sockopt::set_tcp_congestion(&listener, "reno");
    let (listener, slots) = (TcpListener::from_std(listener)?, slots.clone());
    tokio::spawn(async move {
        loop {
            let Ok((client, _)) = listener.accept().await else {
                // Out of descriptors, most likely.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let Ok(slot) = slots.clone().acquire_owned().await else { return };
            let _ = client.set_nodelay(true);
            tokio::spawn(serve(client, slot));
        }
    });
    Ok(())
}

async fn connect_in_box(requests: mpsc::Sender<SocketRequest>, port: u16) -> Option<TcpStream> {
    let (request, sockets) = oneshot::channel();
    requests.send(request).await.ok()?;
    for (socket, address) in sockets.await.ok()?.into_iter().zip(loopback(port)) {
        if let Ok(stream) = TcpSocket::from_std_stream(socket.into()).connect(address).await {
            return Some(stream);
        }
    }
    None
}

async fn join(client: TcpStream, server: TcpStream, _slot: OwnedSemaphorePermit) {
    let _ = server.set_nodelay(true);
    relay(client.into(), server.into()).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn accepted_connections_are_not_paced() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let (sender, mut accepted) = mpsc::unbounded_channel();
        let hand_over = move |client, _| {
            sender.send(client).unwrap();
            async {}
        };
        accept(listener, &Arc::new(Semaphore::new(1)), hand_over).unwrap();
        let _near = TcpStream::connect(address).await.unwrap();
        let far = accepted.recv().await.unwrap();
        assert_eq!(rustix::net::sockopt::tcp_congestion(&far).unwrap(), "reno");
    }
}
