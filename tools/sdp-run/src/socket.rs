// SPDX-License-Identifier: GPL-2.0

//! Questions about a descriptor of the program's, which may be anything.

use libc::{c_int, sockaddr_in, sockaddr_in6, AF_INET, AF_INET6, IPPROTO_TCP, SOL_SOCKET};
use sdp_socket::option;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{BorrowedFd, RawFd};

/// The most of a `sockaddr` that [`parse_address`] looks at.
pub const ADDRESS_BYTES: usize = size_of::<sockaddr_in6>();

const TCP_CLOSE: u8 = 7;
const TCP_LISTEN: u8 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Unconnected,
    Listening,
    /// Or connecting, or closing.
    Connected,
}

/// `None` for all but a TCP socket.
pub fn state(fd: BorrowedFd<'_>) -> Option<State> {
    let number = |name| option(fd, SOL_SOCKET, name).ok().map(c_int::from_ne_bytes);
    // MPTCP and family 27 answer TCP_INFO too.
    if number(libc::SO_PROTOCOL)? != IPPROTO_TCP
        || ![AF_INET, AF_INET6].contains(&number(libc::SO_DOMAIN)?)
    {
        return None;
    }
    Some(match option(fd, IPPROTO_TCP, libc::TCP_INFO).ok()? {
        [TCP_CLOSE] => State::Unconnected,
        [TCP_LISTEN] => State::Listening,
        _ => State::Connected,
    })
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`. The kernel takes the latter without its scope.
pub fn parse_address(raw: &[u8]) -> Option<SocketAddr> {
    let (&[family_0, family_1, port_0, port_1], rest) = raw.split_first_chunk()?;
    let address = match u16::from_ne_bytes([family_0, family_1]).into() {
        AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some((address, u16::from_be_bytes([port_0, port_1])).into())
}

pub fn local_address(fd: BorrowedFd<'_>) -> Option<SocketAddr> {
    rustix::net::getsockname(fd).ok()?.try_into().ok()
}

/// The local and the remote end. Unlike `getpeername`, `SO_PEERNAME` answers after a connection
/// has ended, but only if it is asked for no more than it has.
pub fn ends(fd: BorrowedFd<'_>) -> Option<(SocketAddr, SocketAddr)> {
    fn peer<const N: usize>(fd: BorrowedFd<'_>) -> Option<SocketAddr> {
        parse_address(&option::<N>(fd, SOL_SOCKET, libc::SO_PEERNAME).ok()?)
    }
    let local = local_address(fd)?;
    let remote = match local {
        SocketAddr::V4(_) => peer::<{ size_of::<sockaddr_in>() }>(fd),
        SocketAddr::V6(_) => peer::<ADDRESS_BYTES>(fd),
    };
    Some((local, remote?))
}

/// The descriptors of a process, named as in `/proc`. Of `self`, one is no longer open.
pub fn descriptors(process: &str) -> Vec<RawFd> {
    let entries = fs::read_dir(format!("/proc/{process}/fd")).into_iter();
    entries
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(family: c_int, rest: &[u8]) -> Option<String> {
        let raw = [&(family as u16).to_ne_bytes()[..], &[1, 2], rest].concat();
        parse_address(&raw).map(|it| it.to_string())
    }

    #[test]
    fn addresses_are_read_only_if_whole() {
        assert_eq!(parse(AF_INET, &[192, 0, 2, 1]).unwrap(), "192.0.2.1:258");
        let mut rest = [0; 20];
        (rest[0], rest[19]) = (9, 1);
        assert_eq!(parse(AF_INET6, &rest).unwrap(), "[::1]:258");
        assert_eq!(parse(AF_INET6, &rest[..19]), None);
        assert_eq!(parse(AF_INET, &rest[..3]), None);
        assert_eq!(parse(libc::AF_UNIX, &rest), None);
        assert_eq!(parse_address(&[]), None);
    }
}
