// SPDX-License-Identifier: GPL-2.0

//! Builds a SEND. Most WRs are of this kind, so it is built right in its slot, in one pass.

use super::{Held, Resources, Sges, Sq};
use crate::device::Device;
use crate::dma::TO_DEVICE;
use crate::send::mapped::{Mapped, SpareLists};
use crate::testing::Step;
use crate::wc::WcStatus;
use crate::wr::{SendWr, NO_SLOT};
use core::mem::{forget, replace};
use kernel::prelude::*;
use kernel_ext::memory::{Cursor, Memory};

/// The next `len` bytes of `memory`.
pub(in crate::send) struct BodyAt<'a, M> {
    pub(in crate::send) memory: M,
    pub(in crate::send) cursor: &'a mut Cursor,
    pub(in crate::send) len: usize,
}

/// Maps all of `body`, into the SGEs after the head's. It notes each mapping in `resources`.
///
/// # Safety
///
/// `resources` is that of a used slot, has only the head, and is given `body.memory` next.
#[inline(always)]
unsafe fn map_body<M: Memory, T>(
    device: &Device,
    lists: &mut SpareLists,
    resources: &mut Resources<M, T>,
    sges: &mut [sys::ib_sge],
    body: &mut BodyAt<'_, M>,
) -> Result {
    Step::Post.check()?;
    let len = body.len;
    let mut list = None;
    if Mapped::is_worthwhile(device, len) {
        let pieces = sges.len();
        // SAFETY: The list goes into `resources`, which keeps the memory (caller's guarantee).
        let made = unsafe { lists.map(device, &body.memory, body.cursor, len, pieces, TO_DEVICE) };
        list = made.ok();
    }
    let mapped = if let Some(mut list) = list {
        let taken = resources.sges.take_from(&mut list, sges);
        forget(replace(&mut resources.held, Held::Mapped(list)));
        taken
    } else {
        // SAFETY: `resources` keeps the memory (caller's guarantee), which the device only reads.
        unsafe { (resources.sges).map(device, sges, &body.memory, body.cursor, len) }?
    };
    (mapped == len).then_some(()).ok_or(EMSGSIZE)
}

impl<M: Memory, T> Sq<M, T> {
    /// Stages `wr`, a SEND: a head of `head_len` bytes, which `write` fills, and then `body`.
    #[inline(always)]
    pub(in crate::send) fn stage_send(
        &mut self,
        wr: SendWr,
        head_len: usize,
        write: impl FnOnce(&mut [u8]),
        body: Option<BodyAt<'_, M>>,
        tag: Option<T>,
        wants_signal: bool,
    ) {
        let body_len = body.as_ref().map_or(0, |body| body.len);
        self.ring.add_bytes(head_len.saturating_add(body_len));
        let Some((index, signaled, resources)) = self.ring.push_empty(wants_signal) else {
            // Dropping either could sleep.
            forget((body, tag));
            return self.fail_staging(WcStatus::NotPosted, NO_SLOT);
        };
        // A free slot is empty, so there is nothing to drop.
        forget(replace(&mut resources.tag, tag));
        resources.sges = Sges {
            count: 1,
            first_mapped: 1,
            dir: TO_DEVICE,
        };
        let start = index.wrapping_mul(self.max_sge);
        let sges = self
            .sges
            .get_mut(start..start + self.max_sge)
            .unwrap_or_default();
        let is_inline = matches!(wr, SendWr::Send { inline: true, .. });
        let head = self.heads.write(index, head_len, is_inline, write);
        let mut is_built = sges
            .first_mut()
            .zip(head)
            .map(|(place, sge)| *place = sge)
            .is_some();
        if let Some(mut body) = body {
            let rest = sges.get_mut(1..).unwrap_or_default();
            let lists = &mut self.spare_lists;
            // SAFETY: `resources` is of the slot just taken, has only the head, and gets the memory.
            let mapped = unsafe { map_body(&self.device, lists, resources, rest, &mut body) };
            is_built &= mapped.is_ok();
            forget(resources.memory.replace(body.memory));
        }
        match sges.get_mut(..resources.sges.count.into()) {
            _ if !is_built => self.fail_staging(WcStatus::Unmappable, index),
            Some(sges) if self.ring.failure().is_none() => {
                let pushed = self.chain.push(wr, index, sges, signaled);
                self.after_push(pushed, index);
            }
            _ => {}
        }
    }
}
