// SPDX-License-Identifier: GPL-2.0

//! An error that is fit for the report: fixed words, numbers and raw codes, and never an address.

use serde::{Deserialize, Serialize};
use std::fmt::{self, Display, Formatter};
use std::io;
use std::time::{Duration, Instant};

pub type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Side {
    Client,
    Server,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Client, Self::Server];

    pub fn other(self) -> Self {
        match self {
            Self::Client => Self::Server,
            Self::Server => Self::Client,
        }
    }
}

impl Display for Side {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Client => "client",
            Self::Server => "server",
        })
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Failure {
    /// The host that saw it.
    pub host: Option<Side>,
    pub what: String,
    pub errno: Option<i32>,
    /// Of an RDS notification.
    pub status: Option<i32>,
}

impl Failure {
    pub fn new(what: impl Display) -> Self {
        Self {
            what: what.to_string(),
            ..Self::default()
        }
    }

    pub fn on(mut self, host: Side) -> Self {
        self.host = Some(host);
        self
    }

    pub fn during(mut self, what: impl Display) -> Self {
        self.what = format!("{what}: {}", self.what);
        self
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(host) = self.host {
            write!(f, "{host}: ")?;
        }
        f.write_str(&self.what)?;
        if let Some(errno) = self.errno {
            write!(f, ": {}", io::Error::from_raw_os_error(errno))?;
        }
        if let Some(status) = self.status {
            let name = match status {
                1 => "RDS_RDMA_REMOTE_ERROR",
                2 => "RDS_RDMA_CANCELED",
                3 => "RDS_RDMA_DROPPED",
                4 => "RDS_RDMA_OTHER_ERROR",
                _ => "unknown",
            };
            write!(f, ": status {status} ({name})")?;
        }
        Ok(())
    }
}

impl std::error::Error for Failure {}

pub trait OrFail<T> {
    fn or_fail(self, what: &'static str) -> Result<T>;
}

impl<T> OrFail<T> for io::Result<T> {
    fn or_fail(self, what: &'static str) -> Result<T> {
        self.map_err(|error| match error.raw_os_error() {
            None => Failure::new(error.kind()).during(what),
            errno => Failure {
                errno,
                ..Failure::new(what)
            },
        })
    }
}

/// Never zero, which as a socket's time-out means for ever.
pub fn time_left(deadline: Instant) -> Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left < Duration::from_millis(1) {
        return Err(Failure::new("the part has used up its --timeout"));
    }
    Ok(left)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_code_of_a_foreign_error_is_kept() {
        let fail = |error| Err::<(), _>(error).or_fail("cannot bind").unwrap_err();
        let worded = fail(io::Error::other("at 192.0.2.1"));
        assert_eq!(worded.to_string(), "cannot bind: other error");
        let coded = fail(io::Error::from_raw_os_error(libc::EIO)).on(Side::Server);
        assert_eq!(coded.errno, Some(libc::EIO));
        assert!(coded.to_string().starts_with("server: cannot bind: "));
    }
}
