// SPDX-License-Identifier: GPL-2.0

//! The counters: events, then drops and refusals by reason.

use crate::reason::{Cause, Reason};
use kernel::error::Result;
use kernel_ext::counters::Counters;
use wire::sdp::hello::Refusal;
use wire::sdp::Fault;

wire::named_enum! {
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
        Probes = "keepalive_probes",
    }
}

const CAUSES: usize = Counter::ALL.len();
const FAULTS: usize = CAUSES + Cause::ALL.len();
const REFUSALS: usize = FAULTS + Fault::ALL.len();

pub(crate) struct Stats(Counters);

impl Stats {
    pub(crate) fn new() -> Result<Self> {
        Counters::new(REFUSALS + Refusal::ALL.len()).map(Self)
    }

    #[inline]
    pub(crate) fn count(&self, counter: Counter) {
        self.add(counter, 1);
    }

    #[inline]
    pub(crate) fn add(&self, counter: Counter, amount: usize) {
        self.0.add(counter as usize, amount as u64);
    }

    pub(crate) fn count_drop(&self, reason: Reason) {
        match reason {
            Reason::Other(cause) => self.0.add(CAUSES + cause as usize, 1),
            Reason::Frame(fault) => self.0.add(FAULTS + fault as usize, 1),
        }
    }

    pub(crate) fn count_refusals(&self, refusal: Refusal, amount: u64) {
        self.0.add(REFUSALS + refusal as usize, amount);
    }

    /// The name of each, in two parts, and its value.
    pub(crate) fn all(&self) -> impl Iterator<Item = ([&'static str; 2], u64)> + '_ {
        let names = (Counter::ALL.iter().map(|counter| ["", counter.name()]))
            .chain(Cause::ALL.iter().map(|cause| ["drop_", cause.name()]))
            .chain(Fault::ALL.iter().map(|fault| ["drop_", fault.name()]))
            .chain(Refusal::ALL.iter().map(|why| ["reject_", why.name()]));
        names.zip((0..usize::MAX).map_while(|index| self.0.sum(index)))
    }
}
