// SPDX-License-Identifier: GPL-2.0

//! The module parameter that says where pollers run.

use core::fmt::Write;
use kernel::prelude::*;
use kernel_ext::job::Context;
use kernel_ext::param;

const MODES: [(&str, Context); 2] = [
    ("softirq", Context::Softirq),
    ("workqueue", Context::HighPri),
];

/// `softirq`, which is stored as 0, or `workqueue`.
#[derive(Clone, Copy)]
pub struct PollMode((&'static str, Context));

impl PollMode {
    /// The context that it names.
    pub fn context(self) -> Context {
        self.0 .1
    }
}

impl param::Value for PollMode {
    const TYPE: &'static str = "string";

    fn parse(text: &[u8]) -> Result<u32> {
        let index = MODES.iter().position(|(name, _)| name.as_bytes() == text);
        index.map(|index| index as u32).ok_or(EINVAL)
    }

    fn show(stored: u32, out: &mut dyn Write) -> core::fmt::Result {
        out.write_str(Self::from_stored(stored).0 .0)
    }

    fn from_stored(stored: u32) -> Self {
        Self(*MODES.get(stored as usize).unwrap_or(&MODES[0]))
    }
}
