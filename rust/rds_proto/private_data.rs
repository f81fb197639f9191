// SPDX-License-Identifier: GPL-2.0

//! The private data of a connect request and of its reply.

use core::fmt;
use core::net::IpAddr;
use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

/// The length for IPv6, which is all that a request has room for.
pub const MAX_LEN: usize = 56;

/// The high nibble marks this implementation; the low one is the layout of the three bytes after.
const MARKER: u8 = 0xa1;
/// Shares a byte with the [`Features`], but holds if either end sets it.
const MAY_DISCARD: u8 = 0x80;

/// A protocol version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u8, pub u8);

impl Version {
    /// What mainline proposes.
    pub const V3_1: Self = Self(3, 1);
    /// Adds types of service.
    pub const V4_0: Self = Self(4, 0);
    /// Adds the fragment size.
    pub const V4_1: Self = Self(4, 1);
}

/// A request is stale if its serial is one of the peer's last so many. A restarted peer may pick
/// these serials by chance, and is then refused at most this often.
pub const GIVEN_UP_REQUESTS: u8 = 4;

/// Numbers the requests of one end of a connection, so that the peer can recognise a stale one.
///
/// A request cannot be taken back: on iWARP it has a TCP connection of its own, which later
/// requests and replies can overtake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Serial(pub u8);

impl Serial {
    /// There has been no request, or the peer does not number them.
    pub const NONE: Self = Self(0);

    /// The serial of the next request. The first is `seed`, which should differ after a restart.
    pub fn next(self, seed: u8) -> Self {
        match self {
            Self::NONE => Self(seed.max(1)),
            Self(last) => Self(last.wrapping_add(1).max(1)),
        }
    }

    /// Whether the peer had given this request up when it named `latest`, in a request or a reply.
    pub fn is_given_up_by(self, latest: Self) -> bool {
        self != Self::NONE
            && latest != Self::NONE
            && latest.0.wrapping_sub(self.0) < GIVEN_UP_REQUESTS
    }
}

/// A set of extensions.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Features(u8);

impl Features {
    /// No extension.
    pub const NONE: Self = Self(0);
    /// Several small messages in one frame.
    pub const PACK: Self = Self(0x01);
    /// Credits, and a receive window that follows the load.
    pub const WINDOW: Self = Self(0x02);
    /// A silent peer is probed.
    pub const HEARTBEAT: Self = Self(0x04);
    /// A restarted peer is recognised.
    pub const INCARNATION: Self = Self(0x08);
    /// Fragments over 4096 bytes.
    pub const LARGE_FRAGMENTS: Self = Self(0x10);
    /// Every extension.
    pub const ALL: Self = Self(0x1f);

    const NAMES: [(Self, &'static str); 5] = [
        (Self::PACK, "pack"),
        (Self::WINDOW, "window"),
        (Self::HEARTBEAT, "heartbeat"),
        (Self::INCARNATION, "incarnation"),
        (Self::LARGE_FRAGMENTS, "large_fragments"),
    ];

    /// The known extensions among `bits`.
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits & Self::ALL.0)
    }

    /// The bits on the wire.
    pub const fn bits(self) -> u8 {
        self.0
    }

    /// Whether any of `other` is in the set.
    #[inline]
    pub const fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// The union.
    #[inline]
    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The intersection.
    pub const fn common(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl fmt::Debug for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names = Self::NAMES.iter().filter(|(feature, _)| self.has(*feature));
        f.write_str(names.next().map_or("none", |(_, name)| name))?;
        names.try_for_each(|(_, name)| write!(f, ",{name}"))
    }
}

/// What this implementation puts in mainline's unused bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extension {
    /// Offered in a request, agreed in a reply.
    pub features: Features,
    /// A device of this connection may discard a frame that it has received.
    pub may_discard: bool,
    /// The base 2 logarithm of the fragment size.
    pub fragment_shift: u8,
    /// Receive buffers posted, for [`Features::WINDOW`].
    pub credits: u8,
    /// The serial of the sender's latest request, which may be this one.
    pub serial: Serial,
}

/// The private data, decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrivateData {
    /// The address of the host that sends it.
    pub source: IpAddr,
    /// The address of the host that receives it.
    pub destination: IpAddr,
    /// Proposed in a request, agreed in a reply.
    pub version: Version,
    /// A bit for each minor version that the sender speaks.
    pub minor_mask: u16,
    /// The type of service.
    pub tos: u8,
    /// The fragment size as UEK gives it: 0, 8192 or 16384.
    pub fragment: u16,
    /// The number of the last message received.
    pub ack: u64,
    /// Receive buffers posted; 0 if the sender grants no credits.
    pub credits: u32,
    /// Present only between two of this implementation.
    pub extension: Option<Extension>,
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct AfterAddresses {
    major: u8,
    minor: u8,
    minor_mask: U16,
    tos: u8,
    serial: u8,
    fragment: U16,
    ack: U64,
    credits: U32,
    extension: [u8; 4],
}

/// Encoded private data.
pub struct Encoded {
    bytes: [u8; MAX_LEN],
    len: usize,
}

impl Encoded {
    fn push(&mut self, bytes: &[u8]) {
        for (to, from) in self.bytes.iter_mut().skip(self.len).zip(bytes) {
            *to = *from;
            self.len = self.len.saturating_add(1);
        }
    }

    /// The bytes on the wire.
    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }
}

fn split_addresses<const N: usize>(bytes: &[u8]) -> Option<(IpAddr, IpAddr, &[u8])>
where
    IpAddr: From<[u8; N]>,
{
    let (source, rest) = bytes.split_first_chunk::<N>()?;
    let (destination, rest) = rest.split_first_chunk::<N>()?;
    Some(((*source).into(), (*destination).into(), rest))
}

impl PrivateData {
    /// Decodes `bytes`, which the connection manager may have padded. `None` if they are too few.
    pub fn parse(bytes: &[u8], ipv6: bool) -> Option<Self> {
        let (source, destination, rest) = if ipv6 {
            split_addresses::<16>(bytes)?
        } else {
            split_addresses::<4>(bytes)?
        };
        let (rest, _) = AfterAddresses::read_from_prefix(rest).ok()?;
        let [marker, features, fragment_shift, credits] = rest.extension;
        Some(Self {
            source,
            destination,
            version: Version(rest.major, rest.minor),
            minor_mask: rest.minor_mask.get(),
            tos: rest.tos,
            fragment: rest.fragment.get(),
            ack: rest.ack.get(),
            credits: rest.credits.get(),
            extension: (marker == MARKER).then_some(Extension {
                features: Features::from_bits(features),
                may_discard: features & MAY_DISCARD != 0,
                fragment_shift,
                credits,
                serial: Serial(rest.serial),
            }),
        })
    }

    /// The serial of the sender's latest request. Mainline sends none.
    pub fn serial(&self) -> Serial {
        self.extension.map_or(Serial::NONE, |e| e.serial)
    }

    /// Sets the serial, unless this is mainline's format.
    pub fn with_serial(self, serial: Serial) -> Self {
        let extension = self.extension.map(|e| Extension { serial, ..e });
        Self { extension, ..self }
    }

    /// Encodes it. Both addresses are of one family.
    pub fn encode(&self) -> Encoded {
        let mut encoded = Encoded {
            bytes: [0; MAX_LEN],
            len: 0,
        };
        for address in [self.source, self.destination] {
            match address {
                IpAddr::V4(address) => encoded.push(&address.octets()),
                IpAddr::V6(address) => encoded.push(&address.octets()),
            }
        }
        let rest = AfterAddresses {
            major: self.version.0,
            minor: self.version.1,
            minor_mask: self.minor_mask.into(),
            tos: self.tos,
            serial: self.serial().0,
            fragment: self.fragment.into(),
            ack: self.ack.into(),
            credits: self.credits.into(),
            extension: self.extension.map_or([0; 4], |extension| {
                let features = extension.features.bits()
                    | if extension.may_discard {
                        MAY_DISCARD
                    } else {
                        0
                    };
                [
                    MARKER,
                    features,
                    extension.fragment_shift,
                    extension.credits,
                ]
            }),
        };
        encoded.push(rest.as_bytes());
        encoded
    }
}

#[cfg(test)]
mod tests;
