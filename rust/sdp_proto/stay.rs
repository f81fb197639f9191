// SPDX-License-Identifier: GPL-2.0

//! Why a TCP connection is not on RDMA, and when it may try again.

use crate::io::Millis;

portable::named_enum! {
    /// What a `stay_` counter is named after. `docs/sdp-on-tcp.md` describes each.
    #[allow(missing_docs)]
    pub enum Stay {
        Short = "short",
        NoOffer = "no_offer",
        Offering = "offering",
        Rule = "rule",
        NoDevice = "no_device",
        Route = "route",
        Ipsec = "ipsec",
        Signed = "signed",
        Filter = "filter",
        Option = "option",
        Ulp = "ulp",
        Urgent = "urgent",
        Refused = "refused",
        NoAnswer = "no_answer",
        Busy = "busy",
        Limit = "limit",
        Failed = "failed",
        Peer = "peer",
        Shutdown = "shutdown",
        Operator = "operator",
    }
}

const FIRST_DELAY: Millis = 20;
/// After trouble the delay starts at 1.28 s.
const TROUBLE_LEVEL: u32 = 6;
const MAX_DELAY: Millis = 60_000;

/// Keeps an end from making, or taking, offers too often.
#[derive(Debug, Default)]
pub struct Backoff {
    /// How often the delay has doubled.
    level: u32,
    until: Millis,
}

impl Backoff {
    /// How much longer to wait.
    pub fn left(&self, now: Millis) -> Millis {
        self.until.saturating_sub(now).max(0)
    }

    /// Whether it is still trying again quickly, as it does while a peer has yet to call `accept`.
    pub fn is_brief(&self) -> bool {
        self.level <= TROUBLE_LEVEL
    }

    /// An RDMA connection has been of use for `lifetime`, and has ended for that reason.
    pub fn forgive(&mut self, why: Stay, lifetime: Millis) {
        if !is_trouble(why) || lifetime >= MAX_DELAY {
            self.level = 0;
        }
    }

    /// An offer has not been made, has failed, or its RDMA connection has ended.
    pub fn start(&mut self, why: Stay, now: Millis) {
        if is_trouble(why) {
            self.level = self.level.max(TROUBLE_LEVEL);
        }
        let delay = FIRST_DELAY.saturating_mul(2i64.saturating_pow(self.level));
        self.level = self.level.saturating_add(1);
        self.until = now.saturating_add(delay.min(MAX_DELAY));
    }
}

/// Whether the next RDMA connection is likely to meet the same end.
fn is_trouble(why: Stay) -> bool {
    !matches!(
        why,
        Stay::Rule
            | Stay::Busy
            | Stay::Peer
            | Stay::Shutdown
            | Stay::Operator
            | Stay::Route
            | Stay::Option
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next_delay(backoff: &mut Backoff, why: Stay) -> Millis {
        backoff.start(why, 1000);
        backoff.left(1000)
    }

    #[test]
    fn the_delay_doubles_up_to_a_minute() {
        let mut backoff = Backoff::default();
        assert_eq!(next_delay(&mut backoff, Stay::Busy), 20);
        assert_eq!(next_delay(&mut backoff, Stay::Busy), 40);
        assert_eq!(next_delay(&mut backoff, Stay::Failed), 1280);
        assert_eq!(next_delay(&mut backoff, Stay::Failed), 2560);
        for _ in 0..100 {
            backoff.start(Stay::Failed, 0);
        }
        assert_eq!(backoff.left(1), MAX_DELAY - 1);
        assert_eq!(backoff.left(MAX_DELAY + 1), 0);
    }

    #[test]
    fn a_link_that_keeps_failing_is_not_forgiven() {
        let mut backoff = Backoff::default();
        backoff.start(Stay::Failed, 0);
        backoff.forgive(Stay::Failed, 5000);
        assert_eq!(next_delay(&mut backoff, Stay::Failed), 2560);
        backoff.forgive(Stay::Failed, MAX_DELAY);
        assert_eq!(next_delay(&mut backoff, Stay::Failed), 1280);
        backoff.forgive(Stay::Operator, 1);
        assert_eq!(next_delay(&mut backoff, Stay::Operator), 20);
    }
}
