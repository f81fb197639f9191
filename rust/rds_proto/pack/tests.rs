// SPDX-License-Identifier: GPL-2.0

use crate::header::Header;
use crate::pack::{self, Record, Unpacker, RECORD_LEN};
use crate::testing::{flagged, hex, message, seeded};
use crate::Fault;
use proptest::prelude::*;

type Item = Result<(Header, usize), Fault>;

fn unpack(bytes: &[u8]) -> Vec<Item> {
    // Indexing proves that nothing beyond the pack is asked for.
    Unpacker::new(bytes.len(), |at| bytes[at..at + RECORD_LEN].try_into().ok()).collect()
}

/// A pack, and what it should unpack to.
fn packed(messages: &[(u64, usize, u8)]) -> (Vec<u8>, Vec<Item>) {
    let (mut bytes, mut items) = (Vec::new(), Vec::new());
    for &(sequence, len, flags) in messages {
        let header = flagged(message(sequence, len), flags);
        let record = Record::of(&header, 4096).unwrap();
        items.push(Ok((header, bytes.len() + RECORD_LEN)));
        let end = bytes.len() + record.packed_len();
        bytes.extend(record.to_bytes());
        bytes.resize(end, 0xff);
    }
    (bytes, items)
}

fn messages() -> impl Strategy<Value = Vec<(u64, usize, u8)>> {
    let flags = prop::sample::select(vec![0, 2, 4, 6]);
    prop::collection::vec(
        (any::<u64>(), prop_oneof![0..3usize, 0..=512usize], flags),
        1..12,
    )
}

#[test]
fn records_and_the_header_keep_their_layout() {
    let (bytes, _) = packed(&[(0x0102_0304_0506_0708, 3, 6)]);
    assert_eq!(bytes, hex("0102030405060708 0003 1001 2002 06 00 ffffff"));
    let golden = format!(
        "{} 00000113 0000 0000 40 {}",
        "00".repeat(16),
        "00".repeat(23)
    );
    assert_eq!(pack::header(0x113).to_bytes()[..], hex(&golden));
}

#[test]
fn only_small_messages_are_packed() {
    for fragment in [4096, 32768] {
        let packs = |len| Record::of(&message(1, len), fragment).is_some();
        assert_eq!(
            [0, fragment / 8, fragment / 8 + 1, 65536].map(packs),
            [true, true, false, false]
        );
    }
}

#[test]
fn nothing_is_packed_that_a_record_cannot_hold() {
    for flags in 0..=u8::MAX {
        assert_eq!(
            Record::of(&flagged(message(1, 8), flags), 4096).is_some(),
            flags & !6 == 0
        );
    }
    let mut header = message(1, 8);
    header.offer_cookie(1);
    assert!(Record::of(&header, 4096).is_none());
}

#[test]
fn a_record_with_another_flag_ends_the_pack() {
    for flag in [0x01, 0x08, 0x10, 0x20, 0x40, 0x80] {
        let (mut bytes, items) = packed(&[(1, 0, 0), (2, 0, 0), (3, 0, 0)]);
        bytes[RECORD_LEN + 14] = flag;
        assert_eq!(unpack(&bytes), [items[0], Err(Fault::BadPack)]);
    }
}

#[test]
fn a_record_that_cannot_be_read_ends_the_pack() {
    assert_eq!(
        Unpacker::new(64, |_| None).collect::<Vec<_>>(),
        [Err(Fault::BadPack)]
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn unpacks_what_was_packed(messages in messages()) {
        let (bytes, items) = packed(&messages);
        prop_assert_eq!(unpack(&bytes), items);
    }

    #[test]
    fn a_cut_pack_yields_its_whole_records_and_a_fault(messages in messages(), cut: prop::sample::Index) {
        let (bytes, mut items) = packed(&messages);
        let len = cut.index(bytes.len());
        let end = |item: &Item| item.map(|(header, at)| at + header.message_len()).unwrap();
        items.retain(|item| end(item) <= len);
        if items.last().map_or(0, end) != len {
            items.push(Err(Fault::BadPack));
        }
        prop_assert_eq!(unpack(&bytes[..len]), items);
    }
}
