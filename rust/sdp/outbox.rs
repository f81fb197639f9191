// SPDX-License-Identifier: GPL-2.0

//! What a program has written and the peer has no room for yet, cut into the payloads of frames.

use kernel::iov::IovIterSource;
use kernel_ext::bytes::{Bytes, CHUNK};
use kernel_ext::fifo::{Fifo, Node};

#[derive(Default)]
pub(crate) struct Segment {
    pub(crate) bytes: Bytes,
    /// Its last byte is.
    pub(crate) is_urgent: bool,
}

#[derive(Default)]
pub(crate) struct Outbox {
    sealed: Fifo<Segment>,
    /// The last segment while it has room, unless a writer is adding to it.
    tail: Option<Node<Segment>>,
    /// An empty one, so that small writes allocate nothing.
    spare: Option<Node<Segment>>,
    /// The bytes of all segments, a writer's included.
    len: usize,
    urgent: usize,
    is_watched: bool,
}

impl Outbox {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn has_urgent(&self) -> bool {
        self.urgent != 0
    }

    /// How many more bytes it takes. Even a segment of one byte costs a chunk.
    #[inline]
    pub(crate) fn room(&self, limit: usize) -> usize {
        limit.saturating_sub(self.len.max(self.sealed.len() * CHUNK))
    }

    #[inline]
    fn has_ample_room(&self, limit: usize) -> bool {
        self.room(limit) > limit / 3
    }

    /// Whether it is worth writing. If not, [`Outbox::has_news`] will say when it is.
    #[inline]
    pub(crate) fn watch_room(&mut self, limit: usize) -> bool {
        let has_room = self.has_ample_room(limit);
        self.is_watched |= !has_room;
        has_room
    }

    #[inline]
    pub(crate) fn has_news(&mut self, limit: usize) -> bool {
        let has_news = self.is_watched && self.has_ample_room(limit);
        self.is_watched &= !has_news;
        has_news
    }

    /// Adds a small write to the last segment, if that is quick and leaves it shorter than
    /// `capacity`. Returns whether it has.
    #[inline]
    pub(crate) fn try_append(
        &mut self,
        from: &mut IovIterSource<'_>,
        len: usize,
        capacity: usize,
    ) -> bool {
        let tail = self
            .tail
            .as_mut()
            .filter(|tail| tail.bytes.len() + len < capacity);
        let has_appended = tail.is_some_and(|tail| tail.bytes.try_append_from_iter(from, len));
        self.len += if has_appended { len } else { 0 };
        has_appended
    }

    /// Lends a writer a segment to add to, if it has one.
    #[inline]
    pub(crate) fn lend(&mut self) -> Option<Node<Segment>> {
        self.tail.take().or_else(|| self.spare.take())
    }

    /// Takes the writer's segment, which has grown by `added`.
    #[inline]
    pub(crate) fn put(&mut self, segment: Node<Segment>, added: usize, is_full: bool) {
        self.len += added;
        self.urgent += usize::from(segment.is_urgent);
        if is_full || segment.is_urgent {
            self.sealed.push(segment);
        } else if !segment.bytes.is_empty() {
            self.tail = Some(segment);
        }
    }

    /// The next segment to send, and whether it has room left.
    #[inline]
    pub(crate) fn take(&mut self, sealed_only: bool) -> Option<(Node<Segment>, bool)> {
        let (segment, is_short) = match self.sealed.pop() {
            Some(segment) => (segment, false),
            None => (self.tail.take_if(|_| !sealed_only)?, true),
        };
        self.len -= segment.bytes.len();
        self.urgent -= usize::from(segment.is_urgent);
        Some((segment, is_short))
    }

    /// Keeps a segment that has been sent, which has one chunk at most.
    #[inline]
    pub(crate) fn recycle(&mut self, mut segment: Node<Segment>) {
        segment.bytes.truncate(0);
        segment.is_urgent = false;
        self.spare = Some(segment);
    }
}
