// SPDX-License-Identifier: GPL-2.0

//! How many receive buffers to keep posted.

use crate::credits::Balance;

/// The buffers of an idle connection whose window follows the load. They are most of its memory. With
/// fewer, a grant of two could never fall due.
pub const IDLE_BUFFERS: usize = 3;
/// The most that such a window grows to.
pub const BUSY_BUFFERS: usize = 96;
/// Buffers are posted in chains, of at most this many: a longer one saves little more.
const LONGEST_CHAIN: usize = 16;
/// A window of up to this many doubles as soon as it has been used once over in a tick.
const EAGER_BUFFERS: usize = 6;
/// A larger one must be used at least this many times over. The first doublings save most of the
/// grants, so later ones take longer to repay their buffers.
const LEAST_TURNOVERS: usize = 8;

/// The receive window of one connection.
#[derive(Debug)]
pub struct Window {
    floor: usize,
    ceiling: usize,
    target: usize,
    /// Frames with data since the last tick.
    frames: usize,
    /// The peer has run short of credits since the last tick.
    peer_ran_short: bool,
}

impl Window {
    /// A window for a ring of `ring` entries. Without a `floor` to shrink to, it is the whole ring.
    pub fn new(ring: usize, floor: Option<usize>) -> Self {
        let (floor, ceiling) = floor.map_or((ring, ring), |floor| (floor, BUSY_BUFFERS));
        Self {
            floor: floor.min(ring),
            ceiling: ceiling.min(ring),
            target: floor.min(ring),
            frames: 0,
            peer_ran_short: false,
        }
    }

    /// The buffers to keep posted.
    #[inline]
    pub fn target(&self) -> usize {
        self.target
    }

    /// Whether it can shrink no further.
    pub fn is_smallest(&self) -> bool {
        self.target == self.floor
    }

    /// How many buffers short of the target `posted` is.
    #[inline]
    pub fn missing(&self, posted: usize) -> usize {
        self.target.saturating_sub(posted)
    }

    /// Notes a batch with `frames` of data that has left `posted` buffers. Returns whether to
    /// refill now.
    #[inline]
    pub fn after_batch(
        &mut self,
        frames: usize,
        posted: usize,
        balance: Balance,
        ack_required: bool,
    ) -> bool {
        let refilled = balance.with_posted(self.missing(posted) as u16);
        self.received(frames, refilled.grant_is_due());
        // Count the missing buffers again, since the target may have just doubled. The old count
        // could be too few for the new target's chain. The refill would then be put off while the
        // peer is on its last credit, and no further frame would come to prompt it.
        self.refill_is_due(self.missing(posted), ack_required && refilled.grants())
    }

    /// Whether to post the `missing` buffers now, given whether a frame that could grant them is
    /// about to go anyway.
    ///
    /// A chain costs less than single buffers, so most of the window may wait. But when the peer is
    /// down to its last credit, either this is true or two buffers are ready to be granted.
    #[inline]
    pub fn refill_is_due(&self, missing: usize, can_grant: bool) -> bool {
        let chain = self.target.saturating_sub(self.target.div_ceil(4).max(2));
        missing != 0 && (can_grant || missing >= chain.min(LONGEST_CHAIN))
    }

    /// Notes a batch of `frames` with data, after which the peer may be `short` of credits.
    #[inline]
    pub fn received(&mut self, frames: usize, short: bool) {
        self.frames = self.frames.saturating_add(frames);
        if short && frames != 0 {
            self.peer_ran_short = true;
            // A trickle also runs short in the end. The larger the window, the more often it must
            // turn over within a tick to repay new buffers.
            let turnovers = match self.target / EAGER_BUFFERS {
                0 | 1 => 1,
                growth => growth.saturating_pow(2).max(LEAST_TURNOVERS),
            };
            if self.frames >= self.target.saturating_mul(turnovers) {
                self.target = self.target.saturating_mul(2).min(self.ceiling);
            }
        }
    }

    /// Shrinks an underused window. Returns how many fillers to ask the peer for.
    pub fn tick(&mut self, posted: usize) -> u16 {
        let frames = core::mem::take(&mut self.frames);
        let peer_ran_short = core::mem::take(&mut self.peer_ran_short);
        if frames == 0 {
            self.target = self.floor;
            return u16::try_from(posted.saturating_sub(self.target)).unwrap_or(u16::MAX);
        }
        if !peer_ran_short {
            self.target = self.floor.max(self.target / 2);
        }
        0
    }
}

#[cfg(test)]
mod tests;
