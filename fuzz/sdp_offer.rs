// SPDX-License-Identifier: GPL-2.0

//! The Offer of RDMA for a TCP connection, and its answer.

use core::net::{IpAddr, Ipv4Addr, SocketAddr};
use sdp_proto::hello::Buffers;
use sdp_proto::offer::{Key, Offer, Unverified, OFFER_PORT};

/// That of the TCP connection.
pub const KEY: Key = Key {
    active: 1,
    passive: 2,
};

/// What an answer must be for.
pub const OFFER: Offer = Offer {
    source: SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 1),
    destination: SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)), 2),
    number: 3,
    nonce: 4,
};

/// The input is private data, of a request or of a reply.
pub fn check(input: &[u8]) -> Result<(), &'static str> {
    let other_key = Key { active: 2, ..KEY };
    assert_eq!(OFFER.verify_answer(other_key, input), None);
    let confirm = OFFER.verify_answer(KEY, input);
    if Buffers::parse_ack(input).is_some() {
        return confirm.map(drop).ok_or("bad_answer");
    }
    let unverified = Unverified::parse(input).ok_or("bad_hello")?;
    let hello = unverified.hello;
    assert_ne!(hello.destination.port(), OFFER_PORT);
    assert_eq!(hello.source.is_ipv4(), hello.destination.is_ipv4());
    assert_eq!(unverified.verify(other_key), None);

    let offer = unverified.verify(KEY).ok_or("bad_proof")?;
    let again = Unverified::parse(&offer.encode(KEY, hello.buffers));
    assert_eq!(again.and_then(|again| again.verify(KEY)), Some(offer));
    let (answer, confirm) = offer.answer(KEY, hello.buffers, 5);
    assert_eq!(offer.verify_answer(KEY, &answer), Some(confirm));
    Ok(())
}
