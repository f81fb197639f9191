// SPDX-License-Identifier: GPL-2.0

//! What this host offers on a device, and the sizes of the QP that it makes there.

use crate::settings;
use kernel_ext::bytes::CHUNK;
use rdma_ulp::{Config, Device, RecvBuffer};
use rds_proto::connect::QpParams;
use rds_proto::handshake::Offer;
use rds_proto::private_data::Features;

/// With large fragments these keep as many bytes moving as whole rings do without. Each also fits
/// the power of two that a driver rounds it up to.
const LEAN_SEND_WR: usize = 55;
const LEAN_RECV_WR: usize = 63;

/// An RDMA read or write takes this many pages in each WR, if the device allows. More would double
/// the size of each entry in rxe's send queue.
const MAX_SEND_SGE: usize = 17;

/// What this host is willing to do on `device`.
pub(crate) fn offer(device: &Device) -> Offer {
    let attr = device.attr();
    // The header takes one SGE.
    let chunks = attr.max_send_sge.min(attr.max_recv_sge).saturating_sub(1);
    Offer {
        extensions: settings::extensions(),
        device_fragment: chunks.saturating_mul(CHUNK).min(RecvBuffer::MAX_DATA),
        // Without RNR retry, as on iWARP, a SEND that finds no buffer ends the connection.
        flow_control: settings::FLOW_CONTROL.is_on() || !attr.rnr_retry,
        may_discard: attr.discards_wcs,
    }
}

pub(crate) fn config(params: &QpParams) -> Config {
    let mut config = Config::default();
    config.max_send_wr = settings::send_ring();
    config.max_recv_wr = settings::recv_ring();
    if params.is_likely && params.features.has(Features::LARGE_FRAGMENTS) {
        config.max_send_wr = config.max_send_wr.min(LEAN_SEND_WR);
        config.max_recv_wr = config.max_recv_wr.min(LEAN_RECV_WR);
    }
    config.max_send_sge = MAX_SEND_SGE;
    config.recv_data_len = params.fragment;
    config.max_unsignaled = settings::MAX_UNSIGNALED.get();
    config.context = settings::poll_context();
    config.register_read_sinks = settings::FORCE_READ_REGISTRATION.get();
    config
}
