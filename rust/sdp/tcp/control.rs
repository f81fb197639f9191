// SPDX-License-Identifier: GPL-2.0

//! What decides whether, and when, a TCP connection gets an RDMA connection.

use super::TcpEnd;
use crate::shared::Shared;
use kernel::time::Msecs;
use kernel_ext::drop_queue::Deferred;
use kernel_ext::job::Job;
use sdp_proto::io::Millis;
use sdp_proto::offer::Key;
use sdp_proto::stay::{Backoff, Stay};
use sdp_proto::ways::Bytes;
use socket::tcp::{Keeper, Lingering, Obstacle, TcpSock};

/// What holds for one TCP connection. A socket can have several, one after the other.
pub(super) struct History {
    /// This end has connected, and so makes the offers.
    pub(super) is_active: bool,
    /// The active side works it out at its first offer.
    pub(super) key: Option<Key>,
    /// That of the last offer that was made or accepted.
    pub(super) number: u32,
    /// Why it is on TCP, if it is.
    pub(super) why: Stay,
    /// It is never to move again.
    pub(super) is_final: bool,
    /// Enough has gone by TCP for an offer.
    pub(super) is_offer_due: bool,
    pub(super) backoff: Backoff,
    /// When the offer was made or accepted whose end has yet to be noted.
    pub(super) attempt: Option<Millis>,
    /// These three leave that attempt out.
    pub(super) moves: u32,
    pub(super) by_rdma: Bytes<u64>,
}

impl History {
    pub(super) fn new(key: Option<Key>) -> Self {
        Self {
            is_active: key.is_none(),
            key,
            number: 0,
            why: key.map_or(Stay::Short, |_| Stay::NoOffer),
            is_final: false,
            is_offer_due: false,
            backoff: Backoff::default(),
            attempt: None,
            moves: 0,
            by_rdma: Bytes::default(),
        }
    }

    /// Notes why it stays on TCP. Only a new reason is counted.
    pub(super) fn stay(&mut self, shared: &Shared, why: Stay) {
        if core::mem::replace(&mut self.why, why) != why {
            shared.count_stay(why);
        }
    }
}

/// Whether the program still has the socket.
pub(super) enum Life {
    Open,
    /// `close` is at work.
    Closing,
    /// Since then, bytes have still to come back to TCP.
    Lingering {
        _socket: Lingering,
        closed_at: Millis,
        fin_delivered_at: Option<Millis>,
    },
    /// It is TCP's alone.
    Gone,
}

pub(super) struct Control {
    pub(super) history: History,
    pub(super) life: Life,
    /// Whether it has, or has had, a connection that the `stay_` counters should count.
    pub(super) is_connected: bool,
    /// The calls that need it to stay on TCP until they return.
    pub(super) pins: usize,
    /// `SDP_STAY`.
    pub(super) is_barred: bool,
    /// `SDP_OFFER_TIMEOUT`.
    pub(super) offer_timeout: Option<Msecs>,
    /// The mover's. The job ends itself, and cannot wait for itself, so its drop is deferred.
    pub(super) job: Option<Deferred<Job>>,
    pub(super) keeper: Option<Keeper>,
}

impl Control {
    fn new(key: Option<Key>) -> Self {
        Self {
            history: History::new(key),
            life: Life::Open,
            is_connected: key.is_some(),
            pins: 0,
            is_barred: false,
            offer_timeout: None,
            job: None,
            keeper: None,
        }
    }

    pub(super) fn active() -> Self {
        Self::new(None)
    }

    /// That of a connection which this listener has accepted.
    pub(super) fn child(&self, key: Key) -> Self {
        Self {
            is_barred: self.is_barred,
            ..Self::new(Some(key))
        }
    }

    /// Whether it may still move, now or later.
    pub(super) fn may_move(&self) -> bool {
        matches!(self.life, Life::Open) && !self.history.is_final && !self.is_barred
    }
}

/// Keeps a socket from getting a new RDMA connection while it lives.
pub(super) struct Pinned<'a>(&'a TcpEnd);

impl<'a> Pinned<'a> {
    pub(super) fn new(end: &'a TcpEnd) -> Self {
        end.lock_control().pins += 1;
        Self(end)
    }
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        let mut control = self.0.lock_control();
        control.pins -= 1;
        if let (true, Some(mover)) = (control.history.is_offer_due, self.0.mover()) {
            mover.schedule();
        }
    }
}

/// What a connection's own state, options and route now have against a move.
pub(super) fn obstacle(sock: &TcpSock) -> Option<Stay> {
    let state = sock.state();
    // TCP resets a connection on which anything arrives, even a Resume record, once it is shut down
    // both ways. After the peer's FIN nothing does.
    let is_over = if state.has_fin {
        state.is_write_shut
    } else {
        state.is_read_shut
    };
    if is_over || state.is_closed() {
        return Some(Stay::Shutdown);
    }
    Some(match sock.obstacle()? {
        Obstacle::NoInterface => Stay::NoDevice,
        Obstacle::Route => Stay::Route,
        Obstacle::Ipsec => Stay::Ipsec,
        Obstacle::Signed => Stay::Signed,
        Obstacle::Filter => Stay::Filter,
        Obstacle::Option => Stay::Option,
        Obstacle::KernelUser => Stay::Ulp,
    })
}
