// SPDX-License-Identifier: GPL-2.0

//! The parts that change a word of the other host's memory.

use super::{rdma, Done};
use crate::check::failure::{Failure, Result, Side};
use crate::check::image::{Content, Image, Span};
use crate::check::session::Session;
use crate::check::sizes::PAGE;
use crate::check::step::{Remote, Step};
use rds_socket::rdma::Atomic::{self, CompareSwap, FetchAdd, MaskedCompareSwap, MaskedFetchAdd};
use rds_socket::rdma::STATUS_OTHER_ERROR;

/// No two bytes are alike, so a wrong byte order shows.
const OLD: u64 = 0x1122_3344_f566_7788;
const NEW: u64 = 0xa1b2_c3d4_e5f6_0718;

/// An operation, and what it makes of `OLD`.
type Case = (Atomic, u64);

pub const PLAIN: [Case; 5] = [
    (FetchAdd(5), OLD + 5),
    (FetchAdd(0xffff_ffff), OLD + 0xffff_ffff),
    (FetchAdd(u64::MAX), OLD - 1),
    (CompareSwap(OLD, NEW), NEW),
    (CompareSwap(OLD ^ (1 << 63), NEW), OLD),
];

/// With any of these masks, the plain operation would give something else.
pub const MASKED: [Case; 4] = [
    (MaskedFetchAdd(0xff, 0x80), 0x1122_3344_f566_7787),
    (
        MaskedFetchAdd(0x1_1000_0000, 1 << 31),
        0x1122_3345_0566_7788,
    ),
    (
        MaskedCompareSwap(0x88, NEW, 0xff, 0xff00),
        0x1122_3344_f566_0788,
    ),
    (
        MaskedCompareSwap(OLD, NEW, u64::MAX, 0xff << 56),
        0xa122_3344_f566_7788,
    ),
];

const FETCHED: Span = Span { offset: 40, len: 8 };
const REGION: Span = Span {
    offset: PAGE - 24,
    len: 24,
};
const TARGET: Span = Span {
    offset: PAGE - 8,
    len: 8,
};

/// Returns the initiator's refusal, if its device cannot do it.
fn operate(
    session: &mut Session,
    initiator: Side,
    (atomic, result): Case,
) -> Result<Option<Failure>> {
    let (owner, number) = (initiator.other(), session.numbers(2));
    let target = |value| Image::new(TARGET, number, Content::Word(value));
    let fetched = |value| Image::new(FETCHED, number + 1, Content::Word(value));
    session.run(owner, Step::Fill(target(OLD)))?;
    session.run(initiator, Step::Fill(fetched(!OLD)))?;
    let remote = Remote {
        cookie: session.call(owner, Step::Lend(REGION))?,
        offset: (TARGET.offset - REGION.offset) as u64,
    };
    let refusal = match session.run(initiator, Step::Atomic(atomic, FETCHED, remote)) {
        Ok(()) => None,
        Err(it) if it.status == Some(STATUS_OTHER_ERROR) || it.errno == Some(libc::EOPNOTSUPP) => {
            Some(it)
        }
        Err(failure) => return Err(failure),
    };
    // Until then the word may be in a bounce buffer.
    session.run(owner, Step::Reclaim)?;
    if refusal.is_some() {
        session.run(owner, Step::Verify(target(OLD)))?;
    } else {
        let old = session.run(initiator, Step::Verify(fetched(OLD)));
        old.map_err(|it| it.during("the old value"))?;
        let new = session.run(owner, Step::Verify(target(result)));
        new.map_err(|it| it.during("the result"))?;
    }
    Ok(refusal)
}

pub fn run(session: &mut Session, cases: &[Case]) -> Result<Done> {
    if let Some(unsupported) = rdma::obstacle(session)? {
        return Ok(unsupported);
    }
    for &case in cases {
        for initiator in Side::BOTH {
            let refusal = operate(session, initiator, case)
                .map_err(|it| it.during(format!("{:x?} by the {initiator}", case.0)))?;
            // A device that cannot start one may end the connection if it is the target of one.
            if let Some(refusal) = refusal {
                let what = "the device has no such operation".into();
                return Ok(Done::Unsupported(Failure { what, ..refusal }.to_string()));
            }
        }
    }
    Ok(Done::Pass(format!("{} operations each way", cases.len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No software device has the masked operations, so only this checks their results.
    fn model(atomic: Atomic) -> u64 {
        match atomic {
            FetchAdd(add) => model(MaskedFetchAdd(add, 0)),
            CompareSwap(compare, swap) => model(MaskedCompareSwap(compare, swap, !0, !0)),
            MaskedFetchAdd(add, ends) => {
                (OLD & !ends).wrapping_add(add & !ends) ^ ((OLD ^ add) & ends)
            }
            MaskedCompareSwap(compare, _, compared, _) if (OLD ^ compare) & compared != 0 => OLD,
            MaskedCompareSwap(_, swap, _, swapped) => (OLD & !swapped) | (swap & swapped),
        }
    }

    #[test]
    fn the_results_are_right_and_need_the_masks() {
        for (atomic, result) in PLAIN.into_iter().chain(MASKED) {
            assert_eq!(model(atomic), result, "{atomic:x?}");
            match atomic {
                MaskedFetchAdd(add, _) => assert_ne!(model(FetchAdd(add)), result),
                MaskedCompareSwap(a, b, ..) => assert_ne!(model(CompareSwap(a, b)), result),
                _ => {}
            }
        }
    }
}
