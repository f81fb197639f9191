// SPDX-License-Identifier: GPL-2.0

//! Settles a connect request that meets an attempt or a connection of our own.

use crate::handshake::ConnKey;

/// An attempt of this age gives way to any request.
pub const HUNG_ATTEMPT_MS: u64 = 2000;

/// This end's own state when the peer's request is judged.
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

/// Judges a request. `peer_yields` says that the peer gives way when it has the higher address.
///
/// The lower address then wins. The C module rejects every request while it is connecting, so
/// against any other peer we yield.
pub fn settle(key: &ConnKey, own: Own, peer_yields: bool) -> Verdict {
    let wins = peer_yields && key.local < key.remote;
    match own {
        Own::Connecting { age_ms } if wins && age_ms < HUNG_ATTEMPT_MS => Verdict::Reject,
        Own::Nothing | Own::Connecting { .. } | Own::Accepting => Verdict::Accept,
        // Whoever the peer is, it gave up its own request when it accepted ours.
        Own::Successor | Own::Established { crossed: true } => Verdict::Reject,
        Own::Established { crossed: false } => Verdict::Replace,
    }
}

#[cfg(test)]
mod tests;
