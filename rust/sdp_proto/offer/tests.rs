// SPDX-License-Identifier: GPL-2.0

use super::*;

const KEY: Key = Key {
    active: 0x0102_0304,
    passive: 0xfffe_fdfc,
};
const BUFFERS: Buffers = Buffers {
    count: 16,
    size: 4112,
};

fn offers() -> [Offer; 2] {
    [
        ["192.0.2.1:40000", "192.0.2.2:80"],
        ["[2001:db8::1]:40000", "[2001:db8::2]:80"],
    ]
    .map(|[source, destination]| Offer {
        source: source.parse().unwrap(),
        destination: destination.parse().unwrap(),
        number: 7,
        nonce: 0x1122_3344_5566_7788,
    })
}

fn verified(bytes: &[u8], key: Key) -> Option<Offer> {
    Unverified::parse(bytes)?.verify(key)
}

#[test]
fn both_ends_agree() {
    for offer in offers() {
        let request = offer.encode(KEY, BUFFERS);
        assert_eq!(verified(&request[..HELLO_LEN], KEY), Some(offer));
        let (reply, confirm) = offer.answer(KEY, BUFFERS, 99);
        assert_eq!(Buffers::parse_ack(&reply), Some(BUFFERS));
        assert_eq!(offer.verify_answer(KEY, &reply), Some(confirm));
    }
}

#[test]
fn a_host_that_knows_no_offers_refuses_one() {
    let request = offers()[0].encode(KEY, BUFFERS);
    assert_eq!(Hello::parse(&request, None), None);
    assert_eq!(Hello::parse(&request, Some(OFFER_PORT)), None);
}

#[test]
fn each_half_of_the_key_is_needed() {
    let offer = offers()[0];
    for (active, passive) in [(1, 0), (0, 1)] {
        let wrong = Key {
            active: KEY.active ^ active,
            passive: KEY.passive ^ passive,
        };
        assert_eq!(verified(&offer.encode(wrong, BUFFERS), KEY), None);
        let (reply, _) = offer.answer(wrong, BUFFERS, 99);
        assert_eq!(offer.verify_answer(KEY, &reply), None);
    }
    assert_eq!(offer.verify_answer(KEY, &BUFFERS.ack()), None);
}

#[test]
fn no_changed_bit_makes_another_valid_offer() {
    for offer in offers() {
        let request = offer.encode(KEY, BUFFERS);
        for bit in 0..HELLO_LEN * 8 {
            let mut changed = request;
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(verified(&changed, KEY).is_none_or(|found| found == offer));
        }
    }
}

#[test]
fn a_proof_serves_for_one_exchange_and_one_role() {
    let offer = offers()[0];
    let (reply, confirm) = offer.answer(KEY, BUFFERS, 99);
    let next = Offer { nonce: 1, ..offer };
    assert_eq!(next.verify_answer(KEY, &reply), None);
    assert_ne!(offer.answer(KEY, BUFFERS, 100).1, confirm);

    // A listener that knows nothing sends the Offer's own proof back.
    let mut echo = BUFFERS.ack();
    echo[32..40].copy_from_slice(&offer.encode(KEY, BUFFERS)[80..88]);
    assert_eq!(offer.verify_answer(KEY, &echo), None);
}
