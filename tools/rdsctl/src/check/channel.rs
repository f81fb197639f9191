// SPDX-License-Identifier: GPL-2.0

//! The TCP connection that directs a run: a banner from each end, then a JSON value on each line.

use super::failure::{time_left, Failure, OrFail, Result};
use serde::{de::DeserializeOwned, Serialize};
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

const BANNER: &str = "rdsctl check ";
/// Raise it with any change to what the ends tell each other, or to the bytes that they expect.
const VERSION: u32 = 1;
const LONGEST_LINE: usize = 64 << 10;
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
const STRANGER: &str = "the other end is not `rdsctl check`";

pub struct Channel {
    stream: TcpStream,
    unread: Vec<u8>,
}

impl Channel {
    pub fn open(stream: TcpStream, deadline: Instant) -> Result<Self> {
        stream
            .set_nodelay(true)
            .and_then(|()| stream.set_write_timeout(Some(WRITE_TIMEOUT)))
            .or_fail("cannot set up the control connection")?;
        let unread = Vec::new();
        let mut channel = Self { stream, unread };
        channel.write_line(format!("{BANNER}{VERSION}").into())?;
        // A stranger may never end its line.
        while channel.unread.len() < BANNER.len() && BANNER.as_bytes().starts_with(&channel.unread)
        {
            channel.read_more(deadline)?;
        }
        if !channel.unread.starts_with(BANNER.as_bytes()) {
            return Err(Failure::new(STRANGER));
        }
        let line = channel.read_line(deadline)?;
        match String::from_utf8_lossy(&line[BANNER.len()..])
            .trim()
            .parse()
        {
            Ok(VERSION) => Ok(channel),
            Ok(theirs) => Err(Failure::new(format!(
                "the other end has version {theirs} of the test, and this one {VERSION}: \
                 use the same rdsctl on both hosts"
            ))),
            Err(_) => Err(Failure::new(STRANGER)),
        }
    }

    pub fn send(&mut self, value: &impl Serialize) -> Result {
        self.write_line(serde_json::to_vec(value).map_err(Failure::new)?)
    }

    pub fn receive<T: DeserializeOwned>(&mut self, deadline: Instant) -> Result<T> {
        serde_json::from_slice(&self.read_line(deadline)?)
            .map_err(|_| Failure::new("the other end sent something that is not part of the test"))
    }

    fn write_line(&mut self, mut line: Vec<u8>) -> Result {
        line.push(b'\n');
        self.stream
            .write_all(&line)
            .or_fail("the control connection was lost")
    }

    fn read_line(&mut self, deadline: Instant) -> Result<Vec<u8>> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return Ok(self.unread.drain(..=end).collect());
            }
            if self.unread.len() > LONGEST_LINE {
                return Err(Failure::new("the other end sent too long a line"));
            }
            self.read_more(deadline)?;
        }
    }

    fn read_more(&mut self, deadline: Instant) -> Result {
        let silent = || Failure::new("the other end did not answer in time");
        let left = time_left(deadline).map_err(|_| silent())?;
        let mut buffer = [0; 4096];
        let read = self
            .stream
            .set_read_timeout(Some(left))
            .and_then(|()| self.stream.read(&mut buffer));
        match read {
            Ok(0) => return Err(Failure::new("the other end has gone")),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(silent()),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            read => {
                let length = read.or_fail("the control connection was lost")?;
                self.unread.extend(&buffer[..length]);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::TcpListener;

    /// What comes of a peer that says this, and then stays silent.
    fn hear(said: &[u8]) -> std::result::Result<u32, String> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let ours = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (theirs, _) = listener.accept().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| (&theirs).write_all(said));
            let deadline = Instant::now() + Duration::from_secs(2);
            let heard = Channel::open(ours, deadline).and_then(|mut it| it.receive(deadline));
            heard.map_err(|failure| failure.what)
        })
    }

    #[test]
    fn each_wrong_peer_has_its_own_error() {
        assert_eq!(hear(b"rdsctl check 1\n7\n"), Ok(7));
        let endless = [b"rdsctl check 1\n", &[b'7'; 2 * LONGEST_LINE][..]].concat();
        for (said, error) in [
            (&b"SSH"[..], STRANGER),
            (b"rdsctl check \xff\n", STRANGER),
            (b"rdsctl check 99\n", "version 99"),
            (b"rdsctl check 1\n{\n", "not part of the test"),
            (b"rdsctl", "in time"),
            (&endless, "too long"),
        ] {
            let found = hear(said).unwrap_err();
            assert!(found.contains(error), "{found}");
        }
    }
}
