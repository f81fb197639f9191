// SPDX-License-Identifier: GPL-2.0

//! Module parameters and sysctls. `docs/sdp.md` describes each.

use kernel::prelude::*;
use kernel_ext::sysctl::{Ranged, Registration};
use kernel_ext::system;
use rdma_ulp::PollMode;
use sdp_proto::io::Millis;
use sdp_proto::timers::Timeouts;

const MIB: usize = 1 << 20;
const AN_HOUR_MS: usize = 3_600_000;

kernel_ext::sysfs_param! {
    crate::Sdp, "sdp",
    pub(crate) static IWARP_PORT: u32 =
        ("iwarp_port", 18635, "The TCP port for all connections over iWARP");
    pub(crate) static POLL_MODE: PollMode =
        ("poll_mode", 0, "Where completions are handled: softirq or workqueue");
}

pub(crate) static SEND_BUFFER: Ranged = Ranged::new(c"send_buffer", MIB, 4096, 1024 * MIB);
pub(crate) static RECEIVE_BUFFER: Ranged = Ranged::new(c"receive_buffer", MIB, 4096, 1024 * MIB);
pub(crate) static ZERO_COPY_THRESHOLD: Ranged =
    Ranged::new(c"zero_copy_threshold", MIB / 4, 0, 1024 * MIB);
pub(crate) static ZERO_COPY_WAIT_MS: Ranged = Ranged::new(c"zero_copy_wait_ms", 20, 1, AN_HOUR_MS);
pub(crate) static CONNECT_TIMEOUT_MS: Ranged =
    Ranged::new(c"connect_timeout_ms", 30_000, 1, AN_HOUR_MS);
pub(crate) static CLOSE_TIMEOUT_MS: Ranged =
    Ranged::new(c"close_timeout_ms", 60_000, 1, AN_HOUR_MS);
pub(crate) static CLOSE_STALL_MS: Ranged =
    Ranged::new(c"close_stall_ms", AN_HOUR_MS, 1, 24 * AN_HOUR_MS);
pub(crate) static PEER_TIMEOUT_MS: Ranged = Ranged::new(c"peer_timeout_ms", 30_000, 1, AN_HOUR_MS);
pub(crate) static SHRINK_AFTER_MS: Ranged = Ranged::new(c"shrink_after_ms", 500, 1, AN_HOUR_MS);
pub(crate) static MAX_MEMORY: Ranged = Ranged::new(c"max_memory", 0, 0, 1 << 50);
pub(crate) static MAX_CONNECTIONS: Ranged = Ranged::new(c"max_connections", 0, 0, 1 << 24);

pub(crate) fn timeouts() -> Timeouts {
    Timeouts {
        peer_timeout: PEER_TIMEOUT_MS.get() as Millis,
        close_timeout: CLOSE_TIMEOUT_MS.get() as Millis,
        close_stall: CLOSE_STALL_MS.get() as Millis,
        shrink_after: SHRINK_AFTER_MS.get() as Millis,
    }
}

pub(crate) fn register_sysctls() -> Result<Registration> {
    MAX_CONNECTIONS.set(system::total_memory() / MIB);
    MAX_MEMORY.set(system::total_memory() / 8);
    let ranged = [
        &SEND_BUFFER,
        &RECEIVE_BUFFER,
        &ZERO_COPY_THRESHOLD,
        &ZERO_COPY_WAIT_MS,
        &CONNECT_TIMEOUT_MS,
        &CLOSE_TIMEOUT_MS,
        &CLOSE_STALL_MS,
        &PEER_TIMEOUT_MS,
        &SHRINK_AFTER_MS,
        &MAX_MEMORY,
        &MAX_CONNECTIONS,
    ];
    Registration::new(c"net/sdp", &ranged, &[])
}
