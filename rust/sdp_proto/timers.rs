// SPDX-License-Identifier: GPL-2.0

//! What only the passing of time shows: a peer that has died, and memory that is no longer used.
//!
//! There are two timers. The *tick* watches traffic. Any activity asks for one tick, and a tick
//! asks for the next only while it has something to watch, so an idle connection has none. The
//! *worker's* timer is set to the next deadline of keepalive or of closing. No traffic ever waits
//! for either, except after a failed allocation.

use crate::io::{Io, Keepalive, Millis, Socket};
use crate::lifecycle::Lifecycle;
use crate::link::Link;
use crate::reason::Cause;

const TICK: Millis = 500;
/// How long teardown waits for AbortConn to arrive, or for the peer to disconnect.
const TEARDOWN_WAIT: Millis = 1000;
/// How soon a failed allocation is tried again.
pub const ALLOCATION_RETRY: Millis = 20;

/// The host's time limits. `docs/sdp.md` describes the sysctl of each name.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Timeouts {
    pub peer_timeout: Millis,
    pub return_timeout: Millis,
    pub close_timeout: Millis,
    pub close_stall: Millis,
    pub shrink_after: Millis,
}

/// What the worker does after [`Engine::run_timers`](crate::Engine::run_timers).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Call it again after this time, or when woken.
    For(Millis),
    /// Call it again when woken.
    UntilWoken,
    /// Tear the connection down.
    TearDown,
}

pub(crate) fn tick_period(user_timeout: Option<Millis>) -> Millis {
    user_timeout.map_or(TICK, |timeout| (timeout / 8).clamp(10, TICK))
}

/// Measures how long a number has stayed the same.
#[derive(Default)]
struct IdleTimer {
    value: u64,
    since: Option<Millis>,
}

impl IdleTimer {
    fn measure(&mut self, value: u64, now: Millis) -> Millis {
        if value != self.value {
            self.value = value;
            self.since = None;
        }
        elapsed(&mut self.since, now)
    }

    /// The same while it `is_running`. Otherwise it reads 0, and starts afresh next time.
    fn measure_if(&mut self, is_running: bool, value: u64, now: Millis) -> Millis {
        if is_running {
            return self.measure(value, now);
        }
        self.since = None;
        0
    }
}

/// The time since `start`, which the first call sets.
fn elapsed(start: &mut Option<Millis>, now: Millis) -> Millis {
    now.saturating_sub(*start.get_or_insert(now))
}

/// The tick's watch for a peer that has died, or takes no data.
#[derive(Default)]
pub(crate) struct DeliveryTimer {
    /// The peer's silence, while something waits for the peer.
    silence: IdleTimer,
    /// The peer's silence, while it also owes the answer to a probe.
    unanswered: IdleTimer,
    /// The time without any delivery, while there is something to deliver.
    stall: IdleTimer,
}

impl DeliveryTimer {
    /// Probes a silent peer. Returns whether to look again, or why to give up.
    pub(crate) fn check<I: Io>(
        &mut self,
        link: &mut Link<I>,
        life: &Lifecycle,
        socket: &I::Socket,
        is_transferring: bool,
        timeouts: &Timeouts,
        now: Millis,
    ) -> Result<bool, Cause> {
        let user_timeout = socket.user_timeout();
        let is_for_tcp = link.sdp().switch().is_for_tcp();
        let (limit, cause) = match user_timeout {
            _ if is_for_tcp => (timeouts.return_timeout, Cause::Stalled),
            _ if life.is_orphan() => (timeouts.close_timeout, Cause::CloseTimeout),
            Some(limit) => (limit, Cause::UserTimeout),
            None => (timeouts.peer_timeout, Cause::RetriesExceeded),
        };
        let unconfirmed = link.unconfirmed();
        let is_closing = life.is_write_shut() && !link.close_state().is_disconn_delivered();
        let is_sending = socket.unsent() != 0 || unconfirmed != 0 || is_closing;
        // A peer that has returned to TCP drops what its device has taken, and waits for it there.
        let awaits_ack = is_for_tcp && (link.sdp().data_unacknowledged() != 0 || link.is_probing());
        let is_waiting = is_sending || is_transferring || link.holds_unsignaled() || awaits_ack;

        // Probe at once if the answer would confirm data or free memory. Otherwise only the peer's
        // reader holds things up, and an occasional probe is enough to see that the peer is alive.
        let is_useful = unconfirmed != 0 || link.holds_unsignaled();
        let probe_after = if is_useful { 0 } else { limit / 4 };
        let signs_of_life = link.signs_of_life();
        if self.silence.measure_if(is_waiting, signs_of_life, now) > probe_after {
            link.request_probe();
        }
        let owes_answer = is_waiting && link.is_probing();
        if self.unanswered.measure_if(owes_answer, signs_of_life, now) >= limit {
            return Err(cause);
        }

        let delivered = link.sent().wrapping_sub(unconfirmed as u64);
        let stall = self.stall.measure_if(is_sending, delivered, now);
        if user_timeout.is_some_and(|limit| stall >= limit) {
            return Err(Cause::UserTimeout);
        }
        if life.is_orphan() && stall >= timeouts.close_stall {
            return Err(Cause::CloseTimeout);
        }
        Ok(is_waiting)
    }
}

/// The tick's watch for the end of a bulk transfer.
#[derive(Default)]
pub(crate) struct BulkTimer {
    last_bulk: Millis,
}

impl BulkTimer {
    /// Returns whether it is time to give back what the transfer has grown.
    pub(crate) fn check<I: Io>(
        &mut self,
        link: &mut Link<I>,
        timeouts: &Timeouts,
        now: Millis,
    ) -> bool {
        if link.tx_mut().take_bulky() {
            self.last_bulk = now;
            link.sdp_mut().forget_refused_size();
        }
        now.saturating_sub(self.last_bulk) >= timeouts.shrink_after
    }
}

/// `SO_KEEPALIVE`. One probe is enough, since the transport retransmits it.
#[derive(Default)]
pub(crate) struct KeepaliveTimer {
    silence: IdleTimer,
    probed_at: Option<Millis>,
}

impl KeepaliveTimer {
    /// Probes an idle peer. Returns when to look again, or why to give up.
    pub(crate) fn check<I: Io>(
        &mut self,
        link: &mut Link<I>,
        keepalive: Keepalive,
        user_timeout: Option<Millis>,
        now: Millis,
    ) -> Result<Millis, Cause> {
        let Keepalive {
            idle,
            interval,
            count,
        } = keepalive;
        // Traffic does not wake the worker, so look often enough to see when the silence began.
        let longest_sleep = idle / 4;
        let silence = self.silence.measure(link.signs_of_life(), now);
        if silence < idle {
            self.probed_at = None;
            return Ok(idle.saturating_sub(silence).min(longest_sleep));
        }
        if self.probed_at.is_none() {
            link.request_probe();
        }
        // As with TCP, a user timeout takes the place of the count, and includes the idle time.
        let limit = match user_timeout {
            Some(timeout) => timeout.saturating_sub(idle).max(interval),
            None => interval.saturating_mul(count.into()),
        };
        let left = limit.saturating_sub(elapsed(&mut self.probed_at, now));
        if left <= 0 {
            return Err(Cause::Keepalive);
        }
        Ok(left.min(longest_sleep))
    }
}

/// The worker's deadlines at the end of a connection.
#[derive(Default)]
pub(crate) struct CloseTimer {
    orphan_delivered_at: Option<Millis>,
    ended_at: Option<Millis>,
}

impl CloseTimer {
    /// How much longer a closed socket, whose DisConn has arrived, waits for the peer's.
    pub(crate) fn orphan_time_left(&mut self, timeouts: &Timeouts, now: Millis) -> Millis {
        let waited = elapsed(&mut self.orphan_delivered_at, now);
        timeouts.close_timeout.saturating_sub(waited)
    }

    /// Delays the teardown of an ended connection, while a disconnect could destroy a last message:
    /// our AbortConn, or our DisConn to a peer that closed first and will disconnect by itself.
    pub(crate) fn delay_teardown<I: Io>(
        &mut self,
        link: &Link<I>,
        has_failed: bool,
        now: Millis,
    ) -> Wait {
        let close = link.close_state();
        let waits = if has_failed {
            close.is_aborting()
        } else {
            !link.sdp().closed_first() && !close.has_queue_failed()
        };
        let left = TEARDOWN_WAIT.saturating_sub(elapsed(&mut self.ended_at, now));
        if waits && left > 0 {
            Wait::For(left)
        } else {
            Wait::TearDown
        }
    }
}

#[cfg(test)]
mod tests {
    use super::IdleTimer;

    #[test]
    fn an_idle_timer_restarts_on_a_change_or_a_pause() {
        let mut timer = IdleTimer::default();
        assert_eq!(timer.measure(0, 100), 0);
        assert_eq!(timer.measure(0, 130), 30);
        assert_eq!(timer.measure(1, 140), 0);
        assert_eq!(timer.measure_if(true, 1, 150), 10);
        assert_eq!(timer.measure_if(false, 1, 160), 0);
        assert_eq!(timer.measure_if(true, 1, 170), 0);
    }
}
