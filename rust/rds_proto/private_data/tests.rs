// SPDX-License-Identifier: GPL-2.0

use crate::handshake::ConnKey;
use crate::private_data::Serial;
use crate::private_data::{Extension, Features, PrivateData, Version, MAX_LEN};
use crate::testing::{conn_key, hex, low, seeded};
use proptest::prelude::*;

const AFTER_ADDRESSES: &str = "04 01 0003 05 00 4000 0102030405060708 0a0b0c0d";

fn sample(key: ConnKey, extension: Option<Extension>) -> PrivateData {
    PrivateData {
        source: key.local,
        destination: key.remote,
        version: Version::V4_1,
        minor_mask: 3,
        tos: 5,
        fragment: 16384,
        ack: 0x0102_0304_0506_0708,
        credits: 0x0a0b_0c0d,
        extension,
    }
}

fn assert_golden(data: PrivateData, golden: &str) {
    assert_eq!(data.encode().as_bytes(), hex(golden));
    assert_eq!(
        PrivateData::parse(&hex(golden), data.source.is_ipv6()),
        Some(data)
    );
}

#[test]
fn ipv4_has_the_layout_of_the_c_structure() {
    let golden = format!("c0000201 c0000202 {AFTER_ADDRESSES} 00000000");
    assert_golden(sample(low(), None), &golden);
}

#[test]
fn ipv6_has_the_layout_of_the_c_structure() {
    let prefix = "20010db8 00000000 00000000 000000";
    let golden = format!("{prefix}01 {prefix}02 {AFTER_ADDRESSES} 00000000");
    assert_eq!(hex(&golden).len(), MAX_LEN);
    assert_golden(
        sample(conn_key("2001:db8::1", "2001:db8::2"), None),
        &golden,
    );
}

#[test]
fn the_extension_fills_the_padding() {
    let extension = Extension {
        features: Features::ALL,
        may_discard: false,
        fragment_shift: 15,
        credits: 6,
        serial: Serial::NONE,
    };
    let golden = format!("c0000201 c0000202 {AFTER_ADDRESSES} a1 1f 0f 06");
    let data = sample(low(), Some(extension));
    assert_golden(data, &golden);
    let numbered = golden.replace("05 00 4000", "05 77 4000");
    assert_golden(data.with_serial(Serial(0x77)), &numbered);
}

#[test]
fn without_the_marker_a_serial_is_neither_sent_nor_heeded() {
    let (plain, golden) = (
        sample(low(), None),
        format!("c0000201 c0000202 {AFTER_ADDRESSES} 00000000"),
    );
    assert_golden(plain.with_serial(Serial(0x77)), &golden);
    let numbered = hex(&golden.replace("05 00 4000", "05 77 4000"));
    assert_eq!(PrivateData::parse(&numbered, false), Some(plain));
}

#[test]
fn only_the_marker_shows_an_extension_and_unknown_bits_are_ignored() {
    for marker in 0..=u8::MAX {
        let bytes = hex(&format!(
            "c0000201 c0000202 {AFTER_ADDRESSES} {marker:02x} ff 0f 06"
        ));
        let extension = PrivateData::parse(&bytes, false).unwrap().extension;
        assert_eq!(
            extension.map(|e| e.features),
            (marker == 0xa1).then_some(Features::ALL)
        );
    }
}

#[test]
fn needs_the_whole_structure_and_ignores_the_rest() {
    for len in 0..200 {
        let bytes = vec![0; len];
        assert_eq!(PrivateData::parse(&bytes, false).is_some(), len >= 32);
        assert_eq!(PrivateData::parse(&bytes, true).is_some(), len >= 56);
    }
}

#[test]
fn features_keep_their_bits_and_names() {
    let name = |bits| format!("{:?}", Features::from_bits(bits));
    let names = [
        "none",
        "pack",
        "window",
        "heartbeat",
        "incarnation",
        "large_fragments",
    ];
    assert_eq!([0, 1, 2, 4, 8, 16].map(name), names);
    assert_eq!(name(0xff), names[1..].join(","));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn survives_a_round_trip(mut bytes: [u8; MAX_LEN], ipv6: bool, marked: bool) {
        if marked {
            bytes[if ipv6 { 52 } else { 28 }] = 0xa1;
        }
        let data = PrivateData::parse(&bytes, ipv6).unwrap();
        prop_assert_eq!(PrivateData::parse(data.encode().as_bytes(), ipv6), Some(data));
    }
}
