// SPDX-License-Identifier: GPL-2.0

//! A reliable QP in memory. It panics where a device would fail, or corrupt memory.

use crate::socket::{SimSocket, STREAM};
use portable::poll::Polled;
use sdp_proto::credits::{MAX_BUFS, MIN_OPEN_BUFS};
use sdp_proto::frame::{SrcAvail, BSDH_LEN};
use sdp_proto::io::{
    Completion, FrameHandler, Io, Purpose, RecvQueue, SendPermit, SendQueue, Tag, MAX_COPIED_FRAME,
};
use sdp_proto::reason::{Cause, Reason};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

/// The completions that one poll takes.
const BATCH: usize = 4;
const MID_DATA: u8 = 0xff;

pub enum Sim {}

impl Io for Sim {
    type Socket = SimSocket;
    type SendQueue = Queue;
    type RecvQueue = Queue;
}

pub struct Mr {
    pub rkey: u32,
}

/// A SEND: the bytes that were copied, and those that were not.
pub struct Packet {
    head: Vec<u8>,
    body: &'static [u8],
}

impl Packet {
    /// Its payload's length, if it is a Data message.
    fn data_len(&self) -> usize {
        if self.head[0] == MID_DATA {
            self.head.len() + self.body.len() - BSDH_LEN
        } else {
            0
        }
    }
}

enum Opcode {
    Send(Packet),
    Probe,
    RdmaRead(SrcAvail),
    RegMr(u32),
    LocalInv,
}

struct Wr {
    completion: Completion<Mr, &'static [u8]>,
    signaled: bool,
}

#[derive(Default)]
pub struct Qp {
    pub max_send_wr: usize,
    pub max_payload: usize,
    pub is_open: bool,
    pub may_probe: bool,
    pub has_received: bool,
    pub has_failed: bool,
    pub has_refused_post: bool,
    pub signaled_wrs: usize,
    /// The `mid` of each message that it has sent.
    pub mids: Vec<u8>,

    /// The send WRs that have not been given back. The first `acknowledged` have finished.
    wrs: VecDeque<Wr>,
    acknowledged: usize,
    staged: Vec<Opcode>,
    /// The last of `wrs` but for the staged ones: the device has yet to carry them out.
    posted: VecDeque<Opcode>,
    valid_rkey: Option<u32>,

    /// The size of each posted receive buffer, and the frames that wait in the receive CQ.
    pub buffers: VecDeque<usize>,
    arrived: VecDeque<Packet>,
    /// The payload lengths of frames that have found no memory.
    unstored: VecDeque<usize>,
    pub buffer_size: u32,
    pub first_size: u32,
    /// Like release 0.1.0, it answers a request for smaller buffers with the present size.
    pub never_shrinks: bool,
    /// The budget for buffers and unread data, beyond the fewest buffers.
    pub receive_memory: usize,
    /// Allocations fail where the caller cannot sleep.
    pub lacks_memory: bool,
}

impl Qp {
    pub fn can_execute(&self) -> bool {
        !self.posted.is_empty()
    }

    /// Carries out the oldest posted WR.
    pub fn execute(&mut self, socket: &mut SimSocket, peer: &mut Qp) {
        match self.posted.pop_front().unwrap() {
            Opcode::Send(packet) => {
                let size = peer.buffers.pop_front().expect("a SEND found no buffer");
                assert!(
                    packet.head.len() + packet.body.len() <= size,
                    "a SEND is too long"
                );
                peer.arrived.push_back(packet);
            }
            Opcode::Probe => {}
            Opcode::RdmaRead(part) => {
                assert_eq!(peer.valid_rkey, Some(part.rkey), "a read of a dead rkey");
                assert_eq!(part.va as usize, socket.read, "a read is out of order");
                assert_eq!(socket.unread(), 0, "data has overtaken a read");
                socket.received += part.len as usize;
                socket.read = socket.received;
            }
            Opcode::RegMr(rkey) => assert_eq!(self.valid_rkey.replace(rkey), None),
            Opcode::LocalInv => assert!(self.valid_rkey.take().is_some()),
        }
    }

    pub fn can_acknowledge(&self) -> bool {
        self.acknowledged + self.posted.len() + self.staged.len() < self.wrs.len()
    }

    /// The peer's device acknowledges one WR.
    pub fn acknowledge(&mut self) {
        self.acknowledged += 1;
    }

    /// How many WRs the next send completion gives back.
    fn next_completion(&self) -> Option<usize> {
        let mut finished = self.wrs.iter().take(self.acknowledged);
        finished.position(|wr| wr.signaled).map(|index| index + 1)
    }

    pub fn has_send_completion(&self) -> bool {
        self.next_completion().is_some()
    }

    pub fn has_recv_completion(&self) -> bool {
        !self.arrived.is_empty()
    }

    pub fn has_valid_rkey(&self) -> bool {
        self.valid_rkey.is_some()
    }

    /// The bytes of Data that have not reached the peer's device.
    pub fn data_in_transit(&self) -> usize {
        let data_len = |opcode: &Opcode| match opcode {
            Opcode::Send(packet) => packet.data_len(),
            _ => 0,
        };
        self.posted.iter().map(data_len).sum()
    }

    /// The bytes of Data in the receive CQ.
    pub fn data_unpolled(&self) -> usize {
        self.arrived.iter().map(Packet::data_len).sum()
    }

    /// Completes a probe that nobody has posted.
    pub fn forge_completion(&mut self) {
        let completion = Completion {
            memory: 0,
            payload: None,
            tag: Some(Tag::Probe),
            mr: None,
        };
        self.wrs.push_front(Wr {
            completion,
            signaled: true,
        });
        self.acknowledged += 1;
    }

    fn stage(&mut self, opcode: Opcode, completion: Completion<Mr, &'static [u8]>, signaled: bool) {
        let needs_answer = matches!(
            completion.tag,
            Some(Tag::Probe | Tag::DisConn | Tag::AbortConn)
        );
        assert!(self.may_probe || !needs_answer, "a probe is too early");
        if let Opcode::Send(packet) = &opcode {
            self.mids.push(packet.head[0]);
        }
        // Like the layer's, a queue that fills up asks for a completion by itself.
        let signaled =
            signaled || completion.tag.is_some() || self.wrs.len() + 1 == self.max_send_wr;
        self.signaled_wrs += usize::from(signaled);
        self.wrs.push_back(Wr {
            completion,
            signaled,
        });
        self.staged.push(opcode);
    }

    fn store(&mut self, socket: &mut SimSocket) {
        if !self.lacks_memory && !self.unstored.is_empty() {
            socket.received += self.unstored.drain(..).sum::<usize>();
            socket.is_reader_awake = true;
        }
    }

    fn polled(&self, completions: usize) -> Polled<Reason> {
        let has_more = completions == BATCH;
        // A flush comes behind all that had completed, but a refused post is known at once.
        let is_known = self.has_refused_post || (self.has_failed && !has_more);
        Polled {
            completions,
            has_more,
            failure: is_known.then(|| Cause::QueueError.into()),
        }
    }
}

/// The engine's handle to either queue of a QP.
pub struct Queue(pub Rc<RefCell<Qp>>);

pub struct Permit<'a>(&'a RefCell<Qp>);

impl Permit<'_> {
    fn stage_tagged(self, opcode: Opcode, tag: Tag, mr: Option<Mr>) {
        let completion = Completion {
            memory: 0,
            payload: None,
            tag: Some(tag),
            mr,
        };
        self.0.borrow_mut().stage(opcode, completion, true);
    }
}

impl SendPermit for Permit<'_> {
    type Payload = &'static [u8];
    type Mr = Mr;
    type Read = SrcAvail;

    fn send_copy(self, head: &[u8], payload: &[u8], signaled: bool, tag: Option<Tag>) {
        let head = [head, payload].concat();
        assert!(head.len() <= MAX_COPIED_FRAME);
        let completion = Completion {
            memory: 0,
            payload: None,
            tag,
            mr: None,
        };
        self.0.borrow_mut().stage(
            Opcode::Send(Packet { head, body: &[] }),
            completion,
            signaled,
        );
    }

    fn send(self, head: &[u8], body: &'static [u8], signaled: bool) {
        let packet = Packet {
            head: head.to_vec(),
            body,
        };
        let completion = Completion {
            memory: body.len(),
            payload: None,
            tag: None,
            mr: None,
        };
        self.0
            .borrow_mut()
            .stage(Opcode::Send(packet), completion, signaled);
    }

    fn probe(self) {
        self.stage_tagged(Opcode::Probe, Tag::Probe, None);
    }

    fn rdma_read(self, read: SrcAvail) {
        self.stage_tagged(Opcode::RdmaRead(read), Tag::RdmaRead, None);
    }

    fn reg_mr(self, mr: Mr) {
        self.stage_tagged(Opcode::RegMr(mr.rkey), Tag::Mr, Some(mr));
    }

    fn local_inv(self, mr: Mr) {
        self.stage_tagged(Opcode::LocalInv, Tag::Mr, Some(mr));
    }
}

impl SendQueue for Queue {
    type Payload = &'static [u8];
    type Mr = Mr;
    type Read = SrcAvail;
    type Permit<'a> = Permit<'a>;

    fn permit(&mut self) -> Option<Permit<'_>> {
        let qp = self.0.borrow();
        let has_room = qp.is_open && !qp.has_failed && qp.wrs.len() < qp.max_send_wr;
        has_room.then_some(Permit(&self.0))
    }

    fn post(&mut self) -> Result<bool, Reason> {
        let qp = &mut *self.0.borrow_mut();
        let has_staged = !qp.staged.is_empty();
        qp.posted.extend(qp.staged.drain(..));
        Ok(has_staged)
    }

    fn poll(&mut self, mut each: impl FnMut(Completion<Mr, &'static [u8]>)) -> Polled<Reason> {
        let qp = &mut *self.0.borrow_mut();
        let mut completions = 0;
        while let (Some(count), 0..BATCH) = (qp.next_completion(), completions) {
            for wr in qp.wrs.drain(..count) {
                each(wr.completion);
            }
            qp.acknowledged -= count;
            completions += 1;
        }
        qp.polled(completions)
    }

    fn awaits_completion(&self) -> bool {
        self.0.borrow().wrs.iter().any(|wr| wr.signaled)
    }

    fn has_unsignaled(&self) -> bool {
        self.0.borrow().wrs.back().is_some_and(|wr| !wr.signaled)
    }

    fn is_open(&self) -> bool {
        self.0.borrow().is_open
    }

    fn may_probe(&self) -> bool {
        self.0.borrow().may_probe
    }

    fn max_payload(&self) -> usize {
        self.0.borrow().max_payload
    }
}

impl RecvQueue for Queue {
    type Socket = SimSocket;

    fn posted(&self) -> usize {
        let qp = self.0.borrow();
        qp.buffers.len() + qp.arrived.len()
    }

    fn unstored(&self) -> usize {
        self.0.borrow().unstored.len()
    }

    fn reserve(&self, socket: &mut SimSocket, count: usize, purpose: Purpose) -> bool {
        purpose == Purpose::Progress || count <= self.affordable(socket)
    }

    fn affordable(&self, socket: &SimSocket) -> usize {
        let qp = self.0.borrow();
        let size = qp.buffer_size as usize;
        let memory = (qp.receive_memory + MIN_OPEN_BUFS * size).saturating_sub(socket.unread());
        (memory / size).saturating_sub(qp.unstored.len())
    }

    fn post(&mut self, _: &SimSocket, count: usize) -> Result<bool, Reason> {
        assert!(count <= MAX_BUFS);
        let missing = count.saturating_sub(self.posted());
        let qp = &mut *self.0.borrow_mut();
        if qp.lacks_memory {
            return Ok(missing == 0);
        }
        qp.buffers.extend(vec![qp.buffer_size as usize; missing]);
        Ok(true)
    }

    fn lives_on_reserve(&self) -> bool {
        false
    }

    fn poll(&mut self, socket: &mut SimSocket, handler: &mut impl FrameHandler) -> Polled<Reason> {
        let qp = &mut *self.0.borrow_mut();
        let completions = qp.arrived.len().min(BATCH);
        for Packet { head, body } in qp.arrived.drain(..completions) {
            let (bsdh, rest) = head.split_at(BSDH_LEN);
            let after = if rest.is_empty() { body } else { rest };
            let copy_body = |to: &mut [u8]| to.copy_from_slice(&after[..to.len()]);
            let resize = |asked: u32, present| {
                let least = if qp.never_shrinks {
                    present
                } else {
                    qp.first_size
                };
                qp.buffer_size = asked.min((BSDH_LEN + qp.max_payload) as u32).max(least);
                qp.buffer_size
            };
            let Some(frame) = handler.handle(bsdh, rest.len() + body.len(), copy_body, resize)
            else {
                continue;
            };
            if frame.payload != 0 {
                let payload = if body.is_empty() {
                    &rest[rest.len() - frame.payload..]
                } else {
                    body
                };
                let offset = socket.received + qp.unstored.iter().sum::<usize>();
                assert!(*payload == STREAM[offset..][..frame.payload], "wrong data");
                qp.unstored.push_back(frame.payload);
            }
        }
        qp.store(socket);
        if completions != 0 && !qp.has_received {
            // The layer opens the send queue, and has the connection stepped.
            qp.has_received = true;
            qp.is_open = true;
            qp.may_probe = true;
            socket.is_worker_awake = true;
        }
        qp.polled(completions)
    }

    fn store_unstored(&mut self, socket: &mut SimSocket) {
        self.0.borrow_mut().store(socket);
    }

    fn discard(&mut self) -> Polled<Reason> {
        let qp = &mut *self.0.borrow_mut();
        let completions = qp.arrived.len().min(BATCH);
        qp.arrived.drain(..completions);
        qp.polled(completions)
    }

    fn trim(&mut self, _: &SimSocket, _has_older: bool) -> usize {
        0
    }
}
