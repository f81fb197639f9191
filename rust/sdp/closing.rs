// SPDX-License-Identifier: GPL-2.0

//! `shutdown` and `close`.

use crate::connection::{Connection, Phase};
use crate::inbox::{Inbox, Reader};
use crate::reason::Cause;
use kernel::prelude::*;
use socket::{Patience, Shut, Socket, Timeout};

impl Connection {
    pub(crate) fn shutdown(&self, socket: &Socket, how: Shut) -> Result {
        // No write is then half way into the outbox.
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
        state.wake_driver();
        drop(state);
        if let Some((socket, mut timeout)) = socket.zip(linger) {
            let _ = socket.wait(Patience::Interruptible, &mut timeout, || {
                let state = self.state.lock();
                let link = state.link.as_ref().filter(|_| state.phase == Phase::Open);
                link.is_none_or(|link| link.has_delivered_close())
            });
        }
        self.state.lock().socket = None;
    }
}
