// SPDX-License-Identifier: GPL-2.0

//! Settles a connect request that meets an attempt or a connection of our own.

use super::handshake::Lane;

/// An attempt is given up after waiting this long for a route, or for the peer.
pub const ATTEMPT_TIMEOUT_MS: u64 = 5000;
/// An attempt of this age gives way to any request.
pub const HUNG_ATTEMPT_MS: u64 = 2000;

/// How many of a peer's requests are known to be given up. A peer that restarts may hit on these
/// numbers, and is then refused at most so often.
pub const GIVEN_UP_REQUESTS: u8 = 4;

/// Numbers the requests of one end of a connection, so that a late one is known for what it is.
///
/// A request cannot be taken back: on iWARP it has a TCP connection of its own, which later
/// requests and replies can overtake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Serial(pub u8);

impl Serial {
    /// There has been no request, or the peer does not number them.
    pub const NONE: Self = Self(0);

    /// That of the next request. The first is `seed`, which should differ after a restart.
    pub fn next(self, seed: u8) -> Self {
        Self(match self {
            Self::NONE => seed.max(1),
            Self(last) => last.wrapping_add(1).max(1),
        })
    }

    /// Whether the peer had given this request up when it named `latest`, in a request or a reply.
    pub fn is_given_up_by(self, latest: Self) -> bool {
        self != Self::NONE
            && latest != Self::NONE
            && latest.0.wrapping_sub(self.0) < GIVEN_UP_REQUESTS
    }
}

/// What this host has when the request is judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Own {
    /// Nothing.
    Nothing,
    /// Our own request, not yet answered.
    Connecting {
        /// How long it has waited, for a route or else for the answer.
        age_ms: u64,
    },
    /// An earlier request of the peer's that we accepted, not yet established.
    Accepting,
    /// An attempt or a connection that the peer agreed to after it had given this request up.
    Successor,
    /// A connection.
    Established {
        /// It came of our own request, which was still unanswered when this one arrived.
        crossed: bool,
    },
}

/// What to do with the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Accept it, giving up any attempt.
    Accept,
    /// The peer has lost the connection: drop ours, then accept.
    Replace,
    /// Reject it; the peer accepts ours.
    Reject,
}

/// Judges a request. `extended` says that both ends sent the marker, and so follow this rule.
///
/// The lower address wins. The C module rejects every request while it is connecting, so against
/// a peer without the marker we always yield.
pub fn settle(lane: &Lane, own: Own, extended: bool) -> Verdict {
    let wins = extended && lane.local < lane.remote;
    match own {
        Own::Connecting { age_ms } if wins && age_ms < HUNG_ATTEMPT_MS => Verdict::Reject,
        Own::Nothing | Own::Connecting { .. } | Own::Accepting => Verdict::Accept,
        // Whoever the peer is, it gave up its own request when it accepted ours.
        Own::Successor | Own::Established { crossed: true } => Verdict::Reject,
        Own::Established { crossed: false } => Verdict::Replace,
    }
}
