// SPDX-License-Identifier: GPL-2.0

//! Taking turns at a socket's writing or reading end.
//!
//! One task at a time holds the writer's or the reader's mutex. A copy is a *short* turn, so others
//! simply wait for the mutex. A zero-copy transfer is a *long* turn, which lasts as long as the peer
//! likes. Others must not block on the mutex then, since they could not honour `MSG_DONTWAIT`, their
//! timeouts or a signal. They wait on the socket instead.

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

    /// Joins those who wait for the mutex, unless the turn is long. Returns whether it has.
    pub(crate) fn begin_wait(&mut self) -> bool {
        if self.is_long {
            self.is_wanted = true;
            return false;
        }
        self.waiting += 1;
        true
    }

    pub(crate) fn end_wait(&mut self) {
        self.waiting -= 1;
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
