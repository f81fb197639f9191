// SPDX-License-Identifier: GPL-2.0

//! SDP's Hello and HelloAck.

use sdp_proto::hello::{Buffers, Hello, MIN_BUF_SIZE};

/// The input is private data, of a request on iWARP or of a reply.
pub fn check(input: &[u8]) -> Result<(), &'static str> {
    let (hello, ack) = (Hello::parse(input, None), Buffers::parse_ack(input));
    if let Some(hello) = hello {
        assert!(ack.is_none());
        assert_eq!(Hello::parse(&hello.encode(), None), Some(hello));
        assert_eq!(hello.source.is_ipv4(), hello.destination.is_ipv4());
    }
    let buffers = ack.or(hello.map(|hello| hello.buffers)).ok_or("refused")?;
    assert!(buffers.count >= 3 && buffers.size >= MIN_BUF_SIZE);
    assert_eq!(Buffers::parse_ack(&buffers.ack()), Some(buffers));
    Ok(())
}
