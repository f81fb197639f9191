// SPDX-License-Identifier: GPL-2.0

//! Tries SDP before the program's own connect.

use crate::memory::{self, Place};
use crate::swap::{self, Fallback};
use crate::{options, Setup};
use socket2::Socket;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

fn connect(sdp: &Socket, peer: SocketAddr, limit: Duration) -> io::Result<()> {
    sdp.connect_timeout(&peer.into(), limit)?;
    // That did not block, so the next call would report its success. The program expects EISCONN.
    sdp.set_nonblocking(true)?;
    match sdp.connect(&peer.into()) {
        Err(error) if error.raw_os_error() == Some(libc::EISCONN) => Ok(()),
        result => result,
    }
}

/// Even a non-blocking socket waits here: once the call has returned, nobody could fall back.
fn attempt(
    setup: &'static Setup,
    tcp: BorrowedFd<'_>,
    local: SocketAddr,
    peer: SocketAddr,
) -> Result<(), Fallback> {
    let (host, limit) = (peer.ip().to_canonical(), setup.settings.timeout);
    if host.is_unspecified() {
        return Err(Fallback::Loopback);
    }
    swap::check_allowed(setup, tcp, peer)?;
    if memory::lock().is_absent(Place::Peer(host), Instant::now()) {
        return Err(Fallback::SilentBefore);
    }
    let sdp = swap::twin(tcp, local)?;
    let Err(error) = connect(&sdp, peer, limit) else {
        return swap::install(tcp, sdp);
    };
    if [ErrorKind::TimedOut, ErrorKind::HostUnreachable].contains(&error.kind()) {
        memory::lock().note_absence(Place::Peer(host), Instant::now());
    }
    Err(match error.kind() {
        ErrorKind::ConnectionRefused => Fallback::Refused,
        ErrorKind::NetworkUnreachable => Fallback::NoDevice,
        ErrorKind::TimedOut => Fallback::Silent(limit),
        _ => Fallback::Failed("connect", error),
    })
}

/// Returns whether `fd` is now connected. If not, it is as it was.
pub fn by_sdp(setup: &'static Setup, fd: BorrowedFd<'_>, peer: SocketAddr) -> bool {
    if !options::is_unused_tcp(fd) {
        return false;
    }
    // An address of the wrong family is for TCP to refuse.
    let Some(local) = swap::local_address(fd).filter(|it| it.is_ipv4() == peer.is_ipv4()) else {
        return false;
    };
    let result = attempt(setup, fd, local, peer);
    match &result {
        Ok(()) => setup.log.say(format_args!("connect {peer} over SDP")),
        Err(why) => setup
            .log
            .say(format_args!("connect {peer} over TCP: {why}")),
    }
    result.is_ok()
}
