// SPDX-License-Identifier: GPL-2.0

//! What the sending side needs of the send queue, the MR pool and the RDS core.

use crate::header::Header;
use crate::host::Host;
use crate::pack::Record;
use portable::poll::Polled;

/// What a message carries and needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct MessageFlags {
    /// It has an RDMA read or write.
    pub has_rdma: bool,
    /// It has an atomic.
    pub has_atomic: bool,
    /// It is only operations: no frame follows them, and no ack comes.
    pub is_headerless: bool,
    /// It offers an MR that its user cannot free until the message has been acknowledged.
    pub holds_mr: bool,
    /// The core wants it acknowledged soon.
    pub wants_ack: bool,
    /// Some of it may have been sent on an earlier QP.
    pub is_retransmitted: bool,
}

impl MessageFlags {
    /// Whether it has an RDMA read, an RDMA write or an atomic.
    #[inline]
    pub fn has_operations(self) -> bool {
        self.has_rdma || self.has_atomic
    }

    /// Whether it has no flag but `wants_ack`.
    #[inline]
    pub(crate) fn is_plain(self) -> bool {
        !(self.has_operations() | self.holds_mr | self.is_retransmitted)
    }

    #[inline]
    pub(crate) fn only_ack(self) -> Self {
        Self {
            wants_ack: self.wants_ack,
            ..Self::default()
        }
    }
}

/// A message's RDMA read or write.
#[derive(Clone, Copy, Debug)]
pub struct RdmaInfo {
    /// The peer's key.
    pub rkey: u32,
    /// How many bytes.
    pub len: u32,
    /// It is a write.
    pub is_write: bool,
    /// The message must not overtake it.
    pub is_fenced: bool,
}

/// Why an operation is not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skipped {
    /// It may have been carried out on an earlier QP.
    Retransmitted,
    /// This device cannot do it.
    Unsupported,
}

/// How far a message has been sent.
#[derive(Clone, Copy, Debug)]
pub struct Position<C> {
    /// The bytes of payload that have been taken.
    pub sent: usize,
    /// Where the next byte is.
    pub cursor: C,
}

/// How a SEND is posted.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendFlags {
    /// Ask for a completion. The queue also asks for as many as it needs to keep moving.
    pub signaled: bool,
    /// Give the tag back only when this WR, and all before it, have reached the peer.
    pub confirmed: bool,
    /// Wake a peer that has armed for solicited completions. A signaled SEND always does.
    pub solicited: bool,
    /// Start only when earlier reads and atomics have finished.
    pub fenced: bool,
}

/// What the completion of a WR means.
pub enum Tag<M> {
    /// The message with this number has been sent.
    Sent(u64),
    /// The bare ack has been sent.
    Ack,
    /// The peer's device has answered a zero-length read.
    Probe,
    /// The message's operations, and its frames if it has any, have reached the peer.
    Operations(M),
}

/// What a successful WR gives back.
pub enum Completion<Q: SendQueue> {
    /// Its tag.
    Tag(Tag<Q::Message>),
    /// The buffer of a pack.
    Pack(Q::PackBuffer),
    /// It was an unsignaled LOCAL_INV. The queue has told the MR pool.
    UnsignaledInv,
}

/// The bytes of a pack.
pub trait PackBuffer<M>: Default {
    /// Adds a record and the `len` bytes of its message. Without memory it adds nothing, and
    /// returns `false`.
    fn append(&mut self, record: Record, message: &M, len: usize) -> bool;
    /// Empties it, and keeps its memory.
    fn clear(&mut self);
}

/// The right to stage one WR.
pub trait SendPermit<Q: SendQueue> {
    /// Stages a SEND of a header alone.
    fn send_header(self, header: &Header, flags: SendFlags, tag: Option<Tag<Q::Message>>);
    /// Stages a SEND of a header and `len` bytes of a message, and moves `cursor` past them.
    fn send_fragment(
        self,
        header: &Header,
        message: &Q::Message,
        cursor: &mut Q::Cursor,
        len: usize,
        flags: SendFlags,
        tag: Option<Tag<Q::Message>>,
    );
    /// Stages a signaled SEND of a header and a pack.
    fn send_pack(self, header: &Header, pack: Q::PackBuffer, tag: Tag<Q::Message>);
    /// Stages a signaled zero-length read, tagged [`Tag::Probe`].
    fn probe(self);
    /// Stages an RDMA read or write. The queue gives no permit until all of it has been staged.
    fn rdma(self, wr: Q::RdmaWr, tag: Option<Tag<Q::Message>>);
    /// Stages an atomic.
    fn atomic(self, wr: Q::AtomicWr, tag: Option<Tag<Q::Message>>);
}

/// What [`SendQueue::stage_mr_wr`] has staged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MrWrKind {
    /// A REG_MR or a LOCAL_INV that asks for a completion.
    Signaled,
    /// A LOCAL_INV that is known to be done only when a later WR completes.
    UnsignaledInv,
}

/// What the MR pool of the queue's device wants of its QPs.
pub trait MrPool {
    /// Whether it has a REG_MR or a LOCAL_INV for any QP to post.
    fn has_wrs(&self) -> bool;
    /// Whether a user has been given an rkey whose REG_MR has not completed.
    fn has_unregistered_rkeys(&self) -> bool;
    /// Whether a task may be waiting for a LOCAL_INV to complete.
    fn has_waiters(&self) -> bool;
    /// Whether it is about to resume the senders that waited for a REG_MR.
    fn owes_resume(&self) -> bool;
}

/// The send queue of a QP. WRs are staged one by one, and posted as a chain.
pub trait SendQueue: MrPool + Sized {
    /// A reference to one of the core's messages.
    type Message: Clone;
    /// A place in a message's payload.
    type Cursor: Copy;
    /// The bytes of a pack.
    type PackBuffer: PackBuffer<Self::Message>;
    /// An RDMA read or write, ready to be staged.
    type RdmaWr;
    /// An atomic, ready to be staged.
    type AtomicWr;
    /// Why the queue has failed.
    type Error;

    /// Whether this end may send yet. On iWARP the passive end must first receive.
    fn is_open(&self) -> bool;
    /// Whether the peer can answer a probe yet.
    fn may_probe(&self) -> bool;
    /// Whether [`SendQueue::permit`] would succeed.
    fn has_room(&self) -> bool;
    /// Whether a signaled WR has yet to complete.
    fn awaits_completion(&self) -> bool;
    /// Whether it holds WRs that no awaited completion will give back.
    fn has_unsignaled(&self) -> bool;
    /// The right to stage one WR, if it is open and has room.
    fn permit(&mut self) -> Option<impl SendPermit<Self>>;
    /// Stages the MR pool's next WR, if there is one and room for it. It need not be open.
    fn stage_mr_wr(&mut self) -> Option<MrWrKind>;
    /// Posts what is staged. Returns how many WRs that was.
    fn post(&mut self) -> Result<usize, Self::Error>;
    /// Takes one batch of completions.
    fn poll(&mut self, each: impl FnMut(Completion<Self>)) -> Polled<Self::Error>;
    /// Frees the memory that it keeps only for speed.
    fn trim(&mut self) {}
}

/// The RDS core, as the sending side sees it. These may be called under the sending side's lock.
pub trait TxHost<Q: SendQueue>: Host {
    /// A message's header as the core made it: its number, length and ports.
    fn header(&self, message: &Q::Message) -> Header;
    /// What a message carries and needs.
    fn flags(&self, message: &Q::Message) -> MessageFlags;
    /// The RDMA cookie that a message offers its receiver, or 0.
    fn cookie(&self, message: &Q::Message) -> u64;
    /// Whether another message waits behind the one that is being sent. It is only a hint.
    fn has_queued(&self) -> bool;
    /// Whether the send buffer of a message's socket is half full.
    fn socket_is_filling(&self, message: &Q::Message) -> bool;
    /// A message's RDMA read or write, if it has one.
    fn rdma_info(&self, message: &Q::Message) -> Option<RdmaInfo>;
    /// The WR for that read or write, if `queue` can carry it out.
    fn rdma_wr(&self, queue: &Q, message: &Q::Message) -> Option<Q::RdmaWr>;
    /// The WR for a message's atomic, if it has one and `queue` can carry it out.
    fn atomic_wr(&self, queue: &Q, message: &Q::Message) -> Option<Q::AtomicWr>;
    /// Tells the user that a message's atomic has not been carried out.
    fn skip_atomic(&self, message: &Q::Message, why: Skipped);
    /// Tells the user how those of a message's operations ended that have not been reported.
    fn finish_operations(&self, message: &Q::Message, outcome: Result<(), Skipped>);
    /// The same for a success, which the user learns of only once the message is acknowledged.
    fn finish_operations_at_ack(&self, message: &Q::Message);
    /// Wakes those who wait on this host's own congestion map.
    fn announce_own_congestion(&self);
    /// Has the connection dropped soon.
    fn send_queue_failed(&self, error: Q::Error);
}
