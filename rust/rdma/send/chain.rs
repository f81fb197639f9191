// SPDX-License-Identifier: GPL-2.0

//! Work requests as the driver reads them, chained until they are posted.

use crate::mr::FastMr;
use crate::{Atomic, Device, Direction, FastRegMr, RemoteAddr};
use core::mem::MaybeUninit;
use core::ptr;
use kernel::prelude::*;

const LEN: usize = 16;

/// What a request asks of the device.
#[derive(Clone, Copy)]
pub(super) enum Work {
    Send {
        inline: bool,
        solicited: bool,
        fenced: bool,
    },
    Transfer(Direction, RemoteAddr),
    /// On iWARP, a read that ends the key of its sink.
    ReadAndInvalidate(RemoteAddr, u32),
    Atomic(Atomic, RemoteAddr),
    Register {
        mr: *mut sys::ib_mr,
        key: u32,
        access: c_int,
    },
    Invalidate {
        key: u32,
        fenced: bool,
    },
}

impl Work {
    pub(super) fn invalidate(region: &FastRegMr) -> Self {
        Self::Invalidate {
            key: region.remote().rkey,
            fenced: false,
        }
    }

    pub(super) fn register(region: &FastMr, access: c_int) -> Self {
        Self::Register {
            mr: region.mr.raw(),
            key: region.remote().rkey,
            access,
        }
    }
}

/// Room for any kind of request. Each starts with a `struct ib_send_wr`.
type Request = MaybeUninit<sys::ib_atomic_wr>;

static_assert!(size_of::<Request>() >= size_of::<sys::ib_rdma_wr>());
static_assert!(size_of::<Request>() >= size_of::<sys::ib_reg_wr>());

/// # Invariants
///
/// The first `len` requests are initialised, but for their links.
pub(super) struct Chain {
    requests: [Request; LEN],
    len: usize,
}

impl Chain {
    pub(super) fn new() -> Self {
        Self {
            requests: [const { MaybeUninit::uninit() }; LEN],
            len: 0,
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.len == LEN
    }

    /// Adds a request, unless it is full.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        work: Work,
        slot: usize,
        segments: &mut [sys::ib_sge],
        signaled: bool,
    ) {
        let Some(request) = self.requests.get_mut(self.len).map(Request::as_mut_ptr) else {
            return;
        };
        self.len += 1;
        let flag = |wanted: bool, flag: sys::ib_send_flags| if wanted { flag } else { 0 };
        let (base, mut flags) = (
            request.cast::<sys::ib_send_wr>(),
            flag(signaled, sys::IB_SEND_SIGNALED),
        );
        // SAFETY: The entry is ours to write, and large enough for each kind. The first union is
        // the 64-bit id, and the second the 32-bit key to invalidate.
        unsafe {
            let extra = (&raw mut (*base).ex).cast::<u32>();
            extra.write(0);
            (*base).opcode = match work {
                Work::Send {
                    inline,
                    solicited,
                    fenced,
                } => {
                    flags |= flag(inline, sys::IB_SEND_INLINE) | flag(fenced, sys::IB_SEND_FENCE);
                    flags |= flag(solicited || signaled, sys::IB_SEND_SOLICITED);
                    sys::IB_WR_SEND
                }
                Work::Transfer(direction, remote) => {
                    let request = request.cast::<sys::ib_rdma_wr>();
                    ((*request).rkey, (*request).remote_addr) = (remote.rkey, remote.addr);
                    match direction {
                        Direction::Read => sys::IB_WR_RDMA_READ,
                        Direction::Write => sys::IB_WR_RDMA_WRITE,
                    }
                }
                Work::ReadAndInvalidate(remote, key) => {
                    let request = request.cast::<sys::ib_rdma_wr>();
                    ((*request).rkey, (*request).remote_addr) = (remote.rkey, remote.addr);
                    extra.write(key);
                    sys::IB_WR_RDMA_READ_WITH_INV
                }
                Work::Atomic(atomic, remote) => {
                    let (opcode, operands) = atomic.encode();
                    ((*request).rkey, (*request).remote_addr) = (remote.rkey, remote.addr);
                    [
                        (*request).compare_add,
                        (*request).swap,
                        (*request).compare_add_mask,
                        (*request).swap_mask,
                    ] = operands;
                    opcode
                }
                Work::Register { mr, key, access } => {
                    let request = request.cast::<sys::ib_reg_wr>();
                    ((*request).mr, (*request).key, (*request).access) = (mr, key, access);
                    sys::IB_WR_REG_MR
                }
                Work::Invalidate { key, fenced } => {
                    flags |= flag(fenced, sys::IB_SEND_FENCE);
                    extra.write(key);
                    sys::IB_WR_LOCAL_INV
                }
            };
            (&raw mut (*base).__bindgen_anon_1)
                .cast::<u64>()
                .write(slot as u64);
            (*base).send_flags = flags as c_int;
            (*base).sg_list = segments.as_mut_ptr();
            (*base).num_sge = segments.len() as c_int;
        }
    }

    /// Posts it. Returns its length, or the error with which the driver refused some part.
    ///
    /// # Safety
    ///
    /// `queue_pair` is alive and on `device`. What the requests name is kept until they complete
    /// or it is destroyed.
    #[inline]
    pub(super) unsafe fn post(
        &mut self,
        device: &Device,
        queue_pair: *mut sys::ib_qp,
    ) -> Result<usize> {
        let len = core::mem::take(&mut self.len);
        let mut first = ptr::null_mut::<sys::ib_send_wr>();
        let mut next_wakes = false;
        for request in self.requests.iter_mut().take(len).rev() {
            let request = request.as_mut_ptr().cast::<sys::ib_send_wr>();
            // SAFETY: The entry is ours to write, and initialised by the invariant.
            let (opcode, flags) = unsafe {
                (*request).next = first;
                ((*request).opcode, &mut (*request).send_flags)
            };
            // Of a run of frames, the last one wakes the peer for all.
            let wakes = *flags & sys::IB_SEND_SOLICITED as c_int != 0;
            if next_wakes && *flags & sys::IB_SEND_SIGNALED as c_int == 0 {
                *flags &= !(sys::IB_SEND_SOLICITED as c_int);
            }
            next_wakes = opcode == sys::IB_WR_SEND && (wakes || next_wakes);
            first = request;
        }
        let mut refused = ptr::null();
        // SAFETY: The chain is whole by the invariant, and the caller vouches for the rest.
        let status = unsafe {
            (*device.raw()).ops.post_send.ok_or(EINVAL)?(queue_pair, first, &mut refused)
        };
        crate::qp_status::post_result(status).map(|()| len)
    }
}
