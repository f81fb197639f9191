// SPDX-License-Identifier: GPL-2.0

//! Brings a TCP socket with the ULP onto RDMA, and proves which way the measured bytes went.

use super::family::Family;
use super::workload::{Pattern, Workload};
use anyhow::{ensure, Context, Result};
use sdp_socket::Status;
use socket2::Socket;
use std::io::{Read, Write};
use std::time::{Duration, Instant};

/// Small, so that no buffer grows before the workload would make it.
const FILLER_BYTES: usize = 1024;
const LAST_FILLER: [u8; FILLER_BYTES] = [0; FILLER_BYTES];
const LEAST_PERCENT_BY_RDMA: u64 = 99;

fn status(socket: &Socket) -> Result<Status> {
    Status::of(socket).context("the socket has no ULP: is this end under sdp-run?")
}

/// Makes round trips until both directions are on RDMA.
pub fn send_until_moved(mut socket: &Socket, limit: Duration) -> Result<()> {
    let started = Instant::now();
    loop {
        let status = status(socket)?;
        let moved = status.sending && status.receiving;
        let why = status.why().unwrap_or("none");
        ensure!(
            moved || (["short", "offering", "none"].contains(&why) && started.elapsed() < limit),
            "the connection stays on TCP: {why}"
        );
        socket.write_all(if moved {
            &LAST_FILLER
        } else {
            &[1; FILLER_BYTES]
        })?;
        socket
            .read_exact(&mut [0])
            .context("the server did not answer: is its --family the same?")?;
        if moved {
            return Ok(());
        }
    }
}

pub fn answer_until_moved(mut socket: &Socket) -> Result<()> {
    let mut filler = [1; FILLER_BYTES];
    while filler != LAST_FILLER {
        socket
            .read_exact(&mut filler)
            .context("the connection did not move: see what the client says")?;
        socket.write_all(&[1])?;
    }
    Ok(())
}

/// Any other reason for staying would have spared it the count towards a move.
pub fn check_unmoved(socket: &Socket) -> Result<()> {
    let status = status(socket)?;
    ensure!(
        status.moves == 0 && status.why() == Some("short"),
        "the connection is not `short` but `{}`: raise net.sdp.move_after_bytes",
        status.why().unwrap_or("moved")
    );
    Ok(())
}

/// What must be shown of the measured phase.
pub enum Proof {
    Nothing,
    Unmoved,
    MovedSince(Status),
}

fn check_moved(before: &Status, after: &Status, workload: &Workload) -> Result<()> {
    let [_, measured] = workload.phases();
    let each_way: u64 = measured.map(|it| workload.size_of(it) as u64).sum();
    let ways = 1 + u64::from(workload.pattern == Pattern::RoundTrip);
    let by_rdma = (after.sent + after.received) - (before.sent + before.received);
    ensure!(
        by_rdma * 100 >= ways * each_way * LEAST_PERCENT_BY_RDMA,
        "only {by_rdma} of {} bytes went by RDMA; returns to TCP: {}",
        ways * each_way,
        after.returns
    );
    Ok(())
}

impl Proof {
    pub fn begin(family: Family, socket: &Socket) -> Result<Self> {
        Ok(match family {
            Family::Moved => Self::MovedSince(status(socket)?),
            Family::Unmoved => Self::Unmoved,
            _ => Self::Nothing,
        })
    }

    pub fn check(self, socket: &Socket, workload: &Workload) -> Result<()> {
        match self {
            Self::Nothing => Ok(()),
            Self::Unmoved => check_unmoved(socket),
            Self::MovedSince(before) => check_moved(&before, &status(socket)?, workload),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::workload::tests::workload;

    #[test]
    fn nearly_all_measured_bytes_must_have_moved() {
        let counted = |sent, received| {
            let mut status = Status::from([0; 56]);
            status.sent = sent;
            status.received = received;
            status
        };
        let proves = |flags, sent, received| {
            check_moved(&counted(500, 0), &counted(sent, received), &workload(flags)).is_ok()
        };
        let stream = "--size 100 --count 10";
        assert!(proves(stream, 1490, 0) && !proves(stream, 1489, 0));
        let round_trips = "--size 100 --count 10 --pattern round-trip";
        assert!(proves(round_trips, 1500, 1000) && !proves(round_trips, 1500, 0));
    }
}
