// SPDX-License-Identifier: GPL-2.0

use crate::header::{flags, Header, HEADER_LEN};
use crate::testing::mainline;
use crate::testing::{flagged, hex, message, seeded};
use crate::Fault;
use proptest::prelude::*;

/// Runs of 0x00 and 0xff are where carries go wrong.
fn header_bytes() -> impl Strategy<Value = [u8; HEADER_LEN]> {
    let word = prop_oneof![Just(0), Just(u64::MAX), Just(1), any::<u64>()];
    prop::array::uniform6(word).prop_map(|words| zerocopy::transmute!(words))
}

fn sealed(bytes: [u8; HEADER_LEN]) -> [u8; HEADER_LEN] {
    let mut header = Header::from_bytes(bytes);
    header.seal();
    header.to_bytes()
}

#[test]
fn has_the_layout_of_the_c_structure() {
    let mut header = flagged(message(0x0102_0304_0506_0708, 0x0009_0a0b), 0x06);
    header.ack = 0x1112_1314_1516_1718.into();
    header.credit = 0x7f;
    header.extensions = std::array::from_fn(|i| 0xe0 + i as u8);
    header.seal();
    let golden = "0102030405060708 1112131415161718 00090a0b 1001 2002 06 7f 00000000 1fba
                  e0e1e2e3e4e5e6e7e8e9eaebecedeeef";
    assert_eq!(mainline::checksum(&hex(golden)), 0);
    assert_eq!(header.to_bytes()[..], hex(golden));
}

#[test]
fn flags_have_mainlines_values_and_ours_take_the_free_bits() {
    use flags::*;
    let all = [
        CONGESTION_MAP,
        ACK_REQUIRED,
        RETRANSMITTED,
        RDMA_BYTES,
        PACK,
        CONTROL,
    ];
    assert_eq!(all, [0x01, 0x02, 0x04, 0x20, 0x40, 0x80]);
}

#[test]
fn a_congestion_map_has_no_other_flag() {
    for bits in 0..=u8::MAX {
        assert_eq!(
            flagged(Header::default(), bits).is_congestion_map(),
            bits == 1
        );
    }
}

#[test]
fn extension_headers_have_the_layout_of_the_c_structures() {
    for (is_write, direction) in [(true, "01"), (false, "02")] {
        let mut header = flagged(message(1, 0), flags::ACK_REQUIRED);
        header.announce_rdma(0xa1a2_a3a4, 0xb1b2_b3b4, is_write);
        let golden = format!("02 a1a2a3a4 04 b1b2b3b4 {direction} 000000 0000");
        assert_eq!(header.extensions[..], hex(&golden));
        assert_eq!(header.flags, 0x22);
    }
    let mut header = message(1, 0);
    header.extensions = [0xff; 16];
    header.offer_cookie(0xb1b2_b3b4_a1a2_a3a4);
    assert_eq!(
        header.extensions[..],
        hex("03 a1a2a3a4 b1b2b3b4 00000000000000")
    );
}

#[test]
fn a_cut_header_is_short() {
    for len in 0..HEADER_LEN {
        assert_eq!(Header::parse(&vec![0; len]), Err(Fault::ShortFrame));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn seals_as_the_reference_does(bytes in header_bytes()) {
        let mut expected = bytes;
        mainline::seal(&mut expected);
        prop_assert_eq!(sealed(bytes), expected);
        prop_assert_eq!(Header::parse(&expected).map(|it| it.to_bytes()), Ok(expected));
    }

    #[test]
    fn accepts_what_the_reference_accepts(bytes in header_bytes()) {
        prop_assert_eq!(Header::parse(&bytes).is_ok(), mainline::verifies(&bytes));
    }

    #[test]
    fn notices_any_flipped_bit(bytes in header_bytes(), bit in 0..HEADER_LEN * 8) {
        let mut bytes = sealed(bytes);
        bytes[bit / 8] ^= 1 << (bit % 8);
        prop_assume!(bytes[30..32] != [0, 0]);
        prop_assert_eq!(Header::parse(&bytes), Err(Fault::BadChecksum));
    }
}
