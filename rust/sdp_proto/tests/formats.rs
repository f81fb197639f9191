// SPDX-License-Identifier: GPL-2.0

//! SDP's bytes, against literals.

use sdp_proto::frame::{Advert, Frame, Message, HEADER_LEN};
use sdp_proto::hello::{Buffers, Hello, HELLO_LEN};
use sdp_proto::Fault;

const BUFFERS: Buffers = Buffers {
    count: 16,
    size: 4112,
};

pub fn parse(bytes: &[u8]) -> Result<Frame, Fault> {
    let (header, rest) = bytes.split_at(HEADER_LEN.min(bytes.len()));
    Frame::parse(header, rest.len(), |body| {
        body.copy_from_slice(&rest[..body.len()])
    })
}

fn frame(message: Message, payload: usize) -> Frame {
    Frame {
        message,
        payload,
        urgent_pending: false,
        buffers: 0x0102,
        sequence: 0x03040506,
        ack: 0x0708090a,
    }
}

fn hello(source: &str, destination: &str) -> Hello {
    Hello {
        source: source.parse().unwrap(),
        destination: destination.parse().unwrap(),
        buffers: BUFFERS,
        wanted_size: 0x8010,
    }
}

#[test]
fn every_message_has_the_standard_bytes() {
    let advert = Advert {
        len: 9,
        key: 0x11,
        address: 0x22,
    };
    let advert_body = [0, 0, 0, 9, 0, 0, 0, 0x11, 0, 0, 0, 0, 0, 0, 0, 0x22];
    let cases: [(Message, usize, [u8; 2], &[u8]); 10] = [
        (Message::Data { urgent: false }, 0, [0xff, 0], &[]),
        (Message::Data { urgent: true }, 5, [0xff, 1], &[]),
        (Message::Advert(advert), 2, [0xfe, 0], &advert_body),
        (Message::ReadDone(258), 0, [0x06, 0], &[0, 0, 1, 2]),
        (Message::SendInstead, 0, [0x04, 0], &[]),
        (Message::Cancel, 0, [0x08, 0], &[]),
        (Message::Resize(258), 0, [0x0b, 0], &[0, 0, 1, 2]),
        (Message::Resized(258), 0, [0x0c, 0], &[0, 0, 1, 2]),
        (Message::Close, 0, [0x02, 0], &[]),
        (Message::Abort, 0, [0x03, 0], &[]),
    ];
    for (message, payload, start, body) in cases {
        let len = (16 + body.len() + payload) as u8;
        let fields = [1, 2, 0, 0, 0, len, 3, 4, 5, 6, 7, 8, 9, 10];
        let mut bytes = [&start[..], &fields, body].concat();
        assert_eq!(frame(message, payload).head().as_bytes(), bytes);
        bytes.resize(len.into(), 0);
        assert_eq!(parse(&bytes), Ok(frame(message, payload)));
    }
}

#[test]
fn wrong_lengths_and_kinds_are_refused() {
    let with = |kind: u8, claimed: u8, len: usize| {
        let mut bytes = vec![kind, 0, 0, 0, 0, 0, 0, claimed];
        bytes.resize(len, 0);
        parse(&bytes).map(drop)
    };
    for (kind, claimed, len) in [
        (0xff, 15, 15),
        (0xff, 20, 21),
        (0xff, 21, 20),
        (0x02, 17, 17),
        (0x06, 19, 19),
        (0x06, 21, 21),
        (0xfe, 31, 31),
    ] {
        assert_eq!(with(kind, claimed, len), Err(Fault::BadLength));
    }
    for kind in [0x00, 0x01, 0x05, 0x07, 0xfd] {
        assert_eq!(with(kind, 16, 16), Err(Fault::BadMessage));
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
    let kind_buffers_len_version_family_adverts_size_port_address = [
        (0, 1),
        (3, 2),
        (7, 91),
        (16, 0x12),
        (17, 0x50),
        (19, 0),
        (26, 0),
        (29, 0),
        (44, 127),
    ];
    for (at, byte) in kind_buffers_len_version_family_adverts_size_port_address {
        let mut bad = good;
        bad[at] = byte;
        assert_eq!(Hello::parse(&bad, None), None, "byte {at}");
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
