// SPDX-License-Identifier: GPL-2.0

//! Makes the core's incoming messages of one batch of frames, and charges their memory.

use crate::counters::Counter;
use crate::data_path::DataTransport;
use crate::recv_queue::{recv_error, Fragments, RecvQueue};
use kernel::prelude::*;
use rdma_ulp::Received;
use rds::{Incoming, IncomingBatch, Path};
use rds_proto::budget::Budget;
use rds_proto::header::{Header, HEADER_LEN};
use rds_proto::rx::io::{self, RecvError};

/// Gives back what a delivered message was charged. `header` is the one that it was delivered with.
#[inline]
pub(crate) fn uncharge<T: DataTransport>(
    path: &Path<T>,
    budget: &impl Budget,
    header: &[u8; HEADER_LEN],
    cost: usize,
) {
    if Header::from_bytes(*header).credit == COUNTED_BY_PORT {
        let usage = path.transport().port_usage();
        usage.uncharge(path, &Header::from_bytes(*header), cost);
    }
    T::data_path(path).add_unread(-(cost as isize));
    budget.charge(-(cost as isize));
}

/// The core ignores the `credit` of a delivered header. This value there says that the message
/// counts towards its port's usage.
const COUNTED_BY_PORT: u8 = 1;

pub(crate) struct Delivery<'a, T: DataTransport, B> {
    path: &'a Path<T>,
    budget: &'a B,
    messages: IncomingBatch<'a, T>,
    /// The memory that they take.
    cost: usize,
    has_pings: bool,
    counts_ports: bool,
}

impl<'a, T: DataTransport, B: Budget> Delivery<'a, T, B> {
    #[inline]
    pub(crate) fn new(path: &'a Path<T>, budget: &'a B) -> Self {
        let transport = path.transport();
        Self {
            path,
            budget,
            messages: IncomingBatch::new(path),
            cost: 0,
            has_pings: false,
            counts_ports: transport.port_usage().is_counting(transport.recv_memory()),
        }
    }

    /// Adds a message that takes `cost` bytes. `push` makes it, with the given header.
    #[inline(always)]
    fn add(
        &mut self,
        header: &Header,
        cost: usize,
        push: impl FnOnce(&mut IncomingBatch<'a, T>, [u8; HEADER_LEN]) -> Result,
    ) -> Result<(), RecvError> {
        if header.destination_port.get() == 0 && !self.admit_ping() {
            return Ok(());
        }
        let transport = self.path.transport();
        let usage = transport.port_usage();
        let is_counted =
            self.counts_ports && usage.charge(transport.recv_memory(), self.path, header, cost);
        let mut marked = *header;
        marked.credit = if is_counted { COUNTED_BY_PORT } else { 0 };
        if let Err(error) = push(&mut self.messages, marked.to_bytes()) {
            if is_counted {
                usage.uncharge(self.path, header, cost);
            }
            return Err(recv_error(error));
        }
        self.cost += cost;
        Ok(())
    }

    #[inline]
    fn admit_ping(&mut self) -> bool {
        let is_admitted = T::data_path(self.path).pongs().admit(self.budget);
        if is_admitted {
            self.has_pings = true;
        } else {
            self.path.transport().stats().count(Counter::PingsDiscarded);
        }
        is_admitted
    }
}

impl<T: DataTransport, B: Budget> io::Delivery<RecvQueue> for Delivery<'_, T, B> {
    #[inline(always)]
    fn add_copy(
        &mut self,
        header: &Header,
        frame: &Received,
        offset: usize,
    ) -> Result<(), RecvError> {
        let len = header.message_len();
        self.add(
            header,
            Incoming::<T>::inline_cost(len),
            #[inline(always)]
            |messages, header| {
                messages.push_copy(header, len, |done| frame.data_from(offset + done))
            },
        )
    }

    #[inline(always)]
    fn add_gathered(&mut self, header: &Header, payload: &mut Fragments) -> Result<(), RecvError> {
        let cost = Incoming::<T>::cost_with(payload);
        self.add(header, cost, |messages, header| {
            messages.push(header, payload)
        })
    }

    #[inline]
    fn charge(&self) {
        if self.cost != 0 {
            T::data_path(self.path).add_unread(self.cost as isize);
            self.budget.charge(self.cost as isize);
        }
    }

    #[inline(always)]
    fn deliver(&mut self) {
        self.messages.deliver();
        let data_path = T::data_path(self.path);
        let pongs = data_path.pongs();
        if pongs.memory() != 0 {
            if self.has_pings {
                pongs.queued(self.path.last_queued());
            }
            pongs.acknowledged(self.budget, data_path.shared().sequences().peer_ack());
        }
    }
}
