// SPDX-License-Identifier: GPL-2.0

use crate::credits::Credits;
use crate::frame::Control;
use crate::header::{flags, Header};
use crate::outbound::{AckState, Bare, Outbound, Pace};
use crate::private_data::Features;
use crate::testing::{credits, flagged, message, terms};
use std::cell::Cell;

fn plain() -> Outbound {
    Outbound::new(&terms(Features::NONE), 9)
}

fn arrival(sequence: u64, flags: u8) -> AckState {
    let mut acks = AckState::default();
    acks.message(&flagged(message(sequence, 0), flags));
    acks
}

fn acknowledgement(peer_ack: u64) -> AckState {
    AckState {
        peer_ack,
        ..AckState::default()
    }
}

fn drain(outbound: &mut Outbound, credits: &Credits<Cell<u64>>) -> Vec<(Header, Bare)> {
    std::iter::from_fn(|| outbound.next_bare(credits))
        .take(100)
        .collect()
}

/// The ack, grant and kind of each frame that goes.
fn summary(outbound: &mut Outbound, credits: &Credits<Cell<u64>>) -> Vec<(u64, u8, Bare)> {
    let frames = drain(outbound, credits).into_iter();
    frames
        .map(|(header, kind)| (header.ack.get(), header.credit, kind))
        .collect()
}

#[test]
fn news_keeps_the_last_message_the_highest_ack_and_any_demand() {
    let mut acks = AckState::default();
    for (sequence, ack, flags) in [(4, 8, flags::ACK_REQUIRED), (5, 7, 0)] {
        let mut header = flagged(message(sequence, 0), flags);
        header.ack = ack.into();
        acks.frame(&header);
        acks.message(&header);
    }
    assert!(acks.heard && acks.ack_required);
    assert_eq!((acks.received, acks.peer_ack), (Some(5), 8));
}

#[test]
fn an_ack_that_nobody_asked_for_waits_for_the_tick() {
    let (mut outbound, credits) = (plain(), credits(None, None));
    assert!(!outbound.owes_ack());
    outbound.apply(&arrival(1, 0));
    outbound.apply(&AckState::default());
    assert!(outbound.owes_ack());
    assert_eq!(summary(&mut outbound, &credits), []);
    outbound.want_ack();
    assert_eq!(summary(&mut outbound, &credits), [(1, 0, Bare::Ack)]);
    assert!(!outbound.owes_ack());
}

#[test]
fn one_bare_ack_is_in_flight_and_the_next_covers_all_since() {
    let (mut outbound, credits) = (plain(), credits(None, None));
    outbound.apply(&arrival(1, flags::ACK_REQUIRED));
    assert_eq!(summary(&mut outbound, &credits), [(1, 0, Bare::Ack)]);
    outbound.apply(&arrival(2, flags::ACK_REQUIRED));
    outbound.apply(&arrival(3, 0));
    assert_eq!(summary(&mut outbound, &credits), []);
    outbound.ack_completed();
    assert_eq!(summary(&mut outbound, &credits), [(3, 0, Bare::Ack)]);
    outbound.ack_completed();
    assert_eq!(summary(&mut outbound, &credits), []);
}

#[test]
fn any_frame_carries_the_ack() {
    let mut outbound = plain();
    outbound.apply(&arrival(5, flags::ACK_REQUIRED));
    assert!(outbound.ack_is_wanted());
    let mut header = message(1, 0);
    outbound.stamp(&mut header, 3);
    assert_eq!((header.ack.get(), header.credit), (5, 3));
    assert_eq!(crate::testing::mainline::checksum(&header.to_bytes()), 0);
    assert_eq!(summary(&mut outbound, &credits(None, None)), []);
}

#[test]
fn no_other_frame_stands_in_for_an_ack_whose_completion_is_wanted() {
    let (mut outbound, credits) = (plain(), credits(None, None));
    outbound.want_completion();
    outbound.stamp(&mut message(1, 0), 0);
    assert!(outbound.has_bare(&credits));
    assert_eq!(summary(&mut outbound, &credits), [(0, 0, Bare::Ack)]);
    assert!(!outbound.has_bare(&credits));
}

#[test]
fn an_ack_without_a_credit_is_not_forgotten() {
    let (mut outbound, credits) = (plain(), credits(Some(1), Some(4)));
    outbound.apply(&arrival(1, flags::ACK_REQUIRED));
    assert_eq!(summary(&mut outbound, &credits), []);
    credits.received(1).unwrap();
    assert_eq!(summary(&mut outbound, &credits), [(1, 0, Bare::Ack)]);
}

#[test]
fn a_grant_that_is_due_goes_by_itself() {
    let credits = credits(Some(1), Some(2));
    credits.posted(2);
    assert_eq!(summary(&mut plain(), &credits), [(0, 2, Bare::Ack)]);
}

#[test]
fn hello_goes_first_and_is_not_displaced() {
    assert!(!plain().hello_is_pending());
    let mut outbound = Outbound::new(&terms(Features::ALL), 9);
    outbound.request_fillers(3);
    outbound.want_ack();
    assert_eq!(drain(&mut outbound, &credits(Some(1), Some(4))), []);
    assert!(outbound.hello_is_pending());
    let mut hello = Control::Hello { incarnation: 9 }.header();
    hello.seal();
    assert_eq!(
        drain(&mut outbound, &credits(Some(6), Some(4))),
        [(hello, Bare::Other)]
    );
    assert!(!outbound.hello_is_pending());
}

#[test]
fn fill_is_sent_once() {
    let mut outbound = plain();
    outbound.request_fillers(3);
    assert!(!outbound.hello_is_pending());
    let mut fill = Control::Fill { frames: 3 }.header();
    fill.seal();
    assert_eq!(
        drain(&mut outbound, &credits(Some(6), Some(6))),
        [(fill, Bare::Other)]
    );
}

#[test]
fn fillers_stop_before_the_last_credit_and_are_then_forgotten() {
    for (fillers, sent) in [(3, 3), (u16::MAX, 9)] {
        let (mut outbound, credits) = (plain(), credits(Some(10), Some(6)));
        outbound.apply(&AckState {
            fillers,
            ..AckState::default()
        });
        assert_eq!(
            summary(&mut outbound, &credits),
            vec![(0, 0, Bare::Other); sent]
        );
        credits.received(50).unwrap();
        assert_eq!(summary(&mut outbound, &credits), []);
    }
}

#[test]
fn a_message_is_held_only_behind_another_and_an_awaited_completion() {
    let paces = |outbound: &mut Outbound| [false, true].map(|awaited| outbound.pace(awaited));
    let mut outbound = plain();
    assert_eq!(paces(&mut outbound), [Pace::Send; 2]);
    outbound.sent(1);
    assert_eq!(paces(&mut outbound), [Pace::SendSignaled, Pace::Hold]);
    outbound.completed(1);
    assert_eq!(paces(&mut outbound), [Pace::Send; 2]);
    outbound.sent(2);
    outbound.apply(&acknowledgement(2));
    assert_eq!(paces(&mut outbound), [Pace::Send; 2]);
}

#[test]
fn completions_that_find_nothing_held_are_asked_for_less_and_less() {
    let mut outbound = plain();
    outbound.sent(1);
    let signaled = |outbound: &mut Outbound, count| {
        let asks = |_: &usize| outbound.pace(false) == Pace::SendSignaled;
        (0..count).filter(asks).collect::<Vec<_>>()
    };
    assert_eq!(signaled(&mut outbound, 50), [0, 1, 3, 7, 15, 31, 47]);
    assert_eq!(outbound.pace(true), Pace::Hold);
    outbound.sent(2);
    assert_eq!(
        signaled(&mut outbound, 4),
        [0usize; 0],
        "after a pack of one"
    );
    assert_eq!(
        [true; 2].map(|awaited| outbound.pace(awaited)),
        [Pace::Hold; 2]
    );
    assert_eq!(signaled(&mut outbound, 4), [0, 1, 3]);
}

#[test]
fn only_an_ack_acknowledges_and_acks_never_go_back() {
    let mut outbound = plain();
    assert!(!outbound.is_all_acknowledged());
    outbound.sent(2);
    outbound.completed(2);
    outbound.apply(&acknowledgement(1));
    assert!(!outbound.is_all_acknowledged());
    outbound.apply(&acknowledgement(2));
    outbound.apply(&acknowledgement(0));
    assert!(outbound.is_all_acknowledged());
    assert_eq!(outbound.peer_ack(), 2);
}
