// SPDX-License-Identifier: GPL-2.0

//! From the outbox, and all else that is due, to the send queue.

use super::{Farewell, Link, Tag};
use crate::connection::{Connection, Phase, State};
use crate::counters::{Counter, Stats};
use crate::outbox::Outbox;
use kernel_ext::memory::{Cursor, Either};
use rdma_ulp::{Body, Next, SendFlags, HEAD_CAPACITY};
use socket::{events, trace};
use wire::sdp::frame::{Head, Message, HEADER_LEN};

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
    pub(crate) fn say(&mut self, message: Message, payload: &[u8], signalled: bool, stats: &Stats) {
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
            signalled,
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
        self.in_flight += segment.bytes.capacity();
        let flags = SendFlags {
            signalled: paces || self.in_flight >= limit,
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
    /// Does all that has become possible: posts buffers, sends, and wakes writers.
    pub(crate) fn pump(&mut self, connection: &Connection) {
        let (host, id) = (&*connection.host, connection.id);
        let (fill, limit) = (self.fill(host), self.send_limit(host));
        let Some(link) = self.link.as_deref_mut() else {
            return;
        };
        let (stats, is_live) = (
            &host.stats,
            self.failure.is_none() && self.phase != Phase::Ended,
        );
        let may_delay = self.tuning.may_delay() && !self.shut.write && !self.loan.is_out();
        let replenished = if is_live {
            link.replenish(id, fill)
        } else {
            Ok(true)
        };
        let has_begun_to_starve = replenished == Ok(false) && !link.is_starved;
        link.is_starved = replenished == Ok(false);
        while is_live && replenished.is_ok() && link.may_speak && link.queues.send.has_room() {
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
        let is_finished = is_live && self.has_all_data && link.has_delivered_close();
        match replenished.and(link.queues.send.post()) {
            Ok(0) => {}
            Ok(requests) => trace::post(id, true, requests),
            Err(status) => return self.queue_failed(status),
        }
        if is_finished {
            self.conclude(connection);
        } else if has_begun_to_starve {
            self.wake_driver();
        }
        if self.outbox.has_news(limit) {
            self.wake(events::WRITABLE);
        }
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
                link.in_flight -= bytes.capacity();
            }
            match done.tag {
                Some(Tag::Loan) => wakes_program |= self.loan.give_back(done.region),
                Some(Tag::Fetch) => {
                    link.talk.sink.end_read();
                    self.fetch.finish();
                    wakes_program = true;
                }
                Some(Tag::Close) => (link.close, wakes_program) = (Farewell::Delivered, true),
                Some(Tag::Abort) => (link.abort, wakes_driver) = (Farewell::Delivered, true),
                Some(Tag::Probe) => link.heard += 1,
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
        }
        if wakes_driver {
            self.wake_driver();
        }
        polled.next()
    }
}
