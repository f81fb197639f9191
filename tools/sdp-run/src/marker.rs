// SPDX-License-Identifier: GPL-2.0

//! Sets the ULP on the sockets that the rules allow, and logs what comes of it.

use crate::rules::Exclusion;
use crate::settings::Settings;
use crate::socket::{self, State};
use sdp_socket::Status;
use std::fmt::{self, Arguments};
use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::UNIX_EPOCH;

const RETRY_SECONDS: u64 = 60;

/// When the module was last found missing, or 0. For root, each attempt then runs `modprobe`.
static MISSING_AT: AtomicU64 = AtomicU64::new(0);

fn now() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |it| it.as_secs()) + 1
}

/// Why a socket does not get the ULP.
enum Stay<'a> {
    Rule(Exclusion<'a>),
    /// The rules cannot be matched with what the kernel has yet to choose.
    Unchosen(&'static str),
    NoModule,
    PlainListener,
    Failed(io::Error),
}

impl fmt::Display for Stay<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(exclusion) => exclusion.fmt(out),
            Self::Unchosen(part) => write!(out, "the rules need its {part}"),
            Self::NoModule => write!(out, "this kernel has no SDP"),
            Self::PlainListener => write!(out, "the listener had no SDP when it came"),
            Self::Failed(error) => write!(out, "TCP_ULP failed: {error}"),
        }
    }
}

/// Keeps on TCP a socket that got the ULP before the rules excluded it: from an earlier connect,
/// or under other rules. It fails, and does no harm, on any other socket.
fn hold_on_tcp(fd: BorrowedFd<'_>) {
    if socket::state(fd) != Some(State::Connected) {
        let _ = sdp_socket::stay_on_tcp(fd);
    }
}

/// Each method takes any descriptor, and leaves alone all but TCP sockets.
#[derive(Clone, Copy)]
pub struct Marker<'a> {
    pub settings: &'a Settings,
    /// Takes each line of the log, if there is one.
    pub log: Option<&'a dyn Fn(Arguments<'_>)>,
}

impl<'a> Marker<'a> {
    pub fn quiet(self) -> Self {
        Self { log: None, ..self }
    }

    fn attach(self, fd: BorrowedFd<'_>) -> Result<(), Stay<'a>> {
        let missing_at = MISSING_AT.load(Relaxed);
        if missing_at != 0 && now().abs_diff(missing_at) < RETRY_SECONDS {
            return Err(Stay::NoModule);
        }
        if let Err(error) = sdp_socket::attach(fd) {
            match error.raw_os_error() {
                Some(libc::EEXIST) => {}
                Some(libc::ENOENT) => {
                    MISSING_AT.store(now(), Relaxed);
                    return Err(Stay::NoModule);
                }
                _ => return Err(Stay::Failed(error)),
            }
        }
        match self.settings.timeout {
            Some(limit) => sdp_socket::set_offer_timeout(fd, limit).map_err(Stay::Failed),
            None => Ok(()),
        }
    }

    fn apply_rules(self, fd: BorrowedFd<'_>, server: SocketAddr) -> Result<(), Stay<'a>> {
        let Some(exclusion) = self.settings.rules.exclusion(server) else {
            return self.attach(fd);
        };
        hold_on_tcp(fd);
        Err(Stay::Rule(exclusion))
    }

    fn say(self, call: Arguments<'_>, verdict: Result<(), Stay<'_>>) {
        match (self.log, verdict) {
            (None, _) => {}
            (Some(log), Ok(())) => log(format_args!("{call} may move to SDP")),
            (Some(log), Err(why)) => log(format_args!("{call} stays on TCP: {why}")),
        }
    }

    /// For a socket whose address is not known yet, and which may connect or listen unseen.
    /// Returns whether it has the ULP, which it gets only if no rule could forbid that.
    pub fn created(self, fd: BorrowedFd<'_>) -> bool {
        self.settings.rules.is_empty() && self.attach(fd).is_ok()
    }

    /// Before a connect. `peer` is read only if the rules or the log need it.
    pub fn connecting(self, fd: BorrowedFd<'_>, peer: impl FnOnce() -> Option<SocketAddr>) {
        let has_rules = !self.settings.rules.is_empty();
        if !has_rules && self.log.is_none() {
            self.created(fd);
            return;
        }
        let Some(peer) = peer() else { return };
        // A program may call `connect` again, to learn how the first call has ended.
        if self.log.is_some() && socket::state(fd) != Some(State::Unconnected) {
            return;
        }
        let verdict = if has_rules && peer.ip().to_canonical().is_unspecified() {
            hold_on_tcp(fd);
            Err(Stay::Unchosen("address"))
        } else {
            self.apply_rules(fd, peer)
        };
        self.say(format_args!("connect {peer}"), verdict);
    }

    /// Before a listen, or after it.
    pub fn listening(self, fd: BorrowedFd<'_>) {
        if socket::state(fd).is_none_or(|state| state == State::Connected) {
            return;
        }
        let Some(local) = socket::local_address(fd) else {
            return;
        };
        let verdict = if local.port() == 0 && !self.settings.rules.is_empty() {
            Err(Stay::Unchosen("port"))
        } else {
            self.apply_rules(fd, local)
        };
        self.say(format_args!("listen {local}"), verdict);
    }

    /// For a descriptor that was inherited or passed.
    pub fn adopted(self, fd: BorrowedFd<'_>) {
        match socket::state(fd) {
            Some(State::Listening) => self.listening(fd),
            Some(State::Unconnected) => drop(self.created(fd)),
            Some(State::Connected) | None => {}
        }
    }

    /// Only logs: the new socket has the ULP if its listener had.
    pub fn accepted(self, listener: BorrowedFd<'_>, fd: BorrowedFd<'_>) {
        let Some((local, peer)) = socket::state(fd).and_then(|_| socket::ends(fd)) else {
            return;
        };
        let server = socket::local_address(listener).unwrap_or(local);
        let verdict = match self.settings.rules.exclusion(server) {
            Some(exclusion) => Err(Stay::Rule(exclusion)),
            None => Status::of(fd).map(drop).map_err(|_| Stay::PlainListener),
        };
        self.say(format_args!("accept {local} from {peer}"), verdict);
    }

    /// Only logs which way a connection with the ULP has gone.
    pub fn closing(self, fd: BorrowedFd<'_>) {
        let (Some(log), Ok(status)) = (self.log, Status::of(fd)) else {
            return;
        };
        if let Some((local, peer)) = socket::state(fd).and_then(|_| socket::ends(fd)) {
            log(format_args!("close {local} with {peer} {}", Way(status)));
        }
    }
}

struct Way(Status);

impl fmt::Display for Way {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Status { sent, received, .. } = self.0;
        let why = self.0.why().map(str::escape_debug);
        if let (0, Some(why)) = (self.0.moves, &why) {
            return write!(out, "over TCP: {why}");
        }
        write!(out, "over SDP: {sent} bytes sent and {received} received")?;
        why.map_or(Ok(()), |why| write!(out, ", then over TCP: {why}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn way(moves: u32, why: &str) -> String {
        let counts = [7u64.to_ne_bytes(), 9u64.to_ne_bytes()].concat();
        let mut raw = [&counts, &moves.to_ne_bytes()[..], &[0; 6], why.as_bytes()].concat();
        raw.resize(56, 0);
        Way(<[u8; 56]>::try_from(raw).unwrap().into()).to_string()
    }

    #[test]
    fn a_close_tells_the_way_and_any_word() {
        assert_eq!(way(0, "new_word"), "over TCP: new_word");
        assert_eq!(way(1, "none"), "over SDP: 7 bytes sent and 9 received");
        assert_eq!(
            way(2, "failed"),
            "over SDP: 7 bytes sent and 9 received, then over TCP: failed"
        );
    }
}
