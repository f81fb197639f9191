// SPDX-License-Identifier: GPL-2.0

//! The dump of connections. It names no socket, port or user.

use crate::data_path::DataTransport;
use crate::link::LinkTransport;
use crate::netlink_uapi::{attribute, put_event, put_key};
use crate::queue_usage::QueueUsage;
use crate::status::{Failures, QpSummary, Snapshot};
use crate::transport::{Handle, Path, Rdma};
use kernel::prelude::*;
use kernel::str::CString;
use kernel::sync::SetOnce;
use kernel_ext::netlink::{Dump, Message, Request};
use kernel_ext::system::Time;
use rds::{PathId, State};
use rds_proto::private_data::Version;

pub(super) fn dump(_: &SetOnce<Handle>, _: &Request<'_>) -> Result<Dump<SetOnce<Handle>>> {
    let mut next = PathId::MIN;
    Dump::new(move |transport: &SetOnce<Handle>, _, message| {
        let Some(path) = transport.as_ref().and_then(|it| it.path_from(next)) else {
            return Ok(false);
        };
        put_connection(message, &path)?;
        next = path.id().successor();
        Ok(true)
    })
}

fn put_connection(message: &mut Message<'_>, path: &Path) -> Result {
    let status = Rdma::status(path).get();
    let queues = QueueUsage::of(Rdma::data_path(path));
    put_key(message, path)?;
    put_state(message, path.state(), &status)?;
    put_queues(message, &queues)?;
    if let Some(qp) = &status.qp {
        put_qp(message, qp, queues.credits)?;
    }
    put_traffic(message, path)?;
    put_failures(
        message,
        &status.drops,
        attribute::DROPS,
        attribute::LAST_DROP,
    )?;
    put_failures(
        message,
        &status.failed_attempts,
        attribute::FAILED_ATTEMPTS,
        attribute::LAST_FAILED_ATTEMPT,
    )?;
    for entry in status.history() {
        message.nest(attribute::HISTORY, |nest| {
            put_event(nest, entry)?;
            put_age(nest, entry.time)
        })?;
    }
    Ok(())
}

fn put_age(message: &mut Message<'_>, time: Time) -> Result {
    message.put_u64(attribute::AGE_MS, time.elapsed().as_millis() as u64)
}

fn put_state(message: &mut Message<'_>, state: State, status: &Snapshot) -> Result {
    let number = match state {
        State::Down | State::Closing => 0,
        State::Connecting => 1,
        State::Up => 2,
    };
    message.put_u8(attribute::STATE, number)?;
    if (state == State::Up) == status.last_event_is_up() {
        put_age(message, status.since)
    } else {
        // The worker has yet to record the change.
        message.put_u64(attribute::AGE_MS, 0)
    }
}

fn put_queues(message: &mut Message<'_>, queues: &QueueUsage) -> Result {
    if let Some(device) = &queues.device {
        message.put_str(attribute::DEVICE, device.name())?;
    }
    message.put_u32(attribute::SEND_RING_USED, queues.send_ring.used as u32)?;
    message.put_u32(attribute::SEND_RING_SIZE, queues.send_ring.size as u32)?;
    message.put_u32(attribute::RECV_RING_USED, queues.recv_ring.used as u32)?;
    message.put_u32(attribute::RECV_RING_SIZE, queues.recv_ring.size as u32)?;
    message.put_u64(attribute::MEMORY, queues.memory as u64)
}

fn put_qp(message: &mut Message<'_>, qp: &QpSummary, credits: Option<u32>) -> Result {
    let Version(major, minor) = qp.negotiated.version;
    let version = CString::try_from_fmt(fmt!("{major}.{minor}"))?;
    let features = CString::try_from_fmt(fmt!("{:?}", qp.negotiated.features))?;
    message.put_u32(attribute::QP, qp.qp_num)?;
    message.put_bytes(attribute::VERSION, version.to_bytes_with_nul())?;
    message.put_bytes(attribute::FEATURES, features.to_bytes_with_nul())?;
    message.put_u32(attribute::FRAGMENT, qp.negotiated.fragment as u32)?;
    if let Some(credits) = credits {
        message.put_u32(attribute::CREDITS, credits)?;
    }
    Ok(())
}

fn put_traffic(message: &mut Message<'_>, path: &Path) -> Result {
    let sent = path.sent();
    message.put_u64(attribute::SENT_MESSAGES, sent.messages)?;
    message.put_u64(attribute::SENT_BYTES, sent.bytes)?;
    let received = path.received();
    message.put_u64(attribute::RECEIVED_MESSAGES, received.messages)?;
    message.put_u64(attribute::RECEIVED_BYTES, received.bytes)?;
    let backlog = path.backlog();
    message.put_u64(attribute::QUEUED, backlog.queued)?;
    message.put_u64(attribute::UNACKED, backlog.unacked)?;
    message.put_flag(attribute::WAITING, backlog.has_user_message)
}

fn put_failures(message: &mut Message<'_>, failures: &Failures, each: u16, last: u16) -> Result {
    for (reason, count) in failures.by_reason() {
        message.nest(each, |nest| {
            nest.put_str(attribute::REASON, reason.name())?;
            nest.put_u32(attribute::COUNT, count)
        })?;
    }
    let Some((reason, time)) = failures.last else {
        return Ok(());
    };
    message.nest(last, |nest| {
        nest.put_str(attribute::REASON, reason.name())?;
        put_age(nest, time)
    })
}
