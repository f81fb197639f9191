// SPDX-License-Identifier: GPL-2.0

//! The senders that hold an unsignaled LOCAL_INV, so that a task which waits for one need not ask
//! every connection of the device.

use rds::PathId;

/// Any further sender signals its LOCAL_INVs, which costs it a completion each.
const MAX_HOLDERS: usize = 16;

/// Each sender, with how many it holds. The vacant places are last, so a search ends at the first.
#[derive(Default)]
pub(super) struct InvHolders([Option<(PathId, usize)>; MAX_HOLDERS]);

impl InvHolders {
    /// The place of `sender`, or else the first that is vacant.
    fn place_of(&self, sender: PathId) -> Option<usize> {
        let is_for_sender = |place: &Option<_>| place.is_none_or(|(id, _)| id == sender);
        self.0.iter().position(is_for_sender)
    }

    /// Counts one more for `sender`. Returns `false` if there is no room for that sender.
    pub(super) fn add(&mut self, sender: PathId) -> bool {
        let index = self.place_of(sender);
        let counted = index.map(|index| self.0[index].get_or_insert((sender, 0)).1 += 1);
        counted.is_some()
    }

    pub(super) fn remove(&mut self, sender: PathId) {
        let Some(index) = self.place_of(sender) else {
            return;
        };
        match &mut self.0[index] {
            Some((_, 1)) => {
                let last = self.iter().count() - 1;
                self.0.swap(index, last);
                self.0[last] = None;
            }
            Some((_, count)) => *count -= 1,
            None => {}
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = PathId> + '_ {
        self.0.iter().map_while(|place| Some(place.as_ref()?.0))
    }
}
