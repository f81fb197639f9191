// SPDX-License-Identifier: GPL-2.0

//! Which failed requests are worth making again, and when.

use kernel::prelude::*;

/// So many taken ports in a row show that next to no port is free.
const PORT_TRIES: u8 = 32;
/// So many requests in a row that end in a TCP reset and no answer are a refusal. One is not: siw
/// loses an answer that TCP hands over together with the close that follows it.
const RESET_TRIES: u8 = 5;
const MIN_BACKOFF_MS: i64 = 20;
const MAX_BACKOFF_MS: i64 = 1000;

#[derive(Default)]
pub(super) struct Retries {
    taken_ports: u8,
    resets: u8,
}

impl Retries {
    /// Counts a request whose local port TCP was using. Returns whether to try another port.
    pub(super) fn port_taken(&mut self) -> bool {
        self.taken_ports = self.taken_ports.saturating_add(1);
        self.taken_ports < PORT_TRIES
    }

    /// Counts a rejection. Returns whether it is transient. `may_be_lost` says that the device has
    /// `Quirk::LosesRejectData`.
    pub(super) fn rejected(&mut self, peer_data: &[u8], status: i32, may_be_lost: bool) -> bool {
        self.taken_ports = 0;
        if may_be_lost && peer_data.is_empty() && status == ECONNRESET.to_errno() {
            self.resets = self.resets.saturating_add(1);
            return self.resets < RESET_TRIES;
        }
        self.resets = 0;
        // The peer's CM knew our QP number from before a reboot, and has now ended that connection.
        status == sys::IB_CM_REJ_STALE_CONN as i32
    }
}

/// The pause before a rejected request is made again. It grows with the connection's age.
pub(super) fn backoff_ms(age_ms: i64) -> i64 {
    (age_ms / 4).clamp(MIN_BACKOFF_MS, MAX_BACKOFF_MS)
}
