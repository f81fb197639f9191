// SPDX-License-Identifier: GPL-2.0

//! Messages that the core wants sent, and their RDMA operations.

use crate::{Path, Transport, HEADER_LEN};
use core::mem::ManuallyDrop;
use kernel::prelude::*;
use kernel_ext::memory::{Memory, Span};

/// What a message carries and needs.
#[derive(Clone, Copy)]
pub struct Traits(c_uint);

impl Traits {
    /// It has a read or a write.
    #[inline]
    pub fn has_transfer(self) -> bool {
        self.0 & sys::ULP_RDS_TRANSFER != 0
    }

    /// It has an atomic.
    #[inline]
    pub fn has_atomic(self) -> bool {
        self.0 & sys::ULP_RDS_ATOMIC != 0
    }

    /// It has either.
    #[inline]
    pub fn has_operations(self) -> bool {
        self.has_transfer() || self.has_atomic()
    }

    /// It is only silent operations: [`Transport::send`] does not follow, and no ack comes.
    pub fn is_headerless(self) -> bool {
        self.0 & sys::ULP_RDS_HEADERLESS != 0
    }

    /// It offers a region that its user will free, which cannot happen while the message lives.
    #[inline]
    pub fn holds_lasting_region(self) -> bool {
        self.0 & sys::ULP_RDS_LASTING_REGION != 0
    }

    /// The core wants it acknowledged soon.
    #[inline]
    pub fn wants_ack(self) -> bool {
        self.0 & sys::ULP_RDS_ACK_REQUIRED != 0
    }

    /// Some of it may have been sent on an earlier connection.
    #[inline]
    pub fn is_retransmitted(self) -> bool {
        self.0 & sys::ULP_RDS_RETRANSMITTED != 0
    }
}

/// One of a message's two operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Its read or write.
    Transfer,
    /// Its atomic.
    Atomic,
}

/// How an operation ended, as its user is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Outcome {
    /// It was carried out.
    Success = sys::RDS_RDMA_SUCCESS,
    /// The peer refused it.
    RemoteError = sys::RDS_RDMA_REMOTE_ERROR,
    /// The connection was lost. It may or may not have been carried out.
    Dropped = sys::RDS_RDMA_DROPPED,
    /// This host cannot carry it out.
    OtherError = sys::RDS_RDMA_OTHER_ERROR,
}

/// A read or a write.
pub struct TransferRequest<'a, T: Transport> {
    /// The peer's key.
    pub key: u32,
    /// The address under that key.
    pub address: u64,
    /// How many bytes.
    pub len: u32,
    /// It goes to the peer.
    pub is_write: bool,
    /// The message must not overtake it.
    pub is_fenced: bool,
    /// The local region and the address in it, if the user's memory could not be pinned.
    pub on_demand: Option<(&'a T::Region, u64)>,
}

/// An atomic.
pub struct AtomicRequest {
    /// The peer's key.
    pub key: u32,
    /// The address under that key.
    pub address: u64,
    /// It is a compare-swap, not a fetch-add.
    pub is_swap: bool,
    /// Compare, swap and their masks; or the addend and the bits from which nothing is carried.
    pub operands: [u64; 4],
}

/// Entries of a message's scatter list.
#[derive(Clone, Copy)]
struct List(*mut sys::scatterlist, c_uint);

impl List {
    /// # Safety
    ///
    /// The message is alive.
    #[inline]
    unsafe fn span(self, index: usize) -> Option<Span> {
        // SAFETY: The entries are an array within the message, each of a page that it holds.
        (index < self.1 as usize).then(|| unsafe {
            let entry = self.0.add(index);
            Span {
                address: sys::ulp_sg_virt(entry) as usize,
                len: (*entry).length as usize,
            }
        })
    }
}

/// A message. As [`Memory`] it is its payload.
///
/// One with operations leaks if it outlives its [`Registration`](crate::Registration) and is then
/// dropped under a spinlock.
///
/// # Invariants
///
/// It counts a reference to a message that the core has finished making, whose payload is `list`.
pub struct Message {
    raw: *mut sys::rds_message,
    list: List,
}

// SAFETY: Any thread may put a message, and the core locks what changes in one.
unsafe impl Send for Message {}
// SAFETY: As for `Send`.
unsafe impl Sync for Message {}

impl Clone for Message {
    #[inline]
    fn clone(&self) -> Self {
        // SAFETY: By the invariant it is alive.
        unsafe { sys::rds_message_addref(self.raw) };
        Self {
            raw: self.raw,
            list: self.list,
        }
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: By the invariant we count a reference. This is safe in any context.
        unsafe { sys::ulp_rds_put_message(self.raw) };
    }
}

// SAFETY: The message holds its pages, which the core filled, until its last reference goes.
unsafe impl Memory for Message {
    #[inline]
    fn span(&self, index: usize) -> Option<Span> {
        // SAFETY: By the invariant it is alive.
        unsafe { self.list.span(index) }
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
        let mut count = 0;
        // SAFETY: It is alive.
        let entries = unsafe { sys::ulp_rds_payload(raw, &mut count) };
        ManuallyDrop::new(Self {
            raw,
            list: List(entries, count),
        })
    }

    /// Its header as the core made it, without the flags that [`Traits`] gives.
    #[inline]
    pub fn header(&self) -> [u8; HEADER_LEN] {
        // SAFETY: It is alive, and nobody changes the header of a queued message.
        unsafe {
            (&raw const (*self.raw).m_inc.i_hdr)
                .cast::<[u8; HEADER_LEN]>()
                .read()
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        // SAFETY: As in `header`.
        u32::from_be(unsafe { (*self.raw).m_inc.i_hdr.h_len }) as usize
    }

    /// The bytes of payload before the span at `index`.
    #[inline]
    pub(crate) fn len_before(&self, index: usize) -> usize {
        // SAFETY: It is alive, and these are entries of its list.
        let len = |index| unsafe { (*self.list.0.add(index)).length as usize };
        (0..index.min(self.list.1 as usize))
            .map(len)
            .fold(0, usize::wrapping_add)
    }

    /// What it carries and needs.
    #[inline]
    pub fn traits(&self) -> Traits {
        // SAFETY: It is alive.
        Traits(unsafe { sys::ulp_rds_traits(self.raw) })
    }

    /// The cookie that it offers its receiver, or 0.
    #[inline]
    pub fn cookie(&self) -> u64 {
        // SAFETY: It is alive, and this does not change.
        unsafe { (*self.raw).m_rdma_cookie }
    }

    /// Whether its socket's send buffer is half full.
    pub fn socket_is_filling(&self) -> bool {
        // SAFETY: It is alive.
        unsafe { sys::ulp_rds_socket_is_filling(self.raw) }
    }

    fn request(&self, operation: Operation) -> Option<sys::ulp_rds_request> {
        let atomic = operation == Operation::Atomic;
        let present = if atomic {
            self.traits().has_atomic()
        } else {
            self.traits().has_transfer()
        };
        // SAFETY: It is alive, and has that operation.
        present.then(|| unsafe { sys::ulp_rds_operation(self.raw, atomic) })
    }

    /// Its read or write. `_path` is one of the transport that is sending it.
    pub fn transfer<'a, T: Transport>(&'a self, _path: &Path<T>) -> Option<TransferRequest<'a, T>> {
        let request = self.request(Operation::Transfer)?;
        // SAFETY: It is null, or a region that the message holds. That is of the transport of the
        // message, and a path proves that `T` is the only one registered.
        let region = unsafe { request.on_demand_region.cast::<T::Region>().as_ref() };
        Some(TransferRequest {
            key: request.key,
            address: request.address,
            len: request.len,
            is_write: request.is_write,
            is_fenced: request.is_fenced,
            on_demand: region.map(|region| (region, request.on_demand_address)),
        })
    }

    /// Its atomic.
    pub fn atomic(&self) -> Option<AtomicRequest> {
        let request = self.request(Operation::Atomic)?;
        Some(AtomicRequest {
            key: request.key,
            address: request.address,
            is_swap: request.is_swap,
            operands: request.operands,
        })
    }

    /// The user's pages for an operation.
    pub fn pages(&self, operation: Operation) -> Option<Pages> {
        let request = self.request(operation)?;
        Some(Pages {
            _message: self.clone(),
            list: List(request.pages, request.count),
            writable: !request.is_write,
        })
    }

    /// Tells the user how an operation ended. Only the first report of each counts.
    pub fn report(&self, operation: Operation, outcome: Outcome) {
        let atomic = operation == Operation::Atomic;
        // SAFETY: It is alive. The core checks that it has the operation and still has a socket.
        unsafe {
            sys::ulp_rds_prepare_report(self.raw, atomic, outcome != Outcome::Success);
            match atomic {
                true => sys::rds_atomic_send_complete(self.raw, outcome as c_int),
                false => sys::rds_rdma_send_complete(self.raw, outcome as c_int),
            }
        }
    }

    /// Reports its operations, and lets its socket close. [`Path::acknowledge`] can then
    /// complete it.
    pub fn finish_operations(&self, outcome: Outcome) {
        let traits = self.traits();
        if traits.has_transfer() {
            self.report(Operation::Transfer, outcome);
        }
        if traits.has_atomic() {
            self.report(Operation::Atomic, outcome);
        }
        // SAFETY: It is alive, and the bit is the transport's.
        unsafe {
            sys::ulp_rds_set_bit(sys::RDS_MSG_HAS_ACK_SEQ, &raw mut (*self.raw).m_flags);
            sys::rds_message_unmapped(self.raw);
        }
    }
}

/// The core would report success for any operation whose message is acknowledged.
///
/// # Safety
///
/// `message` is alive.
pub(crate) unsafe extern "C" fn is_acked(message: *mut sys::rds_message, ack: u64) -> c_int {
    // SAFETY: The core holds the message, and nobody changes its header.
    let (traits, sequence) = unsafe {
        (
            Traits(sys::ulp_rds_traits(message)),
            (*message).m_inc.i_hdr.h_sequence,
        )
    };
    let acked = u64::from_be(sequence) <= ack;
    // A transfer is never sent again, so there is nothing to keep it for.
    let finished = traits.0 & sys::ULP_RDS_REPORTED != 0
        && (acked || traits.has_transfer() || traits.is_headerless());
    c_int::from(if traits.has_operations() {
        finished
    } else {
        acked
    })
}

/// The pinned pages of a message's operation.
pub struct Pages {
    _message: Message,
    list: List,
    writable: bool,
}

// SAFETY: The list is part of the message.
unsafe impl Send for Pages {}

// SAFETY: The message keeps the pages pinned until its last reference goes, and for writing unless
// the operation only sends them. They are a user's, who may change them at any time.
unsafe impl Memory for Pages {
    #[inline]
    fn span(&self, index: usize) -> Option<Span> {
        // SAFETY: We hold the message.
        unsafe { self.list.span(index) }
    }

    fn is_writable(&self) -> bool {
        self.writable
    }
}
