// SPDX-License-Identifier: GPL-2.0

//! The receiving side of a link: keeps buffers posted, and turns frames into messages.

mod assembly;

use crate::connection::fail;
use crate::counters::Counter;
use crate::link::Shape;
use crate::{budget, sender, Path};
use assembly::{Assembly, Harvest};
use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::atomic::{Relaxed, Release};
use kernel_ext::bytes::CHUNK;
use rdma_ulp::{Device, Next, RecvBuffer, RecvQueue, BATCH, HEAD_CAPACITY};
use rds::{CoreCounter, Queue};
use wire::rds::handshake::Terms;
use wire::rds::header::HEADER_LEN;
use wire::rds::private_data::Features;
use wire::rds::window::Window;
use wire::rds::{BASE_FRAGMENT, MAX_MESSAGE};

/// What a buffer costs besides its data.
const BUFFER_OVERHEAD: usize = 512;
/// With this many buffers posted, no message can use them up before its last fragment wakes us.
const AMPLE_BUFFERS: usize = 2 * MAX_MESSAGE / BASE_FRAGMENT;

pub(crate) struct Receiver {
    queue: RecvQueue,
    fragment: usize,
    window: Window,
    /// `None` until the terms are known, and after a fault.
    assembly: Option<Assembly>,
    /// Used buffers on their way back to the queue.
    spare: KVec<RecvBuffer>,
    /// Its part of the transport's `receive_memory`.
    charged: usize,
    /// With this many buffers posted, the peer is sure to wake us before it has to wait for us.
    ample: usize,
}

impl Receiver {
    pub(crate) fn new(queue: RecvQueue, shape: &Shape) -> Result<Self> {
        Ok(Self {
            window: Window::new(queue.capacity(), shape.features.has(Features::WINDOW)),
            queue,
            fragment: shape.fragment,
            assembly: None,
            spare: KVec::with_capacity(2 * BATCH, GFP_KERNEL)?,
            charged: 0,
            ample: usize::MAX,
        })
    }

    pub(crate) fn adopt(&mut self, terms: &Terms) {
        self.fragment = terms.fragment;
        self.window = Window::new(self.queue.capacity(), terms.features.has(Features::WINDOW));
        self.assembly = Some(Assembly::new(terms));
        self.ample = match (terms.grants, terms.send_credits) {
            // It marks the last frame of every chain, and posts no more than it has credits for.
            (true, Some(_)) if terms.extended => 0,
            (false, None) => AMPLE_BUFFERS,
            _ => usize::MAX,
        };
    }

    pub(crate) fn queue(&self) -> &RecvQueue {
        &self.queue
    }

    pub(crate) fn into_queue(self, path: &Path) -> RecvQueue {
        path.transport()
            .receive_memory
            .change(-(self.charged as isize));
        self.queue
    }

    /// The bytes that its buffers and its half-received message hold.
    #[inline]
    pub(crate) fn memory(&self) -> usize {
        self.queue.held() * (self.fragment + BUFFER_OVERHEAD)
            + self.assembly.as_ref().map_or(0, Assembly::memory)
    }

    #[inline]
    fn wanted(&self) -> usize {
        self.window.target().saturating_sub(self.queue.held())
    }

    /// How many buffers to post now.
    #[inline]
    fn due(&self, path: &Path) -> usize {
        let (wanted, total) = (self.wanted(), &path.transport().receive_memory);
        let due = budget::affordable(
            total,
            &path.unread,
            self.queue.held(),
            wanted,
            self.fragment + BUFFER_OVERHEAD,
        );
        if due < wanted {
            path.transport().stats.count(Counter::MemoryCapped);
            path.starved.store(true, Relaxed);
        }
        due
    }

    /// Posts up to `count` buffers: the spare ones, and then new ones. Returns whether memory
    /// sufficed.
    #[inline]
    fn post(&mut self, path: &Path, count: usize) -> bool {
        let mut chunks = 0;
        let pushed = (0..count).try_for_each(|_| {
            let buffer = match self.spare.pop() {
                Some(mut buffer) => {
                    chunks += buffer.fill(self.fragment, GFP_ATOMIC | __GFP_NOWARN)?;
                    buffer
                }
                None => {
                    chunks += self.fragment / CHUNK;
                    new_buffer(self.queue.device(), self.fragment, GFP_ATOMIC)?
                }
            };
            self.queue.push(buffer)
        });
        self.spare.clear();
        match self.queue.post() {
            Ok(0) => {}
            Ok(posted) => {
                path.credits.posted(posted as u16);
                path.trace_post(Queue::Receive, posted);
            }
            Err(status) => fail(path, status),
        }
        path.transport().stats.add(Counter::ChunksAllocated, chunks);
        let memory = self.memory();
        let change = memory as isize - core::mem::replace(&mut self.charged, memory) as isize;
        path.transport().receive_memory.change(change);
        pushed.is_ok()
    }

    /// Takes one batch of frames.
    #[inline(always)]
    fn harvest(&mut self, path: &Path, harvest: &mut Harvest<'_>) -> Next {
        let (assembly, spare) = (&mut self.assembly, &mut self.spare);
        let polled = self.queue.poll(|mut frame| {
            if let Some(Err(reason)) = assembly
                .as_mut()
                .map(|assembly| assembly.take(path, &mut frame, harvest))
            {
                *assembly = None;
                fail(path, reason);
            }
            let _ = spare.push_within_capacity(frame.into_buffer());
        });
        if polled.completions != 0 {
            path.transport()
                .stats
                .add(Counter::RecvCompletions, polled.completions);
            path.trace_completions(Queue::Receive, polled.completions);
        }
        if let Some(status) = polled.failure {
            fail(path, status);
        }
        harvest.charge(path);
        if self.assembly.is_some() {
            polled.next()
        } else {
            Next::Stop
        }
    }

    #[inline]
    fn refill(&mut self, path: &Path, harvest: &Harvest<'_>) {
        let stats = &path.transport().stats;
        if self.queue.held() == 0 {
            stats.count(Counter::RecvRingEmpty);
        }
        let wanted = self.wanted();
        let refilled = path.credits.balance().with_posted(wanted as u16);
        self.window
            .received(harvest.data_frames, refilled.grant_is_due());
        if !self
            .window
            .refill_is_due(wanted, harvest.news.ack_required && refilled.grants())
        {
            self.spare.truncate(wanted);
            return;
        }
        stats.count(Counter::PollerRefills);
        // A whole ring is too much to allocate without sleeping.
        let due = self.due(path);
        if !self.post(path, due.min(4 * BATCH)) || due > 4 * BATCH {
            path.request_refill();
        }
    }
}

/// Where fragments are large, a frame that is short enough to be sent inline arrives in one piece.
/// Where they are not, copying the lead out of each would cost more than that saves.
fn new_buffer(device: &Device, fragment: usize, flags: Flags) -> Result<RecvBuffer> {
    let lead = usize::from(fragment > BASE_FRAGMENT) * (HEAD_CAPACITY - HEADER_LEN);
    RecvBuffer::with_lead(device, HEADER_LEN, lead, fragment, flags | __GFP_NOWARN)
}

/// Completes what the peer has acknowledged, and delivers what it has sent. Hold no lock.
#[inline(always)]
fn hand_over(path: &Path, harvest: &mut Harvest<'_>) {
    let (transport, news) = (path.transport(), &harvest.news);
    if news.peer_ack > path.peer_ack.load(Relaxed) {
        path.peer_ack.store(news.peer_ack, Release);
        path.acknowledge(news.peer_ack);
    }
    if harvest.messages != 0 {
        transport
            .stats
            .add(Counter::MessagesAllocated, harvest.messages);
        if news.ack_required {
            CoreCounter::AcksRequired.add(1);
        }
    }
    harvest.incomings.deliver();
}

/// One batch of the receive poller.
#[inline]
pub(crate) fn poll(path: &Path) -> Next {
    let mut guard = path.receiver.lock();
    let Some(receiver) = guard.as_deref_mut() else {
        return Next::Stop;
    };
    let mut harvest = Harvest::new(path);
    let mut next = receiver.harvest(path, &mut harvest);
    if harvest.news.heard && next != Next::Stop {
        receiver.refill(path, &harvest);
    }
    if next == Next::Wait && receiver.queue.held() >= receiver.ample {
        next = Next::WaitForSolicited;
    }
    drop(guard);
    if harvest.news.heard {
        hand_over(path, &mut harvest);
        if !path.heard.load(Relaxed) {
            path.heard.store(true, Relaxed);
            path.wake();
        }
        sender::learn(path, &harvest.news);
    }
    next
}

/// Delivers what arrived before the pollers were stopped.
pub(crate) fn drain(path: &Path) {
    let mut next = Some(Next::Again);
    while next == Some(Next::Again) {
        let mut harvest = Harvest::new(path);
        next = path
            .receiver
            .lock()
            .as_deref_mut()
            .map(|receiver| receiver.harvest(path, &mut harvest));
        hand_over(path, &mut harvest);
    }
}

/// Fills the window, from a context that may sleep.
pub(crate) fn top_up(path: &Path) -> Result {
    let shortfall = |receiver: &KBox<Receiver>| {
        (
            receiver.due(path).min(BATCH),
            receiver.spare.len(),
            receiver.fragment,
            receiver.queue.device().clone(),
        )
    };
    let mut fresh = KVec::with_capacity(BATCH, GFP_KERNEL)?;
    while !path.has_failed() {
        let Some((due @ 1.., spare, fragment, device)) =
            path.receiver.lock().as_ref().map(shortfall)
        else {
            break;
        };
        let allocated: Result = (spare..due).try_for_each(|_| {
            Ok(fresh.push(new_buffer(&device, fragment, GFP_KERNEL)?, GFP_KERNEL)?)
        });
        let stats = &path.transport().stats;
        stats.count(Counter::WorkerRefills);
        stats.add(Counter::ChunksAllocated, fresh.len() * fragment / CHUNK);
        if let Some(receiver) = path.receiver.lock().as_deref_mut() {
            while let Some(buffer) = fresh.pop() {
                let _ = receiver.spare.push_within_capacity(buffer);
            }
            receiver.post(path, receiver.spare.len().min(receiver.wanted()));
        }
        fresh.clear();
        allocated?;
    }
    Ok(())
}

pub(crate) fn posted(path: &Path) -> usize {
    path.receiver
        .lock()
        .as_ref()
        .map_or(0, |receiver| receiver.queue.held())
}

/// Lets the window follow the load. Returns how many fillers to ask the peer for.
pub(crate) fn tick(path: &Path) -> u16 {
    let mut guard = path.receiver.lock();
    let Some(receiver) = guard.as_deref_mut() else {
        return 0;
    };
    let fillers = receiver.window.tick(receiver.queue.held());
    receiver.spare.truncate(receiver.wanted());
    // Memory may have been freed by the readers of other connections.
    if receiver.wanted() != 0 {
        path.request_refill();
    }
    fillers
}
