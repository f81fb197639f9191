// SPDX-License-Identifier: GPL-2.0

//! Large writes that the peer reads straight from the writer's memory into the reader's.
//!
//! Neither call can return while a device may still touch its memory, and without the peer only the
//! end of the connection stops that. So a transfer is begun only by a call that has time to spare,
//! with a peer that has just answered. Any other call copies.

mod sink;
mod source;

pub(crate) use sink::{read, Fetch};
pub(crate) use source::{write, Loan, Reluctance};

use crate::connection::{Connection, Phase, State};
use crate::reason::Cause;
use crate::settings;
use kernel::time::Msecs;
use kernel_ext::system::Time;
use socket::{Patience, Socket, Timeout};

/// A smaller buffer is not worth pinning.
pub(crate) const LEAST_LEN: usize = 16 << 10;
const MOST_LEN: usize = 1 << 20;
/// Even a task that has been killed waits so long, to spare a connection that others may share.
const GRACE_MS: Msecs = 1000;
/// How long it can take to end a connection whose peer is silent.
const ABORT_MS: Msecs = 1500;
/// A transfer that outlasts its call ends the connection. By this time an adapter's own retries
/// would have done so too.
const LEAST_TIME_MS: Msecs = 10_000;

/// When a call's `SO_SNDTIMEO` or `SO_RCVTIMEO` runs out.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Time, Option<Msecs>);

impl Deadline {
    pub(crate) fn after(timeout: Timeout) -> Self {
        Self(Time::now(), timeout.as_millis())
    }

    fn left(self) -> Msecs {
        let elapsed = Msecs::try_from(self.0.elapsed().as_millis()).unwrap_or(Msecs::MAX);
        self.1
            .map_or(Msecs::MAX, |limit| limit.saturating_sub(elapsed))
    }

    pub(crate) fn timeout(self) -> Timeout {
        self.1
            .map_or(Timeout::ENDLESS, |_| Timeout::after(self.left()))
    }

    /// Whether there is time for a transfer.
    pub(crate) fn is_distant(self) -> bool {
        self.left() > LEAST_TIME_MS
    }
}

/// A request for a sign of the peer's life, which can be made before pages are pinned and be
/// awaited afterwards.
struct Probe {
    /// `None` if the peer need not, or must not, be probed.
    heard_before: Option<u64>,
}

impl Probe {
    fn send(state: &mut State, connection: &Connection, is_needed: bool) -> Self {
        let link = state.link.as_mut();
        let link = link.filter(|link| is_needed && link.queues.send.has_safe_probes());
        let heard_before = link.map(|link| {
            link.ask_for_probe();
            link.heard
        });
        if heard_before.is_some() {
            state.pump(connection);
        }
        Self { heard_before }
    }

    /// Returns whether the peer has answered. A signal, or `gives_up`, ends the wait.
    fn is_answered(
        &self,
        connection: &Connection,
        socket: &Socket,
        gives_up: impl Fn(&State) -> bool,
    ) -> bool {
        let Some(before) = self.heard_before else {
            return true;
        };
        let (mut has_heard, mut timeout) = (false, Timeout::after(GRACE_MS));
        let _ = socket.wait(Patience::Interruptible, &mut timeout, || {
            let state = connection.state.lock();
            has_heard = state.link.as_ref().is_some_and(|link| link.heard != before);
            has_heard || state.phase != Phase::Open || gives_up(&state)
        });
        has_heard
    }
}

/// Waits for the end of a transfer. If the peer does not bring that about in time, it ends the
/// connection, after which the driver gives everything back.
fn await_peer(
    connection: &Connection,
    socket: &Socket,
    deadline: Deadline,
    is_done: impl Fn(&State) -> bool,
) {
    let wait = |patience, mut timeout| {
        socket.wait(patience, &mut timeout, || is_done(&connection.state.lock()))
    };
    let waited = wait(Patience::Uninterruptible, Timeout::after(GRACE_MS)).or_else(|_| {
        let patience = (settings::PEER_TIMEOUT_MS.get() as Msecs).saturating_sub(GRACE_MS);
        let left = deadline.left().saturating_sub(ABORT_MS);
        wait(Patience::Killable, Timeout::after(patience.min(left)))
    });
    if waited.is_err() {
        connection.state.lock().abort(connection, Cause::Stalled);
        let _ = wait(Patience::Uninterruptible, Timeout::ENDLESS);
    }
}
