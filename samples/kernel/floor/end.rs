// SPDX-License-Identifier: GPL-2.0

//! One end of the floor's connection: it keeps its send queue full and its buffers posted.

use crate::handshake::PATIENCE;
use kernel::prelude::*;
use kernel::sync::{new_condvar, Arc, CondVar, CondVarTimeoutResult};
use kernel::time::msecs_to_jiffies;
use kernel_ext::bytes::{Bytes, CHUNK};
use kernel_ext::job::Context;
use kernel_ext::{lock::BhLock, memory::Cursor, new_bh_lock};
use rdma_ulp::cm::Endpoint;
use rdma_ulp::{Body, Config, Next, Poll, QueuePair, RecvBuffer, RecvQueue, SendFlags, SendQueue};
use rdma_ulp::{BATCH, HEAD_CAPACITY};

const WINDOW: usize = 64;

/// How a message is cut into frames.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    frame_len: usize,
    frames: u64,
}

impl Shape {
    pub(crate) fn of(size: usize) -> Result<Self> {
        let frame_len = size.min(RecvBuffer::MAX_DATA);
        match size.checked_rem(frame_len) {
            Some(0) => Ok(Self {
                frame_len,
                frames: (size / frame_len) as u64,
            }),
            _ => Err(EINVAL),
        }
    }
}

struct State {
    send: SendQueue<Bytes, ()>,
    recv: RecvQueue,
    shape: Shape,
    bodies: KVec<Bytes>,
    used: KVec<RecvBuffer>,
    frames_to_send: u64,
    frames_to_receive: u64,
    answers_to_give: u64,
    failed: bool,
}

impl State {
    fn pump(&mut self) {
        let (head, len) = ([0; HEAD_CAPACITY], self.shape.frame_len);
        let head = head.get(..len).unwrap_or(&head);
        while let Some(room) = self.send.room().filter(|_| self.frames_to_send != 0) {
            let body = self.bodies.pop().map(|memory| Body {
                len: memory.len(),
                start: Cursor::default(),
                memory,
            });
            room.send(head, body, SendFlags::default(), None);
            self.frames_to_send -= 1;
        }
        self.failed |= self.send.post().is_err();
    }

    fn receive(&mut self) -> Next {
        let polled = self.recv.poll(|frame| {
            self.failed |= frame.head().len() + frame.data_len() != self.shape.frame_len;
            self.failed |= self.used.push_within_capacity(frame.into_buffer()).is_err();
            self.frames_to_receive = self.frames_to_receive.saturating_sub(1);
            if self.frames_to_receive % self.shape.frames == 0 && self.answers_to_give != 0 {
                self.answers_to_give -= 1;
                self.frames_to_send += self.shape.frames;
            }
        });
        if self.used.len() >= BATCH {
            while let Some(buffer) = self.used.pop() {
                self.failed |= self.recv.push(buffer).is_err();
            }
        }
        self.failed |= self.recv.post().is_err();
        polled.next()
    }

    fn is_over(&self) -> bool {
        self.failed || self.frames_to_receive == 0
    }
}

#[pin_data]
struct Shared {
    #[pin]
    state: BhLock<State>,
    #[pin]
    over: CondVar,
}

#[derive(Clone)]
pub(crate) struct End(Arc<Shared>);

impl End {
    pub(crate) fn new(endpoint: &Endpoint, shape: Shape) -> Result<(QueuePair, Self)> {
        let head_len = shape.frame_len.min(CHUNK);
        let mut config = Config::default();
        (config.max_send_wr, config.max_recv_wr) = (WINDOW, 2 * WINDOW);
        config.max_send_sge = 1 + shape.frame_len.div_ceil(CHUNK);
        config.recv_data_len = shape.frame_len - head_len;
        config.context = Context::Softirq;
        let (mut queue_pair, send, mut recv) = endpoint.queue_pair(&config)?;
        while recv.held() < recv.capacity() {
            recv.push(RecvBuffer::new(
                recv.device(),
                head_len,
                config.recv_data_len,
                GFP_KERNEL,
            )?)?;
        }
        recv.post().map_err(|_| EIO)?;
        let mut bodies = KVec::new();
        if let Some(len @ 1..) = shape.frame_len.checked_sub(HEAD_CAPACITY) {
            let zeroes = KVVec::from_elem(0, len, GFP_KERNEL)?;
            for _ in 0..WINDOW {
                let mut body = Bytes::default();
                body.append(&zeroes, GFP_KERNEL)?;
                bodies.push(body, GFP_KERNEL)?;
            }
        }
        let state = State {
            send,
            recv,
            shape,
            bodies,
            used: KVec::with_capacity(2 * BATCH, GFP_KERNEL)?,
            frames_to_send: 0,
            frames_to_receive: 0,
            answers_to_give: 0,
            failed: false,
        };
        let shared = pin_init!(Shared {
            state <- new_bh_lock!(state, c"sample::End"),
            over <- new_condvar!(),
        });
        let end = Self(Arc::pin_init(shared, GFP_KERNEL)?);
        queue_pair.start(end.clone())?;
        Ok((queue_pair, end))
    }

    /// Sends `at_once` messages, and one more after each of the first `answers` of `expected`.
    pub(crate) fn begin(&self, at_once: u64, answers: u64, expected: u64) {
        let mut state = self.0.state.lock();
        state.frames_to_send = at_once * state.shape.frames;
        state.frames_to_receive = expected * state.shape.frames;
        state.answers_to_give = answers;
        state.pump();
    }

    /// Waits for the expected messages, for as long as they keep coming.
    pub(crate) fn wait(&self) -> Result {
        let mut state = self.0.state.lock();
        while !state.is_over() {
            let before = state.frames_to_receive;
            match self
                .0
                .over
                .wait_interruptible_timeout(&mut state, msecs_to_jiffies(PATIENCE))
            {
                CondVarTimeoutResult::Signal { .. } => return Err(EINTR),
                CondVarTimeoutResult::Timeout if state.frames_to_receive == before => {
                    return Err(ETIMEDOUT)
                }
                _ => {}
            }
        }
        (!state.failed).then_some(()).ok_or(EIO)
    }

    fn step(&self, poll: impl FnOnce(&mut State) -> Next) -> Next {
        let mut state = self.0.state.lock();
        let next = poll(&mut state);
        state.failed |= next == Next::Stop;
        state.pump();
        if state.is_over() {
            self.0.over.notify_all();
        }
        next
    }
}

impl Poll for End {
    fn poll_send(&self) -> Next {
        self.step(|State { send, bodies, .. }| {
            send.poll(|done| drop(done.memory.map(|body| bodies.push_within_capacity(body))))
                .next()
        })
    }

    fn poll_recv(&self) -> Next {
        self.step(State::receive)
    }
}
