// SPDX-License-Identifier: GPL-2.0

//! The queues of a [`Link`](super::Link), and its wire format.
//!
//! The private data of the request and of the reply is [`MAGIC`]. Each SEND starts with one byte:
//!
//! | Byte | Meaning |
//! |---|---|
//! | 0 | A message follows. It costs one credit, and each end starts with [`WINDOW`] |
//! | 1 | [`GRANT`] more credits, since so many messages have been read |
//! | 2 | Nothing. It is the first SEND that an iWARP peer waits for |
//!
//! Credits are needed because iWARP ends a connection when a SEND finds no receive buffer.

use crate::chunk_pool::ChunkList;
use crate::device::Device;
use crate::recv::RecvQueue;
use crate::recv_buffer::RecvBuffer;
use crate::recv_pool::{RecvLayout, RecvPool};
use crate::send::{Body, SendCompletion, SendFlags, SendPermit, SendQueue};
use kernel::prelude::*;
use kernel_ext::bytes::{Bytes, CHUNK};
use kernel_ext::memory::Cursor;
use portable::poll::Next;

/// The longest message.
pub const MAX_MESSAGE: usize = CHUNK;

pub(super) const MAGIC: &[u8] = b"ulplink1";
const WINDOW: usize = 16;
const GRANT: usize = WINDOW / 2;
/// Beside the messages, two grants and the first SEND can be on their way at once.
pub(super) const RECV_BUFFERS: usize = WINDOW + 3;

const MESSAGE: u8 = 0;
const CREDIT: u8 = 1;
const HELLO: u8 = 2;

/// Which call waits for a WR. A call that has timed out leaves its WR behind.
pub(super) type WrId = u64;
pub(super) type Completion = SendCompletion<Bytes, WrId>;

/// Messages that have arrived and have not been read. They owe nothing to the device.
pub(super) struct Inbox(KVec<ChunkList>);

impl Inbox {
    pub(super) fn new() -> Result<Self> {
        Ok(Self(KVec::with_capacity(WINDOW, GFP_KERNEL)?))
    }

    fn push(&mut self, message: ChunkList) -> Result {
        self.0.push_within_capacity(message).map_err(|_| EPROTO)
    }

    pub(super) fn pop(&mut self) -> Option<ChunkList> {
        self.0.remove(0).ok()
    }
}

pub(super) struct Channel {
    send: SendQueue<Bytes, WrId>,
    recv: RecvQueue,
    pool: RecvPool,
    credits: usize,
    /// Messages that have arrived and have not been read. Their buffers are not posted again yet.
    unread: usize,
    /// Messages that have been read, and for which no credit has been granted.
    ungranted: usize,
    owes_hello: bool,
}

impl Channel {
    pub(super) fn new(send: SendQueue<Bytes, WrId>, recv: RecvQueue) -> Result<Self> {
        Ok(Self {
            send,
            recv,
            pool: RecvPool::new(RecvLayout::new(1, MAX_MESSAGE), RECV_BUFFERS)?,
            credits: WINDOW,
            unread: 0,
            ungranted: 0,
            owes_hello: false,
        })
    }

    pub(super) fn into_queues(self) -> (SendQueue<Bytes, WrId>, RecvQueue) {
        (self.send, self.recv)
    }

    pub(super) fn device(&self) -> &Device {
        self.recv.device()
    }

    pub(super) fn owe_hello(&mut self) {
        self.owes_hello = true;
    }

    pub(super) fn message_read(&mut self) {
        self.unread -= 1;
        self.ungranted += 1;
    }

    pub(super) fn missing_buffers(&self) -> (usize, RecvLayout) {
        let missing = RECV_BUFFERS - self.unread - self.recv.held();
        (missing, self.pool.layout())
    }

    pub(super) fn add_buffer(&mut self, buffer: RecvBuffer) {
        self.pool.put(buffer);
    }

    /// Posts the receive buffers that are missing, and then the SENDs of its own that are due.
    /// Returns whether memory sufficed.
    pub(super) fn pump(&mut self) -> bool {
        let (missing, _) = self.missing_buffers();
        let is_full = self.pool.push_onto(&mut self.recv, missing).is_ok();
        // The connection hears of a failed post by itself.
        let _ = self.recv.post();
        while self.owes_hello || (is_full && self.ungranted >= GRANT) {
            let Some(permit) = self.send.room() else {
                break;
            };
            if self.owes_hello {
                permit.send(&[HELLO], None, SendFlags::default(), None);
                self.owes_hello = false;
            } else {
                permit.send(&[CREDIT], None, SendFlags::default(), None);
                self.ungranted -= GRANT;
            }
        }
        let _ = self.send.post();
        is_full
    }

    /// Stages the message if it can go now, and otherwise leaves it.
    pub(super) fn try_send(&mut self, message: &mut Bytes) -> bool {
        // Each message brings the peer's next grant nearer, and that will need a buffer.
        if self.credits == 0 || self.missing_buffers().0 != 0 {
            return false;
        }
        let Some(permit) = self.send.room() else {
            return false;
        };
        let body = Body {
            len: message.len(),
            start: Cursor::default(),
            memory: core::mem::take(message),
        };
        permit.send(&[MESSAGE], Some(body), SendFlags::default(), None);
        self.credits -= 1;
        true
    }

    /// Room for a WR of any kind, once the peer is ready for any.
    pub(super) fn permit(&mut self) -> Option<SendPermit<'_, Bytes, WrId>> {
        if !self.send.may_probe() {
            return None;
        }
        self.send.room()
    }

    pub(super) fn poll_send(&mut self, done: impl FnMut(Completion)) -> Next {
        self.send.poll(done).next()
    }

    /// Takes one batch into `inbox`. It fails if the peer has broken the format, or if a message must
    /// be copied and there is no memory.
    pub(super) fn poll_recv(&mut self, inbox: &mut Inbox) -> Result<Next> {
        let mut outcome = Ok(());
        let polled = self.recv.poll(|mut received| {
            match received.head() {
                [MESSAGE] if outcome.is_ok() && self.unread + self.ungranted < WINDOW => {
                    let mut message = ChunkList::default();
                    let taken = received.take_data(&mut message, GFP_ATOMIC);
                    outcome = taken.and_then(|()| inbox.push(message));
                    self.unread += 1;
                }
                [CREDIT] if self.credits + GRANT <= WINDOW => self.credits += GRANT,
                [HELLO] => {}
                _ => outcome = outcome.and(Err(EPROTO)),
            }
            self.pool.put(received.into_buffer());
        });
        outcome.map(|()| polled.next())
    }
}
