// SPDX-License-Identifier: GPL-2.0

//! What a [`Link`](super::Link)'s callers, pollers and worker share, under one lock.

use super::channel::{Channel, Completion, Inbox, WrId, MAGIC, MAX_MESSAGE, RECV_BUFFERS};
use crate::cm::PrivateData;
use crate::connection::{ConnectionInfo, Protocol, Queues, Stopped, WorkerHandle};
use crate::device::Device;
use crate::qp::Config;
use crate::reason::ErrorDetail;
use crate::recv_buffer::RecvBuffer;
use crate::recv_pool::RecvLayout;
use crate::send::SendPermit;
use crate::wc::WcStatus;
use kernel::prelude::*;
use kernel::sync::{new_condvar, Arc, CondVar, CondVarTimeoutResult};
use kernel::time::{msecs_to_jiffies, Msecs};
use kernel_ext::bytes::Bytes;
use kernel_ext::chunk::{self, Chunk};
use kernel_ext::lock::BhLock;
use kernel_ext::wait_queue::WaitQueue;
use kernel_ext::{new_bh_lock, new_wait_queue};
use portable::poll::Next;

/// The last WR that a caller has posted to wait for.
#[derive(Default)]
struct Awaited {
    id: WrId,
    completion: Option<Completion>,
    /// The last memory to come back. That of a READ or a WRITE can come ahead of its tag.
    memory: Option<Bytes>,
}

impl Awaited {
    fn complete(&mut self, mut completion: Completion) {
        if let Some(memory) = completion.memory.take() {
            self.memory = Some(memory);
        }
        if completion.tag == Some(self.id) {
            completion.memory = self.memory.take();
            self.completion = Some(completion);
        }
    }
}

struct State {
    channel: Option<Channel>,
    was_established: bool,
    inbox: Inbox,
    awaited: Awaited,
    error: Option<Error>,
    detail: ErrorDetail,
}

#[pin_data]
struct Inner {
    worker: WorkerHandle,
    #[pin]
    state: BhLock<State>,
    #[pin]
    changed: CondVar,
    /// As `changed`, for a wait that no signal may end.
    #[pin]
    lingering: WaitQueue,
}

#[derive(Clone)]
pub(super) struct Shared(Arc<Inner>);

impl Shared {
    pub(super) fn new(worker: WorkerHandle) -> Result<Self> {
        let state = State {
            channel: None,
            was_established: false,
            inbox: Inbox::new()?,
            awaited: Awaited::default(),
            error: None,
            detail: ErrorDetail::default(),
        };
        let inner = pin_init!(Inner {
            worker,
            state <- new_bh_lock!(state, c"rdma_ulp::Link"),
            changed <- new_condvar!(),
            lingering <- new_wait_queue!(c"rdma_ulp::Link::lingering"),
        });
        Arc::pin_init(inner, GFP_KERNEL).map(Self)
    }

    /// Changes the state, posts whatever that makes due, and wakes the callers.
    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.0.state.lock();
        let result = change(&mut state);
        self.pump(&mut state);
        self.0.changed.notify_all();
        self.0.lingering.wake_all();
        result
    }

    fn pump(&self, state: &mut State) {
        if state
            .channel
            .as_mut()
            .is_some_and(|channel| !channel.pump())
        {
            self.wake();
        }
    }

    /// Sleeps until `attempt` succeeds or the link has ended.
    fn wait<R>(
        &self,
        timeout: Msecs,
        mut attempt: impl FnMut(&mut State) -> Option<R>,
    ) -> Result<R> {
        let mut left = msecs_to_jiffies(timeout);
        let mut state = self.0.state.lock();
        loop {
            if let Some(result) = attempt(&mut state) {
                self.pump(&mut state);
                // A task that waits to send may have lacked only the buffer that was just posted.
                self.0.changed.notify_all();
                return Ok(result);
            }
            if let Some(error) = state.error {
                return Err(error);
            }
            if left == 0 {
                return Err(ETIMEDOUT);
            }
            left = match self.0.changed.wait_interruptible_timeout(&mut state, left) {
                CondVarTimeoutResult::Woken { jiffies } => jiffies,
                CondVarTimeoutResult::Timeout => 0,
                CondVarTimeoutResult::Signal { .. } => return Err(EINTR),
            };
        }
    }

    /// The connection keeps the time limit.
    pub(super) fn wait_established(&self) -> Result {
        self.wait(Msecs::MAX, |state| state.was_established.then_some(()))
    }

    pub(super) fn device(&self) -> Result<Device> {
        self.wait(0, |state| Some(state.channel()?.device().clone()))
    }

    pub(super) fn send(&self, mut message: Bytes, timeout: Msecs) -> Result {
        self.wait(timeout, |state| {
            state.channel()?.try_send(&mut message).then_some(())
        })
    }

    pub(super) fn recv(&self, timeout: Msecs) -> Result<Chunk> {
        // Allocated first, since a message cannot go back into the inbox.
        let mut copy = Chunk::with_capacity(MAX_MESSAGE, GFP_KERNEL)?;
        let message = self.wait(timeout, |state| {
            let message = state.inbox.pop()?;
            if let Some(channel) = &mut state.channel {
                channel.message_read();
            }
            Some(message)
        })?;
        for piece in message.chunks() {
            chunk::append(&mut copy, piece)?;
        }
        Ok(copy)
    }

    /// Posts the WR that `stage` makes with the given tag, and waits for its completion. Calls must
    /// not overlap.
    pub(super) fn execute(
        &self,
        timeout: Msecs,
        stage: impl FnOnce(SendPermit<'_, Bytes, WrId>, WrId),
    ) -> Result<Completion> {
        let mut stage = Some(stage);
        self.wait(timeout, |state| {
            let is_staged = state.try_stage(|permit, id| {
                if let Some(stage) = stage.take() {
                    stage(permit, id);
                }
            });
            is_staged.then_some(())
        })?;
        self.wait(timeout, |state| state.awaited.completion.take())
    }

    /// Waits up to `limit` for all that was sent to reach the peer, whatever signals are pending.
    pub(super) fn linger(&self, limit: Msecs) {
        let mut left = msecs_to_jiffies(limit);
        let mut has_probed = false;
        while left != 0 {
            let mut state = self.0.state.lock();
            if !has_probed {
                has_probed = state.try_stage(|permit, id| permit.probe(id));
                self.pump(&mut state);
            }
            if state.error.is_some() || (has_probed && state.awaited.completion.is_some()) {
                return;
            }
            left = self.0.lingering.wait(state, left);
        }
    }

    pub(super) fn detail(&self) -> ErrorDetail {
        self.0.state.lock().detail
    }

    /// Has the link end, and its calls fail with `error`.
    pub(super) fn abort(&self, error: Error) {
        self.0.state.lock().error.get_or_insert(error);
        self.0.changed.notify_all();
        self.0.worker.stop();
    }

    pub(super) fn stopped(&self, stopped: Stopped) {
        let error = stopped.reason.map_or(ESHUTDOWN, Error::from);
        let detail = stopped.detail;
        let was_established = stopped.was_established;
        let channel = self.0.state.lock().channel.take();
        if let Some(channel) = channel {
            let (send, recv) = channel.into_queues();
            stopped.close(Queues::<Self> { send, recv }, |completion| {
                if completion.status == WcStatus::Success {
                    self.0.state.lock().awaited.complete(completion);
                }
            });
        }
        self.update(|state| {
            state.was_established |= was_established;
            state.detail = detail;
            state.error.get_or_insert(error);
            // No caller may come for an MR in it, and that would hold up the device's removal.
            state
                .awaited
                .completion
                .take_if(|completion| completion.region.is_some());
        });
    }
}

impl State {
    /// The queues, while a caller may use them.
    fn channel(&mut self) -> Option<&mut Channel> {
        match self.error {
            None => self.channel.as_mut(),
            Some(_) => None,
        }
    }

    /// Has `stage` make the WR that is awaited from now on, if there is room for it.
    fn try_stage(&mut self, stage: impl FnOnce(SendPermit<'_, Bytes, WrId>, WrId)) -> bool {
        let id = self.awaited.id + 1;
        let Some(permit) = self.channel().and_then(Channel::permit) else {
            return false;
        };
        stage(permit, id);
        self.awaited.id = id;
        self.awaited.completion = None;
        true
    }
}

impl Protocol for Shared {
    type Memory = Bytes;
    type Tag = WrId;
    type State = ();

    fn wake(&self) {
        self.0.worker.wake();
    }

    fn config(&self, (): &mut (), _: &Device) -> Config {
        Config {
            max_recv_wr: RECV_BUFFERS,
            ..Config::default()
        }
    }

    fn prepare(
        &self,
        (): &mut (),
        queues: Queues<Self>,
        request: Option<&[u8]>,
    ) -> Result<PrivateData> {
        if request.is_some_and(|request| !request.starts_with(MAGIC)) {
            return Err(EPROTO);
        }
        let device = queues.recv.device().clone();
        let channel = Channel::new(queues.send, queues.recv)?;
        self.0.state.lock().channel = Some(channel);
        self.refill(&device)?;
        PrivateData::new(MAGIC)
    }

    fn connected(&self, (): &mut (), info: &ConnectionInfo) -> Result {
        if !info.peer_data.starts_with(MAGIC) {
            return Err(EPROTO);
        }
        if let (true, Some(channel)) = (info.must_send_first, &mut self.0.state.lock().channel) {
            channel.owe_hello();
        }
        Ok(())
    }

    fn established(&self, (): &mut (), _: &ConnectionInfo) {
        self.update(|state| state.was_established = true);
    }

    fn poll_send(&self) -> Next {
        self.update(|state| {
            let Some(channel) = &mut state.channel else {
                return Next::Stop;
            };
            channel.poll_send(|completion| state.awaited.complete(completion))
        })
    }

    fn poll_recv(&self) -> Next {
        let polled = self.update(|state| match &mut state.channel {
            Some(channel) => channel.poll_recv(&mut state.inbox),
            None => Ok(Next::Stop),
        });
        polled.unwrap_or_else(|error| {
            self.abort(error);
            Next::Stop
        })
    }

    fn discard(&self, (): &mut ()) {
        self.0.state.lock().channel = None;
    }

    fn missing_buffers(&self) -> Option<(usize, RecvLayout)> {
        let state = self.0.state.lock();
        state.channel.as_ref().map(Channel::missing_buffers)
    }

    fn add_buffers(&self, buffers: &mut KVec<RecvBuffer>) {
        let mut state = self.0.state.lock();
        if let Some(channel) = &mut state.channel {
            while let Some(buffer) = buffers.pop() {
                channel.add_buffer(buffer);
            }
            channel.pump();
        }
        self.0.changed.notify_all();
    }
}
