// SPDX-License-Identifier: GPL-2.0

//! `shutdown` and `close`.

use crate::connection::{Connection, Phase, State};
use crate::inbox::{Inbox, Reader};
use crate::reason::Cause;
use kernel::prelude::*;
use socket::{Patience, Shut, Socket, Timeout};

impl State {
    /// Whether the end of the stream has yet to reach the peer.
    fn is_closing(&self) -> bool {
        let link = self.link.as_ref().filter(|_| self.phase == Phase::Open);
        link.is_some_and(|link| !link.has_delivered_close())
    }

    /// Lets go of a closed socket, and so of the module, once it has nothing left to deliver.
    pub(crate) fn release_socket(&mut self) {
        if self.is_orphan && !self.is_closing() {
            self.socket = None;
        }
    }
}

impl Connection {
    pub(crate) fn shutdown(&self, socket: &Socket, how: Shut) -> Result {
        // No write is then half way into the outbox. One that has a long turn copies nothing.
        let _writer = how.write.then(|| self.lock_writer());
        let mut state = self.state.lock();
        match state.phase {
            Phase::Listening if how.read => {
                drop(state);
                self.withdraw(&self.setup.lock(), true);
                socket.set_listening(false);
            }
            Phase::Listening => {}
            Phase::Connecting => state.fail(Cause::Aborted),
            phase => {
                state.shut.read |= how.read;
                state.shut.write |= how.write;
                state.announce(self);
                state.pump(self);
                return (phase == Phase::Open).then_some(()).ok_or(ENOTCONN);
            }
        }
        Ok(())
    }

    pub(crate) fn close(&self, socket: Option<&Socket>) {
        self.withdraw(&self.setup.lock(), false);
        *self.reader.lock() = Reader::default();
        let mut state = self.state.lock();
        let linger = socket.and_then(|socket| socket.options().linger);
        let has_unread = state.inbox.unread() != 0;
        if has_unread
            || linger == Some(Timeout::NONE)
            || state.phase != Phase::Open
            || state.has_offer()
        {
            state.abort(self, Cause::Aborted);
        } else {
            (state.shut.read, state.shut.write) = (true, true);
            state.announce(self);
            state.pump(self);
        }
        (state.inbox, state.is_orphan) = (Inbox::default(), true);
        state.release_socket();
        state.wake_driver();
        drop(state);
        if let Some((socket, mut timeout)) = socket.zip(linger) {
            let is_done = || !self.state.lock().is_closing();
            let _ = socket.wait(Patience::Interruptible, &mut timeout, is_done);
        }
        // If only DisConn is under way, unloading loses nothing: its AbortConn goes behind that.
        let mut state = self.state.lock();
        let has_sent_close = (state.link.as_ref()).is_some_and(|link| link.talk.has_closed());
        if has_sent_close && state.undelivered() == 0 {
            state.socket = None;
        }
    }
}
