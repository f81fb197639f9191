// SPDX-License-Identifier: GPL-2.0

//! The receiving side of one QP: it keeps buffers posted, and turns frames into messages.
//!
//! The poller posts buffers again as they are used, without sleeping. It leaves the refill to a
//! worker if that fails, or if many are missing. At the cap on memory it posts fewer, and whoever
//! frees memory starts the next refill.
//!
//! A frame that has arrived is never dropped for lack of memory. Its sender may already have told a
//! user of its success, and the core never resends a message that has an RDMA operation. So the
//! poller keeps the frame and stops, and the worker restarts it after [`RETRY_MS`].

mod assembler;
pub mod io;

pub(crate) use assembler::RecvBatch;

use crate::budget::{self, BufferCost};
use crate::handshake::Negotiated;
use crate::host::{Host, Stat};
use crate::pack::RECORD_LEN;
use crate::private_data::Features;
use crate::shared::Work;
use crate::window::Window;
use crate::{BASE_FRAGMENT, MAX_FRAGMENT, MAX_MESSAGE};
use assembler::Assembler;
use io::{Delivery, RecvError, RecvQueue, RxHost};
use portable::poll::{Next, BATCH};

/// The memory that a receive buffer takes besides its data.
pub const BUFFER_OVERHEAD: usize = 512;
/// With this many buffers posted, no message can use them up before its last fragment wakes us.
const AMPLE_BUFFERS: usize = 2 * MAX_MESSAGE / BASE_FRAGMENT;
/// The most buffers that the poller allocates at once. A whole ring is too much for `GFP_ATOMIC`.
const MAX_POLLER_REFILL: usize = 4 * BATCH;

/// How soon a frame that found no memory is tried again. No event tells that there is some.
pub const RETRY_MS: u32 = 10;

/// Has the connection's worker fill the receive window. It takes no lock.
pub fn request_refill(host: &impl Host) {
    host.shared().pending().set(Work::Refill);
    host.wake();
}

/// What a tick of the receiving side tells that of the sending side.
#[derive(Clone, Copy, Default)]
pub(crate) struct RxTick {
    /// How many fillers to ask the peer for.
    pub(crate) fillers: u16,
    /// It needs no further tick until a frame arrives.
    pub(crate) is_idle: bool,
}

/// A refill that the cap on memory has cut short.
#[derive(Clone, Copy)]
struct Capped {
    /// The cap at that time.
    limit: usize,
    /// The last tick found room under the cap, and no refill has followed.
    is_overdue: bool,
}

/// The receiving side of one QP. The functions of [`datapath`](crate::datapath) drive it.
pub struct Rx<Q: RecvQueue> {
    queue: Q,
    fragment: usize,
    has_packs: bool,
    window: Window,
    /// `None` until the handshake has finished, and after a failure.
    assembler: Option<Assembler<Q>>,
    /// What it has charged to the budget.
    charged: usize,
    /// With this many buffers posted, the peer is sure to send a solicited frame before it runs
    /// out. The poller then sleeps through the other frames.
    solicited_only_from: usize,
    capped: Option<Capped>,
    /// Counts the kept frames, and the messages in them, that have found memory on a retry.
    retried: usize,
    is_closing: bool,
}

impl<Q: RecvQueue> Rx<Q> {
    /// Its first buffers suit `fragment` and `features`, which the peer may yet cut down.
    pub fn new(queue: Q, fragment: usize, features: Features) -> Self {
        Self {
            window: Self::new_window(&queue, features),
            queue,
            fragment,
            has_packs: features.has(Features::PACK),
            assembler: None,
            charged: 0,
            solicited_only_from: usize::MAX,
            capped: None,
            retried: 0,
            is_closing: false,
        }
    }

    fn new_window(queue: &Q, features: Features) -> Window {
        let floor = features.has(Features::WINDOW).then(|| queue.idle_buffers());
        Window::new(queue.capacity(), floor)
    }

    /// Its queue.
    pub fn queue(&self) -> &Q {
        &self.queue
    }

    /// How many buffers it aims to keep posted.
    pub fn window(&self) -> usize {
        self.window.target()
    }

    /// The bytes that its posted buffers and its half-received message hold.
    #[inline]
    pub fn memory(&self) -> usize {
        let each = self.fragment.saturating_add(BUFFER_OVERHEAD);
        let partial = self.assembler.as_ref().map_or(0, Assembler::memory);
        self.queue
            .posted()
            .saturating_mul(each)
            .saturating_add(partial)
    }

    /// Gives up its queue, and gives its memory back to the budget.
    pub fn into_queue(self, host: &impl RxHost<Q>) -> Q {
        host.charge((self.charged as isize).wrapping_neg());
        self.queue
    }

    pub(crate) fn configure(&mut self, negotiated: &Negotiated) {
        let features = negotiated.features;
        self.fragment = negotiated.fragment;
        self.has_packs = features.has(Features::PACK);
        self.window = Self::new_window(&self.queue, features);
        self.assembler = Some(Assembler::new(negotiated));
        let peer_grants = negotiated.send_credits.is_some();
        self.solicited_only_from = if negotiated.extended && negotiated.grants && peer_grants {
            // Such a peer obeys our credits, and solicits with the last frame of every chain.
            0
        } else if !negotiated.grants && !peer_grants {
            AMPLE_BUFFERS
        } else {
            usize::MAX
        };
    }

    /// `None` unless it keeps frames. The number changes whenever a retry gets further.
    pub(crate) fn retry_progress(&self) -> Option<usize> {
        self.queue.keeps_frames().then_some(self.retried)
    }

    pub(crate) fn quiesce(&mut self) {
        self.is_closing = true;
    }

    /// Takes one batch of frames, and posts buffers again if that is due.
    #[inline(always)]
    pub(crate) fn poll(
        &mut self,
        host: &impl RxHost<Q>,
        batch: &mut RecvBatch<impl Delivery<Q>>,
    ) -> Next {
        let next = self.receive(host, batch);
        if batch.acks.heard && next != Next::Stop && !self.is_closing {
            self.refill_after(host, batch.data_frames, batch.acks.ack_required);
        }
        if next == Next::Wait && self.queue.posted() >= self.solicited_only_from {
            return Next::WaitForSolicited;
        }
        next
    }

    #[inline(always)]
    fn receive(&mut self, host: &impl RxHost<Q>, batch: &mut RecvBatch<impl Delivery<Q>>) -> Next {
        if self.queue.keeps_frames() {
            return self.retry(host, batch);
        }
        let polled = self.queue.poll(|frame| {
            let Some(assembler) = &mut self.assembler else {
                return true;
            };
            match assembler.receive(host, frame, batch) {
                Ok(()) => true,
                Err(error) => Self::frame_failed(host, &mut self.assembler, error),
            }
        });
        if polled.completions != 0 {
            host.count(Stat::RecvCompletions, polled.completions);
        }
        let next = polled.next();
        if let Some(error) = polled.failure {
            host.recv_queue_failed(error);
        }
        batch.delivery.charge();
        if self.assembler.is_none() || self.queue.keeps_frames() {
            return Next::Stop;
        }
        next
    }

    /// Takes the frames that were kept for lack of memory.
    #[cold]
    fn retry(&mut self, host: &impl RxHost<Q>, batch: &mut RecvBatch<impl Delivery<Q>>) -> Next {
        self.queue.retry(|frame| {
            let Some(assembler) = &mut self.assembler else {
                return true;
            };
            match assembler.retry(host, frame, batch) {
                Ok(()) => self.retried = self.retried.wrapping_add(1),
                Err(error) => return Self::frame_failed(host, &mut self.assembler, error),
            }
            true
        });
        self.retried = self.retried.wrapping_add(batch.messages);
        batch.delivery.charge();
        if self.assembler.is_none() || self.queue.keeps_frames() {
            return Next::Stop;
        }
        Next::Again
    }

    /// Acts on a frame that could not be taken. Returns `false` if it must be kept for a retry.
    #[cold]
    fn frame_failed(
        host: &impl Host,
        assembler: &mut Option<Assembler<Q>>,
        error: RecvError,
    ) -> bool {
        match error {
            RecvError::NoMemory => {
                host.shared().pending().set(Work::RetryRecv);
                host.wake_after(RETRY_MS);
                false
            }
            RecvError::Fatal(failure) => {
                *assembler = None;
                host.fail(failure);
                true
            }
        }
    }

    #[inline]
    fn refill_after(&mut self, host: &impl RxHost<Q>, data_frames: usize, ack_required: bool) {
        let posted = self.queue.posted();
        if posted == 0 {
            host.count(Stat::RecvRingEmpty, 1);
        }
        let balance = host.shared().credits().balance();
        if !self
            .window
            .after_batch(data_frames, posted, balance, ack_required)
        {
            self.queue.trim_spares(self.missing());
            // The cap is not what holds this refill back, so freed memory need not start it.
            self.capped = None;
            return;
        }
        host.count(Stat::PollerRefills, 1);
        let allowed = self.allowed(host);
        let had_memory = self.post(host, allowed.min(MAX_POLLER_REFILL));
        if !had_memory || allowed > MAX_POLLER_REFILL {
            request_refill(host);
        }
    }

    /// How many buffers the window lacks.
    #[inline]
    fn missing(&self) -> usize {
        self.window.missing(self.queue.posted())
    }

    /// How many of the missing buffers fit under the cap, if each holds `fragment` bytes.
    #[inline]
    fn affordable<H: RxHost<Q>>(&self, host: &H, fragment: usize) -> usize {
        let mut cost = BufferCost {
            posted: fragment.saturating_add(BUFFER_OVERHEAD),
            growth: 0,
        };
        if self.has_packs {
            // A pack of empty messages takes 16 times its buffer once it is unpacked.
            let unpacked = (fragment / RECORD_LEN).saturating_mul(H::MESSAGE_OVERHEAD);
            cost.growth = unpacked.saturating_sub(cost.posted);
        }
        budget::affordable(host, self.queue.posted(), self.missing(), cost)
    }

    /// How many buffers to post now. If the cap allows too few, freed memory will start a refill.
    #[inline]
    fn allowed(&mut self, host: &impl RxHost<Q>) -> usize {
        let missing = self.missing();
        if self.affordable(host, self.fragment) == missing {
            self.capped = None;
            return missing;
        }
        self.wait_for_memory(host)
    }

    #[cold]
    fn wait_for_memory(&mut self, host: &impl RxHost<Q>) -> usize {
        self.capped = Some(Capped {
            limit: host.limit(),
            is_overdue: false,
        });
        host.count(Stat::MemoryCapped, 1);
        host.wait_for_memory();
        // Look again: memory that was freed just before the wait began wakes nobody.
        self.affordable(host, self.fragment)
    }

    /// Posts up to `count` buffers. Returns whether there was memory for all.
    #[inline]
    fn post(&mut self, host: &impl RxHost<Q>, count: usize) -> bool {
        let posted = self.queue.post(count, self.fragment);
        match posted.buffers {
            Ok(0) => {}
            Ok(buffers) => {
                host.shared().credits().posted(buffers as u16);
                host.count(Stat::RecvsPosted, buffers);
            }
            Err(error) => host.recv_queue_failed(error),
        }
        host.count(Stat::ChunksAllocated, posted.chunks);
        let memory = self.memory();
        if memory != self.charged {
            host.charge(memory.wrapping_sub(self.charged) as isize);
            self.charged = memory;
        }
        !posted.ran_out
    }

    /// Posts the used buffers that the poller has left to the worker. Returns whether there were any.
    pub(crate) fn post_spares(&mut self, host: &impl RxHost<Q>) -> bool {
        if self.queue.spares() == 0 {
            return false;
        }
        host.count(Stat::WorkerRefills, 1);
        let count = self.queue.spares().min(self.allowed(host));
        self.post(host, count);
        true
    }

    /// How many buffers the worker is to allocate next, and for what fragment size.
    pub(crate) fn missing_buffers(&mut self, host: &impl RxHost<Q>) -> (usize, usize) {
        (self.allowed(host).min(BATCH), self.fragment)
    }

    /// Posts the buffers that `add` makes spares of. It returns how many.
    pub(crate) fn add_buffers(&mut self, host: &impl RxHost<Q>, add: impl FnOnce(&mut Q) -> usize) {
        host.count(Stat::WorkerRefills, 1);
        let added = add(&mut self.queue);
        self.post(host, added.min(self.missing()));
    }

    /// Lets the window follow the load.
    pub(crate) fn tick(&mut self, host: &impl RxHost<Q>) -> RxTick {
        if self.queue.keeps_frames() {
            // The batch that takes them also refills.
            return RxTick::default();
        }
        let may_refill = self.tick_may_refill(host);
        let fillers = self.window.tick(self.queue.posted());
        self.queue.trim_spares(self.missing());
        // The poller lets a few buffers wait for a longer chain. The next burst should find them.
        if may_refill && self.missing() != 0 {
            request_refill(host);
        }
        let is_settled = self.window.is_smallest() && self.queue.posted() == self.window.target();
        RxTick {
            fillers,
            is_idle: is_settled && self.capped.is_none(),
        }
    }

    /// Whether this tick may fill the window. Counts a rescue if the peer was waiting for that.
    fn tick_may_refill(&mut self, host: &impl RxHost<Q>) -> bool {
        // Read this first: a wake-up sets `Work::Refill` before it stops being pending.
        let wakeup_is_pending = host.wakeup_is_pending();
        let shared = host.shared();
        let peer_is_stuck = shared.credits().balance().blocks_peer(self.queue.posted())
            && !shared.pending().has(Work::Refill)
            && !host.has_failed();

        let Some(capped) = self.capped else {
            host.count(Stat::TickRescues, peer_is_stuck.into());
            return true;
        };
        if capped.limit != host.limit() {
            // No event tells of a write to the sysctl, so this is no rescue.
            return true;
        }
        // Memory is freed without our lock, so a tick can find room a few instructions before the
        // wake-up begins. Only the second tick in a row that finds room takes over.
        let has_room = peer_is_stuck && self.affordable(host, MAX_FRAGMENT) != 0;
        self.capped = Some(Capped {
            is_overdue: has_room,
            ..capped
        });
        if !has_room || !capped.is_overdue {
            return false;
        }
        host.count(Stat::TickRescues, (!wakeup_is_pending).into());
        true
    }
}
