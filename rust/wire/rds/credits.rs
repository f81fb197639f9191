// SPDX-License-Identifier: GPL-2.0

//! Credit flow control. Each frame uses one of the receiver's buffers, and so one credit.
//!
//! Two rules keep it from deadlock and from endless chatter. The last credit is spent only on a
//! frame that grants credits, so the two ends are never both left without. And a grant is worth a
//! frame of its own only when it is of two or more, so the one buffer that such a frame uses never
//! calls for another.

use super::handshake::Terms;
use super::Fault;

/// The smallest ring that works.
pub const MIN_RING: usize = 4;
/// The largest ring used. The C module warns if it is offered more credits.
pub const MAX_RING: usize = 16383;

/// A 64-bit atomic word: the kernel's, the standard library's or a model checker's.
pub trait Word {
    /// Reads it.
    fn load(&self) -> u64;
    /// Writes it.
    fn store(&self, value: u64);
    /// Writes `new` if it holds `old`; otherwise returns what it holds. Fully ordered on success.
    fn compare_exchange(&self, old: u64, new: u64) -> Result<(), u64>;
}

/// What a credit is wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A frame that may wait.
    Data,
    /// A frame without data, which may have the last credit if it grants some.
    Bare,
}

/// The contents of the word.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    zerocopy_derive::FromBytes,
    zerocopy_derive::IntoBytes,
)]
#[repr(C)]
pub struct Balance {
    /// Frames that we may send.
    pub send: u16,
    /// Buffers posted that the peer has not been told of.
    pub ungranted: u16,
    /// Buffers posted that the peer has been told of.
    pub granted: u16,
    limited: u8,
    grants: u8,
}

impl Balance {
    /// Whether the peer limits what we send.
    #[inline]
    pub fn is_limited(&self) -> bool {
        self.limited != 0
    }

    /// Whether we grant credits.
    #[inline]
    pub fn grants(&self) -> bool {
        self.grants != 0
    }

    /// Whether a frame could be sent now.
    #[inline]
    pub fn allows(&self, purpose: Purpose) -> bool {
        let may_have_last = purpose == Purpose::Bare && self.ungranted != 0;
        !self.is_limited() || self.send > 1 || (self.send == 1 && may_have_last)
    }

    /// Whether the peer has used half of what is posted, and should be told of the rest.
    #[inline]
    pub fn grant_is_due(&self) -> bool {
        self.ungranted >= 2 && self.granted <= self.ungranted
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
    pub fn reset(&self, terms: &Terms, posted: u16) {
        self.0.store(zerocopy::transmute!(Balance {
            send: terms.send_credits.unwrap_or(0),
            ungranted: 0,
            granted: if terms.grants { posted } else { 0 },
            limited: terms.send_credits.is_some().into(),
            grants: terms.grants.into(),
        }));
    }

    /// A snapshot.
    #[inline]
    pub fn balance(&self) -> Balance {
        zerocopy::transmute!(self.0.load())
    }

    #[inline]
    fn update<T>(&self, change: impl Fn(&mut Balance) -> Option<T>) -> Option<T> {
        let mut old = self.0.load();
        loop {
            let mut balance: Balance = zerocopy::transmute!(old);
            let result = change(&mut balance)?;
            let new: u64 = zerocopy::transmute!(balance);
            if new == old {
                return Some(result);
            }
            match self.0.compare_exchange(old, new) {
                Ok(()) => return Some(result),
                Err(current) => old = current,
            }
        }
    }

    /// Spends a credit. Returns the grant that the frame must carry.
    #[inline]
    pub fn spend(&self, purpose: Purpose) -> Option<u8> {
        self.update(|balance| {
            if !balance.allows(purpose) {
                return None;
            }
            let grant = u8::try_from(balance.ungranted).unwrap_or(u8::MAX);
            balance.send = balance.send.saturating_sub(1);
            balance.ungranted = balance.ungranted.saturating_sub(grant.into());
            balance.granted = balance.granted.saturating_add(grant.into());
            Some(grant)
        })
    }

    /// Notes that `buffers` more are posted.
    #[inline]
    pub fn posted(&self, buffers: u16) {
        self.update(|balance| {
            if balance.grants() {
                balance.ungranted = balance.ungranted.saturating_add(buffers);
            }
            Some(())
        });
    }

    /// Notes a received frame and the `grant` in it.
    #[inline]
    pub fn received(&self, grant: u8) -> Result<(), Fault> {
        self.update(|balance| {
            if balance.is_limited() {
                balance.send = balance.send.checked_add(grant.into())?;
            }
            match balance.granted.checked_sub(1) {
                Some(granted) => balance.granted = granted,
                // A peer that grants credits is known to understand ours.
                None if balance.grants() && balance.is_limited() => return None,
                None => balance.ungranted = balance.ungranted.saturating_sub(1),
            }
            Some(())
        })
        .ok_or(Fault::CreditOverrun)
    }
}
