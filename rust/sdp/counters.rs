// SPDX-License-Identifier: GPL-2.0

//! The counters: events, then drops and refusals by reason.

use crate::reason::Reason;
use sdp_proto::hello::Refusal;

portable::named_enum! {
    pub(crate) enum Counter {
        Connects = "connects",
        Accepts = "accepts",
        Closes = "closes",
        TcpAccepts = "tcp_accepts",
        BytesWritten = "tx_bytes",
        BytesRead = "rx_bytes",
        MessagesSent = "tx_messages",
        MessagesReceived = "rx_messages",
        Updates = "tx_credit_updates",
        UrgentSent = "tx_urgent",
        UrgentReceived = "rx_urgent",
        BytesLent = "tx_zero_copy_bytes",
        BytesFetched = "rx_zero_copy_bytes",
        Adverts = "tx_adverts",
        Cancels = "tx_cancels",
        Declines = "tx_send_instead",
        Resizes = "resizes",
        Shrinks = "shrinks",
        MemoryLimited = "memory_limited",
        Probes = "keepalive_probes",
        TickRescues = "tick_rescues",
    }
}

pub(crate) type Stats = kernel_ext::stats::Stats<Counter, Reason, Refusal>;
