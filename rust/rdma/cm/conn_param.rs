// SPDX-License-Identifier: GPL-2.0

//! What each end says when it connects or accepts. Wraps `struct rdma_conn_param`.
//!
//! C header: [`include/rdma/rdma_cm.h`](srctree/include/rdma/rdma_cm.h)

use super::private_data::{self, PrivateData};
use crate::device_attr::DeviceAttr;
use crate::mr::RemoteAddr;
use crate::qp::MAX_RD_ATOMIC;
use crate::workarounds::probe_mr::ProbeMr;
use kernel::prelude::*;

/// The retry counts have three bits.
const MAX_RETRY_COUNT: u8 = 7;
/// As an RNR retry count, this one means for ever.
const RNR_RETRY_FOR_EVER: u8 = 7;
/// The QP number of multicast. A REQ that named a real QP would end the peer's connection to that
/// QP as stale.
const UNUSED_QP_NUM: u32 = 0x00ff_ffff;

/// What a protocol says when it connects or accepts.
///
/// The layer sets the rest. Each end allows up to 16 outstanding READs and atomics, and a SEND that
/// finds no receive posted (RNR) is retried for ever on InfiniBand and RoCE.
#[doc(alias = "rdma_conn_param")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Parameters<'a> {
    /// For the peer. A request on InfiniBand or RoCE has room for 56 bytes, or 92 with a `service`,
    /// and a reply for 196. On iWARP both have room for 235.
    pub private_data: &'a [u8],
    /// How often an unanswered packet is sent again, at most 7. The active side decides for both.
    #[doc(alias = "retry_count")]
    pub retries: u8,
    /// The id of the [`Service`](super::Service) that a request is for, in place of the port of the
    /// resolved address. iWARP has no service ids, so there the port is used all the same.
    #[doc(alias = "service_id")]
    pub service: Option<u64>,
}

impl<'a> Parameters<'a> {
    /// With 7 retries and no service id.
    pub fn new(private_data: &'a [u8]) -> Self {
        Self {
            private_data,
            retries: MAX_RETRY_COUNT,
            service: None,
        }
    }
}

/// What the peer said when it connected, accepted or rejected.
#[derive(Clone, Copy)]
pub(super) struct PeerConnParam {
    data: PrivateData,
    probe_mr: Option<RemoteAddr>,
    /// The CMs have swapped these two, so each is the limit for our own field of that name.
    initiator_depth: u8,
    responder_resources: u8,
}

impl PeerConnParam {
    pub(super) const EMPTY: Self = Self {
        data: PrivateData::EMPTY,
        probe_mr: None,
        initiator_depth: 0,
        responder_resources: 0,
    };

    /// On iWARP this takes the description of the peer's probe MR off the end of `data`.
    pub(super) fn new(mut data: PrivateData, is_iwarp: bool) -> Self {
        let mut probe_mr = None;
        if is_iwarp {
            let (own, described) = ProbeMr::split(&data);
            probe_mr = described;
            data.truncate(own.len());
        }
        Self {
            data,
            probe_mr,
            ..Self::EMPTY
        }
    }

    pub(super) fn with_depths(self, initiator_depth: u8, responder_resources: u8) -> Self {
        Self {
            initiator_depth,
            responder_resources,
            ..self
        }
    }

    pub(super) fn data(&self) -> PrivateData {
        self.data
    }

    pub(super) fn probe_mr(&self) -> Option<RemoteAddr> {
        self.probe_mr
    }
}

/// What this end says: the protocol's [`Parameters`], and the rest of what a CM needs.
#[derive(Clone, Copy)]
pub(super) struct ConnParam {
    data: PrivateData,
    retry_count: u8,
    qp_num: u32,
    initiator_depth: u8,
    responder_resources: u8,
}

impl ConnParam {
    /// For a REQ that is only meant to be rejected.
    pub(super) const WITHOUT_QP: Self = Self {
        data: PrivateData::EMPTY,
        retry_count: 0,
        qp_num: UNUSED_QP_NUM,
        initiator_depth: 0,
        responder_resources: 0,
    };

    pub(super) fn new(attr: &DeviceAttr, qp_num: u32, parameters: &Parameters<'_>) -> Result<Self> {
        Ok(Self {
            data: PrivateData::new(parameters.private_data)?,
            retry_count: parameters.retries.min(MAX_RETRY_COUNT),
            qp_num,
            initiator_depth: attr.max_qp_init_rd_atom.min(MAX_RD_ATOMIC),
            responder_resources: attr.max_qp_rd_atom.min(MAX_RD_ATOMIC),
        })
    }

    /// Describes our probe MR, if we have one, at the end of the private data.
    pub(super) fn add_probe_mr(&mut self, probe_mr: Option<&ProbeMr>) -> Result {
        match probe_mr {
            Some(probe_mr) => self.data.append(&probe_mr.descriptor()),
            None => Ok(()),
        }
    }

    /// Cuts a reply to what the request allows.
    pub(super) fn limit_to(&mut self, request: &PeerConnParam) {
        self.initiator_depth = self.initiator_depth.min(request.initiator_depth);
        self.responder_resources = self.responder_resources.min(request.responder_resources);
    }

    /// Gives the QP of a reply the depths that the reply states.
    pub(super) fn set_depths(&self, attr: &mut sys::ib_qp_attr) {
        attr.max_rd_atomic = self.initiator_depth;
        attr.max_dest_rd_atomic = self.responder_resources;
    }

    /// The result points into `self`.
    pub(super) fn as_raw(&self) -> sys::rdma_conn_param {
        let (private_data, private_data_len) = private_data::as_raw(&self.data);
        sys::rdma_conn_param {
            private_data,
            private_data_len,
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
            flow_control: 0,
            retry_count: self.retry_count,
            rnr_retry_count: RNR_RETRY_FOR_EVER,
            srq: 0,
            qp_num: self.qp_num,
            qkey: 0,
        }
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rdma_conn_param)]
mod tests {
    use super::*;

    const WITH_PROBE_MR: &[u8] = b"own\x01\x02\x03\x04\0\0\x0f\xf8ulpprobe";

    #[test]
    fn only_on_iwarp_does_the_data_end_in_a_probe_mr() -> Result {
        let data = PrivateData::new(WITH_PROBE_MR)?;
        let iwarp = PeerConnParam::new(data, true);
        assert_eq!(&*iwarp.data(), b"own");
        assert_eq!(
            iwarp.probe_mr(),
            Some(RemoteAddr {
                rkey: 0x0102_0304,
                addr: 0xff8
            })
        );
        let roce = PeerConnParam::new(data, false);
        assert_eq!(&*roce.data(), WITH_PROBE_MR);
        assert_eq!(roce.probe_mr(), None);
        let other = PeerConnParam::new(PrivateData::new(b"own")?, true);
        assert_eq!((other.data().len(), other.probe_mr()), (3, None));
        Ok(())
    }

    #[test]
    fn depths_are_cut_to_the_device_the_layer_and_the_request() -> Result {
        // SAFETY: `ib_device_attr` has only integers, for which zero is valid.
        let mut raw: sys::ib_device_attr = unsafe { core::mem::zeroed() };
        raw.max_qp_init_rd_atom = 1000;
        raw.max_qp_rd_atom = 4;
        let mut parameters = Parameters::new(b"hello");
        parameters.retries = 200;
        let mut param = ConnParam::new(
            &DeviceAttr::new(&raw, false, crate::quirks::Quirks::NONE),
            9,
            &parameters,
        )?;
        let sent = param.as_raw();
        assert_eq!((sent.initiator_depth, sent.responder_resources), (16, 4));
        assert_eq!(
            (sent.qp_num, sent.retry_count, sent.private_data_len),
            (9, 7, 5)
        );
        param.limit_to(&PeerConnParam::EMPTY.with_depths(2, 8));
        let sent = param.as_raw();
        assert_eq!((sent.initiator_depth, sent.responder_resources), (2, 4));
        Ok(())
    }
}
