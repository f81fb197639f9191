// SPDX-License-Identifier: GPL-2.0

//! What a process remembers between calls.
//!
//! We do not see descriptors close, so what is kept about one is checked when it is used.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub const ABSENCE: Duration = Duration::from_secs(60);
const MAX_ABSENT: usize = 1024;

/// An `epoll_event`.
#[derive(Clone, Copy, Default)]
pub struct Interest {
    pub events: u32,
    pub data: u64,
}

/// Where looking for SDP was slow and in vain.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// Each try would start `modprobe`.
    Kernel,
    Peer(IpAddr),
}

/// An option that keeps a socket on TCP.
#[derive(Clone, Copy)]
pub struct Tie {
    /// The socket's `SO_COOKIE`.
    pub cookie: u64,
    pub option: &'static str,
}

pub struct Memory {
    /// By the descriptor that is watched, and the epoll set's.
    interests: BTreeMap<(RawFd, RawFd), Interest>,
    absent: BTreeMap<Place, Instant>,
    pub ties: BTreeMap<RawFd, Tie>,
}

impl Memory {
    const fn new() -> Self {
        Self {
            interests: BTreeMap::new(),
            absent: BTreeMap::new(),
            ties: BTreeMap::new(),
        }
    }

    /// Returns what it replaces.
    pub fn note_interest(
        &mut self,
        fd: RawFd,
        epoll: RawFd,
        new: Option<Interest>,
    ) -> Option<Interest> {
        match new {
            Some(interest) => self.interests.insert((fd, epoll), interest),
            None => self.interests.remove(&(fd, epoll)),
        }
    }

    /// The epoll sets that `fd` may be in.
    pub fn interests(&self, fd: RawFd) -> Vec<(RawFd, Interest)> {
        let all = self.interests.range((fd, 0)..=(fd, RawFd::MAX));
        all.map(|(&(_, epoll), &it)| (epoll, it)).collect()
    }

    pub fn note_absence(&mut self, place: Place, now: Instant) {
        if self.absent.len() >= MAX_ABSENT {
            let oldest = self.absent.iter().min_by_key(|(_, &since)| since);
            if let Some((&place, _)) = oldest {
                self.absent.remove(&place);
            }
        }
        self.absent.insert(place, now);
    }

    pub fn is_absent(&self, place: Place, now: Instant) -> bool {
        self.absent
            .get(&place)
            .is_some_and(|&since| now < since + ABSENCE)
    }
}

static MEMORY: Mutex<Memory> = Mutex::new(Memory::new());

pub fn lock() -> MutexGuard<'static, Memory> {
    MEMORY.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    static HELD: Cell<Option<MutexGuard<'static, Memory>>> = const { Cell::new(None) };
}

/// Keeps the lock across a fork, so that the child does not find it taken by a thread that it
/// lacks. Returns whether it could, which a thread that is ending cannot.
pub fn hold() -> bool {
    HELD.try_with(|held| held.set(Some(lock()))).is_ok()
}

/// Returns whether this thread held it.
pub fn release() -> bool {
    HELD.try_with(|held| held.take().is_some()).unwrap_or(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(number: usize) -> Place {
        Place::Peer((number as u32).to_be_bytes().into())
    }

    #[test]
    fn a_silent_peer_is_tried_again_later() {
        let (mut memory, now) = (Memory::new(), Instant::now());
        memory.note_absence(peer(1), now);
        assert!(memory.is_absent(peer(1), now + ABSENCE / 2));
        assert!(!memory.is_absent(peer(2), now));
        assert!(!memory.is_absent(peer(1), now + ABSENCE));
    }

    #[test]
    fn the_oldest_silent_peer_makes_room() {
        let (mut memory, now) = (Memory::new(), Instant::now());
        memory.note_absence(peer(MAX_ABSENT), now);
        for number in 0..MAX_ABSENT {
            memory.note_absence(peer(number), now + ABSENCE / 2);
        }
        assert_eq!(memory.absent.len(), MAX_ABSENT);
        assert!(!memory.is_absent(peer(MAX_ABSENT), now));
    }
}
