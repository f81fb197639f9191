// SPDX-License-Identifier: GPL-2.0

//! A stream of frames through the header parser, the credits, reassembly and our answers.

use rds_proto::credits::Credits;
use rds_proto::frame::{Control, Frame, Reassembly};
use rds_proto::handshake::Negotiated;
use rds_proto::header::{Header, HEADER_LEN};
use rds_proto::outbound::{AckState, Outbound};
use rds_proto::private_data::{Features, Version};
use rds_proto::{Fault, BASE_FRAGMENT, CONGESTION_MAP_LEN, MAX_MESSAGE};
use std::cell::Cell;

/// The input for one frame: its header, and the length of its data as a big-endian `u16`.
pub const STEP_LEN: usize = HEADER_LEN + 2;

const POSTED: u16 = 6;
const SEND_RING: usize = 16;

/// The input is the extensions, the other terms, and [`STEP_LEN`] bytes for each frame.
pub fn check(input: &[u8]) -> Result<(), Fault> {
    let (&[features, settings], steps) = input.split_first_chunk().ok_or(Fault::ShortFrame)?;
    let [limited, grants, starved] = [4, 8, 16].map(|bit| settings & bit != 0);
    let terms = Negotiated {
        version: Version::V4_1,
        fragment: BASE_FRAGMENT << (settings & 3),
        extended: true,
        features: Features::from_bits(features),
        send_credits: limited.then_some(POSTED),
        grants,
        may_discard: false,
    };
    let credits = Credits::new(Cell::new(0));
    credits.reset(&terms, POSTED);
    let mut reassembly = Reassembly::new(&terms);
    let mut outbound = Outbound::new(&terms, 1);
    let mut model = Model {
        terms,
        greeted: !terms.features.has(Features::INCARNATION),
        partial: None,
    };

    for step in steps.chunks(STEP_LEN) {
        let header = *Header::parse(step)?;
        let data_len = step[HEADER_LEN..]
            .iter()
            .fold(0, |len, &b| len * 256 + usize::from(b));
        credits.received(header.credit)?;
        let frame = reassembly.accept(&header, data_len)?;
        model.follow(frame, &header, data_len);

        let mut acks = AckState::default();
        acks.frame(&header);
        match frame {
            Frame::Control(Control::Fill { frames }) => acks.fillers = frames,
            Frame::Fragment { last: true, .. } => acks.message(reassembly.message()),
            _ => {}
        }
        credits.posted((!starved).into());
        outbound.apply(&acks);
        for (answer, _) in std::iter::from_fn(|| outbound.next_bare(&credits)).take(SEND_RING) {
            assert_eq!(Header::parse(&answer.to_bytes()), Ok(&answer));
        }
        outbound.ack_completed();
        let balance = credits.balance();
        assert!(balance.granted() + balance.ungranted() <= POSTED);
    }
    Ok(())
}

/// What the module takes for granted about the frames that are accepted.
struct Model {
    terms: Negotiated,
    greeted: bool,
    /// The first header of an unfinished message, and how much of it has arrived.
    partial: Option<(Header, usize)>,
}

impl Model {
    fn follow(&mut self, frame: Frame, header: &Header, data_len: usize) {
        let is_hello = matches!(frame, Frame::Control(Control::Hello { .. }));
        assert_ne!(std::mem::replace(&mut self.greeted, true), is_hello);
        assert!(data_len <= self.terms.fragment);
        match frame {
            Frame::Bare | Frame::Control(Control::Hello { .. }) => assert_eq!(data_len, 0),
            Frame::Control(Control::Fill { .. }) => {
                assert!(self.terms.features.has(Features::WINDOW) && data_len == 0);
            }
            Frame::Pack => {
                assert!(self.terms.features.has(Features::PACK) && self.partial.is_none());
                assert_eq!(data_len, header.message_len());
            }
            Frame::Fragment { first, last } => {
                assert_eq!(first, self.partial.is_none());
                let (message, before) = self.partial.take().unwrap_or((*header, 0));
                let len = message.message_len();
                assert_eq!(
                    (header.sequence, header.len),
                    (message.sequence, message.len)
                );
                assert!(len <= MAX_MESSAGE);
                assert!(!message.is_congestion_map() || len == CONGESTION_MAP_LEN);
                if last {
                    assert_eq!(before + data_len, len);
                } else {
                    assert!(data_len == self.terms.fragment && before + data_len < len);
                    self.partial = Some((message, before + data_len));
                }
            }
        }
    }
}
