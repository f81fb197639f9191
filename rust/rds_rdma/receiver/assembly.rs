// SPDX-License-Identifier: GPL-2.0

//! Checks each frame, and gathers the data of frames into whole messages.

use crate::counters::Counter;
use crate::reason::Reason;
use crate::transport::Rdma;
use crate::Path;
use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Relaxed};
use kernel_ext::bytes::{Bytes, CHUNK};
use rdma_ulp::Received;
use rds::{CoreCounter, Incoming, Incomings, SHORT_PAYLOAD};
use wire::rds::frame::{Control, Frame, Reassembly};
use wire::rds::handshake::Terms;
use wire::rds::header::Header;
use wire::rds::outbound::News;
use wire::rds::pack::Unpacker;
use wire::rds::Fault;

/// Less data than this is copied out, so that an unread message does not hold a whole chunk.
const COPY_LIMIT: usize = CHUNK / 4;

#[inline]
fn atomic() -> Flags {
    GFP_ATOMIC | __GFP_NOWARN
}

/// What a batch of frames has brought.
pub(super) struct Harvest<'a> {
    pub(super) incomings: Incomings<'a, Rdma>,
    pub(super) news: News,
    pub(super) messages: usize,
    pub(super) data_frames: usize,
    cost: usize,
}

impl<'a> Harvest<'a> {
    #[inline]
    pub(super) fn new(path: &'a Path) -> Self {
        Self {
            incomings: Incomings::new(path),
            news: News::default(),
            messages: 0,
            data_frames: 0,
            cost: 0,
        }
    }

    #[inline(always)]
    fn add(&mut self, header: &Header, payload: Bytes, memory: usize) -> Result<(), Reason> {
        self.incomings.push(header.to_bytes(), payload, memory)?;
        self.note(header, memory);
        Ok(())
    }

    #[inline(always)]
    fn note(&mut self, header: &Header, memory: usize) {
        self.cost += Incoming::<Rdma>::OVERHEAD + memory;
        self.messages += 1;
        self.news.message(header);
    }

    /// Adds a message whose payload is at `offset` in a frame.
    #[inline(always)]
    fn add_copy(&mut self, header: &Header, frame: &Received, offset: usize) -> Result<(), Reason> {
        let len = header.message_len();
        if let Some(payload) = frame
            .data_from(offset)
            .get(..len)
            .filter(|_| len <= SHORT_PAYLOAD)
        {
            self.incomings.push_short(header.to_bytes(), payload)?;
            self.note(header, 0);
            return Ok(());
        }
        self.add(header, frame.copy(offset, len, atomic())?.into(), len)
    }

    /// Counts its messages as unread.
    #[inline]
    pub(super) fn charge(&self, path: &Path) {
        path.unread.change(self.cost as isize);
        path.transport().receive_memory.change(self.cost as isize);
    }
}

pub(super) struct Assembly {
    frames: Reassembly,
    partial: Bytes,
    /// The bytes allocated for `partial`.
    memory: usize,
}

impl Assembly {
    pub(super) fn new(terms: &Terms) -> Self {
        Self {
            frames: Reassembly::new(terms),
            partial: Bytes::default(),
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
            self.partial
                .reserve_chunks(len.div_ceil(CHUNK) + leads, atomic())?;
        }
        let mut offset = 0;
        while offset < frame.data_len() {
            let chunk = match frame.data_from(offset).len() {
                len @ 1..=COPY_LIMIT => frame.copy(offset, len, atomic())?,
                _ => frame.take_chunk(offset).ok_or(EINVAL)?,
            };
            offset += chunk.len();
            self.memory += chunk.capacity();
            self.partial.push_chunk(chunk, atomic())?;
        }
        Ok(())
    }

    #[inline(never)]
    fn finish(&mut self, path: &Path, harvest: &mut Harvest<'_>) -> Result<(), Reason> {
        let (payload, memory) = (
            core::mem::take(&mut self.partial),
            core::mem::take(&mut self.memory),
        );
        match self.frames.message() {
            header if !header.is_congestion_map() => harvest.add(header, payload, memory),
            // It would overwrite this host's own map, which is newer.
            _ if path.is_loopback() => Ok(()),
            _ => path
                .update_congestion(&payload)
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
