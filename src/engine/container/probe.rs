//! The first contact with an engine's socket, and the few requests that bollard cannot make.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bollard::models::SystemInfo;
use bollard::{API_DEFAULT_VERSION, ClientVersion, Docker};
use bytes::Bytes;
use camino::Utf8Path;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::{HeaderMap, Method, Request};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;

use super::{Client, Facts, Flavor};

/// Long enough for systemd to start an engine behind its socket.
const PROBE_PATIENCE: Duration = Duration::from_secs(15);
const REQUEST_PATIENCE_SECONDS: u64 = 120;
const MAX_RESPONSE_BYTES: usize = 1 << 20;

impl Client {
    pub fn connect(socket: &Utf8Path) -> Result<Self> {
        let runtime = Arc::new(crate::engine::runtime()?);
        let probed = runtime.block_on(async {
            tokio::time::timeout(PROBE_PATIENCE, probe(socket))
                .await
                .context("it does not answer")?
        });
        let (api, facts) = probed?;
        Ok(Self { facts, socket: socket.to_owned(), api, runtime })
    }

    pub fn describe(&self) -> String {
        let info = self.runtime.block_on(self.api.info()).unwrap_or_default();
        let version = info.server_version.as_deref().unwrap_or("(version unknown)");
        let modes = [
            (self.facts.rootless, ", rootless"),
            (has_security_option(&info, "selinux"), ", SELinux"),
            (!self.facts.shares_kernel, ", in a virtual machine"),
        ];
        let modes: String = modes.iter().filter(|(on, _)| *on).map(|(_, text)| *text).collect();
        format!("{} {version}{modes}", self.facts.flavor)
    }
}

/// `/version` and `/info` make the engine run other programs, so a ping has to do where it can.
async fn probe(socket: &Utf8Path) -> Result<(Docker, Facts)> {
    let stream = UnixStream::connect(socket).await?;
    let served_by_root = stream.peer_cred()?.uid() == 0;
    let (headers, _) = request(stream, Method::GET, "/_ping", String::new()).await?;
    let is_podman = headers.contains_key("libpod-api-version");
    let flavor = if is_podman { Flavor::Podman } else { Flavor::Docker };
    let version = api_version(&headers).context("what answers is neither Docker nor Podman")?;
    let api = Docker::connect_with_unix(socket.as_str(), REQUEST_PATIENCE_SECONDS, &version)?;
    // Whatever else the user serves may be rootless, or a way into a virtual machine.
    let is_users_podman = is_podman && socket.ends_with("podman/podman.sock");
    let facts = match cfg!(target_os = "linux") && (served_by_root || is_users_podman) {
        true => Facts { flavor, rootless: !served_by_root, shares_kernel: true },
        false => {
            let uname = rustix::system::uname();
            let kernel = uname.release().to_str().ok().filter(|_| cfg!(target_os = "linux"));
            facts_from(flavor, &api.info().await?, kernel)
        }
    };
    Ok((api, facts))
}

fn facts_from(flavor: Flavor, info: &SystemInfo, own_kernel: Option<&str>) -> Facts {
    Facts {
        flavor,
        rootless: has_security_option(info, "rootless"),
        shares_kernel: own_kernel.is_some() && own_kernel == info.kernel_version.as_deref(),
    }
}

fn has_security_option(info: &SystemInfo, name: &str) -> bool {
    let mut options = info.security_options.iter().flatten();
    options.any(|option| option.split(',').any(|field| field.strip_prefix("name=") == Some(name)))
}

/// The newest version that both sides speak.
fn api_version(headers: &HeaderMap) -> Option<ClientVersion> {
    let (major, minor) = headers.get("api-version")?.to_str().ok()?.split_once('.')?;
    let theirs =
        ClientVersion { major_version: major.parse().ok()?, minor_version: minor.parse().ok()? };
    Some(if theirs < *API_DEFAULT_VERSION { theirs } else { *API_DEFAULT_VERSION })
}

/// Sends JSON and returns the response's headers, and its JSON or null.
pub(super) async fn request(
    stream: UnixStream,
    method: Method,
    path: &str,
    body: String,
) -> Result<(HeaderMap, serde_json::Value)> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(HOST, "engine")
        .header(CONTENT_TYPE, "application/json")
        .body(Full::new(Bytes::from(body)))?;
    let patience = Duration::from_secs(REQUEST_PATIENCE_SECONDS);
    let (head, body) =
        tokio::time::timeout(patience, sender.send_request(request)).await??.into_parts();
    let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
    let body = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
    let reply: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    if head.status.is_success() {
        return Ok((head.headers, reply));
    }
    let message = reply["message"].as_str().unwrap_or(head.status.as_str());
    anyhow::bail!("{message}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rootless_mode_and_virtual_machines_are_recognised() {
        let options = ["name=seccomp,profile=default", "name=rootless", "name=selinux"];
        let info = SystemInfo {
            security_options: Some(options.map(String::from).to_vec()),
            kernel_version: Some("6.9.1".to_owned()),
            ..Default::default()
        };
        let facts = |kernel| facts_from(Flavor::Podman, &info, kernel);
        assert!(has_security_option(&info, "selinux"));
        assert!(facts(Some("6.9.1")).rootless && facts(Some("6.9.1")).shares_kernel);
        assert!(!facts(Some("6.1.0")).shares_kernel && !facts(None).shares_kernel);
    }
}
