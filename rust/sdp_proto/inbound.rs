// SPDX-License-Identifier: GPL-2.0

//! Takes the receiving direction of a TCP connection over to RDMA, and back.
//!
//! A reader has one place to look at any time. So going over moves TCP's unread bytes to the
//! receive buffer, and coming back puts that buffer in front of TCP's queue.

use crate::engine::Engine;
use crate::io::Io;
use crate::link::Link;
use crate::stay::Stay;
use crate::switch_state::SwitchState;
use crate::ways::{Inbound, OFFSET_LEN};

/// TCP's receive queue at one moment.
#[derive(Clone, Copy, Debug)]
pub struct TcpQueue {
    /// The sequence number that follows the last byte that has arrived.
    pub end: u32,
    /// The bytes before that which have not been read.
    pub unread: usize,
    /// An urgent mark has yet to be passed.
    pub has_urgent: bool,
    /// The peer's FIN has arrived.
    pub has_fin: bool,
    /// The connection is over.
    pub is_closed: bool,
}

/// A TCP socket whose readers are kept waiting. Only what [`Receiver::lock`] calls may not sleep.
pub trait Receiver {
    /// The types of its engine.
    type Io: Io;

    /// Calls the engine, under its lock.
    fn lock<R>(
        &mut self,
        call: impl FnOnce(&mut Engine<Self::Io>, &mut <Self::Io as Io>::Socket) -> R,
    ) -> R;

    /// Looks at TCP's queue.
    fn queue(&mut self) -> TcpQueue;

    /// Fills `bytes` from TCP's queue, which has so many. Returns whether it could.
    fn read(&mut self, bytes: &mut [u8]) -> bool;

    /// The same, for bytes that are not wanted.
    fn discard(&mut self, len: usize) -> bool;

    /// Moves `len` bytes from TCP's queue to the receive buffer. Returns whether there was memory
    /// for all of them.
    fn pull(&mut self, len: usize) -> bool;

    /// Copies the receive buffer to the front of TCP's queue. Returns whether there was the memory.
    fn restore(&mut self) -> bool;

    /// Empties the receive buffer. It is called with the engine's lock held.
    fn clear(socket: &mut <Self::Io as Io>::Socket);

    /// Resets the TCP connection, since the peer has not come back as it must.
    fn reset(&mut self);
}

/// Why [`advance`] has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Nothing more can be done until TCP or the engine has news.
    Idle,
    /// Memory was short. Nothing announces that it is back.
    Starved,
}

/// Does all that the engine's state and TCP's queue allow.
pub fn advance<R: Receiver>(end: &mut R) -> Progress {
    loop {
        // In this order: by the time that the engine says "RDMA", older bytes have left the queue.
        let (inbound, switch_at) =
            end.lock(|engine, _| (engine.inbound(), engine.peer_switches_at()));
        let queue = end.queue();
        if queue.is_closed {
            return_to_tcp(end, Stay::Peer);
        }
        let has_moved_on = match inbound {
            Inbound::Tcp => switch_at.is_some_and(|sequence| go_over(end, queue, sequence)),
            Inbound::Pulling | Inbound::Rdma => {
                let has_returned = queue.unread != 0 || queue.has_fin || queue.is_closed;
                if has_returned {
                    return_to_tcp(end, Stay::Peer);
                }
                has_returned
            }
            Inbound::AwaitsRecord { .. } | Inbound::AwaitsOffset | Inbound::Duplicates(_) => {
                find_resumption(end, queue, inbound)
            }
            Inbound::Restoring => return restore(end),
        };
        if !has_moved_on {
            return Progress::Idle;
        }
    }
}

fn return_to_tcp(end: &mut impl Receiver, why: Stay) {
    end.lock(|engine, socket| engine.return_to_tcp(socket, why));
}

/// Answers a Switch at `sequence`, once TCP has come that far. Returns whether anything changed.
fn go_over(end: &mut impl Receiver, queue: TcpQueue, sequence: u32) -> bool {
    let beyond = queue.end.wrapping_sub(sequence) as i32;
    if beyond > 0 || queue.has_fin {
        return_to_tcp(end, Stay::Peer);
        return false;
    }
    if beyond < 0 {
        return false;
    }
    if queue.has_urgent {
        return_to_tcp(end, Stay::Urgent);
        return false;
    }
    let may_pull = end.lock(|engine, _| {
        let is_open = engine.peer_switches_at() == Some(sequence);
        if is_open {
            engine.ways_mut().inbound = match queue.unread {
                0 => Inbound::Rdma,
                _ => Inbound::Pulling,
            };
        }
        is_open
    });
    if may_pull && queue.unread != 0 && !end.pull(queue.unread) {
        return_to_tcp(end, Stay::Limit);
    }
    end.lock(|engine, socket| {
        if may_pull && engine.peer_switches_at() == Some(sequence) {
            engine.ways_mut().inbound = Inbound::Rdma;
            engine.change_switch(socket, SwitchState::answer_switch);
        }
    });
    may_pull
}

/// Takes the next part of what precedes the first new byte. Returns whether it has.
fn find_resumption(end: &mut impl Receiver, queue: TcpQueue, inbound: Inbound) -> bool {
    let needed = match inbound {
        Inbound::AwaitsOffset => OFFSET_LEN,
        _ => 1,
    };
    let is_cut_short = queue.unread < needed;
    if is_cut_short && !queue.is_closed && !queue.has_fin {
        return false;
    }
    if is_cut_short || take_part(end, queue.unread, inbound).is_none() {
        // What has come by RDMA stays readable, and TCP's error follows it.
        end.reset();
        let rest = end.queue().unread;
        end.discard(rest);
        end.lock(|engine, _| engine.ways_mut().dropped(rest, 0));
    }
    true
}

/// `None` if the peer has broken the protocol.
fn take_part(end: &mut impl Receiver, unread: usize, inbound: Inbound) -> Option<()> {
    let received = end.lock(|engine, _| engine.bytes_by_rdma().received);
    let mut is_record = false;
    let (len, left) = match inbound {
        Inbound::AwaitsRecord { first } => {
            let mut byte = [0];
            end.read(&mut byte).then_some(())?;
            is_record = byte == [!first];
            (is_record || byte == [first]).then_some((1, received.checked_sub(1)?))?
        }
        Inbound::Duplicates(left) => {
            let len = unread.min(left.try_into().unwrap_or(usize::MAX));
            end.discard(len)
                .then_some((len, left.checked_sub(len as u64)?))?
        }
        _ => {
            let mut offset = [0; OFFSET_LEN];
            end.read(&mut offset).then_some(())?;
            (
                OFFSET_LEN,
                received.checked_sub(u64::from_be_bytes(offset))?,
            )
        }
    };
    end.lock(|engine, _| {
        engine.ways_mut().dropped(len, left);
        if is_record {
            engine.ways_mut().inbound = Inbound::AwaitsOffset;
        }
    });
    Some(())
}

fn restore<R: Receiver>(end: &mut R) -> Progress {
    if end.lock(|engine, _| engine.link().is_some_and(Link::has_unstored)) {
        return Progress::Idle;
    }
    if !end.restore() {
        return Progress::Starved;
    }
    end.lock(|engine, socket| {
        R::clear(socket);
        engine.ways_mut().inbound = Inbound::Tcp;
    });
    Progress::Idle
}
