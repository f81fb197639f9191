// SPDX-License-Identifier: GPL-2.0

//! The frames of an SDP connection whose program writes one advert and never reads.

use sdp_proto::conversation::Conversation;
use sdp_proto::credits::{Fill, MOST_BUFFERS};
use sdp_proto::frame::{Advert, Frame, Message, HEADER_LEN};
use sdp_proto::hello::Buffers;
use sdp_proto::Fault;

/// What both ends start with.
pub const BUFFERS: Buffers = Buffers { count: 4, size: 64 };
const MOST_SIZE: u32 = 255;
const LIMIT: usize = 100;
const ADVERT: Advert = Advert {
    len: 1000,
    key: 1,
    address: 0,
};

/// The input is frames, each after a byte that gives its length.
pub fn check(mut input: &[u8]) -> Result<(), Fault> {
    let mut talk = Conversation::new(BUFFERS, BUFFERS, false);
    let (mut posted, mut unread) = (BUFFERS.count, 0);
    talk.send(Message::Advert(ADVERT), 1, posted);
    talk.ask_for_size(MOST_SIZE);
    while let Some((&len, rest)) = input.split_first() {
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min(len.into()));
        let (header, rest) = bytes.split_at(HEADER_LEN.min(bytes.len()));
        let frame = Frame::parse(header, rest.len(), |body| {
            body.copy_from_slice(&rest[..body.len()])
        })?;
        assert_eq!(frame.head().as_bytes().len() + frame.payload, bytes.len());
        posted -= 1;
        talk.receive(&frame, posted, |asked, _| {
            asked.clamp(BUFFERS.size, MOST_SIZE)
        })?;
        unread += frame.payload;
        assert!(unread <= LIMIT + 3 * MOST_BUFFERS * MOST_SIZE as usize);
        assert!(talk.source.taken() <= ADVERT.len && talk.own_size() <= MOST_SIZE as usize);
        assert!(talk.peer_size() >= BUFFERS.size as usize);
        let fill = Fill {
            unread,
            limit: LIMIT,
            affordable: MOST_BUFFERS,
        };
        posted = posted.max(talk.wanted_buffers(fill) as u16);
        for answers in 0.. {
            let Some(message) = talk.next_control(posted).or(talk.next_update(posted)) else {
                break;
            };
            assert!(talk.credits() != 0 && answers < 4);
            talk.send(message, 0, posted);
        }
    }
    Ok(())
}
