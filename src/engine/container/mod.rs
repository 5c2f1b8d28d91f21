//! Docker and Podman: the connection to an engine, and the life of one container.

mod attached;
mod creation;
mod discover;
mod images;
mod plan;
mod probe;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bollard::Docker;
use bollard::errors::Error as ApiError;
use bollard::query_parameters::{
    CreateContainerOptions, RemoveContainerOptions, StopContainerOptions, WaitContainerOptions,
};
use camino::Utf8PathBuf;
use futures_util::StreamExt;
use hyper::Method;
use tokio::runtime::Runtime;

pub(super) use self::attached::AttachedBox;
pub(super) use self::discover::{discover, is_absent};
pub(super) use self::plan::{Plan, Process};
use super::{EngineChoice, Root, signals};
use crate::ui::Ui;

/// How long a removal may take before the container is left to the engine.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flavor {
    Docker,
    Podman,
}

impl Flavor {
    pub fn choice(self) -> EngineChoice {
        match self {
            Self::Docker => EngineChoice::Docker,
            Self::Podman => EngineChoice::Podman,
        }
    }
}

impl std::fmt::Display for Flavor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}

/// What a plan depends on, probed once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Facts {
    pub flavor: Flavor,
    pub rootless: bool,
    /// False when the engine runs in a virtual machine.
    pub shares_kernel: bool,
}

#[derive(Clone)]
pub(super) struct Client {
    pub facts: Facts,
    pub socket: Utf8PathBuf,
    api: Docker,
    runtime: Arc<Runtime>,
}

impl Client {
    /// Creates the container, first fetching its image if the engine lacks it.
    pub fn create(&self, plan: &Plan<'_>, ui: Ui) -> Result<Container> {
        let request = || creation::marked(&plan.spec.scratch, self.request_create(plan));
        let created = self.runtime.block_on(async {
            if let Ok(warnings) = request().await {
                return Ok(warnings);
            }
            // Podman's status for a missing image differs between versions, so ask. Another agbox
            // may have fetched it in between, so the request is repeated whatever the answer.
            if matches!(self.finds_image(&plan.image()).await, Ok(false)) {
                match &plan.spec.root {
                    Root::HostSystem => self.import_root(plan.layout).await?,
                    Root::Image(name) => signals::interruptible(self.pull(name, ui)).await?,
                }
            }
            request().await
        });
        let warnings = created
            .map_err(plain)
            .with_context(|| format!("{} cannot create the box", self.facts.flavor))?;
        let container =
            Container { client: self.clone(), name: plan.spec.name.clone(), removed: false };
        check_limits_hold(&plan.spec.limits, &warnings).map(|()| container)
    }

    /// Returns the engine's warnings.
    async fn request_create(&self, plan: &Plan<'_>) -> Result<Vec<String>> {
        match self.facts.flavor {
            Flavor::Docker => {
                let name = Some(plan.spec.name.clone());
                let options = CreateContainerOptions { name, ..Default::default() };
                Ok(self.api.create_container(Some(options), plan.docker_body()).await?.warnings)
            }
            // Podman's Docker-style endpoint turns mounts into command-line text and back, which
            // fails on `,`, `"` or `:` in a path. Its own endpoint keeps them as they are.
            Flavor::Podman => {
                let (path, body) = ("/v4.0.0/libpod/containers/create", plan.podman_body());
                let stream = tokio::net::UnixStream::connect(&self.socket).await?;
                let (_, reply) =
                    probe::request(stream, Method::POST, path, body.to_string()).await?;
                Ok(serde_json::from_value(reply["Warnings"].clone()).unwrap_or_default())
            }
        }
    }

    pub fn stop_and_remove(&self, name: &str, grace: Duration) -> Result<()> {
        self.runtime.block_on(async {
            if !grace.is_zero() {
                let options =
                    StopContainerOptions { t: grace.as_secs().try_into().ok(), signal: None };
                let _ = self.api.stop_container(name, Some(options)).await;
            }
            let removal = tokio::time::timeout(REMOVAL_PATIENCE, self.remove(name));
            removal.await.context("the engine does not answer")?
        })
    }

    async fn remove(&self, name: &str) -> Result<()> {
        let options = RemoveContainerOptions { force: true, v: true, link: false };
        let result = match self.api.remove_container(name, Some(options)).await {
            // The engine is removing it already.
            Err(error) if has_status(&error, 409) => self.wait(name, "removed").await.map(drop),
            result => result,
        };
        match result {
            Err(error) if !has_status(&error, 404) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// The container's exit status, once it meets `condition`.
    async fn wait(&self, name: &str, condition: &str) -> Result<u8, ApiError> {
        let options = WaitContainerOptions { condition: condition.to_owned() };
        let status = match self.api.wait_container(name, Some(options)).next().await {
            Some(Ok(response)) => response.status_code,
            Some(Err(ApiError::DockerContainerWaitError { code, .. })) => code,
            Some(Err(error)) => return Err(error),
            None => return Err(std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into()),
        };
        Ok(status.try_into().unwrap_or(u8::MAX))
    }
}

/// The engine's own words, without bollard's preamble, which calls every engine Docker.
fn plain(error: impl Into<anyhow::Error>) -> anyhow::Error {
    let error = error.into();
    match error.chain().next().and_then(|outermost| outermost.downcast_ref()) {
        Some(
            ApiError::DockerResponseServerError { message, .. }
            | ApiError::DockerStreamError { error: message },
        ) if !message.is_empty() => anyhow::Error::msg(message.trim().to_owned()),
        _ => error,
    }
}

fn has_status(error: &ApiError, status: u16) -> bool {
    matches!(error, ApiError::DockerResponseServerError { status_code, .. } if *status_code == status)
}

/// A container that exists until this is dropped.
pub(super) struct Container {
    client: Client,
    name: String,
    removed: bool,
}

impl Container {
    /// Starts the container and waits for `ready`, or for the container to end instead.
    #[cfg(target_os = "linux")]
    pub fn start<T>(&self, ready: impl Future<Output = Result<T>>) -> Result<T> {
        use bollard::query_parameters::AttachContainerOptions;

        use crate::error::Hint;

        let Self { client, name, .. } = self;
        let options = AttachContainerOptions {
            stream: true,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let started = client.runtime.block_on(signals::interruptible(async {
            let output = client.api.attach_container(name, Some(options)).await?.output;
            client.api.start_container(name, None).await?;
            let last_words =
                output.map(|chunk| chunk.map(|text| text.to_string()).unwrap_or_default());
            tokio::select! {
                ready = ready => ready,
                words = last_words.collect::<String>() => {
                    Err(anyhow::Error::msg(words.trim().to_owned()))
                        .context("agbox's init ended as soon as it started")
                        .hint("try another --engine; an image must be for this machine's processor")
                }
            }
        }));
        started
            .map_err(plain)
            .with_context(|| format!("{} cannot start the box", client.facts.flavor))
    }

    /// Kills whatever still runs, and returns when the container is gone.
    pub fn remove(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.removed, true) {
            true => Ok(()),
            false => self.client.stop_and_remove(&self.name, Duration::ZERO),
        }
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let _ = self.remove();
    }
}

/// Where the kernel cannot enforce a limit, an engine makes the box all the same, and only warns.
fn check_limits_hold(limits: &super::Limits, warnings: &[String]) -> Result<()> {
    let discarded = warnings.iter().find(|warning| warning.to_lowercase().contains("discarded"));
    match discarded.filter(|_| *limits != super::Limits::default()) {
        Some(warning) => Err(crate::error::refusal(
            format!("the engine cannot enforce a limit: {warning}"),
            "enable that cgroup controller, or drop the limit",
        )),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::check_limits_hold;
    use crate::engine::Limits;

    #[test]
    fn a_limit_that_the_engine_discards_is_an_error() {
        let limits = Limits { memory_bytes: Some(1 << 30), ..Limits::default() };
        let discarded = ["No memory cgroup is mounted. Limitation discarded.".to_owned()];
        assert!(check_limits_hold(&limits, &discarded).is_err());
        assert!(check_limits_hold(&Limits::default(), &discarded).is_ok());
        assert!(check_limits_hold(&limits, &["Memory limited without swap.".to_owned()]).is_ok());
    }
}
