// SPDX-License-Identifier: GPL-2.0

//! Negotiates the version, the fragment size, flow control and extensions.

use crate::private_data::{Extension, Features, PrivateData, Serial, Version};
use crate::{BASE_FRAGMENT, MAX_FRAGMENT, MAX_RING};
use core::net::IpAddr;

const MINOR_MASK: u16 = 0b11;
const MAX_UEK_FRAGMENT: usize = 16384;

/// The data of every rejection, a host-order `int`. Mainline retries on nothing larger.
pub const REJECT_DATA: [u8; 4] = 1i32.to_ne_bytes();

portable::named_enum! {
    /// Why a connect request, or the reply to one, is refused.
    pub enum Refusal {
        /// The private data is too short or contradicts itself.
        Malformed = "malformed",
        /// No version is common to both ends.
        Version = "version",
        /// The private data names other addresses than the route does.
        Address = "address",
        /// Peers have created as many connections as they may.
        PeerLimit = "peer_limit",
        /// Too many requests are waiting.
        Backlog = "backlog",
        /// Our own attempt wins the race, or the peer has given the request up.
        Raced = "raced",
        /// The device cannot be used, or memory is short.
        Resources = "resources",
    }
}

/// What identifies a connection: its two addresses and its type of service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnKey {
    /// This host's address.
    pub local: IpAddr,
    /// The peer's address.
    pub remote: IpAddr,
    /// The type of service.
    pub tos: u8,
}

/// What this host is willing to do on one connection.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// `None` speaks exactly as mainline does.
    pub extensions: Option<Features>,
    /// The largest fragment that the device can send and receive.
    pub device_fragment: usize,
    /// Grant credits whether or not the peer does.
    pub flow_control: bool,
    /// The device may discard a frame that it has received, if its QP then fails.
    pub may_discard: bool,
}

/// What the two ends have agreed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Negotiated {
    /// The protocol version.
    pub version: Version,
    /// The payload of a whole fragment.
    pub fragment: usize,
    /// Both ends sent the marker.
    pub extended: bool,
    /// The extensions in use.
    pub features: Features,
    /// The frames that the peer allows at first, if it limits us.
    pub send_credits: Option<u16>,
    /// We tell the peer of each buffer that we post.
    pub grants: bool,
    /// Either device may discard a frame, so only an ack shows that a message has arrived.
    pub may_discard: bool,
}

impl Offer {
    /// The extensions offered.
    pub fn features(&self) -> Features {
        self.extensions.unwrap_or(Features::NONE)
    }

    /// The largest fragment offered, and so the size of buffers posted before the reply.
    pub fn fragment(&self) -> usize {
        if !self.features().has(Features::LARGE_FRAGMENTS) {
            return BASE_FRAGMENT;
        }
        let fragment = self.device_fragment.clamp(BASE_FRAGMENT, MAX_FRAGMENT);
        1 << fragment.ilog2()
    }

    /// The private data of a request, made after `posted` receives.
    ///
    /// `oldest_version` is for the attempt after a rejection, which may be a peer that knows only
    /// 3.1.
    pub fn request(
        &self,
        key: ConnKey,
        ack: u64,
        posted: u16,
        oldest_version: bool,
    ) -> PrivateData {
        let extended = self.extensions.is_some();
        let version = if extended && !oldest_version {
            Version::V4_1
        } else {
            Version::V3_1
        };
        let proposal = Negotiated {
            version,
            fragment: self.fragment(),
            extended,
            features: self.features(),
            send_credits: None,
            grants: self.flow_control,
            may_discard: self.may_discard,
        };
        proposal.private_data(key, ack, posted)
    }

    /// The terms on which a peer's request is accepted.
    pub fn answer(&self, request: &PrivateData) -> Result<Negotiated, Refusal> {
        let version = match (request.version, request.minor_mask & MINOR_MASK) {
            (Version::V3_1, _) => Version::V3_1,
            (Version(4, _), 0b01) => Version::V4_0,
            (Version(4, _), 0b10 | 0b11) => Version::V4_1,
            _ => return Err(Refusal::Version),
        };
        self.terms(request, version, request.credits != 0)
    }

    /// The terms that the reply to our request sets.
    pub fn conclude(&self, reply: &PrivateData) -> Result<Negotiated, Refusal> {
        match reply.version {
            Version::V3_1 | Version::V4_0 | Version::V4_1 => {
                self.terms(reply, reply.version, false)
            }
            _ => Err(Refusal::Version),
        }
    }

    fn terms(
        &self,
        peer: &PrivateData,
        version: Version,
        peer_grants: bool,
    ) -> Result<Negotiated, Refusal> {
        let extension = self.extensions.and(peer.extension);
        let features = extension.map_or(Features::NONE, |e| e.features.common(self.features()));
        let peer_fragment = match extension {
            Some(extension) if features.has(Features::LARGE_FRAGMENTS) => 1usize
                .checked_shl(extension.fragment_shift.into())
                .filter(|&fragment| fragment >= BASE_FRAGMENT)
                .ok_or(Refusal::Malformed)?,
            None if version == Version::V4_1 && matches!(peer.fragment, 8192 | 16384) => {
                peer.fragment.into()
            }
            _ => BASE_FRAGMENT,
        };
        let credits = match extension {
            Some(extension) if features.has(Features::WINDOW) => match extension.credits {
                // With fewer, nothing but a grant could ever be sent.
                0 | 1 => return Err(Refusal::Malformed),
                credits => credits.into(),
            },
            _ => peer.credits.min(MAX_RING as u32) as u16,
        };
        Ok(Negotiated {
            version,
            fragment: peer_fragment.min(self.fragment()),
            extended: extension.is_some(),
            features,
            send_credits: (credits != 0).then_some(credits),
            // The C module may obey our credits even though its reply shows none. So if our
            // request had credits, we go on granting them.
            grants: self.flow_control || peer_grants || features.has(Features::WINDOW),
            // A peer that cannot say is likely to have the same device.
            may_discard: self.may_discard || extension.is_some_and(|e| e.may_discard),
        })
    }
}

impl Negotiated {
    /// The private data that states these terms, made after `posted` receives.
    pub fn private_data(&self, key: ConnKey, ack: u64, posted: u16) -> PrivateData {
        let fragment = if self.version == Version::V4_1 && self.fragment > BASE_FRAGMENT {
            self.fragment.min(MAX_UEK_FRAGMENT) as u16
        } else {
            0
        };
        PrivateData {
            source: key.local,
            destination: key.remote,
            version: self.version,
            minor_mask: MINOR_MASK,
            tos: key.tos,
            fragment,
            ack,
            credits: if self.grants { posted.into() } else { 0 },
            extension: self.extended.then(|| Extension {
                features: self.features,
                may_discard: self.may_discard,
                fragment_shift: self.fragment.trailing_zeros() as u8,
                credits: u8::try_from(posted).unwrap_or(u8::MAX),
                serial: Serial::NONE,
            }),
        }
    }
}

#[cfg(test)]
mod tests;
