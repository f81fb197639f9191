// SPDX-License-Identifier: GPL-2.0

use crate::credits::Purpose::{Bare, Data};
use crate::testing::{credits, seeded};
use crate::window::IDLE_BUFFERS;
use crate::Fault;
use proptest::prelude::*;
use std::collections::VecDeque;

#[test]
fn without_flow_control_nothing_is_counted() {
    let credits = credits(None, None);
    for _ in 0..70000 {
        credits.posted(1);
        assert_eq!(credits.received(255), Ok(()));
        assert_eq!(credits.spend(Data), Some(0));
    }
    assert!(!credits.balance().grant_is_due());
}

#[test]
fn the_last_credit_goes_only_on_a_bare_grant() {
    let credits = credits(Some(2), Some(4));
    assert_eq!(credits.spend(Data), Some(0));
    assert_eq!((credits.spend(Data), credits.spend(Bare)), (None, None));
    credits.posted(1);
    assert_eq!((credits.spend(Data), credits.spend(Bare)), (None, Some(1)));
    credits.posted(1);
    assert_eq!(credits.spend(Bare), None);
}

#[test]
fn a_large_grant_is_split_over_frames() {
    for (posted, grants) in [
        (255, [255, 0, 0]),
        (256, [255, 1, 0]),
        (600, [255, 255, 90]),
    ] {
        let credits = credits(None, Some(0));
        credits.posted(posted);
        assert_eq!(grants.map(|_| credits.spend(Data).unwrap()), grants);
        assert_eq!(credits.balance().granted(), posted);
    }
}

#[test]
fn a_grant_is_due_at_two_or_more_and_half_of_what_is_posted() {
    for (granted, posted, due) in [
        (0, 1, false),
        (1, 1, false),
        (2, 2, true),
        (4, 3, false),
        (4, 4, true),
    ] {
        let credits = credits(Some(4), Some(granted));
        credits.posted(posted);
        assert_eq!(
            credits.balance().grant_is_due(),
            due,
            "{granted} and {posted}"
        );
    }
}

#[test]
fn a_frame_without_a_credit_is_an_overrun_and_changes_nothing() {
    let credits = credits(Some(4), Some(1));
    credits.posted(3);
    assert_eq!(credits.received(0), Ok(()));
    let before = credits.balance();
    assert_eq!(credits.received(9), Err(Fault::CreditOverrun));
    assert_eq!(credits.balance(), before);
}

#[test]
fn grants_beyond_counting_are_an_overrun() {
    let credits = credits(Some(u16::MAX - 255), None);
    assert_eq!(credits.received(255), Ok(()));
    assert_eq!(credits.received(1), Err(Fault::CreditOverrun));
}

#[test]
fn a_peer_that_grants_nothing_may_ignore_our_credits() {
    let credits = credits(None, Some(4));
    for _ in 0..100 {
        assert_eq!(credits.received(0), Ok(()));
        credits.posted(1);
        let balance = credits.balance();
        assert_eq!(balance.granted() + balance.ungranted(), 4);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_buffer_is_accounted_for_and_the_ends_are_never_both_stuck(
        rings in prop::array::uniform2(prop_oneof![IDLE_BUFFERS as u16..9, 254..259u16]),
        seed: u64,
    ) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let ends = [0, 1].map(|i| credits(Some(rings[1 - i]), Some(rings[i])));
        let mut posted = rings;
        let mut towards = [VecDeque::new(), VecDeque::new()];
        for _ in 0..1000 {
            let i = rng.usize(..2);
            match rng.u8(..5) {
                0 | 1 => towards[1 - i].extend(ends[i].spend(Data)),
                2 => towards[1 - i].extend(ends[i].spend(Bare)),
                3 => {
                    if let Some(grant) = towards[i].pop_front() {
                        prop_assert_eq!(ends[i].received(grant), Ok(()));
                        posted[i] -= 1;
                    }
                }
                _ => {
                    let more = rng.u16(..=rings[i] - posted[i]);
                    ends[i].posted(more);
                    posted[i] += more;
                }
            }
            let usable = [0, 1].map(|i| {
                ends[i].balance().send() + towards[i].iter().map(|&grant| u16::from(grant)).sum::<u16>()
            });
            prop_assert_ne!(usable, [0, 0]);
            for i in 0..2 {
                let balance = ends[i].balance();
                prop_assert_eq!(balance.granted() + balance.ungranted(), posted[i]);
                prop_assert_eq!(balance.granted(), usable[1 - i] + towards[i].len() as u16);
            }
        }
    }
}
