//! The one interface in a native box's own network.

use std::os::fd::AsRawFd;

use anyhow::Result;
use nix::libc;
use rustix::net::{AddressFamily, SendFlags, SocketType};

/// The same in every network namespace.
const INDEX: u32 = 1;
/// Known to Linux 6.3 and later, and ignored by the rest.
const IFLA_GSO_IPV4_MAX_SIZE: u16 = 63;
/// Just under the kernel's limit.
const PACKET_BYTES: u32 = 511 << 10;

#[allow(unsafe_code)]
pub fn raise() -> Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short };
    let request = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: this request only reads the name and the flags of an `ifreq`.
    nix::errno::Errno::result(unsafe {
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    })?;
    Ok(())
}

/// Much of what the proxy costs is per packet, and the default packet is 64 KB.
pub fn enlarge_packets() -> Result<()> {
    let request = [
        // `nlmsghdr`: the whole length, the type and flags, and no sequence number or sender.
        &40_u32.to_ne_bytes()[..],
        &libc::RTM_SETLINK.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        // `ifinfomsg`: only the index.
        &[0; 4],
        &INDEX.to_ne_bytes(),
        &[0; 8],
        // `rtattr`: its length, type and value.
        &8_u16.to_ne_bytes(),
        &IFLA_GSO_IPV4_MAX_SIZE.to_ne_bytes(),
        &PACKET_BYTES.to_ne_bytes(),
    ];
    let socket = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    rustix::net::send(socket, &request.concat(), SendFlags::empty())?;
    Ok(())
}
