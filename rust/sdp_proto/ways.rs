// SPDX-License-Identifier: GPL-2.0

//! Which way each direction of a TCP connection goes, and how it comes back from RDMA.
//!
//! The end of the RDMA connection, for whatever reason, brings both directions back. The sender
//! then writes on TCP all that the peer has not acknowledged, and the receiver drops what it has
//! had. To say where that begins, the sender first writes a *Resume record*.
//!
//! A sender without any acknowledgement cannot know whether the peer expects a record, so it writes
//! none and starts again from the first byte. A record begins with the complement of that byte, by
//! which a receiver that has had any data tells the two cases apart. One that has had none has
//! acknowledged none, and gets no record.

use crate::stay::Stay;

/// The length of a Resume record's offset, which follows its first byte.
pub const OFFSET_LEN: usize = size_of::<u64>();
/// The length of a Resume record.
pub const RECORD_LEN: usize = 1 + OFFSET_LEN;

/// Where a write goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outbound {
    /// To TCP.
    Tcp,
    /// To the send buffer.
    Rdma,
    /// Nowhere, until TCP has taken the record, the unacknowledged bytes and the unsent ones.
    Returning(Option<[u8; RECORD_LEN]>),
}

/// Where a read looks. In every state but the first, that is the receive buffer alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inbound {
    /// In TCP's queue.
    Tcp,
    /// TCP's unread bytes are on their way to the receive buffer.
    Pulling,
    /// Bytes arrive by RDMA, and TCP's queue is empty until the peer returns.
    Rdma,
    /// TCP's next byte is either `first` again, or the start of a record.
    AwaitsRecord {
        /// The first byte that came by RDMA.
        first: u8,
    },
    /// TCP's next bytes are the record's offset.
    AwaitsOffset,
    /// So many of TCP's next bytes have already come by RDMA.
    Duplicates(u64),
    /// The receive buffer is to be put in front of TCP's queue.
    Restoring,
}

/// A number of bytes for each direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Bytes<T> {
    pub sent: T,
    pub received: T,
}

/// What outlasts the link of a TCP connection. Plain SDP is on RDMA for good.
#[derive(Debug)]
pub(crate) struct Ways {
    pub(crate) is_for_tcp: bool,
    pub(crate) outbound: Outbound,
    pub(crate) inbound: Inbound,
    /// Both ends have been proved to each other.
    pub(crate) has_moved: bool,
    /// Why this end has chosen to return.
    pub(crate) why: Option<Stay>,
    pub(crate) by_rdma: Bytes<u64>,
    /// The bytes of Data that the peer has acknowledged.
    pub(crate) acknowledged: u64,
    /// Those that it has taken from SrcAvails: when the link ended, and as the writer was last told.
    /// The message that ends a SrcAvail also acknowledges all Data before it.
    pub(crate) lent: u64,
    pub(crate) lent_reported: u64,
    pub(crate) repeated: usize,
    /// What TCP's statistics lack, or have too much, of the program's bytes.
    pub(crate) uncounted: Bytes<i64>,
}

impl Ways {
    pub(crate) fn new(is_for_tcp: bool) -> Self {
        let (outbound, inbound) = if is_for_tcp {
            (Outbound::Tcp, Inbound::Tcp)
        } else {
            (Outbound::Rdma, Inbound::Rdma)
        };
        Self {
            is_for_tcp,
            outbound,
            inbound,
            has_moved: false,
            why: None,
            by_rdma: Bytes::default(),
            acknowledged: 0,
            lent: 0,
            lent_reported: 0,
            repeated: 0,
            uncounted: Bytes::default(),
        }
    }

    /// The link takes and sends no more. `first` is its first byte in each direction, if any.
    pub(crate) fn link_ended(&mut self, first: Bytes<Option<u8>>) {
        if self.outbound == Outbound::Rdma {
            let mut record = None;
            let offset = self.acknowledged.wrapping_add(self.lent);
            if let (Some(first), 1..) = (first.sent, offset) {
                let [a, b, c, d, e, f, g, h] = offset.to_be_bytes();
                self.repeated = self.repeated.saturating_add(RECORD_LEN);
                record = Some([!first, a, b, c, d, e, f, g, h]);
                self.uncounted.sent = self.uncounted.sent.wrapping_sub(RECORD_LEN as i64);
            }
            self.outbound = Outbound::Returning(record);
        }
        if self.inbound != Inbound::Tcp {
            self.inbound = match first.received {
                Some(first) => Inbound::AwaitsRecord { first },
                None => Inbound::Restoring,
            };
        }
    }

    /// What follows once `len` more bytes of TCP's have been dropped, with `left` still to drop.
    pub(crate) fn dropped(&mut self, len: usize, left: u64) {
        self.uncounted.received = self.uncounted.received.wrapping_sub(len as i64);
        self.inbound = match left {
            0 => Inbound::Restoring,
            _ => Inbound::Duplicates(left),
        };
    }
}
