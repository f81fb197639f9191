// SPDX-License-Identifier: GPL-2.0

//! Puts an SDP listener in front of the program's TCP one.

use crate::swap::{self, failed, Fallback};
use crate::{ffi, options, Setup};
use libc::c_int;
use socket2::SockRef;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

const SDP_ALSO_ACCEPT: options::Name = (1027, 1);

fn attempt(
    setup: &'static Setup,
    tcp: BorrowedFd<'_>,
    local: SocketAddr,
    backlog: c_int,
) -> Result<(), Fallback> {
    swap::check_allowed(setup, tcp, local)?;
    let sdp = swap::twin(tcp, local)?;
    sdp.listen(backlog).map_err(failed("listen"))?;
    ffi::set_option(sdp.as_fd(), SDP_ALSO_ACCEPT, &tcp.as_raw_fd().to_ne_bytes())
        .map_err(failed("SDP_ALSO_ACCEPT"))?;
    swap::install(tcp, sdp)
}

/// `tcp` has just begun to listen.
pub fn add_sdp(setup: &'static Setup, tcp: BorrowedFd<'_>, backlog: c_int) -> Option<()> {
    let (local, log) = (swap::local_address(tcp)?, &setup.log);
    match attempt(setup, tcp, local, backlog) {
        Ok(()) => log.say(format_args!("listen {local} over SDP and TCP")),
        Err(why) => log.say(format_args!("listen {local} over TCP: {why}")),
    }
    Some(())
}

/// Whether [`accepted`] has anything to do.
pub fn attends_accepts(setup: &Setup) -> bool {
    setup.log.is_on() || options::listener_changed()
}

pub fn accepted(setup: &Setup, listener: BorrowedFd<'_>, new: BorrowedFd<'_>) -> Option<()> {
    let way = if options::is_sdp(new) {
        "SDP"
    } else if options::is_sdp(listener) {
        if options::listener_changed() {
            options::copy(listener, new);
        }
        "TCP: the peer came by TCP"
    } else if options::is_tcp(new) {
        "TCP: the listener has no SDP"
    } else {
        return None;
    };
    if setup.log.is_on() {
        let local = swap::local_address(new)?;
        // A connection that has been reset has no peer any more.
        let peer = SockRef::from(&new)
            .peer_addr()
            .ok()
            .and_then(|it| it.as_socket());
        let peer = peer.map_or("a lost peer".into(), |it| it.to_string());
        setup
            .log
            .say(format_args!("accept {local} from {peer} over {way}"));
    }
    Some(())
}
