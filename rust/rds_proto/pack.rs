// SPDX-License-Identifier: GPL-2.0

//! Several small messages in one frame. Each is a [`Record`] and its payload, with no padding.

use crate::header::{flags, Header};
use crate::Fault;
use zerocopy::byteorder::big_endian::{U16, U64};

/// The length of a [`Record`].
pub const RECORD_LEN: usize = 16;

const RECORD_FLAGS: u8 = flags::ACK_REQUIRED | flags::RETRANSMITTED;

/// What a packed message keeps of its header.
#[derive(Clone, Copy, Debug, zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
#[repr(C)]
pub struct Record {
    sequence: U64,
    len: U16,
    source_port: U16,
    destination_port: U16,
    flags: u8,
    reserved: u8,
}

impl Record {
    /// The record for a message, if it may be packed into frames of `fragment` bytes.
    ///
    /// Packing copies, so it is for messages of which a frame holds several.
    #[inline]
    pub fn of(header: &Header, fragment: usize) -> Option<Self> {
        let plain = !header.has(!RECORD_FLAGS) && header.extensions == [0; 16];
        let len = u16::try_from(header.message_len()).ok()?;
        if !plain || usize::from(len) > fragment / 8 {
            return None;
        }
        Some(Self {
            sequence: header.sequence,
            len: len.into(),
            source_port: header.source_port,
            destination_port: header.destination_port,
            flags: header.flags,
            reserved: 0,
        })
    }

    /// The number of its message.
    #[inline]
    pub fn sequence(&self) -> u64 {
        self.sequence.get()
    }

    /// The room that the record and its payload take.
    #[inline]
    pub fn packed_len(&self) -> usize {
        RECORD_LEN.saturating_add(self.len.get().into())
    }

    /// The bytes on the wire.
    #[inline]
    pub fn to_bytes(self) -> [u8; RECORD_LEN] {
        zerocopy::transmute!(self)
    }
}

/// The header of a pack of `len` bytes, before its ack, credit and checksum.
#[inline]
pub fn header(len: usize) -> Header {
    let mut header = Header::default();
    header.flags = flags::PACK;
    header.len = (len as u32).into();
    header
}

/// Walks a received pack. Each item is a message's header and the offset of its payload.
pub struct Unpacker<F> {
    read_record: F,
    offset: usize,
    len: usize,
}

impl<F: FnMut(usize) -> Option<[u8; RECORD_LEN]>> Unpacker<F> {
    /// For a pack of `len` bytes, from which `read_record` fetches the bytes at an offset.
    pub fn new(len: usize, read_record: F) -> Self {
        Self {
            read_record,
            offset: 0,
            len,
        }
    }

    /// Skips the records before `offset`, where one must start.
    pub(crate) fn starting_at(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    #[inline]
    fn message_at(&mut self, start: usize) -> Option<(Header, usize)> {
        let payload = start.checked_add(RECORD_LEN)?;
        if payload > self.len {
            return None;
        }
        let record: Record = zerocopy::transmute!((self.read_record)(start)?);
        let end = start.checked_add(record.packed_len())?;
        if end > self.len || record.flags & !RECORD_FLAGS != 0 {
            return None;
        }
        self.offset = end;
        let mut header = Header::default();
        header.sequence = record.sequence;
        header.len = u32::from(record.len.get()).into();
        header.source_port = record.source_port;
        header.destination_port = record.destination_port;
        header.flags = record.flags;
        Some((header, payload))
    }
}

impl<F: FnMut(usize) -> Option<[u8; RECORD_LEN]>> Iterator for Unpacker<F> {
    type Item = Result<(Header, usize), Fault>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let start = self.offset;
        if start >= self.len {
            return None;
        }
        // A bad record ends the walk. After a good one, `message_at` sets the offset again.
        self.offset = self.len;
        Some(self.message_at(start).ok_or(Fault::BadPack))
    }
}

#[cfg(test)]
mod tests;
