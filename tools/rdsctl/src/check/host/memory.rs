// SPDX-License-Identifier: GPL-2.0

//! The only memory that is lent, or used in an RDMA operation.

use crate::check::failure::Result;
use crate::check::image::{Image, Span, ALIGNMENT, ARENA};
use rds_socket::rdma::Bytes;
use std::sync::atomic::{fence, AtomicU8, Ordering};

#[repr(align(65536))]
struct Aligned([AtomicU8; ARENA]);
const _: () = assert!(align_of::<Aligned>() == ALIGNMENT);
static MEMORY: Aligned = Aligned([const { AtomicU8::new(0) }; ARENA]);

pub fn at(span: Span) -> Result<Bytes> {
    Ok(&MEMORY.0[span.range()?])
}

pub fn fill(image: Image) -> Result {
    let cells = &MEMORY.0[image.span.with_guards()?];
    for (cell, byte) in cells.iter().zip(image.bytes()?) {
        cell.store(byte, Ordering::Relaxed);
    }
    fence(Ordering::Release);
    Ok(())
}

pub fn verify(image: Image) -> Result {
    fence(Ordering::Acquire);
    let cells = MEMORY.0[image.span.with_guards()?].iter();
    let found: Vec<_> = cells.map(|cell| cell.load(Ordering::Relaxed)).collect();
    image.verify(&found)
}
