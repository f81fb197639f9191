// SPDX-License-Identifier: GPL-2.0

//! The header that starts every frame.

use crate::Fault;
use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros};

/// The length of a [`Header`].
pub const HEADER_LEN: usize = 48;

/// The bits of [`Header::flags`].
pub mod flags {
    /// The message is a congestion map. It carries no other flag.
    pub const CONGESTION_MAP: u8 = 0x01;
    /// The sender wants an acknowledgement soon.
    pub const ACK_REQUIRED: u8 = 0x02;
    /// The message may have arrived before.
    pub const RETRANSMITTED: u8 = 0x04;
    /// The extensions include the size of an RDMA transfer.
    pub const RDMA_BYTES: u8 = 0x20;
    /// The frame holds several whole messages. Negotiated.
    pub const PACK: u8 = 0x40;
    /// The frame is for the transport itself. Negotiated.
    pub const CONTROL: u8 = 0x80;
}

/// The header of a frame.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    zerocopy_derive::FromBytes,
    zerocopy_derive::IntoBytes,
    zerocopy_derive::Immutable,
    zerocopy_derive::KnownLayout,
)]
#[repr(C)]
pub struct Header {
    /// The number of the message.
    pub sequence: U64,
    /// The number of the last message received.
    pub ack: U64,
    /// The length of the whole message.
    pub len: U32,
    /// The sender's port.
    pub source_port: U16,
    /// The receiver's port.
    pub destination_port: U16,
    /// See [`flags`].
    pub flags: u8,
    /// Receive buffers newly granted.
    pub credit: u8,
    padding: [u8; 4],
    checksum: [u8; 2],
    /// Extension headers, or the body of a control frame.
    pub extensions: [u8; 16],
}

impl Default for Header {
    #[inline]
    fn default() -> Self {
        Self::new_zeroed()
    }
}

impl Header {
    /// Takes bytes that this host made, unchecked.
    #[inline]
    pub fn from_bytes(bytes: [u8; HEADER_LEN]) -> Self {
        zerocopy::transmute!(bytes)
    }

    /// The bytes on the wire.
    #[inline]
    pub fn to_bytes(self) -> [u8; HEADER_LEN] {
        zerocopy::transmute!(self)
    }

    /// Reads and checks the header at the start of a frame.
    #[inline]
    pub fn parse(frame: &[u8]) -> Result<&Self, Fault> {
        let (header, _) = Self::ref_from_prefix(frame).map_err(|_| Fault::ShortFrame)?;
        // A checksum of 0 means that the sender made none.
        if header.checksum != [0; 2] && header.folded_sum() != u16::MAX {
            return Err(Fault::BadChecksum);
        }
        Ok(header)
    }

    /// Fills in the checksum, which is the Internet one.
    #[inline]
    pub fn seal(&mut self) {
        self.checksum = [0; 2];
        self.checksum = (!self.folded_sum()).to_ne_bytes();
    }

    #[inline]
    fn folded_sum(self) -> u16 {
        let words: [u64; HEADER_LEN / 8] = zerocopy::transmute!(self);
        let sum = words.iter().fold(0u64, |sum, &word| {
            let (sum, carry) = sum.overflowing_add(word);
            sum.wrapping_add(carry.into())
        });
        // Adding a value to its rotation leaves the end-around sum of its halves in the top half.
        let sum = (sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32;
        (sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16
    }

    /// The length of the whole message.
    #[inline]
    pub fn message_len(&self) -> usize {
        self.len.get() as usize
    }

    /// Whether any of `flags` is set.
    #[inline]
    pub fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    /// Whether the message is a congestion map.
    #[inline]
    pub fn is_congestion_map(&self) -> bool {
        self.flags == flags::CONGESTION_MAP
    }

    /// Says that an RDMA transfer of `len` bytes with the receiver's `rkey` precedes the message.
    pub fn announce_rdma(&mut self, rkey: u32, len: u32, is_write: bool) {
        const KEY_USED: u8 = 2;
        const BYTES_MOVED: u8 = 4;
        let [k0, k1, k2, k3] = rkey.to_be_bytes();
        let [l0, l1, l2, l3] = len.to_be_bytes();
        let direction = if is_write { 1 } else { 2 };
        self.set_extensions([
            KEY_USED,
            k0,
            k1,
            k2,
            k3,
            BYTES_MOVED,
            l0,
            l1,
            l2,
            l3,
            direction,
        ]);
        self.flags |= flags::RDMA_BYTES;
    }

    /// Hands the receiver a cookie: an rkey in the low half and an offset in the high one.
    pub fn offer_cookie(&mut self, cookie: u64) {
        const DESTINATION: u8 = 3;
        let [o0, o1, o2, o3, k0, k1, k2, k3] = cookie.to_be_bytes();
        self.set_extensions([DESTINATION, k0, k1, k2, k3, o0, o1, o2, o3]);
    }

    pub(crate) fn set_extensions<const N: usize>(&mut self, bytes: [u8; N]) {
        let mut bytes = bytes.into_iter();
        self.extensions = core::array::from_fn(|_| bytes.next().unwrap_or(0));
    }
}

#[cfg(test)]
mod tests;
