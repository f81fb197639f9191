// SPDX-License-Identifier: GPL-2.0

//! The parts that read and write the other host's memory.

use super::Done;
use crate::check::failure::{Failure, Result, Side};
use crate::check::image::{Content, Image, Span};
use crate::check::session::Session;
use crate::check::sizes::{self, PAGE};
use crate::check::step::{Batch, Direction, Remote, Step};
use rds_socket::MAX_MESSAGE;

#[derive(Clone, Copy)]
struct Case {
    len: usize,
    /// The offset of the initiator's buffer.
    local: usize,
    /// The offset of the owner's region.
    region: usize,
    /// The bytes of the region before the transfer.
    skip: usize,
}

fn cases() -> impl Iterator<Item = Case> {
    sizes::transfers().into_iter().flat_map(|len| {
        // Early in a page, across the end of one, and on the boundary that whole pages need.
        let mut places = vec![(1, 3, 0)];
        if len < MAX_MESSAGE / 2 {
            places.push((PAGE - 1, PAGE - 7, 4));
        }
        if len % PAGE == 0 {
            places.push((0, 0, 0));
        }
        let case = move |(local, region, skip)| Case {
            len,
            local,
            region,
            skip,
        };
        places.into_iter().map(case)
    })
}

/// Whether `failure` to register `len` bytes only means that the host's limits are too low.
fn is_over_limit(failure: &Failure, len: usize, memlock: Option<usize>) -> bool {
    match failure.errno {
        Some(libc::EMSGSIZE) => true,
        Some(libc::ENOMEM | libc::EPERM) => memlock.is_some_and(|limit| limit < len + 2 * PAGE),
        _ => false,
    }
}

/// Says why, if a host can lend no memory. Then neither starts an operation: the C module is such
/// a host, and some of the atomics that it starts end the connection.
pub fn obstacle(session: &mut Session) -> Result<Option<Done>> {
    let span = Span { offset: 0, len: 8 };
    for side in Side::BOTH {
        match session.call::<u64>(side, Step::Lend(span)) {
            Ok(_) => session.run(side, Step::Reclaim)?,
            Err(failure)
                if failure.errno == Some(libc::EOPNOTSUPP)
                    || is_over_limit(&failure, span.len, session.facts(side).memlock) =>
            {
                return Ok(Some(Done::Unsupported(failure.to_string())));
            }
            Err(failure) => return Err(failure),
        }
    }
    Ok(None)
}

/// Returns the owner's refusal, if the region is too large for it.
fn transfer(
    session: &mut Session,
    initiator: Side,
    direction: Direction,
    case: Case,
) -> Result<Option<Failure>> {
    let (owner, number, len) = (initiator.other(), session.numbers(1), case.len);
    let local = Span {
        offset: case.local,
        len,
    };
    let remote = Span {
        offset: case.region + case.skip,
        len,
    };
    let region = Span {
        offset: case.region,
        len: case.skip + len,
    };
    let ((source, from), (sink, to)) = match direction {
        Direction::Read => ((owner, remote), (initiator, local)),
        Direction::Write => ((initiator, local), (owner, remote)),
    };
    let original = Image::new(from, number, Content::Source);
    session.run(source, Step::Fill(original))?;
    session.run(sink, Step::Fill(Image::new(to, number, Content::EmptySink)))?;

    let memlock = session.facts(owner).memlock;
    let cookie = match session.call(owner, Step::Lend(region)) {
        Err(failure) if is_over_limit(&failure, region.len, memlock) => return Ok(Some(failure)),
        lent => lent?,
    };
    let offset = case.skip as u64;
    session.run(
        initiator,
        Step::Transfer(direction, local, Remote { cookie, offset }),
    )?;
    session.run(
        owner,
        Step::Receive(Batch {
            first: number,
            count: 1,
            size: 0,
        }),
    )?;
    // Until then the bytes may be in a bounce buffer.
    session.run(owner, Step::Reclaim)?;

    session.run(
        sink,
        Step::Verify(Image::new(to, number, Content::FullSink)),
    )?;
    session.run(source, Step::Verify(original))?;
    Ok(None)
}

pub fn transfers(session: &mut Session, direction: Direction) -> Result<Done> {
    if let Some(unsupported) = obstacle(session)? {
        return Ok(unsupported);
    }
    let (mut count, mut largest, mut refusals) = (0, 0, Vec::new());
    for case in cases() {
        let Case {
            len,
            local,
            region,
            skip,
        } = case;
        for initiator in Side::BOTH {
            let refusal = transfer(session, initiator, direction, case).map_err(|it| {
                it.during(format!(
                    "{len} bytes by the {initiator}, offsets {local} and {region}+{skip}"
                ))
            })?;
            match refusal {
                Some(refusal) => {
                    refusals.push(refusal.during(format!("{len} bytes at offset {region}")))
                }
                None => {
                    count += 1;
                    largest = len;
                }
            }
        }
    }
    let mut note = format!("{count} transfers, up to {largest} bytes");
    if let Some(first) = refusals.first() {
        note += &format!("; {} are unsupported, first on the {first}", refusals.len());
    }
    Ok(if count == 0 {
        Done::Unsupported(note)
    } else {
        Done::Pass(note)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lack_of_memory_is_excused_only_by_the_limit() {
        let excused = |errno, memlock| {
            let failure = Failure {
                errno: Some(errno),
                ..Failure::default()
            };
            is_over_limit(&failure, MAX_MESSAGE, memlock)
        };
        assert!(excused(libc::EMSGSIZE, None) && excused(libc::ENOMEM, Some(64 << 10)));
        assert!(!excused(libc::ENOMEM, Some(8 << 20)) && !excused(libc::ENOMEM, None));
        assert!(!excused(libc::EIO, Some(0)));
    }

    #[test]
    fn no_region_is_longer_than_rds_allows() {
        assert_eq!(cases().map(|it| it.skip + it.len).max(), Some(MAX_MESSAGE));
    }
}
