// SPDX-License-Identifier: GPL-2.0

//! The parts on an SDP connection.

use super::Done;
use crate::check::failure::{Result, Side};
use crate::check::image::Span;
use crate::check::session::Session;
use crate::check::sizes::{self, PAGE};
use crate::check::step::{SdpCounter, Step};
use std::collections::BTreeSet;
use std::time::Duration;

/// Four times SDP's send ring.
const WRAPPING_WRITES: usize = 4 * 48;
/// The offsets of the writer's buffer and of the reader's.
const PLACES: [(usize, usize); 2] = [(1, PAGE - 3), (PAGE - 1, 5)];

/// Runs `part` on a new connection, which must then close in good order.
pub fn connected(
    session: &mut Session,
    part: impl FnOnce(&mut Session) -> Result<Done>,
) -> Result<Done> {
    if let Some(side) = Side::BOTH
        .into_iter()
        .find(|&it| !session.facts(it).has_sdp)
    {
        return Ok(Done::Unsupported(format!(
            "sdp is not loaded on the {side}"
        )));
    }
    let port = session.call(Side::Server, Step::Listen)?;
    session.run(Side::Client, Step::Connect(port))?;
    session.run(Side::Server, Step::Accept)?;
    let done = part(session)?;
    session.together(Side::Client, Step::Finish, Step::Finish)?;
    Ok(done)
}

fn each_way(session: &mut Session, len: usize, (from, to): (usize, usize)) -> Result {
    for writer in Side::BOTH {
        let number = session.numbers(1);
        let write = Step::Write(Span { offset: from, len }, number);
        let read = Step::Read(Span { offset: to, len }, number);
        session.together(writer, write, read).map_err(|it| {
            it.during(format!(
                "{len} bytes from the {writer}, offsets {from} and {to}"
            ))
        })?;
    }
    Ok(())
}

fn sweep(session: &mut Session, sizes: BTreeSet<usize>) -> Result<String> {
    for &len in &sizes {
        PLACES
            .into_iter()
            .try_for_each(|place| each_way(session, len, place))?;
    }
    let largest = sizes.last().unwrap_or(&0);
    Ok(format!("{} sizes, up to {largest} bytes", sizes.len()))
}

/// Also returns whether `counter` rose on each host, where it can be read.
fn counting<T>(
    session: &mut Session,
    counter: SdpCounter,
    work: impl FnOnce(&mut Session) -> Result<T>,
) -> Result<(T, [Option<bool>; 2])> {
    let before: [Option<u64>; 2] = session.call_both(Step::Count(counter))?;
    let value = work(session)?;
    let after: [Option<u64>; 2] = session.call_both(Step::Count(counter))?;
    Ok((value, [0, 1].map(|host| Some(after[host]? > before[host]?))))
}

pub fn sizes(session: &mut Session) -> Result<Done> {
    sweep(session, sizes::copied_writes()).map(Done::Pass)
}

pub fn zero_copy(session: &mut Session) -> Result<Done> {
    let work = |it: &mut Session| sweep(it, sizes::zero_copy_writes());
    let (note, rose) = counting(session, SdpCounter::ZeroCopyBytes, work)?;
    let copier = Side::BOTH
        .into_iter()
        .find(|&side| rose[side as usize] == Some(false));
    Ok(match copier {
        Some(side) => Done::Unsupported(format!(
            "the data was right, but each write of the {side} was copied: \
             see net.sdp.zero_copy_threshold and RLIMIT_MEMLOCK"
        )),
        None if rose.contains(&None) => {
            Done::Pass(note + "; only root can see if they were copied")
        }
        None => Done::Pass(note),
    })
}

pub fn idle(session: &mut Session, time: Duration) -> Result<Done> {
    (0..WRAPPING_WRITES).try_for_each(|_| each_way(session, 200, PLACES[0]))?;
    let ((), rose) = counting(session, SdpCounter::Probes, |session| {
        session.call_both::<()>(Step::KeepAlive)?;
        session.idle(time);
        Ok(())
    })?;
    each_way(session, 200, PLACES[0]).map_err(|it| it.during("afterwards"))?;
    // One host's probes can keep the other from sending any.
    if rose == [Some(false); 2] {
        return Ok(Done::Unsupported(
            "the connection lasted, but neither host sent a probe".into(),
        ));
    }
    Ok(Done::Pass(format!(
        "no drop in {time:?} of silence with SO_KEEPALIVE"
    )))
}
