// SPDX-License-Identifier: GPL-2.0

//! What every connection uses, and that itself knows no connection.

use crate::budget::Budget;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;
use kernel_ext::counters::Counters;
use kernel_ext::drop_queue::DropQueue;
use kernel_ext::owner::{Owner, Ref};
use kernel_ext::ratelimit::RateLimit;
use rdma_ulp::ErrorDetail;
use sdp_proto::hello::{Refusal, BUSY, REFUSED};
use sdp_proto::reason::Reason;
use sdp_proto::stay::Stay;
use sdp_proto::Counter;
use socket::trace::Label;

pub(crate) type Stats = kernel_ext::stats::Stats<Counter, Reason, Refusal>;

pub(crate) struct Shared {
    stats: Stats,
    stays: Counters,
    log_limit: RateLimit,
    budget: Arc<Budget>,
    last_id: Atomic<u64>,
    drop_queue: Ref<DropQueue>,
}

impl Shared {
    pub(crate) fn new(drop_queue: Ref<DropQueue>) -> Result<Owner<Self>> {
        let shared = Self {
            stats: Stats::new()?,
            stays: Counters::new(Stay::ALL.len())?,
            log_limit: RateLimit::new()?,
            budget: Budget::new()?,
            last_id: Atomic::new(0),
            drop_queue,
        };
        Owner::new::<core::convert::Infallible>(shared, GFP_KERNEL)
    }

    #[inline]
    pub(crate) fn stats(&self) -> &Stats {
        &self.stats
    }

    pub(crate) fn count_stay(&self, why: Stay) {
        self.stays.add(why as usize, 1);
    }

    /// Each counter's name, in two parts, and its value.
    pub(crate) fn counters(&self) -> impl Iterator<Item = ([&'static str; 2], u64)> + '_ {
        let stats = (0..usize::MAX).map_while(|index| self.stats.get(index));
        let counted = Stay::ALL.iter().filter(|&&why| why != Stay::Offering);
        let stay = |&why: &Stay| Some((["stay_", why.name()], self.stays.sum(why as usize)?));
        Iterator::chain(stats, counted.filter_map(stay))
    }

    pub(crate) fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    pub(crate) fn drop_queue(&self) -> &Ref<DropQueue> {
        &self.drop_queue
    }

    pub(crate) fn new_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    /// Counts a refused request. Returns the private data of its REJ.
    pub(crate) fn refuse(&self, refusal: Refusal) -> &'static [u8] {
        self.stats.count_refusals(refusal, 1);
        match refusal {
            Refusal::Busy | Refusal::NoMemory | Refusal::StaleOffer => BUSY,
            Refusal::BadHello
            | Refusal::WrongAddress
            | Refusal::NoListener
            | Refusal::NoConnection
            | Refusal::BadProof => REFUSED,
        }
    }

    /// Traces a drop, and logs it unless it `is_routine`.
    pub(crate) fn report_drop(
        &self,
        label: Label,
        reason: Reason,
        detail: ErrorDetail,
        is_routine: bool,
    ) {
        label.dropped(reason.name());
        if is_routine {
            return;
        }
        if let Some(suppressed) = self.log_limit.admit() {
            pr_info!(
                "connection {:?} to {:?} dropped: {}{}{}\n",
                label.local,
                label.remote,
                reason.name(),
                detail,
                suppressed
            );
        }
    }
}
