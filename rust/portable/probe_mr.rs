// SPDX-License-Identifier: GPL-2.0

//! The last 16 bytes of iWARP private data, which name a byte that the peer may probe.
//!
//! `rust/rdma/workarounds/probe_mr.rs` says what that byte is for.

const MARK: &[u8; 8] = b"ulpprobe";

/// In an address: this end reads what arrives while it accepts. The bit is part of the MR's real
/// address, so a peer that does not know it needs no care.
pub const NEEDS_NO_KICK: u32 = 1 << 31;

/// On the wire: a be32 rkey, a be32 address, and 8 bytes that mark it as this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProbeMrDesc {
    /// The rkey of the byte's MR.
    pub rkey: u32,
    /// Its address there.
    pub addr: u32,
}

impl ProbeMrDesc {
    /// What follows the protocol's private data.
    pub fn encode(self) -> [u8; 16] {
        let mark = u128::from(u64::from_be_bytes(*MARK));
        ((u128::from(self.rkey) << 96) | (u128::from(self.addr) << 64) | mark).to_be_bytes()
    }

    /// Splits private data into the protocol's own and a descriptor, if it ends in one.
    pub fn split(data: &[u8]) -> Option<(&[u8], Self)> {
        let (rest, addr) = data.strip_suffix(MARK)?.split_last_chunk()?;
        let (rest, rkey) = rest.split_last_chunk()?;
        let rkey = u32::from_be_bytes(*rkey);
        let addr = u32::from_be_bytes(*addr);
        Some((rest, Self { rkey, addr }))
    }
}

#[cfg(test)]
mod tests {
    use super::ProbeMrDesc;

    const BYTES: &[u8] = b"own\x01\x02\x03\x04\0\0\x0f\xf8ulpprobe";

    #[test]
    fn a_descriptor_has_its_documented_form() {
        let descriptor = ProbeMrDesc {
            rkey: 0x0102_0304,
            addr: 0xff8,
        };
        assert_eq!(descriptor.encode(), BYTES[3..]);
        assert_eq!(ProbeMrDesc::split(BYTES), Some((&b"own"[..], descriptor)));
    }

    #[test]
    fn a_cut_descriptor_is_none() {
        for cut in 1..=16 {
            assert_eq!(ProbeMrDesc::split(&BYTES[3 + cut..]), None);
            assert_eq!(ProbeMrDesc::split(&BYTES[..BYTES.len() - cut]), None);
        }
    }
}
