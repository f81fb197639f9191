// SPDX-License-Identifier: GPL-2.0

//! Makes an SDP socket like one of the program's, and puts it in that one's place.

use crate::memory::{self, Place, ABSENCE};
use crate::{ffi, options, Setup, AF_SDP};
use sdp_run::rules::Exclusion;
use socket2::{SockRef, Socket, Type};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{fmt, io};

/// Why a socket stays on TCP.
pub enum Fallback {
    Rule(Exclusion<'static>),
    Option(&'static str),
    Loopback,
    NoModule,
    NoDevice,
    Refused,
    Silent(Duration),
    SilentBefore,
    /// The call, and its error.
    Failed(&'static str, io::Error),
}

impl fmt::Display for Fallback {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(exclusion) => exclusion.fmt(out),
            Self::Option(name) => write!(out, "the program has set {name}"),
            Self::Loopback => write!(out, "loopback has no RDMA device"),
            Self::NoModule => write!(out, "this kernel or network namespace has no SDP"),
            Self::NoDevice => write!(out, "the route has no RDMA device"),
            Self::Refused => write!(out, "the peer has no SDP listener there"),
            Self::Silent(limit) => write!(out, "the peer did not answer SDP within {limit:?}"),
            Self::SilentBefore => {
                write!(out, "the peer did not answer SDP in the last {ABSENCE:?}")
            }
            Self::Failed(call, error) => write!(out, "SDP's {call} failed: {error}"),
        }
    }
}

pub fn failed(call: &'static str) -> impl Fn(io::Error) -> Fallback {
    move |error| Fallback::Failed(call, error)
}

pub fn local_address(fd: BorrowedFd<'_>) -> Option<SocketAddr> {
    SockRef::from(&fd).local_addr().ok()?.as_socket()
}

/// `server` is where `tcp` connects to, or listens.
pub fn check_allowed(
    setup: &'static Setup,
    tcp: BorrowedFd<'_>,
    server: SocketAddr,
) -> Result<(), Fallback> {
    if let Some(exclusion) = setup.settings.rules.exclusion(server) {
        Err(Fallback::Rule(exclusion))
    } else if server.ip().to_canonical().is_loopback() {
        Err(Fallback::Loopback)
    } else {
        options::tie(tcp).map_or(Ok(()), |name| Err(Fallback::Option(name)))
    }
}

fn open() -> Result<Socket, Fallback> {
    if memory::lock().is_absent(Place::Kernel, Instant::now()) {
        return Err(Fallback::NoModule);
    }
    Socket::new(AF_SDP.into(), Type::STREAM, None).map_err(|error| {
        if error.raw_os_error() != Some(libc::EAFNOSUPPORT) {
            return Fallback::Failed("socket", error);
        }
        memory::lock().note_absence(Place::Kernel, Instant::now());
        Fallback::NoModule
    })
}

/// An SDP socket with the family, options and address of `tcp`, which is at `local`.
pub fn twin(tcp: BorrowedFd<'_>, local: SocketAddr) -> Result<Socket, Fallback> {
    let sdp = open()?;
    if local.is_ipv6() {
        let only = SockRef::from(&tcp).only_v6();
        only.and_then(|it| sdp.set_only_v6(it))
            .map_err(failed("IPV6_V6ONLY"))?;
    }
    options::copy(tcp, sdp.as_fd());
    if local.port() != 0 || !local.ip().is_unspecified() {
        sdp.bind(&local.into()).map_err(failed("bind"))?;
    }
    Ok(sdp)
}

/// Epoll watches files, not descriptors, so each set is told of the change.
pub fn install(fd: BorrowedFd<'_>, sdp: Socket) -> Result<(), Fallback> {
    let mut sets = memory::lock().interests(fd.as_raw_fd());
    // This fails for a set that an earlier file of this number was in.
    sets.retain(|&(epoll, _)| ffi::watch(epoll, fd, None).is_ok());
    let replaced = ffi::replace(fd, sdp);
    for (epoll, interest) in sets {
        if let Err(error) = ffi::watch(epoll, fd, Some(interest)) {
            let number = fd.as_raw_fd();
            crate::log::complain(format_args!("epoll has lost descriptor {number}: {error}"));
        }
    }
    replaced.map_err(failed("dup3"))
}
