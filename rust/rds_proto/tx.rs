// SPDX-License-Identifier: GPL-2.0

//! The sending side of one QP.
//!
//! The core stages messages with `xmit`, and `xmit_path_complete` posts them as one chain. When the
//! queue or the credits run out, the core is *stopped*. Every event that can let more go (a
//! completion, a grant, a finished REG_MR) posts what was held back and restarts the core. One such
//! event is sure to come while anything is held back, so nothing waits for the tick.

mod framer;
pub mod io;
mod operations;
mod packer;

use crate::atomic::Word;
use crate::credits::Purpose;
use crate::handshake::Negotiated;
use crate::header::Header;
use crate::host::{Failure, Host, Stat};
use crate::outbound::AckState;
use crate::private_data::Features;
use crate::rx::RxTick;
use crate::shared::Work;
use crate::watchdog::{Activity, Health, Watchdog, TICK_MS};
use framer::{Framer, Outgoing};
use io::{Completion, MessageFlags, MrWrKind, Position, SendPermit, SendQueue, Tag, TxHost};
use operations::{Operations, Taken};
use portable::poll::Next;

/// How long an unsignaled LOCAL_INV may wait for a later completion, while no task waits for it.
const UNSIGNALED_INV_MS: u32 = 10;

/// The sending side of one QP. The functions of [`datapath`](crate::datapath) drive it.
pub struct Tx<Q: SendQueue> {
    queue: Q,
    framer: Framer<Q>,
    operations: Operations<Q>,
    /// The connection has been established, and is not being closed.
    is_started: bool,
    /// The two ends must exchange a frame before either may probe.
    has_first_exchange: bool,
    /// The core has been stopped, and is owed a restart.
    is_stopped: bool,
    /// The core has messages to free that no new ack will make it free.
    has_finished_messages: bool,
    /// Unsignaled LOCAL_INVs that the queue has not given back.
    unsignaled_invs: usize,
    watchdog: Watchdog,
    /// What has happened since the last tick.
    activity: Activity,
    /// The last tick found nothing to do or to watch, so no other is due.
    is_idle: bool,
    /// A heartbeat's probe has not been answered.
    awaits_heartbeat: bool,
}

impl<Q: SendQueue> Tx<Q> {
    /// It posts nothing until the connection is established.
    pub fn new(queue: Q) -> Self {
        Self {
            queue,
            framer: Framer::new(),
            operations: Operations::new(),
            is_started: false,
            has_first_exchange: false,
            is_stopped: false,
            has_finished_messages: false,
            unsignaled_invs: 0,
            watchdog: Watchdog::default(),
            activity: Activity::default(),
            is_idle: false,
            awaits_heartbeat: false,
        }
    }

    /// Its queue.
    pub fn queue(&self) -> &Q {
        &self.queue
    }

    /// Whether any message's operations have been taken and not reported.
    pub fn has_operations(&self) -> bool {
        self.operations.any_unfinished()
    }

    /// Whether the success of an operation waits for its message's ack.
    pub fn reports_at_ack(&self) -> bool {
        self.framer.may_discard()
    }

    /// Gives up its queue, and the message whose operations no WR in that queue will report.
    pub fn into_parts(mut self) -> (Q, Option<Q::Message>) {
        (self.queue, self.operations.take_current())
    }

    pub(crate) fn configure(&mut self, negotiated: &Negotiated, incarnation: u64) {
        self.framer.configure(negotiated, incarnation);
    }

    pub(crate) fn start(&mut self, must_send_first: bool, ack_timeout_ms: u32) {
        self.watchdog = Watchdog::new(ack_timeout_ms);
        self.is_started = true;
        self.has_first_exchange = must_send_first;
        if must_send_first {
            self.framer.outbound_mut().want_ack();
        }
    }

    pub(crate) fn quiesce(&mut self) {
        self.is_started = false;
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.is_started && self.queue.is_open()
    }

    /// Whether probes, and so the operations that probes confirm, can be posted.
    fn may_probe(&self) -> bool {
        self.is_open() && self.queue.may_probe()
    }

    /// Whether something other than room or credits holds back the core's next message.
    #[inline]
    fn is_blocked(&self) -> bool {
        !self.is_open()
            || self.framer.outbound().hello_is_pending()
            || self.operations.has_unstaged()
            // An rkey can travel in any payload, and must work when it arrives.
            || self.queue.has_unregistered_rkeys()
    }

    /// Takes a message's header, if `position` is at its start, and as much payload as can go now.
    /// Returns how much payload, or `None` if the core must stop.
    #[inline(always)]
    pub(crate) fn xmit(
        &mut self,
        host: &impl TxHost<Q>,
        message: &Q::Message,
        position: Position<Q::Cursor>,
    ) -> Option<usize> {
        let flags = host.flags(message);
        if !flags.is_plain() || self.operations.has_current() || host.cookie(message) != 0 {
            return self.stage_message::<false>(host, message, flags, position);
        }
        // This is most of a stream of small messages, and leaves nothing to post.
        if self.framer.has_pack() && position.sent == 0 && self.pack_can_wait(host) {
            if let Some(len) = self
                .framer
                .join_pack(host, &self.queue, message, flags.only_ack())
            {
                return Some(len);
            }
        }
        // A stream that outruns its peer comes here for each message that it queues.
        let is_stuck = self.is_stopped && !self.can_restart(host) && !self.framer.has_pack();
        if is_stuck && !host.header(message).is_congestion_map() {
            return None;
        }
        self.stage_message::<true>(host, message, flags, position)
    }

    /// Whether a completion is on its way, and nothing else is to be done before that.
    #[inline(always)]
    fn pack_can_wait(&self, host: &impl Host) -> bool {
        self.queue.awaits_completion()
            && !self.is_blocked()
            && !self.has_finished_messages
            && !self.framer.outbound().has_bare(host.shared().credits())
            && !self.queue.has_wrs()
    }

    /// A `PLAIN` message has no operation, cookie or flag but `wants_ack`, so much code falls away.
    #[inline(never)]
    fn stage_message<const PLAIN: bool>(
        &mut self,
        host: &impl TxHost<Q>,
        message: &Q::Message,
        mut flags: MessageFlags,
        position: Position<Q::Cursor>,
    ) -> Option<usize> {
        let pending = host.shared().pending();
        let is_lone = self.framer.outbound().has_all_arrived() && !pending.has(Work::Flush);
        let header = host.header(message);
        if PLAIN {
            flags = flags.only_ack();
        }

        let taken = if position.sent == 0 && self.skips(host, &header, flags) {
            Some(header.message_len())
        } else if self.is_blocked() {
            None
        } else {
            let outgoing = Outgoing {
                message,
                header,
                flags,
                position,
            };
            self.framer.stage_message::<PLAIN>(
                host,
                &mut self.queue,
                &mut self.operations,
                outgoing,
            )
        };
        if taken.is_none() {
            self.stop_queue(host);
        }

        // A message that follows no other, or that none follows, is posted at once. That saves the
        // second turn of the lock that a flush takes.
        let needs_more = self.has_finished_messages || self.operations.has_current();
        let is_last = || !self.framer.has_pack() && !pending.has(Work::Flush) && !host.has_queued();
        if !needs_more && taken.is_some() && (is_lone || is_last()) {
            self.post(host);
        } else {
            pending.set(Work::Flush);
        }
        taken
    }

    /// Whether a message is finished without being sent.
    #[inline(always)]
    fn skips(&mut self, host: &impl TxHost<Q>, header: &Header, flags: MessageFlags) -> bool {
        if header.is_congestion_map() && host.is_loopback() {
            // Both ends of a loopback connection use the same map.
            host.announce_own_congestion();
            return true;
        }
        let skips = if flags.has_operations() {
            // Its operations could not be carried out, so its frames must not announce them.
            !self.operations.has_current()
        } else {
            flags.is_retransmitted && header.sequence.get() <= host.shared().sequences().peer_ack()
        };
        self.has_finished_messages |= skips;
        skips
    }

    /// Takes all of a message's operations, or none. Returns `false` if the core must stop.
    pub(crate) fn xmit_operations(&mut self, host: &impl TxHost<Q>, message: &Q::Message) -> bool {
        let may_start =
            !self.is_blocked() && self.may_probe() && self.framer.stage_pack(host, &mut self.queue);
        let taken = if may_start {
            self.operations.start(host, &mut self.queue, message)
        } else {
            Taken::NoRoom
        };
        match taken {
            Taken::NoRoom => self.stop_queue(host),
            Taken::Started => self.operations.stage_atomic(&mut self.queue),
            Taken::Reported => self.has_finished_messages = true,
        }
        taken != Taken::NoRoom
    }

    #[cold]
    fn stop_queue(&mut self, host: &impl Host) {
        self.is_stopped = true;
        self.end_idle(host);
        if self.is_open() && !self.queue.has_room() {
            host.count(Stat::SendRingFull, 1);
        } else if !host.shared().credits().balance().allows(Purpose::Data) {
            host.count(Stat::Throttled, 1);
        }
    }

    /// Whether the core has been stopped, and could go on now.
    #[inline]
    fn can_restart(&self, host: &impl Host) -> bool {
        self.is_stopped
            && self.queue.has_room()
            && host.shared().credits().balance().allows(Purpose::Data)
            && !self.is_blocked()
    }

    /// Whether the caller must restart the core, once it has dropped the lock.
    #[inline]
    pub(crate) fn take_restart(&mut self, host: &impl Host) -> bool {
        let can_restart = self.can_restart(host);
        if can_restart {
            self.is_stopped = false;
        }
        can_restart
    }

    /// Whether the caller must have the core free finished messages, once it has dropped the lock.
    #[inline]
    pub(crate) fn take_finished(&mut self) -> bool {
        core::mem::take(&mut self.has_finished_messages)
    }

    /// Takes in what a batch of received frames said.
    #[inline]
    pub(crate) fn apply_acks(&mut self, host: &impl Host, acks: &AckState) {
        self.end_idle(host);
        self.framer.outbound_mut().apply(acks);
        self.activity.heard = true;
    }

    /// Stages the WRs that do not come straight from the core, and posts everything.
    #[inline(always)]
    pub(crate) fn flush(&mut self, host: &impl TxHost<Q>) {
        let has_own_work = self.framer.outbound().has_bare(host.shared().credits())
            || self.framer.has_pack()
            || self.operations.has_current()
            || self.queue.has_wrs();
        if has_own_work && self.is_started {
            self.stage_own_work(host);
        }
        self.post(host);
    }

    fn stage_own_work(&mut self, host: &impl TxHost<Q>) {
        if !self.queue.has_room() {
            // Posting lets a long RDMA read or write stage its remaining WRs.
            self.post(host);
        }
        if self.operations.has_unstaged() {
            self.operations.stage_atomic(&mut self.queue);
        }
        while self.queue.has_wrs() {
            match self.queue.stage_mr_wr() {
                Some(MrWrKind::UnsignaledInv) => self.note_unsignaled_inv(host),
                Some(MrWrKind::Signaled) => {}
                None => break,
            }
        }
        if !self.queue.is_open() {
            return;
        }
        // A pack waits for a completion, unless it can carry an ack that must go now.
        if !self.queue.awaits_completion() || self.framer.outbound().ack_is_wanted() {
            self.framer.stage_pack(host, &mut self.queue);
        }
        self.framer.stage_bare_frames(host, &mut self.queue);
        // The ack that was to bring a completion has no credit, and a peer at its cap on memory may
        // grant none for a long time. A probe needs no credit.
        if self.framer.outbound().completion_is_wanted()
            && !self.queue.awaits_completion()
            && self.stage_probe()
        {
            self.framer.outbound_mut().completion_requested();
        }
    }

    fn note_unsignaled_inv(&mut self, host: &impl Host) {
        self.unsignaled_invs = self.unsignaled_invs.saturating_add(1);
        // A task that starts to wait counts itself, and then reads this flag. Both are fully
        // ordered, so either that task sees the flag or `has_waiters` sees the task.
        if !host.shared().pending().test_and_set(Work::UnsignaledInv) {
            host.wake_after(UNSIGNALED_INV_MS);
        }
        if self.queue.has_waiters() {
            self.framer.outbound_mut().want_completion();
        }
    }

    /// Has a signaled WR posted, if only its completion can give back an unsignaled LOCAL_INV.
    pub(crate) fn signal_invalidations(&mut self) {
        if self.unsignaled_invs != 0 && self.queue.has_unsignaled() {
            self.framer.outbound_mut().want_completion();
        }
    }

    /// Stages a zero-length read, if the peer answers those and there is room.
    fn stage_probe(&mut self) -> bool {
        if !self.framer.features().has(Features::HEARTBEAT) || !self.may_probe() {
            return false;
        }
        let Some(permit) = self.queue.permit() else {
            return false;
        };
        permit.probe();
        true
    }

    #[inline(always)]
    fn post(&mut self, host: &impl TxHost<Q>) {
        if self.post_staged(host) {
            self.end_idle(host);
        }
    }

    /// Returns whether it has posted anything.
    #[inline(always)]
    fn post_staged(&mut self, host: &impl TxHost<Q>) -> bool {
        match self.queue.post() {
            Ok(0) => false,
            Ok(posted) => {
                host.count(Stat::SendsPosted, posted);
                true
            }
            Err(error) => {
                host.send_queue_failed(error);
                false
            }
        }
    }

    /// Takes one batch of completions.
    #[inline]
    pub(crate) fn poll(&mut self, host: &impl TxHost<Q>) -> Next {
        let polled = self.queue.poll(
            #[inline(always)]
            |completion| match completion {
                Completion::Pack(buffer) => self.framer.recycle_pack(buffer),
                Completion::Tag(Tag::Sent(sequence)) => {
                    self.framer.outbound_mut().completed(sequence)
                }
                Completion::Tag(Tag::Ack) => self.framer.outbound_mut().ack_completed(),
                Completion::Tag(Tag::Probe) => self.awaits_heartbeat = false,
                Completion::Tag(Tag::Operations(message)) => {
                    let sequence = host.header(&message).sequence.get();
                    self.framer.outbound_mut().completed(sequence);
                    self.operations
                        .completed(host, &message, self.framer.may_discard());
                    self.has_finished_messages = true;
                }
                Completion::UnsignaledInv => match self.unsignaled_invs.checked_sub(1) {
                    Some(left) => self.unsignaled_invs = left,
                    None => host.fail(Failure::Bug),
                },
            },
        );
        if polled.completions != 0 {
            self.activity.progressed = true;
            host.count(Stat::SendCompletions, polled.completions);
        }
        let next = polled.next();
        if let Some(error) = polled.failure {
            host.send_queue_failed(error);
        }
        next
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.is_idle
    }

    /// Starts the ticks again.
    #[inline(always)]
    pub(crate) fn end_idle(&mut self, host: &impl Host) {
        if self.is_idle {
            self.is_idle = false;
            host.wake_within(TICK_MS);
        }
    }

    /// Probes the peer if it is idle, and stays so. Returns whether it has.
    pub(crate) fn send_heartbeat(&mut self, host: &impl TxHost<Q>) -> bool {
        if !self.is_idle || self.queue.awaits_completion() || !self.stage_probe() {
            return false;
        }
        self.awaits_heartbeat = true;
        self.post_staged(host);
        true
    }

    pub(crate) fn heartbeat_is_answered(&self) -> bool {
        self.is_started && !self.awaits_heartbeat
    }

    /// If it is idle, probes the peer under the eye of the watchdog.
    pub(crate) fn suspect_peer(&mut self, host: &impl TxHost<Q>) {
        if self.is_idle && (self.awaits_heartbeat || self.stage_probe()) {
            self.activity.progressed = false;
            self.watchdog.suspect();
            self.end_idle(host);
            self.post(host);
        }
    }

    /// Sends late acks, asks the peer for fillers, and runs the watchdog.
    pub(crate) fn tick(&mut self, host: &impl Host, rx: RxTick) {
        if self.needs_rescue(host) {
            host.count(Stat::TickRescues, 1);
        }
        let outbound = self.framer.outbound_mut();
        if rx.fillers != 0 {
            outbound.request_fillers(rx.fillers);
        }
        // Nobody waits for this ack or its completion. They only free messages that have arrived.
        if outbound.owes_ack() || self.queue.has_unsignaled() {
            outbound.want_ack();
        }
        self.framer.trim();
        if self.framer.outbound().has_all_arrived() {
            self.queue.trim();
        }

        // A peer that never sends its first frame counts as a stall too.
        let awaits_first_frame = !self.may_probe() && (self.is_stopped || self.has_first_exchange);
        let mut activity = core::mem::take(&mut self.activity);
        activity.waiting = self.queue.awaits_completion() || awaits_first_frame;
        match self.watchdog.tick(activity) {
            Health::Stalled => host.fail(Failure::Stalled),
            Health::Slow => host.count(Stat::SendStalled, 1),
            Health::Silent => _ = self.stage_probe(),
            Health::Fine => {}
        }
        self.is_idle = rx.is_idle && !activity.heard && !activity.waiting && self.has_no_work(host);
    }

    fn has_no_work(&self, host: &impl Host) -> bool {
        !self.is_stopped
            && !self.queue.awaits_completion()
            && !self.framer.has_pack()
            && !self.framer.outbound().has_bare(host.shared().credits())
            && !self.operations.any_unfinished()
            && self.unsignaled_invs == 0
    }

    /// Whether the tick has found something to post that an event should have posted.
    fn needs_rescue<H: Host>(&self, host: &H) -> bool {
        if !self.is_open() || !self.queue.has_room() || !self.has_ready_work(host) {
            return false;
        }
        // An event sets its flag before it makes work ready, so read the two in the other order.
        H::Word::read_barrier();
        !self.expects_event(host) && !host.has_failed()
    }

    fn has_ready_work(&self, host: &impl Host) -> bool {
        let credits = host.shared().credits();
        let balance = credits.balance();
        let outbound = self.framer.outbound();
        let has_forgotten_inv = self.unsignaled_invs != 0
            && !outbound.completion_is_wanted()
            && !host.shared().pending().has(Work::UnsignaledInv);
        self.can_restart(host)
            || (self.framer.has_pack() && balance.allows(Purpose::Data))
            || (outbound.has_bare(credits) && balance.allows(Purpose::Bare))
            || self.operations.has_unstaged()
            || has_forgotten_inv
    }

    /// Whether an event is under way that will call [`Tx::flush`] once it gets the lock.
    fn expects_event(&self, host: &impl Host) -> bool {
        let pending = host.shared().pending();
        self.queue.awaits_completion()
            || pending.has(Work::Flush)
            || pending.has(Work::Poll)
            // Read these two in this order: the MR pool turns the first into the second.
            || self.queue.owes_resume()
            || pending.has(Work::Resume)
    }
}
