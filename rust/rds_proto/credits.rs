// SPDX-License-Identifier: GPL-2.0

//! Credit flow control. Each frame uses one of the receiver's buffers, and so one credit.
//!
//! - The last credit is spent only on a frame that grants credits. Otherwise both ends could run
//!   out, and deadlock.
//! - A grant gets a frame of its own only if it is of two credits or more. That frame uses a buffer
//!   itself, so grants of one would answer each other for ever.

use crate::atomic::Word;
use crate::handshake::Negotiated;
use crate::Fault;

/// What a credit is wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A frame with data. It never gets the last credit.
    Data,
    /// A frame without data, which may have the last credit if it grants some.
    Bare,
}

/// The three credit counts, packed into one word. It is 0 without flow control.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Balance(u64);

// Where each count starts, and the two flags. The counts change by adding to the whole word.
const SEND: u32 = 0;
const UNGRANTED: u32 = 16;
const GRANTED: u32 = 32;
const LIMITED: u64 = 1 << 48;
const GRANTS: u64 = 1 << 49;

impl Balance {
    /// Frames that we may send.
    #[inline]
    pub fn send(self) -> u16 {
        self.count(SEND)
    }

    /// Buffers posted that the peer has not been told of.
    #[inline]
    pub fn ungranted(self) -> u16 {
        self.count(UNGRANTED)
    }

    /// Buffers posted that the peer has been told of.
    #[inline]
    pub fn granted(self) -> u16 {
        self.count(GRANTED)
    }

    /// Whether the peer limits what we send.
    #[inline]
    pub fn is_limited(self) -> bool {
        self.0 & LIMITED != 0
    }

    /// Whether we grant credits.
    #[inline]
    pub fn grants(self) -> bool {
        self.0 & GRANTS != 0
    }

    /// Whether a frame could be sent now.
    #[inline]
    pub fn allows(self, purpose: Purpose) -> bool {
        let may_have_last = purpose == Purpose::Bare && self.ungranted() != 0;
        !self.is_limited() || self.send() > 1 || (self.send() == 1 && may_have_last)
    }

    /// Whether the peer has used half of what is posted, and should be told of the rest.
    #[inline]
    pub fn grant_is_due(self) -> bool {
        self.ungranted() >= 2 && self.granted() <= self.ungranted()
    }

    /// Whether the peer can send no data until we post more than the `posted` buffers.
    pub fn blocks_peer(self, posted: usize) -> bool {
        if self.grants() {
            self.granted() <= 1 && !self.grant_is_due()
        } else {
            posted == 0
        }
    }

    /// Whether a message of `len` bytes would leave too few credits for another like it.
    #[inline]
    pub fn is_low_for(self, len: usize, fragment: usize) -> bool {
        let frames = len.div_ceil(fragment.max(1)).max(1);
        self.is_limited() && usize::from(self.send()) <= frames.saturating_mul(2)
    }

    /// What it would be with `buffers` more posted.
    #[inline]
    pub fn with_posted(self, buffers: u16) -> Self {
        if !self.grants() {
            return self;
        }
        self.plus(UNGRANTED, buffers).unwrap_or(self)
    }

    #[inline]
    fn count(self, which: u32) -> u16 {
        self.0.wrapping_shr(which) as u16
    }

    #[inline]
    fn plus(self, which: u32, amount: u16) -> Option<Self> {
        self.count(which).checked_add(amount)?;
        Some(Self(
            self.0.wrapping_add(u64::from(amount).wrapping_shl(which)),
        ))
    }

    #[inline]
    fn minus(self, which: u32, amount: u16) -> Option<Self> {
        self.count(which).checked_sub(amount)?;
        Some(Self(
            self.0.wrapping_sub(u64::from(amount).wrapping_shl(which)),
        ))
    }
}

/// The credits of one connection, shared by its sending and receiving sides without a lock.
pub struct Credits<W>(W);

impl<W: Word> Credits<W> {
    /// Uses `word`, which holds 0: no flow control.
    pub const fn new(word: W) -> Self {
        Self(word)
    }

    /// Starts a connection whose private data told of `posted` buffers.
    pub fn reset(&self, terms: &Negotiated, posted: u16) {
        let mut word = 0;
        if let Some(credits) = terms.send_credits {
            word |= LIMITED | (u64::from(credits) << SEND);
        }
        if terms.grants {
            word |= GRANTS | (u64::from(posted) << GRANTED);
        }
        self.0.store(word);
    }

    /// A snapshot.
    #[inline]
    pub fn balance(&self) -> Balance {
        Balance(self.0.load())
    }

    /// Applies `change` atomically. Without flow control it changes nothing, and succeeds.
    #[inline]
    fn update<T: Default>(&self, change: impl Fn(Balance) -> Option<(Balance, T)>) -> Option<T> {
        let mut old = self.0.load();
        while old != 0 {
            let (new, result) = change(Balance(old))?;
            match self.0.compare_exchange(old, new.0) {
                Ok(()) => return Some(result),
                Err(current) => old = current,
            }
        }
        Some(T::default())
    }

    /// Spends a credit. Returns the grant that the frame must carry.
    #[inline]
    pub fn spend(&self, purpose: Purpose) -> Option<u8> {
        self.update(|balance| {
            if !balance.allows(purpose) {
                return None;
            }
            let spent = balance.minus(SEND, 1).unwrap_or(balance);
            match u8::try_from(balance.ungranted()).unwrap_or(u8::MAX) {
                0 => Some((spent, 0)),
                grant => {
                    let told = spent.minus(UNGRANTED, grant.into())?;
                    Some((told.plus(GRANTED, grant.into()).unwrap_or(told), grant))
                }
            }
        })
    }

    /// Notes that `buffers` more are posted.
    #[inline]
    pub fn posted(&self, buffers: u16) {
        self.update(|balance| Some((balance.with_posted(buffers), ())));
    }

    /// Notes a received frame and the `grant` in it.
    #[inline]
    pub fn received(&self, grant: u8) -> Result<(), Fault> {
        self.update(|mut balance| {
            if grant != 0 && balance.is_limited() {
                balance = balance.plus(SEND, grant.into())?;
            }
            let used = match balance.minus(GRANTED, 1) {
                Some(used) => used,
                // A peer that grants credits is known to understand ours.
                None if balance.grants() && balance.is_limited() => return None,
                None => balance.minus(UNGRANTED, 1).unwrap_or(balance),
            };
            Some((used, ()))
        })
        .ok_or(Fault::CreditOverrun)
    }
}

#[cfg(test)]
mod loom_tests;
#[cfg(test)]
mod tests;
