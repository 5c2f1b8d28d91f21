//! ssh's `ProxyCommand` in a box: joins stdin and stdout to a host through agbox's proxy.

use std::io::{stdin, stdout};
use std::net::{Ipv4Addr, Shutdown};

use anyhow::{Result, bail};
use tokio::net::TcpStream;

use super::upstream;
use crate::engine::linux::streams::copy;
use crate::engine::terminal;

pub fn main(arguments: &[String]) -> Result<()> {
    let [proxy_port, host, port] = arguments else {
        bail!("expected a proxy's port, a host and a port")
    };
    let authority =
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    let (server, greeting) = crate::engine::runtime()?.block_on(async {
        let proxy = TcpStream::connect((Ipv4Addr::LOCALHOST, proxy_port.parse()?)).await?;
        proxy.set_nodelay(true)?;
        let tunnel = upstream::tunnel(proxy, &authority, None).await?;
        anyhow::Ok((tunnel.stream.into_std()?, tunnel.read_ahead))
    })?;
    let sending = server.try_clone()?;
    std::thread::spawn(move || {
        copy(stdin(), &sending).and_then(|()| sending.shutdown(Shutdown::Write))
    });
    terminal::write_all(stdout(), &greeting)?;
    // ssh closes its ends when it is done, which is no failure of this program.
    let _ = copy(server, stdout());
    Ok(())
}
