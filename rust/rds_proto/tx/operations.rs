// SPDX-License-Identifier: GPL-2.0

//! The RDMA read, write or atomic that goes before a message.
//!
//! One WR reports all of a message's operations: its last frame, or its last operation if it has no
//! frame. So success also means that the message which announces them has arrived. Where a
//! device may discard what has arrived, success waits for the message's ack too.

use super::io::{SendPermit, SendQueue, Skipped, Tag, TxHost};
use crate::host::Failure;

/// A message whose operations have been taken, and whose last WR has not been staged.
struct Current<Q: SendQueue> {
    message: Q::Message,
    /// The atomic, while it waits for the read or write to be staged.
    atomic: Option<Q::AtomicWr>,
    is_fenced: bool,
    is_headerless: bool,
}

pub(super) struct Operations<Q: SendQueue> {
    current: Option<Current<Q>>,
    /// Messages whose operations have been taken and not reported.
    unfinished: usize,
}

/// What became of a message's operations.
#[derive(PartialEq, Eq)]
pub(super) enum Taken {
    /// The queue has no room, and nothing has changed.
    NoRoom,
    /// A completion will report them.
    Started,
    /// They cannot be carried out, and the user has been told.
    Reported,
}

impl<Q: SendQueue> Operations<Q> {
    pub(super) fn new() -> Self {
        Self {
            current: None,
            unfinished: 0,
        }
    }

    pub(super) fn any_unfinished(&self) -> bool {
        self.unfinished != 0
    }

    #[inline]
    pub(super) fn has_current(&self) -> bool {
        self.current.is_some()
    }

    #[inline]
    pub(super) fn has_unstaged(&self) -> bool {
        matches!(&self.current, Some(current) if current.atomic.is_some())
    }

    /// Whether the current message must not overtake its read or write.
    #[inline]
    pub(super) fn is_fenced(&self) -> bool {
        matches!(&self.current, Some(current) if current.is_fenced)
    }

    /// Takes the current message. The caller must see that its operations are reported.
    #[inline]
    pub(super) fn take_current(&mut self) -> Option<Q::Message> {
        self.current.take().map(|current| current.message)
    }

    pub(super) fn start(
        &mut self,
        host: &impl TxHost<Q>,
        queue: &mut Q,
        message: &Q::Message,
    ) -> Taken {
        let flags = host.flags(message);
        let rdma = host.rdma_wr(queue, message);
        let mut atomic = (flags.has_atomic)
            .then(|| host.atomic_wr(queue, message))
            .flatten();
        let Some(permit) = queue.permit() else {
            return Taken::NoRoom;
        };
        if flags.has_rdma && rdma.is_none() {
            host.finish_operations(message, Err(Skipped::Unsupported));
            return Taken::Reported;
        }
        if flags.has_atomic && flags.is_retransmitted {
            atomic = None;
            host.skip_atomic(message, Skipped::Retransmitted);
        } else if flags.has_atomic && atomic.is_none() {
            host.skip_atomic(message, Skipped::Unsupported);
        }

        let rdma_is_last = flags.is_headerless && atomic.is_none();
        if rdma_is_last && rdma.is_none() {
            host.finish_operations(message, Err(Skipped::Unsupported));
            return Taken::Reported;
        }
        self.unfinished = self.unfinished.saturating_add(1);
        if let Some(rdma) = rdma {
            permit.rdma(rdma, rdma_is_last.then(|| Tag::Operations(message.clone())));
        }
        if !rdma_is_last {
            self.current = Some(Current {
                message: message.clone(),
                atomic,
                is_fenced: host.rdma_info(message).is_some_and(|rdma| rdma.is_fenced),
                is_headerless: flags.is_headerless,
            });
        }
        Taken::Started
    }

    /// Stages the current message's atomic, if it has one left and there is room.
    pub(super) fn stage_atomic(&mut self, queue: &mut Q) {
        let Some(current) = &mut self.current else {
            return;
        };
        let Some(permit) = queue.permit() else {
            return;
        };
        let Some(atomic) = current.atomic.take() else {
            return;
        };
        let tag = if current.is_headerless {
            self.take_current().map(Tag::Operations)
        } else {
            None
        };
        permit.atomic(atomic, tag);
    }

    /// Reports a message whose last WR has completed.
    #[inline]
    pub(super) fn completed(&mut self, host: &impl TxHost<Q>, message: &Q::Message, at_ack: bool) {
        if at_ack {
            host.finish_operations_at_ack(message);
        } else {
            host.finish_operations(message, Ok(()));
        }
        match self.unfinished.checked_sub(1) {
            Some(left) => self.unfinished = left,
            None => host.fail(Failure::Bug),
        }
    }
}
