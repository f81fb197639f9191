// SPDX-License-Identifier: GPL-2.0

//! What only the passing of time shows: a peer that has died, and memory that is no longer used.
//!
//! Any activity asks for one tick, and a tick asks for the next only while it has something to
//! watch. So an idle connection has no timer. No traffic waits for a tick.

use super::Link;
use crate::budget::Direction;
use crate::connection::{Connection, Phase, State};
use crate::counters::Counter;
use crate::outbox::LEAST_WRITE_MEMORY;
use crate::reason::Cause;
use crate::settings;
use crate::stillness::Stillness;
use kernel::time::Msecs;
use kernel_ext::system::Time;

const TICK_MS: Msecs = 500;

/// Its times are in milliseconds since it was made.
pub(super) struct Clock {
    born: Time,
    /// Of the peer, while something waits for it.
    silence: Stillness,
    /// Of the peer, while it also owes the answer to a probe.
    unanswered: Stillness,
    /// Of the bytes that have arrived, while more wait.
    stall: Stillness,
    last_bulk: i64,
}

impl Clock {
    pub(super) fn new() -> Self {
        Self {
            born: Time::now(),
            silence: Stillness::default(),
            unanswered: Stillness::default(),
            stall: Stillness::default(),
            last_bulk: 0,
        }
    }
}

impl Link {
    /// Probes a peer that something waits for. Returns how long a probe has gone unanswered.
    fn watch_peer(&mut self, is_waiting: bool, limit: i64, now: i64) -> i64 {
        let silence = self.clock.silence.measure_if(is_waiting, self.heard, now);
        // While only the reader holds things up, a probe has nothing to confirm or to give back.
        let is_useful = self.unconfirmed() != 0 || self.holds_unsignaled();
        if silence > if is_useful { 0 } else { limit / 4 } {
            self.ask_for_probe();
        }
        let is_owed = is_waiting && self.is_probing();
        self.clock.unanswered.measure_if(is_owed, self.heard, now)
    }
}

impl State {
    /// Notes that something has happened, at which a tick should look.
    #[inline]
    pub(crate) fn keep_ticking(&mut self) {
        if !self.is_ticking {
            self.start_ticking();
        }
    }

    #[cold]
    fn start_ticking(&mut self) {
        let period = match self.tuning.user_timeout_ms {
            0 => TICK_MS,
            timeout => (timeout / 8).clamp(10, TICK_MS),
        };
        match &self.ticker {
            Some(ticker) => {
                self.is_ticking = true;
                ticker.schedule_after(period);
            }
            None => self.trim_memory(),
        }
    }

    /// Frees what is only kept for speed, and gives back what is reserved and not held.
    pub(crate) fn trim_memory(&mut self) {
        self.outbox.trim();
        let send = self.send_memory() + LEAST_WRITE_MEMORY;
        let receive = match &mut self.link {
            Some(link) => link.trim_buffers(&self.inbox),
            None => self.inbox.memory(),
        };
        if let Some(charge) = &mut self.charge {
            charge.trim(Direction::Send, send);
            charge.trim(Direction::Receive, receive);
        }
    }

    /// Ends a connection whose peer has died or takes nothing. Returns whether to look again.
    fn watch_delivery(&mut self, now: i64) -> Result<bool, Cause> {
        let undelivered = self.undelivered();
        let is_transferring = self.loan.is_out() || self.fetch.is_underway();
        let link = self.link.as_mut().ok_or(Cause::QueueError)?;
        let is_closing = self.shut.write && !link.has_delivered_close();
        let is_sending = undelivered != 0 || is_closing;
        let user_timeout = i64::from(self.tuning.user_timeout_ms);
        let arrived = link.sent - link.unconfirmed() as u64;
        let stall = link.clock.stall.measure_if(is_sending, arrived, now);

        let (limit, cause) = if self.is_orphan {
            let limit = settings::CLOSE_TIMEOUT_MS.get() as i64;
            (limit, Cause::CloseTimeout)
        } else if user_timeout != 0 {
            (user_timeout, Cause::UserTimeout)
        } else {
            (settings::PEER_TIMEOUT_MS.get() as i64, Cause::Unanswered)
        };
        let is_waiting = is_sending || is_transferring || link.holds_unsignaled();
        if link.watch_peer(is_waiting, limit, now) >= limit {
            Err(cause)
        } else if user_timeout != 0 && stall >= user_timeout {
            Err(Cause::UserTimeout)
        } else if self.is_orphan && stall >= settings::CLOSE_STALL_MS.get() as i64 {
            Err(Cause::CloseTimeout)
        } else {
            Ok(is_waiting)
        }
    }

    /// Gives back what a stream has grown, once it has ended. Returns whether to look again.
    fn watch_bulk(&mut self, now: i64) -> bool {
        let Some(link) = &mut self.link else {
            return false;
        };
        if core::mem::take(&mut link.is_bulky) {
            link.clock.last_bulk = now;
            link.talk.forget_refused_size();
        }
        let is_over = now - link.clock.last_bulk >= settings::SHRINK_AFTER_MS.get() as i64;
        if is_over && self.outbox.memory() == 0 && !self.write_turn.is_long() {
            link.talk.shrink();
            drop(self.loan.take_region());
        }
        link.talk.may_shrink() || self.loan.has_region()
    }

    /// Does what an event should have done already, and counts it if there was any.
    fn rescue(&mut self, connection: &Connection) {
        let (fill, stats) = (self.fill(), &connection.host.stats);
        let has_missed_refill = (self.link.as_ref().zip(self.charge.as_ref()))
            .is_some_and(|(link, charge)| link.has_missed_refill(fill, &self.inbox, charge));
        if self.transmit(stats, true).is_ok_and(|posted| posted != 0) || has_missed_refill {
            stats.count(Counter::TickRescues);
        }
    }

    pub(crate) fn tick(&mut self, connection: &Connection) {
        let is_live = self.phase == Phase::Open && self.failure.is_none();
        let Some(link) = self.link.as_ref().filter(|_| is_live) else {
            self.is_ticking = false;
            return;
        };
        let now = link.clock.born.elapsed().as_millis();
        self.rescue(connection);
        let is_waiting = self.watch_delivery(now).unwrap_or_else(|cause| {
            self.abort(connection, cause);
            false
        });
        let is_grown = self.watch_bulk(now);
        self.trim_memory();
        self.pump(connection);
        self.is_ticking = false;
        if is_waiting || is_grown {
            self.start_ticking();
        }
    }
}
