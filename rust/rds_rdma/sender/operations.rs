// SPDX-License-Identifier: GPL-2.0

//! The read, write or atomic that goes before a message.
//!
//! All of a message's operations are reported by its last request: its last frame, or if it has
//! none its last operation. So success also means that the message that tells of them has arrived.

use super::{Payload, Sender, Tag};
use crate::counters::Counter;
use crate::Path;
use kernel::prelude::*;
use kernel_ext::memory::Either;
use rdma_ulp::{Atomic, Direction, Local, RdmaRw, RemoteAddr};
use rds::{AtomicOp, CoreCounter, Message, Operation, RdmaStatus};

/// A message whose operations have been taken, and whose last request has not been staged.
pub(super) struct Underway {
    message: Message,
    /// It waits for the transfer to be staged.
    atomic: Option<(Atomic, RemoteAddr)>,
    is_fenced: bool,
}

impl Underway {
    #[inline]
    pub(super) fn has_more(&self) -> bool {
        self.atomic.is_some()
    }

    #[inline]
    pub(super) fn is_fenced(&self) -> bool {
        self.is_fenced
    }

    pub(super) fn into_message(self) -> Message {
        self.message
    }

    pub(super) fn finish(self, outcome: RdmaStatus) {
        self.message.finish_operations(outcome);
    }
}

fn pages(message: &Message, operation: Operation) -> Option<Payload> {
    Some(Either::Right(Either::Left(message.pages(operation)?)))
}

fn decode(request: AtomicOp) -> (Atomic, RemoteAddr) {
    let [first, second, compare_mask, swap_mask] = request.operands;
    let atomic = match request.is_swap {
        true => Atomic::CompareSwap {
            compare: first,
            swap: second,
            compare_mask,
            swap_mask,
        },
        false => Atomic::FetchAdd {
            add: first,
            no_carry: second,
        },
    };
    (
        atomic,
        RemoteAddr {
            rkey: request.rkey,
            addr: request.remote_addr,
        },
    )
}

impl Sender {
    pub(crate) fn take_operations(&mut self, path: &Path, message: &Message) -> Result {
        let must_wait = self.is_preoccupied() || !self.may_probe();
        if must_wait || !self.stage_pack(path) || !self.queue.has_room() {
            return Err(self.turn_away(path));
        }
        self.operations += 1;
        let traits = message.flags();
        let transfer = traits.has_rdma().then(|| self.transfer_of(path, message));
        if matches!(transfer, Some(None)) {
            self.give_up(message, RdmaStatus::OtherError);
            return Ok(());
        }
        let (transfer, is_fenced) = transfer
            .flatten()
            .map_or((None, false), |(transfer, fenced)| (Some(transfer), fenced));
        let atomic = traits
            .has_atomic()
            .then(|| self.atomic_of(message))
            .flatten();
        let ends_here = traits.is_headerless() && atomic.is_none();
        match transfer.zip(self.queue.room()) {
            Some((transfer, room)) => room.rdma_rw(
                transfer,
                ends_here.then(|| Tag::Operations(message.clone())),
            ),
            None if ends_here => self.give_up(message, RdmaStatus::OtherError),
            None => {}
        }
        if !ends_here {
            self.underway = Some(Underway {
                message: message.clone(),
                atomic,
                is_fenced,
            });
            self.continue_operations(path);
        }
        Ok(())
    }

    fn give_up(&mut self, message: &Message, outcome: RdmaStatus) {
        message.finish_operations(outcome);
        self.operations -= 1;
        self.has_finished_some = true;
    }

    /// The transfer and whether it is fenced, if this link can carry it out.
    fn transfer_of(&self, path: &Path, message: &Message) -> Option<(RdmaRw<Payload>, bool)> {
        let request = message.rdma_op(path).filter(|request| request.len != 0)?;
        let local = match request.odp {
            Some((loan, address)) => Local::OnDemand(loan.lkey(&self.mr_pool)?, address),
            None => Local::Memory(pages(message, Operation::Rdma)?),
        };
        let (direction, counter) = match request.is_write {
            true => (Direction::Write, CoreCounter::BytesWritten),
            false => (Direction::Read, CoreCounter::BytesRead),
        };
        counter.add(request.len.into());
        let remote = RemoteAddr {
            rkey: request.rkey,
            addr: request.remote_addr,
        };
        Some((
            RdmaRw {
                direction,
                local,
                remote,
                len: request.len as usize,
            },
            request.is_fenced,
        ))
    }

    /// The atomic, if there is one to run. One that must not run is reported here.
    fn atomic_of(&self, message: &Message) -> Option<(Atomic, RemoteAddr)> {
        let (atomic, remote) = decode(message.atomic_op()?);
        let outcome = if message.flags().is_retransmitted() {
            // It may have run already.
            RdmaStatus::Dropped
        } else if atomic.is_possible(self.queue.device().attr(), remote) {
            return Some((atomic, remote));
        } else {
            RdmaStatus::OtherError
        };
        message.report(Operation::Atomic, outcome);
        None
    }

    pub(super) fn continue_operations(&mut self, path: &Path) {
        let Some((underway, room)) = self.underway.as_mut().zip(self.queue.room()) else {
            return;
        };
        let Some((atomic, remote)) = underway.atomic.take() else {
            return;
        };
        let Some(result) = pages(&underway.message, Operation::Atomic) else {
            return;
        };
        let is_last = underway.message.flags().is_headerless();
        let tag = self
            .underway
            .take_if(|_| is_last)
            .map(|underway| Tag::Operations(underway.message));
        room.atomic(atomic, remote, result, tag);
        path.transport().stats.count(match atomic {
            Atomic::CompareSwap { .. } => Counter::CompareSwaps,
            Atomic::FetchAdd { .. } => Counter::FetchAdds,
        });
    }
}
