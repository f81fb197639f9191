// SPDX-License-Identifier: GPL-2.0

//! rds.ko and the account of receive memory, as the engines see them.
//!
//! A `RefCell` stands for each lock, so a call into the core under a lock panics.

use crate::fabric::{Packet, Seen};
use crate::queues::{Machine, OldRelease, Rq, Sq};
use crate::sockets::{Operation, Sockets};
use fastrand::Rng;
use rds_proto::budget::Budget;
use rds_proto::control::FailureKind;
use rds_proto::datapath::{self, Connection};
use rds_proto::header::{flags, Header};
use rds_proto::host::{Failure, Host, Stat};
use rds_proto::rx::io::{Delivery, RecvError, RxHost};
use rds_proto::rx::{self, Rx};
use rds_proto::shared::Shared;
use rds_proto::tx::io::{MessageFlags, Position, RdmaInfo, Skipped, TxHost};
use rds_proto::tx::Tx;
use rds_proto::CONGESTION_MAP_LEN;
use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::ops::DerefMut;
use std::rc::Rc;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Down,
    Connecting,
    Up,
    Closing,
}

/// What the engines have asked to be scheduled.
#[derive(Default)]
pub struct Requests {
    pub work: bool,
    pub timer_ms: Option<u32>,
    /// It counts only if no timer is set.
    pub spare_timer_ms: Option<u32>,
    pub shutdown: bool,
}

pub struct Core {
    pub state: Cell<State>,
    pub sockets: RefCell<Sockets>,
    pub machine: Rc<Machine>,
    pub tx: RefCell<Option<Box<Tx<Sq>>>>,
    pub rx: RefCell<Option<Box<Rx<Rq>>>>,
    pub failure: Cell<Option<FailureKind>>,
    pub requests: RefCell<Requests>,
    pub seen: RefCell<Seen>,
    pub reader_is_paused: Cell<bool>,
    shared: Shared<Cell<u64>>,
    memory_limit: usize,
    memory: Cell<usize>,
    unread: Cell<usize>,
    waits_for_memory: Cell<bool>,
    rng: RefCell<Rng>,
}

impl Core {
    pub fn new(boot: u16, memory_limit: usize, rng: Rng) -> Self {
        Self {
            state: Cell::new(State::Down),
            sockets: RefCell::new(Sockets::new(boot)),
            machine: Rc::default(),
            tx: RefCell::default(),
            rx: RefCell::default(),
            failure: Cell::default(),
            requests: RefCell::default(),
            seen: RefCell::default(),
            reader_is_paused: Cell::default(),
            shared: Shared::default(),
            memory_limit,
            memory: Cell::default(),
            unread: Cell::default(),
            waits_for_memory: Cell::default(),
            rng: RefCell::new(rng),
        }
    }

    pub fn note_failure(&self, kind: FailureKind) {
        if self.failure.get().is_none() {
            self.failure.set(Some(kind));
            self.wake();
        }
    }

    /// The users read all that has been delivered.
    pub fn read(&self) {
        if !self.reader_is_paused.get() {
            self.charge(-(self.unread.take() as isize));
        }
    }

    /// Allocates the missing buffers, as the layer does. Returns whether there was memory.
    pub fn refill(&self) -> bool {
        while let Some((count, _)) = datapath::missing_buffers(self) {
            if self.machine.is_starved.get() {
                return false;
            }
            datapath::add_buffers(self, |_| count);
        }
        true
    }

    fn assert_unlocked(&self) {
        assert!(self.tx.try_borrow_mut().is_ok() && self.rx.try_borrow_mut().is_ok());
    }

    fn next_message(&self) -> Option<(Header, usize)> {
        self.sockets.borrow_mut().next()
    }
}

impl Host for Core {
    type Word = Cell<u64>;

    fn shared(&self) -> &Shared<Cell<u64>> {
        &self.shared
    }

    /// Its low byte seeds the serials, and is the same in each boot, which is the worst case.
    fn incarnation(&self) -> u64 {
        u64::from(self.sockets.borrow().boot) << 8
    }

    fn is_loopback(&self) -> bool {
        false
    }

    fn count(&self, stat: Stat, amount: usize) {
        if amount != 0 {
            assert_ne!(stat, Stat::TickRescues, "traffic waited for a tick");
            self.seen.borrow_mut().add(stat, amount as u64);
        }
    }

    fn fail(&self, failure: Failure) {
        match failure {
            Failure::Stalled => self.seen.borrow_mut().stalls += 1,
            Failure::Replaced => {}
            _ => panic!("the connection failed with {failure:?}"),
        }
        self.note_failure(FailureKind::Other);
    }

    fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    fn wake(&self) {
        self.requests.borrow_mut().work = true;
    }

    fn wake_after(&self, delay_ms: u32) {
        self.requests.borrow_mut().timer_ms = Some(delay_ms);
    }

    fn wake_within(&self, delay_ms: u32) {
        self.requests.borrow_mut().spare_timer_ms = Some(delay_ms);
    }
}

impl Budget for Core {
    fn limit(&self) -> usize {
        self.memory_limit
    }

    fn has_room_for(&self, bytes: usize) -> bool {
        bytes <= self.room()
    }

    fn room(&self) -> usize {
        self.memory_limit.saturating_sub(self.memory.get())
    }

    fn unread(&self) -> usize {
        self.unread.get()
    }

    fn charge(&self, bytes: isize) {
        let memory = self.memory.get().checked_add_signed(bytes).unwrap();
        self.memory.set(memory);
        let mut seen = self.seen.borrow_mut();
        seen.most_memory = seen.most_memory.max(memory);
        if bytes < 0 && self.waits_for_memory.take() {
            rx::request_refill(self);
        }
    }

    fn wait_for_memory(&self) {
        self.waits_for_memory.set(true);
    }

    fn wakeup_is_pending(&self) -> bool {
        false
    }
}

impl TxHost<Sq> for Core {
    fn header(&self, message: &Header) -> Header {
        let mut header = *message;
        header.flags &= flags::CONGESTION_MAP;
        header
    }

    fn flags(&self, message: &Header) -> MessageFlags {
        let operation = Operation::of(message);
        MessageFlags {
            has_rdma: matches!(
                operation,
                Some(Operation::Write | Operation::WriteAndAtomic)
            ),
            has_atomic: matches!(
                operation,
                Some(Operation::Atomic | Operation::WriteAndAtomic)
            ),
            wants_ack: message.has(flags::ACK_REQUIRED),
            is_retransmitted: message.has(flags::RETRANSMITTED),
            ..MessageFlags::default()
        }
    }

    fn cookie(&self, _: &Header) -> u64 {
        0
    }

    fn has_queued(&self) -> bool {
        self.rng.borrow_mut().bool()
    }

    fn socket_is_filling(&self, _: &Header) -> bool {
        !self.sockets.borrow().has_ample_buffers
    }

    fn rdma_info(&self, message: &Header) -> Option<RdmaInfo> {
        self.flags(message).has_rdma.then_some(RdmaInfo {
            rkey: 1,
            len: 1,
            is_write: true,
            is_fenced: false,
        })
    }

    fn rdma_wr(&self, _: &Sq, message: &Header) -> Option<()> {
        self.flags(message).has_rdma.then_some(())
    }

    fn atomic_wr(&self, _: &Sq, message: &Header) -> Option<()> {
        self.flags(message).has_atomic.then_some(())
    }

    fn skip_atomic(&self, _: &Header, why: Skipped) {
        assert_eq!(why, Skipped::Retransmitted);
    }

    fn finish_operations_at_ack(&self, message: &Header) {
        self.finish_operations(message, Ok(()));
    }

    fn finish_operations(&self, message: &Header, outcome: Result<(), Skipped>) {
        assert_eq!(outcome, Ok(()));
        let reported = &mut self.sockets.borrow_mut().reported;
        reported.push(message.sequence.get());
    }

    fn announce_own_congestion(&self) {
        unreachable!("the connection is not a loopback");
    }

    fn send_queue_failed(&self, error: Infallible) {
        match error {}
    }
}

struct Messages<'a> {
    core: &'a Core,
    headers: Vec<Header>,
}

impl Messages<'_> {
    fn add(&mut self, header: &Header) -> Result<(), RecvError> {
        if self.core.machine.is_starved.get() && self.core.rng.borrow_mut().u8(..4) == 0 {
            return Err(RecvError::NoMemory);
        }
        self.headers.push(*header);
        let old_release = &self.core.machine.old_release;
        old_release.set(old_release.get().map(|old| OldRelease {
            must_ack: old.must_ack || header.has(flags::ACK_REQUIRED),
            ..old
        }));
        Ok(())
    }
}

impl Delivery<Rq> for Messages<'_> {
    fn add_copy(
        &mut self,
        header: &Header,
        frame: &Packet,
        offset: usize,
    ) -> Result<(), RecvError> {
        if frame.data.is_empty() {
            assert_eq!(frame.data_len, header.message_len());
        } else {
            let payload = &frame.data[offset..offset + header.message_len()];
            assert_eq!(payload, vec![header.sequence.get() as u8; payload.len()]);
        }
        self.add(header)
    }

    fn add_gathered(&mut self, header: &Header, len: &mut usize) -> Result<(), RecvError> {
        assert_eq!(*len, header.message_len());
        self.add(header)
    }

    fn charge(&self) {
        let cost = |header: &Header| Core::MESSAGE_OVERHEAD + header.message_len();
        let bytes: usize = self.headers.iter().map(cost).sum();
        self.core.unread.set(self.core.unread.get() + bytes);
        self.core.charge(bytes as isize);
    }

    fn deliver(&mut self) {
        self.core.assert_unlocked();
        for header in self.headers.drain(..) {
            self.core.sockets.borrow_mut().incoming(&header);
        }
        self.core.read();
    }
}

impl RxHost<Rq> for Core {
    const MESSAGE_OVERHEAD: usize = 256;

    fn new_delivery(&self) -> impl Delivery<Rq> {
        Messages {
            core: self,
            headers: Vec::new(),
        }
    }

    fn update_congestion(&self, len: &mut usize) -> Result<(), RecvError> {
        assert_eq!(*len, CONGESTION_MAP_LEN);
        Ok(())
    }

    fn forget_received(&self) {
        self.sockets.borrow_mut().next_expected = 0;
    }

    fn recv_queue_failed(&self, error: Infallible) {
        match error {}
    }
}

impl Connection for Core {
    type SendQueue = Sq;
    type RecvQueue = Rq;
    type BoxedTx = Box<Tx<Sq>>;
    type BoxedRx = Box<Rx<Rq>>;

    fn lock_tx(&self) -> impl DerefMut<Target = Option<Self::BoxedTx>> {
        self.assert_unlocked();
        self.tx.borrow_mut()
    }

    fn lock_rx(&self) -> impl DerefMut<Target = Option<Self::BoxedRx>> {
        self.assert_unlocked();
        self.rx.borrow_mut()
    }

    fn drop_acked(&self, ack: u64) {
        self.assert_unlocked();
        self.sockets.borrow_mut().acknowledged(ack);
    }

    /// Now and then another task is in `rds_send_xmit()`.
    fn try_send_xmit(&self) -> bool {
        let is_busy = self.rng.borrow_mut().u8(..16) == 0;
        if !is_busy {
            self.send_xmit();
        }
        !is_busy
    }

    fn send_xmit(&self) {
        self.assert_unlocked();
        if self.state.get() != State::Up {
            return;
        }
        while let Some((message, sent)) = self.next_message() {
            if self.sockets.borrow().owes_operations {
                if datapath::xmit_operations(self, &message).is_err() {
                    break;
                }
                self.sockets.borrow_mut().owes_operations = false;
            }
            let position = Position { sent, cursor: sent };
            let Ok(taken) = datapath::xmit(self, &message, position) else {
                break;
            };
            self.sockets.borrow_mut().taken(taken);
        }
        datapath::xmit_path_complete(self);
    }
}
