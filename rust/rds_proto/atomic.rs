// SPDX-License-Identifier: GPL-2.0

//! The atomic word that the engines share between CPUs.
//!
//! The kernel has its own memory model, so the engines cannot use `core::sync::atomic`.

use core::cell::Cell;

/// A 64-bit atomic word: the kernel's, a model checker's, or a plain `Cell` for one thread.
pub trait Word {
    /// Reads it, with no ordering.
    fn load(&self) -> u64;
    /// Writes it, with no ordering.
    fn store(&self, value: u64);
    /// Reads it, before all later accesses.
    fn load_acquire(&self) -> u64;
    /// Writes it, after all earlier accesses.
    fn store_release(&self, value: u64);
    /// Writes it and returns what it held. Fully ordered.
    fn swap(&self, value: u64) -> u64;
    /// Writes `new` if it holds `old`; otherwise returns what it holds. Fully ordered on success.
    fn compare_exchange(&self, old: u64, new: u64) -> Result<(), u64>;
    /// Orders all earlier reads before all later ones, as `smp_rmb()` does.
    fn read_barrier();
}

impl Word for Cell<u64> {
    fn load(&self) -> u64 {
        self.get()
    }

    fn store(&self, value: u64) {
        self.set(value);
    }

    fn load_acquire(&self) -> u64 {
        self.get()
    }

    fn store_release(&self, value: u64) {
        self.set(value);
    }

    fn swap(&self, value: u64) -> u64 {
        self.replace(value)
    }

    fn compare_exchange(&self, old: u64, new: u64) -> Result<(), u64> {
        if self.get() != old {
            return Err(self.get());
        }
        self.set(new);
        Ok(())
    }

    fn read_barrier() {}
}
