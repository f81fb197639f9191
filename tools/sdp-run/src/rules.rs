// SPDX-License-Identifier: GPL-2.0

//! Which servers are reached, or offered, over SDP.

use anyhow::{bail, ensure, Context, Error, Result};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;

/// Unicode's mandatory line breaks. A comment would swallow the rules after one that is missed.
const LINE_BREAKS: [char; 7] = ['\n', '\r', '\x0b', '\x0c', '\u{85}', '\u{2028}', '\u{2029}'];
/// A byte order mark, which joining files leaves inside the text, and DOS's end of file.
const MARKS: [char; 2] = ['\u{feff}', '\x1a'];

/// Unlike `parse`, takes no sign.
fn number<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

/// An address as a number that begins at the top bit, and its length in bits.
fn bits(address: IpAddr) -> (u128, u32) {
    match address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96, 32),
        IpAddr::V6(address) => (address.to_bits(), 128),
    }
}

#[derive(Clone, Copy, Debug)]
struct Network {
    address: IpAddr,
    prefix: u32,
}

impl Network {
    fn contains(self, address: IpAddr) -> bool {
        let ((ours, width), (theirs, their_width)) = (bits(self.address), bits(address));
        width == their_width && (ours ^ theirs).leading_zeros() >= self.prefix
    }
}

impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (address, prefix) = match text.split_once('/') {
            Some((address, prefix)) => (address, Some(prefix)),
            None => (text, None),
        };
        let Ok(address) = address.parse::<IpAddr>() else {
            bail!("`{address}` is not an IP address; a port alone is written as in :80");
        };
        let plain = address.to_canonical();
        ensure!(plain == address, "write `{address}` as {plain}");
        let (_, width) = bits(address);
        let prefix = match prefix {
            None => width,
            Some(text) => number(text)
                .filter(|&prefix| prefix <= width)
                .with_context(|| format!("`{text}` is not a prefix length from 0 to {width}"))?,
        };
        Ok(Self { address, prefix })
    }
}

fn ports(text: &str) -> Result<RangeInclusive<u16>> {
    let port = |text| {
        number(text)
            .filter(|&port| port != 0)
            .with_context(|| format!("`{text}` is not a port from 1 to 65535"))
    };
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = port(first)?..=port(last)?;
    ensure!(!range.is_empty(), "the ports {text} are in the wrong order");
    Ok(range)
}

/// `ADDRESS[/PREFIX][:PORT[-PORT]]`. The address may be left out, and an IPv6 one with a port
/// goes in brackets.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    network: Option<Network>,
    ports: RangeInclusive<u16>,
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            text.bytes().all(|byte| byte.is_ascii_graphic()),
            "`{}` has a character that no pattern has",
            text.escape_default()
        );
        let (network, range) = match (text.strip_prefix('['), text.split_once(':')) {
            (Some(rest), _) => match rest.split_once(']') {
                Some((network, "")) => (Some(network), None),
                Some((network, rest)) if rest.starts_with(':') => (Some(network), Some(&rest[1..])),
                _ => bail!("brackets are used as in [2001:db8::/32]:80"),
            },
            (None, Some((network, range))) if !range.contains(':') => {
                (Some(network).filter(|it| !it.is_empty()), Some(range))
            }
            (None, _) => (Some(text), None),
        };
        Ok(Self {
            text: text.into(),
            network: network.map(str::parse).transpose()?,
            ports: range.map_or(Ok(0..=u16::MAX), ports)?,
        })
    }
}

/// Where a server is: the far end of a connect, or the near end of a listener.
#[derive(Clone, Copy, Debug)]
struct Server {
    /// `None` for a listener on every address.
    address: Option<IpAddr>,
    port: u16,
}

impl Pattern {
    /// `wildcard` is whether a network counts as matching a listener on every address.
    fn matches(&self, server: Server, wildcard: bool) -> bool {
        let contains = |it: Network| server.address.map_or(wildcard, |at| it.contains(at));
        self.ports.contains(&server.port) && self.network.is_none_or(contains)
    }
}

/// Why the rules leave a socket on TCP.
#[derive(Debug, PartialEq)]
pub enum Exclusion<'a> {
    /// The text of a `tcp` pattern.
    By(&'a str),
    NotChosen,
}

impl fmt::Display for Exclusion<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::By(pattern) => write!(out, "the rule `tcp {pattern}` matches"),
            Self::NotChosen => write!(out, "no `sdp` rule matches"),
        }
    }
}

/// As text, a line for each rule: `sdp PATTERN` or `tcp PATTERN`. Their order means nothing.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// If there are any, SDP is only for these.
    pub sdp: Vec<Pattern>,
    /// SDP is never for these.
    pub tcp: Vec<Pattern>,
}

impl Rules {
    pub fn is_empty(&self) -> bool {
        self.sdp.is_empty() && self.tcp.is_empty()
    }

    /// A listener on every address gets SDP if some of its addresses could.
    pub fn exclusion(&self, server: SocketAddr) -> Option<Exclusion<'_>> {
        let server = Server {
            address: Some(server.ip().to_canonical()).filter(|it| !it.is_unspecified()),
            port: server.port(),
        };
        if let Some(pattern) = self.tcp.iter().find(|it| it.matches(server, false)) {
            return Some(Exclusion::By(&pattern.text));
        }
        let chosen = self.sdp.is_empty() || self.sdp.iter().any(|it| it.matches(server, true));
        (!chosen).then_some(Exclusion::NotChosen)
    }

    fn add(&mut self, line: &str) -> Result<()> {
        let rule = line.split_once('#').map_or(line, |(rule, _)| rule);
        match rule.split_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            ["sdp", pattern] => self.sdp.push(pattern.parse()?),
            ["tcp", pattern] => self.tcp.push(pattern.parse()?),
            _ => bail!("a rule is `sdp PATTERN` or `tcp PATTERN`"),
        }
        Ok(())
    }
}

impl FromStr for Rules {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut rules = Self::default();
        let text = text.replace("\r\n", "\n").replace(MARKS, "");
        for (number, line) in (1u64..).zip(text.split(LINE_BREAKS)) {
            rules.add(line).with_context(|| format!("line {number}"))?;
        }
        Ok(rules)
    }
}

impl fmt::Display for Rules {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (way, patterns) in [("sdp", &self.sdp), ("tcp", &self.tcp)] {
            for pattern in patterns {
                writeln!(out, "{way} {}", pattern.text)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(rules: &str, server: &str) -> bool {
        let rules: Rules = rules.parse().unwrap();
        rules.exclusion(server.parse().unwrap()).is_none()
    }

    #[test]
    fn patterns_match_up_to_their_edges() {
        for (pattern, inside, outside) in [
            ("192.0.2.1", "192.0.2.1:9", "192.0.2.0:9"),
            ("192.0.2.0/25", "192.0.2.127:9", "192.0.2.128:9"),
            ("192.0.2.9/24:80", "192.0.2.1:80", "192.0.2.1:81"),
            ("192.0.2.1", "[::ffff:192.0.2.1]:9", "[::c000:201]:9"),
            ("0.0.0.0/0", "203.0.113.1:9", "[2001:db8::1]:9"),
            ("::/0", "[2001:db8::1]:9", "192.0.2.1:9"),
            (":80-90", "192.0.2.1:80", "192.0.2.1:79"),
            (":80-90", "[2001:db8::1]:90", "[2001:db8::1]:91"),
            ("2001:db8::1", "[2001:db8::1]:9", "[2001:db8::]:9"),
            ("[2001:db8::1]", "[2001:db8::1]:9", "[2001:db8::]:9"),
            ("[fe80::/10]:22", "[febf::1%2]:22", "[fec0::1]:22"),
        ] {
            for (way, chosen) in [("sdp", true), ("tcp", false)] {
                let rule = format!("{way} {pattern}");
                assert_eq!(allows(&rule, inside), chosen, "{rule}, {inside}");
                assert_eq!(allows(&rule, outside), !chosen, "{rule}, {outside}");
            }
        }
    }

    #[test]
    fn with_no_rule_everything_is_allowed() {
        assert!(allows("\n  # nothing\n", "192.0.2.1:80"));
    }

    #[test]
    fn every_line_ending_ends_a_comment_and_counts_once() {
        for end in ["\n", "\r\n", "\r", "\u{85}", "\u{2028}"] {
            let text = ["# ssh", "tcp :22", "\u{feff}sdp :80", "\x1a"].join(end);
            let rules: Rules = text.parse().unwrap();
            assert_eq!(rules.to_string(), "sdp :80\ntcp :22\n", "{end:?}");
            let error = format!("{text}{end}udp").parse::<Rules>().unwrap_err();
            assert_eq!(error.to_string(), "line 5", "{end:?}");
        }
    }

    #[test]
    fn a_tcp_rule_wins_and_is_named() {
        for text in [
            "sdp 192.0.2.0/24\ntcp :22",
            "tcp :22 # ssh\nsdp 192.0.2.0/24",
        ] {
            let written = text.parse::<Rules>().unwrap().to_string();
            let rules: Rules = written.parse().unwrap();
            let why = |server: &str| rules.exclusion(server.parse().unwrap());
            assert_eq!(why("192.0.2.1:22"), Some(Exclusion::By(":22")));
            assert_eq!(why("192.0.2.1:80"), None);
            assert_eq!(why("203.0.113.1:80"), Some(Exclusion::NotChosen));
        }
    }

    #[test]
    fn a_listener_on_every_address_goes_by_its_port() {
        for listener in ["0.0.0.0:80", "[::]:80"] {
            assert!(allows("sdp 192.0.2.0/24", listener));
            assert!(!allows("sdp 192.0.2.0/24:81", listener));
            assert!(allows("tcp 192.0.2.0/24", listener));
            assert!(!allows("tcp :80", listener));
        }
    }

    #[test]
    fn a_bad_rule_says_where_and_what() {
        for (rule, complaint) in [
            ("udp :80", "a rule is"),
            ("sdp", "a rule is"),
            ("sdp :80 :81", "a rule is"),
            ("sdp 80", "as in :80"),
            ("sdp example.org:80", "`example.org` is not an IP address"),
            ("sdp /24", "not an IP address"),
            ("sdp []:80", "not an IP address"),
            ("sdp 192.0.2.0/33", "from 0 to 32"),
            ("sdp 192.0.2.0/", "from 0 to 32"),
            ("sdp ::/129", "from 0 to 128"),
            ("sdp 2001:db8::/32:80", "from 0 to 128"),
            ("sdp ::ffff:192.0.2.1", "as 192.0.2.1"),
            ("sdp [::1", "brackets"),
            ("sdp [::1]x", "brackets"),
            ("sdp :8\x1b0", "`:8\\u{1b}0` has a character"),
            ("sdp :", "not a port"),
            ("sdp :0", "not a port"),
            ("sdp :+1", "not a port"),
            ("sdp :1-65536", "`65536` is not a port"),
            ("sdp :90-80", "wrong order"),
        ] {
            let error = format!("tcp :1\n{rule}").parse::<Rules>().unwrap_err();
            let text = format!("{error:#}");
            assert!(text.starts_with("line 2: "), "{rule}: {text}");
            assert!(text.contains(complaint), "{rule}: {text}");
        }
    }
}
