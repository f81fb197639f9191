// SPDX-License-Identifier: GPL-2.0

//! The bytes of the handshake, against literals.

use super::*;

const BUFFERS: Buffers = Buffers {
    count: 16,
    size: 4112,
};

fn hello(source: &str, destination: &str) -> Hello {
    Hello {
        source: source.parse().unwrap(),
        destination: destination.parse().unwrap(),
        buffers: BUFFERS,
        wanted_size: 0x8010,
    }
}

#[test]
fn a_hello_has_the_standard_bytes() {
    let sent = hello("192.0.2.1:258", "192.0.2.2:80");
    let mut expected = [0; HELLO_LEN + 2];
    expected[..8].copy_from_slice(&[0, 0, 0, 16, 0, 0, 0, 92]);
    expected[16..30].copy_from_slice(&[0x22, 0x40, 0, 1, 0, 0, 0x80, 0x10, 0, 0, 0x10, 0x10, 1, 2]);
    expected[44..48].copy_from_slice(&[192, 0, 2, 1]);
    expected[60..64].copy_from_slice(&[192, 0, 2, 2]);
    expected[93] = 80;
    assert_eq!(sent.encode(), expected);
    assert_eq!(Hello::parse(&expected, None), Some(sent));
    assert_eq!(Hello::parse(&expected[..HELLO_LEN], Some(80)), Some(sent));
    assert_eq!(Hello::parse(&expected[..HELLO_LEN], None), None);

    let sent = hello("[2001:db8::1]:258", "[2001:db8::2]:80");
    assert_eq!(Hello::parse(&sent.encode(), None), Some(sent));
}

#[test]
fn a_bad_hello_is_refused() {
    let good = hello("192.0.2.1:1", "192.0.2.2:80").encode();
    let damage = [
        ("mid", 0, 1),
        ("bufs", 3, 2),
        ("len", 7, 91),
        ("version", 16, 0x12),
        ("IP version", 17, 0x50),
        ("MaxAdverts", 19, 0),
        ("buffer size", 26, 0),
        ("port", 29, 0),
        ("source", 44, 127),
    ];
    for (field, at, byte) in damage {
        let mut bad = good;
        bad[at] = byte;
        assert_eq!(Hello::parse(&bad, None), None, "{field}");
    }
    let mapped = hello("[::ffff:192.0.2.1]:1", "[2001:db8::2]:80");
    assert_eq!(Hello::parse(&mapped.encode(), None), None);
}

#[test]
fn a_hello_ack_has_the_standard_bytes() {
    let mut expected = [0; 196];
    expected[..8].copy_from_slice(&[1, 0, 0, 16, 0, 0, 0, 196]);
    expected[16..24].copy_from_slice(&[0x22, 0, 0, 1, 0, 0, 0x10, 0x10]);
    assert_eq!(BUFFERS.ack(), expected);
    assert_eq!(Buffers::parse_ack(&expected), Some(BUFFERS));
    assert_eq!(Buffers::parse_ack(&expected[..195]), None);
    expected[0] = 0;
    assert_eq!(Buffers::parse_ack(&expected), None);
}
