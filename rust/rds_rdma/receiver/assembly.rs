// SPDX-License-Identifier: GPL-2.0

//! Checks each frame, and gathers the data of frames into whole messages.

use super::harvest::Harvest;
use crate::counters::Counter;
use crate::reason::Reason;
use crate::Path;
use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Relaxed};
use kernel_ext::bytes::{Bytes, CHUNK};
use kernel_ext::chunk::Chunk;
use rdma_ulp::Received;
use rds::CoreCounter;
use rds_proto::frame::{Control, Frame, Reassembly};
use rds_proto::handshake::Terms;
use rds_proto::header::Header;
use rds_proto::pack::Unpacker;
use rds_proto::Fault;

/// Less data than this is copied out, so that an unread message does not hold a whole chunk.
const COPY_LIMIT: usize = CHUNK / 4;

/// A longer list of chunks would need contiguous pages.
const CHUNKS_IN_A_PART: usize = CHUNK / size_of::<Chunk>();

#[inline]
pub(super) fn atomic() -> Flags {
    GFP_ATOMIC | __GFP_NOWARN
}

pub(super) struct Assembly {
    frames: Reassembly,
    partial: Bytes,
    /// What comes before `partial`, in a long message.
    earlier: KVec<Bytes>,
    /// The bytes allocated for both.
    memory: usize,
}

impl Assembly {
    pub(super) fn new(terms: &Terms) -> Self {
        Self {
            frames: Reassembly::new(terms),
            partial: Bytes::default(),
            earlier: KVec::new(),
            memory: 0,
        }
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.memory
    }

    /// Takes the next frame. After an error it must be given no more.
    #[inline]
    pub(super) fn take(
        &mut self,
        path: &Path,
        frame: &mut Received,
        harvest: &mut Harvest<'_>,
    ) -> Result<(), Reason> {
        let stats = &path.transport().stats;
        let header = Header::parse(frame.head()).inspect_err(|&fault| {
            CoreCounter::BadChecksum.add((fault == Fault::BadChecksum).into());
        })?;
        let kind = self.frames.accept(&header, frame.data_len())?;
        if header.ack.get() > path.highest_sent.load(Acquire) {
            return Err(Fault::BadAck.into());
        }
        path.credits.received(header.credit)?;
        if header.credit != 0 {
            stats.count(Counter::GrantsReceived);
        }
        harvest.news.frame(&header);
        match kind {
            Frame::Bare => stats.count(Counter::AcksReceived),
            Frame::Control(Control::Fill { frames }) => harvest.news.fillers = frames,
            Frame::Control(Control::Hello { incarnation }) => {
                if path.peer_incarnation.xchg(incarnation, Relaxed) != incarnation {
                    path.forget_received();
                }
            }
            Frame::Pack => {
                harvest.data_frames += 1;
                unpack(frame, harvest)?;
            }
            Frame::Fragment {
                first: true,
                last: true,
            } if frame.data_len() <= COPY_LIMIT => {
                harvest.data_frames += 1;
                harvest.add_copy(&header, frame, 0)?;
            }
            Frame::Fragment { first, last } => {
                harvest.data_frames += 1;
                self.gather(frame, first)?;
                if last {
                    self.finish(path, harvest)?;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn gather(&mut self, frame: &mut Received, first: bool) -> Result {
        if first {
            let len = self.frames.message().message_len();
            let has_lead = frame.data_from(0).len() <= COPY_LIMIT;
            let leads = usize::from(has_lead) * len.div_ceil(frame.data_len().max(1));
            let chunks = CHUNKS_IN_A_PART.min(len.div_ceil(CHUNK) + leads);
            self.partial.reserve_chunks(chunks, atomic())?;
        }
        let mut offset = 0;
        while offset < frame.data_len() {
            let chunk = match frame.data_from(offset).len() {
                len @ 1..=COPY_LIMIT => frame.copy(offset, len, atomic())?,
                _ => frame.take_chunk(offset).ok_or(EINVAL)?,
            };
            offset += chunk.len();
            self.memory += chunk.capacity();
            if self.partial.chunk_count() == CHUNKS_IN_A_PART {
                self.begin_part()?;
            }
            self.partial.push_chunk(chunk, atomic())?;
        }
        Ok(())
    }

    #[cold]
    fn begin_part(&mut self) -> Result {
        self.earlier
            .push(core::mem::take(&mut self.partial), atomic())?;
        self.partial.reserve_chunks(CHUNKS_IN_A_PART, atomic())
    }

    #[inline(never)]
    fn finish(&mut self, path: &Path, harvest: &mut Harvest<'_>) -> Result<(), Reason> {
        let (payload, memory) = (
            core::mem::take(&mut self.partial),
            core::mem::take(&mut self.memory),
        );
        match self.frames.message() {
            // A congestion map is never this long.
            header if !self.earlier.is_empty() => {
                let mut parts = core::mem::take(&mut self.earlier);
                parts.push(payload, atomic()).map_err(Error::from)?;
                harvest.add_parts(header, parts, memory)
            }
            header if !header.is_congestion_map() => harvest.add(header, payload, memory),
            // It would overwrite this host's own map, which is newer.
            _ if path.is_loopback() => Ok(()),
            _ => rds::congestion::update_remote(path, &payload)
                .map_err(|_| Fault::BadCongestionMap.into()),
        }
    }
}

#[inline(never)]
fn unpack(frame: &Received, harvest: &mut Harvest<'_>) -> Result<(), Reason> {
    for record in Unpacker::new(frame.data_len(), |offset| frame.read(offset)) {
        let (header, offset) = record?;
        harvest.add_copy(&header, frame, offset)?;
    }
    Ok(())
}
