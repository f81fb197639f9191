// SPDX-License-Identifier: GPL-2.0

//! The lock-free state of a job in a softirq. It needs no kernel, so that loom can check it.

/// A run has been asked for since the last one began.
const WANTED: u32 = 1;
/// A run is on its way or under way.
pub(crate) const BUSY: u32 = 2;
pub(crate) const STOPPED: u32 = 4;

/// The steps of a job, on the word that holds its marks.
pub(crate) trait Marks {
    /// Changes the word atomically, fully ordered even if it stays the same. Returns the old value.
    fn update(&self, change: impl Fn(u32) -> u32) -> u32;

    /// Returns whether the caller has made it busy, and so must have it run.
    #[inline]
    fn request(&self) -> bool {
        let ask = |marks| match marks & STOPPED {
            0 => WANTED | BUSY,
            _ => marks,
        };
        self.update(ask) & (BUSY | STOPPED) == 0
    }

    /// Returns whether this run may call the body.
    #[inline]
    fn begin_run(&self) -> bool {
        self.update(|marks| marks & !WANTED) & STOPPED == 0
    }

    /// Returns whether it stays busy, and so must run again.
    #[inline]
    fn end_run(&self) -> bool {
        let is_wanted = |marks| marks == WANTED | BUSY;
        is_wanted(self.update(|marks| match is_wanted(marks) {
            true => marks,
            false => marks & STOPPED,
        }))
    }

    /// No run is left once it is no longer [`BUSY`].
    fn refuse_requests(&self) {
        self.update(|marks| marks | STOPPED);
    }
}
