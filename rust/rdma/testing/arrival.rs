// SPDX-License-Identifier: GPL-2.0

//! Has a request for a service on RoCE judged as if it had come over InfiniBand, which no software
//! device speaks.

#[derive(Clone, Copy)]
#[cfg_attr(not(CONFIG_RDMA_ULP_TEST), allow(dead_code))]
pub(crate) struct ForcedInfiniBand {
    /// It stands for the IPoIB interface, in place of the one that the request came by.
    pub(crate) interface: Option<u32>,
    /// In place of the P_Key in the request's BTH.
    pub(crate) pkey: Option<u16>,
}

#[cfg(CONFIG_RDMA_ULP_TEST)]
pub(crate) use switch::forced_infiniband;

#[cfg(not(CONFIG_RDMA_ULP_TEST))]
pub(crate) fn forced_infiniband() -> Option<ForcedInfiniBand> {
    None
}

#[cfg(CONFIG_RDMA_ULP_TEST)]
pub(crate) mod switch {
    use super::ForcedInfiniBand;
    use kernel::fmt;
    use kernel::prelude::*;
    use kernel::sync::atomic::{Atomic, Relaxed};

    static FORCES_INFINIBAND: Atomic<u32> = Atomic::new(0);
    /// These two are 0 unless they are forced.
    static FORCED_INTERFACE: Atomic<u32> = Atomic::new(0);
    static FORCED_PKEY: Atomic<u32> = Atomic::new(0);

    pub(crate) fn forced_infiniband() -> Option<ForcedInfiniBand> {
        let forced = |value: &Atomic<u32>| Some(value.load(Relaxed)).filter(|&value| value != 0);
        forced(&FORCES_INFINIBAND)?;
        Some(ForcedInfiniBand {
            interface: forced(&FORCED_INTERFACE),
            pkey: forced(&FORCED_PKEY).map(|pkey| pkey as u16),
        })
    }

    pub(crate) fn show((): &(), f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(forced) = forced_infiniband() else {
            return writeln!(f, "off");
        };
        let interface = forced.interface.unwrap_or(0);
        let pkey = forced.pkey.unwrap_or(0);
        writeln!(f, "infiniband interface={interface} pkey={pkey}")
    }

    /// Takes `off`, or `infiniband [interface=INDEX] [pkey=NUMBER]`.
    pub(crate) fn store((): &(), text: &str) -> Result {
        let mut words = text.split_ascii_whitespace();
        let is_on = match words.next() {
            Some("off") => false,
            Some("infiniband") => true,
            _ => return Err(EINVAL),
        };
        let mut interface = 0u32;
        let mut pkey = 0u16;
        for word in words {
            match word.split_once('=') {
                Some(("interface", value)) => interface = value.parse().map_err(|_| EINVAL)?,
                Some(("pkey", value)) => pkey = value.parse().map_err(|_| EINVAL)?,
                _ => return Err(EINVAL),
            }
        }
        FORCED_INTERFACE.store(interface, Relaxed);
        FORCED_PKEY.store(pkey.into(), Relaxed);
        FORCES_INFINIBAND.store(is_on.into(), Relaxed);
        Ok(())
    }
}
