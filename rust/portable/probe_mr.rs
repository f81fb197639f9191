// SPDX-License-Identifier: GPL-2.0

//! The end of iWARP private data, which names a byte that the peer may probe.

const MARK: &[u8; 8] = b"ulpprobe";

/// A be32 key, a be32 address and a mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProbeMrDesc {
    /// The key of the byte's region.
    pub key: u32,
    /// Its address there.
    pub address: u32,
}

impl ProbeMrDesc {
    /// What follows the protocol's private data.
    pub fn encode(self) -> [u8; 16] {
        let mark = u128::from(u64::from_be_bytes(*MARK));
        ((u128::from(self.key) << 96) | (u128::from(self.address) << 64) | mark).to_be_bytes()
    }

    /// Parts private data into the protocol's own and a notice, if it ends in one.
    pub fn split(data: &[u8]) -> Option<(&[u8], Self)> {
        let (rest, address) = data.strip_suffix(MARK)?.split_last_chunk()?;
        let (rest, key) = rest.split_last_chunk()?;
        let (key, address) = (u32::from_be_bytes(*key), u32::from_be_bytes(*address));
        Some((rest, Self { key, address }))
    }
}

#[cfg(test)]
mod tests {
    use super::ProbeMrDesc;

    const BYTES: &[u8] = b"own\x01\x02\x03\x04\0\0\x0f\xf8ulpprobe";

    #[test]
    fn a_notice_has_its_documented_form() {
        let notice = ProbeMrDesc {
            key: 0x0102_0304,
            address: 0xff8,
        };
        assert_eq!(notice.encode(), BYTES[3..]);
        assert_eq!(ProbeMrDesc::split(BYTES), Some((&b"own"[..], notice)));
    }

    #[test]
    fn a_cut_notice_is_none() {
        for cut in 1..=16 {
            assert_eq!(ProbeMrDesc::split(&BYTES[3 + cut..]), None);
            assert_eq!(ProbeMrDesc::split(&BYTES[..BYTES.len() - cut]), None);
        }
    }
}
