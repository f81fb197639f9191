// SPDX-License-Identifier: GPL-2.0

//! The cap on receive memory, which all connections share. It covers posted buffers,
//! half-received and unread messages, and pongs.

use crate::window::IDLE_BUFFERS;
use crate::MAX_MESSAGE;

/// The host's account of receive memory, as one connection sees it. All amounts are bytes.
pub trait Budget {
    /// The cap. It can change at any time.
    fn limit(&self) -> usize;
    /// Whether `bytes` more fit under the cap. It is cheap while the cap is far off.
    fn has_room_for(&self, bytes: usize) -> bool;
    /// What is left under the cap. It may be slow.
    fn room(&self) -> usize;
    /// What the messages that this connection has delivered, and nobody has read, hold.
    fn unread(&self) -> usize;
    /// Adds to the total. A negative amount wakes the connections that wait for memory.
    fn charge(&self, bytes: isize);
    /// Has this connection refilled when memory is next freed. It is a full barrier, so a later
    /// [`Budget::room`] sees whatever was freed too early for that.
    fn wait_for_memory(&self);
    /// Whether freed memory is about to start the refills of waiting connections.
    fn wakeup_is_pending(&self) -> bool;
}

/// What one receive buffer can cost.
#[derive(Clone, Copy)]
pub(crate) struct BufferCost {
    /// While it is posted.
    pub(crate) posted: usize,
    /// How much more its messages can take once it has been filled.
    pub(crate) growth: usize,
}

/// How many of `wanted` more buffers a connection that has `posted` may post.
///
/// At the cap, a connection whose own readers keep up still gets a few. So a socket that never
/// reads stops only its own connection.
#[inline]
pub(crate) fn affordable(
    budget: &impl Budget,
    posted: usize,
    wanted: usize,
    cost: BufferCost,
) -> usize {
    let promised = posted.saturating_mul(cost.growth);
    let each = cost.posted.saturating_add(cost.growth);
    if wanted == 0 || budget.has_room_for(wanted.saturating_mul(each).saturating_add(promised)) {
        return wanted;
    }
    let room = budget.room().saturating_sub(promised);
    let mut allowed = room.checked_div(each).unwrap_or(wanted);
    if budget.unread() < MAX_MESSAGE {
        allowed = allowed.max(IDLE_BUFFERS.saturating_sub(posted));
    }
    allowed.min(wanted)
}

#[cfg(test)]
mod tests;
