// SPDX-License-Identifier: GPL-2.0

//! Wraps `struct rds_message`, a message that the core wants sent, with its `struct rm_rdma_op` and
//! `struct rm_atomic_op`.
//!
//! C header: `net/rds/rds.h`
//!
//! The core lends a message to `xmit`. A transport clones it for as long as a device reads its
//! pages. A message with operations also sets `RDS_MSG_MAPPED`, which makes `close()` wait, until
//! the transport calls [`Message::finish_operations`].

use crate::flags::MessageFlags;
use crate::mr::MrOps;
use crate::path::Path;
use core::mem::ManuallyDrop;
use kernel::prelude::*;
use kernel_ext::memory::{Memory, Span};

/// The length of a message's header, `struct rds_header`.
pub const HEADER_LEN: usize = size_of::<sys::rds_header>();

/// One of a message's two operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Its RDMA read or write.
    Rdma,
    /// Its atomic.
    Atomic,
}

/// How an operation ended, as its user is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum RdmaStatus {
    /// It was carried out.
    Success = sys::RDS_RDMA_SUCCESS,
    /// The peer refused it.
    RemoteError = sys::RDS_RDMA_REMOTE_ERROR,
    /// The connection was lost. It may or may not have been carried out.
    Dropped = sys::RDS_RDMA_DROPPED,
    /// This host cannot carry it out.
    OtherError = sys::RDS_RDMA_OTHER_ERROR,
}

/// An RDMA read or write, from `struct rm_rdma_op`.
pub struct RdmaOp<'a, T: MrOps> {
    /// The peer's rkey.
    pub rkey: u32,
    /// The address under that rkey.
    pub remote_addr: u64,
    /// How many bytes.
    pub len: u32,
    /// It goes to the peer.
    pub is_write: bool,
    /// The message must not overtake it.
    pub is_fenced: bool,
    /// The local ODP MR and the address in it, if the user's memory could not be pinned.
    pub odp: Option<(&'a T::Mr, u64)>,
}

/// An atomic, from `struct rm_atomic_op`.
pub struct AtomicOp {
    /// The peer's rkey.
    pub rkey: u32,
    /// The address under that rkey.
    pub remote_addr: u64,
    /// It is a compare-swap, not a fetch-add.
    pub is_swap: bool,
    /// Compare, swap and their masks; or the addend and the bits from which nothing is carried.
    pub operands: [u64; 4],
}

/// An array of `struct scatterlist` within a message. Each entry is of a page that the message holds.
#[derive(Clone, Copy)]
struct SgList {
    entries: *mut sys::scatterlist,
    count: c_uint,
}

impl SgList {
    /// # Safety
    ///
    /// The message is alive.
    #[inline]
    unsafe fn span(self, index: usize) -> Option<Span> {
        if index >= self.count as usize {
            return None;
        }
        // SAFETY: `index` is within the array, whose message is alive by our own requirement.
        let entry = unsafe { self.entries.add(index) };
        Some(Span {
            // SAFETY: `entry` is an entry of that array, and so has a page.
            address: unsafe { sys::ulp_rds_sg_virt(entry) } as usize,
            // SAFETY: `entry` is an entry of that array, and its length does not change.
            len: unsafe { (*entry).length } as usize,
        })
    }
}

/// A message. As [`Memory`] it is its payload.
///
/// It may be dropped in any context. If it has operations and a task drops the last reference, the
/// core's workqueue frees it. After its [`Registration`](crate::Registration) has gone, it leaks.
///
/// # Invariants
///
/// It owns a reference to `raw`, a message that the core has finished making.
pub struct Message {
    raw: *mut sys::rds_message,
}

// SAFETY: Any thread may put a `struct rds_message`.
unsafe impl Send for Message {}
// SAFETY: What the methods change in `*raw` is atomic or under `m_rs_lock`.
unsafe impl Sync for Message {}

impl Clone for Message {
    #[inline]
    fn clone(&self) -> Self {
        // SAFETY: `self.raw` is alive (type invariant).
        unsafe { sys::rds_message_addref(self.raw) };
        // INVARIANT: We have just taken the reference.
        Self { raw: self.raw }
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: We own a reference to `self.raw` (type invariant). The shim does not sleep.
        unsafe { sys::ulp_rds_put_message(self.raw) };
    }
}

// SAFETY: `self.payload()` does not change, and the message holds its pages, which the core has filled,
// until its last reference goes.
unsafe impl Memory for Message {
    #[inline]
    fn span(&self, index: usize) -> Option<Span> {
        // SAFETY: The list is of `self.raw`, which is alive (type invariant).
        unsafe { self.payload().span(index) }
    }

    fn is_writable(&self) -> bool {
        false
    }
}

impl Message {
    /// The memory that one takes with no payload.
    pub const OVERHEAD: usize = size_of::<sys::rds_message>().next_power_of_two();

    /// # Safety
    ///
    /// The core is sending `raw`, and the result is only borrowed meanwhile.
    #[inline]
    pub(crate) unsafe fn borrow(raw: *mut sys::rds_message) -> ManuallyDrop<Self> {
        // INVARIANT: The reference is that of `cp_xmit_rm`, and the result is never dropped.
        ManuallyDrop::new(Self { raw })
    }

    #[inline]
    fn payload(&self) -> SgList {
        // SAFETY: `self.raw` is alive and finished (type invariant), so these fields do not change.
        unsafe {
            SgList {
                entries: (*self.raw).__bindgen_anon_1.data.op_sg,
                count: (*self.raw).__bindgen_anon_1.data.op_nents,
            }
        }
    }

    /// Its header as the core made it, without the flags that [`MessageFlags`] gives.
    #[inline]
    pub fn header(&self) -> [u8; HEADER_LEN] {
        // SAFETY: `self.raw` is alive (type invariant). Its header has no padding, and does not
        // change once it is queued.
        unsafe { *(&raw const (*self.raw).m_inc.i_hdr).cast() }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        // SAFETY: `self.raw` is alive (type invariant), and `h_len` does not change.
        u32::from_be(unsafe { (*self.raw).m_inc.i_hdr.h_len }) as usize
    }

    #[inline]
    pub(crate) fn is_congestion_map(&self) -> bool {
        // SAFETY: `self.raw` is alive (type invariant), and its header does not change once it is
        // queued.
        let flags = unsafe { (*self.raw).m_inc.i_hdr.h_flags };
        u32::from(flags) & sys::RDS_FLAG_CONG_BITMAP != 0
    }

    /// The bytes of payload before the span at `index`.
    #[inline]
    pub(crate) fn len_before(&self, index: usize) -> usize {
        let SgList { entries, count } = self.payload();
        // SAFETY: `index` is below `count`, and `entries` is of `self.raw`, which is alive.
        let len = |index| unsafe { (*entries.add(index)).length as usize };
        (0..index.min(count as usize))
            .map(len)
            .fold(0, usize::wrapping_add)
    }

    /// What it carries and needs.
    #[inline]
    pub fn flags(&self) -> MessageFlags {
        // SAFETY: `self.raw` is alive (type invariant).
        unsafe { MessageFlags::of(self.raw) }
    }

    /// The cookie that it offers its receiver, or 0.
    #[inline]
    pub fn cookie(&self) -> u64 {
        // SAFETY: `self.raw` is alive (type invariant), and `m_rdma_cookie` does not change.
        unsafe { (*self.raw).m_rdma_cookie }
    }

    /// Whether its socket's send buffer is half full.
    pub fn socket_is_filling(&self) -> bool {
        // SAFETY: `self.raw` is alive (type invariant).
        unsafe { sys::ulp_rds_socket_is_filling(self.raw) }
    }

    fn operation(&self, operation: Operation) -> Option<sys::ulp_rds_op> {
        let is_present = match operation {
            Operation::Rdma => self.flags().has_rdma(),
            Operation::Atomic => self.flags().has_atomic(),
        };
        let is_atomic = operation == Operation::Atomic;
        // SAFETY: `self.raw` is alive (type invariant), and has that operation.
        is_present.then(|| unsafe { sys::ulp_rds_operation(self.raw, is_atomic) })
    }

    /// Its read or write. `_path` is one of the transport that is sending it.
    pub fn rdma_op<'a, T: MrOps>(&'a self, _path: &Path<T>) -> Option<RdmaOp<'a, T>> {
        let op = self.operation(Operation::Rdma)?;
        // SAFETY: `odp_mr` is null, or a result of `get_mr` that the message holds. That
        // starts with the `Mr` of the registered transport, which `_path` proves to be `T`.
        let odp_mr = unsafe { op.odp_mr.cast::<T::Mr>().as_ref() };
        Some(RdmaOp {
            rkey: op.rkey,
            remote_addr: op.remote_addr,
            len: op.len,
            is_write: op.is_write,
            is_fenced: op.is_fenced,
            odp: odp_mr.map(|mr| (mr, op.odp_addr)),
        })
    }

    /// Its atomic.
    pub fn atomic_op(&self) -> Option<AtomicOp> {
        let op = self.operation(Operation::Atomic)?;
        Some(AtomicOp {
            rkey: op.rkey,
            remote_addr: op.remote_addr,
            is_swap: op.is_swap,
            operands: op.operands,
        })
    }

    /// The user's pages for an operation.
    pub fn pages(&self, operation: Operation) -> Option<OpPages> {
        let op = self.operation(operation)?;
        // INVARIANT: The list is that operation's, which the core pins for writing unless it is a
        // write.
        Some(OpPages {
            _message: self.clone(),
            list: SgList {
                entries: op.pages,
                count: op.count,
            },
            is_writable: !op.is_write,
        })
    }

    /// Tells the user how an operation ended. Only the first report of each counts.
    #[doc(alias = "rds_rdma_send_complete", alias = "rds_atomic_send_complete")]
    pub fn report(&self, operation: Operation, status: RdmaStatus) {
        let is_atomic = operation == Operation::Atomic;
        let has_failed = status != RdmaStatus::Success;
        // SAFETY: `self.raw` is alive (type invariant).
        unsafe { sys::ulp_rds_prepare_report(self.raw, is_atomic, has_failed) };
        let complete = match operation {
            Operation::Rdma => sys::rds_rdma_send_complete,
            Operation::Atomic => sys::rds_atomic_send_complete,
        };
        // SAFETY: `self.raw` is alive (type invariant). Both functions check that it has the
        // operation and is still on a socket.
        unsafe { complete(self.raw, status as c_int) };
    }

    /// Reports its operations, and lets its socket close. [`Path::drop_acked`] can then free it.
    #[doc(alias = "rds_message_unmapped")]
    pub fn finish_operations(&self, status: RdmaStatus) {
        let flags = self.flags();
        if flags.has_rdma() {
            self.report(Operation::Rdma, status);
        }
        if flags.has_atomic() {
            self.report(Operation::Atomic, status);
        }
        // The core leaves this bit to the transport. Here it means that all is reported.
        self.unmap_with(sys::RDS_MSG_HAS_ACK_SEQ);
    }

    /// As [`Message::finish_operations`] with success, but a read or write that has a message is
    /// left to the core. That reports success at the ack, or a drop on the next connection.
    pub fn finish_operations_at_ack(&self) {
        let flags = self.flags();
        if !flags.has_rdma() || flags.is_headerless() {
            return self.finish_operations(RdmaStatus::Success);
        }
        if flags.has_atomic() {
            self.report(Operation::Atomic, RdmaStatus::Success);
        }
        self.unmap_with(sys::ULP_RDS_MSG_AWAITS_ACK);
    }

    fn unmap_with(&self, flag: u32) {
        // SAFETY: `self.raw` is alive (type invariant), and `m_flags` is used by bit operations.
        unsafe { sys::ulp_rds_set_bit(flag, &raw mut (*self.raw).m_flags) };
        // SAFETY: `self.raw` is alive (type invariant).
        unsafe { sys::rds_message_unmapped(self.raw) };
    }
}

/// The pinned pages of a message's operation.
///
/// # Invariants
///
/// `list` is the `op_sg` of an operation of `_message`, and is pinned for writing if `is_writable`.
pub struct OpPages {
    _message: Message,
    list: SgList,
    is_writable: bool,
}

// SAFETY: `list` points into `_message`, which is `Send`.
unsafe impl Send for OpPages {}

// SAFETY: `_message` keeps the pages of `list` pinned (type invariant). They are a user's, who may
// change them at any time, so nothing makes a reference to them.
unsafe impl Memory for OpPages {
    #[inline]
    fn span(&self, index: usize) -> Option<Span> {
        // SAFETY: `self.list` is of `self._message` (type invariant), which is alive.
        unsafe { self.list.span(index) }
    }

    fn is_writable(&self) -> bool {
        self.is_writable
    }

    fn owns_pages(&self, _: usize) -> bool {
        true
    }
}
