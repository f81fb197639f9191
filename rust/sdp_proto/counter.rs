// SPDX-License-Identifier: GPL-2.0

//! The events that are counted. `docs/sdp.md` describes each.

portable::named_enum! {
    /// A line of the `counters` file.
    #[allow(missing_docs)]
    pub enum Counter {
        Connects = "connects",
        Accepts = "accepts",
        Closes = "closes",
        Moves = "moves",
        Returns = "returns",
        TxBytes = "tx_bytes",
        RxBytes = "rx_bytes",
        TxMessages = "tx_messages",
        RxMessages = "rx_messages",
        TxCreditUpdates = "tx_credit_updates",
        TxUrgent = "tx_urgent",
        RxUrgent = "rx_urgent",
        TxZeroCopyBytes = "tx_zero_copy_bytes",
        RxZeroCopyBytes = "rx_zero_copy_bytes",
        TxSrcAvail = "tx_adverts",
        TxSrcAvailCancel = "tx_cancels",
        TxSendSm = "tx_send_instead",
        Resizes = "resizes",
        Shrinks = "shrinks",
        MemoryLimited = "memory_limited",
        Probes = "keepalive_probes",
        TickRescues = "tick_rescues",
    }
}
