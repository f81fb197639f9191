// SPDX-License-Identifier: GPL-2.0

//! The senders that hold an unsignaled LOCAL_INV, so that a task which waits for one need not ask
//! every connection of the device.

/// Any further sender signals its LOCAL_INVs, which costs it a completion each.
const MAX_HOLDERS: usize = 16;

/// Each sender, with how many it holds. The vacant places are last, so a search ends at the first.
pub struct InvHolders<S>([Option<(S, usize)>; MAX_HOLDERS]);

impl<S: Copy> Default for InvHolders<S> {
    fn default() -> Self {
        Self([None; MAX_HOLDERS])
    }
}

impl<S: Copy + Eq> InvHolders<S> {
    /// The place of `sender`, or else the first that is vacant, and the places after it.
    fn place_of(&mut self, sender: S) -> Option<&mut [Option<(S, usize)>]> {
        let is_for_sender = |place: &Option<_>| place.is_none_or(|(id, _)| id == sender);
        let index = self.0.iter().position(is_for_sender)?;
        self.0.get_mut(index..)
    }

    /// Counts one more for `sender`. Returns `false` if there is no room for that sender.
    pub fn add(&mut self, sender: S) -> bool {
        let Some([place, ..]) = self.place_of(sender) else {
            return false;
        };
        let (_, count) = place.get_or_insert((sender, 0));
        *count = count.saturating_add(1);
        true
    }

    /// Counts one fewer.
    pub fn remove(&mut self, sender: S) {
        match self.place_of(sender) {
            Some([Some((_, count @ 2..)), ..]) => *count = count.saturating_sub(1),
            Some([place, later @ ..]) => {
                let last = later.iter_mut().take_while(|place| place.is_some()).last();
                *place = last.and_then(Option::take);
            }
            _ => {}
        }
    }

    /// The senders that hold any.
    pub fn iter(&self) -> impl Iterator<Item = S> + '_ {
        self.0.iter().map_while(|place| Some(place.as_ref()?.0))
    }
}

#[cfg(test)]
mod tests;
