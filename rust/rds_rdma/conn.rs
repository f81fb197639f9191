// SPDX-License-Identifier: GPL-2.0

//! One of the core's connections, as the engines of `rds_proto` see it.

use crate::counters::Counter;
use crate::data_path::{AtomicWord, DataPath, DataTransport};
use crate::delivery::Delivery;
use crate::devices::Member;
use crate::reason::{Cause, Reason};
use crate::recv_memory::RecvMemory;
use crate::recv_queue::{Fragments, RecvQueue};
use crate::send_queue::{AtomicWr, Payload, SendQueue};
use crate::settings;
use core::ops::DerefMut;
use kernel::prelude::*;
use kernel::warn_on;
use rdma_ulp::{Atomic, Direction, DropReason, Local, RdmaRw, RemoteAddr, WcStatus};
use rds::{
    congestion, Address, CoreCounter, Incoming, Message, Operation, Path, PathId, Queue, RdmaStatus,
};
use rds_proto::budget::Budget;
use rds_proto::datapath::{self, Connection};
use rds_proto::handshake::ConnKey;
use rds_proto::header::Header;
use rds_proto::host::{Failure, Host, Stat};
use rds_proto::rx::io::{RecvError, RxHost};
use rds_proto::rx::{self, Rx};
use rds_proto::shared::Shared;
use rds_proto::tx::io::{MessageFlags, RdmaInfo, Skipped, TxHost};
use rds_proto::tx::Tx;
use rds_proto::Fault;

/// It only lends the engines' traits to a [`Path`].
pub(crate) struct Conn<'a, T: DataTransport>(pub(crate) &'a Path<T>);

impl<T: DataTransport> Conn<'_, T> {
    #[inline]
    fn data_path(&self) -> &DataPath {
        T::data_path(self.0)
    }

    #[inline]
    fn recv_memory(&self) -> &RecvMemory {
        self.0.transport().recv_memory()
    }

    pub(crate) fn key(&self) -> ConnKey {
        ConnKey {
            local: self.0.local().ip,
            remote: self.0.remote().ip,
            tos: self.0.tos(),
        }
    }

    /// Has the QP, or the attempt at one, ended. It may be called in any context, and again.
    #[cold]
    pub(crate) fn drop_for(&self, reason: impl Into<Reason>) {
        if self.data_path().failure().note(reason.into()) {
            self.0.wake();
        }
    }

    /// Starts a refill, if the cap on receive memory has held one back. It takes no lock.
    pub(crate) fn end_wait_for_memory(&self) {
        if self.data_path().end_wait_for_memory() {
            rx::request_refill(self);
        }
    }

    #[cold]
    fn wake_waiters_for_memory(&self) {
        // Even at the cap this connection may get a few buffers, now that its readers catch up.
        self.end_wait_for_memory();
        self.recv_memory().wake_waiters();
    }
}

impl<T: DataTransport> Host for Conn<'_, T> {
    type Word = AtomicWord;

    #[inline]
    fn shared(&self) -> &Shared<AtomicWord> {
        self.data_path().shared()
    }

    fn incarnation(&self) -> u64 {
        self.0.transport().incarnation()
    }

    #[inline]
    fn is_loopback(&self) -> bool {
        self.0.is_loopback()
    }

    #[inline(always)]
    fn count(&self, stat: Stat, amount: usize) {
        let counter = match stat {
            Stat::SendsPosted => return self.0.trace().post(Queue::Send, amount),
            Stat::RecvsPosted => return self.0.trace().post(Queue::Receive, amount),
            Stat::AcksRequired => return CoreCounter::AcksRequired.add(amount as u64),
            Stat::BadChecksum => return CoreCounter::BadChecksum.add(amount as u64),
            Stat::SendCompletions => {
                self.0.trace().completions(Queue::Send, amount);
                Counter::SendCompletions
            }
            Stat::RecvCompletions => {
                self.0.trace().completions(Queue::Receive, amount);
                Counter::RecvCompletions
            }
            Stat::SendRingFull => Counter::SendRingFull,
            Stat::Throttled => Counter::Throttled,
            Stat::SendStalled => Counter::SendStalled,
            Stat::GrantsSent => Counter::GrantsSent,
            Stat::AcksSent => Counter::AcksSent,
            Stat::AcksDelayed => Counter::AcksDelayed,
            Stat::AcksPiggybacked => Counter::AcksPiggybacked,
            Stat::RecvRingEmpty => Counter::RecvRingEmpty,
            Stat::PollerRefills => Counter::PollerRefills,
            Stat::WorkerRefills => Counter::WorkerRefills,
            Stat::MemoryCapped => Counter::MemoryCapped,
            Stat::ChunksAllocated => Counter::ChunksAllocated,
            Stat::MessagesReceived => Counter::MessagesAllocated,
            Stat::GrantsReceived => Counter::GrantsReceived,
            Stat::AcksReceived => Counter::AcksReceived,
            Stat::ConnectRaced => Counter::ConnectRaced,
            Stat::ClosedStale => Counter::ClosedStale,
            Stat::ConnectProbes => Counter::Probes,
            Stat::TickRescues => Counter::TickRescues,
        };
        self.0.transport().stats().add(counter, amount);
    }

    #[cold]
    fn fail(&self, failure: Failure) {
        warn_on!(failure == Failure::Bug);
        self.drop_for(failure);
    }

    #[inline]
    fn has_failed(&self) -> bool {
        self.data_path().failure().get().is_some()
    }

    fn wake(&self) {
        self.0.wake();
    }

    fn wake_after(&self, delay_ms: u32) {
        self.0.wake_after(delay_ms);
    }

    fn wake_within(&self, delay_ms: u32) {
        self.0.wake_within(delay_ms);
    }
}

impl<T: DataTransport> Budget for Conn<'_, T> {
    fn limit(&self) -> usize {
        settings::receive_memory()
    }

    #[inline]
    fn has_room_for(&self, bytes: usize) -> bool {
        self.recv_memory().has_room_for(bytes)
    }

    fn room(&self) -> usize {
        self.recv_memory().room()
    }

    fn unread(&self) -> usize {
        self.data_path().unread()
    }

    #[inline(always)]
    fn charge(&self, bytes: isize) {
        if bytes >= 0 {
            self.recv_memory().charge(bytes.unsigned_abs());
        } else if self.recv_memory().release(bytes.unsigned_abs()) {
            self.wake_waiters_for_memory();
        }
    }

    fn wait_for_memory(&self) {
        let waiter = self.data_path().begin_wait_for_memory();
        self.recv_memory().add_waiter(waiter);
    }

    fn wakeup_is_pending(&self) -> bool {
        self.recv_memory().wakeup_is_pending()
    }
}

fn status_of(skipped: Skipped) -> RdmaStatus {
    match skipped {
        Skipped::Retransmitted => RdmaStatus::Dropped,
        Skipped::Unsupported => RdmaStatus::OtherError,
    }
}

impl<T: DataTransport> TxHost<SendQueue> for Conn<'_, T> {
    #[inline(always)]
    fn header(&self, message: &Message) -> Header {
        Header::from_bytes(message.header())
    }

    #[inline(always)]
    fn flags(&self, message: &Message) -> MessageFlags {
        let flags = message.flags();
        MessageFlags {
            has_rdma: flags.has_rdma(),
            has_atomic: flags.has_atomic(),
            is_headerless: flags.is_headerless(),
            holds_mr: flags.holds_lasting_mr(),
            wants_ack: flags.wants_ack(),
            is_retransmitted: flags.is_retransmitted(),
        }
    }

    #[inline]
    fn cookie(&self, message: &Message) -> u64 {
        message.cookie()
    }

    #[inline]
    fn has_queued(&self) -> bool {
        self.0.has_queued()
    }

    #[inline]
    fn socket_is_filling(&self, message: &Message) -> bool {
        message.socket_is_filling()
    }

    fn rdma_info(&self, message: &Message) -> Option<RdmaInfo> {
        let op = message.rdma_op(self.0)?;
        Some(RdmaInfo {
            rkey: op.rkey,
            len: op.len,
            is_write: op.is_write,
            is_fenced: op.is_fenced,
        })
    }

    fn rdma_wr(&self, queue: &SendQueue, message: &Message) -> Option<RdmaRw<Payload>> {
        let op = message.rdma_op(self.0)?;
        if op.len == 0 || !queue.raw().device().attr().allows_rkey(op.rkey) {
            return None;
        }
        let local = match op.odp {
            Some((mr, address)) => Local::OnDemand(mr.lkey(queue.mr_pool())?, address),
            None => Local::Memory(Payload::OpPages(message.pages(Operation::Rdma)?)),
        };
        let direction = if op.is_write {
            Direction::Write
        } else {
            Direction::Read
        };
        let remote = RemoteAddr {
            rkey: op.rkey,
            addr: op.remote_addr,
        };
        Some(RdmaRw {
            direction,
            local,
            remote,
            len: op.len as usize,
        })
    }

    fn atomic_wr(&self, queue: &SendQueue, message: &Message) -> Option<AtomicWr> {
        let op = message.atomic_op()?;
        let atomic = if op.is_swap {
            let [compare, swap, compare_mask, swap_mask] = op.operands;
            Atomic::CompareSwap {
                compare,
                swap,
                compare_mask,
                swap_mask,
            }
        } else {
            let [add, no_carry, ..] = op.operands;
            Atomic::FetchAdd { add, no_carry }
        };
        let remote = RemoteAddr {
            rkey: op.rkey,
            addr: op.remote_addr,
        };
        if !atomic.is_possible(queue.raw().device().attr(), remote) {
            return None;
        }
        Some(AtomicWr {
            atomic,
            remote,
            result: message.pages(Operation::Atomic)?,
        })
    }

    fn skip_atomic(&self, message: &Message, why: Skipped) {
        message.report(Operation::Atomic, status_of(why));
    }

    fn finish_operations_at_ack(&self, message: &Message) {
        message.finish_operations_at_ack();
    }

    fn finish_operations(&self, message: &Message, outcome: Result<(), Skipped>) {
        message.finish_operations(match outcome {
            Ok(()) => RdmaStatus::Success,
            Err(skipped) => status_of(skipped),
        });
    }

    fn announce_own_congestion(&self) {
        congestion::announce_local(self.0);
    }

    #[cold]
    fn send_queue_failed(&self, status: WcStatus) {
        self.drop_for(DropReason::from(status));
    }
}

impl<T: DataTransport> RxHost<RecvQueue> for Conn<'_, T> {
    const MESSAGE_OVERHEAD: usize = Incoming::<T>::OVERHEAD;

    #[inline(always)]
    fn new_delivery(&self) -> impl rx::io::Delivery<RecvQueue> {
        Delivery::new(self.0, self)
    }

    fn update_congestion(&self, map: &mut Fragments) -> Result<(), RecvError> {
        congestion::update_remote(self.0, map).map_err(|_| Fault::BadCongestionMap.into())
    }

    fn forget_received(&self) {
        self.0.forget_received();
    }

    #[cold]
    fn recv_queue_failed(&self, status: WcStatus) {
        self.drop_for(DropReason::from(status));
    }
}

impl<T: DataTransport> Connection for Conn<'_, T> {
    type SendQueue = SendQueue;
    type RecvQueue = RecvQueue;
    type BoxedTx = KBox<Tx<SendQueue>>;
    type BoxedRx = KBox<Rx<RecvQueue>>;

    #[inline(always)]
    fn lock_tx(&self) -> impl DerefMut<Target = Option<Self::BoxedTx>> {
        self.data_path().lock_tx()
    }

    #[inline(always)]
    fn lock_rx(&self) -> impl DerefMut<Target = Option<Self::BoxedRx>> {
        self.data_path().lock_rx()
    }

    #[inline]
    fn drop_acked(&self, ack: u64) {
        self.0.drop_acked(ack);
    }

    #[inline]
    fn try_send_xmit(&self) -> bool {
        self.0.try_send_xmit()
    }

    fn send_xmit(&self) {
        self.0.send_xmit();
    }
}

impl<T: DataTransport> Member for Path<T> {
    fn id(&self) -> PathId {
        Path::id(self)
    }

    fn local(&self) -> Address {
        Path::local(self)
    }

    fn has_failed(&self) -> bool {
        Conn(self).has_failed()
    }

    fn post_mr_wrs(&self) {
        datapath::post_mr_wrs(&Conn(self));
    }

    fn resume_sending(&self) {
        datapath::request_resume(&Conn(self));
    }

    fn request_completion(&self) {
        datapath::expedite_invalidations(&Conn(self));
    }

    fn is_caller_sending(&self) -> bool {
        Path::is_caller_sending(self)
    }

    fn device_removed(&self) {
        Conn(self).drop_for(Cause::DeviceRemoved);
    }
}
