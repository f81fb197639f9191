// SPDX-License-Identifier: GPL-2.0

//! Small questions about the running system.

use core::net::Ipv6Addr;
use kernel::time::{Instant, Monotonic};

/// A point in time.
pub type Time = Instant<Monotonic>;

/// A random number.
pub fn random() -> u64 {
    // SAFETY: `get_random_u64` has no requirements.
    unsafe { sys::get_random_u64() }
}

/// The size of main memory in bytes.
pub fn total_memory() -> usize {
    // SAFETY: `ulp_total_ram_pages` only reads a counter.
    unsafe { sys::ulp_total_ram_pages() }.saturating_mul(kernel::page::PAGE_SIZE)
}

/// Whether the kernel was built with IPv6, and booted without `ipv6.disable=1`.
pub fn has_ipv6() -> bool {
    // SAFETY: `ulp_has_ipv6` only reads a parameter.
    unsafe { sys::ulp_has_ipv6() }
}

/// Whether an interface of the first network namespace has `address`.
pub fn interface_has_address(interface: u32, address: Ipv6Addr) -> bool {
    // SAFETY: Any 16 bytes are a valid `in6_addr`.
    let address = unsafe { core::mem::transmute::<[u8; 16], sys::in6_addr>(address.octets()) };
    // SAFETY: `address` is only read, and only during the call.
    unsafe { sys::ulp_interface_has_address(interface as i32, &address) }
}
