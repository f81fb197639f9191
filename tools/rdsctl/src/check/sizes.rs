// SPDX-License-Identifier: GPL-2.0

//! The sizes at which an adapter or a module changes what it does.

use super::step::ZERO_COPY;
use rds_socket::MAX_MESSAGE;
use std::collections::BTreeSet;

const KIB: usize = 1024;
pub const PAGE: usize = 4 * KIB;
/// The most that various adapters send inline, header included.
const INLINE: [usize; 6] = [32, 48, 64, 96, 101, 128];
const RDS_HEADER: usize = 48;
const SDP_HEADER: usize = 16;
const FRAGMENTS: [usize; 4] = [4 * KIB, 8 * KIB, 16 * KIB, 32 * KIB];
/// The longest message that RDS packs with others, and the longest write that SDP calls small.
pub const SMALL: usize = 512;

/// Each limit, and one less and one more, in order.
fn round(limits: impl IntoIterator<Item = usize>) -> BTreeSet<usize> {
    let near = |limit: usize| limit.saturating_sub(1)..=limit + 1;
    limits.into_iter().flat_map(near).collect()
}

fn with_and_without(header: usize) -> impl Iterator<Item = usize> {
    let limits = INLINE.into_iter().chain(FRAGMENTS);
    limits.flat_map(move |limit| [limit, limit.saturating_sub(header)])
}

pub fn messages() -> BTreeSet<usize> {
    // A receiver keeps 78 bytes in place, copies 1 KiB, and takes 80 along with the header.
    let receiver = [78, KIB, PAGE + 80];
    // The last fragment of a long message can go inline too.
    let tails = INLINE.map(|limit| 32 * KIB + limit.saturating_sub(RDS_HEADER));
    let others = [0, SMALL, 64 * KIB, 256 * KIB, MAX_MESSAGE];
    let limits = with_and_without(RDS_HEADER).chain(receiver);
    round(limits.chain(tails).chain(others))
}

pub fn transfers() -> BTreeSet<usize> {
    // The small MRs have 2 pages, a WR has 17, and the sink of a read on iWARP has 64.
    let pages = [1, 2, 17, 64, 256].map(|count| count * PAGE);
    let mut all = round(INLINE.into_iter().chain(pages).chain([2, 8]));
    all.retain(|&len| len <= MAX_MESSAGE);
    all.extend([1001, 5 * PAGE + 7, MAX_MESSAGE / 2 + 3]);
    all
}

pub fn copied_writes() -> BTreeSet<usize> {
    let mut all = round(with_and_without(SDP_HEADER).chain([2, SMALL, 64 * KIB]));
    all.insert(ZERO_COPY - 1);
    all
}

pub fn zero_copy_writes() -> BTreeSet<usize> {
    // One advert covers 1 MiB, and carries 96 bytes itself.
    let mut all = round([ZERO_COPY, MAX_MESSAGE, MAX_MESSAGE + 96]);
    all.retain(|&len| len >= ZERO_COPY);
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_inline_limit_is_met_with_each_header() {
        assert!(messages().is_superset(&[0, 1, 52, 53, 54, MAX_MESSAGE + 1].into()));
        assert!(copied_writes().is_superset(&[84, 85, 86].into()));
        assert!(transfers().is_superset(&[1, 100, 101, 102, MAX_MESSAGE].into()));
    }
}
