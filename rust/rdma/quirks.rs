// SPDX-License-Identifier: GPL-2.0

//! The table of driver bugs that the layer works round, keyed on `enum rdma_driver_id`.
//!
//! Each [`Quirk`] names the symptom, the driver's function, and the kernel version whose source
//! shows it. It can go once that function is mended. `docs/driver-bugs.md` has the full reports,
//! and the modules here hold the code that only a workaround needs.
//!
//! # Workarounds that are not keyed on the local driver
//!
//! Nothing on the wire says which driver a peer has. So what protects a siw *peer* does not depend
//! on this table:
//!
//! | Bug of the peer, in Linux 7.3.8 | Workaround | Applies to |
//! |---|---|---|
//! | `siw_activate_tx()` answers an empty READ with a stale SGE | [`probe_mr`] | iWARP, if the peer offers it too |
//! | `siw_accept()` leaves the first SEND unread | [`probe_mr`] | iWARP, if the peer offers it too |
//! | `siw_cm_llp_state_change()` frees a listener if a connect is interrupted | [`connect_thread`] | Every connect that the layer can interrupt |
//!
//! `siw_qp_sq_process()` completes a SEND ahead of an earlier READ. The send queue needs no entry
//! for that, since on every device it signals each READ and waits for that WR's own WC.
//!
//! What the iWARP protocol demands of all devices is no quirk. That is keyed on
//! `rdma_protocol_iwarp()` and `rdma_cap_read_inv()`.

pub(crate) mod connect_thread;
pub(crate) mod probe_mr;
pub(crate) mod rxe_teardown;
pub(crate) mod siw_listener;

use crate::device::Device;
#[cfg(CONFIG_RDMA_ULP_TEST)]
use kernel::sync::atomic::{Atomic, Relaxed};

portable::named_enum! {
    /// A bug of a driver.
    pub(crate) enum Quirk {
        /// A CQ that is armed with `IB_CQ_SOLICITED` never raises an event, so it is armed for any
        /// WC.
        ///
        /// `siw_rqe_complete()`, Linux 7.3.8.
        NoSolicitedEvents = "no_solicited_events",

        /// While a WR waits at a fence or for room among the outstanding READs, the peer's READs go
        /// unanswered, and two hosts can deadlock. So no fence is set, and probes are limited.
        ///
        /// `siw_activate_tx_from_sq()`, Linux 7.3.8.
        FenceBlocksReadResponses = "fence_blocks_read_responses",

        /// `rdma_connect()` blocks until TCP has connected or given up, so a thread calls it.
        ///
        /// `kernel_bindconnect()` in `siw_cm.c`, Linux 7.3.8.
        BlockingConnect = "blocking_connect",

        /// `rdma_connect()` fails if a TCP socket has the local port that `rdma_cm` chose, so
        /// another port is tried.
        ///
        /// `kernel_bindconnect()` in `siw_cm.c` and in `erdma_cm.c`, Linux 7.3.8.
        SharesTcpPorts = "shares_tcp_ports",

        /// A reject that arrives together with the TCP FIN is reported without its private data, so
        /// such a reject is not taken as final.
        ///
        /// `siw_cm_llp_data_ready()`, Linux 7.3.8.
        LosesRejectData = "loses_reject_data",

        /// Closing a listener just as a peer connects leaks the request and trips lockdep. So an
        /// unused listener lingers, and a user cannot make that race frequent.
        ///
        /// `siw_cm_llp_data_ready()` and `iw_cm`'s `cm_work_handler()`, Linux 7.3.8.
        ListenerCloseRaces = "listener_close_races",

        /// A TCP connection that closes before it is accepted frees the listener, so the listening
        /// socket is guarded: see [`siw_listener`].
        ///
        /// `siw_cm_llp_state_change()`, Linux 7.3.8.
        EarlyCloseFreesListener = "early_close_frees_listener",

        /// A retransmission runs the REG_MRs behind the lost WR again, which fails the QP. So a
        /// LOCAL_INV goes first, which the driver holds back until all earlier WRs have completed.
        ///
        /// `req_retry()` and `rxe_requester()`, Linux 7.3.8.
        RetryRepeatsRegMr = "retry_repeats_reg_mr",

        /// A packet that is being handed to a QP can touch it after `ib_destroy_qp()`, so the QP is
        /// quiesced first: see [`rxe_teardown`].
        ///
        /// `rxe_comp_queue_pkt()` and `rxe_resp_queue_pkt()`, Linux 7.3.8.
        UsesQpAfterDestroy = "uses_qp_after_destroy",
    }
}

impl Quirk {
    /// Whether `device` has this bug, and no test has turned the workaround off.
    #[inline]
    pub(crate) fn affects(self, device: &Device) -> bool {
        Quirks::of_driver(device.driver_id()).contains(self) && !Quirks::disabled().contains(self)
    }
}

/// The quirks that a test has turned off on every device.
#[cfg(CONFIG_RDMA_ULP_TEST)]
static DISABLED: Atomic<u32> = Atomic::new(0);

/// A set of quirks, with a bit for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Quirks(u32);

impl Quirks {
    pub(crate) const NONE: Self = Self(0);

    /// The table.
    #[inline]
    fn of_driver(driver: sys::rdma_driver_id) -> Self {
        match driver {
            sys::RDMA_DRIVER_SIW => Self::NONE
                .with(Quirk::NoSolicitedEvents)
                .with(Quirk::FenceBlocksReadResponses)
                .with(Quirk::BlockingConnect)
                .with(Quirk::SharesTcpPorts)
                .with(Quirk::LosesRejectData)
                .with(Quirk::ListenerCloseRaces)
                .with(Quirk::EarlyCloseFreesListener),
            sys::RDMA_DRIVER_ERDMA => Self::NONE.with(Quirk::SharesTcpPorts),
            sys::RDMA_DRIVER_RXE => Self::NONE
                .with(Quirk::RetryRepeatsRegMr)
                .with(Quirk::UsesQpAfterDestroy),
            _ => Self::NONE,
        }
    }

    #[inline]
    pub(crate) fn with(self, quirk: Quirk) -> Self {
        Self(self.0 | (1 << quirk as u32))
    }

    #[inline]
    pub(crate) fn contains(self, quirk: Quirk) -> bool {
        self.0 & (1 << quirk as u32) != 0
    }

    #[cfg(not(CONFIG_RDMA_ULP_TEST))]
    #[inline]
    fn disabled() -> Self {
        Self::NONE
    }

    #[cfg(CONFIG_RDMA_ULP_TEST)]
    #[inline]
    pub(crate) fn disabled() -> Self {
        Self(DISABLED.load(Relaxed))
    }

    /// Turns these quirks off, and all others on.
    #[cfg(CONFIG_RDMA_ULP_TEST)]
    pub(crate) fn disable(self) {
        DISABLED.store(self.0, Relaxed);
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kernel::prelude::kunit_tests(rdma_quirks)]
mod tests {
    use super::*;

    #[test]
    fn adapters_get_no_workaround_for_a_bug_that_they_lack() {
        for driver in [
            sys::RDMA_DRIVER_UNKNOWN,
            sys::RDMA_DRIVER_MLX5,
            sys::RDMA_DRIVER_CXGB4,
            sys::RDMA_DRIVER_IRDMA,
            sys::RDMA_DRIVER_QEDR,
        ] {
            assert_eq!(Quirks::of_driver(driver), Quirks::NONE);
        }
        let erdma = Quirks::of_driver(sys::RDMA_DRIVER_ERDMA);
        assert_eq!(erdma, Quirks::NONE.with(Quirk::SharesTcpPorts));
    }

    #[test]
    fn each_quirk_belongs_to_its_own_driver() {
        let rxe = Quirks::of_driver(sys::RDMA_DRIVER_RXE);
        let siw = Quirks::of_driver(sys::RDMA_DRIVER_SIW);
        for &quirk in Quirk::ALL {
            let is_of_rxe = matches!(quirk, Quirk::RetryRepeatsRegMr | Quirk::UsesQpAfterDestroy);
            assert_eq!(rxe.contains(quirk), is_of_rxe);
            assert_eq!(siw.contains(quirk), !is_of_rxe);
        }
    }
}
