// SPDX-License-Identifier: GPL-2.0

//! How a zero-copy call waits for the peer, without outlasting its own timeout.

use crate::connection::{Connection, State};
use kernel::time::Msecs;
use kernel_ext::system::Time;
use sdp_proto::reason::Cause;
use socket::{Patience, Socket, Timeout};

/// A smaller buffer is not worth pinning.
pub(crate) const MIN_LEN: usize = 16 << 10;
/// The most that one SrcAvail or one RDMA read covers.
pub(super) const MAX_LEN: usize = 1 << 20;
/// Even a task that has been killed waits this long, to spare a connection that others may share.
const GRACE_MS: Msecs = 1000;
/// How long it can take to end a connection whose peer is silent.
const ABORT_MS: Msecs = 1500;
/// A call with less time left copies. A transfer that outlasts its call has to end the connection,
/// which is fair only after so long that an adapter's own retries would have ended it too.
const MIN_TIME_MS: Msecs = 10_000;

/// When a call's `SO_SNDTIMEO` or `SO_RCVTIMEO` runs out.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Time,
    limit: Option<Msecs>,
}

impl Deadline {
    pub(crate) fn after(timeout: Timeout) -> Self {
        Self {
            start: Time::now(),
            limit: timeout.as_millis(),
        }
    }

    pub(crate) fn left(self) -> Msecs {
        let elapsed = Msecs::try_from(self.start.elapsed().as_millis()).unwrap_or(Msecs::MAX);
        self.limit
            .map_or(Msecs::MAX, |limit| limit.saturating_sub(elapsed))
    }

    pub(crate) fn timeout(self) -> Timeout {
        match self.limit {
            Some(_) => Timeout::after(self.left()),
            None => Timeout::ENDLESS,
        }
    }

    /// How much longer there will be time for a transfer.
    pub(super) fn spare_time(self) -> Msecs {
        self.left().saturating_sub(MIN_TIME_MS)
    }

    /// Whether there is time for a transfer.
    pub(crate) fn is_distant(self) -> bool {
        self.spare_time() != 0
    }
}

/// A check that the peer is alive. Its probe travels while the call pins its pages.
pub(super) struct LivenessCheck {
    /// The link's signs of life before the probe. `None` if the peer is not probed.
    before: Option<u64>,
}

impl LivenessCheck {
    pub(super) fn start(state: &mut State, is_needed: bool) -> Self {
        let before = match state.engine.link() {
            Some(link) if is_needed && link.send_queue().has_safe_probes() => link.signs_of_life(),
            _ => return Self { before: None },
        };
        state.engine.probe(&mut state.sock);
        Self {
            before: Some(before),
        }
    }

    /// Returns whether the peer has answered. A signal, or `gives_up`, ends the wait.
    pub(super) fn wait(
        &self,
        connection: &Connection,
        socket: &Socket,
        gives_up: impl Fn(&State) -> bool,
    ) -> bool {
        let Some(before) = self.before else {
            return true;
        };
        let mut is_alive = false;
        let _ = socket.wait(
            Patience::Interruptible,
            &mut Timeout::after(GRACE_MS),
            || {
                let state = connection.lock();
                is_alive = state
                    .engine
                    .link()
                    .is_some_and(|link| link.signs_of_life() != before);
                is_alive || !state.life().is_open() || gives_up(&state)
            },
        );
        is_alive
    }
}

/// Waits for the end of a transfer. If the peer does not bring that about in time, it aborts the
/// connection, whose teardown then ends the transfer.
pub(super) fn await_peer(
    connection: &Connection,
    socket: &Socket,
    deadline: Deadline,
    is_done: impl Fn(&State) -> bool,
) {
    let wait =
        |patience, mut timeout| socket.wait(patience, &mut timeout, || is_done(&connection.lock()));
    if wait(Patience::Uninterruptible, Timeout::after(GRACE_MS)).is_ok() {
        return;
    }
    let peer_left = (connection.settings().peer_timeout_ms.get() as Msecs).saturating_sub(GRACE_MS);
    let call_left = deadline.left().saturating_sub(ABORT_MS);
    if wait(Patience::Killable, Timeout::after(peer_left.min(call_left))).is_ok() {
        return;
    }
    connection.lock().abort(Cause::Stalled);
    let _ = wait(Patience::Uninterruptible, Timeout::ENDLESS);
}
