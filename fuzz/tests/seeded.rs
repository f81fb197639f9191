// SPDX-License-Identifier: GPL-2.0

//! A short pass over each fuzz target, with sound inputs that are then damaged at random.

use fastrand::Rng;
use rds_proto::frame::Control;
use rds_proto::handshake::{ConnKey, Offer, Refusal};
use rds_proto::header::{flags, Header};
use rds_proto::pack::{self, Record};
use rds_proto::private_data::Features;
use rds_proto::Fault;
use sdp_proto::frame::{Frame, Message, SrcAvail};
use sdp_proto::hello::Hello;
use std::collections::BTreeSet;
use wire_fuzz::{frames, handshake, packs, sdp_frames, sdp_hello, sdp_offer};

const RUNS: u64 = 20_000;

fn damage(input: &mut Vec<u8>, rng: &mut Rng) {
    for _ in 0..rng.u8(..4) {
        let at = rng.usize(..input.len());
        match rng.u8(..8) {
            0 => input.truncate(at + 1),
            1 => input[at] = 0,
            2 | 3 => input[at] = rng.u8(..),
            _ => input[at] ^= 1 << rng.u8(..8),
        }
    }
}

/// Every verdict that was reached, so that a pass which stays on the surface fails.
fn verdicts(
    sound: fn(&mut Rng) -> Vec<u8>,
    check: fn(&[u8]) -> Result<(), &'static str>,
) -> Vec<&'static str> {
    let verdict = |seed| {
        let mut rng = Rng::with_seed(seed);
        let mut input = sound(&mut rng);
        damage(&mut input, &mut rng);
        let verdict = std::panic::catch_unwind(|| check(&input));
        verdict
            .unwrap_or_else(|_| panic!("input {input:02x?}"))
            .err()
            .unwrap_or("accepted")
    };
    (0..RUNS)
        .map(verdict)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect()
}

fn message(sequence: u64, len: u32) -> Header {
    let mut header = Header::default();
    header.sequence = sequence.into();
    header.len = len.into();
    header.source_port = 1.into();
    header
}

fn private_data(rng: &mut Rng) -> Vec<u8> {
    let settings = rng.u8(..);
    let address = if settings & 1 == 0 {
        "192.0.2.1"
    } else {
        "2001:db8::1"
    }
    .parse()
    .unwrap();
    let key = ConnKey {
        local: address,
        remote: address,
        tos: 0,
    };
    let offer = Offer {
        extensions: rng.bool().then(|| Features::from_bits(rng.u8(..))),
        device_fragment: rng.usize(..50000),
        flow_control: rng.bool(),
        may_discard: rng.bool(),
    };
    let request = offer.request(key, 0, rng.u16(..300), rng.bool());
    [&[rng.u8(..), settings], request.encode().as_bytes()].concat()
}

fn stream(rng: &mut Rng) -> Vec<u8> {
    let settings = rng.u8(..);
    let fragment = 4096 << (settings & 3);
    let mut input = vec![Features::ALL.bits(), settings];
    for sequence in 0..8 {
        let mut header = match (sequence, rng.u8(..8)) {
            (0, _) => Control::Hello { incarnation: 1 }.header(),
            (_, 0) => Control::Fill {
                frames: rng.u16(..),
            }
            .header(),
            (_, 1) => Header::default(),
            (_, 2) => pack::header(rng.usize(..4096)),
            (_, 3) => {
                let mut map = message(0, 8192);
                map.flags = flags::CONGESTION_MAP;
                map
            }
            _ => message(sequence, rng.u32(..3 * fragment)),
        };
        header.credit = rng.u8(..3);
        // Most have no checksum, which would stop the damage at the door.
        if rng.u8(..8) == 0 {
            header.seal();
        }
        let len = header.len.get();
        for start in (0..len.max(1)).step_by(fragment as usize) {
            input.extend(header.to_bytes());
            input.extend((fragment.min(len - start) as u16).to_be_bytes());
        }
    }
    input
}

fn records(rng: &mut Rng) -> Vec<u8> {
    let mut input = Vec::new();
    for sequence in 0..rng.u64(1..6) {
        let len = rng.u32(..20);
        input.extend(
            Record::of(&message(sequence, len), 4096)
                .unwrap()
                .to_bytes(),
        );
        input.extend((0..len).map(|_| rng.u8(..)));
    }
    input
}

fn sdp_private_data(rng: &mut Rng) -> Vec<u8> {
    let address = ["192.0.2.1:1", "[2001:db8::1]:1"][rng.usize(..2)];
    let hello = Hello {
        source: address.parse().unwrap(),
        destination: address.parse().unwrap(),
        buffers: sdp_frames::BUFFERS,
        wanted_size: rng.u32(..),
    };
    if rng.bool() {
        hello.encode().to_vec()
    } else {
        hello.buffers.ack().to_vec()
    }
}

fn sdp_offer_or_answer(rng: &mut Rng) -> Vec<u8> {
    let (mut offer, key, buffers) = (sdp_offer::OFFER, sdp_offer::KEY, sdp_frames::BUFFERS);
    if rng.bool() {
        return offer.answer(key, buffers, rng.u64(..)).0.to_vec();
    }
    if rng.bool() {
        offer.source = "[2001:db8::1]:1".parse().unwrap();
        offer.destination = "[2001:db8::2]:2".parse().unwrap();
    }
    offer.number = rng.u32(..);
    offer.nonce = rng.u64(..);
    offer.encode(key, buffers).to_vec()
}

fn sdp_stream(rng: &mut Rng) -> Vec<u8> {
    let mut input = vec![rng.u8(..)];
    for mseq in 1..rng.u32(2..10) {
        let src_avail = SrcAvail {
            len: rng.u32(..100),
            rkey: 1,
            va: rng.u64(..),
        };
        let (message, payload) = match rng.u8(..18) {
            0 => (Message::SrcAvail(src_avail), rng.usize(..20)),
            1 => (Message::RdmaRdCompl(rng.u32(..1200)), 0),
            2 => (Message::SendSm, 0),
            3 => (Message::SrcAvailCancel, 0),
            4 => (Message::ChRcvBuf(rng.u32(..500)), 0),
            5 => (Message::ChRcvBufAck(rng.u32(..500)), 0),
            6 => (Message::DisConn, 0),
            7 => (Message::Confirm(sdp_frames::PROOF), 0),
            8 => (Message::Ready, 0),
            9 => (Message::Switch(rng.u32(..)), 0),
            10 => (Message::Switched, 0),
            _ => (Message::Data { urgent: rng.bool() }, rng.usize(..48)),
        };
        let frame = Frame {
            message,
            payload,
            urgent_pending: rng.u8(..8) == 0,
            bufs: rng.u16(..10),
            mseq,
            mseq_ack: 1,
        };
        let head = frame.head();
        input.push((head.as_bytes().len() + payload) as u8);
        input.extend(head.as_bytes());
        input.extend(vec![0; payload]);
    }
    input
}

#[test]
fn fuzz_sdp_hello() {
    let reached = verdicts(sdp_private_data, sdp_hello::check);
    assert_eq!(reached, ["accepted", "refused"]);
}

#[test]
fn fuzz_sdp_offer() {
    let reached = verdicts(sdp_offer_or_answer, sdp_offer::check);
    let expected = ["accepted", "bad_answer", "bad_hello", "bad_proof"];
    assert_eq!(reached, expected);
}

#[test]
fn fuzz_sdp_frames() {
    let faults = sdp_proto::Fault::ALL.iter().map(|fault| fault.name());
    let mut expected: Vec<_> = faults.chain(["accepted"]).collect();
    expected.sort();
    let reached = verdicts(sdp_stream, |input| {
        sdp_frames::check(input).map_err(sdp_proto::Fault::name)
    });
    assert_eq!(reached, expected);
}

#[test]
fn fuzz_handshake() {
    let reached = verdicts(private_data, |input| {
        handshake::check(input).map_err(Refusal::name)
    });
    assert_eq!(reached, ["accepted", "malformed", "version"]);
}

#[test]
fn fuzz_frames() {
    // Only the module knows what it has sent, and so whether an ack is bad.
    let faults = Fault::ALL.iter().filter(|&&fault| fault != Fault::BadAck);
    let mut expected: Vec<_> = faults
        .map(|fault| fault.name())
        .chain(["accepted"])
        .collect();
    expected.sort();
    assert_eq!(
        verdicts(stream, |input| frames::check(input).map_err(Fault::name)),
        expected
    );
}

#[test]
fn fuzz_packs() {
    let reached = verdicts(records, |input| packs::check(input).map_err(Fault::name));
    assert_eq!(reached, ["accepted", "bad_pack"]);
}
