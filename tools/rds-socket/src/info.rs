// SPDX-License-Identifier: GPL-2.0

//! What the kernel tells of all of RDS, through any socket.

use crate::{checked, Socket, SOL_RDS};
use libc::c_int;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

const RDS_INFO_COUNTERS: c_int = 10000;
const RDS_INFO_CONNECTIONS: c_int = 10001;
const RDS6_INFO_CONNECTIONS: c_int = 10011;
const FLAG_CONNECTING: u8 = 0x02;
const FLAG_CONNECTED: u8 = 0x04;
/// `RDS_INFO_SEND_MESSAGES` and `RDS_INFO_RETRANS_MESSAGES`.
const RDS_INFO_OUTGOING: [c_int; 2] = [10003, 10004];
const RDS6_INFO_OUTGOING: [c_int; 2] = [10012, 10013];

/// How far a connection is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Neither up nor being made.
    Down,
    /// Being made.
    Connecting,
    /// Able to carry messages.
    Up,
}

/// A connection of any transport.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Connection {
    /// Our end.
    pub local: IpAddr,
    /// The other end.
    pub remote: IpAddr,
    /// The type of service, which the kernel leaves out for IPv6.
    pub tos: Option<u8>,
    /// The kernel's name of the transport.
    pub transport: String,
    /// How far the connection is.
    pub state: State,
    /// The number that the next message sent will have.
    pub next_sent: u64,
    /// The number that is expected of the next message received.
    pub next_received: u64,
}

/// Every counter of the core and its transports, in the kernel's order.
pub fn counters(socket: &Socket) -> io::Result<Vec<(String, u64)>> {
    records(socket, RDS_INFO_COUNTERS, |fields| {
        Some((
            text(&take::<32>(fields)?),
            u64::from_ne_bytes(take(fields)?),
        ))
    })
}

/// The inode number of every socket in this network namespace, of any transport.
pub fn socket_inodes(socket: &Socket) -> io::Result<Vec<u64>> {
    const RDS_INFO_SOCKETS: c_int = 10006;
    const RDS6_INFO_SOCKETS: c_int = 10015;
    let inode = |fields: &mut &[u8]| fields.last_chunk().copied().map(u64::from_ne_bytes);
    // The IPv6 list has the IPv4 sockets too, and it alone has the unbound ones.
    match records(socket, RDS6_INFO_SOCKETS, inode) {
        Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => {
            records(socket, RDS_INFO_SOCKETS, inode)
        }
        listed => listed,
    }
}

/// Every connection.
pub fn connections(socket: &Socket) -> io::Result<Vec<Connection>> {
    let mut all = records(socket, RDS_INFO_CONNECTIONS, connection::<4>)?;
    match records(socket, RDS6_INFO_CONNECTIONS, connection::<16>) {
        // This list repeats the IPv4 connections.
        Ok(ipv6) => all.extend(ipv6.into_iter().filter(|it| it.local.is_ipv6())),
        Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => {}
        Err(error) => return Err(error),
    }
    Ok(all)
}

fn connection<const ADDRESS: usize>(fields: &mut &[u8]) -> Option<Connection>
where
    IpAddr: From<[u8; ADDRESS]>,
{
    Some(Connection {
        next_sent: u64::from_ne_bytes(take(fields)?),
        next_received: u64::from_ne_bytes(take(fields)?),
        local: IpAddr::from(take::<ADDRESS>(fields)?).to_canonical(),
        remote: IpAddr::from(take::<ADDRESS>(fields)?).to_canonical(),
        transport: text(&take::<16>(fields)?),
        state: match take(fields)? {
            [flags] if flags & FLAG_CONNECTED != 0 => State::Up,
            [flags] if flags & FLAG_CONNECTING != 0 => State::Connecting,
            _ => State::Down,
        },
        tos: fields.first().copied(),
    })
}

/// A message that its peer has not acknowledged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outgoing {
    /// Our end.
    pub local: IpAddr,
    /// The other end.
    pub remote: IpAddr,
    /// The type of service.
    pub tos: u8,
    /// The port that it is from.
    pub local_port: u16,
}

/// Every message that is queued or in flight, on any transport.
pub fn outgoing(socket: &Socket) -> io::Result<Vec<Outgoing>> {
    let mut all = Vec::new();
    for (ipv4, ipv6) in RDS_INFO_OUTGOING.into_iter().zip(RDS6_INFO_OUTGOING) {
        // The IPv6 list has the IPv4 messages too.
        all.extend(match records(socket, ipv6, message::<16>) {
            Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => {
                records(socket, ipv4, message::<4>)?
            }
            listed => listed?,
        });
    }
    Ok(all)
}

fn message<const ADDRESS: usize>(fields: &mut &[u8]) -> Option<Outgoing>
where
    IpAddr: From<[u8; ADDRESS]>,
{
    let _sequence_and_length = take::<12>(fields)?;
    let local = IpAddr::from(take::<ADDRESS>(fields)?).to_canonical();
    let remote = IpAddr::from(take::<ADDRESS>(fields)?).to_canonical();
    let local_port = u16::from_be_bytes(take(fields)?);
    let [_remote_port_and_flags @ .., tos] = take::<4>(fields)?;
    Some(Outgoing {
        local,
        remote,
        tos,
        local_port,
    })
}

fn take<const N: usize>(fields: &mut &[u8]) -> Option<[u8; N]> {
    let (field, rest) = fields.split_first_chunk()?;
    *fields = rest;
    Some(*field)
}

fn text(padded: &[u8]) -> String {
    let end = padded.iter().position(|&byte| byte == 0);
    String::from_utf8_lossy(&padded[..end.unwrap_or(padded.len())]).into_owned()
}

fn records<T>(
    socket: &Socket,
    option: c_int,
    parse: impl Fn(&mut &[u8]) -> Option<T>,
) -> io::Result<Vec<T>> {
    let mut buffer = vec![0u8; 16 << 10];
    loop {
        let mut length = buffer.len().try_into().map_err(io::Error::other)?;
        let (fd, start) = (socket.as_raw_fd(), buffer.as_mut_ptr().cast());
        // SAFETY: `start` points at `length` writable bytes.
        match checked(unsafe { libc::getsockopt(fd, SOL_RDS, option, start, &mut length) }) {
            // On success the call returns the size of one record.
            Ok(each) => {
                buffer.truncate(length as usize);
                let parsed = buffer.chunks(each.max(1)).map(|mut it| parse(&mut it));
                let short = || io::Error::other("the kernel's record is shorter than expected");
                return parsed.collect::<Option<_>>().ok_or_else(short);
            }
            // Leave room, as the list can grow before we ask again.
            Err(error) if error.raw_os_error() == Some(libc::ENOSPC) => {
                buffer.resize(2 * length as usize, 0)
            }
            Err(error) => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A packed `rds_info_connection` or `rds6_info_connection`.
    fn record(local: &[u8], remote: &[u8], tail: &[u8]) -> Vec<u8> {
        let (sent, received) = (7u64.to_ne_bytes(), 9u64.to_ne_bytes());
        let transport = b"tcp\0left over\0\0\0";
        [&sent, &received, local, remote, transport, tail].concat()
    }

    #[test]
    fn an_ipv4_record_is_read_whole_or_not_at_all() {
        let bytes = record(&[192, 0, 2, 1], &[192, 0, 2, 2], &[0x05, 3]);
        let expected = Connection {
            local: [192, 0, 2, 1].into(),
            remote: [192, 0, 2, 2].into(),
            tos: Some(3),
            transport: "tcp".into(),
            state: State::Up,
            next_sent: 7,
            next_received: 9,
        };
        assert_eq!(connection::<4>(&mut &bytes[..]), Some(expected));
        assert_eq!(connection::<4>(&mut &bytes[..40]), None);
    }

    #[test]
    fn an_ipv6_record_has_no_type_of_service_and_may_be_of_ipv4() {
        let mapped = std::net::Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped();
        for (flags, state) in [(0x01, State::Down), (0x02, State::Connecting)] {
            let bytes = record(&mapped.octets(), &mapped.octets(), &[flags]);
            let found = connection::<16>(&mut &bytes[..]).unwrap();
            assert_eq!((found.tos, found.state), (None, state));
            assert!(found.local.is_ipv4());
        }
    }
}
