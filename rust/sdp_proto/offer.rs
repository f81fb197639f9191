// SPDX-License-Identifier: GPL-2.0

//! The handshake that gives a TCP connection an RDMA connection: our own convention.
//!
//! Anyone can send a Hello or listen for one, so each end proves that it is an end of the TCP
//! connection. Only the ends, and those on the path between them, know both initial sequence
//! numbers, so these are the key. Each proof covers a nonce of the other end, except that of the
//! Offer, which the active side therefore repeats in a Confirm message.

use crate::hello::{Buffers, Hello, ACK_LEN, HELLO_LEN};
use core::hash::Hasher;
use core::net::{IpAddr, SocketAddr};
use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

/// In place of an SDP port, it marks a Hello as an Offer.
pub const OFFER_PORT: u16 = 0;

const VERSION: u8 = 1;
/// Where a Hello's own fields end, and a HelloAck's.
const OFFER_AT: usize = 64;
const ANSWER_AT: usize = 24;

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct RawOffer {
    version: u8,
    reserved: u8,
    port: U16,
    number: U32,
    nonce: U64,
    proof: U64,
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct RawAnswer {
    nonce: U64,
    proof: U64,
}

#[derive(Clone, Copy)]
enum Role {
    Offer = 1,
    Answer = 2,
    Confirm = 3,
}

/// The sequence number of the first byte that each end of a TCP connection sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    /// That of the end that has connected.
    pub active: u32,
    /// That of the end that has accepted.
    pub passive: u32,
}

/// One attempt to give a TCP connection an RDMA connection, as both ends know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The end of the TCP connection that has connected. It makes the offers.
    pub source: SocketAddr,
    /// The other end.
    pub destination: SocketAddr,
    /// It rises with each Offer for one connection, so that an old one can be told.
    pub number: u32,
    /// The active side's.
    pub nonce: u64,
}

/// An Offer as it has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Unverified {
    /// Its Hello, with the destination's TCP port.
    pub hello: Hello,
    number: u32,
    nonce: u64,
    proof: u64,
}

impl Unverified {
    /// Reads the private data of a request for [`OFFER_PORT`].
    pub fn parse(data: &[u8]) -> Option<Self> {
        let (raw, _) = RawOffer::read_from_prefix(data.get(OFFER_AT..)?).ok()?;
        if raw.version != VERSION {
            return None;
        }
        Some(Self {
            hello: Hello::parse(data, Some(raw.port.get()))?,
            number: raw.number.get(),
            nonce: raw.nonce.get(),
            proof: raw.proof.get(),
        })
    }

    /// The Offer, if its sender knows `key`.
    pub fn verify(&self, key: Key) -> Option<Offer> {
        let offer = Offer {
            source: self.hello.source,
            destination: self.hello.destination,
            number: self.number,
            nonce: self.nonce,
        };
        (offer.proof(key, Role::Offer, 0) == self.proof).then_some(offer)
    }
}

fn write_at(bytes: &mut [u8], at: usize, field: &[u8]) {
    for (to, from) in bytes.iter_mut().skip(at).zip(field) {
        *to = *from;
    }
}

impl Offer {
    #[allow(deprecated, reason = "it is the only SipHash-2-4 in `core`")]
    fn proof(&self, key: Key, role: Role, passive_nonce: u64) -> u64 {
        let mut hash = core::hash::SipHasher::new_with_keys(key.active.into(), key.passive.into());
        hash.write(&[role as u8]);
        for end in [self.source, self.destination] {
            let ip = match end.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            hash.write(&ip.octets());
            hash.write(&end.port().to_be_bytes());
        }
        hash.write(&self.number.to_be_bytes());
        hash.write(&self.nonce.to_be_bytes());
        hash.write(&passive_nonce.to_be_bytes());
        hash.finish()
    }

    /// The private data of the request: as [`Hello::encode`], with [`OFFER_PORT`] for the port.
    pub fn encode(&self, key: Key, buffers: Buffers) -> [u8; HELLO_LEN + 2] {
        let hello = Hello {
            source: self.source,
            destination: SocketAddr::new(self.destination.ip(), OFFER_PORT),
            buffers,
            wanted_size: buffers.size,
        };
        let raw = RawOffer {
            version: VERSION,
            reserved: 0,
            port: self.destination.port().into(),
            number: self.number.into(),
            nonce: self.nonce.into(),
            proof: self.proof(key, Role::Offer, 0).into(),
        };
        let mut bytes = hello.encode();
        write_at(&mut bytes, OFFER_AT, raw.as_bytes());
        bytes
    }

    /// The HelloAck that accepts it, and what the active side's Confirm must then carry.
    pub fn answer(&self, key: Key, buffers: Buffers, nonce: u64) -> ([u8; ACK_LEN], u64) {
        let raw = RawAnswer {
            nonce: nonce.into(),
            proof: self.proof(key, Role::Answer, nonce).into(),
        };
        let mut bytes = buffers.ack();
        write_at(&mut bytes, ANSWER_AT, raw.as_bytes());
        (bytes, self.proof(key, Role::Confirm, nonce))
    }

    /// What our Confirm must carry, if the sender of the HelloAck in `data` knows `key`.
    pub fn verify_answer(&self, key: Key, data: &[u8]) -> Option<u64> {
        let (raw, _) = RawAnswer::read_from_prefix(data.get(ANSWER_AT..)?).ok()?;
        let nonce = raw.nonce.get();
        let is_proved = self.proof(key, Role::Answer, nonce) == raw.proof.get();
        is_proved.then(|| self.proof(key, Role::Confirm, nonce))
    }
}

#[cfg(test)]
mod tests;
