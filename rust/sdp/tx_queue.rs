// SPDX-License-Identifier: GPL-2.0

//! The layer's send queue, as the engine sees it.

use crate::reason;
use crate::rx_pool::MAX_PAYLOAD;
use kernel::sync::Arc;
use kernel_ext::bytes::{Bytes, CHUNK, LARGE_CHUNK};
use kernel_ext::memory::Cursor;
use kernel_ext::pinned::PinnedPages;
use rdma_ulp::{
    Body, Device, FastRegMr, Polled, RdmaRw, SendFlags, SendPermit, SendQueue, HEAD_CAPACITY,
};
use sdp_proto::io::{self, Completion, Tag, MAX_COPIED_FRAME};
use sdp_proto::reason::Reason;
use socket::trace;

kernel::static_assert!(MAX_COPIED_FRAME <= HEAD_CAPACITY);

kernel_ext::memory_enum! {
    /// The memory that a send WR owns.
    pub(crate) enum WrMemory {
        Segment(Bytes),
        SharedSegment(Arc<Bytes>),
        ReaderPages(PinnedPages),
    }
}

impl WrMemory {
    #[inline]
    fn segment(&self) -> Option<&Bytes> {
        match self {
            Self::Segment(bytes) => Some(bytes),
            Self::SharedSegment(bytes) => Some(bytes),
            Self::ReaderPages(_) => None,
        }
    }
}

/// What a segment takes beside its chunks.
pub(crate) const SEGMENT_OVERHEAD: usize = 256;

#[inline]
pub(crate) fn memory_of(payload: &Bytes) -> usize {
    payload.capacity() + SEGMENT_OVERHEAD
}

pub(crate) struct TxQueue {
    queue: SendQueue<WrMemory, Tag>,
    qp_num: u32,
    /// Its connection's, for traces.
    id: u64,
}

impl TxQueue {
    pub(crate) fn new(queue: SendQueue<WrMemory, Tag>, qp_num: u32, id: u64) -> Self {
        Self { queue, qp_num, id }
    }

    pub(crate) fn into_inner(self) -> SendQueue<WrMemory, Tag> {
        self.queue
    }

    pub(crate) fn device(&self) -> &Device {
        self.queue.device()
    }

    pub(crate) fn qp_num(&self) -> u32 {
        self.qp_num
    }

    /// The most chunks in a segment. The BSDH takes one more SGE.
    #[inline]
    pub(crate) fn max_chunks(&self) -> usize {
        self.queue.max_sge() - 1
    }

    /// See [`SendQueue::has_safe_probes`].
    pub(crate) fn has_safe_probes(&self) -> bool {
        self.queue.has_safe_probes()
    }
}

impl io::SendQueue for TxQueue {
    type Payload = WrMemory;
    type Mr = FastRegMr;
    type Read = RdmaRw<WrMemory>;
    type Permit<'a> = Permit<'a>;

    #[inline]
    fn permit(&mut self) -> Option<Permit<'_>> {
        self.queue.room().map(Permit)
    }

    #[inline(always)]
    fn post(&mut self) -> Result<bool, Reason> {
        let posted = self.queue.post().map_err(reason::of_status)?;
        if posted != 0 {
            trace::post(self.id, true, posted);
        }
        Ok(posted != 0)
    }

    #[inline]
    fn poll(&mut self, mut each: impl FnMut(Completion<FastRegMr, WrMemory>)) -> Polled<Reason> {
        let polled = self.queue.poll(|completion| {
            let segment = completion.memory.as_ref().and_then(WrMemory::segment);
            let memory = segment.map_or(0, memory_of);
            each(Completion {
                memory,
                payload: completion.memory,
                tag: completion.tag,
                mr: completion.region,
            });
        });
        if polled.completions != 0 {
            trace::completions(self.id, true, polled.completions);
        }
        polled.map_failure(reason::of_status)
    }

    #[inline]
    fn awaits_completion(&self) -> bool {
        self.queue.awaits_completion()
    }

    fn trim(&mut self) {
        self.queue.trim();
    }

    fn has_unsignaled(&self) -> bool {
        self.queue.has_unsignaled()
    }

    fn is_open(&self) -> bool {
        self.queue.is_open()
    }

    #[inline]
    fn may_probe(&self) -> bool {
        self.queue.may_probe()
    }

    fn max_payload(&self) -> usize {
        // A segment's first chunk may be a small one, so it does not count.
        ((self.max_chunks() - 1) * LARGE_CHUNK).clamp(CHUNK, MAX_PAYLOAD)
    }
}

pub(crate) struct Permit<'a>(SendPermit<'a, WrMemory, Tag>);

impl io::SendPermit for Permit<'_> {
    type Payload = WrMemory;
    type Mr = FastRegMr;
    type Read = RdmaRw<WrMemory>;

    #[inline]
    fn send_copy(self, head: &[u8], payload: &[u8], signaled: bool, tag: Option<Tag>) {
        let flags = SendFlags {
            signaled,
            confirmed: tag.is_some(),
            ..SendFlags::default()
        };
        self.0
            .send_with(head.len() + payload.len(), flags, tag, |frame| {
                let (first, rest) = frame.split_at_mut(head.len());
                first.copy_from_slice(head);
                rest.copy_from_slice(payload);
            });
    }

    #[inline]
    fn send(self, head: &[u8], payload: WrMemory, signaled: bool) {
        let flags = SendFlags {
            signaled,
            ..SendFlags::default()
        };
        let body = Body {
            len: payload.segment().map_or(0, Bytes::len),
            start: Cursor::default(),
            memory: payload,
        };
        self.0.send(head, Some(body), flags, None);
    }

    fn probe(self) {
        self.0.probe(Tag::Probe);
    }

    fn rdma_read(self, read: Self::Read) {
        self.0.rdma_rw(read, Some(Tag::RdmaRead));
    }

    fn reg_mr(self, mr: FastRegMr) {
        self.0.reg_mr(mr, Tag::Mr);
    }

    fn local_inv(self, mr: FastRegMr) {
        self.0.local_inv(mr, true, Tag::Mr);
    }
}
