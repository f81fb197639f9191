// SPDX-License-Identifier: GPL-2.0

//! From the receive queue to the inbox, and buffers back to the queue.

use super::buffers::{Pool, FIRST_SIZE};
use super::Link;
use crate::budget::{Charge, Direction, Purpose};
use crate::connection::{Connection, Phase, State};
use crate::counters::Counter;
use crate::inbox::Inbox;
use crate::reason::{Cause, Reason};
use kernel::prelude::*;
use kernel_ext::system::Time;
use rdma_ulp::{Next, Received, WcStatus};
use sdp_proto::conversation::Conversation;
use sdp_proto::credits::{Fill, FOR_CONTROL, LEAST_OPEN, MOST_BUFFERS};
use sdp_proto::frame::{Frame, Message};
use socket::{events, trace};

/// While more than this are posted, the rest can wait to be posted together.
const PLENTY: usize = MOST_BUFFERS - 4;

/// A frame, and how far its data has been stored.
pub(super) struct Unstored {
    frame: Received,
    offset: usize,
    urgent: Option<u8>,
    /// Some of it may have been stored by taking chunks.
    may_lack_chunks: bool,
}

/// What a batch of frames means for the socket.
#[derive(Default)]
struct News {
    has_data: bool,
    has_urgent: bool,
    has_offer: bool,
    is_signal_due: bool,
    ending: Option<Reason>,
}

/// The parts of a connection that a frame changes, while its queue is being polled.
struct Intake<'a> {
    talk: &'a mut Conversation,
    inbox: &'a mut Inbox,
    pool: &'a mut Pool,
    charge: &'a mut Charge,
    unstored: &'a mut KVec<Unstored>,
    connection: &'a Connection,
    posted: u16,
    /// `SO_RCVBUF`.
    limit: usize,
    is_inline: bool,
    takes_data: bool,
    news: News,
}

/// Answers a request for buffers of another size. Only the first size is gone back to.
#[cold]
fn choose_size(
    pool: &mut Pool,
    charge: &mut Charge,
    limit: usize,
    asked: u32,
    present: u32,
) -> u32 {
    if asked <= FIRST_SIZE {
        pool.shrink();
        return FIRST_SIZE;
    }
    let size = asked.min(pool.most_size(limit));
    if size > present && pool.grow(size, charge).is_ok() {
        size
    } else {
        present
    }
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
        self.posted = self.posted.saturating_sub(1);
        let (pool, charge) = (&mut *self.pool, &mut *self.charge);
        let (limit, stats) = (self.limit, &self.connection.host.stats);
        self.talk.receive(&frame, self.posted, |asked, present| {
            let size = choose_size(pool, charge, limit, asked, present);
            stats.add(Counter::Resizes, usize::from(size > present));
            stats.add(Counter::Shrinks, usize::from(size < present));
            size
        })?;
        self.news.has_offer |= matches!(frame.message, Message::Advert(_));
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
            may_lack_chunks: false,
        };
        let is_claimed = self.pool.claims(&data.frame);
        if frame.payload == 0 || (self.unstored.is_empty() && self.store(&mut data, is_claimed)) {
            self.pool.put(data.frame.into_buffer(), is_claimed);
        } else if self.unstored.push_within_capacity(data).is_err() {
            self.news.ending = Some(Cause::NoMemory.into());
        }
    }

    /// Returns whether there was memory for all of it.
    #[inline]
    fn store(&mut self, data: &mut Unstored, must_copy: bool) -> bool {
        self.news.has_data = true;
        let stored = self
            .inbox
            .store(&mut data.frame, &mut data.offset, must_copy);
        if stored.is_err() {
            data.may_lack_chunks |= !must_copy;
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
        while let Some(data) = leftovers.first_mut() {
            let is_claimed = !data.may_lack_chunks && self.pool.claims(&data.frame);
            if !self.store(data, is_claimed) {
                break;
            }
            if let Ok(data) = leftovers.remove(0) {
                self.pool.put(data.frame.into_buffer(), is_claimed);
            }
        }
        *self.unstored = leftovers;
    }
}

impl State {
    /// Takes one batch of frames.
    #[inline]
    pub(crate) fn poll_recv(&mut self, connection: &Connection) -> Next {
        let (Some(link), Some(charge), false) = (
            self.link.as_deref_mut(),
            self.charge.as_mut(),
            self.phase == Phase::Ended,
        ) else {
            return self.discard_frames();
        };
        let mut intake = Intake {
            posted: link.posted(),
            limit: self.options.receive_buffer,
            talk: &mut link.talk,
            inbox: &mut self.inbox,
            pool: &mut link.queues.pool,
            charge,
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
            if news.has_offer {
                link.offered_at = Time::now();
            }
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
    #[inline]
    fn wanted_buffers(&self, fill: Fill) -> usize {
        (self.talk.wanted_buffers(fill)).min(MOST_BUFFERS - self.unstored.len())
    }

    /// Whether more buffers should be posted now, if they can be paid for.
    #[inline]
    pub(crate) fn lacks_buffers(&self, fill: impl FnOnce() -> Fill) -> bool {
        let held = self.queues.recv.held();
        held <= PLENTY && self.wanted_buffers(fill()) > held
    }

    /// The memory of the receiving side, were `posted` buffers posted and none spare.
    #[inline]
    fn receive_memory(&self, inbox: &Inbox, posted: usize) -> usize {
        inbox.memory() + self.queues.pool.memory_for(posted + self.unstored.len())
    }

    /// Frees the spare buffers. Returns the memory that the receiving side still needs.
    pub(super) fn trim_buffers(&mut self, inbox: &Inbox) -> usize {
        let has_older = self.talk.has_older_buffers() || self.has_unstored();
        self.queues.pool.trim(has_older);
        let posted = self.queues.recv.held().max(FOR_CONTROL as usize);
        (self.receive_memory(inbox, posted)).max(self.queues.pool.least_memory())
    }

    /// How many buffers to have posted, when not all that are wanted can be paid for.
    #[cold]
    fn afford(&mut self, fill: Fill, inbox: &Inbox, charge: &mut Charge) -> usize {
        let memory = (charge.reserved(Direction::Receive)).saturating_sub(inbox.memory());
        let affordable = (self.queues.pool.count_in(memory)).saturating_sub(self.unstored.len());
        self.is_out_of_budget = affordable < LEAST_OPEN;
        let wanted = self.wanted_buffers(Fill { affordable, ..fill });
        // Data never uses the last buffers, so they have been paid for all along.
        let least = wanted.min(affordable.max(FOR_CONTROL as usize));
        let needed = self.receive_memory(inbox, wanted);
        if wanted == least || charge.reserve(Direction::Receive, needed, Purpose::Progress) {
            wanted
        } else {
            least
        }
    }

    /// Posts the buffers that the reader's backlog and the budget allow. Returns whether it found
    /// the memory.
    #[inline]
    pub(super) fn replenish(
        &mut self,
        connection: &Connection,
        fill: Fill,
        inbox: &Inbox,
        charge: &mut Charge,
    ) -> Result<bool, WcStatus> {
        let held = self.queues.recv.held();
        if held > PLENTY {
            return Ok(self.unstored.is_empty());
        }
        let mut wanted = self.wanted_buffers(fill);
        let needed = self.receive_memory(inbox, wanted.max(held));
        if charge.reserve(Direction::Receive, needed, Purpose::Speed) {
            self.is_out_of_budget = false;
        } else {
            connection.host.stats.count(Counter::MemoryLimited);
            wanted = self.afford(fill, inbox, charge);
        }
        let (queue, pool) = (&mut self.queues.recv, &mut self.queues.pool);
        let has_all = (held..wanted).all(|_| pool.get().and_then(|new| queue.push(new)).is_ok());
        if wanted > held {
            trace::post(connection.id, false, queue.post()?);
        }
        let held = queue.held();
        if pool.spare_count() != 0 {
            let used = self.receive_memory(inbox, held);
            let left = charge.reserved(Direction::Receive).saturating_sub(used);
            let pool = &mut self.queues.pool;
            pool.keep_spares(pool.count_in(left + pool.memory_for(0)));
        }
        let has_enough = has_all || (held >= LEAST_OPEN && self.queues.pool.lives_on_reserve());
        Ok(has_enough && self.unstored.is_empty())
    }

    /// Whether a refill has been missed: one that nothing but a tick would make.
    pub(super) fn has_missed_refill(&self, fill: Fill, inbox: &Inbox, charge: &Charge) -> bool {
        let needed = self.receive_memory(inbox, self.wanted_buffers(fill));
        self.lacks_buffers(|| fill)
            && needed <= charge.reserved(Direction::Receive)
            && !self.is_starved
            && !self.queues.pool.lives_on_reserve()
    }
}
