// SPDX-License-Identifier: GPL-2.0

//! The attributes of one message, or of one nest.

use anyhow::{bail, Context, Result};
use netlink_packet_core::{parse_ip, parse_string, DefaultNla, Nla, NlasIterator};
use std::net::IpAddr;

/// A getter gives `None` for an attribute that is absent, and an error for one that is malformed.
#[derive(Clone, Default)]
pub struct Attributes(Vec<DefaultNla>);

impl Attributes {
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one. A number is in the host's byte order.
    pub fn with(mut self, kind: u16, value: impl AsRef<[u8]>) -> Self {
        self.0.push(DefaultNla::new(kind, value.as_ref().to_vec()));
        self
    }

    pub fn with_address(self, kind: u16, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(ip) => self.with(kind, ip.octets()),
            IpAddr::V6(ip) => self.with(kind, ip.octets()),
        }
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        let all = NlasIterator::new(bytes)?;
        let owned = all.map(|it| DefaultNla::new(it.kind_bare(), it.value().to_vec()));
        Ok(Self(owned.collect()))
    }

    pub(super) fn emit(&self, out: &mut Vec<u8>) -> Result<()> {
        Ok(self.0.iter().try_for_each(|it| it.emit(out))?)
    }

    fn values(&self, kind: u16) -> impl Iterator<Item = &[u8]> {
        let matching = self.0.iter().filter(move |it| it.kind() == kind);
        matching.map(DefaultNla::value)
    }

    fn get<T>(&self, kind: u16, parse: impl Fn(&[u8]) -> Result<T>) -> Result<Option<T>> {
        let parsed = self.values(kind).next().map(parse).transpose();
        parsed.with_context(|| format!("netlink attribute {kind} is malformed"))
    }

    /// Whether it is present, which is all that a flag says.
    pub fn has(&self, kind: u16) -> bool {
        self.values(kind).next().is_some()
    }

    /// An unsigned number of any width.
    pub fn number(&self, kind: u16) -> Result<Option<u64>> {
        self.get(kind, |value| {
            Ok(match value.len() {
                1 => value[0].into(),
                2 => u16::from_ne_bytes(value.try_into()?).into(),
                4 => u32::from_ne_bytes(value.try_into()?).into(),
                8 => u64::from_ne_bytes(value.try_into()?),
                len => bail!("a number has {len} bytes"),
            })
        })
    }

    pub fn string(&self, kind: u16) -> Result<Option<String>> {
        self.get(kind, |value| Ok(parse_string(value)?))
    }

    /// An address of 4 or 16 bytes.
    pub fn address(&self, kind: u16) -> Result<Option<IpAddr>> {
        self.get(kind, |value| Ok(parse_ip(value)?))
    }

    /// Every nest of this kind, in order.
    pub fn nests(&self, kind: u16) -> Result<Vec<Self>> {
        self.values(kind).map(Self::parse).collect()
    }

    /// Every nest, whatever its kind. That is how the controller's family lists things.
    pub(super) fn elements(&self) -> Result<Vec<Self>> {
        self.0.iter().map(|it| Self::parse(it.value())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_absent_differs_from_what_is_malformed() {
        let mut bytes = Vec::new();
        let sent = Attributes::new().with(1, [7]).with(2, [0; 3]);
        sent.with(3, u64::MAX.to_ne_bytes())
            .emit(&mut bytes)
            .unwrap();
        let parsed = Attributes::parse(&bytes).unwrap();
        assert_eq!(parsed.number(1).unwrap(), Some(7));
        assert!(parsed.number(2).is_err() && parsed.address(2).is_err());
        assert_eq!(parsed.number(3).unwrap(), Some(u64::MAX));
        assert_eq!(parsed.number(4).unwrap(), None);
        assert!(Attributes::parse(&bytes[..bytes.len() - 1]).is_err());
    }
}
