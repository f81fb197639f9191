// SPDX-License-Identifier: GPL-2.0

//! What a batch of frames has brought, and what its messages are charged.

use super::assembly::atomic;
use crate::counters::Counter;
use crate::reason::Reason;
use crate::transport::Rdma;
use crate::Path;
use kernel::prelude::*;
use kernel_ext::bytes::Bytes;
use rdma_ulp::Received;
use rds::{Incoming, IncomingBatch, SHORT_PAYLOAD};
use rds_proto::header::{Header, HEADER_LEN};
use rds_proto::outbound::News;

pub(super) struct Harvest<'a> {
    path: &'a Path,
    pub(super) incomings: IncomingBatch<'a, Rdma>,
    pub(super) news: News,
    pub(super) messages: usize,
    pub(super) data_frames: usize,
    pub(super) has_pings: bool,
    counts_ports: bool,
    cost: usize,
}

impl<'a> Harvest<'a> {
    #[inline]
    pub(super) fn new(path: &'a Path) -> Self {
        Self {
            path,
            incomings: IncomingBatch::new(path),
            news: News::default(),
            messages: 0,
            data_frames: 0,
            has_pings: false,
            counts_ports: path.transport().port_usage.is_counting(path),
            cost: 0,
        }
    }

    /// Adds a message whose payload takes `memory` bytes.
    #[inline(always)]
    pub(super) fn add(
        &mut self,
        header: &Header,
        payload: Bytes,
        memory: usize,
    ) -> Result<(), Reason> {
        self.add_with(
            header,
            memory,
            #[inline(always)]
            |to, header| to.push(header, payload, memory),
        )
    }

    pub(super) fn add_parts(
        &mut self,
        header: &Header,
        parts: KVec<Bytes>,
        memory: usize,
    ) -> Result<(), Reason> {
        self.add_with(header, memory, |to, header| {
            to.push_parts(header, parts, memory)
        })
    }

    /// Adds a message whose payload is at `offset` in a frame.
    #[inline(always)]
    pub(super) fn add_copy(
        &mut self,
        header: &Header,
        frame: &Received,
        offset: usize,
    ) -> Result<(), Reason> {
        let len = header.message_len();
        match frame
            .data_from(offset)
            .get(..len)
            .filter(|_| len <= SHORT_PAYLOAD)
        {
            Some(payload) => self.add_with(
                header,
                0,
                #[inline(always)]
                |to, header| to.push_short(header, payload),
            ),
            // `kmalloc` rounds up.
            None => self.add(
                header,
                frame.copy(offset, len, atomic())?.into(),
                len.next_power_of_two(),
            ),
        }
    }

    #[inline(always)]
    fn add_with(
        &mut self,
        header: &Header,
        memory: usize,
        push: impl FnOnce(&mut IncomingBatch<'a, Rdma>, [u8; HEADER_LEN]) -> Result,
    ) -> Result<(), Reason> {
        let (path, cost) = (self.path, Incoming::<Rdma>::OVERHEAD + memory);
        if header.destination_port.get() != 0 || self.admit_ping() {
            let (usage, mut kept) = (&path.transport().port_usage, *header);
            let is_counted = self.counts_ports && usage.charge(path, header, cost);
            kept.credit = is_counted.into();
            push(&mut self.incomings, kept.to_bytes()).inspect_err(|_| {
                if is_counted {
                    usage.uncharge_counted(path, header, cost);
                }
            })?;
            self.cost += cost;
        }
        self.messages += 1;
        self.news.message(header);
        Ok(())
    }

    #[inline]
    fn admit_ping(&mut self) -> bool {
        let is_admitted = self.path.pongs.admit(self.path);
        self.has_pings |= is_admitted;
        let stats = &self.path.transport().stats;
        stats.add(Counter::PingsDiscarded, usize::from(!is_admitted));
        is_admitted
    }

    /// Counts its messages as unread.
    #[inline]
    pub(super) fn charge(&self) {
        self.path.unread.change(self.cost as isize);
        let total = &self.path.transport().receive_memory;
        total.change(self.cost as isize);
    }
}
