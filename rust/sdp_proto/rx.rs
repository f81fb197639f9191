// SPDX-License-Identifier: GPL-2.0

//! Applies received frames, and decides how many receive buffers to post.

use crate::counter::Counter;
use crate::credits::{Fill, FOR_CONTROL, MAX_BUFS, MIN_OPEN_BUFS};
use crate::frame::{Frame, Message};
use crate::io::{Event, FrameHandler, Purpose, RecvQueue, Socket};
use crate::reason::{Cause, Reason};
use crate::sdp_state::SdpState;

/// No buffer is posted while more than this are, so that they are posted in batches.
const PLENTY: usize = MAX_BUFS - 4;

/// What a batch of frames has brought.
#[derive(Clone, Copy, Default)]
pub(crate) struct Received {
    pub(crate) frames: usize,
    pub(crate) payload: usize,
    pub(crate) has_src_avail: bool,
    /// One of the messages that only a connection for TCP has.
    pub(crate) has_switch_message: bool,
    /// The frames after the one that caused it are ignored.
    pub(crate) abort: Option<Reason>,
}

/// One batch of frames, while the CQ is being polled.
pub(crate) struct Batch<'a> {
    sdp: &'a mut SdpState,
    posted: u16,
    /// Whether anybody could still read data.
    takes_data: bool,
    /// The first byte of the connection's first Data message.
    first: &'a mut Option<u8>,
    received: Received,
}

impl<'a> Batch<'a> {
    #[inline]
    pub(crate) fn new(
        sdp: &'a mut SdpState,
        posted: u16,
        takes_data: bool,
        first: &'a mut Option<u8>,
    ) -> Self {
        Self {
            sdp,
            posted,
            takes_data,
            first,
            received: Received::default(),
        }
    }

    #[inline]
    pub(crate) fn finish(self) -> Received {
        self.received
    }

    #[inline]
    fn apply(
        &mut self,
        frame: Frame,
        resize: impl FnOnce(u32, u32) -> u32,
    ) -> Result<Frame, Reason> {
        self.posted = self.posted.saturating_sub(1);
        self.received.frames = self.received.frames.wrapping_add(1);
        self.sdp.receive(&frame, self.posted, resize)?;
        if matches!(frame.message, Message::AbortConn) {
            return Err(Cause::PeerAborted.into());
        }
        if frame.payload != 0 && !self.takes_data {
            return Err(Cause::Aborted.into());
        }
        self.received.payload = self.received.payload.wrapping_add(frame.payload);
        self.received.has_switch_message |= frame.message.is_for_tcp();
        self.received.has_src_avail |= matches!(frame.message, Message::SrcAvail(_));
        Ok(frame)
    }
}

impl FrameHandler for Batch<'_> {
    #[inline]
    fn handle(
        &mut self,
        bsdh: &[u8],
        rest: usize,
        body: impl Fn(&mut [u8]),
        resize: impl FnOnce(u32, u32) -> u32,
    ) -> Option<Frame> {
        if self.received.abort.is_some() {
            return None;
        }
        let parsed = Frame::parse(bsdh, rest, &body).map_err(Reason::from);
        match parsed.and_then(|frame| self.apply(frame, resize)) {
            Ok(frame) => {
                if self.first.is_none() && frame.payload != 0 {
                    body(core::slice::from_mut(self.first.insert(0)));
                }
                Some(frame)
            }
            Err(reason) => {
                self.abort(reason);
                None
            }
        }
    }

    fn abort(&mut self, reason: Reason) {
        self.received.abort = Some(reason);
    }
}

/// A receive queue, and why it has fewer buffers than the reader's backlog allows.
pub(crate) struct Rx<Q> {
    queue: Q,
    /// An allocation has failed, and the worker is to try again.
    is_starved: bool,
    /// The buffers that were wanted, paid for, and could not be allocated.
    missing: usize,
    /// The memory budget stops the peer before `SO_RCVBUF` does.
    is_out_of_budget: bool,
}

impl<Q: RecvQueue<Socket: Socket>> Rx<Q> {
    pub(crate) fn new(queue: Q) -> Self {
        Self {
            queue,
            is_starved: false,
            missing: 0,
            is_out_of_budget: false,
        }
    }

    #[inline]
    pub(crate) fn queue(&self) -> &Q {
        &self.queue
    }

    #[inline]
    pub(crate) fn queue_mut(&mut self) -> &mut Q {
        &mut self.queue
    }

    pub(crate) fn into_queue(self) -> Q {
        self.queue
    }

    /// The `bufs` of a BSDH that is sent now.
    #[inline]
    pub(crate) fn posted(&self) -> u16 {
        self.queue.posted() as u16
    }

    pub(crate) fn is_starved(&self) -> bool {
        self.is_starved
    }

    pub(crate) fn missing(&self) -> usize {
        self.missing
    }

    pub(crate) fn is_out_of_budget(&self) -> bool {
        self.is_out_of_budget
    }

    #[inline]
    fn wanted(&self, sdp: &SdpState, fill: Fill) -> usize {
        let unused = MAX_BUFS.saturating_sub(self.queue.unstored());
        sdp.wanted_buffers(fill).min(unused)
    }

    /// Whether more buffers should be posted now, memory permitting.
    #[inline]
    pub(crate) fn lacks_buffers(&self, sdp: &SdpState, socket: &Q::Socket) -> bool {
        let posted = self.queue.posted();
        posted <= PLENTY && self.wanted(sdp, socket.fill()) > posted
    }

    /// Whether buffers are missing that nothing has kept from being posted.
    pub(crate) fn has_missed_refill(&self, sdp: &SdpState, socket: &Q::Socket) -> bool {
        self.lacks_buffers(sdp, socket)
            && self.wanted(sdp, socket.fill()) <= self.queue.affordable(socket)
            && !self.is_starved
            && !self.queue.lives_on_reserve()
    }

    /// Posts the buffers that the reader's backlog and the memory budget allow.
    #[inline]
    pub(crate) fn refill(&mut self, sdp: &SdpState, socket: &mut Q::Socket) -> Result<(), Reason> {
        let posted = self.queue.posted();
        self.missing = 0;
        if posted <= PLENTY {
            let mut wanted = self.wanted(sdp, socket.fill());
            if self
                .queue
                .reserve(socket, wanted.max(posted), Purpose::Speed)
            {
                self.is_out_of_budget = false;
            } else {
                wanted = self.wanted_within_budget(sdp, socket);
            }
            if !self.queue.post(socket, wanted)? {
                self.missing = wanted.saturating_sub(self.queue.posted());
            }
        }
        let is_starved = self.missing != 0 || self.queue.unstored() != 0;
        if is_starved && !self.is_starved {
            socket.notify(Event::NeedsWorker);
        }
        self.is_starved = is_starved;
        Ok(())
    }

    /// How many buffers to have posted, when the budget has refused the full number.
    #[cold]
    fn wanted_within_budget(&mut self, sdp: &SdpState, socket: &mut Q::Socket) -> usize {
        socket.count(Counter::MemoryLimited, 1);
        let affordable = self.queue.affordable(socket);
        self.is_out_of_budget = affordable < MIN_OPEN_BUFS;
        let wanted = self.wanted(
            sdp,
            Fill {
                affordable,
                ..socket.fill()
            },
        );
        // Data never uses the last two buffers, so their memory is still reserved.
        let paid_for = affordable.max(FOR_CONTROL as usize);
        if wanted <= paid_for || self.queue.reserve(socket, wanted, Purpose::Progress) {
            wanted
        } else {
            paid_for
        }
    }
}
