// SPDX-License-Identifier: GPL-2.0

//! The records of a pack.

use rds_proto::header::flags;
use rds_proto::pack::{Record, Unpacker, RECORD_LEN};
use rds_proto::Fault;

/// The input is the data of a pack.
pub fn check(input: &[u8]) -> Result<(), Fault> {
    let read = |at: usize| input[at..at + RECORD_LEN].try_into().ok();
    let mut unpacker = Unpacker::new(input.len(), read);
    let mut end = 0;
    while let Some(item) = unpacker.next() {
        let (header, payload) = item.inspect_err(|_| assert!(unpacker.next().is_none()))?;
        assert_eq!(payload, end + RECORD_LEN);
        assert!(!header.has(!(flags::ACK_REQUIRED | flags::RETRANSMITTED)));
        let repacked = Record::of(&header, usize::MAX).map(Record::to_bytes);
        // The last byte of a record is reserved.
        assert!(repacked.is_some_and(|bytes| input[end..].starts_with(&bytes[..RECORD_LEN - 1])));
        end = payload + header.message_len();
        assert!(end <= input.len());
    }
    assert_eq!(end, input.len());
    Ok(())
}
