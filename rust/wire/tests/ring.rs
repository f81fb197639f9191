// SPDX-License-Identifier: GPL-2.0

use crate::support::seeded;
use proptest::prelude::*;
use std::collections::VecDeque;
use wire::ring::Ring;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn behaves_as_a_queue_of_slots(capacity in prop_oneof![0..9usize, 255..258usize], seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut ring = Ring::new(capacity);
        let mut used = VecDeque::new();
        let mut free: VecDeque<_> = (0..capacity).collect();
        for _ in 0..40 {
            for _ in 0..rng.usize(..capacity + 2) {
                prop_assert_eq!(ring.next_free(), free.front().copied());
                prop_assert_eq!(ring.push(), free.front().copied());
                used.extend(free.pop_front());
            }
            for _ in 0..rng.usize(..capacity + 2) {
                prop_assert_eq!(ring.pop(), used.front().copied());
                free.extend(used.pop_front());
            }
            prop_assert_eq!((ring.capacity(), ring.used(), ring.free()), (capacity, used.len(), free.len()));
            for n in [0, rng.usize(..=capacity), used.len(), capacity, usize::MAX] {
                prop_assert_eq!(ring.slot(n), used.get(n).copied());
                prop_assert_eq!(ring.position(n), used.iter().position(|&slot| slot == n));
            }
        }
    }
}
