// SPDX-License-Identifier: GPL-2.0

//! The receiving side of a link: keeps buffers posted, and turns frames into messages.

mod assembly;
mod harvest;
mod pongs;
mod port_usage;
mod refiller;

pub(crate) use pongs::Pongs;
pub(crate) use port_usage::PortUsage;
pub(crate) use refiller::Refiller;

use crate::connection::fail;
use crate::counters::Counter;
use crate::link::Shape;
use crate::transport::Rdma;
use crate::{budget, sender, settings, Path};
use assembly::Assembly;
use harvest::Harvest;
use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Full, Relaxed, Release};
use kernel_ext::bytes::CHUNK;
use rdma_ulp::{Device, Next, RecvBuffer, RecvQueue, BATCH, HEAD_CAPACITY};
use rds::{CoreCounter, Incoming, Queue};
use rds_proto::handshake::Terms;
use rds_proto::header::HEADER_LEN;
use rds_proto::pack::RECORD_LEN;
use rds_proto::private_data::Features;
use rds_proto::window::Window;
use rds_proto::{BASE_FRAGMENT, MAX_MESSAGE};

/// What a buffer costs besides its data.
const BUFFER_OVERHEAD: usize = 512;
/// With this many buffers posted, no message can use them up before its last fragment wakes us.
const AMPLE_BUFFERS: usize = 2 * MAX_MESSAGE / BASE_FRAGMENT;

pub(crate) struct Receiver {
    queue: RecvQueue,
    fragment: usize,
    has_packs: bool,
    window: Window,
    /// `None` until the terms are known, and after a fault.
    assembly: Option<Assembly>,
    /// Used buffers on their way back to the queue.
    spare: KVec<RecvBuffer>,
    /// Its part of the transport's `receive_memory`.
    charged: usize,
    /// With this many buffers posted, the peer is sure to wake us before it has to wait for us.
    ample: usize,
    /// The cap on memory, if it cut the last refill short.
    capped_by: Option<usize>,
    /// The last tick found room under that cap, and no refill has followed.
    is_overdue: bool,
}

impl Receiver {
    pub(crate) fn new(queue: RecvQueue, shape: &Shape) -> Result<Self> {
        Ok(Self {
            window: Window::new(queue.capacity(), shape.features.has(Features::WINDOW)),
            queue,
            fragment: shape.fragment,
            has_packs: shape.features.has(Features::PACK),
            assembly: None,
            spare: KVec::with_capacity(2 * BATCH, GFP_KERNEL)?,
            charged: 0,
            ample: usize::MAX,
            capped_by: None,
            is_overdue: false,
        })
    }

    pub(crate) fn adopt(&mut self, terms: &Terms) {
        self.fragment = terms.fragment;
        self.has_packs = terms.features.has(Features::PACK);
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
        path.transport().refiller.freed(path);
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
        self.window.missing(self.queue.held())
    }

    /// How many of the wanted buffers the cap allows, if each holds `fragment` bytes.
    #[inline]
    fn affordable(&self, path: &Path, fragment: usize) -> usize {
        let cost = fragment + BUFFER_OVERHEAD;
        // A pack of empty messages takes 16 times its buffer once it is unpacked.
        let unpacked =
            usize::from(self.has_packs) * fragment / RECORD_LEN * Incoming::<Rdma>::OVERHEAD;
        let (total, posted) = (&path.transport().receive_memory, self.queue.held());
        budget::affordable(
            total,
            &path.unread,
            posted,
            self.wanted(),
            cost,
            unpacked.saturating_sub(cost),
        )
    }

    /// How many buffers to post now.
    #[inline]
    fn due(&mut self, path: &Path) -> usize {
        self.capped_by = None;
        if self.affordable(path, self.fragment) == self.wanted() {
            return self.wanted();
        }
        self.capped_by = Some(settings::receive_memory());
        self.is_overdue = false;
        path.transport().stats.count(Counter::MemoryCapped);
        path.transport().refiller.wait(path);
        self.affordable(path, self.fragment)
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
                path.trace().post(Queue::Receive, posted);
            }
            Err(status) => fail(path, status),
        }
        path.transport().stats.add(Counter::ChunksAllocated, chunks);
        let memory = self.memory();
        let change = memory as isize - core::mem::replace(&mut self.charged, memory) as isize;
        path.transport().receive_memory.change(change);
        if change < 0 {
            path.transport().refiller.freed(path);
        }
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
            path.trace().completions(Queue::Receive, polled.completions);
        }
        if let Some(status) = polled.failure {
            fail(path, status);
        }
        harvest.charge();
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
        let is_due = self.window.after_batch(
            harvest.data_frames,
            self.queue.held(),
            path.credits.balance(),
            harvest.news.ack_required,
        );
        if !is_due {
            self.spare.truncate(self.wanted());
            // No refill is being held back now, so the next is not for freed memory to start.
            self.capped_by = None;
            return;
        }
        stats.count(Counter::PollerRefills);
        // A whole ring is too much to allocate without sleeping.
        let due = self.due(path);
        if !self.post(path, due.min(4 * BATCH)) || due > 4 * BATCH {
            request_refill(path);
        }
    }

    /// Whether a tick is to fill the window. It is a rescue if the peer was waiting for that.
    fn tick_refills(&mut self, path: &Path) -> bool {
        let transport = path.transport();
        // In this order: the refiller's job ends after it has requested its refills.
        let is_scheduled = transport.refiller.is_scheduled();
        let is_stuck = path.credits.balance().blocks_peer(self.queue.held())
            && !path.pending.refill.load(Acquire)
            && !path.has_failed();
        let is_rescue = match self.capped_by {
            None => is_stuck,
            // Nothing tells us of a write to the sysctl.
            Some(cap) if cap != settings::receive_memory() => false,
            Some(_) => {
                // Memory is freed without our lock, so the first tick to find room may be a few
                // instructions ahead of `Refiller::freed`. It leaves the refill to that.
                let has_room = is_stuck && self.affordable(path, RecvBuffer::MAX_DATA) != 0;
                let was_overdue = core::mem::replace(&mut self.is_overdue, has_room);
                if !has_room || !was_overdue {
                    return false;
                }
                !is_scheduled
            }
        };
        transport.stats.add(Counter::TickRescues, is_rescue.into());
        true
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
        path.drop_acked(news.peer_ack);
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
    path.pongs.settle(path, harvest.has_pings);
}

/// One batch of the receive poller.
#[inline]
pub(crate) fn poll(path: &Path) -> Next {
    let mut guard = path.receiver.lock();
    let Some(receiver) = guard.as_deref_mut() else {
        return Next::Stop;
    };
    // The fully ordered update of the credits publishes this.
    path.pending.poll.store(true, Relaxed);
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
    path.pending.poll.store(false, Release);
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

/// Has [`top_up`] called soon, and the peer told of the new buffers.
pub(crate) fn request_refill(path: &Path) {
    path.pending.refill.store(true, Release);
    path.queue_recv_work();
}

/// Fills the window, on the connection's workqueue.
pub(crate) fn top_up(path: &Path) -> Result {
    path.pending.refill.xchg(false, Full);
    // After `ENOMEM` the core's worker calls again.
    fill_window(path).inspect_err(|_| path.pending.refill.store(true, Relaxed))
}

fn fill_window(path: &Path) -> Result {
    let shortfall = |receiver: &mut Receiver| {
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
            path.receiver.lock().as_deref_mut().map(shortfall)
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
    let refills = receiver.tick_refills(path);
    let fillers = receiver.window.tick(receiver.queue.held());
    receiver.spare.truncate(receiver.wanted());
    // The poller leaves a few buffers for a longer chain, and the next burst should find them.
    if refills && receiver.wanted() != 0 {
        path.queue_recv_work();
    }
    fillers
}
