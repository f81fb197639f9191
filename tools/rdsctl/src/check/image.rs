// SPDX-License-Identifier: GPL-2.0

//! What a buffer and the guard bytes on each side of it should hold.
//!
//! A sink starts as the complement of its source, guards included. So each byte that is not
//! copied shows, and so does each byte too many.

use super::failure::{Failure, Result};
use crate::bench::payload::{self, Check};
use rds_socket::MAX_MESSAGE;
use serde::{Deserialize, Serialize};
use std::ops::Range;

pub const GUARD: usize = 4096;
/// The largest page size. Offsets count from a multiple of it.
pub const ALIGNMENT: usize = 64 << 10;
const MAX_END: usize = MAX_MESSAGE + ALIGNMENT;
/// The bytes of an aligned arena in which any span fits, with its guards.
pub const ARENA: usize = ALIGNMENT + MAX_END + GUARD;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Span {
    pub offset: usize,
    pub len: usize,
}

impl Span {
    /// Its place in an arena.
    pub fn range(self) -> Result<Range<usize>> {
        match self.offset.checked_add(self.len) {
            Some(end @ ..=MAX_END) => Ok(ALIGNMENT + self.offset..ALIGNMENT + end),
            _ => Err(Failure::new("the span is outside the test's buffer")),
        }
    }

    pub fn with_guards(self) -> Result<Range<usize>> {
        self.range().map(|it| it.start - GUARD..it.end + GUARD)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Content {
    Source,
    EmptySink,
    FullSink,
    /// The guards of a source, round this value.
    Word(u64),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Image {
    pub span: Span,
    pub number: u64,
    pub content: Content,
}

impl Image {
    pub fn new(span: Span, number: u64, content: Content) -> Self {
        Self {
            span,
            number,
            content,
        }
    }

    /// With the guards.
    pub fn bytes(self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.span.with_guards()?.len()];
        payload::fill(&mut bytes, self.number, Check::All);
        let invert = |part: &mut [u8]| part.iter_mut().for_each(|byte| *byte = !*byte);
        let data = GUARD..GUARD + self.span.len;
        match self.content {
            Content::Source => {}
            Content::EmptySink => invert(&mut bytes),
            Content::FullSink => {
                invert(&mut bytes[..data.start]);
                invert(&mut bytes[data.end..]);
            }
            Content::Word(value) => {
                let word = bytes[data].iter_mut().zip(value.to_ne_bytes());
                word.for_each(|(byte, value)| *byte = value);
            }
        }
        Ok(bytes)
    }

    pub fn verify(self, found: &[u8]) -> Result {
        let expected = self.bytes()?;
        if found == expected {
            return Ok(());
        }
        let mut wrong = (0..expected.len()).filter(|&at| found.get(at) != expected.get(at));
        let at = wrong.next().unwrap_or(expected.len());
        let end = GUARD + self.span.len;
        let word = found.get(GUARD..).and_then(<[u8]>::first_chunk);
        let first = match (self.content, word) {
            _ if at < GUARD => format!("the guard {} bytes before the buffer", GUARD - at),
            _ if at >= end => format!("the guard {} bytes after the buffer", at - end + 1),
            (Content::Word(value), Some(&word)) => {
                let word = u64::from_ne_bytes(word);
                let what = format!("the word is {word:#018x} instead of {value:#018x}");
                return Err(Failure::new(what));
            }
            _ => format!("byte {}", at - GUARD),
        };
        let count = 1 + wrong.count();
        Err(Failure::new(format!("{count} wrong bytes, first {first}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(len: usize, content: Content) -> Image {
        Image::new(Span { offset: 3, len }, 7, content)
    }

    /// The verdict on a sink of 5 bytes that got these bytes of its source.
    fn copy(range: Range<usize>) -> std::result::Result<(), String> {
        let source = image(5, Content::Source).bytes().unwrap();
        let mut sink = image(5, Content::EmptySink).bytes().unwrap();
        sink[range.clone()].copy_from_slice(&source[range]);
        image(5, Content::FullSink)
            .verify(&sink)
            .map_err(|it| it.what)
    }

    #[test]
    fn a_byte_too_few_or_too_many_is_found() {
        assert_eq!(copy(GUARD..GUARD + 5), Ok(()));
        for (range, complaint) in [
            (GUARD..GUARD + 4, "1 wrong bytes, first byte 4"),
            (GUARD..GUARD, "5 wrong bytes, first byte 0"),
            (GUARD - 1..GUARD + 5, "1 bytes before"),
            (GUARD..GUARD + 6, "1 bytes after"),
        ] {
            let found = copy(range).unwrap_err();
            assert!(found.contains(complaint), "{found}");
        }
    }

    #[test]
    fn a_wrong_word_is_shown() {
        let found = image(8, Content::Word(0x12)).bytes().unwrap();
        let failure = image(8, Content::Word(0x13)).verify(&found).unwrap_err();
        assert!(failure.what.contains("0012 instead of"), "{failure}");
    }

    #[test]
    fn no_span_leaves_the_arena() {
        let guarded = |offset, len| Span { offset, len }.with_guards().ok();
        assert_eq!(guarded(0, MAX_END).map(|it| it.end), Some(ARENA));
        assert_eq!(guarded(1, MAX_END), None);
        assert_eq!(guarded(usize::MAX, 2), None);
    }
}
