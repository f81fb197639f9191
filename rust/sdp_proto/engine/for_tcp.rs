// SPDX-License-Identifier: GPL-2.0

//! The engine's events for a socket that is TCP's, and has a link only from time to time.
//!
//! No failure of a link reaches the program: it only brings the bytes back to TCP.

use super::Engine;
use crate::counter::Counter;
use crate::io::{Event, Io, RecvQueue, Socket};
use crate::lifecycle::Phase;
use crate::link::Link;
use crate::reason::Cause;
use crate::stay::Stay;
use crate::switch_state::SwitchState;
use crate::ways::{Bytes, Inbound, Outbound, Ways};

impl<I: Io> Engine<I> {
    /// One whose bytes are on TCP. [`Engine::restart`] begins its one attempt at a link.
    pub fn for_tcp() -> Self {
        Self {
            ways: Ways::new(true),
            ..Self::default()
        }
    }

    /// The same, for the next attempt of the socket that has had `last`.
    pub fn for_tcp_after(last: &Self) -> Self {
        let mut this = Self::for_tcp();
        this.ways.uncounted = last.ways.uncounted;
        this
    }

    /// Whether it is from [`Engine::for_tcp`].
    #[inline]
    pub fn is_for_tcp(&self) -> bool {
        self.ways.is_for_tcp
    }

    /// Where a write goes.
    #[inline]
    pub fn outbound(&self) -> Outbound {
        self.ways.outbound
    }

    /// Where a read looks.
    #[inline]
    pub fn inbound(&self) -> Inbound {
        self.ways.inbound
    }

    /// Whether TCP has all the bytes of both directions.
    pub fn is_all_on_tcp(&self) -> bool {
        self.outbound() == Outbound::Tcp && self.inbound() == Inbound::Tcp
    }

    /// Whether it has a link, or is making one, that has not failed.
    pub fn wants_link(&self) -> bool {
        use Phase::{Accepting, Connecting, Open};
        self.life.is_live() && matches!(self.life.phase(), Connecting | Accepting | Open)
    }

    /// Whether it has, or has had, a link to a peer that has proved itself.
    pub fn has_moved(&self) -> bool {
        self.ways.has_moved
    }

    /// What [`Engine::return_to_tcp`] was given, if that has ended the link.
    pub fn why_returned(&self) -> Option<Stay> {
        self.ways.why
    }

    /// The bytes that have gone by the link.
    pub fn bytes_by_rdma(&self) -> Bytes<u64> {
        Bytes {
            sent: self.link().map_or(self.ways.by_rdma.sent, Link::sent),
            ..self.ways.by_rdma
        }
    }

    /// How many of the first bytes of [`Outbound::Returning`] are the record, or are known to have
    /// reached the peer's host.
    pub fn repeated(&self) -> usize {
        self.ways.repeated
    }

    /// What to add to TCP's counts of bytes, so that they count the program's.
    pub fn take_uncounted(&mut self) -> Bytes<i64> {
        core::mem::take(&mut self.ways.uncounted)
    }

    pub(crate) fn ways_mut(&mut self) -> &mut Ways {
        &mut self.ways
    }

    /// Whether the peer's Switch waits for bytes that have yet to arrive by TCP.
    pub fn awaits_tcp(&self) -> bool {
        self.peer_switches_at().is_some()
    }

    pub(crate) fn peer_switches_at(&self) -> Option<u32> {
        self.switch_state()?.peer_switches_at()
    }

    fn switch_state(&self) -> Option<&SwitchState> {
        let is_open = self.life.is_open() && self.life.is_live();
        Some(self.link.as_ref().filter(|_| is_open)?.sdp().switch())
    }

    /// Applies `change` if the link is open, and sends what has become due.
    pub(crate) fn change_switch(
        &mut self,
        socket: &mut I::Socket,
        change: impl FnOnce(&mut SwitchState),
    ) {
        if let (true, Some(link)) = (self.life.is_open(), &mut self.link) {
            change(link.sdp_mut().switch_mut());
            self.pump(socket);
        }
    }

    /// No call of the program is inside TCP's receiving code, and none will wait there while the
    /// link lasts. So the peer may switch. Until the link is open and proved, it does nothing.
    pub fn announce_ready(&mut self, socket: &mut I::Socket) {
        // A needless pump would ask for a tick, and so keep an idle link from falling silent.
        if self.switch_state().is_some_and(SwitchState::owes_ready) {
            self.change_switch(socket, SwitchState::announce_ready);
        }
    }

    /// The program has read bytes that came by TCP. A peer that goes on sending so may have
    /// returned without our hearing of it. It then waits for our Resume record, which a probe that
    /// fails brings about.
    pub fn tcp_data_read(&mut self, socket: &mut I::Socket) {
        if self.outbound() == Outbound::Rdma {
            self.probe(socket);
        }
    }

    /// Whether the peer is ready for [`Engine::switch_at`].
    pub fn may_switch(&self) -> bool {
        self.switch_state().is_some_and(SwitchState::may_switch)
    }

    /// Has writes go to the send buffer, if [`Engine::may_switch`]. `sequence` follows the last
    /// byte that TCP has been given, and no call is about to give it more.
    pub fn switch_at(&mut self, socket: &mut I::Socket, sequence: u32) {
        if self.may_switch() {
            self.ways.outbound = Outbound::Rdma;
            self.change_switch(socket, |switch| switch.switch_at(sequence));
        }
    }

    /// Gives up the link, or the attempt at one.
    pub fn return_to_tcp(&mut self, socket: &mut I::Socket, why: Stay) {
        if self.wants_link() {
            self.ways.why = Some(why);
            self.abort(socket, Cause::Returned.into());
        }
    }

    /// TCP has taken all that [`Outbound::Returning`] stands for, or has no more use for it.
    pub fn outbound_returned(&mut self) {
        self.ways.outbound = Outbound::Tcp;
    }

    /// TCP's connection has been dissolved after [`Engine::return_to_tcp`], and the owner has
    /// emptied both buffers.
    pub fn forget_stream(&mut self) {
        self.ways.outbound = Outbound::Tcp;
        self.ways.inbound = Inbound::Tcp;
        self.ways.uncounted = Bytes::default();
    }

    /// Tries again to store what has arrived and has found no memory. Returns whether any is left.
    /// The peer may have been told that we have it, so teardown must wait until none is.
    pub fn holds_unstored(&mut self, socket: &mut I::Socket) -> bool {
        let awaits_bytes = self.is_for_tcp() && self.inbound() != Inbound::Tcp;
        match &mut self.link {
            Some(link) if awaits_bytes && link.has_unstored() => {
                link.recv_queue_mut().store_unstored(socket);
                if !link.has_unstored() {
                    socket.notify(Event::NeedsTcpWorker);
                }
                link.has_unstored()
            }
            _ => false,
        }
    }

    #[inline]
    pub(super) fn note_received(&mut self, socket: &I::Socket, len: usize) {
        let Ways {
            by_rdma, uncounted, ..
        } = &mut self.ways;
        by_rdma.received = by_rdma.received.wrapping_add(len as u64);
        uncounted.received = uncounted.received.wrapping_add(len as i64);
        socket.count(Counter::RxBytes, len);
    }

    /// The bytes that the peer has taken from SrcAvails, by the time that it has ended each.
    fn lent(&self) -> u64 {
        match &self.link {
            Some(link) if self.life.phase() != Phase::Ended => link.lent(),
            _ => self.ways.lent,
        }
    }

    pub(super) fn finish_lending(&mut self, socket: &I::Socket) -> Option<usize> {
        let lent = self.lent();
        let taken = lent.wrapping_sub(core::mem::replace(&mut self.ways.lent_reported, lent));
        self.ways.uncounted.sent = self.ways.uncounted.sent.wrapping_add(taken as i64);
        socket.count(Counter::TxBytes, taken as usize);
        (taken != 0 || self.life.is_open()).then_some(taken as usize)
    }

    /// Notes what a batch of frames has brought: `payload` bytes, and acknowledgements.
    #[inline]
    pub(super) fn note_frames(&mut self, socket: &mut I::Socket, payload: usize) {
        self.note_received(socket, payload);
        let Some(link) = &self.link else {
            return;
        };
        let Ways {
            acknowledged,
            uncounted,
            ..
        } = &mut self.ways;
        let sdp = link.sdp();
        let total = sdp
            .data_sent()
            .wrapping_sub(sdp.data_unacknowledged().into());
        let new = total.wrapping_sub(core::mem::replace(acknowledged, total));
        if new != 0 {
            uncounted.sent = uncounted.sent.wrapping_add(new as i64);
            socket.forget_sent(new as usize);
        }
    }

    /// The link has opened, or a message has changed its switch state.
    #[cold]
    pub(super) fn switch_changed(&mut self, socket: &mut I::Socket) {
        if !self.ways.has_moved && self.switch_state().is_some_and(SwitchState::is_proved) {
            self.ways.has_moved = true;
            socket.count(Counter::Moves, 1);
        }
        socket.notify(Event::NeedsTcpWorker);
    }

    /// Takes the place of [`Event::Ended`].
    #[cold]
    pub(super) fn begin_return(&mut self, socket: &mut I::Socket) {
        if let Some(link) = &self.link {
            self.ways.by_rdma.sent = link.sent();
            self.ways.lent = link.lent();
            let unacknowledged = link.sdp().data_unacknowledged() as usize;
            self.ways.repeated = unacknowledged.saturating_sub(link.unconfirmed());
            self.ways.link_ended(link.first_bytes());
        }
        socket.notify(Event::NeedsTcpWorker);
    }
}
