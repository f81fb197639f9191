// SPDX-License-Identifier: GPL-2.0

//! The messages of a connection: a base header, a body that depends on the kind, and payload.

use super::Fault;
use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

/// The length of the base header.
pub const HEADER_LEN: usize = 16;
/// The length of the base header and the longest body.
pub const LONGEST_HEAD: usize = HEADER_LEN + size_of::<AdvertBody>();

const DISCONN: u8 = 0x02;
const ABORT_CONN: u8 = 0x03;
const SEND_SM: u8 = 0x04;
const RDMA_RD_COMPL: u8 = 0x06;
const SRC_AVAIL_CANCEL: u8 = 0x08;
const CH_RCV_BUF: u8 = 0x0b;
const CH_RCV_BUF_ACK: u8 = 0x0c;
const SRC_AVAIL: u8 = 0xfe;
const DATA: u8 = 0xff;

const URGENT_PRESENT: u8 = 0x01;
const URGENT_PENDING: u8 = 0x02;

/// The base header, which the standard calls the BSDH.
#[derive(
    Clone,
    Copy,
    Default,
    zerocopy_derive::FromBytes,
    zerocopy_derive::IntoBytes,
    zerocopy_derive::Immutable,
)]
#[repr(C)]
pub(super) struct Header {
    pub(super) kind: u8,
    pub(super) flags: u8,
    pub(super) buffers: U16,
    pub(super) len: U32,
    pub(super) sequence: U32,
    pub(super) ack: U32,
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct AdvertBody {
    len: U32,
    key: U32,
    address: U64,
}

/// Memory that its owner asks the peer to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Advert {
    /// Its length.
    pub len: u32,
    /// The key of its region.
    pub key: u32,
    /// Its address there.
    pub address: u64,
}

/// What a frame says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// Its payload, if it has any. The last byte may be `urgent`.
    Data {
        /// The last byte is urgent.
        urgent: bool,
    },
    /// SrcAvail. Its payload is the first bytes of the advertised memory.
    Advert(Advert),
    /// RdmaRdCompl: so many more bytes of the advert have been read.
    ReadDone(u32),
    /// SendSm: the rest of the advert is to be sent as data.
    SendInstead,
    /// SrcAvailCancel.
    Cancel,
    /// ChRcvBuf: asks for receive buffers of a size.
    Resize(u32),
    /// ChRcvBufAck: all receive buffers now have a size.
    Resized(u32),
    /// DisConn: no more data follows.
    Close,
    /// AbortConn.
    Abort,
}

/// A message with the fields that all have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// What it says.
    pub message: Message,
    /// The bytes of the stream that end it.
    pub payload: usize,
    /// HighPri data is on its way.
    pub urgent_pending: bool,
    /// The receive buffers that its sender has posted.
    pub buffers: u16,
    /// Its number.
    pub sequence: u32,
    /// The number of the last frame that its sender has received.
    pub ack: u32,
}

/// The bytes of a frame up to its payload.
pub struct Head {
    bytes: [u8; LONGEST_HEAD],
    len: usize,
}

impl Head {
    /// The bytes.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }
}

impl Frame {
    /// Parses a frame that has `rest` bytes after `header`. `body` copies the first of those into
    /// the slice that it is given, which is never longer than `rest`.
    #[inline]
    pub fn parse(header: &[u8], rest: usize, body: impl FnOnce(&mut [u8])) -> Result<Self, Fault> {
        let header = Header::read_from_bytes(header).map_err(|_| Fault::BadLength)?;
        if (header.len.get() as usize).checked_sub(HEADER_LEN) != Some(rest) {
            return Err(Fault::BadLength);
        }
        let (message, payload) = match header.kind {
            DATA => {
                let urgent = header.flags & URGENT_PRESENT != 0 && rest != 0;
                (Message::Data { urgent }, rest)
            }
            kind => Self::parse_body(kind, rest, body)?,
        };
        Ok(Self {
            message,
            payload,
            urgent_pending: header.flags & URGENT_PENDING != 0,
            buffers: header.buffers.get(),
            sequence: header.sequence.get(),
            ack: header.ack.get(),
        })
    }

    fn parse_body(
        kind: u8,
        rest: usize,
        body: impl FnOnce(&mut [u8]),
    ) -> Result<(Message, usize), Fault> {
        let body_len = match kind {
            DISCONN | ABORT_CONN | SEND_SM | SRC_AVAIL_CANCEL => 0,
            RDMA_RD_COMPL | CH_RCV_BUF | CH_RCV_BUF_ACK => size_of::<U32>(),
            SRC_AVAIL => size_of::<AdvertBody>(),
            _ => return Err(Fault::BadMessage),
        };
        let payload = rest.checked_sub(body_len);
        let payload = payload.filter(|&len| len == 0 || kind == SRC_AVAIL);
        let payload = payload.ok_or(Fault::BadLength)?;
        let mut bytes = [0; size_of::<AdvertBody>()];
        body(bytes.get_mut(..body_len).unwrap_or_default());
        // Every body starts with a length or a size.
        let AdvertBody { len, key, address } = zerocopy::transmute!(bytes);
        let message = match kind {
            DISCONN => Message::Close,
            ABORT_CONN => Message::Abort,
            SEND_SM => Message::SendInstead,
            SRC_AVAIL_CANCEL => Message::Cancel,
            RDMA_RD_COMPL => Message::ReadDone(len.get()),
            CH_RCV_BUF => Message::Resize(len.get()),
            CH_RCV_BUF_ACK => Message::Resized(len.get()),
            _ => Message::Advert(Advert {
                len: len.get(),
                key: key.get(),
                address: address.get(),
            }),
        };
        Ok((message, payload))
    }

    /// All of it but its payload.
    #[inline]
    pub fn head(&self) -> Head {
        let word = |len: u32| (size_of::<U32>(), len, 0, 0);
        let (nothing, mut flags) = ((0, 0, 0, 0), 0);
        let (kind, (body_len, len, key, address)) = match self.message {
            Message::Data { urgent } => {
                flags = if urgent { URGENT_PRESENT } else { 0 };
                (DATA, nothing)
            }
            Message::Advert(Advert { len, key, address }) => {
                (SRC_AVAIL, (size_of::<AdvertBody>(), len, key, address))
            }
            Message::ReadDone(len) => (RDMA_RD_COMPL, word(len)),
            Message::SendInstead => (SEND_SM, nothing),
            Message::Cancel => (SRC_AVAIL_CANCEL, nothing),
            Message::Resize(size) => (CH_RCV_BUF, word(size)),
            Message::Resized(size) => (CH_RCV_BUF_ACK, word(size)),
            Message::Close => (DISCONN, nothing),
            Message::Abort => (ABORT_CONN, nothing),
        };
        let head_len = HEADER_LEN.saturating_add(body_len);
        let header = Header {
            kind,
            flags: flags
                | if self.urgent_pending {
                    URGENT_PENDING
                } else {
                    0
                },
            buffers: self.buffers.into(),
            len: (head_len.saturating_add(self.payload) as u32).into(),
            sequence: self.sequence.into(),
            ack: self.ack.into(),
        };
        let body = AdvertBody {
            len: len.into(),
            key: key.into(),
            address: address.into(),
        };
        let mut bytes = [0; LONGEST_HEAD];
        let (first, second) = bytes.split_at_mut(HEADER_LEN);
        first.copy_from_slice(header.as_bytes());
        second.copy_from_slice(body.as_bytes());
        Head {
            bytes,
            len: head_len,
        }
    }
}
