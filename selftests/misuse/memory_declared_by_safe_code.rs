// SPDX-License-Identifier: GPL-2.0

//! A span is an address that the device will use.

use kernel_ext::memory::{Memory, Span};

pub struct Anywhere(pub Span);

pub fn describe(memory: &impl Memory) -> Option<Anywhere> {
    memory.span(0).map(Anywhere)
}

#[cfg(misuse)]
impl Memory for Anywhere {
    // ^ E0200
    fn span(&self, _: usize) -> Option<Span> {
        Some(self.0)
    }

    fn is_writable(&self) -> bool {
        true
    }
}
