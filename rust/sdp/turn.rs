// SPDX-License-Identifier: GPL-2.0

//! Taking turns at a socket's writing or reading end.
//!
//! A copy is soon done, so others wait for its mutex. An RDMA read lasts as long as the peer likes,
//! so others are turned away. They then wait on the socket, as their own flags and timeouts say.

use crate::connection::{Connection, State};
use crate::inbox::Reader;
use crate::zero_copy::Reluctance;
use kernel::sync::{Mutex, MutexGuard};
use socket::events;

#[derive(Default)]
pub(crate) struct Turn {
    /// The mutex's holder may wait for the peer.
    is_long: bool,
    /// Somebody has been turned away, and the next turn is to be short.
    is_wanted: bool,
    /// Those who wait for the mutex.
    waiting: usize,
}

impl Turn {
    /// Asks for the mutex's holder to have a long turn. Returns whether it has.
    pub(crate) fn begin_long(&mut self) -> bool {
        self.is_long = !core::mem::take(&mut self.is_wanted) && self.waiting == 0;
        self.is_long
    }

    pub(crate) fn end_long(&mut self) {
        self.is_long = false;
    }

    pub(crate) fn is_long(&self) -> bool {
        self.is_long
    }

    /// Whether a long turn keeps somebody waiting.
    #[inline]
    pub(crate) fn is_contended(&self) -> bool {
        self.is_long && self.is_wanted
    }
}

impl Connection {
    /// Becomes the one writer, unless that has a long turn, which is then asked to end.
    #[inline]
    pub(crate) fn lock_writer(&self) -> Option<MutexGuard<'_, Reluctance>> {
        (self.writer.try_lock()).or_else(|| self.queue(&self.writer, |state| &mut state.write_turn))
    }

    /// The same for the one reader.
    #[inline]
    pub(crate) fn lock_reader(&self) -> Option<MutexGuard<'_, Reader>> {
        (self.reader.try_lock()).or_else(|| self.queue(&self.reader, |state| &mut state.read_turn))
    }

    #[cold]
    fn queue<'a, T>(
        &self,
        mutex: &'a Mutex<T>,
        turn_of: fn(&mut State) -> &mut Turn,
    ) -> Option<MutexGuard<'a, T>> {
        let mut state = self.state.lock();
        let turn = turn_of(&mut state);
        if turn.is_long {
            turn.is_wanted = true;
            state.wake(events::PRIVATE);
            return None;
        }
        turn.waiting += 1;
        drop(state);
        let guard = mutex.lock();
        turn_of(&mut self.state.lock()).waiting -= 1;
        Some(guard)
    }
}
