// SPDX-License-Identifier: GPL-2.0

//! Stops a QP without losing a SEND that it has received. The peer may have taken its own WC for
//! proof that this was delivered.

use super::protocol::Protocol;
use crate::queue_pair::QueuePair;
use crate::quirks::Quirk;
use kernel::time::{delay::fsleep, Delta};
use kernel_ext::system::Time;
use portable::poll::Next;

/// How long the first flush may take. irdma's comes after 20 ms, and with no receive posted none does.
const FLUSH_LIMIT_MS: i64 = 100;
const PAUSE: Delta = Delta::from_micros(200);
/// More than the deepest queue holds. A peer that goes on sending does not hold us up for ever.
const MAX_BATCHES: usize = 4096;

/// Moves `qp` to the error state, stops its pollers, and has `protocol` take what is in the CQs.
pub(super) fn stop_and_drain(protocol: &impl Protocol, qp: &mut QueuePair) {
    if qp.device().has_quirk(Quirk::ErrorDiscardsWcs) {
        qp.stop_pollers();
        take_batches(|| protocol.poll_send());
        take_batches(|| protocol.poll_recv());
    }
    qp.stop();
    // An adapter can write a WC after the move has returned, but none behind a flush.
    let stopped = Time::now();
    while take_batches(|| protocol.poll_recv()) != Next::Stop
        && stopped.elapsed().as_millis() < FLUSH_LIMIT_MS
    {
        fsleep(PAUSE);
    }
    // The flush of a receive can overtake the send WC that says why the QP has failed.
    take_batches(|| protocol.poll_send());
}

/// Polls until the CQ is empty, and returns the last answer.
fn take_batches(poll: impl Fn() -> Next) -> Next {
    let mut answers = (0..MAX_BATCHES).map(|_| poll());
    answers
        .find(|&next| next != Next::Again)
        .unwrap_or(Next::Stop)
}
