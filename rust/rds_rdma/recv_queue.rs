// SPDX-License-Identifier: GPL-2.0

//! A QP's receive queue and its spare buffers, as the receiving engine uses them.

use kernel::prelude::*;
use kernel::warn_on;
use rdma_ulp::{ChunkList, Polled, Received, RecvBuffer, RecvLayout, RecvPool, WcStatus, BATCH};
use rds_proto::header::HEADER_LEN;
use rds_proto::host::Failure;
use rds_proto::pack::RECORD_LEN;
use rds_proto::rx::io::{self, Posted, RecvError};
use rds_proto::MAX_FRAGMENT;

// The engine assumes this.
kernel::static_assert!(RecvBuffer::MAX_DATA == MAX_FRAGMENT);

/// The layout of a buffer for `fragment` bytes.
#[inline]
pub(crate) fn layout(fragment: usize) -> RecvLayout {
    RecvLayout::new(HEADER_LEN, fragment)
}

/// The payload of a long message: the chunks that it arrived in.
#[derive(Default)]
pub(crate) struct Fragments(ChunkList);

impl rds::Payload for Fragments {
    #[inline]
    fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    fn memory(&self) -> usize {
        self.0.capacity()
    }

    #[inline]
    fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        self.0.chunks()
    }
}

/// Sorts an error in taking a frame's data. Only an allocation can fail by right.
#[cold]
pub(crate) fn recv_error(error: Error) -> RecvError {
    if error == ENOMEM {
        RecvError::NoMemory
    } else {
        RecvError::Fatal(Failure::Bug)
    }
}

pub(crate) struct RecvQueue {
    raw: rdma_ulp::RecvQueue,
    spares: RecvPool,
    /// Frames that wait for memory, oldest first.
    kept: KVec<Received>,
}

impl RecvQueue {
    pub(crate) fn new(raw: rdma_ulp::RecvQueue, fragment: usize) -> Result<Self> {
        Ok(Self {
            raw,
            spares: RecvPool::new(layout(fragment), 2 * BATCH)?,
            kept: KVec::with_capacity(BATCH, GFP_KERNEL)?,
        })
    }

    pub(crate) fn into_raw(self) -> rdma_ulp::RecvQueue {
        self.raw
    }

    /// Makes spares of new buffers. Returns how many.
    pub(crate) fn add_spares(&mut self, buffers: &mut KVec<RecvBuffer>) -> usize {
        let count = buffers.len();
        // Used spares may lack chunks, and the new ones must not be crowded out by them.
        self.spares.truncate(0);
        while let Some(buffer) = buffers.pop() {
            self.spares.put(buffer);
        }
        count
    }
}

impl io::RecvQueue for RecvQueue {
    type Frame = Received;
    type Partial = Fragments;
    type Error = WcStatus;

    #[inline]
    fn capacity(&self) -> usize {
        self.raw.capacity()
    }

    #[inline]
    fn posted(&self) -> usize {
        self.raw.held()
    }

    #[inline(always)]
    fn poll(&mut self, mut take: impl FnMut(&mut Received) -> bool) -> Polled<WcStatus> {
        self.raw.poll(|mut frame| {
            if self.kept.is_empty() && take(&mut frame) {
                self.spares.put(frame.into_buffer());
            } else {
                // It has room for a whole batch, and was empty before this one.
                warn_on!(self.kept.push_within_capacity(frame).is_err());
            }
        })
    }

    #[inline]
    fn keeps_frames(&self) -> bool {
        !self.kept.is_empty()
    }

    fn retry(&mut self, mut take: impl FnMut(&mut Received) -> bool) {
        while self.kept.first_mut().is_some_and(&mut take) {
            if let Ok(frame) = self.kept.remove(0) {
                self.spares.put(frame.into_buffer());
            }
        }
    }

    fn schedule_poller(&self) {
        self.raw.schedule_poller();
    }

    #[inline]
    fn post(&mut self, count: usize, fragment: usize) -> Posted<WcStatus> {
        self.spares.set_layout(layout(fragment));
        let pushed = self.spares.push_onto(&mut self.raw, count);
        self.spares.truncate(0);
        Posted {
            buffers: self.raw.post(),
            chunks: self.spares.take_chunks_allocated(),
            ran_out: pushed.is_err(),
        }
    }

    fn spares(&self) -> usize {
        self.spares.spare()
    }

    #[inline]
    fn trim_spares(&mut self, count: usize) {
        self.spares.truncate(count);
    }

    #[inline]
    fn head(frame: &Received) -> &[u8] {
        frame.head()
    }

    #[inline]
    fn data_len(frame: &Received) -> usize {
        frame.data_len()
    }

    #[inline]
    fn read_record(frame: &Received, offset: usize) -> Option<[u8; RECORD_LEN]> {
        frame.read(offset)
    }

    #[inline(always)]
    fn gather(partial: &mut Fragments, frame: &mut Received) -> Result<(), RecvError> {
        let taken = frame.take_data(&mut partial.0, GFP_ATOMIC | __GFP_NOWARN);
        taken.map_err(recv_error)
    }

    #[inline]
    fn memory(partial: &Fragments) -> usize {
        partial.0.capacity()
    }
}
