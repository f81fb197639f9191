// SPDX-License-Identifier: GPL-2.0

//! The bytes of each message, against literals.

use super::*;

fn parse(bytes: &[u8]) -> Result<Frame, Fault> {
    let (header, rest) = bytes.split_at(BSDH_LEN.min(bytes.len()));
    Frame::parse(header, rest.len(), |body| {
        body.copy_from_slice(&rest[..body.len()])
    })
}

fn frame(message: Message, payload: usize) -> Frame {
    Frame {
        message,
        payload,
        urgent_pending: false,
        bufs: 0x0102,
        mseq: 0x03040506,
        mseq_ack: 0x0708090a,
    }
}

#[test]
fn every_message_has_the_standard_bytes() {
    let src_avail = SrcAvail {
        len: 9,
        rkey: 0x11,
        va: 0x22,
    };
    let src_avail_body = [0, 0, 0, 9, 0, 0, 0, 0x11, 0, 0, 0, 0, 0, 0, 0, 0x22];
    let cases: [(Message, usize, [u8; 2], &[u8]); 10] = [
        (Message::Data { urgent: false }, 0, [0xff, 0], &[]),
        (Message::Data { urgent: true }, 5, [0xff, 1], &[]),
        (Message::SrcAvail(src_avail), 2, [0xfe, 0], &src_avail_body),
        (Message::RdmaRdCompl(258), 0, [0x06, 0], &[0, 0, 1, 2]),
        (Message::SendSm, 0, [0x04, 0], &[]),
        (Message::SrcAvailCancel, 0, [0x08, 0], &[]),
        (Message::ChRcvBuf(258), 0, [0x0b, 0], &[0, 0, 1, 2]),
        (Message::ChRcvBufAck(258), 0, [0x0c, 0], &[0, 0, 1, 2]),
        (Message::DisConn, 0, [0x02, 0], &[]),
        (Message::AbortConn, 0, [0x03, 0], &[]),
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
