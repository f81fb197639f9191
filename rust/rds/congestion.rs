// SPDX-License-Identifier: GPL-2.0

//! Wraps `struct rds_cong_map`: a bit for each port of one address, set while it is congested.
//!
//! C header: `net/rds/rds.h`
//!
//! Senders read a map without a lock. The core frees its maps only when it is unloaded.

use crate::instance::Instance;
use crate::path::{Path, PathOps};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel_ext::bytes::Bytes;
use kernel_ext::memory::Cursor;

const MAP_LEN: usize = sys::RDS_CONG_MAP_BYTES as usize;
/// How much of a new map is copied to the stack at a time.
const BLOCK_LEN: usize = 512;

/// Replaces the peer's map, and wakes those who waited for a port that is now clear.
pub fn update_remote<T: PathOps>(path: &Path<T>, bytes: &Bytes) -> Result {
    if bytes.len() != MAP_LEN {
        return Err(EINVAL);
    }
    // SAFETY: `path.conn()` is alive, and its `c_fcong` never changes.
    let map = unsafe { (*path.conn()).c_fcong };
    // SAFETY: `map` is alive, and its `m_page_addrs` never change.
    let pages = unsafe { (*map).m_page_addrs };
    let mut cursor = Cursor::default();
    let mut cleared = 0;
    for page in pages {
        for start in (0..MAP_LEN.min(PAGE_SIZE)).step_by(BLOCK_LEN) {
            let mut block = [0; BLOCK_LEN];
            cursor.read(bytes, &mut block);
            let words = block.chunks_exact(8).filter_map(<[u8]>::first_chunk);
            for (index, new) in words.enumerate() {
                let new = u64::from_ne_bytes(*new);
                let word = (page + start + 8 * index) as *mut u64;
                // SAFETY: `word` is an aligned word of a page of `map`, which the core uses only by
                // bit operations.
                let word = unsafe { Atomic::<u64>::from_ptr(word) };
                cleared |= word.load(Relaxed) & !new;
                word.store(new, Relaxed);
            }
        }
    }
    // SAFETY: `map` is alive.
    unsafe { sys::rds_cong_map_updated(map, u64::from_le(cleared)) };
    Ok(())
}

/// Marks a port of this host as congested or not, and has a change sent to every peer of that
/// address. The core changes the same bit whenever a socket passes its `SO_RCVBUF` or half of it.
pub fn set_local_port<T: PathOps>(path: &Path<T>, port: u16, is_congested: bool) {
    // SAFETY: `path.conn()` is alive.
    let has_changed = unsafe { sys::ulp_rds_set_congested(path.conn(), port, is_congested) };
    if has_changed {
        let paths = Instance::of(path).paths();
        paths.for_each_from(path.local().ip, |other| {
            // SAFETY: `other.conn()` and `path.conn()` are alive.
            unsafe { sys::ulp_rds_send_map_of(other.conn(), path.conn()) };
        });
    }
}

/// Wakes those who wait on this host's own map. A loopback connection shares that map with its
/// peer, and does this in place of sending it.
pub fn announce_local<T: PathOps>(path: &Path<T>) {
    // SAFETY: `path.conn()` is alive, and so is its `c_lcong`.
    unsafe { sys::rds_cong_map_updated((*path.conn()).c_lcong, u64::MAX) };
}
