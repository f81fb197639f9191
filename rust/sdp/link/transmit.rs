// SPDX-License-Identifier: GPL-2.0

//! From the outbox, and all else that is due, to the send queue.

use super::{Farewell, Link, Tag};
use crate::connection::{Connection, Phase, State};
use crate::counters::{Counter, Stats};
use crate::outbox::{memory_of, Outbox};
use kernel_ext::bytes::CHUNK;
use kernel_ext::memory::{Cursor, Either};
use kernel_ext::system::Time;
use rdma_ulp::{Body, Next, SendFlags, WcStatus, HEAD_CAPACITY};
use sdp_proto::frame::{Head, Message, HEADER_LEN};
use socket::{events, trace};

/// A connection that has sent less is not worth larger buffers.
const BULK: u64 = 64 << 10;

impl Link {
    #[inline]
    fn head_for(&mut self, message: Message, payload: usize, stats: &Stats) -> Head {
        stats.count(Counter::MessagesSent);
        self.talk.send(message, payload, self.posted()).head()
    }

    /// Stages a frame whose payload is short enough to be copied. The queue has room.
    #[inline]
    pub(crate) fn say(&mut self, message: Message, payload: &[u8], signaled: bool, stats: &Stats) {
        let (counter, tag) = match message {
            Message::Data { .. } if payload.is_empty() => (Some(Counter::Updates), None),
            Message::Advert(_) => (Some(Counter::Adverts), None),
            Message::Cancel => (Some(Counter::Cancels), None),
            Message::SendInstead => (Some(Counter::Declines), None),
            Message::Close => (None, Some(Tag::Close)),
            Message::Abort => (None, Some(Tag::Abort)),
            _ => (None, None),
        };
        counter.into_iter().for_each(|counter| stats.count(counter));
        let head = self.head_for(message, payload.len(), stats);
        let head = head.as_bytes();
        let flags = SendFlags {
            signaled,
            confirmed: tag.is_some(),
            ..SendFlags::default()
        };
        if let Some(room) = self.queues.send.room() {
            room.send_with(head.len() + payload.len(), flags, tag, |frame| {
                let (first, rest) = frame.split_at_mut(head.len());
                first.copy_from_slice(head);
                rest.copy_from_slice(payload);
            });
        }
    }

    /// Stages the next segment, if one may go.
    ///
    /// Unless the program wants no delay, a short segment waits while a completion is awaited. The
    /// first after data has come asks for none, so a request and its answer cost none.
    #[inline]
    fn stage_data(
        &mut self,
        outbox: &mut Outbox,
        limit: usize,
        may_delay: bool,
        stats: &Stats,
    ) -> bool {
        let is_busy = self.queues.send.awaits_completion();
        if !self.talk.allows_data() || (is_busy && self.in_flight >= limit) {
            return false;
        }
        let Some((mut segment, is_short)) = outbox.take(may_delay && is_busy) else {
            return false;
        };
        let (len, urgent) = (segment.bytes.len(), segment.is_urgent);
        if urgent {
            self.talk.set_urgent(outbox.has_urgent());
        } else if !is_short && self.sent >= BULK {
            (self.talk).ask_for_size((HEADER_LEN + self.most_payload()) as u32);
        }
        self.is_bulky |= !is_short || len > CHUNK;
        let paces = may_delay && is_short && self.is_streaming;
        (self.sent, self.is_streaming) = (self.sent + len as u64, true);
        let message = Message::Data { urgent };
        if HEADER_LEN + len <= HEAD_CAPACITY {
            self.say(
                message,
                segment.bytes.chunks().next().unwrap_or_default(),
                paces,
                stats,
            );
            outbox.recycle(segment);
            return true;
        }
        self.in_flight += segment.memory;
        let flags = SendFlags {
            signaled: paces || self.in_flight >= limit || outbox.is_out_of_budget,
            ..SendFlags::default()
        };
        let body = Body {
            memory: Either::Left(core::mem::take(&mut segment.bytes)),
            start: Cursor::default(),
            len,
        };
        outbox.recycle(segment);
        let head = self.head_for(message, len, stats);
        if let Some(room) = self.queues.send.room() {
            room.send(head.as_bytes(), Some(body), flags, None);
        }
        true
    }

    /// Whether a short segment has to wait for something that will have it sent.
    #[inline]
    pub(crate) fn holds_back(&self, may_delay: bool) -> bool {
        (may_delay && self.queues.send.awaits_completion()) || !self.talk.allows_data()
    }

    /// Stages what is due when no data can go.
    #[inline]
    fn stage_trailer(&mut self, wants_close: bool, stats: &Stats) -> bool {
        if wants_close && self.talk.allows_close() && self.may_probe() {
            self.close = Farewell::Sent;
            self.say(Message::Close, &[], false, stats);
        } else if let Some(update) = self.talk.next_update(self.posted()) {
            self.say(update, &[], false, stats);
        } else if self.owes_probe && self.may_probe() {
            if let Some(room) = self.queues.send.room() {
                room.probe(Tag::Probe);
            }
            self.owes_probe = false;
            self.probing = Some(self.talk.data_sent());
            stats.count(Counter::Probes);
        } else {
            return false;
        }
        true
    }

    fn stage_abort(&mut self, stats: &Stats) {
        if self.abort == Farewell::Owed && self.talk.credits() == 0 {
            self.abort = Farewell::Unneeded;
        } else if self.abort == Farewell::Owed && self.queues.send.has_room() {
            self.abort = Farewell::Sent;
            self.say(Message::Abort, &[], false, stats);
        }
    }
}

impl State {
    /// Stages and posts all that may go. Returns how many work requests that was.
    #[inline(always)]
    pub(super) fn transmit(&mut self, stats: &Stats, is_live: bool) -> Result<usize, WcStatus> {
        let Some(link) = self.link.as_deref_mut() else {
            return Ok(0);
        };
        let limit = self.options.send_buffer;
        let may_delay = self.tuning.may_delay() && !self.shut.write && !self.loan.is_out();
        while is_live && link.may_speak && link.queues.send.has_room() {
            if let Some(message) = link.talk.next_control(link.posted()) {
                link.say(message, &[], false, stats);
            } else if !(self.fetch.stage(link)
                || (self.outbox.len() != 0
                    && link.stage_data(&mut self.outbox, limit, may_delay, stats))
                || self.loan.stage(link, self.outbox.len() == 0, stats)
                || link.stage_trailer(self.shut.write && self.outbox.len() == 0, stats))
            {
                break;
            }
        }
        if !is_live {
            link.stage_abort(stats);
        }
        link.queues.send.post()
    }

    /// Posts receive buffers, and then sends. Returns whether that may have made room for more.
    #[inline(always)]
    fn refill_and_send(
        &mut self,
        connection: &Connection,
        is_live: bool,
    ) -> Result<bool, WcStatus> {
        let fill = self.fill();
        let (Some(link), Some(charge)) = (self.link.as_deref_mut(), self.charge.as_mut()) else {
            return Ok(false);
        };
        let is_starved = is_live && !link.replenish(connection, fill, &self.inbox, charge)?;
        if !core::mem::replace(&mut link.is_starved, is_starved) && is_starved {
            self.wake_driver();
        }
        let requests = self.transmit(&connection.host.stats, is_live)?;
        if requests == 0 {
            return Ok(false);
        }
        trace::post(connection.id, true, requests);
        // The last credit can be used only by a message that grants a new buffer.
        Ok(self
            .link
            .as_ref()
            .is_some_and(|link| link.talk.credits() == 1))
    }

    /// Does all that has become possible: posts buffers, sends, and wakes writers.
    pub(crate) fn pump(&mut self, connection: &Connection) {
        let Some(link) = self.link.as_deref() else {
            return;
        };
        let is_live = self.failure.is_none() && self.phase != Phase::Ended;
        let is_finished = is_live && self.has_all_data && link.has_delivered_close();
        loop {
            match self.refill_and_send(connection, is_live) {
                Ok(true) => {}
                Ok(false) => break,
                Err(status) => return self.queue_failed(status),
            }
        }
        if is_finished {
            self.conclude(connection);
        }
        if self.outbox.is_watched && self.watch_writable(connection) {
            self.outbox.is_watched = false;
            self.wake(events::WRITABLE);
        }
        self.keep_ticking();
    }

    /// Takes one batch of completions.
    #[inline]
    pub(crate) fn poll_send(&mut self, connection: &Connection) -> Next {
        let Some(link) = self.link.as_deref_mut() else {
            return Next::Stop;
        };
        let (mut wakes_program, mut wakes_driver) = (false, false);
        let polled = link.queues.send.poll(|done| {
            if let Some(Either::Left(bytes)) = done.memory {
                link.in_flight -= memory_of(&bytes);
            }
            match done.tag {
                Some(Tag::Loan) => wakes_program |= self.loan.give_back(done.region),
                Some(Tag::Fetch) => {
                    link.talk.sink.end_read();
                    self.fetch.finish();
                    link.heard += 1;
                    link.offered_at = Time::now();
                    wakes_program = true;
                }
                Some(Tag::Close) => {
                    link.close = Farewell::Delivered;
                    link.confirmed = link.talk.data_sent();
                    wakes_program = true;
                    wakes_driver |= self.is_orphan;
                }
                Some(Tag::Abort) => (link.abort, wakes_driver) = (Farewell::Delivered, true),
                Some(Tag::Probe) => {
                    link.confirmed = link.confirmed.max(link.probing.take().unwrap_or(0));
                    link.heard += 1;
                    wakes_program = true;
                }
                None => {}
            }
        });
        if polled.completions != 0 {
            trace::completions(connection.id, true, polled.completions);
            match polled.failure {
                Some(status) => self.queue_failed(status),
                None => self.pump(connection),
            }
        }
        if wakes_program {
            self.wake(events::PRIVATE);
            self.release_socket();
        }
        if wakes_driver {
            self.wake_driver();
        }
        polled.next()
    }
}
