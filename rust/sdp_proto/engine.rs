// SPDX-License-Identifier: GPL-2.0

//! One socket's state machine. Each public method that takes the socket is an event.
//!
//! A connection ends in two steps. First it *ends* for its program: by an exchange of DisConn, by
//! [`Engine::abort`], or at teardown after [`Engine::fail`]. Then its worker tears it down, when
//! [`Engine::run_timers`] says so: [`Engine::drain`], [`Engine::detach`], destroying the QP, and
//! [`Engine::qp_destroyed`].

mod for_tcp;

use crate::counter::Counter;
use crate::frame::SrcAvail;
use crate::io::{Event, Io, Millis, Mr, Read, RecvQueue, Socket};
use crate::lifecycle::{Lifecycle, Phase};
use crate::link::{Link, Transfers};
use crate::rdma_read::RdmaRead;
use crate::reason::{Cause, Reason};
use crate::src_avail::{Offer, SrcAvailTx};
use crate::stay::Stay;
use crate::timers::{self, BulkTimer, CloseTimer, DeliveryTimer, KeepaliveTimer, Timeouts, Wait};
use crate::ways::Ways;
use portable::poll::Next;

/// The protocol's side of one socket, from its creation to the teardown of its connection.
pub struct Engine<I: Io> {
    life: Lifecycle,
    link: Option<Link<I>>,
    transfers: Transfers<I>,
    ways: Ways,
    is_tick_scheduled: bool,
    delivery_timer: DeliveryTimer,
    bulk_timer: BulkTimer,
    keepalive_timer: KeepaliveTimer,
    close_timer: CloseTimer,
}

impl<I: Io> Default for Engine<I> {
    fn default() -> Self {
        Self {
            life: Lifecycle::new(),
            link: None,
            transfers: Transfers {
                source: SrcAvailTx::new(),
                sink: RdmaRead::new(),
            },
            ways: Ways::new(false),
            is_tick_scheduled: false,
            delivery_timer: DeliveryTimer::default(),
            bulk_timer: BulkTimer::default(),
            keepalive_timer: KeepaliveTimer::default(),
            close_timer: CloseTimer::default(),
        }
    }
}

/// Setting up.
impl<I: Io> Engine<I> {
    /// What the program sees of it.
    #[inline]
    pub fn life(&self) -> &Lifecycle {
        &self.life
    }

    /// Its link, from the handshake until teardown.
    #[inline]
    pub fn link(&self) -> Option<&Link<I>> {
        self.link.as_ref()
    }

    /// Moves a socket that has no link to `Idle`, `Listening`, `Connecting` or `Accepting`.
    pub fn restart(&mut self, socket: &mut I::Socket, phase: Phase) {
        self.life.restart(phase);
        self.announce(socket);
    }

    /// Takes the link, once the peer's Hello or HelloAck is known.
    pub fn attach(&mut self, link: Link<I>) {
        self.link = Some(link);
    }

    /// The handshake is complete.
    pub fn established(&mut self, socket: &mut I::Socket) {
        if matches!(self.life.phase(), Phase::Connecting | Phase::Accepting) {
            self.life.open();
            self.announce(socket);
            if self.is_for_tcp() {
                self.switch_changed(socket);
            }
        }
        self.pump(socket);
    }

    fn announce(&self, socket: &mut I::Socket) {
        socket.notify(Event::StateChanged(self.life.tcp_state()));
    }
}

/// Moving data.
impl<I: Io> Engine<I> {
    /// Does all that has become possible: posts buffers, sends, and wakes a writer. The owner calls
    /// it after adding to the send buffer, and after changing an option.
    pub fn pump(&mut self, socket: &mut I::Socket) {
        let Some(link) = &mut self.link else {
            return;
        };
        let is_live = self.life.is_live();
        let pumped = if is_live {
            link.pump(socket, &mut self.transfers, self.life.is_write_shut())
        } else {
            link.pump_abort(socket)
        };
        if let Err(failure) = pumped {
            return self.queue_failed(socket, failure);
        }
        if is_live && self.life.has_all_data() && link.close_state().is_disconn_delivered() {
            self.end(socket);
        }
        if socket.has_blocked_writer() && self.poll_writable(socket) {
            socket.notify(Event::Writable);
        }
        self.request_tick(socket);
    }

    /// The receive CQ may have completions.
    #[inline]
    pub fn poll_recv(&mut self, socket: &mut I::Socket) -> Next {
        let Some(link) = &mut self.link else {
            return Next::Stop;
        };
        if self.life.phase() == Phase::Ended {
            let polled = link.recv_queue_mut().discard();
            if let Some(failure) = polled.failure {
                self.queue_failed(socket, failure);
            }
            return polled.next();
        }
        let takes_data = !(self.life.is_read_shut() && self.life.is_write_shut());
        let (received, polled) = link.poll_recv(socket, takes_data);
        if link.sdp().peer_has_closed() && !link.has_unstored() && !self.life.has_all_data() {
            self.life.reach_end_of_stream();
            self.announce(socket);
        }
        if self.is_for_tcp() {
            self.note_frames(socket, received.payload);
        }
        if received.has_switch_message {
            self.switch_changed(socket);
        }
        if received.abort == Some(Cause::PeerAborted.into()) {
            self.fail(socket, Cause::PeerAborted.into());
            self.end(socket);
        } else if let Some(reason) = received.abort {
            self.abort(socket, reason);
        } else if let Some(failure) = polled.failure {
            self.queue_failed(socket, failure);
        } else {
            self.pump(socket);
        }
        polled.next()
    }

    /// The send CQ may have completions.
    #[inline]
    pub fn poll_send(&mut self, socket: &mut I::Socket) -> Next {
        let Some(link) = &mut self.link else {
            return Next::Stop;
        };
        let (completed, polled) = link.poll_send(socket, &mut self.transfers);
        if completed.is_broken {
            self.invariant_broken(socket);
        }
        if let Some(failure) = polled.failure {
            self.queue_failed(socket, failure);
        } else if polled.completions != 0 {
            self.pump(socket);
        }
        if completed.awaited_wr {
            socket.notify(Event::WrFinished);
            self.release_if_done(socket);
        }
        if completed.abort_conn || (completed.disconn && self.life.is_orphan()) {
            socket.notify(Event::NeedsWorker);
        }
        polled.next()
    }

    /// The program has taken data from the receive buffer.
    #[inline]
    pub fn data_read(&mut self, socket: &mut I::Socket) {
        if self
            .link
            .as_ref()
            .is_some_and(|link| link.lacks_buffers(socket))
        {
            self.pump(socket);
        }
    }

    /// How many receive buffers are missing because an allocation has failed.
    pub fn missing_buffers(&self) -> usize {
        match &self.link {
            Some(link) if self.life.is_live() => link.missing_buffers(),
            _ => 0,
        }
    }

    /// Lets the owner add buffers, which it has allocated where it could sleep, to the queue.
    pub fn supply_buffers(&mut self, socket: &mut I::Socket, add: impl FnOnce(&mut I::RecvQueue)) {
        if let Some(link) = &mut self.link {
            add(link.recv_queue_mut());
            self.pump(socket);
        }
    }

    /// The program has added an urgent byte to the send buffer. [`Engine::pump`] follows.
    pub fn urgent_written(&mut self, socket: &I::Socket) {
        if let Some(link) = &mut self.link {
            link.sdp_mut().set_urgent(true);
            socket.count(Counter::TxUrgent, 1);
        }
    }

    /// The memory of the segments that the send queue holds.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.link.as_ref().map_or(0, Link::in_flight)
    }

    /// Whether a write is worth trying. If not, [`Event::Writable`] follows when it is.
    #[inline]
    pub fn poll_writable(&mut self, socket: &mut I::Socket) -> bool {
        if socket.poll_writable(self.in_flight()) {
            return true;
        }
        // Unsignaled SENDs hold the memory that the writer needs, and only a completion frees it.
        let needs_completion = |link: &Link<I>| link.holds_unsignaled() && !link.is_probing();
        if socket.lacks_send_memory() && self.link.as_ref().is_some_and(needs_completion) {
            self.probe(socket);
        }
        false
    }

    /// Probes the peer, unless a probe is under way. [`Event::WrFinished`] follows the answer.
    pub fn probe(&mut self, socket: &mut I::Socket) {
        if let Some(link) = &mut self.link {
            link.request_probe();
            self.pump(socket);
        }
    }

    /// The bytes that have been written, and are not known to have reached the peer.
    pub fn undelivered(&self, socket: &I::Socket) -> usize {
        let sent = match &self.link {
            Some(link) if self.life.phase() != Phase::Ended => link.unconfirmed(),
            _ => self.life.lost(),
        };
        sent.saturating_add(socket.unsent())
    }

    /// Probes if that can bring [`Engine::undelivered`] to 0: the last frames of a burst are
    /// neither signaled nor acknowledged. Returns whether it has.
    pub fn confirm_delivery(&mut self, socket: &mut I::Socket) -> bool {
        let needs_probe = |link: &Link<I>| link.unconfirmed() != 0 && !link.is_probing();
        let probes = self.life.is_open()
            && socket.unsent() == 0
            && self.link.as_ref().is_some_and(needs_probe);
        if probes {
            self.probe(socket);
        }
        probes
    }
}

/// Zero copy, as the source. One writer at a time makes these calls.
impl<I: Io> Engine<I> {
    /// Whether the socket takes data by a SrcAvail. That of a TCP connection does only after its
    /// first Data message, from which the peer takes the first byte.
    pub fn may_advertise(&self) -> bool {
        let has_begun = |link: &Link<I>| link.first_bytes().sent.is_some();
        self.life.is_open()
            && !self.life.is_write_shut()
            && (!self.is_for_tcp() || self.link.as_ref().is_some_and(has_begun))
    }

    /// Starts to advertise a buffer. It gives the MR back if the socket takes no more data.
    pub fn start_src_avail(
        &mut self,
        socket: &mut I::Socket,
        offer: Offer<Mr<I>>,
    ) -> Result<(), Mr<I>> {
        let may_advertise = self.may_advertise();
        match &mut self.link {
            Some(link) if may_advertise => {
                link.tx_mut().mark_bulky();
                self.transfers.source.start(offer);
                self.pump(socket);
                Ok(())
            }
            _ => Err(offer.mr),
        }
    }

    /// Whether the peer may still read the buffer. [`Event::WrFinished`] follows when it cannot.
    pub fn is_src_avail_pending(&self) -> bool {
        self.transfers.source.is_pending()
    }

    /// How much of the buffer the peer has taken so far.
    pub fn src_avail_taken(&self) -> usize {
        self.transfers
            .source
            .taken(self.link.as_ref().map(Link::sdp))
    }

    /// Ends a SrcAvail that is no longer pending, and returns how much of it the peer has taken. If
    /// the link of a TCP connection has ended meanwhile that is not known, and all of the buffer
    /// must go by TCP.
    pub fn finish_src_avail(&mut self, socket: &I::Socket) -> Option<usize> {
        if self.is_for_tcp() {
            self.finish_lending(socket)
        } else {
            Some(self.src_avail_taken())
        }
    }

    /// Asks for the buffer back, although the peer may not have read all of it.
    pub fn cancel_src_avail(&mut self, socket: &mut I::Socket) {
        if let Some(link) = &mut self.link {
            self.transfers.source.cancel(link.sdp_mut());
            self.pump(socket);
        }
    }

    /// Takes the MR of the last SrcAvail, unless the send queue has it.
    pub fn take_mr(&mut self) -> Option<Mr<I>> {
        self.transfers.source.take_mr()
    }

    /// Keeps an unmapped MR for the next SrcAvail, if there can be one.
    pub fn keep_mr(&mut self, mr: Mr<I>) {
        if self.link.is_some() {
            self.transfers.source.keep_mr(mr);
        }
    }
}

/// Zero copy, as the sink. One reader at a time starts and finishes a read.
impl<I: Io> Engine<I> {
    /// The unread part of the peer's SrcAvail, if all earlier data is in the receive buffer.
    #[inline]
    pub fn offered(&self) -> Option<SrcAvail> {
        let link = self.link.as_ref()?;
        if !self.life.is_open() || link.has_unstored() {
            return None;
        }
        link.sdp().sink().offered()
    }

    /// Answers the peer's SrcAvail with SendSm.
    pub fn decline_src_avail(&mut self, socket: &mut I::Socket) {
        if let Some(link) = &mut self.link {
            link.sdp_mut().sink_mut().decline();
            self.pump(socket);
        }
    }

    /// Starts to read up to `max_len` offered bytes, if they are the next that the program should
    /// get. `make_wr` is told where they are. Returns how many they are.
    pub fn start_rdma_read(
        &mut self,
        socket: &mut I::Socket,
        max_len: u32,
        make_wr: impl FnOnce(SrcAvail) -> Read<I>,
    ) -> Option<usize> {
        if self.offered().is_none() || socket.fill().unread != 0 {
            return None;
        }
        let part = self
            .link
            .as_mut()?
            .sdp_mut()
            .sink_mut()
            .begin_read(max_len)?;
        self.transfers.sink.start(make_wr(part), part.len as usize);
        self.pump(socket);
        Some(part.len as usize)
    }

    /// Whether the device may still write to the reader. [`Event::WrFinished`] follows when it cannot.
    pub fn is_rdma_read_pending(&self) -> bool {
        self.transfers.sink.is_pending()
    }

    /// Ends a read that is no longer pending. Returns whether it has succeeded.
    pub fn finish_rdma_read(&mut self, socket: &I::Socket) -> bool {
        let read = self.transfers.sink.finish();
        if let (Some(len), true) = (read, self.is_for_tcp()) {
            self.note_received(socket, len);
        }
        read.is_some()
    }
}

/// Closing and aborting.
impl<I: Io> Engine<I> {
    /// `shutdown`. DisConn follows the data that has been written.
    pub fn shutdown(&mut self, socket: &mut I::Socket, read: bool, write: bool) {
        self.life.shut_down(read, write);
        self.announce(socket);
        self.pump(socket);
    }

    /// `close`. As with TCP, it aborts if data is unread or the program `wants_abort`.
    pub fn close(&mut self, socket: &mut I::Socket, wants_abort: bool) {
        let has_unstored = self.link.as_ref().is_some_and(Link::has_unstored);
        let has_unread = socket.fill().unread != 0 || has_unstored || self.offered().is_some();
        if wants_abort || has_unread || !self.life.is_open() {
            self.abort(socket, Cause::Aborted.into());
        } else {
            self.shutdown(socket, true, true);
        }
        self.life.orphan();
        self.release_if_done(socket);
        socket.notify(Event::NeedsWorker);
    }

    /// Whether it is open, and our DisConn has not reached the peer.
    pub fn awaits_disconn_delivery(&self) -> bool {
        let is_undelivered = |link: &Link<I>| !link.close_state().is_disconn_delivered();
        self.life.is_open() && self.link.as_ref().is_some_and(is_undelivered)
    }

    fn release_if_done(&self, socket: &mut I::Socket) {
        if self.life.is_orphan() && !self.awaits_disconn_delivery() {
            socket.notify(Event::Released);
        }
    }

    /// Has the connection torn down. The program learns of it after what has arrived is taken in.
    /// A TCP connection gets that again by TCP, so it returns at once.
    #[cold]
    pub fn fail(&mut self, socket: &mut I::Socket, failure: Reason) {
        self.life.fail(failure);
        socket.notify(Event::NeedsWorker);
        if self.is_for_tcp() && self.link.is_some() {
            self.end(socket);
        }
    }

    /// The same, when the QP has failed and so nothing more can be sent.
    #[cold]
    pub fn queue_failed(&mut self, socket: &mut I::Socket, failure: Reason) {
        if let Some(link) = &mut self.link {
            link.queue_failed();
        }
        self.fail(socket, failure);
    }

    /// Ends the connection at once, and sends AbortConn.
    #[cold]
    pub fn abort(&mut self, socket: &mut I::Socket, failure: Reason) {
        self.life.fail(failure);
        socket.notify(Event::NeedsWorker);
        match &mut self.link {
            Some(link) if self.life.phase() != Phase::Ended => link.request_abort(),
            _ => return,
        }
        self.end(socket);
        self.pump(socket);
    }

    /// Reports a bug in the engine or its owner, and aborts the connection.
    #[cold]
    pub fn invariant_broken(&mut self, socket: &mut I::Socket) {
        socket.notify(Event::BrokenInvariant);
        self.abort(socket, Cause::QueueError.into());
    }

    /// Ends the connection for its program.
    #[cold]
    fn end(&mut self, socket: &mut I::Socket) {
        if self.life.phase() == Phase::Ended {
            return;
        }
        let error = self.life.end(self.undelivered(socket));
        if self.is_for_tcp() {
            self.begin_return(socket);
        } else {
            socket.notify(Event::Ended(error));
        }
        self.announce(socket);
        self.release_if_done(socket);
        socket.notify(Event::NeedsWorker);
    }

    /// Takes what is left in the CQs, once their pollers have stopped.
    pub fn drain(&mut self, socket: &mut I::Socket) {
        while self.poll_recv(socket) == Next::Again {}
        while self.poll_send(socket) == Next::Again {}
    }

    /// Counts how the connection or the attempt has ended, tells the program, and gives up the
    /// queues. The tick has been stopped.
    pub fn detach(&mut self, socket: &mut I::Socket) -> Option<(I::SendQueue, I::RecvQueue)> {
        let has_ended = self.life.phase() == Phase::Ended;
        if let Some(link) = &self.link {
            self.transfers.source.settle(link.sdp());
            let is_a_disconnect = self.life.failure().is_some_and(Reason::is_a_disconnect);
            if !has_ended && link.has_unstored() {
                self.life.overrule(Some(Cause::NoMemory.into()));
            } else if !has_ended && link.sdp().is_over() && is_a_disconnect {
                // The peer had both DisConns, and disconnected before ours could complete.
                self.life.overrule(None);
            }
        }
        match self.life.failure() {
            Some(failure) => socket.count_drop(failure),
            None => socket.count(Counter::Closes, 1),
        }
        if !has_ended {
            self.end(socket);
        }
        self.is_tick_scheduled = false;
        self.link.take().map(Link::into_queues)
    }

    /// The QP and the MR have been destroyed, so the device can reach no program's pages.
    pub fn qp_destroyed(&mut self, socket: &mut I::Socket) {
        self.transfers.source.qp_destroyed();
        self.transfers.sink.qp_destroyed();
        self.trim_memory(socket);
        socket.notify(Event::WrFinished);
    }
}

/// Time. `now` may count from any moment, the same for all calls.
impl<I: Io> Engine<I> {
    /// Something has happened at which a tick should look, such as memory being freed.
    #[inline]
    pub fn request_tick(&mut self, socket: &mut I::Socket) {
        if !self.is_tick_scheduled {
            self.schedule_tick(socket);
        }
    }

    #[cold]
    fn schedule_tick(&mut self, socket: &mut I::Socket) {
        self.is_tick_scheduled = socket.schedule_tick(timers::tick_period(socket.user_timeout()));
        if !self.is_tick_scheduled {
            self.trim_memory(socket);
        }
    }

    fn trim_memory(&mut self, socket: &mut I::Socket) {
        let receive_memory = self.link.as_mut().map(|link| {
            link.trim_send_queue();
            let has_older = link.sdp().has_older_buffers() || link.has_unstored();
            link.recv_queue_mut().trim(socket, has_older)
        });
        socket.trim(self.in_flight(), receive_memory);
    }

    /// The time that [`Socket::schedule_tick`] was given has passed.
    pub fn tick(&mut self, socket: &mut I::Socket, timeouts: &Timeouts, now: Millis) {
        let needs_another = self.watch_traffic(socket, timeouts, now);
        // Cleared only now, so that the tick's own pump does not count as activity.
        self.is_tick_scheduled = false;
        if needs_another {
            self.schedule_tick(socket);
        }
    }

    /// Returns whether anything is left to watch.
    fn watch_traffic(&mut self, socket: &mut I::Socket, timeouts: &Timeouts, now: Millis) -> bool {
        let Self {
            life, transfers, ..
        } = self;
        let link = match &mut self.link {
            Some(link) if life.is_open() && life.is_live() => link,
            _ => return false,
        };
        if link.rescue(socket, transfers, life.is_write_shut()) {
            socket.count(Counter::TickRescues, 1);
        }
        let is_transferring = transfers.source.is_pending() || transfers.sink.is_pending();
        let delivery =
            self.delivery_timer
                .check(link, life, socket, is_transferring, timeouts, now);
        if self.bulk_timer.check(link, timeouts, now) && !socket.is_writing() {
            link.sdp_mut().shrink();
            drop(transfers.source.take_mr());
        }
        let is_grown = link.sdp().may_shrink() || transfers.source.has_mr();
        // The peer of a TCP connection keeps what it has sent until it is acknowledged.
        link.sdp_mut().acknowledge();
        let lacks_memory = link.is_out_of_budget();
        if let Err(cause) = delivery {
            self.abort(socket, cause.into());
        } else if lacks_memory && self.is_for_tcp() {
            self.return_to_tcp(socket, Stay::Limit);
        }
        self.trim_memory(socket);
        self.pump(socket);
        delivery == Ok(true) || is_grown
    }

    /// The worker runs: after [`Event::NeedsWorker`], after the time that this last returned, or
    /// because the options for keepalive have changed.
    pub fn run_timers(&mut self, socket: &mut I::Socket, timeouts: &Timeouts, now: Millis) -> Wait {
        let has_failed = self.life.failure().is_some();
        match (self.life.phase(), &self.link) {
            (Phase::Ended, Some(link)) => self.close_timer.delay_teardown(link, has_failed, now),
            (Phase::Ended, None) => Wait::TearDown,
            _ if has_failed => Wait::TearDown,
            (Phase::Open, _) => self.watch_open(socket, timeouts, now),
            _ => Wait::UntilWoken,
        }
    }

    fn watch_open(&mut self, socket: &mut I::Socket, timeouts: &Timeouts, now: Millis) -> Wait {
        let Some(link) = &mut self.link else {
            self.invariant_broken(socket);
            return Wait::TearDown;
        };
        let has_unstored = link.has_unstored();
        let mut delay = None;
        if self.life.is_orphan() {
            if link.close_state().is_disconn_delivered() {
                match self.close_timer.orphan_time_left(timeouts, now) {
                    // Send no AbortConn: it would give an error to a reader that has yet to come.
                    ..=0 => self.fail(socket, Cause::CloseTimeout.into()),
                    left => delay = Some(left),
                }
            }
        } else if let Some(keepalive) = socket.keepalive() {
            match self
                .keepalive_timer
                .check(link, keepalive, socket.user_timeout(), now)
            {
                Ok(left) => delay = Some(left),
                Err(cause) => self.abort(socket, cause.into()),
            }
        } else {
            self.keepalive_timer = KeepaliveTimer::default();
        }

        if has_unstored {
            self.poll_recv(socket);
        }
        self.pump(socket);
        if self.link.as_ref().is_some_and(Link::is_starved) {
            return Wait::For(delay.unwrap_or(Millis::MAX).min(timers::ALLOCATION_RETRY));
        }
        delay.map_or(Wait::UntilWoken, Wait::For)
    }
}
