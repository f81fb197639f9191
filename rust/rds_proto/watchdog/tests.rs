// SPDX-License-Identifier: GPL-2.0

use crate::testing::seeded;
use crate::watchdog::{Activity, Health, Watchdog, SILENT_TICKS, STALL_TICKS, TICK_MS};
use proptest::prelude::*;

const IDLE: Activity = Activity {
    waiting: false,
    progressed: false,
    heard: false,
};
const STUCK: Activity = Activity {
    waiting: true,
    progressed: false,
    heard: true,
};

#[test]
fn the_periods_are_those_in_the_manual() {
    assert_eq!(
        [1, SILENT_TICKS, STALL_TICKS].map(|ticks| ticks * TICK_MS),
        [500, 2000, 5000]
    );
}

#[test]
fn a_slow_path_has_time_for_two_retransmissions() {
    // RoCE's timeout, InfiniBand's usual one, and the longest.
    for (ack_timeout_ms, stall_ms) in [(536, 5000), (2147, 17_500), (u32::MAX, 18_000)] {
        let mut watchdog = Watchdog::new(ack_timeout_ms);
        let ticks = (0..).find(|_| watchdog.tick(STUCK) == Health::Stalled);
        assert_eq!(ticks, Some(stall_ms / TICK_MS));
    }
}

#[test]
fn a_silent_peer_is_probed_every_fourth_tick() {
    let mut watchdog = Watchdog::default();
    for tick in 1..=20 {
        let expected = if tick % 4 == 0 {
            Health::Silent
        } else {
            Health::Fine
        };
        assert_eq!(watchdog.tick(IDLE), expected);
    }
}

#[test]
fn work_stalls_after_ten_whole_ticks_even_if_the_peer_is_heard() {
    let mut watchdog = Watchdog::default();
    assert_eq!(watchdog.tick(STUCK), Health::Fine);
    for _ in 1..10 {
        assert_eq!(watchdog.tick(STUCK), Health::Slow);
    }
    assert_eq!(watchdog.tick(STUCK), Health::Stalled);
}

fn activity() -> impl Strategy<Value = Activity> {
    use prop::bool::weighted;
    (weighted(0.93), weighted(0.07), weighted(0.2)).prop_map(|(waiting, progressed, heard)| {
        Activity {
            waiting,
            progressed,
            heard,
        }
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn each_verdict_follows_from_the_history(history in prop::collection::vec(activity(), 0..80)) {
        let mut watchdog = Watchdog::default();
        for (now, &activity) in history.iter().enumerate() {
            let past = &history[..=now];
            let is_stuck = |pair: &&[Activity]| pair[0].waiting && pair[1].waiting && !pair[1].progressed;
            let stuck = past.windows(2).rev().take_while(is_stuck).count();
            let silent = past.iter().rev().take_while(|tick| !tick.heard).count();
            match watchdog.tick(activity) {
                Health::Stalled => prop_assert!(stuck >= 10),
                Health::Slow => prop_assert!((1..10).contains(&stuck)),
                Health::Silent => prop_assert!(stuck == 0 && silent >= 4),
                Health::Fine => prop_assert!(stuck == 0 && silent != 4),
            }
        }
    }
}
