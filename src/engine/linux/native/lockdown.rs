//! The last steps inside a new native box that need privilege, and then giving all of it up.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::CString;

use anyhow::{Context, Result};
use camino::Utf8PathBuf;
use nix::libc;
use rustix::fs::StatVfsMountFlags;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::thread::CapabilitySet;

use super::loopback;
use crate::engine::etc::Etc;
use crate::files::Share;

/// Where the box's root is until it becomes the root.
pub const NEW_ROOT: &str = "/box";

/// Root owns these, and needs no capability to change the host's kernel settings or device modes.
const OWNED_BY_ROOT: [&str; 7] =
    ["/proc", "/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

pub struct Lockdown {
    pub own_network: bool,
    pub etc: Etc,
    /// Links in `/`, from name to target.
    pub links: BTreeMap<String, Utf8PathBuf>,
    /// Files to make read-only where they are.
    pub sealed_files: Vec<Utf8PathBuf>,
    pub is_root: bool,
    pub init: Vec<String>,
}

impl Lockdown {
    /// Becomes the init, or returns an exit status.
    pub fn finish(&self) -> i32 {
        let Err(error) = self.become_init();
        // Another thread may have held the lock of `std::io::stderr` at the fork.
        let _ = rustix::io::write(rustix::stdio::stderr(), format!("{error:#}").as_bytes());
        1
    }

    fn become_init(&self) -> Result<Infallible> {
        enter_new_root().context("cannot enter the box's root")?;
        if self.own_network {
            loopback::raise().context("cannot bring up the loopback interface")?;
            // Small packets work too.
            let _ = loopback::enlarge_packets();
            // Lets `--allow localhost:80` listen. If it fails, so does that listener, and it says so.
            let _ = std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
        }
        self.etc.write("/etc".into())?;
        for (name, target) in &self.links {
            std::os::unix::fs::symlink(target, name)
                .with_context(|| format!("cannot link /{name}"))?;
        }
        make_read_only("/")?;
        for file in self.sealed_files.iter().map(|file| file.as_str()) {
            rustix::mount::mount_bind(file, file)
                .with_context(|| format!("cannot mount {file}"))?;
            make_read_only(file)?;
        }
        if self.is_root {
            OWNED_BY_ROOT.into_iter().try_for_each(make_read_only)?;
        }
        leave_session_keyring();
        // With an empty bounding set, not even uid 0 has a capability after `exec`.
        for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
            match rustix::thread::remove_capability_from_bounding_set(capability) {
                Err(Errno::INVAL) => break,
                dropped => dropped.context("cannot drop capabilities")?,
            }
        }
        let init = self.init.iter().map(|word| CString::new(word.as_str()));
        let init = init.collect::<Result<Vec<_>, _>>()?;
        // The box was set up on the main thread's processor alone.
        Share::All.adopt().context("cannot give the box all processors")?;
        nix::unistd::execve::<_, CString>(&init[0], &init, &[]).context("cannot start the init")
    }
}

fn enter_new_root() -> rustix::io::Result<()> {
    rustix::process::chdir(NEW_ROOT)?;
    // This leaves the old root on top of the new one, from where it is taken off.
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    rustix::process::chdir("/")
}

fn make_read_only(path: &str) -> Result<()> {
    let found = rustix::fs::statvfs(path)?.f_flag;
    let mut flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID;
    flags.set(MountFlags::NODEV, found.contains(StatVfsMountFlags::NODEV));
    flags.set(MountFlags::NOEXEC, found.contains(StatVfsMountFlags::NOEXEC));
    rustix::mount::mount_remount(path, flags, "")
        .with_context(|| format!("cannot make {path} read-only"))
}

/// The user's keyring, with any Kerberos tickets in it, is inherited across every namespace.
/// The call fails only where the keyring calls are missing or filtered, for the box too.
#[allow(unsafe_code)]
fn leave_session_keyring() {
    // SAFETY: a null name asks for a new, anonymous keyring.
    unsafe {
        libc::syscall(
            libc::SYS_keyctl,
            libc::KEYCTL_JOIN_SESSION_KEYRING,
            std::ptr::null::<libc::c_char>(),
        );
    }
}
