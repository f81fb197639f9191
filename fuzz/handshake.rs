// SPDX-License-Identifier: GPL-2.0

//! Private data, and the negotiation that follows from it.

use portable::probe_mr::ProbeMrDesc;
use rds_proto::handshake::{ConnKey, Negotiated, Offer, Refusal};
use rds_proto::private_data::{Features, PrivateData, Version};
use rds_proto::BASE_FRAGMENT;
use rds_proto::MAX_RING;

const POSTED: u16 = 6;

/// The input is our extensions, our other settings, and the peer's private data.
pub fn check(input: &[u8]) -> Result<(), Refusal> {
    let (&[features, settings], bytes) = input.split_first_chunk().ok_or(Refusal::Malformed)?;
    let [ipv6, initiated, extended, flow_control] = [1, 2, 4, 8].map(|bit| settings & bit != 0);
    let offer = Offer {
        extensions: extended.then_some(Features::from_bits(features)),
        device_fragment: usize::from(settings >> 4) * 3000,
        flow_control,
        may_discard: features & 0x80 != 0,
    };
    check_notice(bytes);
    let peer = PrivateData::parse(bytes, ipv6).ok_or(Refusal::Malformed)?;
    assert_eq!(
        PrivateData::parse(peer.encode().as_bytes(), ipv6),
        Some(peer)
    );

    let terms = if initiated {
        offer.conclude(&peer)
    } else {
        offer.answer(&peer)
    }?;
    check_workable(&terms, &offer, &peer);
    if !initiated {
        check_reply(&terms, &peer);
    }
    Ok(())
}

/// Random bytes would hardly ever end in the mark, so they are also tried with it.
fn check_notice(bytes: &[u8]) {
    let marked = [bytes, b"ulpprobe"].concat();
    assert_eq!(ProbeMrDesc::split(&marked).is_some(), bytes.len() >= 8);
    for data in [bytes, &marked] {
        if let Some((own, notice)) = ProbeMrDesc::split(data) {
            assert_eq!([own, &notice.encode()].concat(), data);
        }
    }
}

fn check_workable(terms: &Negotiated, offer: &Offer, peer: &PrivateData) {
    assert!([Version::V3_1, Version::V4_0, Version::V4_1].contains(&terms.version));
    assert!(terms.fragment.is_power_of_two());
    assert!((BASE_FRAGMENT..=offer.fragment()).contains(&terms.fragment));
    let theirs = peer.extension.map_or(Features::NONE, |e| e.features);
    assert_eq!(terms.features, offer.features().common(theirs));
    assert!(terms
        .send_credits
        .is_none_or(|credits| (1..=MAX_RING).contains(&credits.into())));
    if terms.features.has(Features::WINDOW) {
        assert!(terms.grants && terms.send_credits >= Some(2));
    }
}

/// An initiator that offered everything must read the same terms out of our reply.
fn check_reply(terms: &Negotiated, request: &PrivateData) {
    let key = ConnKey {
        local: request.destination,
        remote: request.source,
        tos: request.tos,
    };
    let initiator = Offer {
        extensions: Some(Features::ALL),
        device_fragment: usize::MAX,
        flow_control: false,
        may_discard: false,
    };
    let bytes = terms.private_data(key, 0, POSTED).encode();
    let reply = PrivateData::parse(bytes.as_bytes(), key.local.is_ipv6());
    let read = reply.and_then(|reply| initiator.conclude(&reply).ok());
    let shared = |terms: &Negotiated| {
        (
            terms.version,
            terms.fragment,
            terms.extended,
            terms.features,
        )
    };
    assert_eq!(read.as_ref().map(shared), Some(shared(terms)));
    assert_eq!(
        read.and_then(|read| read.send_credits),
        terms.grants.then_some(POSTED)
    );
}
