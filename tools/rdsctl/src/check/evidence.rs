// SPDX-License-Identifier: GPL-2.0

//! What the module and the kernel's log say of the connection on which a part failed.

use crate::debugfs::Details;
use crate::netlink::rds;
use crate::sdp;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::OpenOptionsExt;

/// The details that are kept, beside the `last_` ones, which describe the last failures.
const KEYS: [&str; 13] = [
    "state",
    "version",
    "features",
    "fragment",
    "send_ring",
    "recv_ring",
    "credits",
    "drops",
    "failed_attempts",
    "posted",
    "send_size",
    "recv_size",
    "send_queue",
];
/// Of any connection.
const REMEMBERED_LINES: usize = 256;
const REPORTED_LINES: usize = 4;

/// A connection: the local address, the peer's, and the type of service or the listener's port.
#[derive(Clone, Copy)]
pub enum Subject {
    Rds(IpAddr, IpAddr, u8),
    Sdp(IpAddr, IpAddr, u16),
}

impl Subject {
    /// Takes the ends as the modules print them.
    fn is(self, local: &str, remote: &str, tos: Option<&str>) -> bool {
        match self {
            Self::Rds(ours, theirs, lane) => {
                let ip = |text: &str| text.parse().ok().map(|it: IpAddr| it.to_canonical());
                (ip(local), ip(remote)) == (Some(ours), Some(theirs))
                    && tos == Some(&lane.to_string())
            }
            Self::Sdp(ours, theirs, port) => {
                let (Ok(local), Ok(remote)) = (local.parse(), remote.parse()) else {
                    return false;
                };
                let ends: [SocketAddr; 2] = [local, remote];
                ends.map(|it| it.ip().to_canonical()) == [ours, theirs]
                    && ends.iter().any(|it| it.port() == port)
            }
        }
    }

    fn chosen_words(self, mut line: Details) -> Option<Details> {
        let tos = line.get("tos").map(String::as_str);
        if !self.is(line.get("local")?, line.get("remote")?, tos) {
            return None;
        }
        line.retain(|key, _| KEYS.contains(&key.as_str()) || key.starts_with("last_"));
        Some(line)
    }

    /// What follows the addresses in a line such as
    /// `connection A to B tos 0 dropped: REASON (WC status 12: ..., vendor_err 0x81)`.
    fn reason_and_codes(self, line: &str) -> Option<String> {
        let (local, rest) = line.strip_prefix("connection ")?.split_once(" to ")?;
        let (remote, rest) = rest.split_once(' ')?;
        let (tos, rest) = match rest.strip_prefix("tos ") {
            Some(rest) => rest.split_once(' ').map(|(tos, rest)| (Some(tos), rest))?,
            None => (None, rest),
        };
        let is_drop = rest.starts_with("dropped: ") || rest.starts_with("not made: ");
        (is_drop && self.is(local, remote, tos)).then(|| rest.to_owned())
    }
}

/// The modules' lines about connections.
pub struct KernelLog {
    file: File,
    /// Each with whether it came during the present part.
    lines: VecDeque<(String, bool)>,
}

impl KernelLog {
    pub fn open() -> Option<Self> {
        let mut options = File::options();
        let file = options.read(true).custom_flags(libc::O_NONBLOCK);
        let mut log = Self {
            file: file.open("/dev/kmsg").ok()?,
            lines: VecDeque::new(),
        };
        log.start_afresh();
        Some(log)
    }

    pub fn start_afresh(&mut self) {
        self.catch_up();
        self.lines
            .iter_mut()
            .for_each(|(_, is_new)| *is_new = false);
    }

    fn catch_up(&mut self) {
        let mut record = [0; 8192];
        loop {
            match self.file.read(&mut record) {
                Ok(length @ 1..) => {
                    if let Some(line) = our_line(&String::from_utf8_lossy(&record[..length])) {
                        if self.lines.len() == REMEMBERED_LINES {
                            self.lines.pop_front();
                        }
                        self.lines.push_back((line.to_owned(), true));
                    }
                }
                // Some records were overwritten.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                _ => return,
            }
        }
    }
}

fn our_line(record: &str) -> Option<&str> {
    let (module, line) = record.lines().next()?.split_once(';')?.1.split_once(": ")?;
    matches!(module, "rds_rdma" | "sdp").then_some(line)
}

/// The first new lines, as the cause comes first. Without any, the last old one if that is of an
/// attempt: one that fails as the last did is not logged again.
fn relevant(lines: &VecDeque<(String, bool)>, subject: Subject) -> Vec<String> {
    let of_age = |new: bool| {
        let lines = lines.iter().filter(move |(_, is_new)| *is_new == new);
        lines.filter_map(move |(line, _)| subject.reason_and_codes(line))
    };
    let mut found: Vec<_> = of_age(true).take(REPORTED_LINES).collect();
    if found.is_empty() {
        let last = of_age(false)
            .next_back()
            .filter(|it| it.starts_with("not made"));
        found.extend(last.map(|line| format!("before this part, {line}")));
    }
    found
}

/// Each is `None` if it cannot be read.
#[derive(Serialize, Deserialize)]
pub struct Evidence {
    pub details: Option<Vec<Details>>,
    pub log: Option<Vec<String>>,
}

impl Evidence {
    pub fn gather(subject: Subject, log: Option<&mut KernelLog>) -> Self {
        let lines: Option<Vec<_>> = match subject {
            Subject::Rds(..) => {
                let connections = rds::connections().ok().flatten();
                connections.map(|all| all.iter().map(rds::Connection::details).collect())
            }
            Subject::Sdp(..) => {
                let sockets = sdp::sockets().ok();
                sockets.map(|all| all.into_iter().map(|it| it.details).collect())
            }
        };
        let chosen = |line| subject.chosen_words(line);
        Self {
            details: lines.map(|all| all.into_iter().filter_map(chosen).collect()),
            log: log.map(|log| {
                log.catch_up();
                relevant(&log.lines, subject)
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::debugfs;

    const CODES: &str = "dropped: retries_exceeded (WC status 12: retry counter, vendor_err 0x81)";

    fn rds() -> Subject {
        Subject::Rds([192, 0, 2, 1].into(), [192, 0, 2, 2].into(), 16)
    }

    fn logged(subject: Subject, records: &[(&str, bool)]) -> Vec<String> {
        let line = |&(text, is_new): &(&str, bool)| {
            Some((our_line(&format!("6,1,2,-;{text}\n"))?.to_owned(), is_new))
        };
        relevant(&records.iter().filter_map(line).collect(), subject)
    }

    #[test]
    fn the_log_gives_the_codes_of_this_connection_without_its_addresses() {
        let ours = format!("rds_rdma: connection 192.0.2.1 to 192.0.2.2 tos 16 {CODES}");
        let others = [
            ours.replace("tos 16", "tos 1"),
            ours.replace("2.2 ", "2.22 "),
            ours.replace("rds_rdma", "other"),
        ];
        let mut records: Vec<_> = others.iter().map(|it| (it.as_str(), true)).collect();
        assert!(logged(rds(), &records).is_empty());
        records.push((&ours, false));
        assert!(logged(rds(), &records).is_empty());
        let attempt = ours.replace(CODES, "not made: rejected (REJ reason 8)");
        records.push((&attempt, false));
        let expected = "before this part, not made: rejected (REJ reason 8)";
        assert_eq!(logged(rds(), &records), [expected]);
        records.push((&ours, true));
        assert_eq!(logged(rds(), &records), [CODES]);
    }

    #[test]
    fn an_sdp_connection_is_known_by_its_listener() {
        let line = format!("sdp: connection [fe80::1%2]:5000 to [fe80::2%2]:80 {CODES}");
        let [local, peer] = ["fe80::1", "fe80::2"].map(|it| it.parse().unwrap());
        assert_eq!(
            logged(Subject::Sdp(local, peer, 80), &[(&line, true)]),
            [CODES]
        );
        assert!(logged(Subject::Sdp(local, peer, 81), &[(&line, true)]).is_empty());
    }

    #[test]
    fn only_chosen_details_are_kept() {
        let line = "local=192.0.2.1 remote=192.0.2.2 tos=16 device=rocex0002c90300a1b2c3 \
                    gid=fe80::1 drops=2 last_drop=stalled last_vendor_err=0x81";
        let words = rds().chosen_words(debugfs::parse(line).remove(0)).unwrap();
        assert_eq!(
            Vec::from_iter(words.keys()),
            ["drops", "last_drop", "last_vendor_err"]
        );
    }
}
