// SPDX-License-Identifier: GPL-2.0

use crate::frame::{Control, Frame, Reassembly};
use crate::handshake::{Negotiated, Refusal};
use crate::header::{flags, Header};
use crate::private_data::Features;
use crate::testing::{flagged, hex, message, seeded, terms};
use crate::{pack, Fault, MAX_MESSAGE};
use proptest::prelude::*;

const HELLO: Control = Control::Hello {
    incarnation: 0x0102_0304_0506_0708,
};
const FILL: Control = Control::Fill { frames: 0x0102 };

const fn piece(first: bool, last: bool) -> Result<Frame, Fault> {
    Ok(Frame::Fragment { first, last })
}

fn fresh(features: Features) -> Reassembly {
    Reassembly::new(&terms(features))
}

fn in_a_message(features: Features) -> Reassembly {
    let mut reassembly = fresh(features);
    assert_eq!(
        reassembly.accept(&message(7, 10000), 4096),
        piece(true, false)
    );
    reassembly
}

#[test]
fn control_frames_keep_their_layout() {
    for (control, body) in [
        (HELLO, "01 0102030405060708"),
        (FILL, "02 0000000000000102"),
    ] {
        let golden = format!(
            "{} 80 00 00000000 0000 {body} 00000000000000",
            "00".repeat(24)
        );
        assert_eq!(control.header().to_bytes()[..], hex(&golden));
    }
}

#[test]
fn a_first_fragment_is_judged_by_what_arrived() {
    for (len, arrived, expected) in [
        (0, 0, piece(true, true)),
        (0, 1, Err(Fault::LongFrame)),
        (100, 0, Err(Fault::ShortFrame)),
        (100, 99, Err(Fault::ShortFrame)),
        (100, 101, Err(Fault::LongFrame)),
        (4096, 4096, piece(true, true)),
        (4097, 4095, Err(Fault::ShortFrame)),
        (4097, 4097, Err(Fault::LongFrame)),
        (MAX_MESSAGE, 4096, piece(true, false)),
        (MAX_MESSAGE + 1, 4096, Err(Fault::OversizedMessage)),
        (u32::MAX as usize, 4096, Err(Fault::OversizedMessage)),
    ] {
        let verdict = fresh(Features::NONE).accept(&message(1, len), arrived);
        assert_eq!(verdict, expected, "{arrived} of {len}");
    }
}

#[test]
fn a_continuation_repeats_the_number_length_and_ports() {
    for offset in (0..8).chain(16..24) {
        let mut bytes = message(7, 10000).to_bytes();
        bytes[offset] ^= 1;
        let verdict = in_a_message(Features::NONE).accept(&Header::from_bytes(bytes), 4096);
        assert_eq!(verdict, Err(Fault::BadContinuation), "byte {offset}");
    }
}

#[test]
fn a_ping_and_its_answer_are_not_bare() {
    let (mut ping, mut pong) = (message(1, 0), message(2, 0));
    ping.destination_port = 0.into();
    pong.source_port = 0.into();
    for header in [ping, pong] {
        assert_eq!(fresh(Features::NONE).accept(&header, 0), piece(true, true));
    }
}

#[test]
fn a_congestion_map_has_one_length() {
    for len in [0, 1, 4096, 8191, 8192, 8193] {
        let mut map = flagged(Header::default(), flags::CONGESTION_MAP);
        map.len = len.into();
        let expected = if len == 8192 {
            piece(true, false)
        } else {
            Err(Fault::BadCongestionMap)
        };
        assert_eq!(
            fresh(Features::NONE).accept(&map, len.min(4096) as usize),
            expected
        );
    }
}

#[test]
fn hello_comes_first_and_once() {
    for (header, len) in [
        (Header::default(), 0),
        (message(1, 0), 0),
        (FILL.header(), 0),
        (pack::header(16), 16),
        (HELLO.header(), 1),
    ] {
        assert_eq!(
            fresh(Features::ALL).accept(&header, len),
            Err(Fault::BadControl)
        );
    }
    let mut reassembly = fresh(Features::ALL);
    assert_eq!(
        reassembly.accept(&HELLO.header(), 0),
        Ok(Frame::Control(HELLO))
    );
    assert_eq!(
        reassembly.accept(&FILL.header(), 0),
        Ok(Frame::Control(FILL))
    );
    assert_eq!(
        reassembly.accept(&HELLO.header(), 0),
        Err(Fault::BadControl)
    );
}

#[test]
fn a_control_frame_must_be_known_and_agreed() {
    let (mut unknown, mut huge) = (FILL.header(), FILL.header());
    unknown.extensions[0] = 3;
    huge.extensions[6] = 1;
    for header in [unknown, huge, HELLO.header()] {
        assert_eq!(
            fresh(Features::WINDOW).accept(&header, 0),
            Err(Fault::BadControl)
        );
    }
    let mut reassembly = fresh(Features::INCARNATION);
    reassembly.accept(&HELLO.header(), 0).unwrap();
    assert_eq!(reassembly.accept(&FILL.header(), 0), Err(Fault::BadControl));
}

#[test]
fn flags_that_were_not_agreed_mean_nothing() {
    let header = flagged(message(1, 16), flags::PACK | flags::CONTROL);
    assert_eq!(fresh(Features::NONE).accept(&header, 16), piece(true, true));
}

#[test]
fn a_pack_is_one_whole_frame_between_messages() {
    for (len, arrived, expected) in [
        (4096, 4096, Ok(Frame::Pack)),
        (4097, 4097, Err(Fault::BadPack)),
        (16, 0, Err(Fault::BadPack)),
        (32, 16, Err(Fault::ShortFrame)),
        (16, 32, Err(Fault::LongFrame)),
        (0, 0, Err(Fault::BadPack)),
    ] {
        assert_eq!(
            fresh(Features::PACK).accept(&pack::header(len), arrived),
            expected
        );
    }
    let verdict = in_a_message(Features::PACK).accept(&pack::header(16), 16);
    assert_eq!(verdict, Err(Fault::BadContinuation));
}

#[test]
fn the_manual_explains_every_fault_and_refusal() {
    let manual = include_str!("../../../docs/wire.md");
    let faults = Fault::ALL.iter().map(|fault| fault.name());
    for name in faults.chain(Refusal::ALL.iter().map(|refusal| refusal.name())) {
        assert!(manual.contains(&format!("| `{name}` |")), "{name}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn follows_messages_with_bare_and_control_frames_among_them(
        shift in 12..=15,
        lens in prop::collection::vec(
            prop_oneof![0..=MAX_MESSAGE, 0..9000usize, (0..9usize).prop_map(|n| n * 4096)], 1..8),
        seed: u64,
    ) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let fragment = 1usize << shift;
        let mut reassembly = Reassembly::new(&Negotiated { fragment, ..terms(Features::WINDOW) });
        for (sequence, len) in (1..).zip(lens) {
            let first = flagged(message(sequence, len), flags::ACK_REQUIRED);
            let pieces = len.div_ceil(fragment).max(1);
            for i in 0..pieces {
                let mut header = if i == 0 { first } else { message(sequence, len) };
                header.ack = (i as u64).into();
                let arrived = fragment.min(len - i * fragment);
                prop_assert_eq!(reassembly.accept(&header, arrived), piece(i == 0, i + 1 == pieces));
                match rng.u8(..4) {
                    0 => assert_eq!(reassembly.accept(&Header::default(), 0), Ok(Frame::Bare)),
                    1 => assert_eq!(reassembly.accept(&FILL.header(), 0), Ok(Frame::Control(FILL))),
                    _ => {}
                }
            }
            prop_assert_eq!(reassembly.message(), &first);
        }
    }
}
