// SPDX-License-Identifier: GPL-2.0

use wire::beacon::Notice;

const BYTES: &[u8] = b"own\x01\x02\x03\x04\0\0\x0f\xf8ulpprobe";

#[test]
fn a_notice_has_its_documented_form() {
    let notice = Notice {
        key: 0x0102_0304,
        address: 0xff8,
    };
    assert_eq!(notice.encode(), BYTES[3..]);
    assert_eq!(Notice::split(BYTES), Some((&b"own"[..], notice)));
}

#[test]
fn a_cut_notice_is_none() {
    for cut in 1..=16 {
        assert_eq!(Notice::split(&BYTES[3 + cut..]), None);
        assert_eq!(Notice::split(&BYTES[..BYTES.len() - cut]), None);
    }
}
