// SPDX-License-Identifier: GPL-2.0

use super::*;

struct Fixed {
    room: usize,
    unread: usize,
}

impl Budget for Fixed {
    fn limit(&self) -> usize {
        usize::MAX
    }

    fn has_room_for(&self, bytes: usize) -> bool {
        bytes <= self.room
    }

    fn room(&self) -> usize {
        self.room
    }

    fn unread(&self) -> usize {
        self.unread
    }

    fn charge(&self, _: isize) {}

    fn wait_for_memory(&self) {}

    fn wakeup_is_pending(&self) -> bool {
        false
    }
}

const COST: BufferCost = BufferCost {
    posted: 100,
    growth: 900,
};

#[test]
fn posted_buffers_keep_the_room_that_their_messages_may_need() {
    let allowed = |room| affordable(&Fixed { room, unread: 0 }, 10, 20, COST);
    assert_eq!([29_000, 28_999, 10_000, 9_999].map(allowed), [20, 19, 1, 0]);
}

#[test]
fn at_the_cap_only_a_connection_whose_readers_keep_up_gets_buffers() {
    let allowed = |unread| affordable(&Fixed { room: 0, unread }, 2, 20, COST);
    assert_eq!(allowed(MAX_MESSAGE - 1), IDLE_BUFFERS - 2);
    assert_eq!(allowed(MAX_MESSAGE), 0);
}
