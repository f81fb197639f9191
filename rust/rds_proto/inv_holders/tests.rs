// SPDX-License-Identifier: GPL-2.0

use super::*;
use crate::testing::seeded;
use proptest::collection::vec;
use proptest::prelude::*;
use std::collections::BTreeSet;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn it_names_each_holder_once(steps in vec((0..MAX_HOLDERS + 4, any::<bool>()), 0..400)) {
        let mut holders = InvHolders::default();
        let mut held = Vec::new();
        for (sender, adds) in steps {
            if adds {
                let senders = BTreeSet::from_iter(held.iter().chain([&sender]));
                let has_room = senders.len() <= MAX_HOLDERS;
                prop_assert_eq!(holders.add(sender), has_room);
                held.extend(has_room.then_some(sender));
            } else {
                holders.remove(sender);
                if let Some(index) = held.iter().position(|&other| other == sender) {
                    held.remove(index);
                }
            }
            let mut named = Vec::from_iter(holders.iter());
            named.sort();
            prop_assert_eq!(named, Vec::from_iter(BTreeSet::from_iter(held.iter().copied())));
        }
    }
}
