// SPDX-License-Identifier: GPL-2.0

use crate::handshake::ConnKey;
use crate::private_data::{Serial, GIVEN_UP_REQUESTS};
use crate::race::{settle, Own, Verdict, HUNG_ATTEMPT_MS};
use crate::testing::{conn_key, high, low, seeded};
use proptest::prelude::*;
use std::net::IpAddr;

const FRESH: Own = Own::Connecting { age_ms: 0 };

#[test]
fn an_attempt_holds_only_while_it_is_young_and_the_peer_follows_the_rule() {
    let aged = |age_ms| Own::Connecting { age_ms };
    assert_eq!(
        settle(&low(), aged(HUNG_ATTEMPT_MS - 1), true),
        Verdict::Reject
    );
    assert_eq!(settle(&low(), aged(HUNG_ATTEMPT_MS), true), Verdict::Accept);
    assert_eq!(settle(&low(), FRESH, false), Verdict::Accept);
    assert_eq!(settle(&high(), FRESH, false), Verdict::Accept);
}

#[test]
fn a_request_from_our_own_address_is_no_rival() {
    assert_eq!(
        settle(&conn_key("192.0.2.1", "192.0.2.1"), FRESH, true),
        Verdict::Accept
    );
}

#[test]
fn other_states_do_not_depend_on_the_peer() {
    for (key, extended) in [
        (low(), false),
        (low(), true),
        (high(), false),
        (high(), true),
    ] {
        let verdict = |own| settle(&key, own, extended);
        assert_eq!(verdict(Own::Nothing), Verdict::Accept);
        assert_eq!(verdict(Own::Accepting), Verdict::Accept);
        assert_eq!(verdict(Own::Successor), Verdict::Reject);
        assert_eq!(verdict(Own::Established { crossed: true }), Verdict::Reject);
        assert_eq!(
            verdict(Own::Established { crossed: false }),
            Verdict::Replace
        );
    }
}

#[test]
fn earlier_requests_are_given_up_and_later_ones_are_not() {
    for seed in 0..=u8::MAX {
        let first = Serial::NONE.next(seed);
        let serials: Vec<_> = std::iter::successors(Some(first), |last| Some(last.next(seed)))
            .take(200)
            .collect();
        assert!(serials[..3].iter().all(|it| it.is_given_up_by(serials[2])));
        assert!(!serials[3..].iter().any(|it| it.is_given_up_by(serials[2])));
        assert!(!serials.contains(&Serial::NONE));
        assert!(!first.is_given_up_by(Serial::NONE) && !Serial::NONE.is_given_up_by(first));
    }
}

#[test]
fn a_restarted_peer_is_refused_only_a_few_times() {
    for latest in (0..=u8::MAX).map(Serial) {
        let refused = (0..=u8::MAX).filter(|&it| Serial(it).is_given_up_by(latest));
        assert!(refused.count() <= GIVEN_UP_REQUESTS.into());
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_lower_address_wins_and_the_higher_yields(a: [u8; 16], b: [u8; 16], ipv6: bool) {
        prop_assume!(a[..4] != b[..4]);
        let address = |bytes: [u8; 16]| match ipv6 {
            true => IpAddr::from(bytes),
            false => IpAddr::from(*bytes.first_chunk::<4>().unwrap()),
        };
        let verdict = |local, remote| {
            settle(&ConnKey { local: address(local), remote: address(remote), tos: 0 }, FRESH, true)
        };
        prop_assert_eq!(verdict(a.min(b), a.max(b)), Verdict::Reject);
        prop_assert_eq!(verdict(a.max(b), a.min(b)), Verdict::Accept);
    }
}
