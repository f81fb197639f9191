// SPDX-License-Identifier: GPL-2.0

//! Socket options: those that SDP shares with TCP, those that it lacks, and those that it must
//! not pretend to have.

use crate::memory::{self, Tie};
use crate::{ffi, AF_SDP};
use libc::{c_int, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};
use socket2::{SockRef, Socket, Type};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A level, and a name at that level.
pub type Name = (c_int, c_int);

const SO_BUF_LOCK: c_int = 72;
const TCP_AO_ADD_KEY: c_int = 38;
const TCP_CLOSE: u8 = 7;

/// Each is all zeros until it is set, or has a default that SDP should follow.
const SHARED: [Name; 14] = [
    (SOL_SOCKET, libc::SO_REUSEADDR),
    (SOL_SOCKET, libc::SO_KEEPALIVE),
    (SOL_SOCKET, libc::SO_OOBINLINE),
    (SOL_SOCKET, libc::SO_LINGER),
    (SOL_SOCKET, libc::SO_RCVLOWAT),
    (SOL_SOCKET, libc::SO_SNDTIMEO),
    (SOL_SOCKET, libc::SO_RCVTIMEO),
    (IPPROTO_TCP, libc::TCP_NODELAY),
    (IPPROTO_TCP, libc::TCP_CORK),
    (IPPROTO_TCP, libc::TCP_KEEPIDLE),
    (IPPROTO_TCP, libc::TCP_KEEPINTVL),
    (IPPROTO_TCP, libc::TCP_KEEPCNT),
    (IPPROTO_IP, libc::IP_TOS),
    (IPPROTO_IPV6, libc::IPV6_TCLASS),
];

/// The bit in `SO_BUF_LOCK`, the option, and its form for those who may exceed the limit.
const BUFFERS: [(c_int, c_int, c_int); 2] = [
    (1, libc::SO_SNDBUF, libc::SO_SNDBUFFORCE),
    (2, libc::SO_RCVBUF, libc::SO_RCVBUFFORCE),
];

/// To ignore one of these would let in strangers, send in the clear, or mislead the program.
const TCP_ONLY: [(Name, &str); 17] = [
    ((SOL_SOCKET, libc::SO_BINDTODEVICE), "SO_BINDTODEVICE"),
    ((SOL_SOCKET, libc::SO_BINDTOIFINDEX), "SO_BINDTOIFINDEX"),
    ((SOL_SOCKET, libc::SO_ATTACH_FILTER), "SO_ATTACH_FILTER"),
    ((SOL_SOCKET, libc::SO_ATTACH_BPF), "SO_ATTACH_BPF"),
    ((SOL_SOCKET, libc::SO_PEEK_OFF), "SO_PEEK_OFF"),
    ((SOL_SOCKET, libc::SO_ZEROCOPY), "SO_ZEROCOPY"),
    ((IPPROTO_TCP, libc::TCP_ULP), "TCP_ULP"),
    ((IPPROTO_TCP, libc::TCP_REPAIR), "TCP_REPAIR"),
    ((IPPROTO_TCP, libc::TCP_MD5SIG), "TCP_MD5SIG"),
    ((IPPROTO_TCP, libc::TCP_MD5SIG_EXT), "TCP_MD5SIG_EXT"),
    ((IPPROTO_TCP, TCP_AO_ADD_KEY), "TCP_AO_ADD_KEY"),
    ((IPPROTO_IP, libc::IP_TRANSPARENT), "IP_TRANSPARENT"),
    ((IPPROTO_IP, libc::IP_MINTTL), "IP_MINTTL"),
    ((IPPROTO_IP, libc::IP_XFRM_POLICY), "IP_XFRM_POLICY"),
    ((IPPROTO_IPV6, libc::IPV6_TRANSPARENT), "IPV6_TRANSPARENT"),
    ((IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT), "IPV6_MINHOPCOUNT"),
    ((IPPROTO_IPV6, libc::IPV6_XFRM_POLICY), "IPV6_XFRM_POLICY"),
];

/// Whether an option has been set on an SDP listener, which the TCP one behind it does not see.
static LISTENER_CHANGED: AtomicBool = AtomicBool::new(false);

pub fn listener_changed() -> bool {
    LISTENER_CHANGED.load(Relaxed)
}

fn bytes<const N: usize>(fd: BorrowedFd<'_>, name: Name) -> Option<[u8; N]> {
    ffi::option(fd, name, &mut [0; N]).ok()?.try_into().ok()
}

fn integer(fd: BorrowedFd<'_>, name: c_int) -> Option<c_int> {
    bytes(fd, (SOL_SOCKET, name)).map(c_int::from_ne_bytes)
}

fn cookie(fd: BorrowedFd<'_>) -> Option<u64> {
    bytes(fd, (SOL_SOCKET, libc::SO_COOKIE)).map(u64::from_ne_bytes)
}

pub fn is_sdp(fd: BorrowedFd<'_>) -> bool {
    integer(fd, libc::SO_DOMAIN) == Some(AF_SDP)
}

pub fn is_tcp(fd: BorrowedFd<'_>) -> bool {
    matches!(
        integer(fd, libc::SO_DOMAIN),
        Some(libc::AF_INET | libc::AF_INET6)
    ) && integer(fd, libc::SO_TYPE) == Some(libc::SOCK_STREAM)
        && integer(fd, libc::SO_PROTOCOL) == Some(IPPROTO_TCP)
}

/// Programs call `connect` again to learn how the first call went, and `listen` to resize.
pub fn is_unused_tcp(fd: BorrowedFd<'_>) -> bool {
    is_tcp(fd)
        && bytes(fd, (IPPROTO_TCP, libc::TCP_INFO)) == Some([TCP_CLOSE])
        && !ffi::has_error(fd)
}

/// The option, if the program has set one, that keeps this socket on TCP.
pub fn tie(fd: BorrowedFd<'_>) -> Option<&'static str> {
    let tie = *memory::lock().ties.get(&fd.as_raw_fd())?;
    (cookie(fd) == Some(tie.cookie)).then_some(tie.option)
}

/// They only tune a connection, so one that cannot be copied is left out.
pub fn copy(from: BorrowedFd<'_>, to: BorrowedFd<'_>) {
    for name in SHARED {
        match ffi::option(from, name, &mut [0; size_of::<libc::timeval>()]) {
            Ok(value) if value.iter().any(|&byte| byte != 0) => {
                drop(ffi::set_option(to, name, value))
            }
            _ => {}
        }
    }
    let chosen = integer(from, SO_BUF_LOCK).unwrap_or(0);
    for (_, plain, forced) in BUFFERS.into_iter().filter(|it| chosen & it.0 != 0) {
        // The kernel reports twice what it was given.
        if let Some(size) = integer(from, plain).map(|it| (it / 2).to_ne_bytes()) {
            let set = |name| ffi::set_option(to, (SOL_SOCKET, name), &size);
            let _ = set(forced).or_else(|_| set(plain));
        }
    }
}

pub fn means_missing(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::ENOPROTOOPT | libc::EOPNOTSUPP)
    )
}

/// A new TCP socket, to answer for an SDP one about an option that SDP lacks. So a value that TCP
/// would refuse is still refused, and a query gets TCP's default.
pub fn stand_in(fd: BorrowedFd<'_>, level: c_int) -> Option<Socket> {
    if ![SOL_SOCKET, IPPROTO_TCP, IPPROTO_IP, IPPROTO_IPV6].contains(&level) || !is_sdp(fd) {
        return None;
    }
    let family = SockRef::from(&fd).local_addr().ok()?.domain();
    Socket::new(family, Type::STREAM, None).ok()
}

/// The program's `setsockopt`, which `set` makes on any socket.
pub fn on_set(
    fd: BorrowedFd<'_>,
    name: Name,
    set: impl Fn(BorrowedFd<'_>) -> io::Result<c_int>,
) -> io::Result<c_int> {
    let sdp = is_sdp(fd);
    if let Some(&(_, option)) = TCP_ONLY.iter().find(|it| it.0 == name) {
        if sdp {
            return Err(io::Error::from_raw_os_error(libc::ENOPROTOOPT));
        }
        let result = set(fd)?;
        if let Some(cookie) = cookie(fd) {
            memory::lock()
                .ties
                .insert(fd.as_raw_fd(), Tie { cookie, option });
        }
        return Ok(result);
    }
    if sdp && integer(fd, libc::SO_ACCEPTCONN) == Some(1) {
        LISTENER_CHANGED.store(true, Relaxed);
    }
    set(fd).or_else(|error| {
        let stand_in = means_missing(&error).then(|| stand_in(fd, name.0));
        stand_in.flatten().map_or(Err(error), |it| set(it.as_fd()))
    })
}
