// SPDX-License-Identifier: GPL-2.0

//! The table of driver bugs that the layer works round, keyed on `enum rdma_driver_id`.
//!
//! Each [`Quirk`] names the symptom, the driver's function, and the kernel version whose source
//! shows it. It can go once that function is mended. `docs/driver-bugs.md` has the full reports,
//! and [`crate::workarounds`] holds the code that only a workaround needs.
//!
//! # Workarounds that are not keyed on the local driver
//!
//! Nothing on the wire says which driver a peer has. So what protects a *peer* does not depend
//! on this table:
//!
//! | Bug of the peer, in Linux 7.3.8 | Workaround | Applies to |
//! |---|---|---|
//! | `siw_activate_tx()` answers an empty READ with a stale SGE | `probe_mr` | iWARP, if the peer offers it too |
//! | `__c4iw_poll_cq_one()` fails on the receive of a solicited SEND | No SEND is solicited, and no CQ is armed for one | iWARP |
//! | `siw_cm_llp_state_change()` frees a listener if a connect is interrupted | `connect_thread` | Every connect that the layer can interrupt |
//! | `rxe_completer()` drops a NAK that a DREQ has overtaken | The end that has refused disconnects last | InfiniBand and RoCE |
//!
//! `siw_qp_sq_process()` completes a SEND ahead of an earlier READ. The send queue needs no entry
//! for that, since on every device it signals each READ and waits for that WR's own WC.
//!
//! What the iWARP protocol demands of all devices is no quirk. That is keyed on
//! `rdma_protocol_iwarp()` and `rdma_cap_read_inv()`.

use core::fmt::{self, Display, Formatter};
#[cfg(CONFIG_RDMA_ULP_TEST)]
use kernel::sync::atomic::{Atomic, Relaxed};

portable::named_enum! {
    /// A bug of a driver.
    pub(crate) enum Quirk {
        /// While a WR waits at a fence or for room among the outstanding READs, the peer's READs go
        /// unanswered, and two hosts can deadlock. So no fence is set, and probes are limited.
        ///
        /// `siw_activate_tx_from_sq()`, Linux 7.3.8.
        FenceBlocksReadResponses = "fence_blocks_read_responses",

        /// A SEND that arrives during the accept is not read until more arrives, so the peer is asked
        /// to send more: see `probe_mr`.
        ///
        /// `siw_accept()`, Linux 7.3.8.
        AcceptMissesData = "accept_misses_data",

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
        /// socket is guarded: see `siw_listener`.
        ///
        /// `siw_cm_llp_state_change()`, Linux 7.3.8.
        EarlyCloseFreesListener = "early_close_frees_listener",

        /// A listener is bound to its interface's index in the caller's namespace, where that can be
        /// another interface's. So a device whose interface is not in the first namespace gets none.
        ///
        /// `siw_create_listen()`, Linux 7.3.8.
        ListensInCallersNetns = "listens_in_callers_netns",

        /// A retransmission runs the REG_MRs behind the lost WR again, which fails the QP. So a
        /// LOCAL_INV goes first, which the driver holds back until all earlier WRs have completed.
        ///
        /// `req_retry()` and `rxe_requester()`, Linux 7.3.8.
        RetryRepeatsRegMr = "retry_repeats_reg_mr",

        /// A packet that is being handed to a QP can touch it after `ib_destroy_qp()`, so the QP is
        /// quiesced first: see `rxe_teardown`.
        ///
        /// `rxe_comp_queue_pkt()` and `rxe_resp_queue_pkt()`, Linux 7.3.8.
        UsesQpAfterDestroy = "uses_qp_after_destroy",

        /// A MAD that is sent with no link fails the GSI QP, and nothing connects on the device ever
        /// again. So no attempt is begun without a link, and a DREQ waits for one.
        ///
        /// `rxe_requester()`, Linux 7.3.8.
        FailedSendEndsGsiQp = "failed_send_ends_gsi_qp",

        /// It reports atomics, but cannot issue them or cannot let an MR serve them. So it has none.
        ///
        /// mlx5's `handle_qpt_rc()` and `set_reg_wr()`, and `irdma_get_mr_access()`, Linux 7.3.8.
        NoKernelAtomics = "no_kernel_atomics",

        /// It reports masked atomics, and refuses their opcodes.
        ///
        /// `bnxt_re_post_send()` and `ionic_prep_one_rc()`, Linux 7.3.8.
        NoMaskedAtomics = "no_masked_atomics",

        /// A QP with as many send SGEs as it reports is refused, so it gets at most 23.
        ///
        /// mlx5's `calc_sq_size()`, Linux 7.3.8.
        OverstatesSendSge = "overstates_send_sge",

        /// An inline SEND succeeds and carries no bytes, so nothing is sent inline.
        ///
        /// `bnxt_re_copy_wr_payload()` and `bnxt_qplib_put_inline()`, Linux 7.3.8.
        LosesInlineData = "loses_inline_data",

        /// The next WR overwrites the end of more than 32 inline bytes, so no more are sent inline.
        ///
        /// hns's `fill_ext_sge_inl_data()`, Linux 7.3.8.
        CutsInlineData = "cuts_inline_data",

        /// The move to ERR turns the WCs that have not been polled into flushes, so both CQs are
        /// emptied first. A QP that fails by itself still loses them: see `DeviceAttr::discards_wcs`.
        ///
        /// `bnxt_qplib_cq_process_res_rc()` and `ionic_poll_recv()`, Linux 7.3.8.
        ErrorDiscardsWcs = "error_discards_wcs",

        /// It reports fast registration, but has no LOCAL_INV, and overwrites part of a REG_MR's
        /// length. So it has no [`FastRegMr`](crate::FastRegMr).
        ///
        /// hns's `set_rc_opcode()` and `set_rc_wqe()`, Linux 7.3.8.
        NoLocalInv = "no_local_inv",

        /// A new MR has the rkey of the last one that was destroyed, by which a late peer could reach
        /// it. So the low byte of its first key comes from a counter.
        ///
        /// `__qedr_alloc_mr()`, Linux 7.3.8.
        ReusesRkeys = "reuses_rkeys",

        /// A REG_MR swaps the bytes of the MR's page list in place, so the list is made again before
        /// it is used again.
        ///
        /// cxgb4's `build_memreg()`, Linux 7.3.8.
        RegMrSwapsPageList = "reg_mr_swaps_page_list",

        /// A READ with no SGE is refused even on RoCE, so a probe has an empty one.
        ///
        /// `erdma_push_one_sqe()`, Linux 7.3.8.
        ReadNeedsSge = "read_needs_sge",

        /// The firmware is not told how often to retry a SEND that finds no receive.
        ///
        /// `erdma_init_mod_qp_params_rocev2()`, Linux 7.3.8.
        IgnoresRnrRetry = "ignores_rnr_retry",

        /// The peer, which has the same driver, takes rkey 0 for all of its kernel's memory. So no WR
        /// may name it.
        ///
        /// `rvt_rkey_ok()`, Linux 7.3.8.
        RkeyZeroOpensMemory = "rkey_zero_opens_memory",

        /// It has RC QPs only for programs, so the layer does not use it.
        ///
        /// `mana_ib_create_rc_qp()`, Linux 7.3.8.
        NoKernelRcQp = "no_kernel_rc_qp",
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
    pub(crate) fn of_driver(driver: sys::rdma_driver_id) -> Self {
        use Quirk::*;
        let quirks: &[Quirk] = match driver {
            sys::RDMA_DRIVER_BNXT_RE => &[NoMaskedAtomics, LosesInlineData, ErrorDiscardsWcs],
            sys::RDMA_DRIVER_CXGB4 => &[RegMrSwapsPageList],
            sys::RDMA_DRIVER_ERDMA => &[SharesTcpPorts, ReadNeedsSge, IgnoresRnrRetry],
            sys::RDMA_DRIVER_HFI1 => &[RkeyZeroOpensMemory],
            sys::RDMA_DRIVER_HNS => &[CutsInlineData, NoLocalInv],
            sys::RDMA_DRIVER_IONIC => &[NoMaskedAtomics, ErrorDiscardsWcs],
            sys::RDMA_DRIVER_IRDMA => &[NoKernelAtomics],
            sys::RDMA_DRIVER_MANA => &[NoKernelRcQp],
            sys::RDMA_DRIVER_MLX5 => &[NoKernelAtomics, OverstatesSendSge],
            sys::RDMA_DRIVER_QEDR => &[ReusesRkeys],
            sys::RDMA_DRIVER_RXE => &[RetryRepeatsRegMr, UsesQpAfterDestroy, FailedSendEndsGsiQp],
            sys::RDMA_DRIVER_SIW => &[
                FenceBlocksReadResponses,
                AcceptMissesData,
                BlockingConnect,
                SharesTcpPorts,
                LosesRejectData,
                ListenerCloseRaces,
                EarlyCloseFreesListener,
                ListensInCallersNetns,
            ],
            _ => &[],
        };
        quirks
            .iter()
            .fold(Self::NONE, |set, &quirk| set.with(quirk))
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
    pub(crate) fn disabled() -> Self {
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

/// Their names with commas between, or `none`.
impl Display for Quirks {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut members = Quirk::ALL.iter().filter(|&&quirk| self.contains(quirk));
        f.write_str(members.next().map_or("none", |quirk| quirk.name()))?;
        members.try_for_each(|quirk| write!(f, ",{}", quirk.name()))
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kernel::prelude::kunit_tests(rdma_quirks)]
mod tests {
    use super::*;

    #[test]
    fn no_adapter_gets_a_workaround_for_rxe_or_siw_that_it_does_not_need() {
        let software = [sys::RDMA_DRIVER_RXE, sys::RDMA_DRIVER_SIW];
        let theirs = Quirks::of_driver(software[0]).0 | Quirks::of_driver(software[1]).0;
        for driver in (0..=sys::RDMA_DRIVER_IONIC).filter(|driver| !software.contains(driver)) {
            let expected = match driver {
                sys::RDMA_DRIVER_ERDMA => Quirks::NONE.with(Quirk::SharesTcpPorts),
                _ => Quirks::NONE,
            };
            assert_eq!(Quirks(Quirks::of_driver(driver).0 & theirs), expected);
        }
    }

    #[test]
    fn each_quirk_has_a_driver() {
        for &quirk in Quirk::ALL {
            let mut drivers = 0..=sys::RDMA_DRIVER_IONIC;
            assert!(drivers.any(|driver| Quirks::of_driver(driver).contains(quirk)));
        }
    }
}
