// SPDX-License-Identifier: GPL-2.0

//! A connection that is up: the queues of its QP, and the order in which things are posted there.

use crate::close::CloseState;
use crate::counter::Counter;
use crate::frame::Message;
use crate::hello::Buffers;
use crate::io::{Event, Io, Mr, Read, RecvQueue, SendPermit, SendQueue, Socket, Tag};
use crate::probe::Prober;
use crate::rdma_read::RdmaRead;
use crate::reason::{BrokenInvariant, Reason};
use crate::rx::{Batch, Received, Rx};
use crate::sdp_state::{SdpState, CREDIT_UPDATE};
use crate::src_avail::{SrcAvailTx, Wr};
use crate::switch_state::Confirm;
use crate::tx::{send_msg, Tx};
use crate::ways::Bytes;
use portable::poll::Polled;

/// The zero-copy transfer in each direction. They outlast the link: a call that has lent its pages
/// must wait until the QP has been destroyed.
pub(crate) struct Transfers<I: Io> {
    pub(crate) source: SrcAvailTx<Mr<I>>,
    pub(crate) sink: RdmaRead<Read<I>>,
}

/// What a batch of send completions has brought.
#[derive(Default)]
pub(crate) struct Completed {
    /// Something has finished that a call may be waiting for.
    pub(crate) awaited_wr: bool,
    pub(crate) disconn: bool,
    pub(crate) abort_conn: bool,
    pub(crate) is_broken: bool,
}

/// The queues of a connection, and all state that has a meaning only while they exist.
pub struct Link<I: Io> {
    send: I::SendQueue,
    rx: Rx<I::RecvQueue>,
    tx: Tx,
    sdp: SdpState,
    prober: Prober,
    close: CloseState,
    first_received: Option<u8>,
}

impl<I: Io> Link<I> {
    /// Starts from the buffers that each end has announced in the handshake.
    /// `must_send_first` says that the peer waits for a frame from us, if only an empty one.
    pub fn new(
        send: I::SendQueue,
        recv: I::RecvQueue,
        own: Buffers,
        peer: Buffers,
        must_send_first: bool,
    ) -> Self {
        Self {
            tx: Tx::new(send.max_payload()),
            send,
            rx: Rx::new(recv),
            sdp: SdpState::new(own, peer, must_send_first),
            prober: Prober::default(),
            close: CloseState::default(),
            first_received: None,
        }
    }

    /// Makes a new link one that carries a TCP stream.
    pub fn carry_tcp(&mut self, confirm: Confirm) {
        self.sdp.carry_tcp(confirm);
    }

    /// The part of [`Link::sent`] that has gone by SrcAvail.
    pub(crate) fn lent(&self) -> u64 {
        self.sent().wrapping_sub(self.sdp.data_sent())
    }

    pub(crate) fn first_bytes(&self) -> Bytes<Option<u8>> {
        Bytes {
            sent: self.tx.first(),
            received: self.first_received,
        }
    }

    /// Its send queue.
    #[inline]
    pub fn send_queue(&self) -> &I::SendQueue {
        &self.send
    }

    /// Its receive queue.
    #[inline]
    pub fn recv_queue(&self) -> &I::RecvQueue {
        self.rx.queue()
    }

    /// Its protocol state.
    #[inline]
    pub fn sdp(&self) -> &SdpState {
        &self.sdp
    }

    /// The bytes of the stream that have been sent, or read by the peer.
    pub fn sent(&self) -> u64 {
        self.tx.sent()
    }

    /// The most payload in a Data message, as things stand.
    #[inline]
    pub fn segment_len(&self, nagle: bool) -> usize {
        self.tx.segment_len(&self.sdp, nagle)
    }

    /// Whether a partial segment would wait now, for an event that will have it sent. A write can
    /// then be added to it without a call of [`Engine::pump`](crate::Engine::pump).
    #[inline]
    pub fn holds_back(&self, nagle: bool) -> bool {
        (nagle && self.send.awaits_completion()) || !self.sdp.allows_data()
    }

    /// A number that changes whenever the peer shows that it is alive.
    pub fn signs_of_life(&self) -> u64 {
        self.prober.signs_of_life()
    }

    /// Whether a probe is due or unanswered.
    pub fn is_probing(&self) -> bool {
        self.prober.is_pending()
    }

    /// Whether the memory budget stops the peer until something is read.
    pub fn is_out_of_budget(&self) -> bool {
        self.rx.is_out_of_budget()
    }

    pub(crate) fn missing_buffers(&self) -> usize {
        self.rx.missing()
    }

    /// The bytes that have been sent, and are not known to have arrived.
    pub(crate) fn unconfirmed(&self) -> usize {
        let unprobed = self.sdp.data_sent().wrapping_sub(self.prober.confirmed());
        unprobed.min(self.sdp.data_unacknowledged().into()) as usize
    }

    #[inline]
    pub(crate) fn in_flight(&self) -> usize {
        self.tx.in_flight()
    }

    /// Whether the send queue holds memory that no completion is due to free.
    pub(crate) fn holds_unsignaled(&self) -> bool {
        self.in_flight() != 0 && self.send.has_unsignaled()
    }

    #[inline]
    pub(crate) fn lacks_buffers(&self, socket: &I::Socket) -> bool {
        self.rx.lacks_buffers(&self.sdp, socket)
    }

    pub(crate) fn is_starved(&self) -> bool {
        self.rx.is_starved()
    }

    #[inline]
    pub(crate) fn has_unstored(&self) -> bool {
        self.rx.queue().unstored() != 0
    }

    #[inline]
    pub(crate) fn close_state(&self) -> &CloseState {
        &self.close
    }

    pub(crate) fn sdp_mut(&mut self) -> &mut SdpState {
        &mut self.sdp
    }

    pub(crate) fn tx_mut(&mut self) -> &mut Tx {
        &mut self.tx
    }

    pub(crate) fn recv_queue_mut(&mut self) -> &mut I::RecvQueue {
        self.rx.queue_mut()
    }

    pub(crate) fn into_queues(self) -> (I::SendQueue, I::RecvQueue) {
        (self.send, self.rx.into_queue())
    }

    pub(crate) fn request_probe(&mut self) {
        self.prober.request();
    }

    /// Has AbortConn sent, if that is possible yet. Otherwise the peer sees only a disconnect.
    pub(crate) fn request_abort(&mut self) {
        if self.send.is_open() && self.send.may_probe() {
            self.close.request_abort();
        }
    }

    pub(crate) fn queue_failed(&mut self) {
        self.close.queue_failed();
    }

    /// Posts receive buffers, and then all that may be sent, which announces those buffers.
    #[inline(always)]
    pub(crate) fn pump(
        &mut self,
        socket: &mut I::Socket,
        transfers: &mut Transfers<I>,
        is_write_shut: bool,
    ) -> Result<(), Reason> {
        loop {
            self.rx.refill(&self.sdp, socket)?;
            let has_posted = self.transmit(socket, transfers, is_write_shut)?;
            // Only a message that grants a new buffer may use the last credit, so refill again.
            if !has_posted || self.sdp.credits() != 1 {
                return Ok(());
            }
        }
    }

    /// Stages and posts all that may be sent, most pressing first. Returns whether there was any.
    #[inline(always)]
    fn transmit(
        &mut self,
        socket: &mut I::Socket,
        transfers: &mut Transfers<I>,
        is_write_shut: bool,
    ) -> Result<bool, Reason> {
        let Self {
            send,
            tx,
            sdp,
            prober,
            ..
        } = self;
        let Transfers { source, sink } = transfers;
        let posted = self.rx.posted();
        // Nothing can be added to a segment that DisConn or a SrcAvail waits behind.
        let nagle = socket.nagle() && !is_write_shut && !source.is_pending();
        if source.is_pending() && !sdp.source().is_open() {
            tx.add_sent(source.settle(sdp));
        }
        loop {
            let is_busy = send.awaits_completion();
            let may_probe = send.may_probe();
            let Some(permit) = send.permit() else {
                break;
            };
            let is_all_sent = socket.unsent() == 0;
            if let Some(message) = sdp.next_control(posted) {
                send_msg(permit, sdp, socket, message, &[], posted);
            } else if let Some(read) = sink.next_wr() {
                permit.rdma_read(read);
            } else if let Some(segment) = tx.next_segment(sdp, socket, is_busy, nagle) {
                tx.send_data(permit, sdp, socket, segment, nagle, posted);
            } else if let Some(wr) = source.next_wr(sdp, is_all_sent) {
                match wr {
                    Wr::RegMr(mr) => permit.reg_mr(mr),
                    Wr::SrcAvail(src_avail, payload) => {
                        send_msg(
                            permit,
                            sdp,
                            socket,
                            Message::SrcAvail(src_avail),
                            payload,
                            posted,
                        );
                    }
                    Wr::LocalInv(mr) => permit.local_inv(mr),
                }
            } else if is_write_shut && is_all_sent && sdp.allows_close() && may_probe {
                send_msg(permit, sdp, socket, Message::DisConn, &[], posted);
            } else if sdp.needs_update(posted) {
                send_msg(permit, sdp, socket, CREDIT_UPDATE, &[], posted);
            } else if prober.is_due() && may_probe {
                permit.probe();
                prober.sent(sdp.data_sent());
                socket.count(Counter::Probes, 1);
            } else {
                break;
            }
        }
        send.post()
    }

    /// Takes the place of [`Link::pump`] once the connection has failed.
    #[cold]
    pub(crate) fn pump_abort(&mut self, socket: &I::Socket) -> Result<(), Reason> {
        if self.close.is_abort_due() {
            if self.sdp.credits() == 0 {
                self.close.end_abort();
            } else if let Some(permit) = self.send.permit() {
                self.close.abort_sent();
                send_msg(
                    permit,
                    &mut self.sdp,
                    socket,
                    Message::AbortConn,
                    &[],
                    self.rx.posted(),
                );
            }
        }
        self.send.post().map(drop)
    }

    /// Sends what an event should have sent already. Returns whether any work had been missed.
    pub(crate) fn rescue(
        &mut self,
        socket: &mut I::Socket,
        transfers: &mut Transfers<I>,
        is_write_shut: bool,
    ) -> bool {
        let has_missed_refill = self.rx.has_missed_refill(&self.sdp, socket);
        // An error stays in the queue, and the next `pump` reports it.
        let has_sent = matches!(self.transmit(socket, transfers, is_write_shut), Ok(true));
        has_missed_refill || has_sent
    }

    /// Takes one batch of frames.
    #[inline]
    pub(crate) fn poll_recv(
        &mut self,
        socket: &mut I::Socket,
        takes_data: bool,
    ) -> (Received, Polled<Reason>) {
        let mut batch = Batch::new(
            &mut self.sdp,
            self.rx.posted(),
            takes_data,
            &mut self.first_received,
        );
        let polled = self.rx.queue_mut().poll(socket, &mut batch);
        let received = batch.finish();
        if received.frames != 0 {
            socket.count(Counter::RxMessages, received.frames);
            self.prober.peer_is_alive();
        }
        if received.payload != 0 {
            self.tx.data_received();
        }
        if received.has_src_avail {
            socket.notify(Event::SourceAlive);
        }
        (received, polled)
    }

    pub(crate) fn trim_send_queue(&mut self) {
        self.send.trim();
    }

    /// Takes one batch of send completions.
    #[inline]
    pub(crate) fn poll_send(
        &mut self,
        socket: &mut I::Socket,
        transfers: &mut Transfers<I>,
    ) -> (Completed, Polled<Reason>) {
        let Self {
            send,
            tx,
            sdp,
            prober,
            close,
            ..
        } = self;
        let mut completed = Completed::default();
        let mut apply = |tag,
                         mr,
                         completed: &mut Completed,
                         socket: &mut I::Socket|
         -> Result<(), BrokenInvariant> {
            match tag {
                Tag::Mr => {
                    transfers.source.completed(mr)?;
                    completed.awaited_wr |= !transfers.source.is_pending();
                }
                Tag::RdmaRead => {
                    transfers.sink.completed()?;
                    sdp.sink_mut().end_read();
                    prober.peer_is_alive();
                    socket.notify(Event::SourceAlive);
                    completed.awaited_wr = true;
                }
                Tag::DisConn => {
                    close.disconn_delivered();
                    prober.confirm(sdp.data_sent());
                    completed.awaited_wr = true;
                    completed.disconn = true;
                }
                Tag::AbortConn => {
                    close.end_abort();
                    completed.abort_conn = true;
                }
                Tag::Probe => {
                    prober.answered()?;
                    completed.awaited_wr = true;
                }
            }
            Ok(())
        };
        let polled = send.poll(|completion| {
            completed.is_broken |= tx.completed(completion.memory).is_err();
            if let Some(payload) = completion.payload {
                socket.recycle_payload(payload);
            }
            if let Some(tag) = completion.tag {
                let applied = apply(tag, completion.mr, &mut completed, socket);
                completed.is_broken |= applied.is_err();
            }
        });
        (completed, polled)
    }
}
