// SPDX-License-Identifier: GPL-2.0

//! The files `connections` and `reset` under `rds_rdma` in debugfs.

use crate::conn::Conn;
use crate::data_path::DataTransport;
use crate::link::LinkTransport;
use crate::queue_usage::QueueUsage;
use crate::reset::reset;
use crate::status::{Failures, QpSummary};
use crate::transport::{Handle, Path, Rdma};
use core::fmt::{self, Formatter};
use core::net::IpAddr;
use kernel::prelude::*;
use kernel::sync::SetOnce;
use kernel_ext::debugfs::{Directory, File};
use rdma_ulp::Device;
use rds::State;
use rds_proto::handshake::ConnKey;
use rds_proto::private_data::Version;

pub(crate) struct Files(Directory<SetOnce<Handle>>);

impl Files {
    /// They show no connection until [`Files::show`].
    pub(crate) fn new() -> Result<Self> {
        let files = [
            File::read_only(c"connections", list),
            File::write_only(c"reset", reset_named),
        ];
        Directory::new(c"rds_rdma", SetOnce::new(), files).map(Self)
    }

    pub(crate) fn show(&self, transport: Handle) {
        self.0.populate(transport);
    }
}

fn paths(transport: &SetOnce<Handle>) -> Result<KVVec<Path>> {
    transport.as_ref().map_or(Ok(KVVec::new()), Handle::paths)
}

fn list(transport: &SetOnce<Handle>, f: &mut Formatter<'_>) -> fmt::Result {
    for path in &paths(transport).map_err(|_| fmt::Error)? {
        describe(path, f)?;
    }
    Ok(())
}

fn describe(path: &Path, f: &mut Formatter<'_>) -> fmt::Result {
    let ConnKey { local, remote, tos } = Conn(path).key();
    let state = match path.state() {
        State::Up => "up",
        State::Connecting => "connecting",
        State::Down | State::Closing => "down",
    };
    write!(f, "local={local} remote={remote} tos={tos} state={state}")?;

    let status = Rdma::status(path).get();
    let queues = QueueUsage::of(Rdma::data_path(path));
    describe_queues(&queues, f)?;
    match status.qp {
        Some(qp) => describe_qp(&qp, queues.credits, f)?,
        None => f.write_str(" qp=0 version=none features=none fragment=0 credits=0")?,
    }
    describe_failures("drop", &status.drops, f)?;
    describe_failures("failed_attempt", &status.failed_attempts, f)?;
    writeln!(f)
}

fn describe_queues(queues: &QueueUsage, f: &mut Formatter<'_>) -> fmt::Result {
    let device = queues.device.as_ref().map_or("none", Device::name);
    write!(f, " device={device}")?;
    for (name, ring) in [("send", &queues.send_ring), ("recv", &queues.recv_ring)] {
        write!(f, " {name}_ring={}/{}", ring.used, ring.size)?;
    }
    write!(f, " memory={}", queues.memory)
}

fn describe_qp(qp: &QpSummary, credits: Option<u32>, f: &mut Formatter<'_>) -> fmt::Result {
    let Version(major, minor) = qp.negotiated.version;
    write!(f, " qp={} version={major}.{minor}", qp.qp_num)?;
    write!(f, " features={:?}", qp.negotiated.features)?;
    write!(f, " fragment={}", qp.negotiated.fragment)?;
    match credits {
        Some(credits) => write!(f, " credits={credits}"),
        None => f.write_str(" credits=unlimited"),
    }
}

fn describe_failures(kind: &str, failures: &Failures, f: &mut Formatter<'_>) -> fmt::Result {
    let (reason, age) = match failures.last {
        Some((reason, time)) => (reason.name(), time.elapsed().as_millis()),
        None => ("none", 0),
    };
    write!(f, " {kind}s={}", failures.total())?;
    write!(f, " last_{kind}={reason} last_{kind}_age_ms={age}")
}

/// Parses `LOCAL REMOTE TOS`, or `all`, which gives `None`.
fn parse_reset(text: &str) -> Result<Option<ConnKey>> {
    let address = |word: &str| match word.parse::<IpAddr>() {
        Ok(ip) => Ok(ip.to_canonical()),
        Err(_) => Err(EINVAL),
    };
    let mut words = text.split_ascii_whitespace();
    match (words.next(), words.next(), words.next(), words.next()) {
        (Some("all"), None, ..) => Ok(None),
        (Some(local), Some(remote), Some(tos), None) => Ok(Some(ConnKey {
            local: address(local)?,
            remote: address(remote)?,
            tos: tos.parse().map_err(|_| EINVAL)?,
        })),
        _ => Err(EINVAL),
    }
}

fn reset_named(transport: &SetOnce<Handle>, text: &str) -> Result {
    let key = parse_reset(text)?;
    let is_named = |path: &Path| key.is_none_or(|key| Conn(path).key() == key);
    let count = reset(transport.as_ref().ok_or(ENOENT)?, is_named)?;
    if count == 0 && key.is_some() {
        return Err(ENOENT);
    }
    Ok(())
}
