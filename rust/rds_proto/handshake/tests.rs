// SPDX-License-Identifier: GPL-2.0

use crate::handshake::{Negotiated, Offer, Refusal, REJECT_DATA};
use crate::private_data::{Features, PrivateData, Version};
use crate::testing::mainline;
use crate::testing::{every_extension_setting, high, low};
use crate::MAX_RING;

const FULL: Offer = Offer {
    extensions: Some(Features::ALL),
    device_fragment: usize::MAX,
    flow_control: false,
    may_discard: false,
};

fn offers(device_fragment: usize) -> impl Iterator<Item = Offer> {
    every_extension_setting().flat_map(move |extensions| {
        [false, true].map(|flow_control| Offer {
            extensions,
            device_fragment,
            flow_control,
            may_discard: false,
        })
    })
}

fn parse(bytes: &[u8]) -> PrivateData {
    PrivateData::parse(bytes, false).unwrap()
}

fn bytes(data: PrivateData) -> Vec<u8> {
    let mut bytes = data.encode().as_bytes().to_vec();
    bytes.resize(56, 0);
    bytes
}

fn assert_plain(terms: &Negotiated) {
    assert_eq!((terms.extended, terms.features), (false, Features::NONE));
}

/// UEK's private data: mainline's, with a fragment size and working credits.
fn uek(version: [u8; 2], fragment: u16, credits: u32) -> PrivateData {
    let mut bytes = mainline::private_data(2, 1, version);
    bytes[14..16].copy_from_slice(&fragment.to_be_bytes());
    bytes[24..28].copy_from_slice(&credits.to_be_bytes());
    parse(&bytes)
}

fn uek_fragment(private_data: &[u8]) -> usize {
    match u16::from_be_bytes([private_data[14], private_data[15]]) {
        0 => 4096,
        size @ (8192 | 16384) if private_data[8..10] == [4, 1] => size.into(),
        size => panic!("UEK knows no fragment of {size} in this version"),
    }
}

#[test]
fn two_of_ours_agree_whatever_each_offers() {
    for initiator in offers(1 << 20) {
        for responder in offers(20000) {
            for oldest in [false, true] {
                let request = parse(&bytes(initiator.request(low(), 0, 5, oldest)));
                let answered = responder.answer(&request).unwrap();
                let reply = parse(&bytes(answered.private_data(high(), 0, 6)));
                let concluded = initiator.conclude(&reply).unwrap();

                let extended = initiator.extensions.is_some() && responder.extensions.is_some();
                let features = initiator.features().common(responder.features());
                let large = features.has(Features::LARGE_FRAGMENTS);
                let newest = initiator.extensions.is_some() && !oldest;
                let initiator_grants = initiator.flow_control || features.has(Features::WINDOW);
                let responder_grants = initiator_grants || responder.flow_control;
                let expected = |grants, send_credits| Negotiated {
                    version: if newest { Version::V4_1 } else { Version::V3_1 },
                    fragment: if large { 16384 } else { 4096 },
                    extended,
                    features,
                    send_credits,
                    grants,
                    may_discard: false,
                };
                let case = format!("{initiator:?} to {responder:?}");
                assert_eq!(
                    concluded,
                    expected(initiator_grants, responder_grants.then_some(6)),
                    "{case}"
                );
                assert_eq!(
                    answered,
                    expected(responder_grants, initiator_grants.then_some(5)),
                    "{case}"
                );
            }
        }
    }
}

#[test]
fn both_ends_learn_that_either_device_may_discard_frames() {
    for ends in [[false, false], [true, false], [false, true]] {
        let [initiator, responder] = ends.map(|may_discard| Offer {
            may_discard,
            ..FULL
        });
        let request = bytes(initiator.request(low(), 0, 5, false));
        assert_eq!(request[29], if ends[0] { 0x9f } else { 0x1f });
        let answered = responder.answer(&parse(&request)).unwrap();
        let reply = parse(&bytes(answered.private_data(high(), 0, 6)));
        let concluded = initiator.conclude(&reply).unwrap();
        assert_eq!(
            [answered.may_discard, concluded.may_discard],
            [ends.contains(&true); 2]
        );
    }
}

#[test]
fn without_extensions_the_request_is_the_c_modules() {
    let offer = Offer {
        extensions: None,
        ..FULL
    };
    let request = bytes(offer.request(low(), 0, 1024, false));
    assert_eq!(request, mainline::private_data(1, 2, mainline::V3_1));
}

#[test]
fn the_c_module_accepts_every_request() {
    for offer in offers(usize::MAX) {
        for (oldest, posted) in [(false, 4), (true, 1024), (false, MAX_RING as u16)] {
            let request = bytes(offer.request(low(), 0, posted, oldest));
            let version = mainline::accepted_version(&request).unwrap();
            let obeyed = mainline::obeyed_credits(&request, true);
            let reply = parse(&mainline::private_data(2, 1, version));
            let terms = offer.conclude(&reply).unwrap();
            assert_plain(&terms);
            assert_eq!([terms.version.0, terms.version.1], version);
            assert_eq!((terms.fragment, terms.send_credits), (4096, None));
            // Its reply does not show that it obeys, so it would starve unless we went on granting.
            assert_eq!(obeyed, terms.grants.then_some(posted.into()));
        }
    }
}

#[test]
fn the_c_module_gets_the_reply_that_it_would_give() {
    for offer in offers(usize::MAX) {
        for version in [[3, 1], [4, 0], [4, 1]] {
            let request = mainline::private_data(2, 1, version);
            let terms = offer.answer(&parse(&request)).unwrap();
            assert_plain(&terms);
            assert_eq!((terms.fragment, terms.send_credits), (4096, None));
            let agreed = mainline::accepted_version(&request).unwrap();
            let mut expected = mainline::private_data(1, 2, agreed);
            expected[27] = if offer.flow_control { 200 } else { 0 };
            assert_eq!(bytes(terms.private_data(low(), 0, 200)), expected);
        }
    }
}

#[test]
fn versions_are_judged_as_the_c_module_does_but_for_3_0() {
    for case in 0..6 * 4 * 8 {
        let (major, minor, mask) = (case / 32, case / 8 % 4, case % 8);
        let mut request = mainline::private_data(2, 1, [major, minor]);
        request[11] = mask;
        let expected = mainline::accepted_version(&request).filter(|_| major != 0);
        let answer = FULL.answer(&parse(&request));
        assert_eq!(
            answer.map(|t| [t.version.0, t.version.1]),
            expected.ok_or(Refusal::Version)
        );

        let known = matches!((major, minor), (3, 1) | (4, 0 | 1));
        let refusal = FULL.conclude(&parse(&request)).err();
        assert_eq!(refusal, (!known).then_some(Refusal::Version));
    }
}

#[test]
fn uek_and_we_take_the_smaller_fragment_in_both_roles() {
    for offer in [4096, 8192, 16384, 65536].into_iter().flat_map(offers) {
        for theirs in [4096, 8192, 16384] {
            let field = |size: usize| if size == 4096 { 0 } else { size as u16 };
            let expected = theirs.min(offer.fragment());

            let terms = offer.answer(&uek([4, 1], field(theirs), 0)).unwrap();
            assert_plain(&terms);
            assert_eq!(terms.fragment, expected);
            assert_eq!(
                uek_fragment(&bytes(terms.private_data(low(), 0, 6))),
                expected
            );

            for oldest in [false, true] {
                let request = bytes(offer.request(low(), 0, 6, oldest));
                let chosen = theirs.min(uek_fragment(&request));
                assert_eq!(chosen, if oldest { 4096 } else { expected });
                let version = mainline::accepted_version(&request).unwrap();
                let terms = offer.conclude(&uek(version, field(chosen), 0)).unwrap();
                assert_eq!(terms.fragment, chosen);
            }
        }
    }
}

#[test]
fn other_uses_of_the_fragment_field_mean_4096() {
    for (version, size) in [
        ([3, 1], 16384),
        ([4, 0], 8192),
        ([4, 1], 32768),
        ([4, 1], 1),
    ] {
        assert_eq!(
            FULL.conclude(&uek(version, size, 0)).unwrap().fragment,
            4096
        );
    }
}

#[test]
fn a_peer_that_grants_credits_is_granted_some() {
    for (credits, taken) in [
        (1, 1),
        (1024, 1024),
        (65536, MAX_RING),
        (u32::MAX, MAX_RING),
    ] {
        let terms = FULL.answer(&uek([4, 1], 0, credits)).unwrap();
        assert_eq!(
            (terms.send_credits, terms.grants),
            (Some(taken as u16), true)
        );
    }
}

#[test]
fn the_fragment_offered_is_a_power_of_two_that_the_device_can_take() {
    let offered = |device_fragment| {
        Offer {
            device_fragment,
            ..FULL
        }
        .fragment()
    };
    let sizes = [0, 4096, 8191, 8192, 32767, 32768, usize::MAX];
    assert_eq!(
        sizes.map(offered),
        [4096, 4096, 4096, 8192, 16384, 32768, 32768]
    );
}

#[test]
fn an_extension_that_cannot_work_is_malformed() {
    for value in 0..=u8::MAX {
        let answer_with = |offset: usize| {
            let mut request = bytes(FULL.request(high(), 0, 6, false));
            request[offset] = value;
            FULL.answer(&parse(&request))
        };
        let fragment = (12..64).contains(&value).then(|| 1 << value.min(15));
        assert_eq!(
            answer_with(30).map(|t| t.fragment),
            fragment.ok_or(Refusal::Malformed)
        );
        let credits = (value >= 2).then_some(Some(value.into()));
        assert_eq!(
            answer_with(31).map(|t| t.send_credits),
            credits.ok_or(Refusal::Malformed)
        );
    }
}

#[test]
fn the_lane_and_the_ack_are_passed_on() {
    let mut key = low();
    key.tos = 7;
    let request = FULL.request(key, 99, 6, false);
    assert_eq!(
        (request.source, request.destination),
        (key.local, key.remote)
    );
    assert_eq!((request.tos, request.ack), (7, 99));
}

#[test]
fn the_c_module_retries_after_our_rejection() {
    assert_eq!(i32::from_ne_bytes(REJECT_DATA), 1);
}
