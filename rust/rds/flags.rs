// SPDX-License-Identifier: GPL-2.0

//! The `m_flags` of a `struct rds_message` and the bit fields of its operations, as one word.
//!
//! C header: `net/rds/rds.h`

use kernel::prelude::*;

/// What a message carries and needs.
#[derive(Clone, Copy)]
pub struct MessageFlags(c_uint);

impl MessageFlags {
    /// # Safety
    ///
    /// `message` is alive.
    #[inline]
    pub(crate) unsafe fn of(message: *const sys::rds_message) -> Self {
        // SAFETY: `message` is alive by our own requirement.
        Self(unsafe { sys::ulp_rds_flags(message) })
    }

    /// It has an RDMA read or write.
    #[inline]
    pub fn has_rdma(self) -> bool {
        self.0 & sys::ULP_RDS_RDMA != 0
    }

    /// It has an atomic.
    #[inline]
    pub fn has_atomic(self) -> bool {
        self.0 & sys::ULP_RDS_ATOMIC != 0
    }

    /// It has either.
    #[inline]
    pub fn has_operations(self) -> bool {
        self.has_rdma() || self.has_atomic()
    }

    /// It is only silent operations: [`xmit`](crate::Transport::xmit) does not follow, and no ack
    /// comes.
    pub fn is_headerless(self) -> bool {
        self.0 & sys::ULP_RDS_HEADERLESS != 0
    }

    /// It offers an MR without `RDS_RDMA_USE_ONCE`. The core holds back a user's `RDS_FREE_MR` of
    /// that MR until the message is freed.
    #[inline]
    pub fn holds_lasting_mr(self) -> bool {
        self.0 & sys::ULP_RDS_LASTING_MR != 0
    }

    /// `RDS_MSG_ACK_REQUIRED`: the core wants it acknowledged soon.
    #[inline]
    pub fn wants_ack(self) -> bool {
        self.0 & sys::ULP_RDS_ACK_REQUIRED != 0
    }

    /// `RDS_MSG_RETRANSMITTED`: some of it may have been sent on an earlier connection.
    #[inline]
    pub fn is_retransmitted(self) -> bool {
        self.0 & sys::ULP_RDS_RETRANSMITTED != 0
    }

    /// Its operations have succeeded, which the core is to report at its ack.
    #[inline]
    pub(crate) fn awaits_ack(self) -> bool {
        self.0 & sys::ULP_RDS_AWAITS_ACK != 0
    }

    /// Whether the core may free the message, given whether the peer has acknowledged it.
    ///
    /// The core reports success for the operations of any message that it frees, so one whose
    /// operations have not completed must stay.
    #[inline]
    pub(crate) fn is_complete(self, is_acked: bool) -> bool {
        if !self.has_operations() || self.awaits_ack() {
            return is_acked;
        }
        let is_reported = self.0 & sys::ULP_RDS_REPORTED != 0;
        // A message with a read or write is never sent again, so there is nothing to keep it for.
        is_reported && (is_acked || self.has_rdma() || self.is_headerless())
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rds_flags)]
mod tests {
    use super::*;

    /// Whether the message may be freed before its ack, and after it.
    fn complete(bits: c_uint) -> [bool; 2] {
        [false, true].map(|is_acked| MessageFlags(bits).is_complete(is_acked))
    }

    #[test]
    fn a_plain_message_waits_only_for_its_ack() {
        assert_eq!(complete(0), [false, true]);
    }

    #[test]
    fn an_ack_does_not_free_unfinished_operations() {
        assert_eq!(complete(sys::ULP_RDS_RDMA), [false, false]);
        assert_eq!(complete(sys::ULP_RDS_ATOMIC), [false, false]);
    }

    #[test]
    fn a_success_that_is_left_to_the_ack_waits_for_it() {
        let bits = sys::ULP_RDS_RDMA | sys::ULP_RDS_AWAITS_ACK;
        assert_eq!(complete(bits), [false, true]);
    }

    #[test]
    fn a_finished_message_waits_for_its_ack_only_if_it_can_be_sent_again() {
        let atomic = sys::ULP_RDS_REPORTED | sys::ULP_RDS_ATOMIC;
        assert_eq!(complete(atomic), [false, true]);
        assert_eq!(complete(atomic | sys::ULP_RDS_HEADERLESS), [true, true]);
        assert_eq!(complete(atomic | sys::ULP_RDS_RDMA), [true, true]);
    }
}
