// SPDX-License-Identifier: GPL-2.0

//! The senders that hold an unsignaled LOCAL_INV, so that a task which waits for one need not ask
//! every connection of the device.

use rds::PathId;

/// Any further sender signals its LOCAL_INVs, which costs it a completion each.
const MAX_HOLDERS: usize = 16;

/// Each sender, with how many it holds.
#[derive(Default)]
pub(super) struct InvHolders([Option<(PathId, usize)>; MAX_HOLDERS]);

impl InvHolders {
    /// Counts one more for `sender`. Returns `false` if there is no room for that sender.
    pub(super) fn add(&mut self, sender: PathId) -> bool {
        if let Some((_, count)) = self.0.iter_mut().flatten().find(|(id, _)| *id == sender) {
            *count += 1;
            return true;
        }
        let vacant = self.0.iter_mut().find(|place| place.is_none());
        vacant.map(|place| *place = Some((sender, 1))).is_some()
    }

    pub(super) fn remove(&mut self, sender: PathId) {
        for place in &mut self.0 {
            match place {
                Some((id, 1)) if *id == sender => return *place = None,
                Some((id, count)) if *id == sender => return *count -= 1,
                _ => {}
            }
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = PathId> + '_ {
        self.0.iter().flatten().map(|&(sender, _)| sender)
    }
}
