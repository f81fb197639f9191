// SPDX-License-Identifier: GPL-2.0

//! The part of a connection that its messages touch. It outlasts each QP.

use crate::counters::Stats;
use crate::mr_pool::MrHandle;
use crate::pongs::Pongs;
use crate::port_usage::PortUsage;
use crate::reason::FirstReason;
use crate::recv_memory::{RecvMemory, Waiter};
use crate::recv_queue::{Fragments, RecvQueue};
use crate::send_queue::SendQueue;
use core::ops::DerefMut;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, AtomicFlag, Full, Relaxed};
use kernel::sync::barrier::{smp_mb, Read};
use kernel::sync::Arc;
use kernel_ext::lock::BhLock;
use kernel_ext::new_bh_lock;
use kernel_ext::once::Once;
use rds::{Path, Transport};
use rds_proto::atomic::Word;
use rds_proto::rx::Rx;
use rds_proto::shared::Shared;
use rds_proto::tx::Tx;

/// What the data path needs of the transport.
///
/// The transport's type names every part of a connection, so the parts are generic over this trait
/// and do not name that type.
pub(crate) trait DataTransport: Transport<Mr = MrHandle, Payload = Fragments> {
    fn data_path(path: &Path<Self>) -> &DataPath;
    fn stats(&self) -> &Arc<Stats>;
    fn recv_memory(&self) -> &RecvMemory;
    fn port_usage(&self) -> &PortUsage;
    /// Tells this load of the module, and so its message numbers, from any other. It is not 0.
    fn incarnation(&self) -> u64;
}

#[pin_data]
pub(crate) struct DataPath {
    /// Each of these two is there while the connection has a QP.
    #[pin]
    tx: BhLock<Option<KBox<Tx<SendQueue>>>>,
    #[pin]
    rx: BhLock<Option<KBox<Rx<RecvQueue>>>>,
    shared: Shared<AtomicWord>,
    failure: FirstReason,
    /// Bytes of delivered messages that users still hold.
    unread: Atomic<isize>,
    pongs: Pongs,
    /// The cap on receive memory keeps it from posting buffers.
    waits_for_memory: AtomicFlag,
    /// It is here unless it is in the set of waiters.
    #[pin]
    waiter: BhLock<Option<Waiter>>,
}

impl DataPath {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            tx <- new_bh_lock!(None, c"rds_rdma::tx"),
            rx <- new_bh_lock!(None, c"rds_rdma::rx"),
            shared: Shared::default(),
            failure: FirstReason::new(),
            unread: Atomic::new(0),
            pongs: Pongs::new(),
            waits_for_memory: AtomicFlag::new(false),
            waiter <- new_bh_lock!(None, c"rds_rdma::waiter"),
        })
    }

    #[inline(always)]
    pub(crate) fn lock_tx(&self) -> impl DerefMut<Target = Option<KBox<Tx<SendQueue>>>> + '_ {
        self.tx.lock()
    }

    #[inline(always)]
    pub(crate) fn lock_rx(&self) -> impl DerefMut<Target = Option<KBox<Rx<RecvQueue>>>> + '_ {
        self.rx.lock()
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared<AtomicWord> {
        &self.shared
    }

    /// Why the present QP, or the attempt at one, must end.
    #[inline]
    pub(crate) fn failure(&self) -> &FirstReason {
        &self.failure
    }

    #[inline]
    pub(crate) fn pongs(&self) -> &Pongs {
        &self.pongs
    }

    pub(crate) fn unread(&self) -> usize {
        // A release may be counted before its charge.
        self.unread.load(Relaxed).max(0) as usize
    }

    #[inline]
    pub(crate) fn add_unread(&self, bytes: isize) {
        self.unread.add(bytes, Relaxed);
    }

    pub(crate) fn put_waiter(&self, waiter: Waiter) {
        *self.waiter.lock() = Some(waiter);
    }

    /// Returns its waiter, unless that is listed already. Whoever puts it back then sees this wait.
    pub(crate) fn begin_wait_for_memory(&self) -> Option<Waiter> {
        self.waits_for_memory.store(true, Relaxed);
        self.waiter.lock().take()
    }

    /// Returns whether it was waiting.
    pub(crate) fn end_wait_for_memory(&self) -> bool {
        self.waits_for_memory.load(Relaxed) && self.waits_for_memory.xchg(false, Relaxed)
    }
}

pub(crate) struct AtomicWord(Atomic<u64>);

impl Default for AtomicWord {
    fn default() -> Self {
        Self(Atomic::new(0))
    }
}

impl Word for AtomicWord {
    #[inline]
    fn load(&self) -> u64 {
        self.0.read_once()
    }

    #[inline]
    fn store(&self, value: u64) {
        self.0.write_once(value);
    }

    #[inline]
    fn load_acquire(&self) -> u64 {
        self.0.load_acquire()
    }

    #[inline]
    fn store_release(&self, value: u64) {
        self.0.store_release(value);
    }

    #[inline]
    fn swap(&self, value: u64) -> u64 {
        self.0.xchg(value, Full)
    }

    #[inline]
    fn compare_exchange(&self, old: u64, new: u64) -> Result<(), u64> {
        self.0.cmpxchg(old, new, Full).map(drop)
    }

    fn read_barrier() {
        smp_mb(Read);
    }
}
