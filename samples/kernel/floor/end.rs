// SPDX-License-Identifier: GPL-2.0

//! One end of the floor's connection: it keeps its send queue full and its buffers posted.

use kernel::prelude::*;
use kernel::sync::{new_condvar, Arc, CondVar, CondVarTimeoutResult};
use kernel::time::{msecs_to_jiffies, Msecs};
use kernel_ext::bytes::{Bytes, CHUNK};
use kernel_ext::job::Context;
use kernel_ext::{lock::BhLock, memory::Cursor, new_bh_lock};
use rdma_ulp::cm::PrivateData;
use rdma_ulp::{
    Body, Config, ConnectionInfo, Device, Next, Protocol, Queues, RecvBuffer, RecvLayout, RecvPool,
};
use rdma_ulp::{RecvQueue, SendFlags, SendQueue, Stopped, WorkerHandle, BATCH, HEAD_CAPACITY};

const WINDOW: usize = 64;
const TIMEOUT_MS: Msecs = 20_000;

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

    fn layout(self) -> RecvLayout {
        let head_len = self.frame_len.min(CHUNK);
        RecvLayout::new(head_len, self.frame_len - head_len)
    }
}

struct Run {
    send: SendQueue<Bytes, ()>,
    recv: RecvQueue,
    shape: Shape,
    bodies: KVec<Bytes>,
    pool: RecvPool,
    frames_to_send: u64,
    frames_to_receive: u64,
    answers_to_give: u64,
    failed: bool,
}

impl Run {
    fn new(shape: Shape, queues: Queues<End>) -> Result<Self> {
        let Queues { send, mut recv } = queues;
        while recv.held() < recv.capacity() {
            recv.push(shape.layout().build(recv.device(), GFP_KERNEL)?)?;
        }
        recv.post()?;
        let mut bodies = KVec::new();
        if let Some(len @ 1..) = shape.frame_len.checked_sub(HEAD_CAPACITY) {
            let zeroes = KVVec::from_elem(0, len, GFP_KERNEL)?;
            for _ in 0..WINDOW {
                let mut body = Bytes::default();
                body.append(&zeroes, GFP_KERNEL)?;
                bodies.push(body, GFP_KERNEL)?;
            }
        }
        Ok(Self {
            send,
            recv,
            shape,
            bodies,
            pool: RecvPool::new(shape.layout(), 2 * BATCH)?,
            frames_to_send: 0,
            frames_to_receive: 0,
            answers_to_give: 0,
            failed: false,
        })
    }

    fn pump(&mut self) {
        let head = [0; HEAD_CAPACITY];
        let head = head.get(..self.shape.frame_len).unwrap_or(&head);
        while self.frames_to_send != 0 {
            let Some(permit) = self.send.room() else {
                break;
            };
            let body = self.bodies.pop().map(|memory| Body {
                len: memory.len(),
                start: Cursor::default(),
                memory,
            });
            permit.send(head, body, SendFlags::default(), None);
            self.frames_to_send -= 1;
        }
        self.failed |= self.send.post().is_err();
    }

    fn receive(&mut self) -> Next {
        let polled = self.recv.poll(|frame| {
            self.failed |= frame.head().len() + frame.data_len() != self.shape.frame_len;
            self.pool.put(frame.into_buffer());
            self.frames_to_receive = self.frames_to_receive.saturating_sub(1);
            if self.frames_to_receive % self.shape.frames == 0 && self.answers_to_give != 0 {
                self.answers_to_give -= 1;
                self.frames_to_send += self.shape.frames;
            }
        });
        let used = self.pool.spare();
        if used >= BATCH {
            self.failed |= self.pool.push_onto(&mut self.recv, used).is_err();
        }
        self.failed |= self.recv.post().is_err();
        polled.next()
    }

    fn is_over(&self) -> bool {
        self.failed || self.frames_to_receive == 0
    }
}

struct State {
    run: Option<Run>,
    /// `None` until the connection is established or has ended.
    outcome: Option<Result>,
}

#[pin_data]
struct Shared {
    shape: Shape,
    worker: WorkerHandle,
    #[pin]
    state: BhLock<State>,
    #[pin]
    changed: CondVar,
}

#[derive(Clone)]
pub(crate) struct End(Arc<Shared>);

impl End {
    pub(crate) fn new(shape: Shape, worker: WorkerHandle) -> Result<Self> {
        let state = State {
            run: None,
            outcome: None,
        };
        let shared = pin_init!(Shared {
            shape,
            worker,
            state <- new_bh_lock!(state, c"rdma_floor::End"),
            changed <- new_condvar!(),
        });
        Arc::pin_init(shared, GFP_KERNEL).map(Self)
    }

    pub(crate) fn wait_established(&self) -> Result {
        let mut state = self.0.state.lock();
        loop {
            if let Some(outcome) = state.outcome {
                return outcome;
            }
            if self.0.changed.wait_interruptible(&mut state) {
                return Err(EINTR);
            }
        }
    }

    /// Sends `at_once` messages, and one more after each of the first `answers` of `expected`.
    pub(crate) fn begin(&self, at_once: u64, answers: u64, expected: u64) -> Result {
        let mut state = self.0.state.lock();
        let run = state.run.as_mut().ok_or(ECONNRESET)?;
        run.frames_to_send = at_once * run.shape.frames;
        run.frames_to_receive = expected * run.shape.frames;
        run.answers_to_give = answers;
        run.pump();
        Ok(())
    }

    /// Waits for the expected messages, for as long as they keep coming.
    pub(crate) fn wait(&self) -> Result {
        let mut state = self.0.state.lock();
        let mut at_last_timeout = None;
        loop {
            let left = match &state.run {
                Some(run) if !run.failed => run.frames_to_receive,
                _ => return Err(EIO),
            };
            if left == 0 {
                return Ok(());
            }
            let jiffies = msecs_to_jiffies(TIMEOUT_MS);
            match self
                .0
                .changed
                .wait_interruptible_timeout(&mut state, jiffies)
            {
                CondVarTimeoutResult::Signal { .. } => return Err(EINTR),
                CondVarTimeoutResult::Timeout if at_last_timeout == Some(left) => {
                    return Err(ETIMEDOUT)
                }
                CondVarTimeoutResult::Timeout => at_last_timeout = Some(left),
                CondVarTimeoutResult::Woken { .. } => {}
            }
        }
    }

    /// No WR owns anything that is wanted back, so the queues are merely dropped.
    pub(crate) fn stopped(&self, stopped: Stopped) {
        let mut state = self.0.state.lock();
        state.run = None;
        state.outcome = Some(Err(stopped.reason.map_or(ESHUTDOWN, Error::from)));
        self.0.changed.notify_all();
    }

    fn poll(&self, poll: impl FnOnce(&mut Run) -> Next) -> Next {
        let mut state = self.0.state.lock();
        let Some(run) = &mut state.run else {
            return Next::Stop;
        };
        let next = poll(run);
        run.failed |= next == Next::Stop;
        run.pump();
        if run.is_over() {
            self.0.changed.notify_all();
        }
        next
    }
}

impl Protocol for End {
    type Memory = Bytes;
    type Tag = ();
    type State = ();

    fn wake(&self) {
        self.0.worker.wake();
    }

    fn config(&self, (): &mut (), _: &Device) -> Config {
        let shape = self.0.shape;
        let mut config = Config::default();
        config.max_send_wr = WINDOW;
        config.max_recv_wr = 2 * WINDOW;
        config.max_send_sge = 1 + shape.frame_len.div_ceil(CHUNK);
        config.recv_data_len = shape.layout().data_len();
        config.context = Context::Softirq;
        config
    }

    fn prepare(&self, (): &mut (), queues: Queues<Self>, _: Option<&[u8]>) -> Result<PrivateData> {
        let run = Run::new(self.0.shape, queues)?;
        self.0.state.lock().run = Some(run);
        Ok(PrivateData::EMPTY)
    }

    fn established(&self, (): &mut (), _: &ConnectionInfo) {
        self.0.state.lock().outcome = Some(Ok(()));
        self.0.changed.notify_all();
    }

    fn poll_send(&self) -> Next {
        self.poll(|Run { send, bodies, .. }| {
            let polled = send.poll(|done| {
                if let Some(body) = done.memory {
                    let _ = bodies.push_within_capacity(body);
                }
            });
            polled.next()
        })
    }

    fn poll_recv(&self) -> Next {
        self.poll(Run::receive)
    }

    fn discard(&self, (): &mut ()) {
        self.0.state.lock().run = None;
    }
}
