// SPDX-License-Identifier: GPL-2.0

//! A transport that is never registered, and connections that the core does not know, for KUnit.

use crate::address::Address;
use crate::message::{Message, HEADER_LEN};
use crate::mr::{FreedBy, Mr, MrMemory, MrOps};
use crate::path::{Path, PathData, PathOps};
use crate::rkey::{Rkey, RkeySet};
use crate::transport::{ConnectionInfo, Position, Transport};
use core::mem::ManuallyDrop;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::types::Opaque;
use kernel_ext::owner::Owner;

/// Its part of a connection is the sum of the costs that `inc_free` has been given.
pub(crate) struct Unregistered;

/// A zeroed `struct rds_connection`.
pub(crate) struct FakeConn(Pin<KBox<Opaque<sys::rds_connection>>>);

impl FakeConn {
    pub(crate) fn new() -> Result<Self> {
        KBox::pin_init(pin_init::init_zeroed(), GFP_KERNEL).map(Self)
    }

    /// # Safety
    ///
    /// The results are dropped before `self`, and the path is used only while its owner lives.
    /// Nothing that calls the core is done with them.
    pub(crate) unsafe fn path(&self) -> Result<(Data, ManuallyDrop<Path<Unregistered>>)> {
        // SAFETY: By our own requirement, `self.0` outlives `data` and the core never sees it.
        let data = unsafe { PathData::new(self.0.get(), &Unregistered) }?;
        // SAFETY: `data` is of `Unregistered`, and by our own requirement outlives each use.
        let path = unsafe { Path::from_data(data.transport_data()) };
        Ok((data, path))
    }
}

type Data = Owner<PathData<Unregistered>>;

impl PathOps for Unregistered {
    type Connection = Atomic<usize>;

    fn conn_alloc() -> impl PinInit<Atomic<usize>> {
        Atomic::new(0)
    }

    fn conn_path_connect(_: &Path<Self>) {}

    fn conn_path_shutdown(_: &Path<Self>) {}

    fn recv_path(_: &Path<Self>) -> Result {
        Ok(())
    }

    fn work(_: &Path<Self>) {}
}

impl Mr for Unregistered {
    fn sync_mr(&self, _: bool) {}

    fn free_mr(&self, _: FreedBy) {}

    fn finish_free_mr(&self, _: bool) {}
}

impl MrOps for Unregistered {
    type Mr = Self;

    fn get_mr(
        &self,
        _: Address,
        _: Option<&Path<Self>>,
        _: MrMemory,
        _: &RkeySet,
    ) -> Result<(Self, Rkey)> {
        Err(ENODEV)
    }

    fn flush_mrs(&self) {}
}

impl Transport for Unregistered {
    type Payload = KVec<u8>;

    fn laddr_check(&self, _: Address) -> Result {
        Err(ENODEV)
    }

    fn xmit(_: &Path<Self>, _: &Message, _: Position) -> Result<usize> {
        Err(ENODEV)
    }

    fn xmit_ops(_: &Path<Self>, _: &Message) -> Result {
        Err(ENODEV)
    }

    fn xmit_path_complete(_: &Path<Self>) {}

    fn inc_free(path: &Path<Self>, _: &[u8; HEADER_LEN], cost: usize) {
        path.add(cost, Relaxed);
    }

    fn counter(&self, _: usize) -> Option<([&'static str; 3], u64)> {
        None
    }

    fn conn_info(_: &Path<Self>) -> ConnectionInfo {
        ConnectionInfo::default()
    }
}
