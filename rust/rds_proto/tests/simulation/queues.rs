// SPDX-License-Identifier: GPL-2.0

//! The RDMA layer's two queues and the MR pool, as the engines see them.

use crate::device::QueuePair;
use crate::fabric::Packet;
use portable::poll::{Polled, BATCH};
use rds_proto::header::Header;
use rds_proto::pack::{Record, RECORD_LEN};
use rds_proto::rx::io::{Posted, RecvError, RecvQueue};
use rds_proto::tx::io::{
    Completion, MrPool, MrWrKind, PackBuffer, SendFlags, SendPermit, SendQueue, Tag,
};
use rds_proto::window::IDLE_BUFFERS;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::mem::take;
use std::rc::Rc;

const MAX_UNSIGNALED: usize = 16;

/// What the queues share with the rest of their host.
#[derive(Default)]
pub struct Machine {
    /// Receive buffers cannot be allocated, and messages only now and then.
    pub is_starved: Cell<bool>,
    /// Unsignaled LOCAL_INVs that no QP has taken.
    pub queued_invs: Cell<usize>,
    pub finished_invs: Cell<usize>,
    /// The most frames that the next poll of the receive CQ finds.
    pub poll_budget: Cell<usize>,
    /// It stands for release 0.1.0.
    pub is_old_release: Cell<bool>,
    /// Set while the receive poller of a host that stands for release 0.1.0 runs.
    pub old_release: Cell<Option<OldRelease>>,
}

/// Release 0.1.0 counts the missing buffers before its window grows, and compares that with the
/// chain of the grown window.
#[derive(Clone, Copy)]
pub struct OldRelease {
    pub window_before: usize,
    pub must_ack: bool,
}

impl OldRelease {
    fn refills(self, posted: usize, window: usize) -> bool {
        let missing = self.window_before.saturating_sub(posted);
        let chain = window.saturating_sub(window.div_ceil(4).max(2)).min(16);
        missing != 0 && (self.must_ack || missing >= chain)
    }
}

/// A QP, and what the layer knows of it.
pub struct Qp {
    pub device: RefCell<QueuePair>,
    pub is_open: Cell<bool>,
    pub has_received: Cell<bool>,
    /// A probe must wait for the peer's first frame, as on iWARP.
    pub probes_wait: bool,
    /// Its sender obeys credits.
    pub is_credited: Cell<bool>,
}

struct Wr {
    signaled: bool,
    gives_back: Vec<Completion<Sq>>,
}

pub struct Sq {
    qp: Rc<Qp>,
    machine: Rc<Machine>,
    capacity: usize,
    staged: Vec<(Packet, bool)>,
    held: VecDeque<Wr>,
    awaited: usize,
    unsignaled: usize,
}

impl Sq {
    pub fn new(qp: Rc<Qp>, machine: Rc<Machine>, capacity: usize) -> Self {
        Self {
            qp,
            machine,
            capacity,
            staged: Vec::new(),
            held: VecDeque::new(),
            awaited: 0,
            unsignaled: 0,
        }
    }

    fn stage(&mut self, mut packet: Packet, signaled: bool, gives_back: Vec<Completion<Self>>) {
        self.unsignaled += 1;
        let signaled = signaled || self.unsignaled >= MAX_UNSIGNALED.min(self.capacity / 2);
        if signaled {
            self.unsignaled = 0;
            self.awaited += 1;
        }
        packet.credited = packet.is_send && self.qp.is_credited.get();
        self.staged.push((packet, signaled));
        self.held.push_back(Wr {
            signaled,
            gives_back,
        });
    }
}

fn tagged(tag: Option<Tag<Header>>) -> Vec<Completion<Sq>> {
    tag.map(Completion::Tag).into_iter().collect()
}

#[derive(Default)]
pub struct PackBytes(Vec<u8>);

impl PackBuffer<Header> for PackBytes {
    fn append(&mut self, record: Record, message: &Header, len: usize) -> bool {
        self.0.extend(record.to_bytes());
        let byte = message.sequence.get() as u8;
        self.0.resize(self.0.len() + len, byte);
        true
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

impl SendPermit<Sq> for &mut Sq {
    fn send_header(self, header: &Header, flags: SendFlags, tag: Option<Tag<Header>>) {
        self.send_fragment(header, header, &mut 0, 0, flags, tag);
    }

    fn send_fragment(
        self,
        header: &Header,
        message: &Header,
        cursor: &mut usize,
        len: usize,
        flags: SendFlags,
        tag: Option<Tag<Header>>,
    ) {
        *cursor += len;
        assert!(*cursor <= message.message_len());
        let packet = Packet::send(header.to_bytes(), len, flags.solicited);
        self.stage(packet, flags.signaled || flags.confirmed, tagged(tag));
    }

    fn send_pack(self, header: &Header, pack: PackBytes, tag: Tag<Header>) {
        let mut packet = Packet::send(header.to_bytes(), pack.0.len(), true);
        packet.data = pack.0.clone();
        let gives_back = vec![Completion::Pack(pack), Completion::Tag(tag)];
        self.stage(packet, true, gives_back);
    }

    fn probe(self) {
        assert!(self.may_probe(), "a probe before the peer can answer one");
        self.stage(Packet::one_sided(), true, tagged(Some(Tag::Probe)));
    }

    fn rdma(self, (): (), tag: Option<Tag<Header>>) {
        assert!(self.may_probe(), "an operation that cannot be confirmed");
        self.stage(Packet::one_sided(), tag.is_some(), tagged(tag));
    }

    fn atomic(self, (): (), tag: Option<Tag<Header>>) {
        self.stage(Packet::one_sided(), true, tagged(tag));
    }
}

impl MrPool for Sq {
    fn has_wrs(&self) -> bool {
        self.machine.queued_invs.get() != 0
    }

    fn has_unregistered_rkeys(&self) -> bool {
        false
    }

    fn has_waiters(&self) -> bool {
        false
    }

    fn owes_resume(&self) -> bool {
        false
    }
}

impl SendQueue for Sq {
    type Message = Header;
    type Cursor = usize;
    type PackBuffer = PackBytes;
    type RdmaWr = ();
    type AtomicWr = ();
    type Error = Infallible;

    fn is_open(&self) -> bool {
        self.qp.is_open.get() || self.qp.has_received.get()
    }

    fn may_probe(&self) -> bool {
        self.qp.has_received.get() || (self.is_open() && !self.qp.probes_wait)
    }

    fn has_room(&self) -> bool {
        self.is_open() && self.held.len() < self.capacity
    }

    fn awaits_completion(&self) -> bool {
        self.awaited != 0
    }

    fn has_unsignaled(&self) -> bool {
        self.unsignaled != 0
    }

    fn permit(&mut self) -> Option<impl SendPermit<Self>> {
        self.has_room().then_some(self)
    }

    fn stage_mr_wr(&mut self) -> Option<MrWrKind> {
        if !self.has_wrs() || self.held.len() == self.capacity {
            return None;
        }
        let queued = &self.machine.queued_invs;
        queued.set(queued.get() - 1);
        self.stage(Packet::one_sided(), false, vec![Completion::UnsignaledInv]);
        Some(MrWrKind::UnsignaledInv)
    }

    /// As the layer does, it solicits with signaled SENDs, and with the last in the chain that asks.
    fn post(&mut self) -> Result<usize, Infallible> {
        let chain = take(&mut self.staged);
        let len = chain.len();
        let last = chain.iter().rposition(|(packet, _)| packet.solicited);
        for (index, (mut packet, signaled)) in chain.into_iter().enumerate() {
            packet.solicited = signaled || Some(index) == last;
            self.qp.device.borrow_mut().post_send(packet, signaled);
        }
        Ok(len)
    }

    fn poll(&mut self, mut each: impl FnMut(Completion<Self>)) -> Polled<Infallible> {
        let retired = take(&mut self.qp.device.borrow_mut().retired);
        let mut completions = 0;
        for wr in self.held.drain(..retired) {
            completions += usize::from(wr.signaled);
            for completion in wr.gives_back {
                if let Completion::UnsignaledInv = completion {
                    let finished = &self.machine.finished_invs;
                    finished.set(finished.get() + 1);
                }
                each(completion);
            }
        }
        self.awaited -= completions;
        Polled::new(completions, None)
    }
}

pub struct Rq {
    qp: Rc<Qp>,
    machine: Rc<Machine>,
    capacity: usize,
    kept: VecDeque<Packet>,
    spares: usize,
}

impl Rq {
    pub fn new(qp: Rc<Qp>, machine: Rc<Machine>, capacity: usize) -> Self {
        Self {
            qp,
            machine,
            capacity,
            kept: VecDeque::new(),
            spares: 0,
        }
    }
}

impl RecvQueue for Rq {
    type Frame = Packet;
    /// How many bytes have arrived.
    type Partial = usize;
    type Error = Infallible;

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn posted(&self) -> usize {
        self.qp.device.borrow().posted()
    }

    fn poll(&mut self, take: impl FnMut(&mut Packet) -> bool) -> Polled<Infallible> {
        assert!(self.kept.is_empty());
        let mut device = self.qp.device.borrow_mut();
        let budget = self.machine.poll_budget.get().min(BATCH);
        let completions = device.received.len().min(budget);
        self.kept.extend(device.received.drain(..completions));
        drop(device);
        for packet in &mut self.kept {
            packet.finds_no_memory = self.machine.is_starved.get();
        }
        if completions != 0 {
            self.qp.has_received.set(true);
        }
        self.spares += completions;
        self.retry(take);
        Polled::new(completions, None)
    }

    fn idle_buffers(&self) -> usize {
        if self.machine.is_old_release.get() {
            6
        } else {
            IDLE_BUFFERS
        }
    }

    fn keeps_frames(&self) -> bool {
        !self.kept.is_empty()
    }

    fn retry(&mut self, mut take: impl FnMut(&mut Packet) -> bool) {
        for packet in &mut self.kept {
            packet.finds_no_memory &= self.machine.is_starved.get();
        }
        while self.kept.front_mut().is_some_and(&mut take) {
            self.kept.pop_front();
        }
    }

    fn schedule_poller(&self) {
        self.qp.device.borrow_mut().schedule_recv_poller();
    }

    fn post(&mut self, count: usize, _: usize) -> Posted<Infallible> {
        let posted = self.posted();
        let old_release = self.machine.old_release.get();
        let is_left_out = old_release.is_some_and(|old| !old.refills(posted, posted + count));
        let ran_out = self.machine.is_starved.get() && count != 0;
        let buffers = if ran_out || is_left_out { 0 } else { count };
        assert!(posted + buffers <= self.capacity);
        self.qp.device.borrow_mut().empty_buffers += buffers;
        self.spares = 0;
        Posted {
            buffers: Ok(buffers),
            chunks: 0,
            ran_out,
        }
    }

    fn spares(&self) -> usize {
        self.spares
    }

    fn trim_spares(&mut self, count: usize) {
        self.spares = self.spares.min(count);
    }

    fn head(frame: &Packet) -> &[u8] {
        &frame.header
    }

    fn data_len(frame: &Packet) -> usize {
        frame.data_len
    }

    fn read_record(frame: &Packet, offset: usize) -> Option<[u8; RECORD_LEN]> {
        frame.data[offset..offset + RECORD_LEN].try_into().ok()
    }

    fn gather(partial: &mut usize, frame: &mut Packet) -> Result<(), RecvError> {
        if take(&mut frame.finds_no_memory) {
            return Err(RecvError::NoMemory);
        }
        *partial += frame.data_len;
        Ok(())
    }

    fn memory(partial: &usize) -> usize {
        *partial
    }
}
