// SPDX-License-Identifier: GPL-2.0

//! The counters of `RDS_INFO_COUNTERS`: the C module's, then drops and refusals by reason.

use crate::reason::Reason;
use rds_proto::handshake::Refusal;

portable::named_enum! {
    pub(crate) enum Counter {
        ConnectRaced = "connect_raced",
        ClosedStale = "listen_closed_stale",
        Notifications = "evt_handler_call",
        PollerRuns = "tasklet_call",
        SendCompletions = "tx_cq_event",
        SendRingFull = "tx_ring_full",
        Throttled = "tx_throttle",
        MappingFailures = "tx_sg_mapping_failure",
        SendStalled = "tx_stalled",
        GrantsSent = "tx_credit_updates",
        RecvCompletions = "rx_cq_event",
        RecvRingEmpty = "rx_ring_empty",
        PollerRefills = "rx_refill_from_cq",
        WorkerRefills = "rx_refill_from_thread",
        MemoryCapped = "rx_alloc_limit",
        ChunksAllocated = "rx_total_frags",
        MessagesAllocated = "rx_total_incs",
        GrantsReceived = "rx_credit_updates",
        AcksSent = "ack_sent",
        AckFailures = "ack_send_failure",
        AcksDelayed = "ack_send_delayed",
        AcksPiggybacked = "ack_send_piggybacked",
        AcksReceived = "ack_received",
        SmallAllocated = "rdma_mr_8k_alloc",
        SmallFreed = "rdma_mr_8k_free",
        SmallUsed = "rdma_mr_8k_used",
        SmallFlushes = "rdma_mr_8k_pool_flush",
        SmallWaits = "rdma_mr_8k_pool_wait",
        SmallDepleted = "rdma_mr_8k_pool_depleted",
        LargeAllocated = "rdma_mr_1m_alloc",
        LargeFreed = "rdma_mr_1m_free",
        LargeUsed = "rdma_mr_1m_used",
        LargeFlushes = "rdma_mr_1m_pool_flush",
        LargeWaits = "rdma_mr_1m_pool_wait",
        LargeDepleted = "rdma_mr_1m_pool_depleted",
        SmallReused = "rdma_mr_8k_reused",
        LargeReused = "rdma_mr_1m_reused",
        CompareSwaps = "atomic_cswp",
        FetchAdds = "atomic_fadd",
        TickRescues = "tick_rescues",
        PingsDiscarded = "rx_pings_discarded",
        Probes = "connect_probes",
    }
}

pub(crate) type Stats = kernel_ext::stats::Stats<Counter, Reason, Refusal>;

/// The name, in parts, and the value of the counter at `index`.
pub(crate) fn get(stats: &Stats, index: usize) -> Option<([&'static str; 3], u64)> {
    let ([kind, name], mut value) = stats.get(index)?;
    // A notification does nothing but start a poller.
    if index == Counter::Notifications as usize {
        (_, value) = stats.get(Counter::PollerRuns as usize)?;
    }
    Some((["ib_", kind, name], value))
}
