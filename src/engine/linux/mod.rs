//! Boxes that share agbox's kernel, on any engine.
//!
//! The engine only builds the box and starts agbox in it as the init. The init gets a socket to
//! agbox, and from then on everything goes over that: the command, its variables, signals, and the
//! descriptors of its streams, terminal and listeners. No byte of the session passes through the engine.

mod console;
mod control;
mod gateway;
mod host_system;
mod init;
mod mounts;
mod native;
mod program;
mod proxy;
mod relay;
mod session;
mod streams;

use std::fs::File;
use std::process::ExitCode;

use anyhow::{Context, Result};
use camino::Utf8Path;

use self::control::{Channel, Doorway};
use self::gateway::Gateway;
pub(super) use self::host_system::{covers as host_system_covers, read_ahead};
use self::native::NativeBox;
use self::program::Program;
pub(super) use self::session::Session;
use super::container::{Client, Container, Plan, Process};
use super::etc::{self, Entry, Etc};
use super::layout::Layout;
use super::{BoxSpec, NetworkMode, Root, network, orphan};
use crate::environment::Environment;
use crate::ui::Ui;

/// Where agbox's own files appear in the box, read-only.
const OWN_DIR: &str = "/.agbox";
const CONTAINER_INIT_FLAG: &str = "--in-box-init";
const NATIVE_INIT_FLAG: &str = "--in-box-native-init";
const CONNECT_FLAG: &str = "--in-box-connect";

pub(super) fn in_box_main() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1).map(|argument| argument.into_string());
    let result = match arguments.next()?.ok()?.as_str() {
        CONTAINER_INIT_FLAG => init::main(Channel::connect),
        NATIVE_INIT_FLAG => init::main(Channel::on_stdin),
        CONNECT_FLAG => proxy::connect_main(&arguments.flatten().collect::<Vec<_>>()),
        _ => return None,
    };
    Some(result.map_or_else(
        |error| {
            Ui::default().error(&error);
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    ))
}

/// What keeps the box's namespaces in being.
enum Enclosure {
    Container(Container),
    Native(NativeBox),
}

/// `client` is `None` for the native engine.
pub(super) fn prepare(
    client: Option<&Client>,
    spec: &BoxSpec,
    env: &Environment,
    ui: Ui,
) -> Result<Box<Session>> {
    if client.is_none() {
        native::check(spec)?;
    }
    let gateway = Gateway::new(&spec.network, env)?;
    let ids = client.map_or((spec.user.uid, spec.user.gid), |client| client.facts.ids(&spec.user));
    let program = Program::current(&spec.root)?;
    let mut etc = generate_etc(spec, ids, &program, gateway.proxy_port());
    let mut layout = lay_out(spec, &program, &mut etc)?;

    let lock_path = spec.scratch.join(orphan::LOCK_FILE);
    let lock = File::create(&lock_path).and_then(|file| file.lock().map(|()| file));
    let lock = lock.with_context(|| format!("cannot lock {lock_path}"))?;

    let (channel, enclosure): (Channel, _) = match client {
        Some(client) => {
            let own_dir = spec.scratch.join("own");
            std::fs::create_dir(&own_dir).with_context(|| format!("cannot create {own_dir}"))?;
            layout.add_read_only(&own_dir, OWN_DIR);
            mounts::create_mount_points(&layout, &own_dir)?;
            let doorway = Doorway::open(&own_dir)?;
            if spec.root == Root::HostSystem {
                mount_whole_etc(&etc, &spec.scratch.join("etc"), &mut layout)?;
            }
            let groups = rustix::process::getgroups()?.iter().map(|gid| gid.as_raw()).collect();
            let process = Process::Init(program.command(&[CONTAINER_INIT_FLAG]));
            let plan = Plan { facts: client.facts, spec, layout: &layout, process, groups };
            let container = client.create(&plan, ui)?;
            (container.start(doorway.admit())?, Enclosure::Container(container))
        }
        None => {
            let init = program.command(&[NATIVE_INIT_FLAG]);
            let (channel, native) = NativeBox::start(spec, &layout, etc, init)?;
            (channel, Enclosure::Native(native))
        }
    };
    let variables = network::variables(spec, env, gateway.proxy_port());
    let spec = BoxSpec { env: variables, ..spec.clone() };
    Ok(Box::new(Session {
        channel,
        enclosure,
        lock,
        gateway,
        spec,
        ui,
        tried_directly: Default::default(),
    }))
}

fn generate_etc(
    spec: &BoxSpec,
    ids: (u32, u32),
    program: &Program,
    proxy_port: Option<u16>,
) -> Etc {
    let has_bash = spec.root == Root::HostSystem && Utf8Path::new("/bin/bash").exists();
    let mut etc = Etc::accounts(&spec.user, ids, if has_bash { "/bin/bash" } else { "/bin/sh" });
    if matches!(spec.network.mode, NetworkMode::Open | NetworkMode::None) {
        let hosts = format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {}\n", etc::hostname());
        etc.add("hosts", Entry::File(hosts.into()));
    }
    if let Some(port) = proxy_port {
        let command = program.command(&[CONNECT_FLAG, &port.to_string(), "%h", "%p"]).join(" ");
        let config = format!("Host * !localhost !127.0.0.1 !::1\n    ProxyCommand {command}\n");
        etc.add("ssh/ssh_config", Entry::File(config.into()));
    }
    etc
}

/// Every mount but `/etc` and agbox's own directory as wholes, which only a container needs.
fn lay_out(spec: &BoxSpec, program: &Program, etc: &mut Etc) -> Result<Layout> {
    let mut layout = Layout::default();
    match spec.root {
        Root::HostSystem => host_system::bring(spec, etc, &mut layout)?,
        Root::Image(_) => etc.mount_each(&spec.scratch, &mut layout)?,
    }
    program.mount(&mut layout);
    layout.add_spec(spec)?;
    layout.prune();
    mounts::protect_submounts(&mut layout)?;
    etc.give_way_to(&layout);
    Ok(layout)
}

fn mount_whole_etc(etc: &Etc, dir: &Utf8Path, layout: &mut Layout) -> Result<()> {
    if !layout.has("/etc") {
        etc.write(dir)?;
        layout.add_read_only(dir, "/etc");
    }
    mounts::create_mount_points(layout, dir)
}
