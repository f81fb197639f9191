// SPDX-License-Identifier: GPL-2.0

//! A driver's deadlines. All times are in milliseconds since it was born.

use super::{Driver, Over, Stage};
use crate::connection::{Connection, Phase, State};
use crate::reason::Cause;
use crate::settings;
use crate::stillness::Stillness;
use kernel::alloc::flags::GFP_KERNEL;
use kernel::time::Msecs;
use sdp_proto::credits::MOST_BUFFERS;

/// How long the last message of a connection, or the peer's disconnect, is waited for.
const PARTING_MS: i64 = 1000;
/// How soon an allocation that has failed is tried again.
const STARVED_MS: i64 = 20;

pub(super) struct Clock {
    ended: Option<i64>,
    /// When a closed socket had delivered all.
    delivered: Option<i64>,
    silence: Stillness,
    probed: Option<i64>,
}

impl Clock {
    pub(super) fn new() -> Self {
        Self {
            ended: None,
            delivered: None,
            silence: Stillness::default(),
            probed: None,
        }
    }

    /// Limits the wait for the peer's close, once it has all of a closed socket's data. Returns the
    /// time that is left.
    fn watch_orphan(&mut self, state: &mut State, now: i64) -> Option<i64> {
        state
            .link
            .as_ref()
            .filter(|link| link.has_delivered_close())?;
        let waited = now - *self.delivered.get_or_insert(now);
        let left = settings::CLOSE_TIMEOUT_MS.get() as i64 - waited;
        if left <= 0 {
            // AbortConn would give an error to a reader that has yet to come.
            state.fail(Cause::CloseTimeout);
        }
        Some(left)
    }

    fn keep_alive(&mut self, state: &mut State, now: i64) -> Result<i64, Cause> {
        let tuning = state.tuning;
        let idle = i64::from(tuning.keep_idle_s) * 1000;
        let interval = i64::from(tuning.keep_interval_s) * 1000;
        // As with TCP, a user's timeout takes the place of the count, and includes the idle time.
        let patience = match i64::from(tuning.user_timeout_ms) {
            0 => interval * i64::from(tuning.keep_count),
            timeout => (timeout - idle).max(interval),
        };
        let link = state.link.as_mut().ok_or(Cause::QueueError)?;
        let silence = self.silence.measure(link.heard, now);
        if silence < idle {
            self.probed = None;
            return Ok((idle - silence).min(idle / 4));
        }
        if self.probed.is_none() {
            link.ask_for_probe();
        }
        match now - *self.probed.get_or_insert(now) {
            waited if waited >= patience => Err(Cause::Keepalive),
            waited => Ok((patience - waited).min(idle / 4)),
        }
    }

    fn watch_open(&mut self, connection: &Connection, state: &mut State, now: i64) -> Option<i64> {
        let watched = if state.is_orphan {
            Ok(self.watch_orphan(state, now))
        } else if state.options.keepalive {
            self.keep_alive(state, now).map(Some)
        } else {
            (self.silence, self.probed) = (Stillness::default(), None);
            Ok(None)
        };
        let delay = watched.unwrap_or_else(|cause| {
            state.abort(connection, cause);
            None
        });
        if state.link.as_ref()?.has_unstored() {
            let _ = state.poll_recv(connection);
        }
        state.pump(connection);
        let retry = state.link.as_ref()?.is_starved.then_some(STARVED_MS);
        delay.into_iter().chain(retry).min()
    }

    fn watch_parting(&mut self, state: &State, now: i64) -> Result<i64, Over> {
        let link = state.link.as_ref().ok_or(Over)?;
        let waits = match state.failure {
            Some(_) => link.is_aborting(),
            None => !link.talk.closed_first() && link.may_speak,
        };
        let left = PARTING_MS - (now - *self.ended.get_or_insert(now));
        (waits && left > 0).then_some(left).ok_or(Over)
    }
}

impl Driver {
    /// It stops after 49 days, long after any handshake.
    pub(super) fn age(&self) -> Msecs {
        Msecs::try_from(self.born.elapsed().as_millis()).unwrap_or(Msecs::MAX)
    }

    /// Makes the receive buffers that the pollers, which cannot wait for memory, have failed to.
    fn feed(&self) -> Option<()> {
        let connection = &*self.connection;
        for _ in 0..MOST_BUFFERS {
            let state = connection.state.lock();
            let link = state.link.as_ref().filter(|link| link.is_starved)?;
            if !link.lacks_buffers(|| state.fill()) {
                break;
            }
            let (device, layout) = (link.queues.recv.device().clone(), link.queues.pool.layout());
            drop(state);
            let buffer = layout.build(None, &device, GFP_KERNEL).ok()?;
            let mut state = connection.state.lock();
            state.link.as_mut()?.queues.pool.put(buffer, false);
            state.pump(connection);
        }
        Some(())
    }

    /// Acts on the deadlines that have passed. Returns the time until the next.
    pub(super) fn keep_time(&mut self) -> Result<Option<Msecs>, Over> {
        self.feed();
        let (connection, now) = (&*self.connection, self.born.elapsed().as_millis());
        let mut state = connection.state.lock();
        let delay = match state.phase {
            Phase::Ended => Some(self.clock.watch_parting(&state, now)?),
            _ if state.failure.is_some() => return Err(Over),
            Phase::Open => self.clock.watch_open(connection, &mut state, now),
            _ => match (settings::CONNECT_TIMEOUT_MS.get() as i64 - now, &self.stage) {
                (..=0, _) => {
                    state.fail(Cause::ConnectTimeout);
                    return Err(Over);
                }
                (left, &Stage::Dial(at)) => Some(left.min(i64::from(at) - now)),
                (left, _) => Some(left),
            },
        };
        Ok(delay.map(|delay| delay.clamp(1, Msecs::MAX.into()) as Msecs))
    }
}
