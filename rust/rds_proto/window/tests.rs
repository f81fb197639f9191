// SPDX-License-Identifier: GPL-2.0

use crate::testing::{credits, seeded};
use crate::window::{Window, BUSY_BUFFERS, IDLE_BUFFERS};
use crate::MIN_RING;
use proptest::prelude::*;

fn busy() -> Window {
    let mut window = Window::new(1024, Some(IDLE_BUFFERS));
    let mut sent = 0;
    for (frames, target) in [(3, 6), (6, 12), (96, 24), (384, 48), (3072, 96)] {
        window.received(frames - sent - 1, true);
        assert!(window.target() < target);
        window.received(1, true);
        assert_eq!(window.target(), target);
        sent = frames;
    }
    window.received(1 << 20, true);
    assert_eq!((window.tick(128), window.target()), (0, 96));
    window
}

#[test]
fn a_tick_without_data_asks_for_the_whole_surplus() {
    let mut window = busy();
    window.received(0, true);
    assert_eq!((window.tick(128), window.target()), (125, 3));
    assert_eq!([4, 3, 2].map(|posted| window.tick(posted)), [1, 0, 0]);
}

#[test]
fn a_light_load_halves_it_without_fillers() {
    let mut window = busy();
    for target in [48, 24, 12, 6, 3, 3] {
        window.received(1, false);
        assert_eq!((window.tick(128), window.target()), (0, target));
    }
}

#[test]
fn neither_a_trickle_nor_a_peer_with_credits_grows_it() {
    let mut window = Window::new(1024, Some(IDLE_BUFFERS));
    for _ in 0..10 {
        window.received(IDLE_BUFFERS - 1, true);
        window.tick(IDLE_BUFFERS);
    }
    window.received(1000, false);
    assert_eq!(window.target(), IDLE_BUFFERS);
}

#[test]
fn a_few_windowfuls_grow_it_only_a_little() {
    let mut window = Window::new(1024, Some(IDLE_BUFFERS));
    (0..30).for_each(|_| window.received(3, true));
    assert_eq!(window.target(), 12);
}

#[test]
fn a_peer_at_its_last_credit_never_waits_for_a_deferred_refill() {
    for ring in IDLE_BUFFERS..300 {
        let window = Window::new(ring, None);
        for missing in 0..ring {
            let ungranted = ring - 1 - missing;
            assert!(
                window.refill_is_due(missing, false) || ungranted >= 2,
                "{missing} of {ring}"
            );
        }
        assert!(window.refill_is_due(1, true));
        assert_eq!(window.refill_is_due(1, false), ring == IDLE_BUFFERS);
    }
}

#[test]
fn the_batch_that_doubles_it_is_refilled_if_it_leaves_the_peer_blocked() {
    for (earlier_frames, target) in [(2, 3), (5, 6), (95, 12), (383, 24)] {
        for posted in 0..=2 {
            let mut window = Window::new(1024, Some(IDLE_BUFFERS));
            (0..earlier_frames).for_each(|_| window.received(1, true));
            assert_eq!(window.target(), target);
            let balance = credits(Some(6), Some(posted.min(1)));
            balance.posted(posted.saturating_sub(1));
            assert!(balance.balance().blocks_peer(posted.into()));
            assert!(window.after_batch(1, posted.into(), balance.balance(), false));
            assert_eq!(window.target(), 2 * target);
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn stays_within_its_bounds(
        ring in prop_oneof![MIN_RING..10, MIN_RING..2000],
        elastic: bool,
        batches in prop::collection::vec(prop::option::of((0..300usize, any::<bool>())), 0..60),
    ) {
        let bounds = match elastic {
            true => ring.min(IDLE_BUFFERS)..=ring.min(BUSY_BUFFERS),
            false => ring..=ring,
        };
        let mut window = Window::new(ring, elastic.then_some(IDLE_BUFFERS));
        for batch in batches {
            let posted = window.target();
            if let Some((frames, short)) = batch {
                window.received(frames, short);
            } else {
                let fillers = usize::from(window.tick(posted));
                prop_assert!(posted - fillers >= window.target());
            }
            prop_assert!(bounds.contains(&window.target()));
        }
    }
}
