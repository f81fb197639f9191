// SPDX-License-Identifier: GPL-2.0

//! Module parameters and sysctls. `docs/sdp.md` describes each.

use kernel::prelude::*;
use kernel_ext::sysctl::{Ranged, Registration};
use kernel_ext::system;
use rdma_ulp::PollMode;
use sdp_proto::io::Millis;
use sdp_proto::timers::Timeouts;

pub(crate) const DIRECTORY: &CStr = c"net/sdp";
const MIB: usize = 1 << 20;
const AN_HOUR_MS: usize = 3_600_000;

kernel_ext::sysfs_param! {
    crate::Sdp, "sdp",
    pub(crate) static IWARP_PORT: u32 =
        ("iwarp_port", 18635, "The TCP port for all connections over iWARP");
    pub(crate) static POLL_MODE: PollMode =
        ("poll_mode", 0, "Where completions are handled: softirq or workqueue");
}

pub(crate) static MAX_MEMORY: Ranged = Ranged::new(c"max_memory", 0, 0, 1 << 50);
pub(crate) static MAX_CONNECTIONS: Ranged = Ranged::new(c"max_connections", 0, 0, 1 << 24);

/// The sysctls that each network namespace has for itself.
#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) send_buffer: Ranged,
    pub(crate) receive_buffer: Ranged,
    pub(crate) zero_copy_threshold: Ranged,
    pub(crate) zero_copy_wait_ms: Ranged,
    pub(crate) connect_timeout_ms: Ranged,
    pub(crate) close_timeout_ms: Ranged,
    pub(crate) close_stall_ms: Ranged,
    pub(crate) peer_timeout_ms: Ranged,
    pub(crate) shrink_after_ms: Ranged,
    pub(crate) move_after_bytes: Ranged,
    pub(crate) return_timeout_ms: Ranged,
    pub(crate) silent_host_ms: Ranged,
}

impl Settings {
    pub(crate) fn new() -> Self {
        Self {
            send_buffer: Ranged::new(c"send_buffer", MIB, 4096, 1024 * MIB),
            receive_buffer: Ranged::new(c"receive_buffer", MIB, 4096, 1024 * MIB),
            zero_copy_threshold: Ranged::new(c"zero_copy_threshold", MIB / 2, 0, 1024 * MIB),
            zero_copy_wait_ms: Ranged::new(c"zero_copy_wait_ms", 20, 1, AN_HOUR_MS),
            connect_timeout_ms: Ranged::new(c"connect_timeout_ms", 30_000, 1, AN_HOUR_MS),
            close_timeout_ms: Ranged::new(c"close_timeout_ms", 60_000, 1, AN_HOUR_MS),
            close_stall_ms: Ranged::new(c"close_stall_ms", AN_HOUR_MS, 1, 24 * AN_HOUR_MS),
            peer_timeout_ms: Ranged::new(c"peer_timeout_ms", 30_000, 1, AN_HOUR_MS),
            shrink_after_ms: Ranged::new(c"shrink_after_ms", 500, 1, AN_HOUR_MS),
            move_after_bytes: Ranged::new(c"move_after_bytes", MIB, 0, 1 << 50),
            return_timeout_ms: Ranged::new(c"return_timeout_ms", 2000, 1, AN_HOUR_MS),
            silent_host_ms: Ranged::new(c"silent_host_ms", 60_000, 0, AN_HOUR_MS),
        }
    }

    pub(crate) fn all(&self) -> [&Ranged; 12] {
        [
            &self.send_buffer,
            &self.receive_buffer,
            &self.zero_copy_threshold,
            &self.zero_copy_wait_ms,
            &self.connect_timeout_ms,
            &self.close_timeout_ms,
            &self.close_stall_ms,
            &self.peer_timeout_ms,
            &self.shrink_after_ms,
            &self.move_after_bytes,
            &self.return_timeout_ms,
            &self.silent_host_ms,
        ]
    }

    pub(crate) fn timeouts(&self) -> Timeouts {
        Timeouts {
            peer_timeout: self.peer_timeout_ms.get() as Millis,
            return_timeout: self.return_timeout_ms.get() as Millis,
            close_timeout: self.close_timeout_ms.get() as Millis,
            close_stall: self.close_stall_ms.get() as Millis,
            shrink_after: self.shrink_after_ms.get() as Millis,
        }
    }
}

/// Registers the limits of the whole host, which only the first namespace shows.
pub(crate) fn register_sysctls() -> Result<Registration> {
    MAX_CONNECTIONS.set(system::total_memory() / MIB);
    MAX_MEMORY.set(system::total_memory() / 8);
    Registration::new(DIRECTORY, &[&MAX_MEMORY, &MAX_CONNECTIONS], &[])
}
