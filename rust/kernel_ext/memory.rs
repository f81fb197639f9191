// SPDX-License-Identifier: GPL-2.0

//! Scattered memory that can be handed to a device.

use core::mem::MaybeUninit;

/// A contiguous piece of a [`Memory`]. It describes memory, and grants no access to it.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// The kernel virtual address.
    pub address: usize,
    /// The length in bytes.
    pub len: usize,
}

/// Owns memory that a device may read, and perhaps write, for as long as the value is held.
///
/// # Safety
///
/// For as long as the value lives and is not borrowed mutably, even if it moves:
///
/// - [`Memory::span`] gives the same answers. Each span is of initialised bytes in the kernel's
///   linear map, which are not freed.
/// - If [`Memory::is_writable`], a change to those bytes breaks nothing, provided that nobody
///   borrows the value meanwhile to look at them.
/// - If [`Memory::owns_pages`], the rest of the pages that the span touches is not freed either.
pub unsafe trait Memory: Send + 'static {
    /// The span at `index`, or `None` past the last one.
    fn span(&self, index: usize) -> Option<Span>;

    /// Whether a device may write it.
    fn is_writable(&self) -> bool;

    /// Whether no other object of the kernel lies in the pages that the span at `_index` touches.
    /// Only then can an MR that starts or ends inside a page have several pieces.
    fn owns_pages(&self, _index: usize) -> bool {
        false
    }
}

/// A place in a [`Memory`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    /// The span.
    pub index: usize,
    /// The offset in that span.
    pub offset: usize,
}

impl Cursor {
    /// The rest of the span at the cursor, skipping empty ones. `None` at the end.
    #[inline(always)]
    pub fn peek(&mut self, memory: &(impl Memory + ?Sized)) -> Option<Span> {
        loop {
            let span = memory.span(self.index)?;
            if self.offset < span.len {
                return Some(Span {
                    address: span.address + self.offset,
                    len: span.len - self.offset,
                });
            }
            *self = Self {
                index: self.index + 1,
                offset: 0,
            };
        }
    }

    /// Moves over the next contiguous bytes, 1 to `max_len` of them.
    #[inline(always)]
    pub fn take(&mut self, memory: &(impl Memory + ?Sized), max_len: usize) -> Option<Span> {
        if max_len == 0 {
            return None;
        }
        let rest = self.peek(memory)?;
        let len = rest.len.min(max_len);
        self.advance(rest, len);
        Some(Span { len, ..rest })
    }

    /// Moves over `len` bytes of `rest`, which [`Cursor::peek`] has just returned.
    #[inline]
    pub fn advance(&mut self, rest: Span, len: usize) {
        if len < rest.len {
            self.offset += len;
        } else {
            self.index += 1;
            self.offset = 0;
        }
    }

    /// Copies the next bytes into `out`. Returns whether there were enough to fill it.
    #[inline]
    pub fn read(&mut self, memory: &(impl Memory + ?Sized), out: &mut [u8]) -> bool {
        // SAFETY: `MaybeUninit<u8>` has the layout of `u8`, and `read_uninit` writes only
        // initialised bytes.
        let out = unsafe { &mut *(core::ptr::from_mut(out) as *mut [MaybeUninit<u8>]) };
        self.read_uninit(memory, out)
    }

    #[inline]
    pub(crate) fn read_uninit(
        &mut self,
        memory: &(impl Memory + ?Sized),
        out: &mut [MaybeUninit<u8>],
    ) -> bool {
        let mut done = 0;
        while done < out.len() {
            let Some(span) = self.take(memory, out.len() - done) else {
                return false;
            };
            // SAFETY: `span` is readable (the guarantee of `Memory`), and fits in the rest of
            // `out`. C's `memcpy` tolerates a source that a device or a user is changing.
            unsafe {
                sys::memcpy(
                    out.as_mut_ptr().add(done).cast(),
                    span.address as *const _,
                    span.len,
                )
            };
            done += span.len;
        }
        true
    }
}

/// A hash of the bytes of `memory`, by which to tell later whether they have changed.
pub fn hash(memory: &(impl Memory + ?Sized)) -> u64 {
    let spans = (0..).map_while(|index| memory.span(index));
    // SAFETY: `span` is readable (the guarantee of `Memory`). C tolerates bytes that a device or a
    // user is changing.
    spans.fold(0, |seed, span| unsafe {
        sys::ulp_hash(span.address as *const _, span.len, seed)
    })
}

/// Declares an enumeration whose variants each hold a [`Memory`], and makes it a [`Memory`] too.
/// A crate that forbids `unsafe` can use it.
///
/// ```
/// use kernel_ext::{bytes::Bytes, pinned::PinnedPages};
///
/// kernel_ext::memory_enum! {
///     enum Payload {
///         Copied(Bytes),
///         ZeroCopy(PinnedPages),
///     }
/// }
/// ```
#[macro_export]
macro_rules! memory_enum {
    ($(#[$meta:meta])* $visibility:vis enum $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident($type:ty)),+ $(,)?
    }) => {
        $(#[$meta])*
        $visibility enum $name {
            $($(#[$variant_meta])* $variant($type),)+
        }

        // SAFETY: Each method forwards to the `Memory` that the variant owns, and only a mutable
        // borrow can change the variant.
        unsafe impl $crate::memory::Memory for $name {
            #[inline(always)]
            fn span(&self, index: usize) -> ::core::option::Option<$crate::memory::Span> {
                match self {
                    $(Self::$variant(memory) => $crate::memory::Memory::span(memory, index),)+
                }
            }

            #[inline]
            fn is_writable(&self) -> bool {
                match self {
                    $(Self::$variant(memory) => $crate::memory::Memory::is_writable(memory),)+
                }
            }

            #[inline]
            fn owns_pages(&self, index: usize) -> bool {
                match self {
                    $(Self::$variant(memory) => $crate::memory::Memory::owns_pages(memory, index),)+
                }
            }
        }
    };
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kernel::macros::kunit_tests(ext_memory)]
mod tests {
    use super::*;
    use kernel::prelude::*;

    struct Parts(KVec<KVec<u8>>);

    // SAFETY: The spans are those of `kmalloc` vectors, which only `&mut self` changes.
    unsafe impl Memory for Parts {
        fn span(&self, index: usize) -> Option<Span> {
            let part = self.0.get(index)?;
            Some(Span {
                address: part.as_ptr() as usize,
                len: part.len(),
            })
        }

        fn is_writable(&self) -> bool {
            false
        }
    }

    struct Empty;

    // SAFETY: `Empty` has no spans.
    unsafe impl Memory for Empty {
        fn span(&self, _: usize) -> Option<Span> {
            None
        }

        fn is_writable(&self) -> bool {
            true
        }
    }

    fn parts() -> Result<Parts> {
        let mut parts = KVec::new();
        for text in ["", "abc", "", "", "defg", ""] {
            let mut part = KVec::new();
            part.extend_from_slice(text.as_bytes(), GFP_KERNEL)?;
            parts.push(part, GFP_KERNEL)?;
        }
        Ok(Parts(parts))
    }

    crate::memory_enum! {
        enum Payload {
            Parts(Parts),
            Empty(Empty),
        }
    }

    #[test]
    fn taking_skips_empty_spans_and_never_joins_two() -> Result {
        let parts = parts()?;
        let mut cursor = Cursor::default();
        for (max_len, len) in [
            (0, None),
            (2, Some(2)),
            (9, Some(1)),
            (4, Some(4)),
            (1, None),
        ] {
            assert_eq!(cursor.take(&parts, max_len).map(|span| span.len), len);
        }
        Ok(())
    }

    #[test]
    fn reading_crosses_spans_and_reports_the_end() -> Result {
        let parts = parts()?;
        let mut cursor = Cursor::default();
        let mut out = [0; 5];
        assert!(cursor.read(&parts, &mut out));
        assert_eq!(&out, b"abcde");
        assert!(!cursor.read(&parts, &mut out));
        assert!(out.starts_with(b"fg"));
        Ok(())
    }

    #[test]
    fn an_enum_answers_for_its_variant() -> Result {
        for (payload, len, is_writable) in [
            (Payload::Parts(parts()?), Some(0), false),
            (Payload::Empty(Empty), None, true),
        ] {
            assert_eq!(payload.span(0).map(|span| span.len), len);
            assert_eq!(payload.is_writable(), is_writable);
        }
        Ok(())
    }
}
