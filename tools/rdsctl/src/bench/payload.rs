// SPDX-License-Identifier: GPL-2.0

//! The contents of messages. The first word is the message's number, and every other word
//! follows from that number and its own place.

use anyhow::{bail, Result};
use serde::{Deserialize, Serialize};

pub const WORD: usize = size_of::<u64>();
/// No fragment is smaller, so a sample touches each of them.
const SAMPLE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    /// A word in every 4 KiB and the last bytes, which costs next to nothing
    Sample,
    /// Every byte
    All,
}

pub fn scramble(value: u64) -> u64 {
    let value = value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (value ^ (value >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

/// The index and value of each word that is checked in message `number`. The last may be cut.
pub fn words(number: u64, size: usize, check: Check) -> impl Iterator<Item = (usize, u64)> {
    let step = match check {
        Check::Sample => SAMPLE_BYTES / WORD,
        Check::All => 1,
    };
    let last = size.saturating_sub(1) / WORD;
    (0..last)
        .step_by(step)
        .chain([last])
        .map(move |index| match index {
            0 => (0, number),
            _ => (index, scramble((number << 20) ^ index as u64)),
        })
}

pub fn fill(message: &mut [u8], number: u64, check: Check) {
    for (index, value) in words(number, message.len(), check) {
        let (rest, value) = (&mut message[index * WORD..], value.to_le_bytes());
        match rest.first_chunk_mut() {
            Some(word) => *word = value,
            None => rest.copy_from_slice(&value[..rest.len()]),
        }
    }
}

pub fn number_of(message: &[u8]) -> Result<u64> {
    match message.first_chunk() {
        Some(word) => Ok(u64::from_le_bytes(*word)),
        None => bail!("a message of only {} bytes arrived", message.len()),
    }
}

pub fn verify(message: &[u8], number: u64, size: usize, check: Check) -> Result<()> {
    if message.len() != size {
        bail!(
            "message {number} has {} bytes instead of {size}",
            message.len()
        );
    }
    for (index, value) in words(number, size, check) {
        let (rest, value) = (&message[index * WORD..], value.to_le_bytes());
        if !rest
            .first_chunk()
            .map_or_else(|| value.starts_with(rest), |word| *word == value)
        {
            bail!("message {number} is wrong at byte {}", index * WORD);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(size: usize, check: Check) -> Vec<u8> {
        let mut message = vec![0; size];
        fill(&mut message, 7, check);
        verify(&message, 7, size, check).unwrap();
        message
    }

    #[test]
    fn a_full_check_sees_any_wrong_byte() {
        for size in [8, 9, 15, 16, 61] {
            for place in 0..size {
                let mut damaged = message(size, Check::All);
                damaged[place] ^= 1;
                assert!(
                    verify(&damaged, 7, size, Check::All).is_err(),
                    "{size} {place}"
                );
            }
        }
    }

    #[test]
    fn a_sample_sees_a_wrong_number_length_fragment_or_end() {
        let size = 3 * 4096 + 5;
        let good = message(size, Check::Sample);
        assert!(verify(&good, 8, size, Check::Sample).is_err());
        assert!(verify(&good[..size - 1], 7, size, Check::Sample).is_err());
        let mut doubled = good.clone();
        doubled.copy_within(4096..8192, 8192);
        assert!(verify(&doubled, 7, size, Check::Sample).is_err());
        let mut damaged = good;
        damaged[size - 1] ^= 1;
        assert!(verify(&damaged, 7, size, Check::Sample).is_err());
    }
}
