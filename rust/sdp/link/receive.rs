// SPDX-License-Identifier: GPL-2.0

//! From the receive queue to the inbox, and buffers back to the queue.

use super::{buffer_for, most_size, Link};
use crate::connection::{Connection, Phase, State};
use crate::counters::Counter;
use crate::inbox::Inbox;
use crate::reason::{Cause, Reason};
use kernel::prelude::*;
use rdma_ulp::{Next, Received, RecvBuffer, Status};
use socket::{events, trace};
use wire::sdp::conversation::Conversation;
use wire::sdp::credits::{Fill, MOST_BUFFERS};
use wire::sdp::frame::{Frame, Message};

/// While more than this are posted, the rest can wait to be posted together.
const PLENTY: usize = MOST_BUFFERS - 4;

/// A frame, and how far its data has been stored.
pub(super) struct Unstored {
    frame: Received,
    offset: usize,
    urgent: Option<u8>,
}

/// What a batch of frames means for the socket.
#[derive(Default)]
struct News {
    has_data: bool,
    has_urgent: bool,
    is_signal_due: bool,
    ending: Option<Reason>,
}

/// The parts of a connection that a frame changes, while its queue is being polled.
struct Intake<'a> {
    talk: &'a mut Conversation,
    inbox: &'a mut Inbox,
    spare: &'a mut KVec<RecvBuffer>,
    unstored: &'a mut KVec<Unstored>,
    connection: &'a Connection,
    posted: u16,
    most_size: u32,
    is_inline: bool,
    takes_data: bool,
    news: News,
}

impl Intake<'_> {
    #[inline]
    fn understand(&mut self, received: &Received) -> Result<Frame, Reason> {
        let frame = Frame::parse(received.head(), received.data_len(), |body| {
            let start = received.data_from(0).iter();
            body.iter_mut()
                .zip(start)
                .for_each(|(to, from)| *to = *from);
        })?;
        let size = self.talk.own_size();
        self.posted = self.posted.saturating_sub(1);
        self.talk.receive(&frame, self.posted, self.most_size)?;
        if self.talk.own_size() != size {
            self.connection.host.stats.count(Counter::Resizes);
        }
        match frame.message {
            Message::Abort => Err(Cause::PeerAborted.into()),
            _ if frame.payload != 0 && !self.takes_data => Err(Cause::Aborted.into()),
            _ => Ok(frame),
        }
    }

    #[inline]
    fn take(&mut self, received: Received) {
        if self.news.ending.is_some() {
            return;
        }
        let frame = match self.understand(&received) {
            Ok(frame) => frame,
            Err(reason) => return self.news.ending = Some(reason),
        };
        if frame.urgent_pending {
            self.news.is_signal_due |= self.inbox.expect_urgent();
        }
        let urgent = match frame.message {
            Message::Data { urgent: true } => {
                received.data_from(frame.payload - 1).first().copied()
            }
            _ => None,
        };
        let mut data = Unstored {
            offset: received.data_len() - frame.payload,
            frame: received,
            urgent,
        };
        if frame.payload == 0 || (self.unstored.is_empty() && self.store(&mut data)) {
            let _ = self.spare.push_within_capacity(data.frame.into_buffer());
        } else if self.unstored.push_within_capacity(data).is_err() {
            self.news.ending = Some(Cause::NoMemory.into());
        }
    }

    /// Returns whether there was memory for all of it.
    #[inline]
    fn store(&mut self, data: &mut Unstored) -> bool {
        self.news.has_data = true;
        if self.inbox.store(&mut data.frame, &mut data.offset).is_err() {
            return false;
        }
        if let Some(byte) = data.urgent {
            self.news.is_signal_due |= self.inbox.mark(byte, self.is_inline);
            self.news.has_urgent = true;
            self.connection.host.stats.count(Counter::UrgentReceived);
        }
        true
    }

    fn store_leftovers(&mut self) {
        let mut leftovers = core::mem::take(self.unstored);
        while leftovers.first_mut().is_some_and(|data| self.store(data)) {
            drop(leftovers.remove(0));
        }
        *self.unstored = leftovers;
    }
}

impl State {
    /// Takes one batch of frames.
    #[inline]
    pub(crate) fn poll_recv(&mut self, connection: &Connection) -> Next {
        let fill = self.fill(&connection.host);
        let Some(link) = self
            .link
            .as_deref_mut()
            .filter(|_| self.phase != Phase::Ended)
        else {
            return self.discard_frames();
        };
        let mut intake = Intake {
            posted: link.posted(),
            most_size: most_size(link.queues.recv.device(), fill),
            talk: &mut link.talk,
            inbox: &mut self.inbox,
            spare: &mut link.spare,
            unstored: &mut link.unstored,
            connection,
            is_inline: self.options.urgent_inline,
            takes_data: !(self.shut.read && self.shut.write),
            news: News::default(),
        };
        if !intake.unstored.is_empty() {
            intake.store_leftovers();
        }
        let before = intake.posted;
        let polled = link.queues.recv.poll(|received| intake.take(received));
        let (frames, news) = (before - intake.posted, intake.news);
        if frames != 0 {
            trace::completions(connection.id, false, frames.into());
            (connection.host.stats).add(Counter::MessagesReceived, frames.into());
            link.heard += 1;
            link.may_speak = true;
            link.is_streaming &= !news.has_data;
        }
        let has_all_data = link.talk.peer_has_closed() && link.unstored.is_empty();
        if self.phase == Phase::Accepting && frames != 0 {
            self.wake_driver();
        }
        self.tell(&news);
        if has_all_data && !self.has_all_data {
            (self.has_all_data, self.shut.read) = (true, true);
            self.announce(connection);
        }
        match (news.ending, polled.failure) {
            (Some(reason @ Reason::Other(Cause::PeerAborted)), _) => {
                self.fail(reason);
                self.conclude(connection);
            }
            (Some(reason), _) => self.abort(connection, reason),
            (None, Some(status)) => self.queue_failed(status),
            (None, None) => self.pump(connection),
        }
        polled.next()
    }

    /// After the end, only a failure of the queue is still of interest.
    fn discard_frames(&mut self) -> Next {
        let Some(link) = &mut self.link else {
            return Next::Stop;
        };
        let polled = link.queues.recv.poll(drop);
        if let Some(status) = polled.failure {
            self.queue_failed(status);
        }
        polled.next()
    }

    #[inline]
    fn tell(&self, news: &News) {
        let Some(socket) = &self.socket else { return };
        if news.is_signal_due {
            socket.signal_urgent();
        }
        if news.has_data {
            socket.wake(events::READABLE | if news.has_urgent { events::URGENT } else { 0 });
        }
    }
}

impl Link {
    /// How many more buffers should be posted now.
    #[inline]
    pub(crate) fn missing_buffers(&self, fill: impl FnOnce() -> Fill) -> usize {
        match self.queues.recv.held() {
            held if held > PLENTY => 0,
            held => (self.talk.wanted_buffers(fill()))
                .min(MOST_BUFFERS - self.unstored.len())
                .saturating_sub(held),
        }
    }

    /// Keeps a buffer that was made where sleeping is allowed.
    pub(crate) fn add_spare(&mut self, buffer: RecvBuffer) {
        self.spare.truncate(MOST_BUFFERS - 1);
        let _ = self.spare.push_within_capacity(buffer);
    }

    /// Posts the buffers that the reader's backlog allows. Returns whether it found the memory.
    #[inline]
    pub(super) fn replenish(&mut self, id: u64, fill: Fill) -> Result<bool, Status> {
        let (missing, queue) = (self.missing_buffers(|| fill), &mut self.queues.recv);
        let mut add_one = || {
            let size = self.talk.own_size();
            queue.push(buffer_for(
                self.spare.pop(),
                queue.device(),
                size,
                GFP_ATOMIC,
            )?)
        };
        let has_all = (0..missing).all(|_| add_one().is_ok());
        if missing != 0 {
            trace::post(id, false, self.queues.recv.post()?);
        }
        Ok(has_all && self.unstored.is_empty())
    }
}
