// SPDX-License-Identifier: GPL-2.0

//! The sending side of a link.
//!
//! The core stages messages, and [`flush`] posts them. Whatever can let more go (a completion,
//! credits, a registered key) ends in [`resume`]. While anything is held back, one of those is sure
//! to come, so nothing waits for the tick.

mod frames;
mod operations;
mod rescue;

use crate::connection::fail;
use crate::counters::Counter;
use crate::mr_pool::{MrPool, PostedMrWr};
use crate::reason::Cause;
use crate::Path;
use frames::Pack;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Full, Relaxed, Release};
use kernel::sync::Arc;
use kernel_ext::bytes::Bytes;
use kernel_ext::memory::Either;
use operations::Underway;
use rdma_ulp::{Next, QueuePair, RecvQueue, SendCompletion, SendQueue, WcStatus};
use rds::{Message, OpPages, Position, Queue, RdmaStatus};
use rds_proto::credits::Purpose;
use rds_proto::handshake::Terms;
use rds_proto::outbound::{News, Outbound};
use rds_proto::private_data::Features;
use rds_proto::watchdog::{Activity, Health, Watchdog};

/// How long an errand that asked for no completion may wait for one, while no task waits for it.
const QUIET_ERRAND_MS: u32 = 10;

/// A message's payload, the pages of its operation, or a pack.
type Payload = Either<Message, Either<OpPages, Bytes>>;

/// What the completion of a request means.
pub(crate) enum Tag {
    /// The message with this number has gone.
    Sent(u64),
    Ack,
    Probe,
    /// The message's operations, and its frames if it has any, have reached the peer.
    Operations(Message),
    Errand(PostedMrWr),
}

/// Who may send.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Gate {
    Shut,
    /// iWARP lets the accepting end send only once it has received.
    AwaitingPeer,
    Open,
}

pub(crate) struct Sender {
    queue: SendQueue<Payload, Tag>,
    mr_pool: Arc<MrPool>,
    outbound: Outbound,
    fragment: usize,
    features: Features,
    gate: Gate,
    has_heard: bool,
    /// The peer cannot answer a probe until it has sent a frame.
    is_wary: bool,
    pack: Pack,
    underway: Option<Underway>,
    /// Messages whose operations have been taken and not finished.
    operations: usize,
    /// Unsignaled invalidations that the queue has not given back.
    quiet_errands: usize,
    /// The core has been turned away, and is owed a restart.
    is_awaited: bool,
    /// Messages can be completed that no new ack will complete.
    has_finished_some: bool,
    watchdog: Watchdog,
    activity: Activity,
}

const NO_ACTIVITY: Activity = Activity {
    waiting: false,
    progressed: false,
    heard: false,
};

impl Sender {
    pub(crate) fn new(queue: SendQueue<Payload, Tag>, mr_pool: Arc<MrPool>) -> Self {
        Self {
            queue,
            mr_pool,
            outbound: Outbound::default(),
            fragment: rds_proto::BASE_FRAGMENT,
            features: Features::NONE,
            gate: Gate::Shut,
            has_heard: false,
            is_wary: false,
            pack: Pack::default(),
            underway: None,
            operations: 0,
            quiet_errands: 0,
            is_awaited: false,
            has_finished_some: false,
            watchdog: Watchdog::default(),
            activity: NO_ACTIVITY,
        }
    }

    pub(crate) fn queue(&self) -> &SendQueue<Payload, Tag> {
        &self.queue
    }

    pub(crate) fn mr_pool(&self) -> &Arc<MrPool> {
        &self.mr_pool
    }

    pub(crate) fn has_operations(&self) -> bool {
        self.operations != 0
    }

    pub(crate) fn adopt(&mut self, terms: &Terms, incarnation: u64) {
        self.outbound = Outbound::new(terms, incarnation);
        (self.fragment, self.features) = (terms.fragment, terms.features);
    }

    pub(crate) fn open(&mut self, is_active: bool, is_wary: bool) {
        self.is_wary = is_wary;
        let iwarp = self.queue.device().attr().iwarp;
        self.gate = if iwarp && !is_active && !self.has_heard {
            Gate::AwaitingPeer
        } else {
            Gate::Open
        };
        if is_wary || (iwarp && is_active) {
            self.outbound.want_ack();
        }
    }

    /// Whether probes, and the operations that they confirm, can go.
    fn may_probe(&self) -> bool {
        self.gate == Gate::Open && (self.has_heard || !self.is_wary)
    }

    #[inline]
    fn learn(&mut self, news: &News) {
        self.outbound.learn(news);
        (self.has_heard, self.activity.heard) = (true, true);
        if self.gate == Gate::AwaitingPeer {
            self.gate = Gate::Open;
        }
    }

    /// Whether something of the link's own must go before the core's next request.
    #[inline]
    fn is_preoccupied(&self) -> bool {
        self.gate != Gate::Open
            || self.outbound.must_greet()
            || self.has_unstaged_operations()
            // A key can travel in any payload, and must work when it arrives.
            || self.mr_pool.has_deferred_regs()
    }

    #[inline]
    fn has_unstaged_operations(&self) -> bool {
        self.underway.as_ref().is_some_and(Underway::has_more)
    }

    /// Whether the core has been turned away, and would not be now.
    #[inline]
    fn can_restart(&self, path: &Path) -> bool {
        self.is_awaited
            && self.queue.has_room()
            && path.credits.balance().allows(Purpose::Data)
            && !self.is_preoccupied()
    }

    #[cold]
    fn turn_away(&mut self, path: &Path) -> Error {
        self.is_awaited = true;
        if !self.queue.has_room() {
            path.transport().stats.count(Counter::SendRingFull);
        } else if !path.credits.balance().allows(Purpose::Data) {
            path.transport().stats.count(Counter::Throttled);
        }
        EBUSY
    }

    /// Whether the link may have requests of its own to stage.
    #[inline]
    fn has_own_work(&self, path: &Path) -> bool {
        self.outbound.has_bare(&path.credits)
            || !self.pack.is_empty()
            || self.underway.is_some()
            || self.mr_pool.has_wrs()
    }

    /// Stages what the link itself has waiting, and posts everything.
    #[inline(always)]
    fn pump(&mut self, path: &Path) {
        if self.has_own_work(path) && self.gate != Gate::Shut {
            self.stage_own_work(path);
        }
        self.post(path);
    }

    fn stage_own_work(&mut self, path: &Path) {
        if !self.queue.has_room() {
            // A long transfer may be waiting to go on.
            self.post(path);
        }
        if self.underway.is_some() {
            self.continue_operations(path);
        }
        while self.mr_pool.has_wrs() && self.run_errand(path) {}
        if self.gate == Gate::Open {
            if !self.queue.awaits_completion() || self.outbound.ack_is_wanted() {
                self.stage_pack(path);
            }
            self.stage_bare_frames(path);
            // The ack has no credit, and a peer at its cap on memory may grant none for long.
            if self.outbound.completion_is_wanted()
                && !self.queue.awaits_completion()
                && self.stage_probe()
            {
                self.outbound.completion_requested();
            }
        }
    }

    /// Stages a zero-length read, if the peer answers those and there is room.
    fn stage_probe(&mut self) -> bool {
        if !self.features.has(Features::HEARTBEAT) || !self.may_probe() {
            return false;
        }
        let Some(room) = self.queue.room() else {
            return false;
        };
        room.probe(Tag::Probe);
        true
    }

    #[inline(always)]
    fn post(&mut self, path: &Path) {
        match self.queue.post() {
            Ok(0) => {}
            Ok(posted) => path.trace().post(Queue::Send, posted),
            Err(status) => fail(path, status),
        }
    }

    fn run_errand(&mut self, path: &Path) -> bool {
        let Some(room) = self.queue.room() else {
            return false;
        };
        let Some(errand) = self.mr_pool.next_wr() else {
            return false;
        };
        if errand.is_unsignaled() {
            self.quiet_errands += 1;
            // Pairs with `MrPool::wait_for`: it sees the flag, or its waiter is seen here.
            if !path.has_quiet_errand.xchg(true, Full) {
                path.wake_after(QUIET_ERRAND_MS);
            }
            if self.mr_pool.has_waiters() {
                self.outbound.want_completion();
            }
        }
        errand.stage(room, Tag::Errand);
        true
    }

    /// Takes one batch of completions.
    #[inline]
    fn reap(&mut self, path: &Path) -> Next {
        let polled = self.queue.poll(|done| {
            if let Some(Either::Right(Either::Right(bytes))) = done.memory {
                self.pack.recycle(bytes);
            }
            match done.tag {
                Some(Tag::Sent(sequence)) => self.outbound.completed(sequence),
                Some(Tag::Ack) => self.outbound.ack_completed(),
                Some(Tag::Operations(message)) => {
                    self.outbound.completed(frames::sequence(&message));
                    message.finish_operations(RdmaStatus::Success);
                    self.operations -= 1;
                    self.has_finished_some = true;
                }
                Some(Tag::Errand(errand)) => {
                    self.quiet_errands -= usize::from(errand.is_unsignaled());
                    self.mr_pool.complete_wr(errand, done.region, done.status)
                }
                Some(Tag::Probe) | None => {}
            }
        });
        if polled.completions != 0 {
            self.activity.progressed = true;
            path.transport()
                .stats
                .add(Counter::SendCompletions, polled.completions);
            path.trace().completions(Queue::Send, polled.completions);
        }
        if let Some(status) = polled.failure {
            fail(path, status);
        }
        polled.next()
    }

    /// An ack's completion also gives back what was sent unsignaled.
    fn reap_quiet_errands(&mut self) {
        if self.quiet_errands != 0 && self.queue.has_unsignaled() {
            self.outbound.want_completion();
        }
    }

    fn tick(&mut self, path: &Path, fillers: u16) {
        if self.needs_rescue(path) {
            path.transport().stats.count(Counter::TickRescues);
        }
        if fillers != 0 {
            self.outbound.request_fillers(fillers);
        }
        let waiting = self.queue.awaits_completion();
        // Nobody waits for these: they only free messages that the peer already has.
        if self.outbound.owes_ack() || self.queue.has_unsignaled() {
            self.outbound.want_ack();
        }
        self.pack.trim();
        let activity = core::mem::replace(&mut self.activity, NO_ACTIVITY);
        let waiting = waiting || !self.may_probe() && (self.is_awaited || self.is_wary);
        match self.watchdog.tick(Activity {
            waiting,
            ..activity
        }) {
            Health::Stalled => fail(path, Cause::Stalled),
            Health::Slow => path.transport().stats.count(Counter::SendStalled),
            Health::Silent => _ = self.stage_probe(),
            Health::Fine => {}
        }
    }

    /// Closes the queue pair, and settles all that the queue held.
    pub(crate) fn close(self, path: &Path, queue_pair: QueuePair, receives: RecvQueue) {
        let Self {
            queue,
            mr_pool,
            underway,
            ..
        } = self;
        let stats = &path.transport().stats;
        // The request that the peer refused comes before the one that stands for its message.
        let mut outcome = RdmaStatus::Dropped;
        queue_pair.close(queue, receives, |done: SendCompletion<Payload, Tag>| {
            let is_frame = matches!(
                done.memory,
                Some(Either::Left(_) | Either::Right(Either::Right(_)))
            ) || matches!(
                done.tag,
                Some(Tag::Sent(_) | Tag::Ack | Tag::Probe | Tag::Errand(_))
            );
            match done.status {
                WcStatus::RemAccessErr | WcStatus::RemInvReqErr | WcStatus::RemOpErr
                    if !is_frame =>
                {
                    outcome = RdmaStatus::RemoteError
                }
                WcStatus::Unmappable => stats.count(Counter::MappingFailures),
                _ => {}
            }
            match done.tag {
                Some(Tag::Operations(message)) if done.status == WcStatus::Success => {
                    message.finish_operations(RdmaStatus::Success)
                }
                Some(Tag::Operations(message)) => {
                    message.finish_operations(core::mem::replace(&mut outcome, RdmaStatus::Dropped))
                }
                Some(Tag::Errand(errand)) => mr_pool.complete_wr(errand, done.region, done.status),
                Some(Tag::Ack) if done.status != WcStatus::Success => {
                    stats.count(Counter::AckFailures)
                }
                _ => {}
            }
        });
        if let Some(underway) = underway {
            underway.finish(outcome);
        }
        path.drop_acked(path.peer_ack.load(Acquire));
    }
}

/// Runs `action`, posts what can then go, and has the core go on if it can. Hold no lock.
#[inline]
pub(crate) fn resume<R>(path: &Path, action: impl FnOnce(&mut Sender) -> R) -> Option<R> {
    pump_after(path, action, |sender| sender.can_restart(path))
}

/// Has [`resume`] called soon. It may be called in any context.
pub(crate) fn request_resume(path: &Path) {
    path.pending.resume.store(true, Release);
    path.wake();
}

/// Does what other contexts have left to the connection's workqueue. It sleeps.
pub(crate) fn attend(path: &Path) {
    if path.has_quiet_errand.xchg(false, Full) {
        resume(path, Sender::reap_quiet_errands);
    }
    if path.pending.resume.xchg(false, Full) {
        resume(path, |_| ());
    }
    if path.pending.restart.xchg(false, Full) {
        path.send_xmit();
    }
}

#[inline]
fn pump_after<R>(
    path: &Path,
    action: impl FnOnce(&mut Sender) -> R,
    should_restart: impl FnOnce(&Sender) -> bool,
) -> Option<R> {
    let mut guard = path.sender.lock();
    let sender = guard.as_deref_mut()?;
    let result = action(sender);
    sender.pump(path);
    let restart = should_restart(sender);
    sender.is_awaited &= !restart;
    let has_finished_some = core::mem::take(&mut sender.has_finished_some);
    drop(guard);
    if has_finished_some {
        path.drop_acked(path.peer_ack.load(Acquire));
    }
    if restart && !path.try_send_xmit() {
        path.pending.restart.store(true, Release);
        path.wake();
    }
    Some(result)
}

/// Acts on a batch of received frames. Hold no lock.
#[inline]
pub(crate) fn learn(path: &Path, news: &News) {
    resume(path, |sender| sender.learn(news));
}

/// Stages what can go of a message. One that follows no other is posted at once.
#[inline]
pub(crate) fn take(path: &Path, message: &Message, position: Position) -> Result<usize> {
    let mut guard = path.sender.lock();
    let sender = guard.as_deref_mut().ok_or(ENOTCONN)?;
    let is_lone = sender.outbound.has_all_arrived() && !path.needs_flush.load(Relaxed);
    let taken = sender.take_message(path, message, position);
    // Only the core's one sender of the moment uses the flag.
    match is_lone && taken.is_ok() && !sender.has_finished_some && sender.underway.is_none() {
        true => sender.post(path),
        false => path.needs_flush.store(true, Relaxed),
    }
    taken
}

/// Posts the link's own work, such as errands. Hold no lock.
pub(crate) fn pump(path: &Path) {
    pump_after(path, |_| (), |_| false);
}

/// Posts what the core has staged. Only the core's sender calls it.
#[inline]
pub(crate) fn flush(path: &Path) {
    if path.needs_flush.load(Relaxed) {
        // Under the lock, so that a tick sees the flag for as long as it sees the work.
        pump_after(path, |_| path.needs_flush.store(false, Relaxed), |_| false);
    }
}

/// One batch of the send poller.
#[inline]
pub(crate) fn poll(path: &Path) -> Next {
    resume(path, |sender| sender.reap(path)).unwrap_or(Next::Stop)
}

pub(crate) fn tick(path: &Path, fillers: u16) {
    resume(path, |sender| sender.tick(path, fillers));
}
