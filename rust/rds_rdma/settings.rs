// SPDX-License-Identifier: GPL-2.0

//! Module parameters and sysctls. `docs/operate.md` describes each.

use kernel::prelude::*;
use kernel_ext::job::Context;
use kernel_ext::sysctl::{Ranged, Registration, Switch};
use kernel_ext::system;
use rdma_ulp::{PollMode, Timeouts};
use rds_proto::connect::ATTEMPT_TIMEOUT_MS;
use rds_proto::private_data::Features;
use rds_proto::{MAX_RING, MIN_RING};

/// The unit of `max_recv_allocation`.
const ALLOCATION_UNIT: usize = 4096;

kernel_ext::sysfs_param! {
    crate::RdsRdma, "rds_rdma",
    pub(crate) static LARGE_POOL: i32 =
        ("rds_ib_mr_1m_pool_size", 4096, "Memory regions of up to 1 MiB for each device") writable;
    pub(crate) static SMALL_POOL: i32 =
        ("rds_ib_mr_8k_pool_size", 348160, "Memory regions of up to 8 KiB for each device") writable;
    static RETRY_COUNT: i32 =
        ("rds_ib_retry_count", 7, "Retries by the device before it reports an error, 0 to 7") writable;
    static POLL_MODE: PollMode =
        ("poll_mode", 0, "Where completions are handled: softirq or workqueue");
    pub(crate) static MAX_PEER_CONNECTIONS: u32 =
        ("max_peer_connections", 4096, "Connections that peers may hold open") writable;
    pub(crate) static MAX_KNOWN_CONNECTIONS: u32 =
        ("max_known_connections", 16384, "Connections that peers may create, open or not") writable;
    pub(crate) static FORCE_READ_REGISTRATION: bool =
        ("force_read_registration", 0, "On rxe, register the target of each RDMA read, as on iWARP");
}

static MAX_SEND_WR: Ranged = Ranged::new(c"max_send_wr", 256, 1, u32::MAX as usize);
static MAX_RECV_WR: Ranged = Ranged::new(c"max_recv_wr", 1024, 1, u32::MAX as usize);
pub(crate) static MAX_UNSIGNALED: Ranged = Ranged::new(c"max_unsignaled_wr", 64, 1, 64);
static MAX_RECV_ALLOCATION: Ranged = Ranged::new(c"max_recv_allocation", 0, 0, usize::MAX);
static EXTENSION_MASK: Ranged = Ranged::new(
    c"extension_mask",
    Features::ALL.bits() as usize,
    0,
    u8::MAX as usize,
);
static CONNECT_TIMEOUT_MS: Ranged = Ranged::new(
    c"connect_timeout_ms",
    ATTEMPT_TIMEOUT_MS as usize,
    100,
    600_000,
);
pub(crate) static FLOW_CONTROL: Switch = Switch::new(c"flow_control", false);
static EXTENSIONS: Switch = Switch::new(c"extensions", true);

pub(crate) fn register_sysctls() -> Result<Registration> {
    MAX_RECV_ALLOCATION.set(system::total_memory() / 3 / ALLOCATION_UNIT);
    let ranged = [
        &MAX_SEND_WR,
        &MAX_RECV_WR,
        &MAX_UNSIGNALED,
        &MAX_RECV_ALLOCATION,
        &EXTENSION_MASK,
        &CONNECT_TIMEOUT_MS,
    ];
    Registration::new(c"net/rds/ib", &ranged, &[&FLOW_CONTROL, &EXTENSIONS])
}

pub(crate) fn send_ring() -> usize {
    MAX_SEND_WR.get().clamp(MIN_RING, MAX_RING)
}

pub(crate) fn recv_ring() -> usize {
    MAX_RECV_WR.get().clamp(MIN_RING, MAX_RING)
}

/// The cap on receive memory, in bytes.
#[inline]
pub(crate) fn receive_memory() -> usize {
    MAX_RECV_ALLOCATION.get().saturating_mul(ALLOCATION_UNIT)
}

pub(crate) fn extensions() -> Option<Features> {
    EXTENSIONS
        .is_on()
        .then(|| Features::from_bits(EXTENSION_MASK.get() as u8))
}

pub(crate) fn retries() -> u8 {
    // The C module takes a negative count for a large one.
    (RETRY_COUNT.get() as u32).min(7) as u8
}

pub(crate) fn timeouts() -> Timeouts {
    Timeouts {
        phase: Some(CONNECT_TIMEOUT_MS.get() as u32),
        total: None,
    }
}

pub(crate) fn poll_context() -> Context {
    POLL_MODE.get().context()
}
