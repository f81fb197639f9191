// SPDX-License-Identifier: GPL-2.0

//! The handshake: a Hello in the private data of the REQ, and a HelloAck in that of the REP.

use crate::credits::FOR_DATA;
use crate::frame::{Bsdh, MAX_HEAD_LEN};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use zerocopy::byteorder::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros};

/// The length of a Hello: all the private data of a request on InfiniBand.
pub const HELLO_LEN: usize = 92;
/// The length of a HelloAck: all the private data of a reply.
pub const ACK_LEN: usize = 196;
/// The least size of a receive buffer that is accepted: the longest head, and a little payload.
pub const MIN_BUF_SIZE: u32 = MAX_HEAD_LEN as u32 + 4;
/// The data of a rejection that asks for the request to be made again later. Our own convention.
pub const BUSY: &[u8] = b"sdp:busy";
/// The data of any other rejection, since on iWARP one without data may be a lost [`BUSY`].
pub const REFUSED: &[u8] = b"sdp:refused";

const HELLO: u8 = 0x00;
const HELLO_ACK: u8 = 0x01;
const VERSION: u8 = 0x22;
const MAJOR: u8 = 0xf0;

portable::named_enum! {
    /// Why a request is refused.
    pub enum Refusal {
        /// It is not a valid Hello.
        BadHello = "bad_hello",
        /// Its addresses are not those of its route, or not this host's.
        WrongAddress = "wrong_address",
        /// Nothing listens there.
        NoListener = "no_listener",
        /// The backlog is full, or the host has all the connections that it may.
        Busy = "busy",
        /// There is no memory for it.
        NoMemory = "no_memory",
        /// It is an Offer for a TCP connection that this host does not have, or does not move.
        NoConnection = "no_connection",
        /// It is an Offer whose sender has not shown that it is the connection's other end.
        BadProof = "bad_proof",
        /// It is an Offer that has been seen before, or that a later one has overtaken.
        StaleOffer = "stale_offer",
    }
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct RawHello {
    header: Bsdh,
    version: u8,
    ip_version: u8,
    reserved: u8,
    max_adverts: u8,
    wanted_size: U32,
    size: U32,
    source_port: U16,
    reserved_too: [u8; 2],
    source: [u8; 16],
    destination: [u8; 16],
    padding: [u8; 28],
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct RawAck {
    header: Bsdh,
    version: u8,
    capabilities: u8,
    reserved: u8,
    max_adverts: u8,
    size: U32,
    padding: [u8; 172],
}

/// The receive buffers that an end starts with. A HelloAck says no more than this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffers {
    /// How many are posted.
    pub count: u16,
    /// The size of each, with its header.
    pub size: u32,
}

impl Buffers {
    fn checked(header: &Bsdh, version: u8, max_adverts: u8, size: U32) -> Option<Self> {
        let count = header.bufs.get();
        let size = size.get();
        let is_usable = max_adverts != 0 && u32::from(count) >= FOR_DATA && size >= MIN_BUF_SIZE;
        if !is_usable || version & MAJOR != VERSION & MAJOR {
            return None;
        }
        Some(Self { count, size })
    }

    fn header(self, mid: u8, len: usize) -> Bsdh {
        Bsdh {
            mid,
            bufs: self.count.into(),
            len: (len as u32).into(),
            ..Bsdh::default()
        }
    }

    /// Reads a HelloAck, if it is a valid one.
    pub fn parse_ack(data: &[u8]) -> Option<Self> {
        let (raw, _) = RawAck::read_from_prefix(data).ok()?;
        if raw.header.mid != HELLO_ACK {
            return None;
        }
        Self::checked(&raw.header, raw.version, raw.max_adverts, raw.size)
    }

    /// The HelloAck that announces them.
    pub fn ack(self) -> [u8; ACK_LEN] {
        zerocopy::transmute!(RawAck {
            header: self.header(HELLO_ACK, ACK_LEN),
            version: VERSION,
            max_adverts: 1,
            size: self.size.into(),
            ..RawAck::new_zeroed()
        })
    }
}

/// The private data of a connect request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The end that connects.
    pub source: SocketAddr,
    /// The end that listens, in the same address family.
    pub destination: SocketAddr,
    /// The connecting end's receive buffers.
    pub buffers: Buffers,
    /// The size of receive buffer that the connecting end would like its peer to have.
    pub wanted_size: u32,
}

impl Hello {
    /// The two bytes that follow a Hello.
    pub fn port_after(data: &[u8]) -> Option<u16> {
        let bytes = data.get(HELLO_LEN..)?.first_chunk()?;
        Some(u16::from_be_bytes(*bytes))
    }

    /// Reads a valid Hello. With no `port` from a service id, the port is in the next two bytes.
    pub fn parse(data: &[u8], port: Option<u16>) -> Option<Self> {
        let (raw, _) = RawHello::read_from_prefix(data).ok()?;
        let port = port.or_else(|| Self::port_after(data))?;
        let address = |bytes: [u8; 16], port: u16| {
            let ip = match raw.ip_version >> 4 {
                4 => IpAddr::from(Ipv4Addr::from(*bytes.last_chunk::<4>()?)),
                6 => IpAddr::from(Ipv6Addr::from(bytes)),
                _ => return None,
            };
            let is_special = ip.is_unspecified() || ip.is_multicast() || ip.is_loopback();
            let is_ipv4_mapped = ip != ip.to_canonical();
            if is_special || is_ipv4_mapped || port == 0 {
                return None;
            }
            Some(SocketAddr::new(ip, port))
        };
        if raw.header.mid != HELLO || raw.header.len.get() as usize != HELLO_LEN {
            return None;
        }
        Some(Self {
            source: address(raw.source, raw.source_port.get())?,
            destination: address(raw.destination, port)?,
            buffers: Buffers::checked(&raw.header, raw.version, raw.max_adverts, raw.size)?,
            wanted_size: raw.wanted_size.get(),
        })
    }

    /// The Hello, and then the destination's port, which only iWARP needs and has room for.
    pub fn encode(&self) -> [u8; HELLO_LEN + 2] {
        let octets = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_compatible().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let hello: [u8; HELLO_LEN] = zerocopy::transmute!(RawHello {
            header: self.buffers.header(HELLO, HELLO_LEN),
            version: VERSION,
            ip_version: if self.source.is_ipv4() { 0x40 } else { 0x60 },
            max_adverts: 1,
            wanted_size: self.wanted_size.into(),
            size: self.buffers.size.into(),
            source_port: self.source.port().into(),
            source: octets(self.source),
            destination: octets(self.destination),
            ..RawHello::new_zeroed()
        });
        let mut bytes = [0; HELLO_LEN + 2];
        let (first, port) = bytes.split_at_mut(HELLO_LEN);
        first.copy_from_slice(&hello);
        port.copy_from_slice(&self.destination.port().to_be_bytes());
        bytes
    }
}

#[cfg(test)]
mod tests;
