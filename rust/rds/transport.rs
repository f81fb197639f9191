// SPDX-License-Identifier: GPL-2.0

//! What a transport provides: `struct rds_transport` as a trait.
//!
//! C header: `net/rds/rds.h`

use crate::address::Address;
use crate::message::{Message, HEADER_LEN};
use crate::mr::MrOps;
use crate::path::Path;
use kernel::prelude::*;
use kernel_ext::memory::Cursor;

/// How far a message has been sent.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    /// The bytes of payload that have been taken.
    pub sent: usize,
    /// The next one.
    pub cursor: Cursor,
}

/// The transport's part of `struct rds_info_rdma_connection`, whose names these are.
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs)]
pub struct ConnectionInfo {
    pub gids: [[u8; 16]; 2],
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub rdma_mr_max: u32,
    pub rdma_mr_size: u32,
    pub sl: u8,
    pub cache_allocs: u32,
}

/// The bytes of a received message, as its transport keeps them. It is dropped in any context.
pub trait Payload: Default + Send + Sync {
    /// How many bytes.
    fn len(&self) -> usize;

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The memory that they take.
    fn memory(&self) -> usize;

    /// The bytes, in order.
    fn pieces(&self) -> impl Iterator<Item = &[u8]>;
}

impl Payload for KVec<u8> {
    fn len(&self) -> usize {
        self.as_slice().len()
    }

    fn memory(&self) -> usize {
        self.capacity()
    }

    fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        core::iter::once(self.as_slice())
    }
}

/// An RDS transport.
///
/// `rds_send_xmit()` calls the three `xmit` methods, in a softirq or in a task that holds no
/// spinlock. They must not sleep themselves, but may call [`Path::drop_acked`]. For one path they
/// overlap neither each other nor [`conn_path_shutdown`](crate::PathOps::conn_path_shutdown).
pub trait Transport: MrOps {
    /// What it delivers without a copy.
    type Payload: Payload;

    /// Whether it can serve an address of the first network namespace. It may sleep, but must not
    /// wait for the connection manager.
    fn laddr_check(&self, address: Address) -> Result;

    /// Takes a message's header, if `position` is at 0, and some of its payload. Returns how much
    /// payload. After an error it owes [`Path::send_xmit`].
    fn xmit(path: &Path<Self>, message: &Message, position: Position) -> Result<usize>;

    /// Takes the operations of a message, all or none. It then owes
    /// [`Message::finish_operations`]. After an error it owes [`Path::send_xmit`].
    #[doc(alias = "xmit_rdma", alias = "xmit_atomic")]
    fn xmit_ops(path: &Path<Self>, message: &Message) -> Result;

    /// The core has no more to send for now.
    fn xmit_path_complete(path: &Path<Self>);

    /// The [`Incoming`](crate::Incoming) that was made with `header` is being freed. It must not
    /// sleep, nor take a lock that is held while one is dropped or delivered.
    fn inc_free(path: &Path<Self>, header: &[u8; HEADER_LEN], cost: usize);

    /// The counter at `index`: its name in parts, and its value. It must not sleep.
    #[doc(alias = "stats_info_copy")]
    fn counter(&self, index: usize) -> Option<([&'static str; 3], u64)>;

    /// Describes a path for `RDS_INFO_IB_CONNECTIONS`, without sleeping.
    fn conn_info(path: &Path<Self>) -> ConnectionInfo;
}
