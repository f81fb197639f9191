// SPDX-License-Identifier: GPL-2.0

//! Congestion maps: a bit for each port, which senders read without a lock.

use crate::{Path, Transport};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel_ext::bytes::Bytes;
use kernel_ext::memory::Cursor;

const MAP_LEN: usize = sys::RDS_CONG_MAP_BYTES as usize;

impl<T: Transport> Path<T> {
    /// Replaces the peer's map, and wakes those who waited for a port that is now clear.
    pub fn update_congestion(&self, bytes: &Bytes) -> Result {
        if bytes.len() != MAP_LEN {
            return Err(EINVAL);
        }
        // SAFETY: The connection is alive. Its maps and their pages last as long as the core.
        let (map, pages) =
            unsafe { ((*self.raw()).c_fcong, (*(*self.raw()).c_fcong).m_page_addrs) };
        let (mut cursor, mut cleared) = (Cursor::default(), 0);
        for page in pages {
            for start in (0..MAP_LEN.min(PAGE_SIZE)).step_by(512) {
                let mut block = [0; 512];
                cursor.read(bytes, &mut block);
                for (index, new) in block
                    .chunks_exact(8)
                    .filter_map(<[u8]>::first_chunk)
                    .enumerate()
                {
                    let new = u64::from_ne_bytes(*new);
                    // SAFETY: The word is inside the page, and the core uses it by bit operations.
                    let word =
                        unsafe { Atomic::<u64>::from_ptr(((page + start) as *mut u64).add(index)) };
                    cleared |= word.load(Relaxed) & !new;
                    word.store(new, Relaxed);
                }
            }
        }
        // SAFETY: The map is alive.
        unsafe { sys::rds_cong_map_updated(map, u64::from_le(cleared)) };
        Ok(())
    }

    /// Marks a port of this host as congested or not, and has a change sent to every peer of that
    /// address. The core changes the same bit whenever a socket passes its `SO_RCVBUF` or half of it.
    pub fn set_port_congested(&self, port: u16, is_congested: bool) {
        // SAFETY: `self.raw()` is a live connection (type invariant of `Shared`).
        if unsafe { sys::ulp_rds_set_congested(self.raw(), port, is_congested) } {
            self.inner().any_path(|other| {
                // SAFETY: Both are live connections.
                unsafe { sys::ulp_rds_send_map_of(other.raw(), self.raw()) };
                false
            });
        }
    }

    /// Wakes those who wait on this host's own map. A loopback connection shares that map with its
    /// peer, and does this in place of sending it.
    pub fn announce_own_congestion(&self) {
        // SAFETY: The connection is alive, and its maps last as long as the core.
        unsafe { sys::rds_cong_map_updated((*self.raw()).c_lcong, u64::MAX) };
    }
}
