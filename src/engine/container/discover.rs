//! Where an engine's socket is, by the rules of the engine's own client.

use std::io::ErrorKind;

use anyhow::{Context, Result};
use camino::{Utf8Path, Utf8PathBuf};
use serde_json::Value;

use super::{Client, Flavor};
use crate::environment::Environment;
use crate::error::{Hint, refusal};

/// Nothing suggests that the user has this engine.
#[derive(Debug)]
struct Absent(Flavor, Vec<Utf8PathBuf>);

impl std::fmt::Display for Absent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sockets: Vec<_> = self.1.iter().map(|socket| socket.as_str()).collect();
        write!(f, "{} is not running: there is no socket at {}", self.0, sockets.join(" or "))
    }
}

impl std::error::Error for Absent {}

pub fn is_absent(error: &anyhow::Error) -> bool {
    error.chain().any(|link| link.is::<Absent>())
}

pub fn discover(flavor: Flavor, env: &Environment) -> Result<Client> {
    if let Some(socket) = chosen_socket(flavor, env)? {
        return connect(flavor, &socket);
    }
    let sockets = usual_sockets(flavor, env);
    let mut first_failure = None;
    for socket in sockets.iter().filter(|socket| socket.exists()) {
        match connect(flavor, socket) {
            Ok(client) => return Ok(client),
            Err(error) => drop(first_failure.get_or_insert(error)),
        }
    }
    first_failure.map_or_else(|| Err(Absent(flavor, sockets)).hint(how_to_start(flavor)), Err)
}

fn connect(flavor: Flavor, socket: &Utf8Path) -> Result<Client> {
    let result = Client::connect(socket);
    let cause = result.as_ref().err().and_then(|error| error.downcast_ref::<std::io::Error>());
    let hint = match (cause.map(std::io::Error::kind), flavor) {
        (Some(ErrorKind::PermissionDenied), Flavor::Docker) => {
            "get permission with `sudo usermod -aG docker $USER` and log in again, or use --engine native"
        }
        _ => how_to_start(flavor),
    };
    result.with_context(|| format!("cannot use {flavor} at {socket}")).hint(hint)
}

fn how_to_start(flavor: Flavor) -> &'static str {
    match (flavor, cfg!(target_os = "linux")) {
        (Flavor::Docker, true) => {
            "start Docker (`sudo systemctl start docker`), or use --engine native"
        }
        (Flavor::Podman, true) => {
            "start your own Podman socket (`systemctl --user start podman.socket`), or use --engine native"
        }
        (Flavor::Docker, false) => "start Docker Desktop, or whichever Docker you use",
        (Flavor::Podman, false) => "run `podman machine start`",
    }
}

/// The socket that the user has named. When there is one, no other is tried.
fn chosen_socket(flavor: Flavor, env: &Environment) -> Result<Option<Utf8PathBuf>> {
    let variable = match flavor {
        Flavor::Docker => "DOCKER_HOST",
        Flavor::Podman => "CONTAINER_HOST",
    };
    let (origin, address) = match (env.var(variable), flavor) {
        (Some(address), _) => (variable.to_owned(), address.to_owned()),
        (None, Flavor::Docker) => match docker_context(env)? {
            Some((name, address)) => (format!("the Docker context {name:?}"), address),
            None => return Ok(None),
        },
        (None, Flavor::Podman) => return Ok(None),
    };
    // The address is not repeated: it can hold a password.
    let socket = address.strip_prefix("unix:").ok_or_else(|| {
        refusal(
            format!("{origin} names a remote engine, which cannot mount this machine's files"),
            format!("set {variable} to a local unix:// socket, or choose another --engine"),
        )
    })?;
    Ok(Some(env.absolute(socket.strip_prefix("//").unwrap_or(socket))))
}

/// The name and address of the current context, unless it is the default one.
fn docker_context(env: &Environment) -> Result<Option<(String, String)>> {
    let config = env.absolute(env.var("DOCKER_CONFIG").unwrap_or("~/.docker"));
    let read = |path: std::path::PathBuf| -> Option<Value> {
        let text = std::fs::read_to_string(path).ok()?;
        serde_json::from_str(text.trim_start_matches('\u{feff}')).ok()
    };
    let name = env.var("DOCKER_CONTEXT").map(str::to_owned).or_else(|| {
        Some(read(config.join("config.json").into())?["currentContext"].as_str()?.to_owned())
    });
    let Some(name) = name.filter(|name| !name.is_empty() && name != "default") else {
        return Ok(None);
    };
    let entries = std::fs::read_dir(config.join("contexts/meta")).into_iter().flatten().flatten();
    let address = entries
        .filter_map(|entry| read(entry.path().join("meta.json")))
        .find(|context| context["Name"] == name)
        .and_then(|context| Some(context["Endpoints"]["docker"]["Host"].as_str()?.to_owned()))
        .with_context(|| format!("the Docker context {name:?} does not exist"))
        .hint("choose one with `docker context use`")?;
    Ok(Some((name, address)))
}

fn usual_sockets(flavor: Flavor, env: &Environment) -> Vec<Utf8PathBuf> {
    let default_runtime_dir = format!("/run/user/{}", env.user.uid);
    let runtime_dir = Utf8Path::new(env.var("XDG_RUNTIME_DIR").unwrap_or(&default_runtime_dir));
    let temporary_dir = Utf8Path::new(env.var("TMPDIR").unwrap_or("/tmp"));
    match (flavor, cfg!(target_os = "linux")) {
        (Flavor::Docker, true) => {
            vec![runtime_dir.join("docker.sock"), "/var/run/docker.sock".into()]
        }
        (Flavor::Docker, false) => {
            vec![env.user.home.join(".docker/run/docker.sock"), "/var/run/docker.sock".into()]
        }
        (Flavor::Podman, true) => {
            vec![runtime_dir.join("podman/podman.sock"), "/run/podman/podman.sock".into()]
        }
        (Flavor::Podman, false) => vec![
            temporary_dir.join("podman/podman-machine-default-api.sock"),
            env.user.home.join(".local/share/containers/podman/machine/podman.sock"),
        ],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_beats_the_context_and_a_remote_engine_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let home = Utf8Path::from_path(dir.path()).unwrap();
        let mut env = Environment::for_test(home, home);
        assert_eq!(chosen_socket(Flavor::Docker, &env).unwrap(), None);

        let meta = home.join(".docker/contexts/meta/0f");
        std::fs::create_dir_all(&meta).unwrap();
        std::fs::write(home.join(".docker/config.json"), r#"{"currentContext":"vm"}"#).unwrap();
        assert!(chosen_socket(Flavor::Docker, &env).is_err());
        let context = r#"{"Name":"vm","Endpoints":{"docker":{"Host":"unix:///vm.sock"}}}"#;
        std::fs::write(meta.join("meta.json"), context).unwrap();
        assert_eq!(chosen_socket(Flavor::Docker, &env).unwrap().unwrap(), "/vm.sock");

        env.vars.insert("DOCKER_HOST".into(), "ssh://me:secret@far.invalid".into());
        let message = crate::error::one_line(&chosen_socket(Flavor::Docker, &env).unwrap_err());
        assert!(message.contains("remote") && !message.contains("secret"), "{message}");
    }
}
