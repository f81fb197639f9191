// SPDX-License-Identifier: GPL-2.0

//! The parts that send plain RDS messages.

use super::rds::Sockets;
use super::Done;
use crate::check::failure::{Failure, Result, Side};
use crate::check::sizes::{self, PAGE, SMALL};
use crate::check::step::{Batch, Step};
use rds_socket::MAX_MESSAGE;
use std::time::Duration;

const WRAPS: usize = 4;
/// More than a default send ring holds.
const BURST: usize = 300;

/// The RDS core refuses it before it reaches the connection.
fn expect_refusal(sockets: &mut Sockets, size: usize) -> Result {
    let (first, count) = (0, 1);
    for side in Side::BOTH {
        match sockets
            .session
            .run(side, Step::Send(Batch { first, count, size }))
        {
            Err(failure) if failure.errno == Some(libc::EMSGSIZE) => {}
            Err(failure) => return Err(failure),
            Ok(()) => return Err(Failure::new(format!("{size} bytes were accepted")).on(side)),
        }
    }
    Ok(())
}

/// One at a time, so that none is packed with another.
pub fn sizes(sockets: &mut Sockets) -> Result<Done> {
    let (mut count, mut largest) = (0, 0);
    for size in sizes::messages() {
        if size > MAX_MESSAGE {
            expect_refusal(sockets, size)?;
        } else if size <= sockets.room {
            sockets.each_way(1, size)?;
            count += 1;
            largest = size;
        }
    }
    let mut note = format!("{count} sizes, up to {largest} bytes");
    if largest < MAX_MESSAGE {
        note += "; larger ones are unsupported: be root, or raise net.core.wmem_max to 1048576";
    }
    Ok(Done::Pass(note))
}

/// Sends at least `total` messages each way, and returns how many.
fn flood(sockets: &mut Sockets, total: usize, size: usize) -> Result<usize> {
    // A port that became congested would be announced on the hosts' other connections too.
    let count = (sockets.room / (size + 1)).clamp(1, BURST);
    let bursts = total.div_ceil(count);
    (0..bursts).try_for_each(|_| sockets.each_way(count as u16, size))?;
    Ok(bursts * count)
}

fn wrap_rings(sockets: &mut Sockets) -> Result<usize> {
    let [client, server] = Side::BOTH.map(|side| sockets.session.facts(side).send_ring());
    // Too long to be packed, so each takes an entry.
    flood(sockets, WRAPS * client.max(server), SMALL + 1)
}

pub fn bursts(sockets: &mut Sockets) -> Result<Done> {
    let mut count = wrap_rings(sockets)?;
    for (total, size) in [
        (BURST, 0),
        (BURST, 13),
        (BURST, SMALL),
        (64, PAGE + 1),
        (32, 8 * PAGE + 1),
    ] {
        if size <= sockets.room {
            count += flood(sockets, total, size)?;
        }
    }
    Ok(Done::Pass(format!("{count} messages each way")))
}

pub fn idle(sockets: &mut Sockets, time: Duration) -> Result<Done> {
    // An adapter can fail a probe only for what an earlier WR left in the same entry of its queue.
    let count = wrap_rings(sockets)?;
    sockets.session.idle(time);
    Ok(Done::Pass(format!(
        "no drop in {time:?} of silence after {count} messages each way"
    )))
}
