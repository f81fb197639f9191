// SPDX-License-Identifier: GPL-2.0

//! What this host offers on a device, and the sizes of the QP that it makes there.

use crate::settings;
use kernel::sync::atomic::{AtomicFlag, Relaxed};
use kernel_ext::bytes::CHUNK;
use rdma_ulp::{Config, Device, RecvBuffer};
use rds_proto::connect::QpParams;
use rds_proto::handshake::Offer;
use rds_proto::private_data::Features;

/// The send and receive WRs of a QP with large fragments, which then has about 2 MiB on its way.
/// Each fits the power of two that a driver rounds it up to.
const LEAN_RINGS: (usize, usize) = (55, 63);
/// Those of a QP whose peer may yet turn out to be the C module, which obeys no credits.
const UNSURE_RINGS: (usize, usize) = (119, 255);

/// An RDMA read or write takes this many pages in each WR, if the device allows. More would double
/// the size of each entry in rxe's send queue.
const MAX_SEND_SGE: usize = 17;

/// What the peers that this host has connected to have been, as a guess at the next.
pub(crate) struct PeersMet {
    extended: AtomicFlag,
    plain: AtomicFlag,
}

impl PeersMet {
    pub(crate) fn new() -> Self {
        Self {
            extended: AtomicFlag::new(false),
            plain: AtomicFlag::new(false),
        }
    }

    pub(crate) fn note(&self, is_extended: bool) {
        let kind = if is_extended {
            &self.extended
        } else {
            &self.plain
        };
        kind.store(true, Relaxed);
    }

    fn are_all_extended(&self) -> bool {
        self.extended.load(Relaxed) && !self.plain.load(Relaxed)
    }
}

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

pub(crate) fn config(params: &QpParams, peers: &PeersMet) -> Config {
    let mut config = Config::default();
    config.max_send_wr = settings::send_ring();
    config.max_recv_wr = settings::recv_ring();
    if params.is_agreed != Some(false) && params.features.has(Features::LARGE_FRAGMENTS) {
        let is_sure = params.is_agreed.is_some() || peers.are_all_extended();
        // Without its window, nothing keeps a peer from overrunning a short ring.
        let is_lean = is_sure && params.features.has(Features::WINDOW);
        let (send, recv) = if is_lean { LEAN_RINGS } else { UNSURE_RINGS };
        config.max_send_wr = config.max_send_wr.min(send);
        config.max_recv_wr = config.max_recv_wr.min(recv);
    }
    config.max_send_sge = MAX_SEND_SGE;
    config.recv_data_len = params.fragment;
    config.max_unsignaled = settings::MAX_UNSIGNALED.get();
    config.context = settings::poll_context();
    config.register_read_sinks = settings::FORCE_READ_REGISTRATION.get();
    config
}
