// SPDX-License-Identifier: GPL-2.0

//! What the C module does with raw bytes, modelled with nothing of the crate under test.

pub const V3_1: [u8; 2] = [3, 1];

/// RFC 1071, as it stands on the wire. It is 0 over a header whose checksum is right.
pub fn checksum(bytes: &[u8]) -> u16 {
    let words = bytes.chunks(2).map(|b| u16::from_be_bytes([b[0], b[1]]));
    let mut sum: u32 = words.map(u32::from).sum();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    !(sum as u16)
}

pub fn verifies(header: &[u8]) -> bool {
    header[30..32] == [0, 0] || checksum(&header[..48]) == 0
}

pub fn seal(header: &mut [u8]) {
    header[30..32].fill(0);
    let sum = checksum(&header[..48]);
    header[30..32].copy_from_slice(&sum.to_be_bytes());
}

/// IPv4 private data, as it arrives. The C module has posted nothing yet, so it shows no credits.
pub fn private_data(from: u8, to: u8, version: [u8; 2]) -> Vec<u8> {
    let mut bytes = vec![192, 0, 2, from, 192, 0, 2, to, version[0], version[1], 0, 3];
    bytes.resize(56, 0);
    bytes
}

/// The version with which a request is accepted.
pub fn accepted_version(request: &[u8]) -> Option<[u8; 2]> {
    match (request[8], request[9], request[11] & 3) {
        (0, ..) | (4, _, 1) => Some([4, 0]),
        (4, _, 2 | 3) => Some([4, 1]),
        (3, 1, _) => Some(V3_1),
        _ => None,
    }
}

/// The credits that it will obey, given its `flow_control` sysctl.
pub fn obeyed_credits(private_data: &[u8], flow_control: bool) -> Option<u32> {
    let credits = u32::from_be_bytes(private_data[24..28].try_into().unwrap());
    let obeyed = (flow_control && credits != 0).then_some(credits);
    assert!(
        obeyed < Some(16384),
        "the C module warns of {credits} credits"
    );
    obeyed
}
