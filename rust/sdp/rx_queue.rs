// SPDX-License-Identifier: GPL-2.0

//! The layer's receive queue, as the engine sees it. It moves payload into the socket's receive
//! buffer, and buffers back to the queue.

use crate::budget::Direction;
use crate::reason;
use crate::rx_pool::{RxPool, FIRST_SIZE};
use crate::sock_state::SockState;
use kernel::prelude::*;
use kernel_ext::bytes::CHUNK;
use rdma_ulp::{Polled, Received, RecvBuffer, RecvLayout, RecvQueue};
use sdp_proto::credits::{FOR_CONTROL, MAX_BUFS, MIN_OPEN_BUFS};
use sdp_proto::frame::Message;
use sdp_proto::hello::Buffers;
use sdp_proto::io::{self, FrameHandler, Purpose, Socket};
use sdp_proto::reason::{Cause, Reason};
use sdp_proto::Counter;
use socket::{events, trace};

/// A frame, and how far its payload has been stored.
struct Unstored {
    frame: Received,
    offset: usize,
    urgent: Option<u8>,
    /// An earlier try may have taken some of its chunks.
    may_lack_chunks: bool,
}

/// The storing of one batch of frames.
struct Intake<'a> {
    sock: &'a mut SockState,
    pool: &'a mut RxPool,
    unstored: &'a mut KVec<Unstored>,
    /// What to wake the socket's readers with.
    events: u32,
    is_sigurg_due: bool,
}

impl<'a> Intake<'a> {
    #[inline]
    fn new(
        sock: &'a mut SockState,
        pool: &'a mut RxPool,
        unstored: &'a mut KVec<Unstored>,
    ) -> Self {
        Self {
            sock,
            pool,
            unstored,
            events: 0,
            is_sigurg_due: false,
        }
    }

    #[inline]
    fn take(&mut self, received: Received, handler: &mut impl FrameHandler) {
        let body = |body: &mut [u8]| {
            for (to, from) in body.iter_mut().zip(received.data_from(0)) {
                *to = *from;
            }
        };
        let resize = |asked, present| self.resize(asked, present);
        let Some(frame) = handler.handle(received.head(), received.data_len(), body, resize) else {
            return;
        };
        if frame.urgent_pending {
            self.is_sigurg_due |= self.sock.recv_buf.expect_urgent();
        }
        let urgent = match frame.message {
            Message::Data { urgent: true } => {
                received.data_from(frame.payload - 1).first().copied()
            }
            _ => None,
        };
        let mut data = Unstored {
            offset: received.data_len() - frame.payload,
            frame: received,
            urgent,
            may_lack_chunks: false,
        };
        let is_claimed = self.pool.claims(&data.frame);
        if frame.payload == 0 || (self.unstored.is_empty() && self.store(&mut data, is_claimed)) {
            self.pool.put(data.frame.into_buffer(), is_claimed);
        } else if self.unstored.push_within_capacity(data).is_err() {
            handler.abort(Cause::NoMemory.into());
        }
    }

    #[cold]
    fn resize(&mut self, asked: u32, present: u32) -> u32 {
        let limit = self.sock.options.receive_buffer;
        let size = self
            .pool
            .resize(asked, present, limit, &mut self.sock.memory);
        self.sock
            .count(Counter::Resizes, usize::from(size > present));
        self.sock
            .count(Counter::Shrinks, usize::from(size < present));
        size
    }

    /// Returns whether there was memory for all of it.
    #[inline]
    fn store(&mut self, data: &mut Unstored, must_copy: bool) -> bool {
        let recv_buf = &mut self.sock.recv_buf;
        self.events |= events::READABLE;
        if recv_buf
            .store(&mut data.frame, &mut data.offset, must_copy)
            .is_err()
        {
            data.may_lack_chunks |= !must_copy;
            return false;
        }
        if let Some(byte) = data.urgent {
            self.is_sigurg_due |= recv_buf.mark(byte, self.sock.options.urgent_inline);
            self.events |= events::URGENT;
            self.sock.count(Counter::RxUrgent, 1);
        }
        true
    }

    #[cold]
    fn retry_unstored(&mut self) {
        let mut frames = core::mem::take(self.unstored);
        while let Some(data) = frames.first_mut() {
            let is_claimed = !data.may_lack_chunks && self.pool.claims(&data.frame);
            if !self.store(data, is_claimed) {
                break;
            }
            if let Ok(data) = frames.remove(0) {
                self.pool.put(data.frame.into_buffer(), is_claimed);
            }
        }
        *self.unstored = frames;
    }

    #[inline]
    fn wake_readers(&self) {
        if self.is_sigurg_due {
            self.sock.waiters.signal_urgent();
        }
        if self.events != 0 {
            self.sock.waiters.wake(self.events);
        }
    }
}

pub(crate) struct RxQueue {
    queue: RecvQueue,
    pool: RxPool,
    /// Frames whose payload has found no memory yet, oldest first.
    unstored: KVec<Unstored>,
}

impl RxQueue {
    pub(crate) fn new(queue: RecvQueue) -> Result<Self> {
        Ok(Self {
            pool: RxPool::new(queue.device())?,
            unstored: KVec::with_capacity(MAX_BUFS, GFP_KERNEL)?,
            queue,
        })
    }

    /// Reserves the memory for a connection's first buffers. Returns how many it may post.
    pub(crate) fn reserve_first(&self, sock: &mut SockState) -> usize {
        let wanted = sock.fill().open_buffers(CHUNK).unwrap_or(MAX_BUFS);
        if io::RecvQueue::reserve(self, sock, wanted, Purpose::Speed) {
            wanted
        } else {
            // Every connection starts with the memory for these.
            MIN_OPEN_BUFS
        }
    }

    /// Posts the first `count` buffers. It sleeps.
    pub(crate) fn post_first(&mut self, count: usize) -> Result<Buffers> {
        for _ in 0..count {
            self.queue
                .push(self.layout().build(self.queue.device(), GFP_KERNEL)?)?;
        }
        let count = self.queue.post().map_err(|_| ENOMEM)? as u16;
        Ok(Buffers {
            count,
            size: FIRST_SIZE,
        })
    }

    pub(crate) fn into_inner(self) -> RecvQueue {
        self.queue
    }

    pub(crate) fn layout(&self) -> RecvLayout {
        self.pool.layout()
    }

    pub(crate) fn add_spare(&mut self, buffer: RecvBuffer) {
        self.pool.put(buffer, false);
    }

    /// The memory that receiving takes, with `posted` buffers posted and none spare.
    #[inline]
    fn memory_with(&self, sock: &SockState, posted: usize) -> usize {
        sock.recv_buf.memory() + self.pool.memory_for(posted + self.unstored.len())
    }
}

impl io::RecvQueue for RxQueue {
    type Socket = SockState;

    #[inline]
    fn posted(&self) -> usize {
        self.queue.held()
    }

    #[inline]
    fn unstored(&self) -> usize {
        self.unstored.len()
    }

    #[inline]
    fn reserve(&self, sock: &mut SockState, count: usize, purpose: Purpose) -> bool {
        let needed = self.memory_with(sock, count);
        sock.memory.reserve(Direction::Receive, needed, purpose)
    }

    fn affordable(&self, sock: &SockState) -> usize {
        let reserved = sock.memory.reserved(Direction::Receive);
        let memory = reserved.saturating_sub(sock.recv_buf.memory());
        self.pool
            .count_in(memory)
            .saturating_sub(self.unstored.len())
    }

    #[inline]
    fn post(&mut self, sock: &SockState, count: usize) -> Result<bool, Reason> {
        let Self { queue, pool, .. } = self;
        let before = queue.held();
        let has_all = (before..count).all(|_| pool.get().and_then(|new| queue.push(new)).is_ok());
        if count > before {
            let posted = queue.post().map_err(reason::of_status)?;
            trace::post(sock.label.id, false, posted);
        }
        let posted = queue.held();
        let in_use = posted + self.unstored.len();
        pool.limit_spares(|pool| {
            let used = sock.recv_buf.memory() + pool.memory_for(in_use);
            sock.memory
                .reserved(Direction::Receive)
                .saturating_sub(used)
        });
        // The buffers of the reserve come back, and are enough to keep data moving.
        Ok(has_all || (posted >= MIN_OPEN_BUFS && pool.lives_on_reserve()))
    }

    fn lives_on_reserve(&self) -> bool {
        self.pool.lives_on_reserve()
    }

    #[inline]
    fn poll(&mut self, sock: &mut SockState, handler: &mut impl FrameHandler) -> Polled<Reason> {
        let mut intake = Intake::new(sock, &mut self.pool, &mut self.unstored);
        if !intake.unstored.is_empty() {
            intake.retry_unstored();
        }
        let polled = self.queue.poll(|received| intake.take(received, handler));
        if polled.completions != 0 {
            trace::completions(intake.sock.label.id, false, polled.completions);
        }
        intake.wake_readers();
        polled.map_failure(reason::of_status)
    }

    fn store_unstored(&mut self, sock: &mut SockState) {
        let mut intake = Intake::new(sock, &mut self.pool, &mut self.unstored);
        intake.retry_unstored();
        intake.wake_readers();
    }

    fn discard(&mut self) -> Polled<Reason> {
        self.queue.poll(drop).map_failure(reason::of_status)
    }

    fn trim(&mut self, sock: &SockState, has_older: bool) -> usize {
        self.pool.trim(has_older);
        let posted = self.queue.held().max(FOR_CONTROL as usize);
        self.memory_with(sock, posted).max(self.pool.min_memory())
    }
}
