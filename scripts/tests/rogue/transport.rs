// SPDX-License-Identifier: GPL-2.0

//! An RDS transport that keeps a message until it is unloaded, and then drops it under a lock. It
//! also wants one rkey for all its MRs.

#![forbid(unsafe_code)]

use kernel::prelude::*;
use kernel::sync::Arc;
use kernel_ext::{lock::BhLock, new_bh_lock};
use rds::{Address, ConnectionInfo, FreedBy, Message, Mr, MrMemory, MrOps, Path, PathOps};
use rds::{Position, RdmaStatus, Registration, Rkey, RkeySet, Transport, HEADER_LEN};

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
        let is_late = LATE.get();
        let with_transport = (!is_late).then(|| Sweeper(shelf.clone()));
        let late = is_late.then(|| Sweeper(shelf.clone()));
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

struct NoMr;

impl Mr for NoMr {
    fn sync_mr(&self, _: bool) {}

    fn free_mr(&self, _: FreedBy) {}

    fn finish_free_mr(&self, _: bool) {}
}

impl PathOps for Rogue {
    type Connection = ();

    fn conn_alloc() -> impl PinInit<()> {}

    fn conn_path_connect(path: &Path<Self>) {
        path.connect_complete();
    }

    fn conn_path_shutdown(_: &Path<Self>) {}

    fn recv_path(_: &Path<Self>) -> Result {
        Ok(())
    }

    fn work(_: &Path<Self>) {}
}

impl MrOps for Rogue {
    type Mr = NoMr;

    fn get_mr(
        &self,
        _: Address,
        _: Option<&Path<Self>>,
        _: MrMemory,
        rkeys: &RkeySet,
    ) -> Result<(NoMr, Rkey)> {
        Ok((NoMr, rkeys.claim(7)?.ok_or(EEXIST)?))
    }

    fn flush_mrs(&self) {}
}

impl Transport for Rogue {
    type Payload = KVec<u8>;

    fn laddr_check(&self, _: Address) -> Result {
        Ok(())
    }

    /// Claims to take it all: the core's congestion map comes first, and would hold up the rest.
    fn xmit(_: &Path<Self>, _: &Message, _: Position) -> Result<usize> {
        Ok(usize::MAX)
    }

    fn xmit_ops(path: &Path<Self>, message: &Message) -> Result {
        *path.transport().shelf.lock() = Some(message.clone());
        message.finish_operations(RdmaStatus::Success);
        Ok(())
    }

    fn xmit_path_complete(_: &Path<Self>) {}

    fn inc_free(_: &Path<Self>, _: &[u8; HEADER_LEN], _: usize) {}

    fn counter(&self, _: usize) -> Option<([&'static str; 3], u64)> {
        None
    }

    fn conn_info(_: &Path<Self>) -> ConnectionInfo {
        ConnectionInfo::default()
    }
}
