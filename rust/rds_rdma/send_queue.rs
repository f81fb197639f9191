// SPDX-License-Identifier: GPL-2.0

//! A QP's send queue and its device's MR pool, as the sending engine uses them.

use crate::counters::{Counter, Stats};
use crate::mr_pool::{MrPool, PostedMrWr};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::bytes::Bytes;
use kernel_ext::fifo::Node;
use kernel_ext::memory::Cursor;
use rdma_ulp::{Atomic, Body, Polled, RdmaRw, RemoteAddr, SendCompletion, WcStatus, HEAD_CAPACITY};
use rds::{CoreCounter, Message, OpPages, PathId, RdmaStatus};
use rds_proto::header::{Header, HEADER_LEN};
use rds_proto::pack::Record;
use rds_proto::tx::io::{self, Completion, MrWrKind, SendFlags, Tag};

kernel_ext::memory_enum! {
    /// The memory that a WR owns.
    pub(crate) enum Payload {
        Message(Message),
        OpPages(OpPages),
        Pack(Node<Bytes>),
    }
}

/// Who is told of a WR's completion.
pub(crate) enum WrOwner {
    Engine(Tag<Message>),
    MrPool(PostedMrWr),
}

pub(crate) type RawSendQueue = rdma_ulp::SendQueue<Payload, WrOwner>;

pub(crate) struct AtomicWr {
    pub(crate) atomic: Atomic,
    pub(crate) remote: RemoteAddr,
    /// Where the old value goes.
    pub(crate) result: OpPages,
}

pub(crate) struct SendQueue {
    raw: RawSendQueue,
    /// That of its connection.
    id: PathId,
    mr_pool: Arc<MrPool>,
    stats: Arc<Stats>,
}

impl SendQueue {
    pub(crate) fn new(
        raw: RawSendQueue,
        id: PathId,
        mr_pool: Arc<MrPool>,
        stats: Arc<Stats>,
    ) -> Self {
        Self {
            raw,
            id,
            mr_pool,
            stats,
        }
    }

    pub(crate) fn raw(&self) -> &RawSendQueue {
        &self.raw
    }

    pub(crate) fn mr_pool(&self) -> &Arc<MrPool> {
        &self.mr_pool
    }

    /// Settles every WR that the queue still holds. `destroy_qp` must give each one back, in order.
    ///
    /// `unfinished` is a message whose operations have begun, and whose last WR was never staged.
    /// With `at_ack`, a success is reported only once its message has been acknowledged.
    pub(crate) fn close(
        self,
        unfinished: Option<Message>,
        at_ack: bool,
        destroy_qp: impl FnOnce(RawSendQueue, &mut dyn FnMut(SendCompletion<Payload, WrOwner>)),
    ) {
        // A WR that the peer refused comes before the one that reports its message.
        let mut was_refused = false;
        destroy_qp(self.raw, &mut |wc| {
            was_refused |= is_refused_operation(&wc);
            if wc.status == WcStatus::Unmappable {
                self.stats.count(Counter::MappingFailures);
            }
            let has_succeeded = wc.status == WcStatus::Success;
            match wc.tag {
                Some(WrOwner::MrPool(wr)) => {
                    self.mr_pool.complete_wr(self.id, wr, wc.region, wc.status)
                }
                Some(WrOwner::Engine(Tag::Operations(message))) if has_succeeded && at_ack => {
                    message.finish_operations_at_ack()
                }
                Some(WrOwner::Engine(Tag::Operations(message))) if has_succeeded => {
                    message.finish_operations(RdmaStatus::Success)
                }
                Some(WrOwner::Engine(Tag::Operations(message))) => {
                    message.finish_operations(failed_status(core::mem::take(&mut was_refused)))
                }
                Some(WrOwner::Engine(Tag::Ack)) if !has_succeeded => {
                    self.stats.count(Counter::AckFailures)
                }
                Some(WrOwner::Engine(_)) | None => {}
            }
        });
        if let Some(message) = unfinished {
            message.finish_operations(failed_status(was_refused));
        }
    }
}

/// Whether the peer refused a user's read, write or atomic, and not a WR of the transport's own.
fn is_refused_operation(wc: &SendCompletion<Payload, WrOwner>) -> bool {
    let is_frame = matches!(wc.memory, Some(Payload::Message(_) | Payload::Pack(_)));
    let may_be_operation = matches!(wc.tag, None | Some(WrOwner::Engine(Tag::Operations(_))));
    let is_refused = matches!(
        wc.status,
        WcStatus::RemAccessErr | WcStatus::RemInvReqErr | WcStatus::RemOpErr
    );
    is_refused && may_be_operation && !is_frame
}

fn failed_status(was_refused: bool) -> RdmaStatus {
    if was_refused {
        RdmaStatus::RemoteError
    } else {
        RdmaStatus::Dropped
    }
}

impl io::MrPool for SendQueue {
    #[inline]
    fn has_wrs(&self) -> bool {
        self.mr_pool.has_wrs()
    }

    #[inline]
    fn has_unregistered_rkeys(&self) -> bool {
        self.mr_pool.has_deferred_regs()
    }

    fn has_waiters(&self) -> bool {
        self.mr_pool.has_waiters()
    }

    fn owes_resume(&self) -> bool {
        self.mr_pool.owes_resume()
    }
}

impl io::SendQueue for SendQueue {
    type Message = Message;
    type Cursor = Cursor;
    type PackBuffer = PackBytes;
    type RdmaWr = RdmaRw<Payload>;
    type AtomicWr = AtomicWr;
    type Error = WcStatus;

    #[inline]
    fn is_open(&self) -> bool {
        self.raw.is_open()
    }

    #[inline]
    fn may_probe(&self) -> bool {
        self.raw.may_probe()
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.raw.has_room()
    }

    #[inline]
    fn awaits_completion(&self) -> bool {
        self.raw.awaits_completion()
    }

    fn has_unsignaled(&self) -> bool {
        self.raw.has_unsignaled()
    }

    #[inline(always)]
    fn permit(&mut self) -> Option<impl io::SendPermit<Self>> {
        Some(SendPermit {
            raw: self.raw.room()?,
            stats: &self.stats,
        })
    }

    fn stage_mr_wr(&mut self) -> Option<MrWrKind> {
        let permit = self.raw.mr_room()?;
        let wr = self.mr_pool.next_wr(self.id)?;
        let kind = if wr.is_unsignaled() {
            MrWrKind::UnsignaledInv
        } else {
            MrWrKind::Signaled
        };
        wr.stage(permit, WrOwner::MrPool);
        Some(kind)
    }

    #[inline(always)]
    fn post(&mut self) -> Result<usize, WcStatus> {
        self.raw.post()
    }

    #[inline(always)]
    fn poll(&mut self, mut each: impl FnMut(Completion<Self>)) -> Polled<WcStatus> {
        self.raw.poll(|wc| {
            if let Some(Payload::Pack(bytes)) = wc.memory {
                each(Completion::Pack(PackBytes(Some(bytes))));
            }
            match wc.tag {
                Some(WrOwner::Engine(tag)) => each(Completion::Tag(tag)),
                Some(WrOwner::MrPool(wr)) => {
                    if wr.is_unsignaled() {
                        each(Completion::UnsignaledInv);
                    }
                    self.mr_pool.complete_wr(self.id, wr, wc.region, wc.status);
                }
                None => {}
            }
        })
    }

    fn trim(&mut self) {
        self.raw.trim();
    }
}

struct SendPermit<'a> {
    raw: rdma_ulp::SendPermit<'a, Payload, WrOwner>,
    stats: &'a Stats,
}

#[inline(always)]
fn raw_flags(flags: SendFlags) -> rdma_ulp::SendFlags {
    rdma_ulp::SendFlags {
        signaled: flags.signaled,
        confirmed: flags.confirmed,
        solicited: flags.solicited,
        fenced: flags.fenced,
    }
}

impl io::SendPermit<SendQueue> for SendPermit<'_> {
    #[inline]
    fn send_header(self, header: &Header, flags: SendFlags, tag: Option<Tag<Message>>) {
        let owner = tag.map(WrOwner::Engine);
        self.raw
            .send(&header.to_bytes(), None, raw_flags(flags), owner);
    }

    #[inline(always)]
    fn send_fragment(
        self,
        header: &Header,
        message: &Message,
        cursor: &mut Cursor,
        len: usize,
        flags: SendFlags,
        tag: Option<Tag<Message>>,
    ) {
        let flags = raw_flags(flags);
        let owner = tag.map(WrOwner::Engine);
        if HEADER_LEN + len <= HEAD_CAPACITY {
            // Copying so few bytes costs less than a reference to the message and a second SGE.
            self.raw.send_with(
                HEADER_LEN + len,
                flags,
                owner,
                #[inline(always)]
                |frame| {
                    let (head, payload) = frame.split_at_mut(HEADER_LEN);
                    head.copy_from_slice(&header.to_bytes());
                    cursor.read(message, payload);
                },
            );
        } else {
            let memory = Payload::Message(message.clone());
            self.raw
                .send_next(&header.to_bytes(), memory, cursor, len, flags, owner);
        }
    }

    #[inline]
    fn send_pack(self, header: &Header, pack: PackBytes, tag: Tag<Message>) {
        let body = pack.0.map(|bytes| Body {
            len: bytes.len(),
            start: Cursor::default(),
            memory: Payload::Pack(bytes),
        });
        let flags = rdma_ulp::SendFlags {
            signaled: true,
            ..Default::default()
        };
        let owner = Some(WrOwner::Engine(tag));
        self.raw.send(&header.to_bytes(), body, flags, owner);
    }

    fn probe(self) {
        self.raw.probe(WrOwner::Engine(Tag::Probe));
    }

    fn rdma(self, wr: RdmaRw<Payload>, tag: Option<Tag<Message>>) {
        let counter = match wr.direction {
            rdma_ulp::Direction::Write => CoreCounter::BytesWritten,
            rdma_ulp::Direction::Read => CoreCounter::BytesRead,
        };
        counter.add(wr.len as u64);
        self.raw.rdma_rw(wr, tag.map(WrOwner::Engine));
    }

    fn atomic(self, wr: AtomicWr, tag: Option<Tag<Message>>) {
        self.stats.count(match wr.atomic {
            Atomic::CompareSwap { .. } => Counter::CompareSwaps,
            Atomic::FetchAdd { .. } => Counter::FetchAdds,
        });
        let result = Payload::OpPages(wr.result);
        self.raw
            .atomic(wr.atomic, wr.remote, result, tag.map(WrOwner::Engine));
    }
}

/// The records and payloads of a pack. They are boxed, since every WR has room for its memory.
#[derive(Default)]
pub(crate) struct PackBytes(Option<Node<Bytes>>);

impl io::PackBuffer<Message> for PackBytes {
    #[inline(always)]
    fn append(&mut self, record: Record, message: &Message, len: usize) -> bool {
        let flags = GFP_ATOMIC | __GFP_NOWARN;
        if self.0.is_none() {
            self.0 = Node::new(Bytes::default(), flags).ok();
        }
        let bytes = self.0.as_mut();
        bytes.is_some_and(|it| {
            it.append_record(record.to_bytes(), message, len, flags)
                .is_ok()
        })
    }

    #[inline]
    fn clear(&mut self) {
        if let Some(bytes) = &mut self.0 {
            bytes.truncate(0);
        }
    }
}
