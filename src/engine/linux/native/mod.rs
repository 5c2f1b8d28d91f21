//! The native engine: hakoniwa makes the namespaces and mounts, with no daemon.

mod lockdown;
mod loopback;

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hakoniwa::{Container, MountOptions, Namespace};
use rustix::fs::StatVfsMountFlags;

use self::lockdown::{Lockdown, NEW_ROOT};
use super::control::Channel;
use crate::engine::etc::Etc;
use crate::engine::layout::Layout;
use crate::engine::{BoxSpec, Limits, Mount, NetworkMode, Root};
use crate::error::{Hint, refusal};

/// Allocators and thread pools count processors here, and some abort if they cannot.
const PROCESSORS_DIR: &str = "/sys/devices/system/cpu";
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// Refuses what only a container engine can do.
pub fn check(spec: &BoxSpec) -> Result<()> {
    let unsupported = if spec.root != Root::HostSystem {
        "run an image"
    } else if spec.limits != Limits::default() {
        "limit memory, CPUs or processes"
    } else if spec.network.mode == NetworkMode::Bridge {
        "make a bridge network"
    } else {
        return Ok(());
    };
    Err(refusal(
        format!("the native engine cannot {unsupported}"),
        "use --engine docker or --engine podman, or drop that setting",
    ))
}

pub struct NativeBox {
    /// Why the box ended, once every process in it has.
    ended: mpsc::Receiver<String>,
}

impl NativeBox {
    pub fn start(
        spec: &BoxSpec,
        layout: &Layout,
        etc: Etc,
        init: Vec<String>,
    ) -> Result<(Channel, Self)> {
        // hakoniwa makes and removes directories in its root, and on a disk each can cost a write.
        // The box has left this root by the time that its init runs.
        let root =
            tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir_in(&spec.scratch));
        let root =
            root.with_context(|| format!("cannot create a directory in {}", spec.scratch))?;
        let mut command = command(spec, layout, root.path(), etc, init)?;
        let ((channel, stdin), (mut complaints, stderr)) = (Channel::pair()?, std::io::pipe()?);
        let stdout = OwnedFd::from(File::options().write(true).open("/dev/null")?);
        command.stdin(stdin).stdout(stdout).stderr(stderr);

        // The box is killed when the thread that started it ends, so that thread does nothing else.
        let (report, ended) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            let status = command.status();
            let reason = status.map_or_else(|error| error.to_string(), |status| status.reason);
            drop(command);
            report.send(reason)
        })?;
        if channel.await_init().is_ok() {
            return Ok((channel, Self { ended }));
        }

        let reason = ended.recv_timeout(EXIT_PATIENCE).context("the box's init did not report")?;
        let mut complaint = String::new();
        let _ = complaints.read_to_string(&mut complaint);
        let reason = if complaint.is_empty() { reason } else { complaint.trim().to_owned() };
        let hint = advice(&reason, |name| {
            Some(fs::read_to_string(format!("/proc/sys/{name}")).ok()?.trim().to_owned())
        });
        Err(anyhow!(reason)).context("the native engine cannot start the box").hint(hint)
    }

    pub fn wait(&self) -> Result<()> {
        self.ended.recv_timeout(EXIT_PATIENCE).map(drop).context("its processes do not end")
    }
}

#[allow(unsafe_code)]
fn command(
    spec: &BoxSpec,
    layout: &Layout,
    root: &Path,
    etc: Etc,
    init: Vec<String>,
) -> Result<hakoniwa::Command> {
    // The box is put together below hakoniwa's root, in a file system that goes with it.
    let place = |target: &str| {
        let (top, rest) = target[1..].split_once('/').unwrap_or((&target[1..], ""));
        let top = layout.links.get(top).map_or(top, |real| real.as_str());
        format!("{NEW_ROOT}/{top}/{rest}").trim_end_matches('/').to_owned()
    };
    let mut container = Container::empty();
    container.unshare(Namespace::User).unshare(Namespace::Mount).unshare(Namespace::Pid);
    container.rootdir(root).uidmap(spec.user.uid).gidmap(spec.user.gid);
    let plain = MountOptions::NOSUID | MountOptions::NODEV;
    container.mount("tmpfs", NEW_ROOT, "tmpfs", plain, Some("mode=755".to_owned()));
    container.procfsmount(&place("/proc")).devfsmount(&place("/dev"));
    container.unshare(Namespace::Ipc).unshare(Namespace::Uts).unshare(Namespace::Cgroup);
    let own_network = spec.network.mode != NetworkMode::Host;
    if own_network {
        container.unshare(Namespace::Network);
    }
    for dir in &layout.temporary {
        container.tmpfsmount(&place(dir));
    }
    let processors_dir =
        Mount { source: PROCESSORS_DIR.into(), target: PROCESSORS_DIR.into(), writable: false };
    let mut sealed_files = Vec::new();
    for mount in layout.binds().chain(processors_dir.source.exists().then_some(&processors_dir)) {
        // hakoniwa opens a file's mount point for writing, which here would be the user's own file.
        let in_place =
            layout.beneath(&mount.target).is_some_and(|(_, shown)| shown == mount.source);
        if in_place && !mount.writable && !mount.source.is_dir() {
            sealed_files.push(mount.target.clone());
        } else {
            let options =
                options(mount).with_context(|| format!("cannot mount {}", mount.source))?;
            container.mount(
                mount.source.as_str(),
                &place(mount.target.as_str()),
                "",
                options,
                None,
            );
        }
    }

    let is_root = rustix::process::getuid().is_root();
    let links = layout.links.clone();
    let lockdown = Lockdown { own_network, etc, links, sealed_files, is_root, init };
    // SAFETY: the closure runs in a fork of a threaded process. It makes system calls and allocates,
    // as hakoniwa does there, takes no other lock that agbox's threads hold, and ends in `exec`.
    Ok(unsafe { container.command_from_closure(move || lockdown.finish()) })
}

/// A user namespace may not lift the source's restrictions, so they are repeated. hakoniwa's own
/// `MountFallback` is no use for this: it also makes a read-only mount writable.
fn options(mount: &Mount) -> Result<MountOptions> {
    let found = rustix::fs::statvfs(mount.source.as_std_path())?.f_flag;
    let mut options = MountOptions::BIND | MountOptions::REC | MountOptions::NOSUID;
    options.set(MountOptions::RDONLY, !mount.writable || found.contains(StatVfsMountFlags::RDONLY));
    options.set(MountOptions::NODEV, found.contains(StatVfsMountFlags::NODEV));
    options.set(MountOptions::NOEXEC, found.contains(StatVfsMountFlags::NOEXEC));
    Ok(options)
}

/// The fix for this system, given why the start failed and a way to read kernel settings.
fn advice(reason: &str, setting: impl Fn(&str) -> Option<String>) -> &'static str {
    let is = |name, value| setting(name).as_deref() == Some(value);
    let denied = ["EPERM", "EACCES", "ENOSPC", "not permitted", "denied"];
    if !denied.iter().any(|word| reason.contains(word)) {
        "try --engine docker or --engine podman"
    } else if is("user/max_user_namespaces", "0") {
        "user namespaces are switched off; run `sudo sysctl -w user.max_user_namespaces=15000`"
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "user namespaces are for root only; run `sudo sysctl -w kernel.unprivileged_userns_clone=1`"
    } else if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "AppArmor restricts user namespaces here; allow them for agbox alone with\n  \
         echo \"abi <abi/4.0>, profile agbox \\\"$(realpath \"$(command -v agbox)\")\\\" flags=(unconfined) { userns, }\" \
         | sudo tee /etc/apparmor.d/agbox && sudo apparmor_parser -r /etc/apparmor.d/agbox"
    } else {
        "user namespaces seem to be forbidden here, as they are inside most containers; \
         allow them, or use --engine docker or --engine podman"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_restriction_gets_its_own_fix() {
        for (name, value, fix) in [
            ("user/max_user_namespaces", "0", "user.max_user_namespaces="),
            ("kernel/unprivileged_userns_clone", "0", "unprivileged_userns_clone=1"),
            ("kernel/apparmor_restrict_unprivileged_userns", "1", "apparmor_parser"),
            ("kernel/apparmor_restrict_unprivileged_userns", "0", "inside most containers"),
        ] {
            let setting = |asked: &str| (asked == name).then(|| value.to_owned());
            assert!(advice("unshare(..) => EPERM", setting).contains(fix), "{name}");
            assert!(!advice("mount(..) => ENOENT", setting).contains(fix), "{name}");
        }
    }

    #[test]
    fn what_native_cannot_do_is_refused() {
        let limits = Limits { processes: Some(9), ..Limits::default() };
        assert!(check(&BoxSpec::for_test()).is_ok());
        assert!(check(&BoxSpec { limits, ..BoxSpec::for_test() }).is_err());
        assert!(check(&BoxSpec { root: Root::Image("a".into()), ..BoxSpec::for_test() }).is_err());
    }
}
