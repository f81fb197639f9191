// SPDX-License-Identifier: GPL-2.0

//! The private data of a CM message.

use core::ops::Deref;
use kernel::prelude::*;

/// A protocol's own bytes in a request, a reply or a reject. It dereferences to a slice.
///
/// On InfiniBand and RoCE the length is not sent, so what arrives is padded with zeroes.
#[derive(Clone, Copy)]
pub struct PrivateData {
    bytes: [u8; u8::MAX as usize],
    len: u8,
}

impl PrivateData {
    /// No bytes.
    pub const EMPTY: Self = Self {
        bytes: [0; u8::MAX as usize],
        len: 0,
    };

    /// Copies `given`. It fails with `EINVAL` beyond 255 bytes.
    pub fn new(given: &[u8]) -> Result<Self> {
        let mut data = Self::EMPTY;
        data.append(given)?;
        Ok(data)
    }

    /// Copies the data of an event.
    ///
    /// # Safety
    ///
    /// `start` is null, or `len` bytes are readable there.
    pub(super) unsafe fn from_raw(start: *const c_void, len: u8) -> Self {
        let mut data = Self::EMPTY;
        if !start.is_null() {
            // SAFETY: `len` bytes are readable at `start` (caller's guarantee), and `data.bytes` has
            // room for any `u8` of them.
            unsafe {
                start
                    .cast::<u8>()
                    .copy_to_nonoverlapping(data.bytes.as_mut_ptr(), len.into())
            };
            data.len = len;
        }
        data
    }

    pub(super) fn append(&mut self, more: &[u8]) -> Result {
        let start = usize::from(self.len);
        let end = start + more.len();
        self.bytes
            .get_mut(start..end)
            .ok_or(EINVAL)?
            .copy_from_slice(more);
        self.len = end as u8;
        Ok(())
    }

    /// Keeps at most the first `len` bytes.
    pub(super) fn truncate(&mut self, len: usize) {
        self.len = len.min(self.len.into()) as u8;
    }
}

impl Deref for PrivateData {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.bytes.get(..self.len.into()).unwrap_or_default()
    }
}

/// `data` as the CMs' calls take it, cut to the 255 bytes that they can name.
pub(super) fn as_raw(data: &[u8]) -> (*const c_void, u8) {
    (
        data.as_ptr().cast(),
        u8::try_from(data.len()).unwrap_or(u8::MAX),
    )
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rdma_private_data)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_255_bytes_and_no_more() -> Result {
        assert_eq!(PrivateData::new(&[7; 256]).err(), Some(EINVAL));
        let mut data = PrivateData::new(&[7; 254])?;
        assert_eq!(data.append(&[8, 9]), Err(EINVAL));
        assert_eq!(data.len(), 254);
        data.append(&[8])?;
        assert_eq!(data.get(253..), Some(&[7, 8][..]));
        assert_eq!(as_raw(&[0; 256]).1, 255);
        Ok(())
    }

    #[test]
    fn an_event_without_data_may_still_give_a_length() {
        // SAFETY: The pointer is null.
        let none = unsafe { PrivateData::from_raw(core::ptr::null(), 56) };
        assert!(none.is_empty());
        // SAFETY: The literal has more than 2 bytes.
        let some = unsafe { PrivateData::from_raw(b"abc".as_ptr().cast(), 2) };
        assert_eq!(&*some, b"ab");
    }
}
