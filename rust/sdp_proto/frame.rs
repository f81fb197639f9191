// SPDX-License-Identifier: GPL-2.0

//! The messages of a connection: a BSDH, a body that depends on the message id (`mid`), and payload.

use crate::reason::Fault;
use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// The length of the BSDH.
pub const BSDH_LEN: usize = 16;
/// The length of the BSDH and the longest body.
pub const MAX_HEAD_LEN: usize = BSDH_LEN + size_of::<SrcAvailHeader>();

const DISCONN: u8 = 0x02;
const ABORT_CONN: u8 = 0x03;
const SEND_SM: u8 = 0x04;
const RDMA_RD_COMPL: u8 = 0x06;
const SRC_AVAIL_CANCEL: u8 = 0x08;
const CH_RCV_BUF: u8 = 0x0b;
const CH_RCV_BUF_ACK: u8 = 0x0c;
const CONFIRM: u8 = 0x40;
const READY: u8 = 0x41;
const SWITCH: u8 = 0x42;
const SWITCHED: u8 = 0x43;
const SRC_AVAIL: u8 = 0xfe;
const DATA: u8 = 0xff;

const OOB_PRES: u8 = 0x01;
const OOB_PEND: u8 = 0x02;

/// The Base Sockets Direct Header, which starts every message.
#[derive(
    Clone,
    Copy,
    Default,
    zerocopy_derive::FromBytes,
    zerocopy_derive::IntoBytes,
    zerocopy_derive::Immutable,
)]
#[repr(C)]
pub(crate) struct Bsdh {
    pub(crate) mid: u8,
    pub(crate) flags: u8,
    pub(crate) bufs: U16,
    pub(crate) len: U32,
    pub(crate) mseq: U32,
    pub(crate) mseq_ack: U32,
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct SrcAvailHeader {
    len: U32,
    rkey: U32,
    va: U64,
}

/// A buffer that the source advertises, for the sink to fetch with RDMA reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SrcAvail {
    /// Its length in bytes.
    pub len: u32,
    /// The rkey of its MR.
    pub rkey: u32,
    /// Its virtual address in that MR.
    pub va: u64,
}

/// A message's type, with the fields that only this type has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// Bytes of the stream. Without payload it is a credit update.
    Data {
        /// The last byte is urgent.
        urgent: bool,
    },
    /// Advertises a buffer. The payload is the buffer's first bytes.
    SrcAvail(SrcAvail),
    /// The sink has read this many more bytes of the advertised buffer.
    RdmaRdCompl(u32),
    /// The sink wants the rest of the advertised buffer in Data messages.
    SendSm,
    /// The source asks the sink to stop reading.
    SrcAvailCancel,
    /// Asks the peer for receive buffers of this size.
    ChRcvBuf(u32),
    /// The sender's receive buffers now hold messages of this size.
    ChRcvBufAck(u32),
    /// No more data follows, like TCP's FIN.
    DisConn,
    /// Ends the connection at once, like TCP's RST.
    AbortConn,
    /// The active side's proof that it is an end of the TCP connection. This message and the next
    /// three are our own.
    Confirm(u64),
    /// The peer may send Switch.
    Ready,
    /// The sender's bytes on TCP end before this sequence number.
    Switch(u32),
    /// Those have arrived, and Data may follow.
    Switched,
}

impl Message {
    #[inline]
    fn mid(self) -> u8 {
        match self {
            Self::Data { .. } => DATA,
            Self::SrcAvail(_) => SRC_AVAIL,
            Self::RdmaRdCompl(_) => RDMA_RD_COMPL,
            Self::SendSm => SEND_SM,
            Self::SrcAvailCancel => SRC_AVAIL_CANCEL,
            Self::ChRcvBuf(_) => CH_RCV_BUF,
            Self::ChRcvBufAck(_) => CH_RCV_BUF_ACK,
            Self::DisConn => DISCONN,
            Self::AbortConn => ABORT_CONN,
            Self::Confirm(_) => CONFIRM,
            Self::Ready => READY,
            Self::Switch(_) => SWITCH,
            Self::Switched => SWITCHED,
        }
    }

    /// Whether only a connection that carries a TCP stream has it.
    #[inline]
    pub fn is_for_tcp(self) -> bool {
        matches!(
            self,
            Self::Confirm(_) | Self::Ready | Self::Switch(_) | Self::Switched
        )
    }
}

/// The length of the header between the BSDH and the payload, or `None` for an unsupported `mid`.
#[inline]
fn body_len(mid: u8) -> Option<usize> {
    match mid {
        DATA | DISCONN | ABORT_CONN | SEND_SM | SRC_AVAIL_CANCEL | READY | SWITCHED => Some(0),
        RDMA_RD_COMPL | CH_RCV_BUF | CH_RCV_BUF_ACK | SWITCH => Some(size_of::<U32>()),
        CONFIRM => Some(size_of::<U64>()),
        SRC_AVAIL => Some(size_of::<SrcAvailHeader>()),
        _ => None,
    }
}

/// The contents of one SEND: a message and the fields of its BSDH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The message.
    pub message: Message,
    /// How many bytes of the stream follow the headers.
    pub payload: usize,
    /// Urgent data is on its way.
    pub urgent_pending: bool,
    /// How many receive buffers the sender has posted.
    pub bufs: u16,
    /// The sequence number.
    pub mseq: u32,
    /// The last sequence number that the sender has received.
    pub mseq_ack: u32,
}

/// The bytes of a frame up to its payload.
pub struct Head {
    bytes: [u8; MAX_HEAD_LEN],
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
        let header = Bsdh::read_from_bytes(header).map_err(|_| Fault::BadLength)?;
        if (header.len.get() as usize).checked_sub(BSDH_LEN) != Some(rest) {
            return Err(Fault::BadLength);
        }
        let (message, payload) = match header.mid {
            DATA => {
                let urgent = header.flags & OOB_PRES != 0 && rest != 0;
                (Message::Data { urgent }, rest)
            }
            mid => Self::parse_body(mid, rest, body)?,
        };
        Ok(Self {
            message,
            payload,
            urgent_pending: header.flags & OOB_PEND != 0,
            bufs: header.bufs.get(),
            mseq: header.mseq.get(),
            mseq_ack: header.mseq_ack.get(),
        })
    }

    fn parse_body(
        mid: u8,
        rest: usize,
        body: impl FnOnce(&mut [u8]),
    ) -> Result<(Message, usize), Fault> {
        let body_len = body_len(mid).ok_or(Fault::BadMessage)?;
        let payload = rest.checked_sub(body_len).ok_or(Fault::BadLength)?;
        if payload != 0 && mid != SRC_AVAIL {
            return Err(Fault::BadLength);
        }
        let mut bytes = [0; size_of::<SrcAvailHeader>()];
        body(bytes.get_mut(..body_len).unwrap_or_default());
        // Every body is read as a prefix of the longest.
        let SrcAvailHeader { len, rkey, va } = zerocopy::transmute!(bytes);
        let message = match mid {
            DISCONN => Message::DisConn,
            ABORT_CONN => Message::AbortConn,
            SEND_SM => Message::SendSm,
            SRC_AVAIL_CANCEL => Message::SrcAvailCancel,
            RDMA_RD_COMPL => Message::RdmaRdCompl(len.get()),
            CH_RCV_BUF => Message::ChRcvBuf(len.get()),
            CH_RCV_BUF_ACK => Message::ChRcvBufAck(len.get()),
            CONFIRM => Message::Confirm((u64::from(len.get()) << 32) | u64::from(rkey.get())),
            READY => Message::Ready,
            SWITCH => Message::Switch(len.get()),
            SWITCHED => Message::Switched,
            _ => Message::SrcAvail(SrcAvail {
                len: len.get(),
                rkey: rkey.get(),
                va: va.get(),
            }),
        };
        Ok((message, payload))
    }

    /// Encodes the BSDH and the message's own header.
    #[inline]
    pub fn head(&self) -> Head {
        // Each header that follows a BSDH is a prefix of this one.
        let mut body = SrcAvailHeader::new_zeroed();
        let mut flags = 0;
        match self.message {
            Message::Data { urgent: true } => flags |= OOB_PRES,
            Message::SrcAvail(src_avail) => {
                body.len = src_avail.len.into();
                body.rkey = src_avail.rkey.into();
                body.va = src_avail.va.into();
            }
            Message::RdmaRdCompl(len)
            | Message::ChRcvBuf(len)
            | Message::ChRcvBufAck(len)
            | Message::Switch(len) => {
                body.len = len.into();
            }
            Message::Confirm(proof) => {
                body.len = ((proof >> 32) as u32).into();
                body.rkey = (proof as u32).into();
            }
            _ => {}
        }
        if self.urgent_pending {
            flags |= OOB_PEND;
        }
        let mid = self.message.mid();
        let len = BSDH_LEN.saturating_add(body_len(mid).unwrap_or(0));
        let bsdh = Bsdh {
            mid,
            flags,
            bufs: self.bufs.into(),
            len: (len.saturating_add(self.payload) as u32).into(),
            mseq: self.mseq.into(),
            mseq_ack: self.mseq_ack.into(),
        };
        let mut bytes = [0; MAX_HEAD_LEN];
        let (first, second) = bytes.split_at_mut(BSDH_LEN);
        first.copy_from_slice(bsdh.as_bytes());
        second.copy_from_slice(body.as_bytes());
        Head { bytes, len }
    }
}

#[cfg(test)]
mod tests;
