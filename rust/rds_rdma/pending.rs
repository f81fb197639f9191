// SPDX-License-Identifier: GPL-2.0

//! Work on a connection that an event has started and that has not finished.
//!
//! A tick that finds something to do looks here first. It counts a rescue only if no event is about
//! to do the same. The tick and the workers that clear these flags share the connection's ordered
//! workqueue, so it never sees one of them halfway.

use kernel::sync::atomic::AtomicFlag;

pub(crate) struct Pending {
    /// The receive poller is running, and may have changed the credits without telling the sender.
    pub(crate) poll: AtomicFlag,
    /// The refill worker is queued.
    pub(crate) refill: AtomicFlag,
    /// [`attend`](crate::sender::attend) is to look again at what can be sent.
    pub(crate) resume: AtomicFlag,
    /// It is to call `rds_send_xmit()`, which was busy.
    pub(crate) restart: AtomicFlag,
}

impl Pending {
    pub(crate) const fn new() -> Self {
        Self {
            poll: AtomicFlag::new(false),
            refill: AtomicFlag::new(false),
            resume: AtomicFlag::new(false),
            restart: AtomicFlag::new(false),
        }
    }
}
