// SPDX-License-Identifier: GPL-2.0

//! The frames of an SDP connection whose program sends one SrcAvail and never reads, or of one
//! that is for a TCP stream and never becomes ready for it.

use sdp_proto::credits::{Fill, MAX_BUFS};
use sdp_proto::frame::{Frame, Message, SrcAvail, BSDH_LEN};
use sdp_proto::hello::Buffers;
use sdp_proto::sdp_state::{SdpState, CREDIT_UPDATE};
use sdp_proto::{Confirm, Fault};

/// What both ends start with.
pub const BUFFERS: Buffers = Buffers { count: 4, size: 64 };
/// What a Confirm must carry.
pub const PROOF: u64 = 0x0102_0304_0506_0708;
const MAX_SIZE: u32 = 255;
const LIMIT: usize = 100;
const SRC_AVAIL: SrcAvail = SrcAvail {
    len: 1000,
    rkey: 1,
    va: 0,
};

/// The input is a byte that chooses the kind of connection, and then frames, each after a byte
/// that gives its length.
pub fn check(input: &[u8]) -> Result<(), Fault> {
    let (kind, mut input) = input.split_first().unwrap_or((&0, input));
    let confirm = match kind % 4 {
        0 => Some(Confirm::Send(PROOF)),
        1 => Some(Confirm::Expect(PROOF)),
        _ => None,
    };
    let mut is_proved = confirm != Some(Confirm::Expect(PROOF));
    let mut sdp = SdpState::new(BUFFERS, BUFFERS, false);
    let (mut posted, mut unread) = (BUFFERS.count, 0);
    if let Some(confirm) = confirm {
        sdp.carry_tcp(confirm);
        sdp.send(CREDIT_UPDATE, 0, posted);
    } else {
        sdp.send(Message::SrcAvail(SRC_AVAIL), 1, posted);
    }
    sdp.ask_for_size(MAX_SIZE);
    while let Some((&len, rest)) = input.split_first() {
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min(len.into()));
        let (header, rest) = bytes.split_at(BSDH_LEN.min(bytes.len()));
        let frame = Frame::parse(header, rest.len(), |body| {
            body.copy_from_slice(&rest[..body.len()])
        })?;
        assert_eq!(frame.head().as_bytes().len() + frame.payload, bytes.len());
        posted -= 1;
        sdp.receive(&frame, posted, |asked, _| {
            asked.clamp(BUFFERS.size, MAX_SIZE)
        })?;
        is_proved |= frame.message == Message::Confirm(PROOF);
        assert!(is_proved || matches!(frame.message, CREDIT_UPDATE | Message::AbortConn));
        match confirm {
            Some(_) => assert!(frame.payload == 0 && !sdp.allows_data()),
            None => assert!(!frame.message.is_for_tcp()),
        }
        unread += frame.payload;
        assert!(unread <= LIMIT + 3 * MAX_BUFS * MAX_SIZE as usize);
        assert!(sdp.source().taken() <= SRC_AVAIL.len && sdp.own_size() <= MAX_SIZE as usize);
        assert!(sdp.peer_size() >= BUFFERS.size as usize);
        let fill = Fill {
            unread,
            limit: LIMIT,
            affordable: MAX_BUFS,
        };
        posted = posted.max(sdp.wanted_buffers(fill) as u16);
        for answers in 0.. {
            let message = match sdp.next_control(posted) {
                Some(message) => message,
                None if sdp.needs_update(posted) => CREDIT_UPDATE,
                None => break,
            };
            assert!(sdp.credits() != 0 && answers < 4);
            sdp.send(message, 0, posted);
        }
    }
    Ok(())
}
