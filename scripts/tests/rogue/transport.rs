// SPDX-License-Identifier: GPL-2.0

//! An RDS transport that keeps a message until it is unloaded, and then drops it under a lock. It
//! also wants one key for all its regions.

#![forbid(unsafe_code)]

use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::{lock::BhLock, new_bh_lock};
use rds::{Address, ConnectionInfo, Key, Keys, Lendable, Message, Outcome, Path, Position};
use rds::{Region, Registration, Transport, HEADER_LEN};

module! {
    type: Module,
    name: "rogue_transport",
    description: "Misuses the safe RDS layer",
    license: "GPL",
}

kernel_ext::sysfs_param! {
    Module, "rogue_transport",
    static LATE: bool = ("late", 0, "Keep the message longer than the registration");
}

type Shelf = Arc<BhLock<Option<Message>>>;

/// Empties a shelf when it is dropped.
struct Sweeper(Shelf);

impl Drop for Sweeper {
    fn drop(&mut self) {
        *self.0.lock() = None;
    }
}

struct Module {
    _transport: Registration<Rogue>,
    _late: Option<Sweeper>,
}

impl kernel::Module for Module {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let shelf: Shelf = Arc::pin_init(new_bh_lock!(None, c"rogue"), GFP_KERNEL)?;
        let (with_transport, late) = match LATE.get() {
            true => (None, Some(Sweeper(shelf.clone()))),
            false => (Some(Sweeper(shelf.clone())), None),
        };
        let rogue = Rogue {
            shelf,
            _with_transport: with_transport,
        };
        Ok(Self {
            _transport: Registration::new(module, rogue)?,
            _late: late,
        })
    }
}

struct Rogue {
    shelf: Shelf,
    _with_transport: Option<Sweeper>,
}

struct NoRegion;

impl Region for NoRegion {
    fn sync(&self, _: bool) {}

    fn free(self, _: bool) {}
}

impl Transport for Rogue {
    type Connection = ();
    type Region = NoRegion;

    fn serves(&self, _: Address) -> Result {
        Ok(())
    }

    fn new_connection() -> impl PinInit<()> {}

    fn connect(path: &Path<Self>) {
        path.set_up();
    }

    fn send_operations(path: &Path<Self>, message: &Message) -> Result {
        *path.transport().shelf.lock() = Some(message.clone());
        message.finish_operations(Outcome::Success);
        Ok(())
    }

    /// Claims to take it all: the core's congestion map comes first, and would hold up the rest.
    fn send(_: &Path<Self>, _: &Message, _: Position) -> Result<usize> {
        Ok(usize::MAX)
    }

    fn shut_down(_: &Path<Self>) {}

    fn attend(_: &Path<Self>) {}

    fn refill(_: &Path<Self>) -> Result {
        Ok(())
    }

    fn sent_all(_: &Path<Self>) {}

    fn consumed(_: &Path<Self>, _: &[u8; HEADER_LEN], _: usize) {}

    fn register(
        &self,
        _: Address,
        _: Option<&Path<Self>>,
        _: Lendable,
        keys: &Keys,
    ) -> Result<(NoRegion, Key)> {
        Ok((NoRegion, keys.claim(7)?.ok_or(EEXIST)?))
    }

    fn flush_regions(&self) {}

    fn counter(&self, _: usize) -> Option<([&'static str; 3], u64)> {
        None
    }

    fn describe(_: &Path<Self>) -> ConnectionInfo {
        ConnectionInfo::default()
    }
}
